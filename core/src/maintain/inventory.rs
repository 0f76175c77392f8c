//! Takes an inventory of the rows that the data files hold, and joins it chunk by chunk with the census, which lists
//! the rows that the kept (unexpired) versions need.

use std::collections::{BTreeMap, HashSet};
use std::iter::Peekable;
use std::sync::Arc;

use ndlake_array::{Error, Fault, Result, fail};

use super::census::{Census, ChunkKey, RowUse};
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::history::head::Commit;
use crate::history::ids::TensorId;
use crate::rows::data_file::{DataFile, RowFile};
use crate::rows::locate::RowLocation;
use crate::rows::row::RowHeader;
use crate::rows::row_index::IndexedRow;
use crate::spill::map::SpillMap;
use crate::stream::next_if;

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

/// All rows of one chunk, across versions, branches and copied tensors.
pub(super) struct ChunkRows {
    pub key: ChunkKey,
    /// Sorted by id. A row that is in several files is listed once for each.
    pub stored: Vec<StoredRow>,
    /// The rows that kept versions refer to.
    pub uses: BTreeMap<RowId, RowUse>,
}

impl ChunkRows {
    pub fn tensor_id(&self) -> TensorId {
        self.key.0
    }

    pub fn find(&self, id: RowId) -> Option<&RowLocation> {
        let index = self.stored.binary_search_by_key(&id, |row| row.header().id()).ok()?;
        Some(&self.stored[index].location)
    }

    /// Whether every row that a kept version uses is stored, along with all its bases.
    fn is_complete(&self) -> bool {
        let has_bases = |row: &RowLocation| row.header().chain.iter().all(|&base| self.find(base).is_some());
        self.uses.keys().all(|&id| self.find(id).is_some_and(has_bases))
    }
}

/// A data file that could be opened.
pub(super) struct ReadableFile {
    pub file: Arc<RowFile>,
    pub row_count: usize,
}

/// Sorts the stored rows by chunk, then by id, then by the index of their file.
type SortKey = (ChunkKey, RowId, usize);

/// The live data files, and the rows in them.
pub(super) struct Inventory {
    pub files: Vec<ReadableFile>,
    /// Files that are missing or unreadable.
    pub lost: Vec<Arc<LiveFile>>,
    /// Each row with its number in its file.
    rows: SpillMap<SortKey, (usize, Arc<IndexedRow>)>,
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
                    for (number, row) in &opened.rows {
                        rows.insert((chunk_key(&row.header), row.header.id(), files.len()), (*number, row.clone()))?;
                    }
                    files.push(ReadableFile { file: opened.file.clone(), row_count: opened.rows.len() });
                }
            }
            Ok(())
        })?;
        Ok(Inventory { files, lost, rows })
    }

    pub fn live_file(&self, index: usize) -> &Arc<LiveFile> {
        &self.files[index].file.live
    }

    /// The paths of all files, readable or lost.
    pub fn paths(&self) -> HashSet<Arc<str>> {
        let readable = self.files.iter().map(|readable| &readable.file.live);
        readable.chain(&self.lost).map(|file| file.path.clone()).collect()
    }

    /// Every chunk that has a row or needs one, in key order. A chunk that lacks a needed row is an error, because
    /// rows that look like garbage may be what it takes to repair the lake.
    pub fn chunks(&self, census: &Census) -> impl Iterator<Item = Result<ChunkRows>> {
        let mut stored = self.rows.iter().peekable();
        let mut used = census.rows.iter().peekable();
        let mut next_chunk = move || -> Result<Option<ChunkRows>> {
            let next_stored = peek(&mut stored)?.map(|((key, ..), _)| key);
            let next_used = peek(&mut used)?.map(|((key, _), _)| key);
            let Some(key) = next_stored.into_iter().chain(next_used).min().cloned() else { return Ok(None) };

            let mut chunk = ChunkRows { key, stored: Vec::new(), uses: BTreeMap::new() };
            while let Some(((.., file_index), (number, row))) =
                next_if(&mut stored, |((key, ..), _)| *key == chunk.key)?
            {
                let file = self.files[file_index].file.clone();
                chunk.stored.push(StoredRow { file_index, location: RowLocation::File { file, number, row } });
            }
            while let Some(((_, id), row_use)) = next_if(&mut used, |((key, _), _)| *key == chunk.key)? {
                chunk.uses.insert(id, row_use);
            }

            if !chunk.is_complete() {
                fail!(Damaged, "rows of kept versions are missing, so nothing was changed; run verify");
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

/// Fails if a version that `head` keeps lacks a page or a row.
pub(super) fn check_complete(table: &DeltaTable, state: &LogState, head: &Commit) -> Result<()> {
    let census = Census::take(table, head, None, &[])?;
    let inventory = Inventory::take(table, state)?;
    for chunk in inventory.chunks(&census) {
        chunk?;
    }
    Ok(())
}
