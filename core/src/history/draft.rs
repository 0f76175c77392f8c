//! Uncommitted changes to one tensor.

use ndlake_array::{Region, Result};
use serde::{Deserialize, Serialize};

use super::entry::{ChunkEntry, TensorEntry, same_cells};
use super::scan;
use super::tree::{Child, Pages};
use crate::spill::map::{SpillMap, SpillSpace};
use crate::stream::{filtered, joined};

/// One touched chunk. `before` and `after` are equal if it was written with what it held.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Change {
    pub before: Option<Box<ChunkEntry>>,
    pub after: Option<Box<ChunkEntry>>,
    /// If `after` is a new delta, the bytes of the rows that it stands on.
    pub base_bytes: u64,
}

impl Change {
    /// What a new row could be a delta on: the entry, or the committed one if the chunk has been cleared since.
    pub fn latest(&self) -> Option<&ChunkEntry> {
        self.after.as_deref().or(self.before.as_deref())
    }

    /// The entry, if its row is new.
    pub fn staged(&self) -> Option<&ChunkEntry> {
        self.after.as_deref().filter(|_| self.after != self.before)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Draft {
    /// What the name stood for when the work began.
    pub before: Option<TensorEntry>,
    /// What it will stand for, with the map to which `changes` apply.
    pub after: Option<TensorEntry>,
    pub changes: SpillMap<Vec<u64>, Change>,
    /// The result depends on the whole tensor, so any other change to it conflicts.
    pub exclusive: bool,
    /// Boxes in which every cell was set, also where there is no row and so no change.
    pub cleared: Vec<Region>,
    /// Both sides may make the same change; true for merges, false for concurrent writers, who
    /// might each have added one to a counter.
    pub tolerant: bool,
}

impl Draft {
    /// No change yet.
    pub fn new(entry: Option<TensorEntry>, space: &SpillSpace) -> Self {
        Draft {
            before: entry.clone(),
            after: entry,
            changes: SpillMap::new(space),
            exclusive: false,
            cleared: Vec::new(),
            tolerant: false,
        }
    }

    /// The changes that lead from `before` to `after`.
    pub fn between(
        before: Option<TensorEntry>,
        after: Option<TensorEntry>,
        pages: &dyn Pages<ChunkEntry>,
        space: &SpillSpace,
    ) -> Result<Self> {
        let mut draft = Draft { after, exclusive: true, tolerant: true, ..Draft::new(before, space) };
        if let (Some(before), Some(after)) = (&draft.before, &mut draft.after)
            && before.tensor_id == after.tensor_id
            && before.shape.iter().zip(&after.shape).all(|(old, new)| old <= new)
        {
            for pair in scan::diff(&before.map, &after.map, pages) {
                let (old, new) = pair?;
                if let Some(entry) = old.as_ref().or(new.as_ref()).filter(|_| !same_cells(old.as_ref(), new.as_ref())) {
                    draft.changes.insert(
                        entry.origin.clone(),
                        Change { before: old.map(Box::new), after: new.map(Box::new), base_bytes: 0 },
                    )?;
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
        self.cleared.clear();
    }

    /// The state of each chunk: as committed, and as this draft has it.
    pub fn look_up(&self, pages: &dyn Pages<ChunkEntry>, origins: &[&Vec<u64>]) -> Result<Vec<Change>> {
        let Some(entry) = &self.after else { return Ok(Vec::new()) };
        let state = |(committed, changed): (Option<ChunkEntry>, Option<Change>)| {
            let committed = committed.map(Box::new);
            changed.unwrap_or_else(|| Change { before: committed.clone(), after: committed, base_bytes: 0 })
        };
        Ok(entry.map.get_many(pages, origins)?.into_iter().zip(self.changes.get_many(origins)?).map(state).collect())
    }

    /// In key order, the current entries whose cells' box passes `wanted`. Later changes do not show.
    pub fn select<'a>(
        &self,
        pages: &'a dyn Pages<ChunkEntry>,
        wanted: impl Fn(&Region) -> bool + Copy + 'a,
    ) -> Entries<'a> {
        let Some(tensor) = &self.after else { return Box::new(std::iter::empty()) };
        let entries = overlaid(scan::select(&tensor.map, pages, wanted), self.changes.iter());
        Box::new(filtered(entries, move |entry| wanted(&entry.region())))
    }

    /// In key order, the current entries up to `high`, from the last one at or before `low` or from an earlier one.
    pub fn span<'a>(
        &self,
        pages: &'a dyn Pages<ChunkEntry>,
        low: &Vec<u64>,
        high: &'a Vec<u64>,
    ) -> Result<Entries<'a>> {
        let Some(tensor) = &self.after else { return Ok(Box::new(std::iter::empty())) };
        let committed = tensor.map.floors(pages, &[low])?.pop().flatten().map(|entry| entry.origin);
        let mut first = committed.max(self.changes.floor(low)?).unwrap_or_default();
        if self.changes.get_many(&[&first])?[0].as_ref().is_some_and(|change| change.after.is_none()) {
            // That entry has been removed, and the one before it may be anywhere.
            first.clear();
        }
        let from = first.clone();
        let changes = self.changes.iter_from(Some(first.clone()));
        let enter = move |child: &Child<Vec<u64>>, next: Option<&Vec<u64>>| {
            child.first <= *high && next.is_none_or(|next| *next > from)
        };
        let committed =
            scan::walk(&tensor.map, pages, enter, move |entry| entry.origin >= first && entry.origin <= *high);
        Ok(Box::new(overlaid(
            committed,
            changes.take_while(move |change| change.as_ref().map_or(true, |change| change.0 <= *high)),
        )))
    }

    /// Whether applying it would change anything.
    pub fn is_real(&self) -> bool {
        self.before != self.after || !self.changes.is_empty()
    }
}

pub(crate) type Entries<'a> = Box<dyn Iterator<Item = Result<ChunkEntry>> + 'a>;

fn overlaid(
    committed: Entries<'_>,
    changes: impl Iterator<Item = Result<(Vec<u64>, Change)>>,
) -> impl Iterator<Item = Result<ChunkEntry>> {
    let current = |(committed, changed): (Option<ChunkEntry>, Option<(_, Change)>)| {
        changed.map_or(committed, |(_, change)| change.after.map(|entry| *entry))
    };
    joined(committed, changes, |entry, change| entry.origin.cmp(&change.0))
        .filter_map(move |pair| pair.map(current).transpose())
}
