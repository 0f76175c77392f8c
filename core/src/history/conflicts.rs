//! The rule for applying a draft, the uncommitted changes to one tensor, to a head that has moved. Concurrent commits
//! and merges of branches both follow it.
//!
//! Three states of the tensor take part: `base` is what the draft began from, `ours` is what the draft makes of it, and
//! `theirs` is what the head has now. An *exclusive* draft depends on the whole tensor.
//!
//! A draft's `before` and `after` are the catalog entries of `base` and `ours`, and its `changes` are the chunks that
//! it wrote. Its `cleared` boxes are those in which it set every cell, even where that changed no chunk. With
//! `accepts_same_change`, as in a merge, it is no conflict if both sides made the same change.

use ndlake_array::{Conflict, Error, Region, Result};

use super::chunk_map::ChunkMap;
use super::draft::Draft;
use super::entry::{ChunkEntry, TensorEntry, same_cells};
use super::scan::EntryPair;
use super::tree::Pages;
use super::update::PageSink;
use crate::stream::{counted, filtered, joined};

/// The most conflicts that are listed for one tensor.
pub(crate) const MAX_CONFLICTS: usize = 10_000;

/// Merges one value: the result is that of the side that changed it, or `None` if both changed it differently.
fn three_way<T: PartialEq + Clone>(base: &T, ours: &T, theirs: &T) -> Option<T> {
    if ours == base {
        Some(theirs.clone())
    } else if theirs == base || theirs == ours {
        Some(ours.clone())
    } else {
        None
    }
}

/// The error for a conflict over a whole tensor, as opposed to some of its chunks.
fn tensor_conflict(name: &str, reason: &str) -> Error {
    Error::Conflict(vec![Conflict::new(name, None, reason)])
}

