//! Locates the rows of a chunk, given its entry in the chunk map. The statistics in the log name the files that may
//! hold them, and each file's row index names the bytes.
//!
//! A row's chain is the rows that it takes to decode it: a whole row, then each delta in turn. A delta's base is the
//! row before it in that chain. A row is staged if a transaction has written it and not committed it yet.
//!
//! Files are picked by write id and by slot, which is a chunk's position packed into one number. An entry lists the
//! writes of its chain as a hint. Compaction may have changed the chain since, and then more files are opened.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ndlake_array::{Result, fail};

use super::data_file::{DataFile, RowFile};
use super::packer::Staged;
use super::row::{MAX_CHAIN, PackedRow, RowHeader};
use super::row_index::IndexedRow;
use crate::chunk::spec::TensorSpec;
use crate::delta::live_file::{FileKind, KeyBounds, KeyValues, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId};
use crate::history::ids::TensorId;

/// Where a row is.
#[derive(Clone)]
pub(crate) enum RowLocation {
    /// In a data file, as its row `number`.
    File { file: Arc<RowFile>, number: usize, row: Arc<IndexedRow> },
    /// Not yet written, or taken from a local copy.
    Memory(Arc<PackedRow>),
}

impl RowLocation {
    pub fn in_file(opened: &DataFile, number: usize, row: &Arc<IndexedRow>) -> Self {
        RowLocation::File { file: opened.file.clone(), number, row: row.clone() }
    }

    pub fn file(&self) -> Option<&Arc<LiveFile>> {
        match self {
            RowLocation::File { file, .. } => Some(&file.live),
            RowLocation::Memory(_) => None,
        }
    }

    pub fn header(&self) -> &RowHeader {
        match self {
            RowLocation::File { row, .. } => &row.header,
            RowLocation::Memory(row) => &row.header,
        }
    }
}

/// The rows to apply in turn: a whole one first, the wanted one last.
pub(crate) type Chain = Vec<RowLocation>;

/// Builds the chain of the row `id` by following its bases back. If `find` does not know a row, the inner error lists
/// the rows that the chain still needs.
pub(crate) fn follow_bases(
    id: RowId,
    find: impl Fn(RowId) -> Result<Option<RowLocation>>,
) -> Result<Result<Chain, Vec<RowId>>> {
    let mut chain = Chain::new();
    let mut next = Some(id);
    while let Some(id) = next {
        // A chain may exceed `MAX_CHAIN` for a while: compaction can lengthen the chain of a staged delta's base, and
        // only the commit replaces that delta by a whole row.
        if chain.len() > 2 * MAX_CHAIN {
            fail!(Damaged, "the deltas of a chunk refer to each other in a circle");
        }
        let Some(location) = find(id)? else {
            let needed = chain.last().map_or_else(|| vec![id], |location| location.header().chain.clone());
            return Ok(Err(needed));
        };
        next = location.header().chain.last().copied();
        chain.push(location);
    }
    chain.reverse();
    Ok(Ok(chain))
}

pub(crate) fn missing_row<T>() -> Result<T> {
    fail!(Damaged, "its row is missing; another engine may have deleted it")
}

/// Rows to look for: for each write id, the slots of the chunks.
type SlotsByWrite = BTreeMap<i64, BTreeSet<i64>>;

/// Finds rows of one tensor.
pub(crate) struct Locator<'a> {
    table: &'a DeltaTable,
    staged: &'a Staged,
    state: &'a LogState,
    kind: FileKind,
    tensor_id: TensorId,
    /// The files that have been tried so far, each with its rows or its error.
    opened: Vec<(&'a Arc<LiveFile>, Result<Arc<DataFile>>)>,
    /// Whether there are several entries, which can be looked up in two halves if their files are too many.
    is_divisible: bool,
}

impl<'a> Locator<'a> {
    /// The chain of each entry, in one round trip if the entries' hints hold.
    pub fn chains(
        table: &'a DeltaTable,
        state: &'a LogState,
        staged: &'a Staged,
        tensor_id: TensorId,
        spec: &TensorSpec,
        entries: &[&ChunkEntry],
    ) -> Result<Vec<Result<Chain>>> {
        let mut locator = Locator {
            table,
            staged,
            state,
            kind: FileKind::of(&spec.layout),
            tensor_id,
            opened: Vec::new(),
            is_divisible: entries.len() > 1,
        };
        if let Some(chains) = locator.follow_all(spec, entries)? {
            return Ok(chains);
        }

        // The files are too many to hold open at once, so each half of the entries is looked up alone.
        drop(locator);
        let mut chains = Vec::with_capacity(entries.len());
        for half in entries.chunks(entries.len().div_ceil(2)) {
            chains.extend(Locator::chains(table, state, staged, tensor_id, spec, half)?);
        }
        Ok(chains)
    }

