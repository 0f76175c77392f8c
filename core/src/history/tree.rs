//! A sorted, paged, copy-on-write tree. Catalogs, chunk maps and tag lists are all such trees.
//!
//! A walk loads many pages of a level together, so that it takes few round trips.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use ndlake_array::{Region, Result, fail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// No honest tree is deeper; a deeper one has a cycle.
const MAX_DEPTH: usize = 16;

pub(crate) trait Item: Clone + PartialEq + Sized {
    type Key: Ord + Clone + Debug + Serialize + DeserializeOwned;
    /// The most entries or children in a page.
    const PAGE_WIDTH: usize;
    /// The most entries, and the most children, in a root.
    const ROOT_WIDTH: (usize, usize) = (Self::PAGE_WIDTH, Self::PAGE_WIDTH);

    fn key(&self) -> &Self::Key;
    fn bounds(&self) -> Region {
        Region::default()
    }

    /// Whether a writer can have made these neighbours in a page.
    fn are_sound(_: &Node<Self>) -> bool {
        true
    }
}

/// Where pages come from.
pub(crate) trait Pages<T: Item> {
    /// In one round of requests. A missing one is an error.
    fn load(&self, pages: &[PageRef]) -> Result<Vec<Arc<Node<T>>>>;
    /// The most pages to hold at once.
    fn at_once(&self) -> usize;
}

pub(crate) fn load<T: Item>(pages: &dyn Pages<T>, refs: &[PageRef]) -> Result<Vec<Arc<Node<T>>>> {
    if refs.is_empty() { Ok(Vec::new()) } else { pages.load(refs) }
}

pub(crate) fn load_one<T: Item>(pages: &dyn Pages<T>, page: Option<PageRef>) -> Result<Arc<Node<T>>> {
    Ok(load(pages, page.as_slice())?.pop().unwrap_or_default())
}

/// A page with everything from key `first` up to its next sibling's.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Child<K> {
    pub first: K,
    pub page: PageRef,
    /// The number of entries below.
    pub count: u64,
    /// In a chunk map, the box around all cells below: its origin, then its extent.
    pub bounds: Vec<u64>,
}

impl<K> Child<K> {
    pub fn region(&self) -> Region {
        let (origin, extent) = self.bounds.split_at(self.bounds.len() / 2);
        Region { origin: origin.to_vec(), extent: extent.to_vec() }
    }
}

/// A leaf with entries, or an inner node with pages; never both.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Node<T: Item> {
    pub entries: Vec<T>,
    pub pages: Vec<Child<T::Key>>,
}

impl<T: Item> Default for Node<T> {
    fn default() -> Self {
        Node { entries: Vec::new(), pages: Vec::new() }
    }
}

pub(super) fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        fail!(Damaged, "metadata pages refer to each other in a circle");
    }
    Ok(())
}

impl<T: Item> Node<T> {
    /// A checksum shows that a page is as it was written, and this that it was written rightly.
    pub fn is_sound(&self) -> bool {
        const MAX_COUNT: u64 = 1 << 48;
        (self.entries.is_empty() || self.pages.is_empty())
            && self.entries.is_sorted_by(|a, b| a.key() < b.key())
            && self.pages.is_sorted_by(|a, b| a.first < b.first)
            && self.pages.iter().all(|child| child.count < MAX_COUNT)
            && T::are_sound(self)
    }

    pub fn width(&self) -> usize {
        self.entries.len() + self.pages.len()
    }

    /// The number of entries in the whole tree.
    pub fn count(&self) -> u64 {
        self.entries.len() as u64 + self.pages.iter().map(|child| child.count).sum::<u64>()
    }

    pub(super) fn child_for(&self, key: &T::Key) -> usize {
        self.pages.partition_point(|child| child.first <= *key).saturating_sub(1)
    }

    /// For each key, the last entry at or before it.
    pub fn floors(&self, pages: &dyn Pages<T>, keys: &[&T::Key]) -> Result<Vec<Option<T>>> {
        let mut found = vec![None; keys.len()];
        Node::descend(&[(self, 0..keys.len())], pages, keys, 0, &mut found).map(|()| found)
    }

    /// Looks for some of `keys` below each node of one level.
    fn descend(
        level: &[(&Self, Range<usize>)],
        pages: &dyn Pages<T>,
        keys: &[&T::Key],
        depth: usize,
        found: &mut [Option<T>],
    ) -> Result<()> {
        check_depth(depth)?;
        let mut next: Vec<(PageRef, Range<usize>)> = Vec::new();
        for (node, index) in level.iter().flat_map(|(node, indices)| indices.clone().map(move |index| (node, index))) {
            match (node.pages.get(node.child_for(keys[index])), next.last_mut()) {
                (Some(child), Some((page, indices))) if *page == child.page && indices.end == index => indices.end += 1,
                (Some(child), _) => next.push((child.page, index..index + 1)),
                (None, _) => {
                    found[index] =
                        node.entries[..node.entries.partition_point(|entry| entry.key() <= keys[index])].last().cloned()
                }
            }
        }
        for batch in next.chunks(pages.at_once()) {
            let nodes = pages.load(&batch.iter().map(|wanted| wanted.0).collect::<Vec<_>>())?;
            let level: Vec<_> = nodes.iter().zip(batch).map(|(node, wanted)| (&**node, wanted.1.clone())).collect();
            Node::descend(&level, pages, keys, depth + 1, found)?;
        }
        Ok(())
    }

    pub fn get_many(&self, pages: &dyn Pages<T>, keys: &[&T::Key]) -> Result<Vec<Option<T>>> {
        Ok(self
            .floors(pages, keys)?
            .into_iter()
            .zip(keys)
            .map(|(entry, key)| entry.filter(|entry| entry.key() == *key))
            .collect())
    }

    pub fn get(&self, pages: &dyn Pages<T>, key: &T::Key) -> Result<Option<T>> {
        Ok(self.get_many(pages, &[key])?.pop().flatten())
    }
}

/// The key of a page row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PageRef {
    /// The newest version when the page was written.
    pub slot: u64,
    pub write_id: i64,
    pub ordinal: i64,
}
