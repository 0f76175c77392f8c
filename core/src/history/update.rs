//! Writing the pages of a changed tree as the changes stream by.

use std::iter::Peekable;

use ndlake_array::Result;

use super::tree::{Child, Item, Node, PageRef, Pages, check_depth, load_one};
use crate::stream::{counted, next_if};

/// Where new pages go.
pub(crate) trait PageSink<T: Item> {
    fn put(&mut self, node: Node<T>) -> Result<PageRef>;
}

/// A key with its new entry, or with none to remove it.
pub(crate) type Update<T> = (<T as Item>::Key, Option<T>);

/// The root after the `updates`, which are sorted by key.
pub(crate) fn updated<T: Item>(
    root: &Node<T>,
    pages: &dyn Pages<T>,
    updates: impl Iterator<Item = Result<Update<T>>>,
    sink: &mut dyn PageSink<T>,
) -> Result<Node<T>> {
    // Loads the pages on the way in few round trips; the rewrite then finds them cached.
    let prefetched = |batch: Vec<Update<T>>| {
        root.floors(pages, &batch.iter().map(|update| &update.0).collect::<Vec<_>>()).map(|_| batch)
    };
    let each = |batch: Result<Vec<_>>| {
        batch.and_then(prefetched).map_or_else(|error| vec![Err(error)], |batch| batch.into_iter().map(Ok).collect())
    };
    let mut builder = Builder { open: vec![Node::default()], sink };
    builder.rewrite(root, None, pages, &mut counted(updates, 8 * pages.at_once()).flat_map(each).peekable())?;
    let is_too_wide = |root: &Node<T>| root.entries.len() > T::ROOT_WIDTH.0 || root.pages.len() > T::ROOT_WIDTH.1;
    while builder.open.len() > 1 || is_too_wide(&builder.open[0]) {
        builder.close()?;
    }
    Ok(builder.open.remove(0))
}

struct Builder<'a, T: Item> {
    /// The new nodes on the path from the root to where the updates have got to.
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
            let mut old = old.entries.iter().peekable();
            while let Some((key, entry)) = next_if(updates, |update| end.is_none_or(|end| update.0 < *end))? {
                let passed = std::iter::from_fn(|| old.next_if(|old| *old.key() <= key));
                self.add(passed.filter(|old| *old.key() != key).cloned().chain(entry), [])?;
            }
            return self.add(old.cloned(), []);
        }
        for (index, child) in old.pages.iter().enumerate() {
            let end = old.pages.get(index + 1).map(|next| &next.first).or(end);
            if updates
                .peek()
                .is_some_and(|update| update.as_ref().map_or(true, |update| end.is_none_or(|end| update.0 < *end)))
            {
                self.open.push(Node::default());
                self.rewrite(&*load_one(pages, Some(child.page))?, end, pages, updates)?;
                self.close()?;
            } else {
                self.add([], [child.clone()])?;
            }
        }
        Ok(())
    }

    /// Adds to the innermost open node. A node that gets twice too wide sheds a full page.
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
                self.open.insert(0, Node::default())
            } else {
                level -= 1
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

    /// Stores a node as however many pages it needs.
    fn write(&mut self, node: Node<T>) -> Result<Vec<Child<T::Key>>> {
        let leaves = pieces(node.entries, T::PAGE_WIDTH).into_iter().map(|entries| Node { entries, pages: Vec::new() });
        let inner = pieces(node.pages, T::PAGE_WIDTH).into_iter().map(|pages| Node { entries: Vec::new(), pages });
        let child = |node: Node<T>| {
            let first = node.entries.first().map(T::key).or(node.pages.first().map(|child| &child.first))?.clone();
            let hull = node
                .entries
                .iter()
                .map(T::bounds)
                .chain(node.pages.iter().map(Child::region))
                .reduce(|a, b| a.hull(&b))?;
            let count = node.count();
            let bounds = [hull.origin, hull.extent].concat();
            Some(self.sink.put(node).map(|page| Child { first, page, count, bounds }))
        };
        leaves.chain(inner).filter_map(child).collect()
    }
}

/// Cuts into the fewest equal pieces of at most `width`.
fn pieces<T>(items: Vec<T>, width: usize) -> Vec<Vec<T>> {
    let total = items.len();
    let count = items.len().div_ceil(width);
    let mut items = items.into_iter();
    (0..count).map(|piece| items.by_ref().take(total * (piece + 1) / count - total * piece / count).collect()).collect()
}
