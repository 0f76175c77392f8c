//! Metadata rows: commits, versions and the pages of the three trees.

use std::sync::Arc;

use super::entry::{ChunkEntry, TensorEntry};
use super::head::{Commit, Name};
use super::tree::{Item, Node, PageRef};
use super::version::Version;

/// One metadata row. Exactly one of the optional columns is set.
#[derive(Debug, Clone, Default)]
pub(crate) struct Record {
    /// Always 0, which no tensor has.
    pub tensor_id: i64,
    pub slot: u64,
    pub write_id: i64,
    /// Minus the sequence number for a commit, 0 for a version, positive for a page.
    pub ordinal: i64,
    pub checksum: i64,
    pub version: Option<Version>,
    pub commit: Option<Arc<Commit>>,
    pub catalog: Option<Arc<Node<TensorEntry>>>,
    pub chunk_map: Option<Arc<Node<ChunkEntry>>>,
    pub names: Option<Arc<Node<Name>>>,
}

impl Record {
    pub fn new(key: PageRef) -> Self {
        Record { slot: key.slot, write_id: key.write_id, ordinal: key.ordinal, ..Record::default() }
    }

    pub fn key(&self) -> PageRef {
        PageRef { slot: self.slot, write_id: self.write_id, ordinal: self.ordinal }
    }

    /// Whether a writer can have made it.
    pub fn is_sound(&self) -> bool {
        let is_version = |version: &Version| {
            version.number == self.slot && version.parents.iter().all(|parent| (1..self.slot).contains(parent))
        };
        let is_commit = |commit: &Arc<Commit>| {
            let versions = 1..=commit.latest;
            (commit.latest, commit.sequence) == (self.slot, self.ordinal.unsigned_abs())
                && commit.epoch <= commit.sequence
                && commit.branches.iter().all(|branch| versions.contains(&branch.version))
                && commit
                    .expired
                    .iter()
                    .all(|span| versions.contains(&span.last) && (1..=span.last).contains(&span.first))
        };
        self.version.iter().all(is_version)
            && self.commit.iter().all(is_commit)
            && self.catalog.iter().all(|page| page.is_sound())
            && self.chunk_map.iter().all(|page| page.is_sound())
            && self
                .names
                .iter()
                .all(|page| page.is_sound() && page.entries.iter().all(|name| (1..=self.slot).contains(&name.version)))
    }

    /// Roughly the number of entries, to size row groups and the cache.
    pub fn weight(&self) -> usize {
        let tensors = self.catalog.iter().flat_map(|page| &page.entries);
        let inline: usize = tensors.map(|tensor| 1 + tensor.map.width() + tensor.attributes.len() / 128).sum();
        let widths = [
            self.catalog.as_ref().map(|page| page.width()),
            self.chunk_map.as_ref().map(|page| page.width()),
            self.names.as_ref().map(|page| page.width()),
        ];
        1 + inline
            + widths.into_iter().flatten().sum::<usize>()
            + self.commit.as_ref().map_or(0, |commit| commit.branches.len() + commit.expired.len())
    }
}

/// An entry of a tree whose pages have a column of their own.
pub(crate) trait Paged: Item {
    fn page(record: &Record) -> Option<&Arc<Node<Self>>>;
    fn store(node: Arc<Node<Self>>, record: &mut Record);
}

macro_rules! paged {
    ($($item:ty => $column:ident),*) => {$(
        impl Paged for $item {
            fn page(record: &Record) -> Option<&Arc<Node<Self>>> {
                record.$column.as_ref()
            }
            fn store(node: Arc<Node<Self>>, record: &mut Record) {
                record.$column = Some(node);
            }
        }
    )*};
}
paged!(ChunkEntry => chunk_map, TensorEntry => catalog, Name => names);
