//! Takes an inventory of some data files, and joins it chunk by chunk with the *needs*: what is known about the rows
//! that a job must look at. A chunk that has such a row is *dirty*. The inventory opens the files that hold those rows,
//! and for a dirty chunk also those with the rows' bases and dependants. It opens each file once.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::sync::Arc;

use ndlake_array::{Result, fail};
use serde::{Deserialize, Serialize};

use super::parts::{ChunkKey, RowKey};
use crate::delta::live_file::{KeyValues, LiveFile};
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::rows::data_file::{DataFile, RowFile};
use crate::rows::locate::RowLocation;
use crate::rows::row::RowHeader;
use crate::rows::row_index::IndexedRow;
use crate::spill::map::SpillMap;
use crate::stream::next_if;

/// What is known about a row that a job must look at.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Need {
    pub slot: i64,
    /// Whether no kept version uses the row. It may then be gone already.
    pub is_garbage: bool,
    /// Whether the head of `main` uses the row.
    pub at_head: bool,
    /// Whether the row should have a skip link to the head: be stored as one delta on a whole row.
    pub wants_skip_link: bool,
}

pub(super) type Needs = SpillMap<RowKey, Need>;

pub(super) fn no_needs(table: &DeltaTable) -> Needs {
    SpillMap::merging(&table.spill_space(), |older: Need, newer| Need {
        slot: newer.slot,
        is_garbage: older.is_garbage || newer.is_garbage,
        at_head: older.at_head || newer.at_head,
        wants_skip_link: older.wants_skip_link || newer.wants_skip_link,
    })
}

/// One copy of a row in a data file.
pub(super) struct StoredRow {
    /// The index of the file in [`Inventory::files`].
    pub file_index: usize,
    pub location: RowLocation,
}

impl StoredRow {
    pub fn header(&self) -> &RowHeader {
        self.location.header()
    }
}

/// The rows of one chunk that the inventory has, across versions, branches and copied tensors.
pub(super) struct ChunkRows {
    pub key: ChunkKey,
    /// Sorted by id. A row that is in several files is listed once for each.
    pub stored: Vec<StoredRow>,
    /// Empty unless the chunk is dirty.
    pub needs: BTreeMap<RowId, Need>,
}

impl ChunkRows {
    pub fn is_dirty(&self) -> bool {
        !self.needs.is_empty()
    }

    pub fn need(&self, id: RowId) -> Need {
        self.needs.get(&id).copied().unwrap_or_default()
    }

    pub fn find(&self, id: RowId) -> Option<&RowLocation> {
        let index = self.stored.binary_search_by_key(&id, |row| row.header().id()).ok()?;
        Some(&self.stored[index].location)
    }

    /// The stored rows that a kept version uses.
    pub fn used(&self) -> impl Iterator<Item = &StoredRow> {
        self.stored.iter().filter(|row| !self.need(row.header().id()).is_garbage)
    }

    /// The id and the slot of each base of a used row, if the chunk is dirty.
    fn bases(&self) -> impl Iterator<Item = (RowId, i64)> {
        let rows = self.used().filter(|_| self.is_dirty()).map(StoredRow::header);
        rows.flat_map(|row| row.chain.iter().map(|&base| (base, row.slot)))
    }

    /// Fails if a used row is missing, or one of its bases. Rows that look like garbage may then be what it takes to
    /// repair the lake.
    pub fn check_complete(&self) -> Result<()> {
        let used = self.needs.iter().filter(|(_, need)| !need.is_garbage).map(|(&id, _)| id);
        if used.chain(self.bases().map(|(id, _)| id)).any(|id| self.find(id).is_none()) {
            fail!(Damaged, "rows of kept versions are missing, so nothing was changed; run verify");
        }
        Ok(())
    }

    fn key_values(&self, id: RowId, slot: i64) -> KeyValues {
        let (tensor_id, _) = self.key;
        KeyValues {
            tensor_id: Some(tensor_id.0),
            slot: Some(slot),
            write_id: Some(id.write_id),
            ordinal: Some(id.ordinal),
        }
    }
}

/// A data file that is not open yet.
pub(super) struct Unopened {
    pub live: Arc<LiveFile>,
    /// The least and the greatest write id among the bases that its rows have in other files, if dependants matter.
    pub outside_bases: Option<(i64, i64)>,
}

/// Sorts the stored rows by chunk, then by id, then by the index of their file.
type SortKey = (ChunkKey, RowId, usize);

/// Some live data files, and the rows in them.
pub(super) struct Inventory {
    pub files: Vec<Arc<RowFile>>,
    /// The others, smallest first.
    unopened: Vec<Unopened>,
    /// Each row with its number in its file.
    rows: SpillMap<SortKey, (usize, Arc<IndexedRow>)>,
    pub needs: Needs,
}

pub(super) fn chunk_key(header: &RowHeader) -> ChunkKey {
    (header.tensor_id, header.origin.clone())
}

/// Keys to look for in the bounds of files, a batch at a time.
#[derive(Default)]
struct Sought {
    /// Rows that have not been found.
    rows: Vec<KeyValues>,
    /// Rows on which others may stand.
    bases: Vec<KeyValues>,
}

/// Those of `keys`, which are sorted by write id, whose write ids are from `first` to `last`.
fn of_writes(keys: &[KeyValues], (first, last): (i64, i64)) -> std::ops::Range<usize> {
    keys.partition_point(|key| key.write_id < Some(first))..keys.partition_point(|key| key.write_id <= Some(last))
}

