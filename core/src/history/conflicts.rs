//! The rule for applying a draft to a head that has moved. Concurrent commits and merges of
//! branches both follow it.

use ndlake_array::{Conflict, Error, Region, Result};

use super::draft::Draft;
use super::entry::{ChunkEntry, TensorEntry, same_cells};
use super::scan::{self, EntryPair};
use super::tree::Pages;
use super::update::{PageSink, updated};
use crate::stream::{counted, filtered, joined};

/// No more are listed for one tensor.
pub(crate) const MAX_CONFLICTS: usize = 10_000;

/// The side that changed, or `None` if both did, differently.
fn three_way<T: PartialEq + Clone>(base: &T, mine: &T, theirs: &T) -> Option<T> {
    if mine == base { Some(theirs.clone()) } else { (theirs == base || theirs == mine).then(|| mine.clone()) }
}

/// Whether two tensors have the same description and cells, in whichever rows.
fn are_equal(a: &TensorEntry, b: &TensorEntry, pages: &dyn Pages<ChunkEntry>) -> Result<bool> {
    Ok(a.shares_grid_with(b)
        && (&a.shape, &a.dims) == (&b.shape, &b.dims)
        && a.has_attributes_of(b)?
        && filtered(scan::diff(&a.map, &b.map, pages), |(a, b)| !same_cells(a.as_ref(), b.as_ref()))
            .next()
            .transpose()?
            .is_none())
}

impl Draft {
    /// The catalog entry after this draft is applied on top of `head`.
    pub fn apply(
        &self,
        name: &str,
        head: Option<&TensorEntry>,
        pages: &dyn Pages<ChunkEntry>,
        writer: &mut dyn PageSink<ChunkEntry>,
    ) -> Result<Option<TensorEntry>> {
        let target = if head == self.before.as_ref() { self.after.clone() } else { self.rebase(name, head, pages)? };
        let Some(mut entry) = target else { return Ok(None) };
        if !self.changes.is_empty() {
            let real = filtered(self.changes.iter(), |(_, change)| change.before != change.after);
            let updates = real.map(|real| real.map(|(origin, change)| (origin, change.after.map(|entry| *entry))));
            entry.map = updated(&entry.map, pages, updates, writer)?;
        }
        Ok(Some(entry))
    }
    /// What the name stands for on `head`, with the description of both sides but none of this draft's chunks.
    fn rebase(
        &self,
        name: &str,
        head: Option<&TensorEntry>,
        pages: &dyn Pages<ChunkEntry>,
    ) -> Result<Option<TensorEntry>> {
        let whole = |reason: &str| Err(Error::Conflict(vec![Conflict::new(name, None, reason)]));
        if self.changes.is_empty() && head == self.after.as_ref() && (self.tolerant || self.exclusive) {
            return Ok(self.after.clone());
        }
        if let (true, Some(mine), Some(theirs)) = (self.tolerant && self.exclusive, &self.after, head)
            && are_equal(mine, theirs, pages)?
        {
            return Ok(Some(theirs.clone()));
        }
        let (base, mine, theirs) = match (&self.before, &self.after, head) {
            (None, ..) => return whole("both sides created it"),
            (_, None, _) | (.., None) => return whole("one side removed it and the other changed it"),
            (Some(base), Some(mine), Some(theirs)) => (base, mine, theirs),
        };
        if self.exclusive
            || theirs.tensor_id != base.tensor_id
            || theirs.shape.iter().zip(&base.shape).any(|(new, old)| new < old)
        {
            return whole("one side replaced or shrank it and the other changed it");
        }
        let is_one_growth = mine.shape == base.shape
            || theirs.shape == base.shape
            || self.tolerant && self.grew_like(base, theirs, pages)?;
        let shape = three_way(&base.shape, &mine.shape, &theirs.shape).filter(|_| is_one_growth);
        let Some(shape) = shape else { return whole("both sides appended to it or resized it") };
        let (Some(attributes), Some(dims)) = (
            three_way(&base.attributes, &mine.attributes, &theirs.attributes),
            three_way(&base.dims, &mine.dims, &theirs.dims),
        ) else {
            return whole("both sides changed its attributes");
        };
        let has_written = !self.changes.is_empty() || !self.cleared.is_empty() || mine.shape != base.shape;
        let have_written = theirs.map != base.map || theirs.shape != base.shape;
        if mine.has_other_steps_than(theirs)?
            && if mine.has_other_steps_than(base)? { have_written } else { has_written }
        {
            return whole("one side changed its order of steps and the other its cells");
        }
        let entry = TensorEntry { shape, attributes, dims, ..theirs.clone() };
        let mut conflicts = self.clashes(name, base, theirs, pages)?;
        if conflicts.is_empty() {
            conflicts = Draft { after: Some(entry.clone()), ..self.clone() }.overlaps(name, pages)?;
        }
        if conflicts.is_empty() { Ok(Some(entry)) } else { Err(Error::Conflict(conflicts)) }
    }

