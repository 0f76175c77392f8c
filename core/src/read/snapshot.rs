//! Finds a version of a lake, and the tensors in it. A version's catalog is the tree of its tensors, sorted by name.

use std::sync::Arc;

use ndlake_array::{Error, Region, Result, Selection};

use super::chunk_cache::ChunkCache;
use super::tensor::Tensor;
use crate::attributes::Attributes;
use crate::chunk::spec::TensorSpec;
use crate::conventions::Catalog;
use crate::delta::table::DeltaTable;
use crate::handle::Lake;
use crate::history::entry::TensorEntry;
use crate::history::hint;
use crate::history::name::{Glob, group_key, group_prefix, is_within};
use crate::history::scan::{self, EntryPair};
use crate::history::tree::{self, Node};
use crate::history::version::{At, Version};
use crate::metadata::{names, records};
use crate::stream::filtered;

/// A lake at one version. Later commits do not change what it reads.
#[derive(Debug, Clone)]
pub struct Snapshot {
    lake: Lake,
    version: Version,
    pub(crate) catalog: Arc<Node<TensorEntry>>,
    cache: Option<ChunkCache>,
}

/// Whether two catalogs differ in the tensor `name`, or in anything within the group `name`.
fn differ_in(table: &DeltaTable, old: &Node<TensorEntry>, new: &Node<TensorEntry>, name: &str) -> Result<bool> {
    Ok(differences_in(table, old, new, name).next().transpose()?.is_some())
}

/// The entries of the tensor `name`, and those within the group `name`, that differ between two catalogs.
pub(crate) fn differences_in<'a>(
    table: &'a DeltaTable,
    old: &Node<TensorEntry>,
    new: &Node<TensorEntry>,
    name: &'a str,
) -> impl Iterator<Item = Result<EntryPair<TensorEntry>>> + use<'a> {
    let prefix = name.trim_matches('/');
    let pairs = scan::diff_where(old, new, table, move |child, next| scan::may_have(prefix, child, next));
    filtered(pairs, move |(old, new)| old.iter().chain(new).any(|entry| is_within(&entry.name, name)))
}

impl Catalog for Snapshot {
    fn find(&self, name: &str) -> Result<Option<TensorSpec>> {
        self.entry(name)?.filter(|entry| !entry.is_group()).map(|entry| entry.spec()).transpose()
    }

    fn tensors_within(&self, group: &str) -> Result<Vec<(String, TensorSpec)>> {
        let entries = self.entries(&group_prefix(group))?.into_iter().filter(|entry| !entry.is_group());
        let tensors = entries.map(|entry| Ok((entry.name.clone(), entry.spec()?)));
        // Tensors that need a newer release are left out.
        tensors.filter(|tensor| !matches!(tensor, Err(Error::Unsupported(_)))).collect()
    }

    fn cells(&mut self, name: &str, region: &Region) -> Result<Vec<u8>> {
        self.tensor(name)?.read(&Selection::of_region(region))
    }
}

impl Snapshot {
    /// Whether a tensor, or anything in a group, has been written between this version and another.
    pub fn differs_in(&self, other: &Snapshot, name: &str) -> Result<bool> {
        differ_in(&self.lake.table, &self.catalog, &other.catalog, name)
    }

    /// Whether there is a tensor of this name, or anything in a group of this name.
    pub(crate) fn has(&self, name: &str) -> Result<bool> {
        let name = name.trim_matches('/');
        let pages = tree::Singly(&*self.lake.table);
        let prefix = group_prefix(name);
        Ok(self.entry(name)?.is_some()
            || scan::with_prefix(&self.catalog, &pages, &prefix).next().transpose()?.is_some())
    }

    pub(crate) fn at(lake: &Lake, at: &At) -> Result<Self> {
        let (head, number) = names::find(&lake.table, at)?;
        head.check_kept(number)?;
        Snapshot::of(lake, records::version(&lake.table, &head, number)?)
    }

    pub(crate) fn of(lake: &Lake, version: Version) -> Result<Self> {
        let table = &*lake.table;
        let catalog = records::unless_expired(table, version.id(), tree::load_one(table, Some(version.catalog)))?;
        Ok(Snapshot { lake: lake.clone(), version, catalog, cache: None })
    }

    /// The same version, whose tensors read their dense chunks through `cache`.
    pub fn caching(self, cache: &ChunkCache) -> Snapshot {
        Snapshot { cache: Some(cache.clone()), ..self }
    }

    fn tensor_of(&self, entry: TensorEntry) -> Result<Tensor> {
        let mut tensor = Tensor::new(&self.lake, self.version.id(), entry)?;
        tensor.cache = self.cache.clone().filter(|_| !tensor.spec().layout.is_sparse());
        Ok(tensor)
    }

