//! A sorted, paged, copy-on-write tree. Catalogs, chunk maps and tag lists are all such trees.
//!
//! A *page* is a node that is stored as a metadata row of its own, and never changes. A search loads many pages of a
//! level together, so that it takes few round trips.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use ndlake_array::{Region, Result, fail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ids::VersionNumber;

/// No writer makes a deeper tree, so a deeper one must have a cycle.
const MAX_DEPTH: usize = 16;

/// An entry of a tree.
pub(crate) trait Item: Clone + PartialEq + Sized {
    type Key: Ord + Clone + Debug + Serialize + DeserializeOwned;
    /// The most entries or children in a page.
    const PAGE_WIDTH: usize;
    /// The most entries in a root.
    const ROOT_ENTRIES: usize = Self::PAGE_WIDTH;
    /// The most children of a root.
    const ROOT_CHILDREN: usize = Self::PAGE_WIDTH;

    fn key(&self) -> &Self::Key;

    /// In a chunk map, the box around the entry's cells. In other trees it has no axes.
    fn bounds(&self) -> Region {
        Region::default()
    }

    /// Whether the entries or children of a node obey the further rules of this kind of tree.
    fn are_sound(_: &Node<Self>) -> bool {
        true
    }
}

/// Where pages come from.
pub(crate) trait Pages<T: Item> {
    /// Loads the pages in one round of requests. A missing page is an error.
    fn load(&self, pages: &[PageRef]) -> Result<Vec<Arc<Node<T>>>>;
    /// The most pages to hold at once.
    fn at_once(&self) -> usize;
}

/// Loads one page at a time, for a search that will likely end early.
pub(crate) struct Singly<'a, T>(pub &'a dyn Pages<T>);

impl<T: Item> Pages<T> for Singly<'_, T> {
    fn load(&self, pages: &[PageRef]) -> Result<Vec<Arc<Node<T>>>> {
        self.0.load(pages)
    }

    fn at_once(&self) -> usize {
        1
    }
}

/// Like [`Pages::load`], but does nothing if no page is asked for.
pub(crate) fn load<T: Item>(pages: &dyn Pages<T>, refs: &[PageRef]) -> Result<Vec<Arc<Node<T>>>> {
    if refs.is_empty() { Ok(Vec::new()) } else { pages.load(refs) }
}

/// Loads one page. `None` gives an empty node.
pub(crate) fn load_one<T: Item>(pages: &dyn Pages<T>, page: Option<PageRef>) -> Result<Arc<Node<T>>> {
    Ok(load(pages, page.as_slice())?.pop().unwrap_or_default())
}

/// A node's reference to the page that has all keys from `first` up to the `first` of the next child.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Child<K> {
    pub first: K,
    pub page: PageRef,
    /// The number of entries in all leaves below this child.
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

pub(crate) fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        fail!(Damaged, "metadata pages refer to each other in a circle");
    }
    Ok(())
}

impl<T: Item> Node<T> {
    /// Whether the node obeys the rules that every writer follows. A checksum only shows that it is as it was written.
    pub fn is_sound(&self) -> bool {
        const MAX_COUNT: u64 = 1 << 48;
        (self.entries.is_empty() || self.pages.is_empty())
            && self.entries.is_sorted_by(|a, b| a.key() < b.key())
            && self.pages.is_sorted_by(|a, b| a.first < b.first)
            && self.pages.iter().all(|child| child.count < MAX_COUNT)
            && T::are_sound(self)
    }

    /// The number of entries or children in this node.
    pub fn width(&self) -> usize {
        self.entries.len() + self.pages.len()
    }

    /// The number of entries in the whole tree.
    pub fn count(&self) -> u64 {
        self.entries.len() as u64 + self.pages.iter().map(|child| child.count).sum::<u64>()
    }

    /// The index of the child whose keys would include `key`. It is 0 for a key below all children.
    pub(super) fn child_for(&self, key: &T::Key) -> usize {
        self.pages.partition_point(|child| child.first <= *key).saturating_sub(1)
    }

