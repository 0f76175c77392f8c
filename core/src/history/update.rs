//! Applying a sorted stream of updates to a copy-on-write tree. Only the pages on the paths to updated keys are written
//! anew, and the new tree shares all others with the old one.
//!
//! A *page* is a stored node: a leaf with `entries`, or an inner node whose `pages` refer to its children. The root is
//! returned to the caller, and is not stored here.

use std::iter::Peekable;

use ndlake_array::{Region, Result};

use super::tree::{Child, Item, Node, PageRef, Pages, check_depth, load_one};
use crate::stream::{counted, next_if};

/// Where new pages go.
pub(crate) trait PageSink<T: Item> {
    fn put(&mut self, node: Node<T>) -> Result<PageRef>;
}

/// A key with its new entry, or with none to remove it.
pub(crate) type Update<T> = (<T as Item>::Key, Option<T>);

/// The root of the tree after the `updates`, which are sorted by key. New pages go to `sink`.
pub(crate) fn updated<T: Item>(
    root: &Node<T>,
    pages: &dyn Pages<T>,
    updates: impl Iterator<Item = Result<Update<T>>>,
    sink: &mut dyn PageSink<T>,
) -> Result<Node<T>> {
    let mut builder = Builder { open: vec![Node::default()], sink };
    builder.rewrite(root, None, pages, &mut prefetched(root, pages, updates).peekable())?;

    let is_too_wide = |root: &Node<T>| root.entries.len() > T::ROOT_ENTRIES || root.pages.len() > T::ROOT_CHILDREN;
    while builder.open.len() > 1 || is_too_wide(&builder.open[0]) {
        builder.close()?;
    }
    Ok(builder.open.remove(0))
}

/// Passes `updates` on, but first loads the pages that each batch of them touches, in few round trips. The rewrite,
/// which asks for one page at a time, then finds them cached.
fn prefetched<T: Item>(
    root: &Node<T>,
    pages: &dyn Pages<T>,
    updates: impl Iterator<Item = Result<Update<T>>>,
) -> impl Iterator<Item = Result<Update<T>>> {
    let load_pages = move |batch: Vec<Update<T>>| -> Result<Vec<Update<T>>> {
        let keys: Vec<&T::Key> = batch.iter().map(|(key, _)| key).collect();
        root.floors(pages, &keys)?;
        Ok(batch)
    };
    counted(updates, 8 * pages.at_once()).flat_map(move |batch| match batch.and_then(load_pages) {
        Ok(batch) => batch.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    })
}

/// Whether `key` lies before `end`. `None` is the end of the tree.
fn is_before<K: Ord>(key: &K, end: Option<&K>) -> bool {
    end.is_none_or(|end| key < end)
}

/// Builds the new tree in key order.
struct Builder<'a, T: Item> {
    /// The unfinished new nodes, from the root down to the node of the latest update.
    open: Vec<Node<T>>,
    sink: &'a mut dyn PageSink<T>,
}

