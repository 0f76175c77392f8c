//! A sorted, paged, copy-on-write tree. Catalogs, chunk maps and tag lists are all such trees.
//!
//! Every walk goes level by level, so that a level costs one round trip however wide it is.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{PageRef, PageWriter, Record};
use crate::{Region, Result, fail};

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
    fn page(record: &Record) -> Option<&Arc<Node<Self>>>;
    fn store(node: Arc<Node<Self>>, record: &mut Record);
}

/// Where pages come from.
pub(crate) trait Pages {
    /// The row of each page, in one round of requests. A missing one is an error.
    fn records(&self, pages: &[PageRef]) -> Result<Vec<Arc<Record>>>;
}

pub(crate) fn load<T: Item>(pages: &dyn Pages, refs: &[PageRef]) -> Result<Vec<Arc<Node<T>>>> {
    let node = |record: &Arc<Record>| match T::page(record) {
        Some(node) => Ok(node.clone()),
        None => fail!(Damaged, "the metadata row {:?} is not the page that its parent expects", record.key()),
    };
    if refs.is_empty() { Ok(Vec::new()) } else { pages.records(refs)?.iter().map(node).collect() }
}

pub(crate) fn load_one<T: Item>(pages: &dyn Pages, page: Option<PageRef>) -> Result<Arc<Node<T>>> {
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

/// An entry before and after; at least one side is present.
pub(crate) type Difference<T> = (Option<T>, Option<T>);

fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        fail!(Damaged, "metadata pages refer to each other in a circle");
    }
    Ok(())
}

/// Cuts into the fewest equal pieces of at most `width`.
fn pieces<T>(items: Vec<T>, width: usize) -> Vec<Vec<T>> {
    let (total, count) = (items.len(), items.len().div_ceil(width));
    let mut items = items.into_iter();
    (0..count).map(|piece| items.by_ref().take(total * (piece + 1) / count - total * piece / count).collect()).collect()
}

impl<T: Item> Node<T> {
    pub fn width(&self) -> usize {
        self.entries.len() + self.pages.len()
    }

    /// The number of entries in the whole tree.
    pub fn count(&self) -> u64 {
        self.entries.len() as u64 + self.pages.iter().map(|child| child.count).sum::<u64>()
    }

    fn child_for(&self, key: &T::Key) -> usize {
        self.pages.partition_point(|child| child.first <= *key).saturating_sub(1)
    }

    /// For each key, the last entry at or before it.
    pub fn floors(&self, pages: &dyn Pages, keys: &[&T::Key]) -> Result<Vec<Option<T>>> {
        let mut found = vec![None; keys.len()];
        let mut at: Vec<(usize, Option<Arc<Node<T>>>)> = (0..keys.len()).map(|index| (index, None)).collect();
        for depth in 0.. {
            check_depth(depth)?;
            let (mut wanted, mut waiting) = (Vec::new(), Vec::new());
            for (index, node) in &at {
                let (node, key) = (node.as_deref().unwrap_or(self), keys[*index]);
                if let Some(child) = node.pages.get(node.child_for(key)) {
                    if wanted.last() != Some(&child.page) {
                        wanted.push(child.page);
                    }
                    waiting.push((*index, wanted.len() - 1));
                } else {
                    found[*index] =
                        node.entries[..node.entries.partition_point(|entry| entry.key() <= key)].last().cloned();
                }
            }
            if waiting.is_empty() {
                break;
            }
            let nodes = load(pages, &wanted)?;
            at = waiting.into_iter().map(|(index, page)| (index, Some(nodes[page].clone()))).collect();
        }
        Ok(found)
    }

    pub fn get_many(&self, pages: &dyn Pages, keys: &[&T::Key]) -> Result<Vec<Option<T>>> {
        Ok(self
            .floors(pages, keys)?
            .into_iter()
            .zip(keys)
            .map(|(entry, key)| entry.filter(|entry| entry.key() == *key))
            .collect())
    }

    pub fn get(&self, pages: &dyn Pages, key: &T::Key) -> Result<Option<T>> {
        Ok(self.get_many(pages, &[key])?.pop().flatten())
    }

    /// Visits, in no fixed order, the entries of the pages for which `enter` is true.
    pub fn walk(
        roots: &[&Self],
        pages: &dyn Pages,
        mut enter: impl FnMut(&Child<T::Key>) -> bool,
        mut visit: impl FnMut(&T) -> Result<()>,
    ) -> Result<()> {
        const PAGES_AT_ONCE: usize = 512;
        let mut step = |node: &Self, next: &mut Vec<PageRef>| {
            next.extend(node.pages.iter().filter(|child| enter(child)).map(|child| child.page));
            node.entries.iter().try_for_each(&mut visit)
        };
        let mut level = Vec::new();
        roots.iter().try_for_each(|root| step(root, &mut level))?;
        for depth in 0.. {
            if level.is_empty() {
                break;
            }
            check_depth(depth)?;
            for batch in std::mem::take(&mut level).chunks(PAGES_AT_ONCE) {
                load(pages, batch)?.iter().try_for_each(|node| step(node, &mut level))?;
            }
        }
        Ok(())
    }

    /// In key order, the entries whose bounds pass `wanted`.
    pub fn select(&self, pages: &dyn Pages, wanted: impl Fn(&Region) -> bool) -> Result<Vec<T>> {
        let mut found = Vec::new();
        let keep = |entry: &T| {
            found.extend(wanted(&entry.bounds()).then(|| entry.clone()));
            Ok(())
        };
        Node::walk(&[self], pages, |child| wanted(&child.region()), keep)?;
        found.sort_by(|a, b| a.key().cmp(b.key()));
        Ok(found)
    }

