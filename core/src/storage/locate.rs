//! From a map entry to the rows of its chain: the log's statistics name the files, and each
//! file's index names the bytes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::data_file::DataFile;
use super::file::{FileKind, KeyBounds, LiveFile};
use super::log::LogState;
use super::packer::Staged;
use super::row::{MAX_CHAIN, PackedRow, RowHeader};
use super::table::Table;
use crate::history::{ChunkEntry, RowId};
use crate::{Result, TensorSpec, fail};

/// Where a row is.
#[derive(Clone)]
pub(crate) enum Place {
    File(Arc<DataFile>, usize),
    Memory(Arc<PackedRow>),
}

impl Place {
    pub fn header(&self) -> &RowHeader {
        match self {
            Place::File(file, row) => &file.rows[*row].header,
            Place::Memory(row) => &row.header,
        }
    }
}

/// The rows to apply in turn: a whole one first, the wanted one last.
pub(crate) type Chain = Vec<Place>;

/// Follows bases back from `id`. The inner error names a row that `find` does not know.
pub(crate) fn follow(id: RowId, find: impl Fn(RowId) -> Result<Option<Place>>) -> Result<Result<Chain, Vec<RowId>>> {
    let (mut chain, mut next) = (Chain::new(), Some(id));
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
    table: &'a Table,
    staged: &'a Staged,
    state: &'a LogState,
    kind: FileKind,
    tensor_id: i64,
    opened: Vec<(&'a Arc<LiveFile>, Result<Arc<DataFile>>)>,
}

impl<'a> Locator<'a> {
    /// The chain of each entry, in one round trip if the entries' hints hold.
    pub fn chains(
        table: &'a Table,
        state: &'a LogState,
        staged: &'a Staged,
        tensor_id: i64,
        spec: &TensorSpec,
        entries: &[&ChunkEntry],
    ) -> Result<Vec<Result<Chain>>> {
        let mut locator =
            Locator { table, staged, state, kind: FileKind::of(&spec.layout), tensor_id, opened: Vec::new() };
        let slots: Vec<i64> = entries.iter().map(|entry| spec.slot(&entry.origin)).collect();
        let hinted = entries.iter().zip(&slots).flat_map(|(entry, &slot)| {
            entry.chain_writes.iter().chain([&entry.row.write_id]).map(move |&write| (write, slot))
        });
        locator.open(hinted)?;
        loop {
            let chains: Vec<_> = entries
                .iter()
                .zip(&slots)
                .map(|(entry, &slot)| follow(entry.row, |id| locator.find(id, slot)))
                .collect();
            let unknown = chains
                .iter()
                .zip(&slots)
                .filter_map(|(chain, &slot)| Some((chain.as_ref().ok()?.as_ref().err()?, slot)));
            if !locator.open(unknown.flat_map(|(ids, slot)| ids.iter().map(move |id| (id.write_id, slot))))? {
                return Ok(chains.into_iter().map(|chain| chain?.or_else(|_| missing_row())).collect());
            }
        }
    }

    /// Opens the files that may hold rows with these write ids and slots; false if none is new.
    fn open(&mut self, wanted: impl Iterator<Item = (i64, i64)>) -> Result<bool> {
        /// On an object store, this many other files of the same write are opened along with the
        /// wanted ones, so that a later read of a neighbouring chunk takes one round trip.
        const SIBLINGS: usize = 8;
        let mut slots: BTreeMap<i64, HashSet<i64>> = BTreeMap::new();
        wanted.for_each(|(write, slot)| slots.entry(write).or_default().extend([slot]));
        if slots.is_empty() {
            return Ok(false);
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
            slots.range(first..=last.max(first)).any(|(_, slots)| slots.iter().any(|slot| (low..=high).contains(slot)))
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
        self.opened.extend(files.iter().copied().zip(DataFile::open_all(self.table, &files)?));
        Ok(!files.is_empty())
    }

    fn find(&self, id: RowId, slot: i64) -> Result<Option<Place>> {
        if let Some(row) = self.staged.rows.get(&id) {
            return Ok(Some(Place::Memory(row.clone())));
        }
        let mut failure = None;
        for (_, file) in self
            .opened
            .iter()
            .filter(|(live, _)| live.bounds.admits([None, Some(slot), Some(id.write_id), Some(id.ordinal)]))
        {
            match file.as_ref().map(|file| (file, file.find(id))) {
                Ok((file, Some(row))) => return Ok(Some(Place::File(file.clone(), row))),
                Ok(_) => {}
                Err(error) => failure = Some(error.clone()),
            }
        }
        failure.map_or(Ok(None), Err)
    }
}
