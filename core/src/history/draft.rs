//! Uncommitted changes to one tensor, and the rule for applying them to a head that has moved.
//! Concurrent commits and merges of branches follow the same rule.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::tree::Pages;
use super::{ChunkEntry, PageWriter, TensorEntry};
use crate::{Conflict, Error, Region, Result};

/// One touched chunk. `before` and `after` are equal if it was written with what it held.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Change {
    pub before: Option<Box<ChunkEntry>>,
    pub after: Option<Box<ChunkEntry>>,
    /// If `after` is a new delta, the bytes of the rows that it stands on.
    pub base_bytes: u64,
}

impl Change {
    /// The entry, if its row is new.
    pub fn staged(&self) -> Option<&ChunkEntry> {
        self.after.as_deref().filter(|_| self.after != self.before)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Draft {
    /// What the name stood for when the work began.
    pub before: Option<TensorEntry>,
    /// What it will stand for, with the map to which `changes` apply.
    pub after: Option<TensorEntry>,
    #[serde(with = "as_pairs")]
    pub changes: BTreeMap<Vec<u64>, Change>,
    /// The result depends on the whole tensor, so any other change to it conflicts.
    pub exclusive: bool,
    /// Boxes in which every cell was set, also where there is no row and so no change.
    pub cleared: Vec<Region>,
    /// Both sides may make the same change; true for merges, false for concurrent writers, who
    /// might each have added one to a counter.
    #[serde(skip)]
    pub tolerant: bool,
}

/// JSON has no lists as keys.
mod as_pairs {
    use super::{BTreeMap, Change, Deserialize};

    pub fn serialize<S: serde::Serializer>(changes: &BTreeMap<Vec<u64>, Change>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(changes)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<BTreeMap<Vec<u64>, Change>, D::Error> {
        Ok(Vec::deserialize(from)?.into_iter().collect())
    }
}

fn same_cells(a: Option<&ChunkEntry>, b: Option<&ChunkEntry>) -> bool {
    a.map(|entry| entry.hash) == b.map(|entry| entry.hash)
}

/// The side that changed, or `None` if both did, differently.
fn three_way<T: PartialEq + Clone>(base: &T, mine: &T, theirs: &T) -> Option<T> {
    if mine == base { Some(theirs.clone()) } else { (theirs == base || theirs == mine).then(|| mine.clone()) }
}

pub(crate) fn conflict(tensor: &str, region: Option<Region>, reason: &'static str) -> Conflict {
    Conflict { tensor: tensor.to_owned(), region, reason }
}

impl Draft {
    /// No change yet.
    pub fn new(entry: Option<TensorEntry>) -> Self {
        Draft {
            before: entry.clone(),
            after: entry,
            changes: BTreeMap::new(),
            exclusive: false,
            cleared: Vec::new(),
            tolerant: false,
        }
    }

    /// The changes that lead from `before` to `after`.
    pub fn between(before: Option<TensorEntry>, after: Option<TensorEntry>, pages: &dyn Pages) -> Result<Self> {
        let mut draft = Draft { after, exclusive: true, tolerant: true, ..Draft::new(before) };
        if let (Some(before), Some(after)) = (&draft.before, &mut draft.after)
            && before.tensor_id == after.tensor_id
            && before.shape.iter().zip(&after.shape).all(|(old, new)| old <= new)
        {
            for (old, new) in before.map.diff(&after.map, pages)? {
                if let Some(entry) = old.as_ref().or(new.as_ref()).filter(|_| !same_cells(old.as_ref(), new.as_ref())) {
                    draft.changes.insert(
                        entry.origin.clone(),
                        Change { before: old.map(Box::new), after: new.map(Box::new), base_bytes: 0 },
                    );
                }
            }
            (after.map, draft.exclusive) = (before.map.clone(), false);
        }
        Ok(draft)
    }

    /// Starts again from `entry`, or removes the tensor.
    pub fn reset(&mut self, entry: Option<TensorEntry>) {
        (self.after, self.exclusive) = (entry, true);
        self.changes.clear();
    }

    /// The state of each chunk: as committed, and as this draft has it.
    pub fn look_up(&self, pages: &dyn Pages, origins: &[&Vec<u64>]) -> Result<Vec<Change>> {
        let Some(entry) = &self.after else { return Ok(Vec::new()) };
        let state = |(committed, origin): (Option<ChunkEntry>, &&Vec<u64>)| {
            let committed = committed.map(Box::new);
            self.changes.get(*origin).cloned().unwrap_or_else(|| Change {
                before: committed.clone(),
                after: committed,
                base_bytes: 0,
            })
        };
        Ok(entry.map.get_many(pages, origins)?.into_iter().zip(origins).map(state).collect())
    }

    /// In key order, the current entries whose cells' box passes `wanted`.
    pub fn select(&self, pages: &dyn Pages, wanted: impl Fn(&Region) -> bool) -> Result<Vec<ChunkEntry>> {
        let mut entries = self.after.as_ref().map_or(Ok(Vec::new()), |entry| entry.map.select(pages, &wanted))?;
        entries.retain(|entry| !self.changes.contains_key(&entry.origin));
        entries.extend(
            self.changes
                .values()
                .filter_map(|change| change.after.as_deref())
                .filter(|entry| wanted(&entry.region()))
                .cloned(),
        );
        entries.sort_by(|a, b| a.origin.cmp(&b.origin));
        Ok(entries)
    }

    /// The catalog entry after this draft is applied on top of `head`.
    pub fn apply(
        &self,
        name: &str,
        head: Option<&TensorEntry>,
        pages: &dyn Pages,
        writer: &mut PageWriter,
    ) -> Result<Option<TensorEntry>> {
        let target = if head == self.before.as_ref() { self.after.clone() } else { self.rebase(name, head, pages)? };
        let Some(mut entry) = target else { return Ok(None) };
        let real = self.changes.iter().filter(|(_, change)| change.before != change.after);
        let changes: Vec<_> = real.map(|(origin, change)| (origin, change.after.as_deref())).collect();
        entry.map = entry.map.updated(pages, &changes, writer)?;
        Ok(Some(entry))
    }

    fn rebase(&self, name: &str, head: Option<&TensorEntry>, pages: &dyn Pages) -> Result<Option<TensorEntry>> {
        let whole = |reason| Err(Error::Conflict(vec![conflict(name, None, reason)]));
        if self.changes.is_empty() && head == self.after.as_ref() && (self.tolerant || self.exclusive) {
            return Ok(self.after.clone());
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

    /// Whether applying it would change anything.
    pub fn is_real(&self) -> bool {
        self.before != self.after || !self.changes.is_empty()
    }

    /// CSF ranges that reach into their successor, as they can when two writers split differently.
    pub fn overlaps(&self, name: &str, pages: &dyn Pages) -> Result<Vec<Conflict>> {
        if self.after.as_ref().is_none_or(|entry| entry.layout != "csf") {
            return Ok(Vec::new());
        }
        let entries = self.select(pages, |_| true)?;
        let crossing = entries.windows(2).filter(|pair| pair[0].last >= pair[1].origin);
        Ok(crossing.map(|pair| conflict(name, Some(pair[1].region()), "both sides changed this range")).collect())
    }
}
