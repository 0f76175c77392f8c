//! Metadata rows: commits, versions and the pages of the three trees.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::tree::{Item, Node};
use super::{ChunkEntry, TensorEntry, Version};
use crate::{Error, Region, Result};

/// The key of a page row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PageRef {
    /// The newest version when the page was written.
    pub slot: u64,
    pub write_id: i64,
    pub ordinal: i64,
}

/// A branch, a `tag/NAME` or an idempotency `key/KEY`, with its version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Name {
    pub name: String,
    pub version: u64,
}

/// The versions `first..=last`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Span {
    pub first: u64,
    pub last: u64,
}

/// The state of the lake after a commit. Only the one with the highest sequence number counts.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Commit {
    pub sequence: u64,
    /// The highest version number.
    pub latest: u64,
    /// Raised whenever rows are re-encoded or dropped.
    pub epoch: u64,
    /// Microseconds. Vacuum may have deleted any uncommitted file that was begun earlier.
    pub vacuum_cutoff: i64,
    pub branches: Vec<Name>,
    /// The tree of tags and idempotency keys.
    pub names: Option<PageRef>,
    /// Sorted and disjoint.
    pub expired: Vec<Span>,
}

impl Commit {
    pub fn branch(&self, name: &str) -> Option<u64> {
        self.branches.iter().find(|branch| branch.name == name).map(|branch| branch.version)
    }

    /// The head of a branch that must exist.
    pub fn tip(&self, branch: &str) -> Result<u64> {
        self.branch(branch).ok_or_else(|| Error::UnknownVersion(format!("there is no branch {branch:?}")))
    }

    pub fn set_branch(&mut self, name: &str, version: Option<u64>) {
        self.branches.retain(|branch| branch.name != name);
        self.branches.extend(version.map(|version| Name { name: name.to_owned(), version }));
        self.branches.sort_by(|a, b| a.name.cmp(&b.name));
    }

    pub fn is_expired(&self, version: u64) -> bool {
        self.expired
            .get(self.expired.partition_point(|span| span.last < version))
            .is_some_and(|span| span.first <= version)
    }

    pub fn check_kept(&self, version: u64) -> Result<()> {
        if self.is_expired(version) { Err(Error::Expired(version)) } else { Ok(()) }
    }

    pub fn expire(&mut self, versions: &[u64]) {
        self.expired.extend(versions.iter().map(|&version| Span { first: version, last: version }));
        self.expired.sort_by_key(|span| span.first);
        self.expired.dedup_by(|next, span| {
            let joins = next.first <= span.last + 1;
            if joins {
                span.last = span.last.max(next.last);
            }
            joins
        });
    }
}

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

/// Collects the new pages of one commit.
pub(crate) struct PageWriter {
    pub slot: u64,
    pub write_id: i64,
    pub records: Vec<Record>,
}

impl PageWriter {
    /// A version's catalog root takes this ordinal, which sorts it right behind the version.
    const ROOT: i64 = 1;

    pub fn key(&self, ordinal: i64) -> PageRef {
        PageRef { slot: self.slot, write_id: self.write_id, ordinal }
    }

    pub fn put<T: Item>(&mut self, node: Node<T>) -> PageRef {
        self.put_at(Self::ROOT + 1 + self.records.len() as i64, node)
    }

    pub fn put_catalog_root(&mut self, node: Node<TensorEntry>) -> PageRef {
        self.put_at(Self::ROOT, node)
    }

    fn put_at<T: Item>(&mut self, ordinal: i64, node: Node<T>) -> PageRef {
        let mut record = Record::new(self.key(ordinal));
        T::store(Arc::new(node), &mut record);
        self.records.push(record);
        self.key(ordinal)
    }
}

impl Item for ChunkEntry {
    type Key = Vec<u64>;
    const PAGE_WIDTH: usize = 64;
    /// The root lives in the catalog, which every commit to a neighbouring tensor rewrites.
    const ROOT_WIDTH: (usize, usize) = (4, 32);

    fn key(&self) -> &Vec<u64> {
        &self.origin
    }
    fn bounds(&self) -> Region {
        self.region()
    }
    fn page(record: &Record) -> Option<&Arc<Node<Self>>> {
        record.chunk_map.as_ref()
    }
    fn store(node: Arc<Node<Self>>, record: &mut Record) {
        record.chunk_map = Some(node);
    }
}

impl Item for TensorEntry {
    type Key = String;
    const PAGE_WIDTH: usize = 32;

    fn key(&self) -> &String {
        &self.name
    }
    fn page(record: &Record) -> Option<&Arc<Node<Self>>> {
        record.catalog.as_ref()
    }
    fn store(node: Arc<Node<Self>>, record: &mut Record) {
        record.catalog = Some(node);
    }
}

impl Item for Name {
    type Key = String;
    const PAGE_WIDTH: usize = 128;

    fn key(&self) -> &String {
        &self.name
    }
    fn page(record: &Record) -> Option<&Arc<Node<Self>>> {
        record.names.as_ref()
    }
    fn store(node: Arc<Node<Self>>, record: &mut Record) {
        record.names = Some(node);
    }
}
