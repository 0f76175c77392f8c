//! Reading a paged tree in key order, alone or beside another tree, with a bounded number of pages in memory.
//!
//! A *page* is a stored node of the tree: a leaf with entries, or an inner node with children. A page never changes,
//! so two trees that refer to the same page have the same entries below it.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use ndlake_array::{Region, Result};

use super::tree::{Child, Item, Node, PageRef, Pages, check_depth, load};

/// An entry before and after; at least one side is present.
pub(crate) type EntryPair<T> = (Option<T>, Option<T>);

/// A page that a scan has not loaded yet.
#[derive(Clone, Copy)]
struct UnloadedPage {
    page: PageRef,
    /// How many levels below the root the page is.
    depth: usize,
}

/// A part of the tree that lies ahead of a scan.
enum Ahead<T: Item> {
    Page(UnloadedPage),
    /// A loaded leaf, whose first `passed` entries are behind the scan.
    Leaf {
        node: Arc<Node<T>>,
        passed: usize,
    },
}

impl<T: Item> Ahead<T> {
    fn unloaded(&self) -> Option<UnloadedPage> {
        match self {
            Ahead::Page(unloaded) => Some(*unloaded),
            Ahead::Leaf { .. } => None,
        }
    }
}

/// Says whether to enter a page, given the first key of its next sibling if it has one.
type Enter<'a, T> = &'a mut dyn FnMut(&Child<<T as Item>::Key>, Option<&<T as Item>::Key>) -> bool;

/// The position of a scan, as the parts of the tree that it has yet to pass.
pub(crate) struct Frontier<T: Item> {
    /// In key order.
    ahead: VecDeque<Ahead<T>>,
}

impl<T: Item> Frontier<T> {
    /// A scan that stands before the first entry of the tree.
    pub fn new(root: &Node<T>, enter: Enter<'_, T>) -> Self {
        Frontier { ahead: Self::contents(Arc::new(root.clone()), 0, enter).into() }
    }

    /// The node itself if it is a leaf, and otherwise those of its children that `enter` accepts.
    fn contents(node: Arc<Node<T>>, depth: usize, enter: Enter<'_, T>) -> Vec<Ahead<T>> {
        if !node.entries.is_empty() {
            return vec![Ahead::Leaf { node, passed: 0 }];
        }

        let mut entered = Vec::new();
        for (index, child) in node.pages.iter().enumerate() {
            let next_key = node.pages.get(index + 1).map(|next| &next.first);
            if enter(child, next_key) {
                entered.push(Ahead::Page(UnloadedPage { page: child.page, depth: depth + 1 }));
            }
        }
        entered
    }

    /// Removes and returns up to `limit` unloaded pages that come before the next loaded leaf.
    fn take_leading(&mut self, limit: usize) -> Vec<UnloadedPage> {
        let leading: Vec<_> = self.ahead.iter().take(limit).map_while(Ahead::unloaded).collect();
        self.ahead.drain(..leading.len());
        leading
    }

    /// Puts the contents of `nodes`, which were loaded from the `taken` pages, where those pages were.
    fn put_back(&mut self, taken: &[UnloadedPage], nodes: Vec<Arc<Node<T>>>, enter: Enter<'_, T>) -> Result<()> {
        for (unloaded, node) in taken.iter().zip(nodes).rev() {
            check_depth(unloaded.depth)?;
            for ahead in Self::contents(node, unloaded.depth, enter).into_iter().rev() {
                self.ahead.push_front(ahead);
            }
        }
        Ok(())
    }

    fn unloaded_pages(&self) -> impl Iterator<Item = PageRef> {
        self.ahead.iter().filter_map(Ahead::unloaded).map(|unloaded| unloaded.page)
    }

    /// Whether a page must be loaded before the next entry can be seen.
    fn is_at_page(&self) -> bool {
        matches!(self.ahead.front(), Some(Ahead::Page(_)))
    }

    /// The next entry; `None` at the end, or if its page is not loaded.
    fn peek(&self) -> Option<&T> {
        match self.ahead.front()? {
            Ahead::Leaf { node, passed } => node.entries.get(*passed),
            Ahead::Page(_) => None,
        }
    }

    /// Moves past the entry that [`Frontier::peek`] gives.
    fn pass(&mut self) {
        if let Some(Ahead::Leaf { node, passed }) = self.ahead.front_mut() {
            *passed += 1;
            if *passed == node.entries.len() {
                self.ahead.pop_front();
            }
        }
    }

    /// The next entry that `keep` accepts.
    pub fn next(&mut self, pages: &dyn Pages<T>, enter: Enter<'_, T>, keep: impl Fn(&T) -> bool) -> Result<Option<T>> {
        loop {
            while self.is_at_page() {
                let taken = self.take_leading(pages.at_once());
                let refs: Vec<_> = taken.iter().map(|unloaded| unloaded.page).collect();
                self.put_back(&taken, pages.load(&refs)?, enter)?;
            }

            let Some(entry) = self.peek() else { return Ok(None) };
            let kept = keep(entry).then(|| entry.clone());
            self.pass();
            if kept.is_some() {
                return Ok(kept);
            }
        }
    }
}

