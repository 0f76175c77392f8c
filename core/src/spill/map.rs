//! A sorted map of any size: its newest entries in memory, the others in sorted runs on disk.

use std::collections::{BTreeMap, btree_map};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use ndlake_array::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::file::{SpillFile, temp_failure};
use crate::stream::{counted, filtered, joined};

/// The entries that are read from the file together.
const BLOCK: usize = 128;
/// This many runs of one level are merged into one of the next, so that a scan holds few blocks.
const FAN_IN: usize = 48;
/// What an entry takes in memory, at most.
const ENTRY_BYTES: usize = 800;

pub(crate) trait Storable: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}
impl<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Storable for T {}

/// Where some maps spill to, and when.
#[derive(Debug, Clone)]
pub(crate) struct SpillSpace {
    file: Arc<SpillFile>,
    /// The most entries that a map holds in memory.
    pub room: usize,
}

impl SpillSpace {
    pub fn new(bytes: u64) -> Self {
        SpillSpace { file: Arc::default(), room: (bytes as usize / ENTRY_BYTES).max(1) }
    }
}

#[derive(Debug)]
struct Block<K> {
    first: K,
    offset: u64,
    len: usize,
}

#[derive(Debug)]
struct SortedRun<K> {
    file: Arc<SpillFile>,
    blocks: Vec<Block<K>>,
    last: K,
    level: u32,
}

type Source<K, V> = Box<dyn Iterator<Item = Result<(K, V)>> + Send>;

fn corrupt(error: postcard::Error) -> Error {
    temp_failure(std::io::Error::other(error))
}

impl<K: Storable + Ord> SortedRun<K> {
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
            last = block.pop().map(|entry| entry.0);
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

    fn scan<V: Storable>(self: Arc<Self>, from: Option<K>) -> Source<K, V> {
        let blocks = from.as_ref().and_then(|from| self.block_for(from)).unwrap_or(0)..self.blocks.len();
        let entries = blocks.flat_map(move |block| match self.read(block) {
            Ok(entries) => entries.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        });
        Box::new(filtered(entries, move |(key, _)| from.as_ref().is_none_or(|from| key >= from)))
    }
}

/// Copies are cheap, and so a scan does not borrow the map: it sees it as it was when it began.
#[derive(Debug, Clone)]
pub(crate) struct SpillMap<K, V> {
    space: SpillSpace,
    newest: Arc<BTreeMap<K, V>>,
    /// Oldest first.
    runs: Vec<Arc<SortedRun<K>>>,
    /// Of an older and a newer value under one key.
    merge: fn(V, V) -> V,
}

impl<K: Storable + Ord, V: Storable> SpillMap<K, V> {
    /// A map in which a value replaces the one before it.
    pub fn new(space: &SpillSpace) -> Self {
        Self::merging(space, |_, newer| newer)
    }

    pub fn merging(space: &SpillSpace, merge: fn(V, V) -> V) -> Self {
        SpillMap { space: space.clone(), newest: Arc::default(), runs: Vec::new(), merge }
    }

    pub fn is_empty(&self) -> bool {
        self.newest.is_empty() && self.runs.is_empty()
    }

    /// The entries in memory.
    pub fn held(&self) -> usize {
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
        if self.held() >= self.space.room { self.spill() } else { Ok(()) }
    }

    /// Moves all entries to the file. If it fails, the map is of no more use.
    pub fn spill(&mut self) -> Result<()> {
        let newest = Arc::unwrap_or_clone(std::mem::take(&mut self.newest));
        self.runs.extend(SortedRun::write(&self.space.file, 0, newest.into_iter().map(Ok))?);
        while let Some(start) = self.runs.len().checked_sub(FAN_IN)
            && self.runs[start].level == self.runs[self.runs.len() - 1].level
        {
            let level = self.runs[start].level + 1;
            let entries = merged(self.runs.drain(start..).map(|run| run.scan(None)).collect(), self.merge);
            self.runs.extend(SortedRun::write(&self.space.file, level, entries)?);
        }
        Ok(())
    }

    /// It is quickest for sorted keys.
    pub fn get_many(&self, keys: &[&K]) -> Result<Vec<Option<V>>> {
        let mut found: Vec<Option<V>> = vec![None; keys.len()];
        let add = |found: &mut Option<V>, value: &V| {
            *found = Some(match found.take() {
                Some(older) => (self.merge)(older, value.clone()),
                None => value.clone(),
            });
        };
        for run in &self.runs {
            let mut held = (usize::MAX, Vec::<(K, V)>::new());
            for (found, &key) in found.iter_mut().zip(keys).filter(|(_, key)| ***key <= run.last) {
                let Some(block) = run.block_for(key) else { continue };
                if held.0 != block {
                    held = (block, run.read(block)?);
                }
                if let Ok(index) = held.1.binary_search_by(|entry| entry.0.cmp(key)) {
                    add(found, &held.1[index].1);
                }
            }
        }
        for (found, key) in found.iter_mut().zip(keys) {
            self.newest.get(key).into_iter().for_each(|value| add(found, value));
        }
        Ok(found)
    }

    /// The greatest key at or before `key`.
    pub fn floor(&self, key: &K) -> Result<Option<K>> {
        let mut floor = self.newest.range(..=key).next_back().map(|entry| entry.0.clone());
        for run in &self.runs {
            let own = match run.block_for(key) {
                Some(_) if run.last <= *key => Some(run.last.clone()),
                Some(block) => run.read::<V>(block)?.into_iter().map(|entry| entry.0).rfind(|own| own <= key),
                None => None,
            };
            floor = floor.max(own);
        }
        Ok(floor)
    }

    /// All entries in key order.
    pub fn iter(&self) -> Source<K, V> {
        self.iter_from(None)
    }

    pub fn iter_from(&self, from: Option<K>) -> Source<K, V> {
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

/// Joins sorted sources, of which the first is the oldest, two at a time.
fn merged<K: Storable + Ord, V: Storable>(mut sources: Vec<Source<K, V>>, merge: fn(V, V) -> V) -> Source<K, V> {
    if sources.len() < 2 {
        return sources.pop().unwrap_or_else(|| Box::new(std::iter::empty()));
    }
    let newer = merged(sources.split_off(sources.len() / 2), merge);
    let one = move |pair| match pair {
        (Some((key, older)), Some((_, newer))) => Some((key, merge(older, newer))),
        (older, newer) => older.or(newer),
    };
    Box::new(
        joined(merged(sources, merge), newer, |a, b| a.0.cmp(&b.0)).filter_map(move |pair| pair.map(one).transpose()),
    )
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
            prop_assert!(map.held() < room && map.runs.len() < 2 * FAN_IN);
            prop_assert_eq!(map.floor(&from)?, model.range(..=from).next_back().map(|entry| *entry.0));
            prop_assert_eq!(map.get_many(&Vec::from_iter(&keys))?, Vec::from_iter(keys.iter().map(|key| model.get(key).copied())));
            prop_assert_eq!(replacing.iter().collect::<Result<BTreeMap<_, _>>>()?, BTreeMap::from_iter(entries));
            map.insert(899, 99)?;
            prop_assert_eq!(scan.collect::<Result<Vec<_>>>()?, Vec::from_iter(model.split_off(&from)));
        }
    }
}
