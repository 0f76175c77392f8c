//! A tensor's chunk map, in the tensor's own coordinates.
//!
//! When whole chunks are dropped from the start of an axis, the others keep their keys, and the tensor gets an *offset*:
//! the key at which its first cell now is. So a *stored* entry, as a page has it, lies further by that offset than the
//! same entry as the tensor *sees* it. Until a draft is committed, its map still has the entries before the offset.

use ndlake_array::{Region, Result};

use super::entry::{ChunkEntry, TensorEntry};
use super::scan::{self, EntryPair};
use super::tree::{Node, Pages};
use super::update::{PageSink, Update, updated};
use crate::stream::{filtered, joined};

/// A stream of a chunk map's entries, in key order.
pub(crate) type Entries<'a> = Box<dyn Iterator<Item = Result<ChunkEntry>> + 'a>;

/// An offset for each axis, or none at all.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Offset(pub Vec<u64>);

impl Offset {
    /// The key under which the chunk at `origin` is stored.
    pub fn key(&self, origin: &[u64]) -> Vec<u64> {
        let mut key = origin.to_vec();
        for (at, offset) in key.iter_mut().zip(&self.0) {
            *at += offset;
        }
        key
    }

    /// The inverse of [`Offset::key`]; `None` for a point before the offset.
    pub fn origin(&self, key: &[u64]) -> Option<Vec<u64>> {
        let mut origin = key.to_vec();
        for (at, &offset) in origin.iter_mut().zip(&self.0) {
            *at = at.checked_sub(offset)?;
        }
        Some(origin)
    }

    /// A stored entry as the tensor sees it; `None` if it lies before the offset.
    pub fn seen(&self, entry: ChunkEntry) -> Option<ChunkEntry> {
        if self.0.is_empty() {
            return Some(entry);
        }
        let origin = self.origin(&entry.origin)?;
        if entry.low.is_empty() {
            return Some(entry.moved_to(origin));
        }
        Some(ChunkEntry { origin, low: self.origin(&entry.low)?, ..entry })
    }

    /// The inverse of [`Offset::seen`].
    pub fn stored(&self, entry: ChunkEntry) -> ChunkEntry {
        if self.0.is_empty() {
            return entry;
        }
        let origin = self.key(&entry.origin);
        if entry.low.is_empty() {
            return entry.moved_to(origin);
        }
        ChunkEntry { origin, low: self.key(&entry.low), ..entry }
    }

    /// Whether the part of a stored box that the tensor sees passes `wanted`.
    pub fn passes(&self, mut stored: Region, wanted: impl Fn(&Region) -> bool) -> bool {
        for ((at, len), &offset) in stored.origin.iter_mut().zip(&mut stored.extent).zip(&self.0) {
            *len = len.saturating_sub(offset.saturating_sub(*at));
            *at = at.saturating_sub(offset);
            if *len == 0 {
                return false;
            }
        }
        wanted(&stored)
    }
}

/// The chunk map of one tensor, with the source of its pages.
#[derive(Clone)]
pub(crate) struct ChunkMap<'root, 'pages> {
    root: &'root Node<ChunkEntry>,
    offset: Offset,
    pages: &'pages dyn Pages<ChunkEntry>,
}

impl<'root, 'pages> ChunkMap<'root, 'pages> {
    pub fn of(tensor: &'root TensorEntry, pages: &'pages dyn Pages<ChunkEntry>) -> Self {
        ChunkMap { root: &tensor.map, offset: Offset(tensor.offset()), pages }
    }

    /// The entry at each of `origins`.
    pub fn get_many(&self, origins: &[&Vec<u64>]) -> Result<Vec<Option<ChunkEntry>>> {
        if self.offset.0.is_empty() {
            return self.root.get_many(self.pages, origins);
        }
        let keys = Vec::from_iter(origins.iter().map(|origin| self.offset.key(origin)));
        let stored = self.root.get_many(self.pages, &Vec::from_iter(&keys))?;
        Ok(stored.into_iter().map(|entry| self.offset.seen(entry?)).collect())
    }

    /// The entries whose box of cells passes `wanted`.
    pub fn select(&self, wanted: impl Fn(&Region) -> bool + Copy + 'pages) -> Entries<'pages> {
        let [for_pages, for_entries, offset] = [(); 3].map(|()| self.offset.clone());
        let stored = scan::walk(
            self.root,
            self.pages,
            move |child, _| for_pages.passes(child.region(), wanted),
            move |entry| for_entries.passes(entry.region(), wanted),
        );
        Box::new(stored.filter_map(move |entry| entry.map(|entry| offset.seen(entry)).transpose()))
    }

    /// The entries that differ in `new`.
    pub fn diff(&self, new: &ChunkMap<'_, 'pages>) -> Box<dyn Iterator<Item = Result<EntryPair<ChunkEntry>>> + 'pages> {
        if self.offset != new.offset {
            let pairs = joined(self.select(|_| true), new.select(|_| true), |a, b| a.origin.cmp(&b.origin));
            return Box::new(filtered(pairs, |(old, new)| old != new));
        }
        let offset = self.offset.clone();
        let seen = move |entry: Option<ChunkEntry>| offset.seen(entry?);
        let pairs = scan::diff(self.root, new.root, self.pages);
        let pairs = pairs.map(move |pair| pair.map(|(old, new)| (seen(old), seen(new))));
        Box::new(filtered(pairs, |(old, new)| old != new))
    }

    /// The root after the sorted `updates`, and without the entries before the offset. New pages go to `sink`.
    pub fn updated(
        &self,
        updates: impl Iterator<Item = Result<Update<ChunkEntry>>>,
        sink: &mut dyn PageSink<ChunkEntry>,
    ) -> Result<Node<ChunkEntry>> {
        let offset = &self.offset;
        let stored =
            |(origin, entry): Update<ChunkEntry>| (offset.key(&origin), entry.map(|entry| offset.stored(entry)));
        let dropped = scan::select(self.root, self.pages, |region| offset.origin(&region.origin).is_none());
        let all = joined(dropped, updates.map(|update| update.map(stored)), |entry, (key, _)| entry.origin.cmp(key));
        let update_of =
            |(dropped, update): (Option<ChunkEntry>, _)| Option::or(update, dropped.map(|entry| (entry.origin, None)));
        let mut all = all.filter_map(|pair| pair.map(update_of).transpose()).peekable();
        if all.peek().is_none() {
            return Ok(self.root.clone());
        }
        updated(self.root, self.pages, all, sink)
    }
}