impl Sought {
    /// Marks the files to open next, and forgets the keys. For each row that is the smallest file that may hold it, or
    /// with `is_thorough` all such files.
    fn choose(&mut self, files: &[Unopened], is_thorough: bool, chosen: &mut [bool]) {
        self.rows.sort_unstable_by_key(|key| key.write_id);
        self.bases.sort_unstable_by_key(|key| key.write_id);
        let mut is_covered = vec![false; self.rows.len()];
        for (file, is_chosen) in files.iter().zip(chosen) {
            let bounds = &file.live.bounds;
            for index in of_writes(&self.rows, bounds.write_ids()) {
                if !is_covered[index] && bounds.admits(self.rows[index]) {
                    is_covered[index] = !is_thorough;
                    *is_chosen = true;
                }
            }
            let bases = file.outside_bases.map_or(0..0, |writes| of_writes(&self.bases, writes));
            let mut bases = bases.map(|index| KeyValues { write_id: None, ordinal: None, ..self.bases[index] });
            *is_chosen = *is_chosen || bases.any(|chunk| bounds.admits(chunk));
        }
        *self = Sought::default();
    }
}

impl Inventory {
    pub fn new(table: &DeltaTable, mut unopened: Vec<Unopened>, needs: Needs) -> Self {
        unopened.sort_by_key(|file| file.live.rows);
        Inventory { files: Vec::new(), unopened, rows: SpillMap::new(&table.spill_space()), needs }
    }

    /// Opens the files that pass `wanted`. If they are `dirty`, each of their rows gets a need.
    pub fn open(&mut self, table: &DeltaTable, mut wanted: impl FnMut(&LiveFile) -> bool, dirty: bool) -> Result<()> {
        let files = Vec::from_iter(self.unopened.extract_if(.., |file| wanted(&file.live)));
        DataFile::open_each(table, &Vec::from_iter(files.iter().map(|file| &file.live)), |_, opened| {
            let opened = opened?;
            for (number, row) in &opened.rows {
                let key = chunk_key(&row.header);
                if dirty {
                    self.needs
                        .insert((key.clone(), row.header.id()), Need { slot: row.header.slot, ..Need::default() })?;
                }
                self.rows.insert((key, row.header.id(), self.files.len()), (*number, row.clone()))?;
            }
            self.files.push(opened.file.clone());
            Ok(())
        })
    }

    /// Opens files until it has the rows with needs, and the bases and dependants of all rows of dirty chunks.
    pub fn complete(&mut self, table: &DeltaTable) -> Result<()> {
        const KEYS_AT_ONCE: usize = 1 << 15;
        /// The bounds of a large file admit many rows that are in a small one, so the first passes try small ones only.
        const CAREFUL_PASSES: usize = 3;
        for pass in 0.. {
            if self.unopened.is_empty() {
                break;
            }
            let mut chosen = vec![false; self.unopened.len()];
            let mut sought = Sought::default();
            for chunk in self.chunks() {
                let chunk = chunk?;
                let needed = chunk.needs.iter().map(|(&id, need)| (id, need.slot)).chain(chunk.bases());
                let missing = needed.filter(|&(id, _)| chunk.find(id).is_none());
                sought.rows.extend(missing.map(|(id, slot)| chunk.key_values(id, slot)));
                let stored = chunk.stored.iter().filter(|_| chunk.is_dirty()).map(StoredRow::header);
                sought.bases.extend(stored.map(|row| chunk.key_values(row.id(), row.slot)));
                if sought.rows.len() + sought.bases.len() >= KEYS_AT_ONCE {
                    sought.choose(&self.unopened, pass >= CAREFUL_PASSES, &mut chosen);
                }
            }
            sought.choose(&self.unopened, pass >= CAREFUL_PASSES, &mut chosen);

            if !chosen.contains(&true) {
                break;
            }
            let mut chosen = chosen.into_iter();
            self.open(table, |_| chosen.next() == Some(true), false)?;
        }
        Ok(())
    }

    pub fn live_file(&self, index: usize) -> &Arc<LiveFile> {
        &self.files[index].live
    }

    /// Every chunk that has a row or a need, in key order.
    pub fn chunks(&self) -> impl Iterator<Item = Result<ChunkRows>> {
        let mut stored = self.rows.iter().peekable();
        let mut needs = self.needs.iter().peekable();
        let mut next_chunk = move || -> Result<Option<ChunkRows>> {
            let next_stored = peek(&mut stored)?.map(|((key, ..), _)| key);
            let next_needed = peek(&mut needs)?.map(|((key, _), _)| key);
            let Some(key) = next_stored.into_iter().chain(next_needed).min().cloned() else { return Ok(None) };

            let mut chunk = ChunkRows { key, stored: Vec::new(), needs: BTreeMap::new() };
            while let Some(((.., file_index), (number, row))) =
                next_if(&mut stored, |((key, ..), _)| *key == chunk.key)?
            {
                let file = self.files[file_index].clone();
                chunk.stored.push(StoredRow { file_index, location: RowLocation::File { file, number, row } });
            }
            while let Some(((_, id), need)) = next_if(&mut needs, |((key, _), _)| *key == chunk.key)? {
                chunk.needs.insert(id, need);
            }
            Ok(Some(chunk))
        };
        std::iter::from_fn(move || next_chunk().transpose())
    }
}

/// The next item, without taking it.
fn peek<T, I: Iterator<Item = Result<T>>>(items: &mut Peekable<I>) -> Result<Option<&T>> {
    match items.peek() {
        Some(Ok(item)) => Ok(Some(item)),
        Some(Err(error)) => Err(error.clone()),
        None => Ok(None),
    }
}
