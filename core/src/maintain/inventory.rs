//! The rows that the data files hold, chunk by chunk, beside what the kept versions need.

use std::collections::BTreeMap;
use std::collections::HashSet;
use std::sync::Arc;

use ndlake_array::{Error, Fault, Result, fail};

use super::census::{Census, ChunkKey, Use};
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::history::head::Commit;
use crate::rows::data_file::{DataFile, RowFile};
use crate::rows::locate::RowLocation;
use crate::rows::row::RowHeader;
use crate::rows::row_index::IndexedRow;
use crate::spill::map::SpillMap;
use crate::stream::next_if;

/// All rows of one chunk, across versions, branches and copies.
pub(super) struct Family {
    pub key: ChunkKey,
    /// Sorted by id, each with the index of its file. A row may be in several files.
    pub rows: Vec<(usize, RowLocation)>,
    /// Those that kept versions refer to.
    pub uses: BTreeMap<RowId, Use>,
}

impl Family {
    pub fn find(&self, id: RowId) -> Option<&RowLocation> {
        self.rows.binary_search_by_key(&id, |row| row.1.header().id()).ok().map(|index| &self.rows[index].1)
    }

    fn is_whole(&self) -> bool {
        self.uses.keys().all(|&id| {
            self.find(id).is_some_and(|row| row.header().chain.iter().all(|&base| self.find(base).is_some()))
        })
    }
}

pub(super) struct Inventory {
    /// Each with its number of rows.
    pub files: Vec<(Arc<RowFile>, usize)>,
    /// Files that are missing or unreadable.
    pub lost: Vec<Arc<LiveFile>>,
    /// Under the index of its file too, and with its number there.
    rows: SpillMap<(ChunkKey, RowId, usize), (usize, Arc<IndexedRow>)>,
}

pub(super) fn data_files(state: &LogState) -> impl Iterator<Item = &Arc<LiveFile>> {
    state.files().filter(|file| file.kind.is_some_and(|kind| kind != FileKind::Meta))
}

pub(super) fn chunk_key(header: &RowHeader) -> ChunkKey {
    (header.tensor_id, header.origin.clone())
}

impl Inventory {
    pub fn take(table: &DeltaTable, state: &LogState) -> Result<Inventory> {
        let mut files = Vec::new();
        let mut lost = Vec::new();
        let mut rows = SpillMap::new(&table.spill_space());
        DataFile::open_each(table, &data_files(state).collect::<Vec<_>>(), |live, opened| {
            let is_still_live = || table.refresh().map(|now| !now.live_among(std::slice::from_ref(live)).is_empty());
            match opened {
                Err(Error::Damaged(_)) => lost.push(live.clone()),
                Err(error) if error.is(Fault::NotFound) && is_still_live()? => lost.push(live.clone()),
                opened => {
                    let opened = opened?;
                    for (number, row) in opened.rows.iter().cloned() {
                        rows.insert((chunk_key(&row.header), row.header.id(), files.len()), (number, row.clone()))?;
                    }
                    files.push((opened.file.clone(), opened.rows.len()));
                }
            }
            Ok(())
        })?;
        Ok(Inventory { files, lost, rows })
    }

    pub fn paths(&self) -> HashSet<Arc<str>> {
        self.files.iter().map(|file| &file.0.live).chain(&self.lost).map(|file| file.path.clone()).collect()
    }

    /// Every chunk that has a row or needs one, in key order. One that lacks a row is an error, since
    /// what looks like garbage beside it may be what it takes to repair the lake.
    pub fn families(&self, census: &Census) -> impl Iterator<Item = Result<Family>> {
        let mut stored = self.rows.iter().peekable();
        let mut used = census.rows.iter().peekable();
        let mut next = move || {
            let firsts = [
                stored.peek().map(|row| row.as_ref().map(|row| &row.0.0)),
                used.peek().map(|row| row.as_ref().map(|row| &row.0.0)),
            ];
            let firsts = firsts.into_iter().flatten().collect::<Result<Vec<_>, _>>().map_err(Clone::clone)?;
            let Some(key) = firsts.into_iter().min().cloned() else { return Ok(None) };
            let mut family = Family { key, rows: Vec::new(), uses: BTreeMap::new() };
            while let Some(((.., file), (number, row))) = next_if(&mut stored, |row| row.0.0 == family.key)? {
                family.rows.push((file, RowLocation::File(self.files[file].0.clone(), number, row)));
            }
            while let Some(((_, id), usage)) = next_if(&mut used, |row| row.0.0 == family.key)? {
                family.uses.insert(id, usage);
            }
            if !family.is_whole() {
                fail!(Damaged, "rows of kept versions are missing, so nothing was changed; run verify");
            }
            Ok(Some(family))
        };
        std::iter::from_fn(move || next().transpose())
    }
}

/// Refuses a lake in which a version that `head` keeps lacks a page or a row.
pub(super) fn check_whole(table: &DeltaTable, state: &LogState, head: &Commit) -> Result<()> {
    let census = Census::take(table, head, None, &[])?;
    Inventory::take(table, state)?.families(&census).try_for_each(|family| family.map(drop))
}
