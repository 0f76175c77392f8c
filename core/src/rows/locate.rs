//! From a map entry to the rows of its chain: the log's statistics name the files, and each
//! file's index names the bytes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ndlake_array::{Result, fail};

use super::data_file::{DataFile, RowFile};
use super::packer::Staged;
use super::row::{MAX_CHAIN, PackedRow, RowHeader};
use super::row_index::IndexedRow;
use crate::chunk::spec::TensorSpec;
use crate::delta::live_file::{FileKind, KeyBounds, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId};

/// Where a row is.
#[derive(Clone)]
pub(crate) enum RowLocation {
    /// With its number in the file.
    File(Arc<RowFile>, usize, Arc<IndexedRow>),
    Memory(Arc<PackedRow>),
}

impl RowLocation {
    pub fn header(&self) -> &RowHeader {
        match self {
            RowLocation::File(.., row) => &row.header,
            RowLocation::Memory(row) => &row.header,
        }
    }
}

/// The rows to apply in turn: a whole one first, the wanted one last.
pub(crate) type Chain = Vec<RowLocation>;

/// Follows bases back from `id`. The inner error names a row that `find` does not know.
pub(crate) fn follow(
    id: RowId,
    find: impl Fn(RowId) -> Result<Option<RowLocation>>,
) -> Result<Result<Chain, Vec<RowId>>> {
    let mut chain = Chain::new();
    let mut next = Some(id);
    while let Some(id) = next {
        // A delta that was staged before a compaction can stand on a full chain until it is redone.
        if chain.len() > 2 * MAX_CHAIN {
            fail!(Damaged, "the deltas of a chunk refer to each other in a circle");
        }
        let Some(place) = find(id)? else {
            return Ok(Err(chain.last().map_or_else(|| vec![id], |place| place.header().chain.clone())));
        };
        next = place.header().chain.last().copied();
        chain.push(place);
    }
    chain.reverse();
    Ok(Ok(chain))
}

pub(crate) fn missing_row<T>() -> Result<T> {
    fail!(Damaged, "its row is missing; another engine may have deleted it")
}

/// Finds rows of one tensor.
pub(crate) struct Locator<'a> {
    table: &'a DeltaTable,
    staged: &'a Staged,
    state: &'a LogState,
    kind: FileKind,
    tensor_id: i64,
    opened: Vec<(&'a Arc<LiveFile>, Result<Arc<DataFile>>)>,
    /// Whether the entries could be looked up in two parts, if their files are too many.
    is_divisible: bool,
}

impl<'a> Locator<'a> {
    /// The chain of each entry, in one round trip if the entries' hints hold.
    pub fn chains(
        table: &'a DeltaTable,
        state: &'a LogState,
        staged: &'a Staged,
        tensor_id: i64,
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
        drop(locator);
        let mut chains = Vec::with_capacity(entries.len());
        for half in entries.chunks(entries.len().div_ceil(2)) {
            chains.extend(Locator::chains(table, state, staged, tensor_id, spec, half)?);
        }
        Ok(chains)
    }

    /// `None` if the indexes of the entries' files do not fit the budget.
    fn follow_all(&mut self, spec: &TensorSpec, entries: &[&ChunkEntry]) -> Result<Option<Vec<Result<Chain>>>> {
        let slots: Vec<i64> = entries.iter().map(|entry| spec.slot(entry.home())).collect();
        let hinted = entries.iter().zip(&slots).flat_map(|(entry, &slot)| {
            entry.chain_writes.iter().chain([&entry.row.write_id]).map(move |&write| (write, slot))
        });
        if self.open(hinted)?.is_none() {
            return Ok(None);
        }
        loop {
            let chains: Vec<_> =
                entries.iter().zip(&slots).map(|(entry, &slot)| follow(entry.row, |id| self.find(id, slot))).collect();
            let unknown = chains
                .iter()
                .zip(&slots)
                .filter_map(|(chain, &slot)| Some((chain.as_ref().ok()?.as_ref().err()?, slot)));
            match self.open(unknown.flat_map(|(ids, slot)| ids.iter().map(move |id| (id.write_id, slot))))? {
                Some(0) => {
                    return Ok(Some(chains.into_iter().map(|chain| chain?.or_else(|_| missing_row())).collect()));
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// Opens the files that may hold rows with these write ids and slots, and counts the new ones.
    /// `None` if they do not fit the budget.
    fn open(&mut self, wanted: impl Iterator<Item = (i64, i64)>) -> Result<Option<usize>> {
        /// On an object store, this many other files of the same write are opened along with the
        /// wanted ones, so that a later read of a neighbouring chunk takes one round trip.
        const SIBLINGS: usize = 8;
        let mut slots: BTreeMap<i64, BTreeSet<i64>> = BTreeMap::new();
        wanted.for_each(|(write, slot)| slots.entry(write).or_default().extend([slot]));
        if slots.is_empty() {
            return Ok(Some(0));
        }
        let mut siblings = if self.table.store.is_remote() { SIBLINGS } else { 0 };
        let may_hold = |bounds: &KeyBounds| {
            let (first, last) = bounds.0[2];
            bounds.admits([Some(self.tensor_id), None, None, None])
                && slots.range(first..=last.max(first)).next().is_some()
        };
        let is_wanted = |file: &&Arc<LiveFile>| {
            let [_, (low, high), (first, last), _] = file.bounds.0;
            let is_sibling = first == last && siblings > 0 && file.rows <= 1024;
            slots.range(first..=last.max(first)).any(|(_, slots)| slots.range(low..=high.max(low)).next().is_some())
                || is_sibling && {
                    siblings -= 1;
                    true
                }
        };
        let opened: HashSet<&str> = self.opened.iter().map(|(file, _)| &*file.path).collect();
        let staged = self.staged.files.iter().filter(|file| file.kind == Some(self.kind) && may_hold(&file.bounds));
        let candidates = self.state.files_within(self.kind, may_hold).chain(staged);
        let files: Vec<&Arc<LiveFile>> =
            candidates.filter(|file| !opened.contains(&*file.path)).filter(is_wanted).collect();
        let all = files.iter().chain(self.opened.iter().map(|opened| &opened.0));
        // With a floor, since each half may well need the same few files.
        if self.is_divisible
            && all.map(|file| DataFile::memory_for(file)).fold(0, u64::saturating_add)
                > (4 * self.table.batch_bytes()).max(48 << 20)
        {
            return Ok(None);
        }
        self.opened.extend(files.iter().copied().zip(DataFile::open_all(self.table, &files)?));
        Ok(Some(files.len()))
    }

    fn find(&self, id: RowId, slot: i64) -> Result<Option<RowLocation>> {
        if let Some(row) = self.staged.rows.get(&id) {
            return Ok(Some(RowLocation::Memory(row.clone())));
        }
        let mut failure = None;
        for (_, file) in self
            .opened
            .iter()
            .filter(|(live, _)| live.bounds.admits([None, Some(slot), Some(id.write_id), Some(id.ordinal)]))
        {
            match file.as_ref().map(|file| (file, file.find(id))) {
                Ok((file, Some((number, row)))) => {
                    return Ok(Some(RowLocation::File(file.file.clone(), *number, row.clone())));
                }
                Ok(_) => {}
                Err(error) => failure = Some(error.clone()),
            }
        }
        failure.map_or(Ok(None), Err)
    }
}