    /// The chunks that both this draft and the step from `base` to `theirs` change.
    fn clashes(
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
            let current = theirs.map.get_many(pages, &batch.iter().map(|change| &change.0).collect::<Vec<_>>())?;
            for ((_, change), current) in batch.iter().zip(&current) {
                let before = change.before.as_deref();
                let after = change.after.as_deref();
                let current = current.as_ref();
                if !(same_cells(before, current) || self.tolerant && same_cells(after, current)) {
                    add(after.or(current).or(before));
                }
            }
        }
        if !self.cleared.is_empty() {
            let is_cleared = |new: &ChunkEntry| self.cleared.iter().any(|cleared| cleared.overlaps(&new.region()));
            let written = |(old, new): EntryPair<ChunkEntry>| {
                new.filter(|new| !same_cells(old.as_ref(), Some(new)) && is_cleared(new))
            };
            let written = scan::diff(&base.map, &theirs.map, pages).filter_map(|pair| pair.map(written).transpose());
            for batch in counted(written, 8 * pages.at_once()) {
                let batch = batch?;
                let own = self.changes.get_many(&batch.iter().map(|entry| &entry.origin).collect::<Vec<_>>())?;
                batch.iter().zip(own).filter(|(_, own)| own.is_none()).for_each(|(entry, _)| add(Some(entry)));
            }
        }
        Ok(conflicts)
    }

    /// Whether both sides hold the same cells beyond the shape of `base`. Two appends that differ
    /// must not be blended into one.
    fn grew_like(&self, base: &TensorEntry, theirs: &TensorEntry, pages: &dyn Pages<ChunkEntry>) -> Result<bool> {
        let is_beyond = |region: &Region| base.shape.iter().enumerate().any(|(axis, &len)| region.end(axis) > len);
        let pairs = joined(self.select(pages, is_beyond), scan::select(&theirs.map, pages, is_beyond), |a, b| {
            a.origin.cmp(&b.origin)
        });
        Ok(filtered(pairs, |(a, b)| !same_cells(a.as_ref(), b.as_ref())).next().transpose()?.is_none())
    }

    /// CSF ranges that reach into their successor, as they can when two writers split differently.
    pub fn overlaps(&self, name: &str, pages: &dyn Pages<ChunkEntry>) -> Result<Vec<Conflict>> {
        if self.after.as_ref().is_none_or(|entry| entry.layout != "csf") {
            return Ok(Vec::new());
        }
        let mut first = None;
        let mut last = Vec::new();
        for change in self.changes.iter() {
            if let Some(entry) = change?.1.after {
                last = last.max(entry.last.clone());
                first.get_or_insert(entry);
            }
        }
        let Some(first) = first else { return Ok(Vec::new()) };
        // A key just below the first range, so that the one before it is checked too.
        let below = first
            .origin
            .iter()
            .rposition(|&at| at > 0)
            .map_or(Vec::new(), |axis| [&first.origin[..axis], &[first.origin[axis] - 1, u64::MAX]].concat());
        let mut conflicts = Vec::new();
        let mut reach = None;
        for entry in self.span(pages, &below, &last)? {
            let entry = entry?;
            if reach.is_some_and(|reach| reach >= entry.origin) && conflicts.len() < MAX_CONFLICTS {
                conflicts.push(Conflict::new(name, Some(entry.region()), "both sides changed this range"));
            }
            reach = Some(entry.last);
        }
        Ok(conflicts)
    }
}