impl<T: Item> Builder<'_, T> {
    /// Fills the innermost open node from `old` and the updates before the key `end`.
    fn rewrite(
        &mut self,
        old: &Node<T>,
        end: Option<&T::Key>,
        pages: &dyn Pages<T>,
        updates: &mut Peekable<impl Iterator<Item = Result<Update<T>>>>,
    ) -> Result<()> {
        check_depth(self.open.len() - 1)?;
        if old.pages.is_empty() {
            return self.rewrite_leaf(&old.entries, end, updates);
        }

        for (index, child) in old.pages.iter().enumerate() {
            let child_end = old.pages.get(index + 1).map(|next| &next.first).or(end);
            let is_touched = match updates.peek() {
                Some(Ok((key, _))) => is_before(key, child_end),
                // The leaf below takes the error from the stream and returns it.
                Some(Err(_)) => true,
                None => false,
            };
            if is_touched {
                self.open.push(Node::default());
                let node = load_one(pages, Some(child.page))?;
                self.rewrite(&node, child_end, pages, updates)?;
                self.close()?;
            } else {
                self.add([], [child.clone()])?;
            }
        }
        Ok(())
    }

    /// Merges the entries of an old leaf with the updates before the key `end`, into the innermost open node.
    fn rewrite_leaf(
        &mut self,
        old: &[T],
        end: Option<&T::Key>,
        updates: &mut Peekable<impl Iterator<Item = Result<Update<T>>>>,
    ) -> Result<()> {
        let mut old = old.iter().peekable();
        while let Some((key, entry)) = next_if(updates, |(key, _)| is_before(key, end))? {
            let passed = std::iter::from_fn(|| old.next_if(|old| *old.key() <= key));
            let unchanged = passed.filter(|old| *old.key() != key).cloned();
            self.add(unchanged.chain(entry), [])?;
        }
        self.add(old.cloned(), [])
    }

    /// Adds entries or children to the innermost open node. When a node gets as wide as two pages, one full page of it
    /// is stored and listed in its parent.
    fn add(
        &mut self,
        entries: impl IntoIterator<Item = T>,
        children: impl IntoIterator<Item = Child<T::Key>>,
    ) -> Result<()> {
        let mut level = self.open.len() - 1;
        self.open[level].entries.extend(entries);
        self.open[level].pages.extend(children);

        while self.open[level].width() >= 2 * T::PAGE_WIDTH {
            let Node { entries, pages } = &mut self.open[level];
            let full = Node {
                entries: entries.drain(..entries.len().min(T::PAGE_WIDTH)).collect(),
                pages: pages.drain(..pages.len().min(T::PAGE_WIDTH)).collect(),
            };
            let children = self.write(full)?;

            if level == 0 {
                // The root has split, so the tree grows by a level.
                self.open.insert(0, Node::default());
            } else {
                level -= 1;
            }
            self.open[level].pages.extend(children);
        }
        Ok(())
    }

    /// Stores the innermost open node, and lists it in its parent.
    fn close(&mut self) -> Result<()> {
        let node = self.open.pop().unwrap_or_default();
        let children = self.write(node)?;
        if self.open.is_empty() {
            self.open.push(Node::default());
        }
        self.add([], children)
    }

    /// Stores a node as however many pages it needs, and returns the references to them.
    fn write(&mut self, node: Node<T>) -> Result<Vec<Child<T::Key>>> {
        let leaves = pieces(node.entries, T::PAGE_WIDTH).into_iter().map(|entries| Node { entries, pages: Vec::new() });
        let inner = pieces(node.pages, T::PAGE_WIDTH).into_iter().map(|pages| Node { entries: Vec::new(), pages });

        let mut children = Vec::new();
        for node in leaves.chain(inner) {
            let (Some(first), Some(hull)) = (first_key(&node).cloned(), hull_of(&node)) else { continue };
            let count = node.count();
            let bounds = [hull.origin, hull.extent].concat();
            let page = self.sink.put(node)?;
            children.push(Child { first, page, count, bounds });
        }
        Ok(children)
    }
}

/// The lowest key below a node; `None` if the node is empty.
fn first_key<T: Item>(node: &Node<T>) -> Option<&T::Key> {
    node.entries.first().map(T::key).or(node.pages.first().map(|child| &child.first))
}

/// The box around all cells below a node; `None` if the node is empty.
fn hull_of<T: Item>(node: &Node<T>) -> Option<Region> {
    let boxes = node.entries.iter().map(T::bounds).chain(node.pages.iter().map(Child::region));
    boxes.reduce(|a, b| a.hull(&b))
}

/// Cuts `items` into the fewest pieces of at most `width`, whose lengths differ by at most one.
fn pieces<T>(items: Vec<T>, width: usize) -> Vec<Vec<T>> {
    let total = items.len();
    let count = total.div_ceil(width);
    let mut items = items.into_iter();

    let mut pieces = Vec::with_capacity(count);
    for piece in 0..count {
        let len = total * (piece + 1) / count - total * piece / count;
        pieces.push(items.by_ref().take(len).collect());
    }
    pieces
}
