//! Uncommitted changes to one tensor.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::conflicts::same_cells;
use super::tree::Pages;
use super::{ChunkEntry, PageWriter, TensorEntry};
use crate::{Region, Result};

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

    /// In key order, the current entries from the last one at or before `low` up to `high`.
    pub fn span(&self, pages: &dyn Pages, low: &Vec<u64>, high: &Vec<u64>) -> Result<Vec<ChunkEntry>> {
        let mut entries = self.after.as_ref().map_or(Ok(Vec::new()), |entry| entry.map.span(pages, low, high))?;
        let committed = entries.first().map(|entry| &entry.origin).filter(|&origin| origin <= low);
        let changed = self
            .changes
            .range::<Vec<u64>, _>(..=low)
            .rfind(|(_, change)| change.after.is_some())
            .map(|(origin, _)| origin);
        let first = committed.max(changed).cloned().unwrap_or_default();
        if !low.is_empty() && self.changes.get(&first).is_some_and(|change| change.after.is_none()) {
            // That entry has been removed, and the one before it may be anywhere.
            return self.span(pages, &Vec::new(), high);
        }
        entries.retain(|entry| entry.origin >= first && !self.changes.contains_key(&entry.origin));
        entries.extend(
            self.changes.range::<Vec<u64>, _>(&first..=high).filter_map(|(_, change)| change.after.as_deref()).cloned(),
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

    /// Whether applying it would change anything.
    pub fn is_real(&self) -> bool {
        self.before != self.after || !self.changes.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::Arc;

    use super::*;
    use crate::history::{PageRef, Record};

    /// Pages in memory, and how many have been asked for.
    struct Counted(Vec<Record>, Cell<usize>);

    impl Pages for Counted {
        fn records(&self, pages: &[PageRef]) -> Result<Vec<Arc<Record>>> {
            self.1.set(self.1.get() + pages.len());
            Ok(pages.iter().map(|page| Arc::new(self.0[page.ordinal as usize - 2].clone())).collect())
        }
    }

    fn entry(at: u64) -> ChunkEntry {
        let (row, none) = Default::default();
        ChunkEntry {
            origin: vec![at],
            low: vec![],
            extent: vec![1],
            last: vec![at],
            row,
            chain_writes: vec![],
            hash: [0; 32],
            stats: none,
        }
    }

    #[test]
    fn a_span_has_the_entries_around_a_range_and_reads_few_pages() {
        let (mut writer, mut random) =
            (PageWriter { slot: 1, write_id: 1, records: Vec::new() }, fastrand::Rng::with_seed(1));
        let entries: Vec<ChunkEntry> = (1..5000).map(|at| entry(3 * at)).collect();
        let all: Vec<_> = entries.iter().map(|entry| (&entry.origin, Some(entry))).collect();
        let mut tensor = TensorEntry::default();
        tensor.map = tensor.map.updated(&Counted(Vec::new(), 0.into()), &all, &mut writer).unwrap();
        let (pages, mut draft) = (Counted(writer.records, 0.into()), Draft::new(Some(tensor)));
        assert_eq!((draft.span(&pages, &vec![7001], &vec![7010]).unwrap().len(), pages.1.get()), (4, 2));
        for _ in 0..200 {
            let (at, low) = (random.u64(..400), vec![random.u64(..400)]);
            let after = random.bool().then(|| Box::new(entry(at)));
            draft.changes.insert(vec![at], Change { before: None, after, base_bytes: 0 });
            let high = vec![low[0] + random.u64(..300)];
            let mut expected = draft.select(&pages, |region| region.origin <= high).unwrap();
            expected.drain(..expected.partition_point(|entry| entry.origin <= low).saturating_sub(1));
            let found = draft.span(&pages, &low, &high).unwrap();
            assert!(found.ends_with(&expected), "{low:?} to {high:?}");
        }
    }
}