    /// In key order, the entries from the last one at or before `low` up to `high`.
    pub fn span(&self, pages: &dyn Pages, low: &T::Key, high: &T::Key) -> Result<Vec<T>> {
        let (mut found, mut level) = (Vec::<T>::new(), vec![Arc::new(self.clone())]);
        for depth in 0.. {
            if level.is_empty() {
                break;
            }
            check_depth(depth)?;
            let mut next = Vec::new();
            for node in &level {
                let floor = node.entries.partition_point(|entry| entry.key() <= low).saturating_sub(1);
                found.extend(node.entries[floor..].iter().take_while(|entry| entry.key() <= high).cloned());
                next.extend(
                    node.pages[node.child_for(low)..]
                        .iter()
                        .take_while(|child| child.first <= *high)
                        .map(|child| child.page),
                );
            }
            level = load(pages, &next)?;
        }
        found.sort_by(|a, b| a.key().cmp(b.key()));
        Ok(found)
    }

    pub fn all(&self, pages: &dyn Pages) -> Result<Vec<T>> {
        self.select(pages, |_| true)
    }

    /// The entries that differ from those of `other`, in key order. Shared pages are not read.
    pub fn diff(&self, other: &Self, pages: &dyn Pages) -> Result<Vec<Difference<T>>> {
        let mut sides: BTreeMap<T::Key, Difference<T>> = BTreeMap::new();
        let mut level = [vec![Arc::new(self.clone())], vec![Arc::new(other.clone())]];
        for depth in 0.. {
            check_depth(depth)?;
            level[0]
                .iter()
                .flat_map(|node| &node.entries)
                .for_each(|entry| sides.entry(entry.key().clone()).or_default().0 = Some(entry.clone()));
            level[1]
                .iter()
                .flat_map(|node| &node.entries)
                .for_each(|entry| sides.entry(entry.key().clone()).or_default().1 = Some(entry.clone()));
            let [old, new] = level
                .map(|nodes| nodes.iter().flat_map(|node| &node.pages).map(|child| child.page).collect::<HashSet<_>>());
            let wanted: Vec<PageRef> = old.difference(&new).chain(new.difference(&old)).copied().collect();
            if wanted.is_empty() {
                break;
            }
            let mut nodes = load(pages, &wanted)?;
            let added = nodes.split_off(old.difference(&new).count());
            level = [nodes, added];
        }
        Ok(sides.into_values().filter(|(old, new)| old != new).collect())
    }

    /// The root after setting or removing the entries of `changes`, which are sorted by key.
    pub fn updated(
        &self,
        pages: &dyn Pages,
        changes: &[(&T::Key, Option<&T>)],
        writer: &mut PageWriter,
    ) -> Result<Self> {
        // Loads every page on the way in few round trips; the rewrite below finds them cached.
        for batch in changes.chunks(1 << 14).filter(|_| !self.pages.is_empty()) {
            self.floors(pages, &batch.iter().map(|change| change.0).collect::<Vec<_>>())?;
        }
        let mut root = self.changed(pages, changes, writer)?;
        while root.entries.len() > T::ROOT_WIDTH.0 || root.pages.len() > T::ROOT_WIDTH.1 {
            root = Node { entries: Vec::new(), pages: root.write(writer) };
        }
        Ok(root)
    }

    /// This node with the changes made, perhaps too wide for a page.
    fn changed(
        &self,
        pages: &dyn Pages,
        mut changes: &[(&T::Key, Option<&T>)],
        writer: &mut PageWriter,
    ) -> Result<Self> {
        let mut node = Node::default();
        if self.pages.is_empty() {
            let mut old = self.entries.iter().peekable();
            for (key, entry) in changes {
                node.entries.extend(std::iter::from_fn(|| old.next_if(|old| old.key() < key)).cloned());
                old.next_if(|old| old.key() == *key);
                node.entries.extend(entry.cloned());
            }
            node.entries.extend(old.cloned());
        }
        for (index, child) in self.pages.iter().enumerate() {
            let mine;
            (mine, changes) = changes.split_at(changes.partition_point(|change| self.child_for(change.0) == index));
            match mine {
                [] => node.pages.push(child.clone()),
                _ => node
                    .pages
                    .extend(load_one::<T>(pages, Some(child.page))?.changed(pages, mine, writer)?.write(writer)),
            }
        }
        Ok(node)
    }

    /// Stores the node as however many pages it needs.
    fn write(self, writer: &mut PageWriter) -> Vec<Child<T::Key>> {
        let leaves = pieces(self.entries, T::PAGE_WIDTH).into_iter().map(|entries| Node { entries, pages: Vec::new() });
        let inner = pieces(self.pages, T::PAGE_WIDTH).into_iter().map(|pages| Node { entries: Vec::new(), pages });
        let child = |node: Node<T>| {
            let first = node.entries.first().map(T::key).or(node.pages.first().map(|child| &child.first))?.clone();
            let hull = node
                .entries
                .iter()
                .map(T::bounds)
                .chain(node.pages.iter().map(Child::region))
                .reduce(|a, b| a.hull(&b))?;
            Some(Child {
                first,
                count: node.count(),
                bounds: [hull.origin, hull.extent].concat(),
                page: writer.put(node),
            })
        };
        leaves.chain(inner).filter_map(child).collect()
    }
}
