//! Finding a version, and the tensors in it.

use std::sync::Arc;

use crate::history::tree::{self, Node};
use crate::history::{Commit, MAIN, Name, TensorEntry, first_parents};
use crate::storage::table::Table;
use crate::tensor::name::group_key;
use crate::{At, Attributes, Error, Lake, Result, Tensor, Version, fail};

/// A lake at one version. Later commits do not change what it reads.
#[derive(Debug, Clone)]
pub struct Snapshot {
    lake: Lake,
    version: Version,
    pub(crate) catalog: Arc<Node<TensorEntry>>,
}

impl Table {
    /// The version under a `tag/NAME` or `key/KEY`.
    pub(crate) fn named(&self, head: &Commit, key: String) -> Result<Option<u64>> {
        Ok(tree::load_one::<Name>(self, head.names)?.get(self, &key)?.map(|name| name.version))
    }

    /// The number of the version, which may have expired.
    pub(crate) fn resolve(&self, head: &Commit, at: &At) -> Result<u64> {
        match at {
            At::Head => self.resolve(head, &At::Name(MAIN.to_owned())),
            At::Version(number) if (1..=head.latest).contains(number) => Ok(*number),
            At::Version(number) => {
                fail!(UnknownVersion, "there is no version {number}; the lake has versions 1 to {}", head.latest)
            }
            At::Name(name) => match head
                .branch(name)
                .map_or_else(|| self.named(head, format!("tag/{name}")), |number| Ok(Some(number)))?
            {
                Some(number) => Ok(number),
                None => fail!(UnknownVersion, "there is no version, tag or branch {name:?}"),
            },
            At::Time(time, line) => {
                let (tip, all) = (self.resolve(head, line)?, self.versions(head)?);
                let mut line = first_parents(&all, tip);
                match (line.clone().last(), line.find(|version| version.time <= *time)) {
                    (_, Some(version)) => Ok(version.number),
                    (first, None) => fail!(
                        UnknownVersion,
                        "{time} is before the first version, made at {}",
                        first.map_or(*time, |first| first.time)
                    ),
                }
            }
        }
    }
}

impl Lake {
    /// The newest known version of `main`.
    pub fn head(&self) -> Result<Snapshot> {
        self.at(At::Head)
    }

    /// The lake at a version number, a tag, a branch or a time.
    pub fn at(&self, at: impl Into<At>) -> Result<Snapshot> {
        let (head, number) = self.resolve(&at.into())?;
        head.check_kept(number)?;
        let version = self.table.version(&head, number)?;
        let catalog = self.explained(number, tree::load_one(&*self.table, Some(version.catalog)))?;
        Ok(Snapshot { lake: self.clone(), version, catalog })
    }

    fn resolve(&self, at: &At) -> Result<(Arc<Commit>, u64)> {
        self.with_names(|head| self.table.resolve(&head, at).map(|number| (head, number)))
    }

    /// Looks again after a refresh if this handle does not know a name or number yet, or if
    /// compaction has dropped the page of names that it knows.
    pub(crate) fn with_names<T>(&self, look: impl Fn(Arc<Commit>) -> Result<T>) -> Result<T> {
        match look(self.last_commit()?) {
            Err(Error::UnknownVersion(_) | Error::Damaged(_)) => look(self.current_commit()?),
            result => result,
        }
    }

    /// Rows that vanish under a reader because their version expired are no damage.
    pub(crate) fn explained<T>(&self, version: u64, result: Result<T>) -> Result<T> {
        if matches!(result, Err(Error::Damaged(_))) {
            self.current_commit().map_or(Ok(()), |head| head.check_kept(version))?;
        }
        result
    }

    /// Every version of every branch, oldest first, with the stubs of expired ones.
    pub fn versions(&self) -> Result<Vec<Version>> {
        self.table.versions(&*self.last_commit()?)
    }

    /// A version and its ancestors, newest first.
    pub fn log(&self, at: impl Into<At>) -> Result<Vec<Version>> {
        let (head, number) = self.resolve(&at.into())?;
        let all = self.table.versions(&head)?;
        let ancestry = all[number as usize - 1].ancestry(&all);
        Ok(all.into_iter().rev().filter(|version| ancestry.contains(&version.number)).collect())
    }

    /// The kept versions on the line to `at` that created, changed or removed a tensor, oldest
    /// first, each with the tensor as it then was.
    pub fn history(&self, name: &str, at: impl Into<At>) -> Result<Vec<(Version, Option<Tensor>)>> {
        let (head, tip) = self.resolve(&at.into())?;
        let all = self.table.versions(&head)?;
        let mut line: Vec<&Version> = first_parents(&all, tip).filter(|version| !version.expired).collect();
        line.reverse();
        let (mut history, mut previous, key) = (Vec::new(), None, name.to_owned());
        for batch in line.chunks(256) {
            let roots = tree::load::<TensorEntry>(
                &*self.table,
                &batch.iter().map(|version| version.catalog).collect::<Vec<_>>(),
            )?;
            for (&version, root) in batch.iter().zip(roots) {
                let entry = root.get(&*self.table, &key)?.filter(|entry| !entry.is_group());
                if entry != previous {
                    history.push((
                        version.clone(),
                        entry.clone().map(|entry| Tensor::new(self, version.number, entry)).transpose()?,
                    ));
                    previous = entry;
                }
            }
        }
        if history.is_empty() { Err(Error::UnknownTensor { name: key, version: tip }) } else { Ok(history) }
    }
}

impl Snapshot {
    /// The lake that this is a version of.
    pub fn lake(&self) -> &Lake {
        &self.lake
    }

    /// Which version this is.
    pub fn version(&self) -> &Version {
        &self.version
    }

    pub(crate) fn entry(&self, name: &str) -> Result<Option<TensorEntry>> {
        self.lake.explained(self.version.number, self.catalog.get(&*self.lake.table, &name.to_owned()))
    }

    pub(crate) fn entries(&self) -> Result<Vec<TensorEntry>> {
        self.lake.explained(self.version.number, self.catalog.all(&*self.lake.table))
    }

    /// One tensor.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.entry(name)?.filter(|entry| !entry.is_group()) {
            Some(entry) => Tensor::new(&self.lake, self.version.number, entry),
            None => Err(Error::UnknownTensor { name: name.to_owned(), version: self.version.number }),
        }
    }

    /// The names of all tensors, sorted. They include those that need a newer release to be read.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.entries()?.into_iter().filter(|entry| !entry.is_group()).map(|entry| entry.name).collect())
    }

    /// All tensors, sorted by name.
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        self.tensors_named(|_| true)
    }

    /// The tensors whose name passes `wanted`, sorted by name.
    pub fn tensors_named(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<Tensor>> {
        let entries = self.entries()?.into_iter().filter(|entry| !entry.is_group() && wanted(&entry.name));
        entries.map(|entry| Tensor::new(&self.lake, self.version.number, entry)).collect()
    }

    /// The attributes of a group; the root group's name is empty.
    pub fn group_attributes(&self, group: &str) -> Result<Attributes> {
        self.entry(&group_key(group))?.map_or(Ok(Attributes::new()), |entry| entry.parsed_attributes())
    }

    /// The groups that have attributes, sorted by name.
    pub fn groups(&self) -> Result<Vec<(String, Attributes)>> {
        let group = |entry: TensorEntry| Ok((entry.name.trim_end_matches('/').to_owned(), entry.parsed_attributes()?));
        self.entries()?.into_iter().filter(TensorEntry::is_group).map(group).collect()
    }
}
