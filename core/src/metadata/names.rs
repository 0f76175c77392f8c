//! Finding versions by number, tag, branch or time.

use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::records;
use crate::delta::table::DeltaTable;
use crate::history::head::{Commit, Name};
use crate::history::version::{At, MAIN, Version, first_parents};
use crate::history::{scan, tree};

/// The version under a `tag/NAME` or `key/KEY`.
pub(crate) fn named(table: &DeltaTable, head: &Commit, key: String) -> Result<Option<u64>> {
    Ok(tree::load_one::<Name>(table, head.names)?.get(table, &key)?.map(|name| name.version))
}

/// The number of the version, which may have expired.
pub(crate) fn resolve(table: &DeltaTable, head: &Commit, at: &At) -> Result<u64> {
    match at {
        At::Head => resolve(table, head, &At::Name(MAIN.to_owned())),
        At::Version(number) if (1..=head.latest).contains(number) => Ok(*number),
        At::Version(number) => {
            fail!(UnknownVersion, "there is no version {number}; the lake has versions 1 to {}", head.latest)
        }
        At::Name(name) => match head
            .branch(name)
            .map_or_else(|| named(table, head, format!("tag/{name}")), |number| Ok(Some(number)))?
        {
            Some(number) => Ok(number),
            None => fail!(UnknownVersion, "there is no version, tag or branch {name:?}"),
        },
        At::Time(time, line) => {
            let tip = resolve(table, head, line)?;
            let all = records::versions(table, head)?;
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

/// A name for a version.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Ref {
    pub name: String,
    pub kind: RefKind,
    pub version: u64,
}

/// A branch moves with each commit to it; a tag stays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum RefKind {
    Branch,
    Tag,
}

pub(crate) fn refs(table: &DeltaTable, head: &Commit) -> Result<Vec<Ref>> {
    let branches = head.branches.iter().map(|branch| Ref {
        name: branch.name.clone(),
        kind: RefKind::Branch,
        version: branch.version,
    });
    let tag = |entry: Name| {
        Some(Ref { name: entry.name.strip_prefix("tag/")?.to_owned(), kind: RefKind::Tag, version: entry.version })
    };
    Ok(branches
        .chain(scan::all(&*tree::load_one::<Name>(table, head.names)?, table)?.into_iter().filter_map(tag))
        .collect())
}

pub(crate) fn kept_version(table: &DeltaTable, head: &Commit, at: &At) -> Result<Version> {
    let number = resolve(table, head, at)?;
    head.check_kept(number).and_then(|()| records::version(table, head, number))
}

/// Looks again after a refresh if this handle does not know a name or number yet, or if
/// compaction has dropped the page of names that it knows.
pub(crate) fn with_names<T>(table: &DeltaTable, look: impl Fn(Arc<Commit>) -> Result<T>) -> Result<T> {
    match look(records::last_commit(table)?) {
        Err(Error::UnknownVersion(_) | Error::Damaged(_)) => look(records::current_commit(table)?),
        result => result,
    }
}

/// [`resolve`] on the newest commit that it takes.
pub(crate) fn find(table: &DeltaTable, at: &At) -> Result<(Arc<Commit>, u64)> {
    with_names(table, |head| resolve(table, &head, at).map(|number| (head, number)))
}
