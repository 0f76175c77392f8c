//! A sorted map of any size: its newest entries in memory, the others in sorted runs on disk.
//!
//! When the entries in memory reach their limit, they are written as a *run* of level 0. Runs never change, and many
//! runs of one level are merged into one of the next. A key can be in several runs, whose values a read merges.

use std::collections::{BTreeMap, btree_map};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use ndlake_array::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::file::{SpillFile, temp_failure};
use crate::stream::{counted, filtered, joined};

/// The number of entries that are read from the file together.
const BLOCK: usize = 128;
/// This many runs of one level are merged into one of the next, so that a scan holds few blocks.
const FAN_IN: usize = 48;
/// The most memory that an entry is assumed to take.
const ENTRY_BYTES: usize = 800;

/// A key or value that can be written to the temporary file.
pub(crate) trait Storable: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}
impl<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Storable for T {}

/// The temporary file that some maps share, and the size at which each of them spills.
#[derive(Debug, Clone)]
pub(crate) struct SpillSpace {
    file: Arc<SpillFile>,
    /// The most entries that a map holds in memory.
    pub room: usize,
}

impl SpillSpace {
    /// A space in which each map may take about `bytes` of memory.
    pub fn new(bytes: u64) -> Self {
        SpillSpace { file: Arc::default(), room: (bytes as usize / ENTRY_BYTES).max(1) }
    }
}

/// The first key of a block of entries, and the block's byte range in the file.
#[derive(Debug)]
struct Block<K> {
    first: K,
    offset: u64,
    len: usize,
}

/// Entries in the file, sorted by key. Only the index of their blocks is in memory.
#[derive(Debug)]
struct SortedRun<K> {
    file: Arc<SpillFile>,
    blocks: Vec<Block<K>>,
    /// The highest key.
    last: K,
    /// How many rounds of merging made this run.
    level: u32,
}

/// A stream of entries in key order.
type SortedEntries<K, V> = Box<dyn Iterator<Item = Result<(K, V)>> + Send>;

/// Reports a block that cannot be serialised or read back.
fn corrupt(error: postcard::Error) -> Error {
    temp_failure(std::io::Error::other(error))
}

impl<K: Storable + Ord> SortedRun<K> {
    /// Writes sorted `entries` to the file as a run; `None` if there are none.
    fn write<V: Storable>(
        file: &Arc<SpillFile>,
        level: u32,
        entries: impl Iterator<Item = Result<(K, V)>>,
    ) -> Result<Option<Arc<Self>>> {
        let mut blocks = Vec::new();
        let mut last = None;
        for block in counted(entries, BLOCK) {
            let mut block = block?;
            let bytes = postcard::to_stdvec(&block).map_err(corrupt)?;
            let offset = file.allot(bytes.len());
            file.write(offset, &bytes)?;
            blocks.push(Block { first: block[0].0.clone(), offset, len: bytes.len() });
            last = block.pop().map(|(key, _)| key);
        }
        Ok(last.map(|last| Arc::new(SortedRun { file: file.clone(), blocks, last, level })))
    }

    fn read<V: Storable>(&self, block: usize) -> Result<Vec<(K, V)>> {
        let mut bytes = vec![0; self.blocks[block].len];
        self.file.read(self.blocks[block].offset, &mut bytes)?;
        postcard::from_bytes(&bytes).map_err(corrupt)
    }

    /// The last block that begins at or before `key`.
    fn block_for(&self, key: &K) -> Option<usize> {
        self.blocks.partition_point(|block| block.first <= *key).checked_sub(1)
    }

    /// The entries from the key `from` on, read one block at a time.
    fn scan<V: Storable>(self: Arc<Self>, from: Option<K>) -> SortedEntries<K, V> {
        let first_block = from.as_ref().and_then(|from| self.block_for(from)).unwrap_or(0);
        let blocks = first_block..self.blocks.len();
        let entries = blocks.flat_map(move |block| match self.read(block) {
            Ok(entries) => entries.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        });
        Box::new(filtered(entries, move |(key, _)| from.as_ref().is_none_or(|from| key >= from)))
    }
}

