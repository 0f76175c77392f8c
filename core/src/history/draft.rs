//! Uncommitted changes to one tensor.
//!
//! A draft has the tensor's catalog entry, whose chunk map is still a committed one, and a sorted map of the chunks
//! that have changed since. The *current* entries of a draft are the committed ones with those changes applied.

use ndlake_array::{Region, Result};
use serde::{Deserialize, Serialize};

use super::chunk_map::{ChunkMap, Entries, Offset};
use super::entry::{ChunkEntry, TensorEntry, same_cells};
use super::scan;
use super::tree::{Child, Pages};
use crate::spill::map::{SpillMap, SpillSpace};
use crate::stream::{filtered, joined};

/// The entries of one chunk before and after a write; `None` means all fill. The two are equal if the chunk was written
/// with the cells that it already held.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Change {
    pub before: Option<Box<ChunkEntry>>,
    pub after: Option<Box<ChunkEntry>>,
    /// If `after` is a new delta, the stored bytes of the rows that must be decoded before it. It is `u64::MAX` for a
    /// committed row that has only moved to this origin, whose chain needs no check.
    pub base_bytes: u64,
}

impl Change {
    /// The entry that a new delta could use as its base: `after`, or `before` if the chunk has been cleared.
    pub fn latest(&self) -> Option<&ChunkEntry> {
        self.after.as_deref().or(self.before.as_deref())
    }

    /// The entry after the change, if it differs from the committed one.
    pub fn staged(&self) -> Option<&ChunkEntry> {
        self.after.as_deref().filter(|_| self.after != self.before)
    }
}

/// What a transaction or a merge does to one tensor.
#[derive(Debug, Clone)]
pub(crate) struct Draft {
    /// The catalog entry when the draft began; `None` if there was no such tensor.
    pub before: Option<TensorEntry>,
    /// The new catalog entry, with the chunk map to which `changes` apply; `None` if the tensor is removed.
    pub after: Option<TensorEntry>,
    /// The touched chunks, by origin.
    pub changes: SpillMap<Vec<u64>, Change>,
    /// Whether the result depends on the whole tensor, so that any other change to the tensor conflicts.
    pub exclusive: bool,
    /// Boxes in which every cell was set. They also cover chunks that were and still are all fill, which `changes` does
    /// not list.
    pub cleared: Vec<Region>,
    /// Whether the other side may make the same change without a conflict. True for merges. False for concurrent
    /// writers, who might each have added one to a counter.
    pub accepts_same_change: bool,
}

impl Draft {
    /// A draft that leaves `entry` as it is.
    pub fn new(entry: Option<TensorEntry>, space: &SpillSpace) -> Self {
        Draft {
            before: entry.clone(),
            after: entry,
            changes: SpillMap::new(space),
            exclusive: false,
            cleared: Vec::new(),
            accepts_same_change: false,
        }
    }

    /// The draft that leads from `before` to `after`, for a merge. It lists the changed chunks if the tensor kept its
    /// id and its offset and did not shrink, and otherwise replaces the whole tensor.
    pub fn between(
        before: Option<TensorEntry>,
        after: Option<TensorEntry>,
        pages: &dyn Pages<ChunkEntry>,
        space: &SpillSpace,
    ) -> Result<Self> {
        let mut draft = Draft { after, exclusive: true, accepts_same_change: true, ..Draft::new(before, space) };
        if let (Some(before), Some(after)) = (&draft.before, &mut draft.after)
            && (before.tensor_id, before.offset()) == (after.tensor_id, after.offset())
            && before.shape.iter().zip(&after.shape).all(|(old, new)| old <= new)
        {
            for pair in ChunkMap::of(before, pages).diff(&ChunkMap::of(after, pages)) {
                let (old, new) = pair?;
                if !same_cells(old.as_ref(), new.as_ref())
                    && let Some(entry) = old.as_ref().or(new.as_ref())
                {
                    let origin = entry.origin.clone();
                    let change = Change { before: old.map(Box::new), after: new.map(Box::new), base_bytes: 0 };
                    draft.changes.insert(origin, change)?;
                }
            }
            after.map = before.map.clone();
            draft.exclusive = false;
        }
        Ok(draft)
    }

    /// Forgets all changes and replaces the whole tensor by `entry`. `None` removes the tensor.
    pub fn reset(&mut self, entry: Option<TensorEntry>) {
        self.after = entry;
        self.exclusive = true;
        self.changes.clear();
        self.cleared.clear();
    }

