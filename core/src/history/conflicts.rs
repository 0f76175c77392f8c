//! The rule for applying a draft to a head that has moved. Concurrent commits and merges of
//! branches both follow it.

use super::draft::Draft;
use super::tree::Pages;
use super::{ChunkEntry, TensorEntry};
use crate::{CF_PACKING, CF_UNITS, Conflict, Error, Region, Result};

pub(super) fn same_cells(a: Option<&ChunkEntry>, b: Option<&ChunkEntry>) -> bool {
    a.map(|entry| entry.hash) == b.map(|entry| entry.hash)
}

/// The side that changed, or `None` if both did, differently.
fn three_way<T: PartialEq + Clone>(base: &T, mine: &T, theirs: &T) -> Option<T> {
    if mine == base { Some(theirs.clone()) } else { (theirs == base || theirs == mine).then(|| mine.clone()) }
}

pub(crate) fn conflict(tensor: &str, region: Option<Region>, reason: &str) -> Conflict {
    Conflict { tensor: tensor.to_owned(), region, reason: reason.to_owned() }
}

/// Whether two tensors have the same description and cells, in whichever rows.
fn are_equal(a: &TensorEntry, b: &TensorEntry, pages: &dyn Pages) -> Result<bool> {
    Ok(a.shares_grid_with(b)
        && (&a.shape, &a.dims, &a.attributes) == (&b.shape, &b.dims, &b.attributes)
        && a.map.diff(&b.map, pages)?.iter().all(|(a, b)| same_cells(a.as_ref(), b.as_ref())))
}

/// An attribute by which the same cells mean something else in `new` than in `old`. Units that
/// only one of them has merely describe the cells.
fn changed_meaning(old: &TensorEntry, new: &TensorEntry) -> Result<Option<&'static str>> {
    let (old, new) = (old.parsed_attributes()?, new.parsed_attributes()?);
    let units = CF_UNITS.into_iter().filter(|key| old.contains_key(*key) && new.contains_key(*key));
    Ok(CF_PACKING.into_iter().chain(units).find(|key| old.get(*key) != new.get(*key)))
}

impl Draft {
    /// What the name stands for on `head`, with the description of both sides but none of this draft's chunks.
    pub(super) fn rebase(
        &self,
        name: &str,
        head: Option<&TensorEntry>,
        pages: &dyn Pages,
    ) -> Result<Option<TensorEntry>> {
        let whole = |reason: &str| Err(Error::Conflict(vec![conflict(name, None, reason)]));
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
        // Cells that one side wrote must not be read by the other side's packing or units.
        for (writer, has_written, other) in
            [(mine, !self.changes.is_empty(), theirs), (theirs, theirs.map != base.map, mine)]
        {
            if has_written
                && other.attributes != base.attributes
                && let Some(key) = changed_meaning(writer, other)?
            {
                return whole(&format!("one side changed its {key} and the other its cells"));
            }
        }
        let entry = TensorEntry { shape, attributes, dims, ..theirs.clone() };
        let current = theirs.map.get_many(pages, &self.changes.keys().collect::<Vec<_>>())?;
        let mut conflicts = Vec::new();
        for (change, current) in self.changes.values().zip(&current) {
            let (before, after, current) = (change.before.as_deref(), change.after.as_deref(), current.as_ref());
            if !(same_cells(before, current) || self.tolerant && same_cells(after, current)) {
                conflicts.push(conflict(
                    name,
                    after.or(current).or(before).map(ChunkEntry::region),
                    "both sides changed this chunk",
                ));
            }
        }
        if !self.cleared.is_empty() {
            for (old, new) in base.map.diff(&theirs.map, pages)? {
                let is_new = |entry: &ChunkEntry| {
                    !same_cells(old.as_ref(), Some(entry)) && !self.changes.contains_key(&entry.origin)
                };
                let region = new.filter(is_new).map(|entry| entry.region());
                if region.as_ref().is_some_and(|region| self.cleared.iter().any(|cleared| cleared.overlaps(region))) {
                    conflicts.push(conflict(name, region, "both sides changed this chunk"));
                }
            }
        }
        if conflicts.is_empty() {
            conflicts = Draft { after: Some(entry.clone()), ..self.clone() }.overlaps(name, pages)?;
        }
        if conflicts.is_empty() { Ok(Some(entry)) } else { Err(Error::Conflict(conflicts)) }
    }

    /// Whether both sides hold the same cells beyond the shape of `base`. Two appends that differ
    /// must not be blended into one.
    fn grew_like(&self, base: &TensorEntry, theirs: &TensorEntry, pages: &dyn Pages) -> Result<bool> {
        let is_beyond = |region: &Region| base.shape.iter().enumerate().any(|(axis, &len)| region.end(axis) > len);
        let cells = |entries: Vec<ChunkEntry>| entries.into_iter().map(|entry| (entry.origin, entry.hash));
        Ok(cells(self.select(pages, is_beyond)?).eq(cells(theirs.map.select(pages, is_beyond)?)))
    }

    /// CSF ranges that reach into their successor, as they can when two writers split differently.
    pub fn overlaps(&self, name: &str, pages: &dyn Pages) -> Result<Vec<Conflict>> {
        let written = || self.changes.values().filter_map(|change| change.after.as_deref());
        let (Some(first), Some(last)) = (written().next(), written().map(|entry| &entry.last).max()) else {
            return Ok(Vec::new());
        };
        if self.after.as_ref().is_none_or(|entry| entry.layout != "csf") {
            return Ok(Vec::new());
        }
        // A key just below the first range, so that the one before it is checked too.
        let below = first
            .origin
            .iter()
            .rposition(|&at| at > 0)
            .map_or(Vec::new(), |axis| [&first.origin[..axis], &[first.origin[axis] - 1, u64::MAX]].concat());
        let entries = self.span(pages, &below, last)?;
        let crossing = entries.windows(2).filter(|pair| pair[0].last >= pair[1].origin);
        Ok(crossing.map(|pair| conflict(name, Some(pair[1].region()), "both sides changed this range")).collect())
    }
}
