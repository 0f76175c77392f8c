//! Locates the rows of a chunk, given its entry in the chunk map. The statistics in the log name the files that may
//! hold them, and each file's row index names the bytes.
//!
//! A row's chain is the rows that it takes to decode it: a whole row, then each delta in turn. A delta's base is the
//! row before it in that chain. A row is staged if a transaction has written it and not committed it yet.
//!
//! Files are picked by a row's id and by its slot, which is a chunk's position packed into one number. An entry lists the
//! writes of its chain as a hint, which saves a round trip on an object store. Compaction may have changed the chain
//! since, and then more files are opened.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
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

/// Rows to look for: for each write id, their slots and ordinals. A row that is only hinted at has no ordinal.
#[derive(Default)]
struct Wanted(BTreeMap<i64, BTreeSet<(i64, Option<i64>)>>);

impl Wanted {
    fn add(&mut self, id: RowId, slot: i64) {
        self.0.entry(id.write_id).or_default().insert((slot, Some(id.ordinal)));
    }

    fn hint(&mut self, write_id: i64, slot: i64) {
        self.0.entry(write_id).or_default().insert((slot, None));
    }

    /// The rows of each write that `bounds` admit.
    fn writes_in(&self, bounds: &KeyBounds) -> impl Iterator<Item = &BTreeSet<(i64, Option<i64>)>> {
        let (first, last) = bounds.write_ids();
        self.0.range(first..=last.max(first)).map(|(_, rows)| rows)
    }

    /// The ordinals of the rows whose writes and slots `bounds` admit.
    fn ordinals_in(&self, bounds: &KeyBounds) -> impl Iterator<Item = Option<i64>> {
        let (low, high) = bounds.slots();
        let rows =
            self.writes_in(bounds).flat_map(move |rows| rows.range((low, None)..=(high.max(low), Some(i64::MAX))));
        rows.map(|&(_, ordinal)| ordinal)
    }
}

/// Finds rows of one tensor.
pub(crate) struct Locator<'a> {
    table: &'a DeltaTable,
    staged: &'a Staged,
    state: &'a LogState,
    kind: FileKind,
    tensor_id: TensorId,
    /// The files that have been tried so far, each with its rows or its error.
    opened: Vec<(&'a Arc<LiveFile>, Result<Arc<DataFile>>)>,
    /// The positions in `opened`, by the write whose rows a file has. Files with rows of several writes are under `None`.
    by_write: HashMap<Option<i64>, Vec<usize>>,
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
            by_write: HashMap::new(),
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
        let mut wanted = Wanted::default();
        for (entry, &slot) in entries.iter().zip(&slots) {
            wanted.add(entry.row, slot);
            if self.table.store.is_remote() {
                entry.chain_writes.iter().for_each(|&write_id| wanted.hint(write_id, slot));
            }
        }
        if self.open(&wanted)?.is_none() {
            return Ok(None);
        }

        loop {
            let mut chains = Vec::with_capacity(entries.len());
            let mut needed = Wanted::default();
            for (entry, &slot) in entries.iter().zip(&slots) {
                let chain = follow_bases(entry.row, |id| self.find(id, slot));
                if let Ok(Err(ids)) = &chain {
                    ids.iter().for_each(|&id| needed.add(id, slot));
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
    fn open(&mut self, wanted: &Wanted) -> Result<Option<usize>> {
        if wanted.0.is_empty() {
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
        for (&file, opened) in files.iter().zip(DataFile::open_all(self.table, &files)?) {
            self.by_write.entry(file.bounds.only_write()).or_default().push(self.opened.len());
            self.opened.push((file, opened));
        }
        Ok(Some(files.len()))
    }

    /// The files that are not open yet and whose statistics admit one of the `wanted` rows.
    fn files_to_open(&self, wanted: &Wanted) -> Vec<&'a Arc<LiveFile>> {
        /// On an object store, this many other small files of the same write are opened along with the
        /// wanted ones, so that a later read of a neighbouring chunk takes one round trip.
        const SIBLINGS: usize = 8;
        /// A hint fits every file of a write of many tensors. Beyond this many, another round trip is cheaper.
        const MOST_HINTED: usize = 32;
        let state: &'a LogState = self.state;
        let staged: &'a Staged = self.staged;
        let has_wanted_write = |bounds: &KeyBounds| {
            bounds.admits(KeyValues { tensor_id: Some(self.tensor_id.0), ..KeyValues::ANY })
                && wanted.writes_in(bounds).next().is_some()
        };
        let uncommitted =
            staged.files.iter().filter(|file| file.kind == Some(self.kind) && has_wanted_write(&file.bounds));
        let opened: HashSet<&str> = self.opened.iter().map(|(file, _)| &*file.path).collect();

        let mut siblings_left = if self.table.store.is_remote() { SIBLINGS } else { 0 };
        let mut files = Vec::new();
        let mut hinted = Vec::new();
        for file in state.files_within(self.kind, has_wanted_write).chain(uncommitted) {
            if opened.contains(&*file.path) {
                continue;
            }
            let has_ordinal = |ordinal| file.bounds.admits(KeyValues { ordinal: Some(ordinal), ..KeyValues::ANY });
            let is_sibling = file.bounds.only_write().is_some() && file.rows <= 1024;
            if wanted.ordinals_in(&file.bounds).flatten().any(has_ordinal) {
                files.push(file);
            } else if wanted.ordinals_in(&file.bounds).any(|ordinal| ordinal.is_none()) {
                hinted.push(file);
            } else if is_sibling && siblings_left > 0 {
                siblings_left -= 1;
                files.push(file);
            }
        }
        if hinted.len() <= MOST_HINTED {
            files.append(&mut hinted);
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
        let positions = [Some(id.write_id), None].into_iter().filter_map(|write| self.by_write.get(&write)).flatten();
        for (_, opened) in positions.map(|&at| &self.opened[at]).filter(|(live, _)| live.bounds.admits(key)) {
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