/// A sorted map that spills to disk. It is cheap to clone. A scan does not borrow the map, and sees the entries as they
/// were when the scan began.
#[derive(Debug, Clone)]
pub(crate) struct SpillMap<K, V> {
    space: SpillSpace,
    /// The entries that are still in memory.
    newest: Arc<BTreeMap<K, V>>,
    /// Oldest first.
    runs: Vec<Arc<SortedRun<K>>>,
    /// Combines an older and a newer value under one key, in that order.
    merge: fn(V, V) -> V,
}

impl<K: Storable + Ord, V: Storable> SpillMap<K, V> {
    /// A map in which a value replaces the one before it.
    pub fn new(space: &SpillSpace) -> Self {
        Self::merging(space, |_, newer| newer)
    }

    /// A map in which the values under one key are combined as `merge(older, newer)`.
    pub fn merging(space: &SpillSpace, merge: fn(V, V) -> V) -> Self {
        SpillMap { space: space.clone(), newest: Arc::default(), runs: Vec::new(), merge }
    }

    pub fn is_empty(&self) -> bool {
        self.newest.is_empty() && self.runs.is_empty()
    }

    /// The number of entries in memory.
    pub fn len_in_memory(&self) -> usize {
        self.newest.len()
    }

    pub fn clear(&mut self) {
        *self = Self::merging(&self.space, self.merge);
    }

    pub fn insert(&mut self, key: K, value: V) -> Result<()> {
        match Arc::make_mut(&mut self.newest).entry(key) {
            btree_map::Entry::Vacant(free) => {
                free.insert(value);
            }
            btree_map::Entry::Occupied(mut taken) => *taken.get_mut() = (self.merge)(taken.get().clone(), value),
        }
        if self.len_in_memory() >= self.space.room { self.spill() } else { Ok(()) }
    }

    /// Moves all entries to the file. After a failure the map has lost entries, and must not be used.
    pub fn spill(&mut self) -> Result<()> {
        let newest = Arc::unwrap_or_clone(std::mem::take(&mut self.newest));
        self.runs.extend(SortedRun::write(&self.space.file, 0, newest.into_iter().map(Ok))?);

        while let Some(start) = self.runs.len().checked_sub(FAN_IN)
            && self.runs[start].level == self.runs[self.runs.len() - 1].level
        {
            let level = self.runs[start].level + 1;
            let scans = self.runs.drain(start..).map(|run| run.scan(None)).collect();
            let entries = merged(scans, self.merge);
            self.runs.extend(SortedRun::write(&self.space.file, level, entries)?);
        }
        Ok(())
    }

    /// The value of each key. Sorted keys are quickest, since each block is then read at most once.
    pub fn get_many(&self, keys: &[&K]) -> Result<Vec<Option<V>>> {
        let mut found: Vec<Option<V>> = vec![None; keys.len()];
        let add = |found: &mut Option<V>, value: &V| {
            *found = Some(match found.take() {
                Some(older) => (self.merge)(older, value.clone()),
                None => value.clone(),
            });
        };

        for run in &self.runs {
            let mut loaded_block = None;
            let mut entries = Vec::<(K, V)>::new();
            for (found, &key) in found.iter_mut().zip(keys) {
                if *key > run.last {
                    continue;
                }
                let Some(block) = run.block_for(key) else { continue };
                if loaded_block != Some(block) {
                    entries = run.read(block)?;
                    loaded_block = Some(block);
                }
                if let Ok(index) = entries.binary_search_by(|(stored, _)| stored.cmp(key)) {
                    let (_, value) = &entries[index];
                    add(found, value);
                }
            }
        }

        for (found, key) in found.iter_mut().zip(keys) {
            if let Some(value) = self.newest.get(key) {
                add(found, value);
            }
        }
        Ok(found)
    }