/// Whether the two chunks of every pair hold the same cells.
fn all_have_same_cells(pairs: impl Iterator<Item = Result<EntryPair<ChunkEntry>>>) -> Result<bool> {
    for pair in pairs {
        let (a, b) = pair?;
        if !same_cells(a.as_ref(), b.as_ref()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A key that sorts below `origin` and at or above every smaller origin. Empty if `origin` is all zeros.
fn key_just_below(origin: &[u64]) -> Vec<u64> {
    match origin.iter().rposition(|&at| at > 0) {
        Some(axis) => [&origin[..axis], &[origin[axis] - 1, u64::MAX]].concat(),
        None => Vec::new(),
    }
}

/// Whether two tensors have the same description and cells, even if different rows hold them.
fn are_equal(a: &TensorEntry, b: &TensorEntry, pages: &dyn Pages<ChunkEntry>) -> Result<bool> {
    Ok(a.shares_grid_with(b)
        && a.shape == b.shape
        && a.dims == b.dims
        && a.has_attributes_of(b)?
        && all_have_same_cells(ChunkMap::of(a, pages).diff(&ChunkMap::of(b, pages)))?)
}

impl Draft {
    /// The catalog entry after this draft is applied on top of `head`; `None` if the tensor is removed. New pages of
    /// the chunk map go to `writer`.
    pub fn apply(
        &self,
        name: &str,
        head: Option<&TensorEntry>,
        pages: &dyn Pages<ChunkEntry>,
        writer: &mut dyn PageSink<ChunkEntry>,
    ) -> Result<Option<TensorEntry>> {
        let target = if head == self.before.as_ref() { self.after.clone() } else { self.rebase(name, head, pages)? };
        let Some(mut entry) = target else { return Ok(None) };
        let changed = filtered(self.changes.iter(), |(_, change)| change.before != change.after);
        let updates = changed.map(|item| item.map(|(origin, change)| (origin, change.after.map(|entry| *entry))));
        entry.map = ChunkMap::of(&entry, pages).updated(updates, writer)?;
        Ok(Some(entry))
    }

    /// The catalog entry to which this draft's chunks are applied when `head` is not what the draft began from. It has
    /// the chunk map of `head` and the merged description. Fails if the two sides conflict.
    fn rebase(
        &self,
        name: &str,
        head: Option<&TensorEntry>,
        pages: &dyn Pages<ChunkEntry>,
    ) -> Result<Option<TensorEntry>> {
        // Both sides may have arrived at the same tensor.
        if self.changes.is_empty() && head == self.after.as_ref() && (self.accepts_same_change || self.exclusive) {
            return Ok(self.after.clone());
        }
        if self.accepts_same_change
            && self.exclusive
            && let (Some(ours), Some(theirs)) = (&self.after, head)
            && are_equal(ours, theirs, pages)?
        {
            return Ok(Some(theirs.clone()));
        }

        let Some(base) = &self.before else { return Err(tensor_conflict(name, "both sides created it")) };
        let (Some(ours), Some(theirs)) = (&self.after, head) else {
            return Err(tensor_conflict(name, "one side removed it and the other changed it"));
        };
        let entry = self.merge_descriptions(name, base, ours, theirs, pages)?;

        let mut conflicts = self.chunk_conflicts(name, base, theirs, pages)?;
        if conflicts.is_empty() {
            let rebased = Draft { after: Some(entry.clone()), ..self.clone() };
            conflicts = rebased.overlaps(name, pages)?;
        }
        if conflicts.is_empty() { Ok(Some(entry)) } else { Err(Error::Conflict(conflicts)) }
    }

    /// `theirs` with the merged shape, attributes and dimension names. Fails on a conflict over the whole tensor.
    fn merge_descriptions(
        &self,
        name: &str,
        base: &TensorEntry,
        ours: &TensorEntry,
        theirs: &TensorEntry,
        pages: &dyn Pages<ChunkEntry>,
    ) -> Result<TensorEntry> {
        let they_shrank = theirs.shape.iter().zip(&base.shape).any(|(new, old)| new < old);
        let we_wrote = !self.changes.is_empty() || !self.cleared.is_empty() || ours.shape != base.shape;
        let they_moved_keys = we_wrote && theirs.offset() != base.offset() && !theirs.has_other_steps_than(base)?;
        if self.exclusive || theirs.tensor_id != base.tensor_id || they_shrank || they_moved_keys {
            return Err(tensor_conflict(name, "one side replaced or shrank it and the other changed it"));
        }

        let is_one_growth = ours.shape == base.shape
            || theirs.shape == base.shape
            || self.accepts_same_change && self.grew_like(base, theirs, pages)?;
        let shape = match three_way(&base.shape, &ours.shape, &theirs.shape) {
            Some(shape) if is_one_growth => shape,
            _ => return Err(tensor_conflict(name, "both sides appended to it or resized it")),
        };

        let attributes = three_way(&base.attributes, &ours.attributes, &theirs.attributes);
        let dims = three_way(&base.dims, &ours.dims, &theirs.dims);
        let (Some(attributes), Some(dims)) = (attributes, dims) else {
            return Err(tensor_conflict(name, "both sides changed its attributes"));
        };

        if ours.has_other_steps_than(theirs)? {
            let they_wrote = theirs.map != base.map || theirs.shape != base.shape;
            let we_moved_steps = ours.has_other_steps_than(base)?;
            let other_side_wrote = if we_moved_steps { they_wrote } else { we_wrote };
            if other_side_wrote {
                return Err(tensor_conflict(name, "one side changed its order of steps and the other its cells"));
            }
        }

        Ok(TensorEntry { shape, attributes, dims, ..theirs.clone() })
    }

    /// A conflict for each chunk that this draft wrote or cleared, and that also differs between `base` and `theirs`.
    fn chunk_conflicts(
        &self,
        name: &str,
        base: &TensorEntry,
        theirs: &TensorEntry,
        pages: &dyn Pages<ChunkEntry>,
    ) -> Result<Vec<Conflict>> {
        let mut conflicts = Vec::new();
        let mut add = |entry: Option<&ChunkEntry>| {
            if conflicts.len() < MAX_CONFLICTS {
                conflicts.push(Conflict::new(name, entry.map(ChunkEntry::region), "both sides changed this chunk"));
            }
        };

        for batch in counted(self.changes.iter(), 8 * pages.at_once()) {
            let batch = batch?;
            let origins: Vec<_> = batch.iter().map(|(origin, _)| origin).collect();
            let their_entries = ChunkMap::of(theirs, pages).get_many(&origins)?;
            for ((_, change), current) in batch.iter().zip(&their_entries) {
                let before = change.before.as_deref();
                let after = change.after.as_deref();
                let current = current.as_ref();
                let is_compatible =
                    same_cells(before, current) || self.accepts_same_change && same_cells(after, current);
                if !is_compatible {
                    add(after.or(current).or(before));
                }
            }
        }

        // Clearing a chunk that was all fill leaves no change, but conflicts with the other side's write to it.
        if !self.cleared.is_empty() {
            let is_cleared = |new: &ChunkEntry| self.cleared.iter().any(|cleared| cleared.overlaps(&new.region()));
            let written = |(old, new): EntryPair<ChunkEntry>| {
                new.filter(|new| !same_cells(old.as_ref(), Some(new)) && is_cleared(new))
            };
            let their_changes = ChunkMap::of(base, pages).diff(&ChunkMap::of(theirs, pages));
            let written = their_changes.filter_map(|pair| pair.map(written).transpose());
            for batch in counted(written, 8 * pages.at_once()) {
                let batch = batch?;
                let origins: Vec<_> = batch.iter().map(|entry| &entry.origin).collect();
                for (entry, our_change) in batch.iter().zip(self.changes.get_many(&origins)?) {
                    if our_change.is_none() {
                        add(Some(entry));
                    }
                }
            }
        }
        Ok(conflicts)
    }

    /// Whether both sides hold the same cells beyond the shape of `base`. Two appends that differ
    /// must not be blended into one.
    fn grew_like(&self, base: &TensorEntry, theirs: &TensorEntry, pages: &dyn Pages<ChunkEntry>) -> Result<bool> {
        let is_beyond = |region: &Region| base.shape.iter().enumerate().any(|(axis, &len)| region.end(axis) > len);
        let our_entries = self.select(pages, is_beyond);
        let their_entries = ChunkMap::of(theirs, pages).select(is_beyond);
        all_have_same_cells(joined(our_entries, their_entries, |a, b| a.origin.cmp(&b.origin)))
    }

    /// A conflict for each range of a CSF tensor that the range before it reaches into. That can happen when two
    /// writers split a range differently.
    pub fn overlaps(&self, name: &str, pages: &dyn Pages<ChunkEntry>) -> Result<Vec<Conflict>> {
        if self.after.as_ref().is_none_or(|entry| entry.layout != "csf") {
            return Ok(Vec::new());
        }

        let mut first_written = None;
        let mut last_cell = Vec::new();
        for item in self.changes.iter() {
            let (_, change) = item?;
            if let Some(entry) = change.after {
                last_cell = last_cell.max(entry.last.clone());
                first_written.get_or_insert(entry);
            }
        }
        let Some(first_written) = first_written else { return Ok(Vec::new()) };

        // Start just below the first written range, so that the range before it is checked too.
        let below = key_just_below(&first_written.origin);
        let mut conflicts = Vec::new();
        let mut previous_last = None;
        for entry in self.span(pages, &below, &last_cell)? {
            let entry = entry?;
            if previous_last.is_some_and(|last| last >= entry.origin) && conflicts.len() < MAX_CONFLICTS {
                conflicts.push(Conflict::new(name, Some(entry.region()), "both sides changed this range"));
            }
            previous_last = Some(entry.last);
        }
        Ok(conflicts)
    }
}
