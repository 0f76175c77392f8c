//! Reading a tree in key order, alone or beside another, with a bounded number of pages in memory.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use ndlake_array::{Region, Result};

use super::tree::{Child, Item, Node, PageRef, Pages, check_depth, load};

/// An entry before and after; at least one side is present.
pub(crate) type EntryPair<T> = (Option<T>, Option<T>);

enum Ahead<T: Item> {
    /// With its depth.
    Page(PageRef, usize),
    /// With the number of entries that have been passed.
    Leaf(Arc<Node<T>>, usize),
}

/// Says whether to enter a page, given the first key of its next sibling if it has one.
type Enter<'a, T> = &'a mut dyn FnMut(&Child<<T as Item>::Key>, Option<&<T as Item>::Key>) -> bool;

/// What a scan has yet to pass, in key order.
pub(crate) struct Frontier<T: Item>(VecDeque<Ahead<T>>);

impl<T: Item> Frontier<T> {
    pub fn new(root: &Node<T>, enter: Enter<'_, T>) -> Self {
        Frontier(Self::contents(Arc::new(root.clone()), 0, enter).into())
    }

    fn contents(node: Arc<Node<T>>, depth: usize, enter: Enter<'_, T>) -> Vec<Ahead<T>> {
        if !node.entries.is_empty() {
            return vec![Ahead::Leaf(node, 0)];
        }
        let entered = node
            .pages
            .iter()
            .enumerate()
            .filter(|(index, child)| enter(child, node.pages.get(index + 1).map(|next| &next.first)));
        entered.map(|(_, child)| Ahead::Page(child.page, depth + 1)).collect()
    }

    /// Takes the pages that come before any entry, with their depths.
    fn take_leading(&mut self, most: usize) -> Vec<(PageRef, usize)> {
        let leading = self.0.iter().take(most).map_while(|ahead| match ahead {
            Ahead::Page(page, depth) => Some((*page, *depth)),
            Ahead::Leaf(..) => None,
        });
        let leading: Vec<_> = leading.collect();
        self.0.drain(..leading.len());
        leading
    }

    /// Puts the contents of the pages that were taken in their place.
    fn put_back(&mut self, taken: &[(PageRef, usize)], nodes: Vec<Arc<Node<T>>>, enter: Enter<'_, T>) -> Result<()> {
        for (&(_, depth), node) in taken.iter().zip(nodes).rev() {
            check_depth(depth)?;
            Self::contents(node, depth, enter).into_iter().rev().for_each(|ahead| self.0.push_front(ahead));
        }
        Ok(())
    }

    fn pages(&self) -> impl Iterator<Item = PageRef> {
        self.0.iter().filter_map(|ahead| if let Ahead::Page(page, _) = ahead { Some(*page) } else { None })
    }

    fn is_at_page(&self) -> bool {
        matches!(self.0.front(), Some(Ahead::Page(..)))
    }

    fn peek(&self) -> Option<&T> {
        if let Ahead::Leaf(node, passed) = self.0.front()? { node.entries.get(*passed) } else { None }
    }

    fn pass(&mut self) {
        if let Some(Ahead::Leaf(node, passed)) = self.0.front_mut() {
            *passed += 1;
            if *passed == node.entries.len() {
                self.0.pop_front();
            }
        }
    }

    /// The next entry that passes `keep`.
    pub fn next(&mut self, pages: &dyn Pages<T>, enter: Enter<'_, T>, keep: impl Fn(&T) -> bool) -> Result<Option<T>> {
        loop {
            while self.is_at_page() {
                let taken = self.take_leading(pages.at_once());
                self.put_back(&taken, pages.load(&taken.iter().map(|page| page.0).collect::<Vec<_>>())?, enter)?;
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

/// Brings both sides to an entry or to their end. Pages that they share are not read.
fn advance<T: Item>(sides: &mut [Frontier<T>; 2], pages: &dyn Pages<T>) -> Result<()> {
    while sides.iter().any(Frontier::is_at_page) {
        let first: HashSet<PageRef> = sides[0].pages().collect();
        let shared: HashSet<PageRef> = sides[1].pages().filter(|page| first.contains(page)).collect();
        let taken = sides.each_mut().map(|side| {
            side.0.retain(|ahead| !matches!(ahead, Ahead::Page(page, _) if shared.contains(page)));
            side.take_leading(pages.at_once().div_ceil(2))
        });
        let mut nodes = load(pages, &taken.iter().flatten().map(|page| page.0).collect::<Vec<_>>())?;
        sides[1].put_back(&taken[1], nodes.split_off(taken[0].len()), &mut |_, _| true)?;
        sides[0].put_back(&taken[0], nodes, &mut |_, _| true)?;
    }
    Ok(())
}

/// The entries that pass `keep`, of the pages for which `enter` is true.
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

/// The entries whose bounds pass `wanted`.
pub(crate) fn select<'a, T: Item + 'a>(
    root: &Node<T>,
    pages: &'a dyn Pages<T>,
    wanted: impl Fn(&Region) -> bool + Copy + 'a,
) -> Box<dyn Iterator<Item = Result<T>> + 'a> {
    walk(root, pages, move |child, _| wanted(&child.region()), move |entry| wanted(&entry.bounds()))
}

/// The entries that differ between two trees.
pub(crate) fn diff<'a, T: Item + 'a>(
    old: &Node<T>,
    new: &Node<T>,
    pages: &'a dyn Pages<T>,
) -> Box<dyn Iterator<Item = Result<EntryPair<T>>> + 'a> {
    let mut sides = [old, new].map(|root| Frontier::new(root, &mut |_, _| true));
    let mut next = move || loop {
        advance(&mut sides, pages)?;
        let (old, new) = match (sides[0].peek(), sides[1].peek()) {
            (None, None) => return Ok(None),
            (Some(old), Some(new)) => {
                (Some(old).filter(|_| old.key() <= new.key()), Some(new).filter(|_| new.key() <= old.key()))
            }
            one_side => one_side,
        };
        let found = (old != new).then(|| (old.cloned(), new.cloned()));
        let taken = [old.is_some(), new.is_some()];
        sides.iter_mut().zip(taken).filter(|side| side.1).for_each(|side| side.0.pass());
        if found.is_some() {
            return Ok(found);
        }
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}