    /// The lake that this is a version of.
    pub fn lake(&self) -> &Lake {
        &self.lake
    }

    /// Which version this is.
    pub fn version(&self) -> &Version {
        &self.version
    }

    /// The catalog's entry for a tensor, or for a group if `name` is its [`group_key`].
    pub(crate) fn entry(&self, name: &str) -> Result<Option<TensorEntry>> {
        let entry = self.catalog.get(&*self.lake.table, &name.to_owned());
        records::unless_expired(&self.lake.table, self.version.id(), entry)
    }

    /// The entries of the catalog whose names begin with `prefix`, those of groups included.
    pub(crate) fn entries(&self, prefix: &str) -> Result<Vec<TensorEntry>> {
        let table = &*self.lake.table;
        records::unless_expired(table, self.version.id(), scan::with_prefix(&self.catalog, table, prefix).collect())
    }

    /// The tensor with this full name.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.find_tensor(name)?.ok_or_else(|| self.unknown_tensor(name))
    }

    /// Like [`Snapshot::tensor`], but gives `None` if there is no such tensor.
    pub fn find_tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let entry = self.entry(name)?.filter(|entry| !entry.is_group());
        entry.map(|entry| self.tensor_of(entry)).transpose()
    }

    /// The error for a name that no tensor has at this version. It says so if the name is a group's, and suggests
    /// tensors whose names differ only in letter case or in their group.
    pub fn unknown_tensor(&self, name: &str) -> Error {
        Error::unknown_tensor(name, self.version.number).with_hint(self.hint_for(name))
    }

    /// The advice that [`Snapshot::unknown_tensor`] gives for a name, if it has any.
    pub fn hint_for(&self, name: &str) -> Option<String> {
        hint::for_unknown_tensor(&self.catalog, &*self.lake.table, name)
    }

    /// The names of all tensors, sorted. They include those that need a newer release to be read.
    pub fn names(&self) -> Result<Vec<String>> {
        self.names_within("")
    }

    /// Like [`Snapshot::names`], for the tensors at any depth in a group. It reads only that part of the catalog.
    pub fn names_within(&self, group: &str) -> Result<Vec<String>> {
        let entries = self.entries(&group_prefix(group))?.into_iter();
        Ok(entries.filter(|entry| !entry.is_group()).map(|entry| entry.name).collect())
    }

    /// The first `count` of [`Snapshot::names_within`]. It reads no further than the last of them.
    pub fn first_names(&self, group: &str, count: usize) -> Result<Vec<String>> {
        let table = &*self.lake.table;
        let prefix = group_prefix(group);
        let pages = tree::Singly(table);
        let tensors = filtered(scan::with_prefix(&self.catalog, &pages, &prefix), |entry| !entry.is_group());
        let names = tensors.take(count).map(|entry| Ok(entry?.name)).collect();
        records::unless_expired(table, self.version.id(), names)
    }

    /// All tensors, sorted by name.
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        self.tensors_named(|_| true)
    }

    /// The tensors whose name passes `wanted`, sorted by name.
    pub fn tensors_named(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<Tensor>> {
        self.tensors_beginning("", wanted)
    }

    /// The tensors at any depth in a group, sorted by name. It reads only that part of the catalog.
    pub fn tensors_of(&self, group: &str) -> Result<Vec<Tensor>> {
        self.tensors_beginning(&group_prefix(group), |_| true)
    }

    /// The tensors whose name matches `pattern`, sorted by name. It reads only the part of the catalog that may have some.
    pub fn tensors_matching(&self, pattern: &Glob) -> Result<Vec<Tensor>> {
        self.tensors_beginning(pattern.prefix(), |name| pattern.matches(name))
    }

    fn tensors_beginning(&self, prefix: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<Tensor>> {
        let entries = self.entries(prefix)?.into_iter().filter(|entry| !entry.is_group() && wanted(&entry.name));
        entries.map(|entry| self.tensor_of(entry)).collect()
    }

    /// The attributes of a group; the root group's name is empty.
    pub fn group_attributes(&self, group: &str) -> Result<Attributes> {
        self.entry(&group_key(group))?.map_or(Ok(Attributes::new()), |entry| entry.parsed_attributes())
    }

    /// The groups that have attributes, sorted by name.
    pub fn groups(&self) -> Result<Vec<(String, Attributes)>> {
        self.groups_within("")
    }

    /// Like [`Snapshot::groups`], for a group and those at any depth in it.
    pub fn groups_within(&self, group: &str) -> Result<Vec<(String, Attributes)>> {
        let prefix = group_prefix(group);
        let group = |entry: TensorEntry| Ok((entry.name.trim_end_matches('/').to_owned(), entry.parsed_attributes()?));
        self.entries(&prefix)?.into_iter().filter(TensorEntry::is_group).map(group).collect()
    }
}