    /// The chain of each entry. `None` if the row indexes of their files do not fit the memory budget.
    fn follow_all(&mut self, spec: &TensorSpec, entries: &[&ChunkEntry]) -> Result<Option<Vec<Result<Chain>>>> {
        let slots: Vec<i64> = entries.iter().map(|entry| entry.slot(spec)).collect();
        let mut hinted = SlotsByWrite::new();
        for (entry, &slot) in entries.iter().zip(&slots) {
            for &write_id in entry.chain_writes.iter().chain([&entry.row.write_id]) {
                hinted.entry(write_id).or_default().insert(slot);
            }
        }
        if self.open(&hinted)?.is_none() {
            return Ok(None);
        }

        loop {
            let mut chains = Vec::with_capacity(entries.len());
            let mut needed = SlotsByWrite::new();
            for (entry, &slot) in entries.iter().zip(&slots) {
                let chain = follow_bases(entry.row, |id| self.find(id, slot));
                if let Ok(Err(ids)) = &chain {
                    for id in ids {
                        needed.entry(id.write_id).or_default().insert(slot);
                    }
                }
                chains.push(chain);
            }
            let Some(newly_opened) = self.open(&needed)? else { return Ok(None) };
            if newly_opened == 0 {
                // No other file can hold a row that has not been found by now.
                return Ok(Some(chains.into_iter().map(|chain| chain?.or_else(|_| missing_row())).collect()));
            }
        }
    }

    /// Opens the files that may hold the `wanted` rows, and returns how many were not open before. `None` if they do
    /// not fit the memory budget.
    fn open(&mut self, wanted: &SlotsByWrite) -> Result<Option<usize>> {
        if wanted.is_empty() {
            return Ok(Some(0));
        }
        let files = self.files_to_open(wanted);

        let all = files.iter().chain(self.opened.iter().map(|(file, _)| file));
        let memory = all.map(|file| DataFile::memory_for(file)).fold(0, u64::saturating_add);
        // The budget has a floor, since each half of the entries may well need the same few files.
        let budget = (4 * self.table.batch_bytes()).max(48 << 20);
        if self.is_divisible && memory > budget {
            return Ok(None);
        }
        self.opened.extend(files.iter().copied().zip(DataFile::open_all(self.table, &files)?));
        Ok(Some(files.len()))
    }

    /// The files that are not open yet and whose statistics admit one of the `wanted` rows.
    fn files_to_open(&self, wanted: &SlotsByWrite) -> Vec<&'a Arc<LiveFile>> {
        /// On an object store, this many other small files of the same write are opened along with the
        /// wanted ones, so that a later read of a neighbouring chunk takes one round trip.
        const SIBLINGS: usize = 8;
        let state: &'a LogState = self.state;
        let staged: &'a Staged = self.staged;
        // The bounds are those of the tensor id, the slot, the write id and the ordinal, in that order.
        let has_wanted_write = |bounds: &KeyBounds| {
            let [_, _, (first_write, last_write), _] = bounds.0;
            bounds.admits(KeyValues { tensor_id: Some(self.tensor_id.0), ..KeyValues::ANY })
                && wanted.range(first_write..=last_write.max(first_write)).next().is_some()
        };
        let uncommitted =
            staged.files.iter().filter(|file| file.kind == Some(self.kind) && has_wanted_write(&file.bounds));
        let opened: HashSet<&str> = self.opened.iter().map(|(file, _)| &*file.path).collect();

        let mut siblings_left = if self.table.store.is_remote() { SIBLINGS } else { 0 };
        let mut files = Vec::new();
        for file in state.files_within(self.kind, has_wanted_write).chain(uncommitted) {
            if opened.contains(&*file.path) {
                continue;
            }
            let [_, (low_slot, high_slot), (first_write, last_write), _] = file.bounds.0;
            let has_wanted_slot = wanted
                .range(first_write..=last_write.max(first_write))
                .any(|(_, slots)| slots.range(low_slot..=high_slot.max(low_slot)).next().is_some());
            let is_sibling = first_write == last_write && file.rows <= 1024;
            if has_wanted_slot {
                files.push(file);
            } else if is_sibling && siblings_left > 0 {
                siblings_left -= 1;
                files.push(file);
            }
        }
        files
    }

    /// Looks for a row among the staged rows and the opened files. If it is in none of them, and a file that may hold
    /// it could not be opened, that file's error is returned.
    fn find(&self, id: RowId, slot: i64) -> Result<Option<RowLocation>> {
        if let Some(row) = self.staged.rows.get(&id) {
            return Ok(Some(RowLocation::Memory(row.clone())));
        }
        let key =
            KeyValues { tensor_id: None, slot: Some(slot), write_id: Some(id.write_id), ordinal: Some(id.ordinal) };
        let mut failure = None;
        for (_, opened) in self.opened.iter().filter(|(live, _)| live.bounds.admits(key)) {
            match opened {
                Ok(file) => {
                    if let Some((number, row)) = file.find(id) {
                        return Ok(Some(RowLocation::in_file(file, *number, row)));
                    }
                }
                Err(error) => failure = Some(error.clone()),
            }
        }
        failure.map_or(Ok(None), Err)
    }
}
