//! Metadata rows. Each holds a commit, a version, or a page of one of the three kinds of tree: a catalog, a chunk map,
//! or the names of tags and idempotency keys.

use std::sync::Arc;

use super::entry::{ChunkEntry, TensorEntry};
use super::head::{Commit, Name};
use super::ids::{TensorId, VersionNumber};
use super::tree::{Item, Node, PageRef};
use super::version::Version;

/// One metadata row. Exactly one of the optional columns is set.
#[derive(Debug, Clone, Default)]
pub(crate) struct Record {
    /// Always 0, which no tensor has.
    pub tensor_id: TensorId,
    /// The highest version number at the commit that wrote the row.
    pub slot: VersionNumber,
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

    /// Whether the row obeys the rules that every writer follows.
    pub fn is_sound(&self) -> bool {
        self.version.iter().all(|version| self.is_sound_version(version))
            && self.commit.iter().all(|commit| self.is_sound_commit(commit))
            && self.catalog.iter().all(|page| page.is_sound())
            && self.chunk_map.iter().all(|page| page.is_sound())
            && self.names.iter().all(|page| self.is_sound_names(page))
    }

    fn is_sound_version(&self, version: &Version) -> bool {
        version.id() == self.slot
            && version.parent_ids().all(|parent| (VersionNumber::FIRST..self.slot).contains(&parent))
    }

    fn is_sound_commit(&self, commit: &Commit) -> bool {
        let versions = VersionNumber::FIRST..=commit.latest;
        commit.latest == self.slot
            && commit.sequence == self.ordinal.unsigned_abs()
            && commit.epoch <= commit.sequence
            && commit.branches.iter().all(|branch| versions.contains(&branch.version))
            && commit
                .expired
                .iter()
                .all(|span| versions.contains(&span.last) && (VersionNumber::FIRST..=span.last).contains(&span.first))
    }

    fn is_sound_names(&self, page: &Node<Name>) -> bool {
        page.is_sound() && page.entries.iter().all(|name| (VersionNumber::FIRST..=self.slot).contains(&name.version))
    }

    /// Roughly the number of entries in the row, by which row groups and the cache are sized.
    pub fn weight(&self) -> usize {
        let mut weight = 1;
        if let Some(page) = &self.catalog {
            weight += page.width();
            for tensor in &page.entries {
                weight += 1 + tensor.map.width() + tensor.attributes.len() / 128;
            }
        }
        if let Some(page) = &self.chunk_map {
            weight += page.width();
        }
        if let Some(page) = &self.names {
            weight += page.width();
        }
        if let Some(commit) = &self.commit {
            weight += commit.branches.len() + commit.expired.len();
        }
        weight
    }
}

/// An entry of a tree whose pages have a column of their own.
pub(crate) trait Paged: Item {
    /// The page in `record`, if it holds one of this kind of tree.
    fn page(record: &Record) -> Option<&Arc<Node<Self>>>;
    /// Puts `node` in the column of `record` for this kind of tree.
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