    /// The greatest key at or before `key`.
    pub fn floor(&self, key: &K) -> Result<Option<K>> {
        let mut floor = self.newest.range(..=key).next_back().map(|(stored, _)| stored.clone());
        for run in &self.runs {
            let floor_in_run = match run.block_for(key) {
                Some(_) if run.last <= *key => Some(run.last.clone()),
                Some(block) => {
                    run.read::<V>(block)?.into_iter().map(|(stored, _)| stored).rfind(|stored| stored <= key)
                }
                None => None,
            };
            floor = floor.max(floor_in_run);
        }
        Ok(floor)
    }

    /// All entries in key order.
    pub fn iter(&self) -> SortedEntries<K, V> {
        self.iter_from(None)
    }

    /// The entries from the key `from` on, in key order.
    pub fn iter_from(&self, from: Option<K>) -> SortedEntries<K, V> {
        let ahead = self.runs.iter().filter(|run| from.as_ref().is_none_or(|from| run.last >= *from));
        let mut sources: Vec<_> = ahead.map(|run| run.clone().scan(from.clone())).collect();

        let newest = self.newest.clone();
        let mut next = from.map_or(Unbounded, Included);
        sources.push(Box::new(std::iter::from_fn(move || {
            let (key, value) = newest.range((next.as_ref(), Unbounded)).next()?;
            next = Excluded(key.clone());
            Some(Ok((key.clone(), value.clone())))
        })));
        merged(sources, self.merge)
    }
}

/// Merges sorted streams into one, two at a time. `sources` has the oldest first.
fn merged<K: Storable + Ord, V: Storable>(
    mut sources: Vec<SortedEntries<K, V>>,
    merge: fn(V, V) -> V,
) -> SortedEntries<K, V> {
    if sources.len() < 2 {
        return sources.pop().unwrap_or_else(|| Box::new(std::iter::empty()));
    }

    let newer = merged(sources.split_off(sources.len() / 2), merge);
    let older = merged(sources, merge);
    let combine = move |pair| match pair {
        (Some((key, older)), Some((_, newer))) => Some((key, merge(older, newer))),
        (older, newer) => older.or(newer),
    };
    let pairs = joined(older, newer, |(a, _), (b, _)| a.cmp(b));
    Box::new(pairs.filter_map(move |pair| pair.map(combine).transpose()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::mutation::seeded(24))]
        #[test]
        fn it_follows_a_map_in_memory(entries in prop::collection::vec((0..900u32, 0..9u64), 0..1500), room in 1..300usize, from in 0..900u32) {
            let merge = |older: u64, newer| older + newer;
            let (mut map, mut model) = (SpillMap::merging(&SpillSpace { file: Arc::default(), room }, merge), BTreeMap::new());
            let mut replacing = SpillMap::new(&map.space);
            for &(key, value) in &entries {
                map.insert(key, value).and(replacing.insert(key, value))?;
                model.entry(key).and_modify(|older| *older = merge(*older, value)).or_insert(value);
            }
            let (scan, keys) = (map.iter_from(Some(from)), Vec::from_iter(0..900));
            prop_assert!(map.len_in_memory() < room && map.runs.len() < 2 * FAN_IN);
            prop_assert_eq!(map.floor(&from)?, model.range(..=from).next_back().map(|entry| *entry.0));
            prop_assert_eq!(map.get_many(&Vec::from_iter(&keys))?, Vec::from_iter(keys.iter().map(|key| model.get(key).copied())));
            prop_assert_eq!(replacing.iter().collect::<Result<BTreeMap<_, _>>>()?, BTreeMap::from_iter(entries));
            map.insert(899, 99)?;
            prop_assert_eq!(scan.collect::<Result<Vec<_>>>()?, Vec::from_iter(model.split_off(&from)));
        }
    }
}