    /// For each key, the last entry at or before it.
    pub fn floors(&self, pages: &dyn Pages<T>, keys: &[&T::Key]) -> Result<Vec<Option<T>>> {
        let mut found = vec![None; keys.len()];
        Node::descend(&[(self, 0..keys.len())], pages, keys, 0, &mut found)?;
        Ok(found)
    }

    /// Searches below the nodes of one level. Each node comes with the indices of the `keys` that lead to it, and the
    /// last entry at or before each key goes to the same index of `found`.
    fn descend(
        level: &[(&Self, Range<usize>)],
        pages: &dyn Pages<T>,
        keys: &[&T::Key],
        depth: usize,
        found: &mut [Option<T>],
    ) -> Result<()> {
        check_depth(depth)?;

        // Neighbouring keys that lead to the same page share one item.
        let mut next: Vec<(PageRef, Range<usize>)> = Vec::new();
        for (node, indices) in level {
            for index in indices.clone() {
                let key = keys[index];
                let Some(child) = node.pages.get(node.child_for(key)) else {
                    let end = node.entries.partition_point(|entry| entry.key() <= key);
                    found[index] = node.entries[..end].last().cloned();
                    continue;
                };
                match next.last_mut() {
                    Some((page, run)) if *page == child.page && run.end == index => run.end += 1,
                    _ => next.push((child.page, index..index + 1)),
                }
            }
        }

        for batch in next.chunks(pages.at_once()) {
            let refs: Vec<PageRef> = batch.iter().map(|(page, _)| *page).collect();
            let nodes = pages.load(&refs)?;
            let level: Vec<_> =
                nodes.iter().zip(batch).map(|(node, (_, indices))| (&**node, indices.clone())).collect();
            Node::descend(&level, pages, keys, depth + 1, found)?;
        }
        Ok(())
    }

    /// For each of the `sought` pages, which are in key order, whether it is below this node.
    pub fn has_pages(&self, pages: &dyn Pages<T>, sought: &[&Child<T::Key>]) -> Result<Vec<bool>> {
        let mut found = vec![false; sought.len()];
        self.find_pages(pages, sought, Vec::from_iter(0..sought.len()), 0, &mut found)?;
        Ok(found)
    }

    /// Sets `found` for those of the `sought` pages at `indices` that lie on the path to their own first key.
    fn find_pages(
        &self,
        pages: &dyn Pages<T>,
        sought: &[&Child<T::Key>],
        indices: Vec<usize>,
        depth: usize,
        found: &mut [bool],
    ) -> Result<()> {
        check_depth(depth)?;
        let mut below: Vec<(PageRef, Vec<usize>)> = Vec::new();
        for index in indices {
            let Some(child) = self.pages.get(self.child_for(&sought[index].first)) else { continue };
            match below.last_mut() {
                _ if child.page == sought[index].page => found[index] = true,
                // It is too small to have the page, so a search for an inner page does not read a leaf.
                _ if child.count < sought[index].count => {}
                Some((page, indices)) if *page == child.page => indices.push(index),
                _ => below.push((child.page, vec![index])),
            }
        }
        let nodes = load(pages, &Vec::from_iter(below.iter().map(|(page, _)| *page)))?;
        for (node, (_, indices)) in nodes.iter().zip(below) {
            node.find_pages(pages, sought, indices, depth + 1, found)?;
        }
        Ok(())
    }

    /// For each key, the entry with exactly that key.
    pub fn get_many(&self, pages: &dyn Pages<T>, keys: &[&T::Key]) -> Result<Vec<Option<T>>> {
        let floors = self.floors(pages, keys)?;
        Ok(floors.into_iter().zip(keys).map(|(entry, key)| entry.filter(|entry| entry.key() == *key)).collect())
    }

    pub fn get(&self, pages: &dyn Pages<T>, key: &T::Key) -> Result<Option<T>> {
        Ok(self.get_many(pages, &[key])?.pop().flatten())
    }
}

/// The key of a page row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PageRef {
    /// The newest version when the page was written.
    pub slot: VersionNumber,
    pub write_id: i64,
    pub ordinal: i64,
}