    /// The committed and the current entry of the chunk at each origin. Empty if the tensor is removed.
    pub fn look_up(&self, pages: &dyn Pages<ChunkEntry>, origins: &[&Vec<u64>]) -> Result<Vec<Change>> {
        let Some(entry) = &self.after else { return Ok(Vec::new()) };
        let state = |(committed, changed): (Option<ChunkEntry>, Option<Change>)| {
            let committed = committed.map(Box::new);
            changed.unwrap_or_else(|| Change { before: committed.clone(), after: committed, base_bytes: 0 })
        };

        let committed = ChunkMap::of(entry, pages).get_many(origins)?;
        let changed = self.changes.get_many(origins)?;
        Ok(committed.into_iter().zip(changed).map(state).collect())
    }

    /// In key order, the current entries whose box of cells passes `wanted`. The iterator does not see changes that are
    /// made after this call.
    pub fn select<'a>(
        &self,
        pages: &'a dyn Pages<ChunkEntry>,
        wanted: impl Fn(&Region) -> bool + Copy + 'a,
    ) -> Entries<'a> {
        let Some(tensor) = &self.after else { return Box::new(std::iter::empty()) };
        let entries = overlaid(ChunkMap::of(tensor, pages).select(wanted), self.changes.iter());
        Box::new(filtered(entries, move |entry| wanted(&entry.region())))
    }

    /// In key order, the current entries of a CSF tensor with origins up to `high`. They begin with the last entry at
    /// or before `low`, or with an earlier one.
    pub fn span<'a>(
        &self,
        pages: &'a dyn Pages<ChunkEntry>,
        low: &Vec<u64>,
        high: &'a Vec<u64>,
    ) -> Result<Entries<'a>> {
        let Some(tensor) = &self.after else { return Ok(Box::new(std::iter::empty())) };

        let committed_floor = tensor.map.floors(pages, &[low])?.pop().flatten().map(|entry| entry.origin);
        let mut first = committed_floor.max(self.changes.floor(low)?).unwrap_or_default();
        let is_removed = self.changes.get_many(&[&first])?[0].as_ref().is_some_and(|change| change.after.is_none());
        if is_removed {
            // The entry before the removed one may be anywhere, so start from the beginning.
            first.clear();
        }

        let changes = self.changes.iter_from(Some(first.clone()));
        let changes = changes.take_while(move |change| change.as_ref().map_or(true, |(origin, _)| *origin <= *high));

        let from = first.clone();
        let enter = move |child: &Child<Vec<u64>>, next: Option<&Vec<u64>>| {
            child.first <= *high && next.is_none_or(|next| *next > from)
        };
        let keep = move |entry: &ChunkEntry| entry.origin >= first && entry.origin <= *high;
        let committed = scan::walk(&tensor.map, pages, enter, keep);

        Ok(Box::new(overlaid(committed, changes)))
    }

    /// Moves the changes back by `dropped`, by which the tensor's offset has grown, and forgets those before it.
    pub fn shift_changes(&mut self, dropped: &Offset) -> Result<()> {
        let changes = self.changes.iter();
        self.changes.clear();
        self.cleared.clear();
        for item in changes {
            let (key, Change { before, after, base_bytes }) = item?;
            let Some(origin) = dropped.origin(&key) else { continue };
            let seen = |entry: Option<Box<ChunkEntry>>| dropped.seen(*entry?).map(Box::new);
            self.changes.insert(origin, Change { before: seen(before), after: seen(after), base_bytes })?;
        }
        Ok(())
    }

    /// Whether the draft changes the catalog entry or touches any chunk.
    pub fn changes_anything(&self) -> bool {
        self.before != self.after || !self.changes.is_empty()
    }
}

/// The committed entries with the changes applied. Both streams are sorted by origin.
fn overlaid(
    committed: Entries<'_>,
    changes: impl Iterator<Item = Result<(Vec<u64>, Change)>>,
) -> impl Iterator<Item = Result<ChunkEntry>> {
    let current = |(committed, changed): (Option<ChunkEntry>, Option<(_, Change)>)| {
        changed.map_or(committed, |(_, change)| change.after.map(|entry| *entry))
    };
    joined(committed, changes, |entry, (origin, _)| entry.origin.cmp(origin))
        .filter_map(move |pair| pair.map(current).transpose())
}