/// Loads pages until each of two scans is at an entry or at its end. Pages that both have ahead are skipped unread.
fn advance<T: Item>(
    old: &mut Frontier<T>,
    new: &mut Frontier<T>,
    pages: &dyn Pages<T>,
    enter: Enter<'_, T>,
) -> Result<()> {
    while old.is_at_page() || new.is_at_page() {
        let old_pages: HashSet<PageRef> = old.unloaded_pages().collect();
        let shared: HashSet<PageRef> = new.unloaded_pages().filter(|page| old_pages.contains(page)).collect();
        let is_unshared = |ahead: &Ahead<T>| ahead.unloaded().is_none_or(|unloaded| !shared.contains(&unloaded.page));
        old.ahead.retain(is_unshared);
        new.ahead.retain(is_unshared);

        let limit = pages.at_once().div_ceil(2);
        let old_taken = old.take_leading(limit);
        let new_taken = new.take_leading(limit);
        let refs: Vec<_> = old_taken.iter().chain(&new_taken).map(|unloaded| unloaded.page).collect();
        let mut old_nodes = load(pages, &refs)?;
        let new_nodes = old_nodes.split_off(old_taken.len());

        new.put_back(&new_taken, new_nodes, enter)?;
        old.put_back(&old_taken, old_nodes, enter)?;
    }
    Ok(())
}

/// Moves two scans past the next key at which their entries differ, and returns those entries.
fn next_difference<T: Item>(
    old: &mut Frontier<T>,
    new: &mut Frontier<T>,
    pages: &dyn Pages<T>,
    enter: Enter<'_, T>,
) -> Result<Option<EntryPair<T>>> {
    loop {
        advance(old, new, pages, enter)?;

        // Only the entries with the lowest key take part.
        let (old_entry, new_entry) = match (old.peek(), new.peek()) {
            (None, None) => return Ok(None),
            (Some(a), Some(b)) if a.key() < b.key() => (Some(a), None),
            (Some(a), Some(b)) if a.key() > b.key() => (None, Some(b)),
            entries => entries,
        };
        let difference = (old_entry != new_entry).then(|| (old_entry.cloned(), new_entry.cloned()));

        if old_entry.is_some() {
            old.pass();
        }
        if new_entry.is_some() {
            new.pass();
        }
        if difference.is_some() {
            return Ok(difference);
        }
    }
}

/// The entries that `keep` accepts, in the pages that `enter` accepts. `enter` is also given the first key of the
/// page's next sibling, if it has one.
pub(crate) fn walk<'a, T: Item + 'a>(
    root: &Node<T>,
    pages: &'a dyn Pages<T>,
    mut enter: impl FnMut(&Child<T::Key>, Option<&T::Key>) -> bool + 'a,
    keep: impl Fn(&T) -> bool + 'a,
) -> Box<dyn Iterator<Item = Result<T>> + 'a> {
    let mut frontier = Frontier::new(root, &mut enter);
    Box::new(std::iter::from_fn(move || frontier.next(pages, &mut enter, &keep).transpose()))
}

pub(crate) fn all<T: Item>(root: &Node<T>, pages: &dyn Pages<T>) -> Result<Vec<T>> {
    walk(root, pages, |_, _| true, |_| true).collect()
}

/// The entries whose names begin with `prefix`. It reads only the pages that may have some.
pub(crate) fn with_prefix<'a, T: Item<Key = String> + 'a>(
    root: &Node<T>,
    pages: &'a dyn Pages<T>,
    prefix: &'a str,
) -> Box<dyn Iterator<Item = Result<T>> + 'a> {
    walk(root, pages, move |child, next| may_have(prefix, child, next), move |entry| entry.key().starts_with(prefix))
}

/// Whether a name that begins with `prefix` may be below `child`, whose next sibling begins with the name `next`.
pub(crate) fn may_have(prefix: &str, child: &Child<String>, next: Option<&String>) -> bool {
    (*child.first < *prefix || child.first.starts_with(prefix)) && next.is_none_or(|next| **next > *prefix)
}

/// The entries whose bounds pass `wanted`.
pub(crate) fn select<'a, T: Item + 'a>(
    root: &Node<T>,
    pages: &'a dyn Pages<T>,
    wanted: impl Fn(&Region) -> bool + Copy + 'a,
) -> Box<dyn Iterator<Item = Result<T>> + 'a> {
    walk(root, pages, move |child, _| wanted(&child.region()), move |entry| wanted(&entry.bounds()))
}

/// The entries that differ between two trees, in the pages that `enter` accepts.
pub(crate) fn diff_where<'a, T: Item + 'a>(
    old: &Node<T>,
    new: &Node<T>,
    pages: &'a dyn Pages<T>,
    mut enter: impl FnMut(&Child<T::Key>, Option<&T::Key>) -> bool + 'a,
) -> Box<dyn Iterator<Item = Result<EntryPair<T>>> + 'a> {
    let mut old = Frontier::new(old, &mut enter);
    let mut new = Frontier::new(new, &mut enter);
    Box::new(std::iter::from_fn(move || next_difference(&mut old, &mut new, pages, &mut enter).transpose()))
}

/// The entries that differ between two trees. Pages that the trees share are mostly skipped unread.
pub(crate) fn diff<'a, T: Item + 'a>(
    old: &Node<T>,
    new: &Node<T>,
    pages: &'a dyn Pages<T>,
) -> Box<dyn Iterator<Item = Result<EntryPair<T>>> + 'a> {
    diff_where(old, new, pages, |_, _| true)
}
