//! Fetches the rows of many chains, where a chain is a whole row and the deltas on it. Each row is fetched once, and
//! nearby rows share a request.
//!
//! Rows are grouped into windows of about one batch of bytes. On an object store, a window's requests start when the
//! window before it is first used, so that they run ahead of the threads that decode.
//!
//! A tiled payload has parts, which can be fetched alone: what all tiles share, and then each tile.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Once};

use bytes::Bytes;
use ndlake_array::{Region, Result, fail};
use parking_lot::Mutex;

use super::data_file::{RowFile, read_payloads};
use super::locate::{Chain, RowLocation};
use super::row::Row;
use super::row_index::{IndexedRow, PageAt};
use crate::chunk::codec::tiles::grid;
use crate::chunk::page::{Form, Page, Parts, Payload};
use crate::chunk::wire::checksum;
use crate::columnar::parquet_file::ParquetFile;
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use ndlake_runtime::parallel::Pending;

/// Ranges this close are fetched as one.
const MERGE_GAP: u64 = 4 << 10;
/// Merged ranges stay below this size, so that a large read still spreads over connections.
const MERGE_LIMIT: u64 = 2 << 20;

/// A read of one range of a file, which several rows may wait for.
struct Request {
    /// The offset of the range in the file.
    start: u64,
    read: Mutex<Pending<Bytes>>,
}

impl Request {
    /// Waits for the read, and returns the bytes at `range` of the file.
    fn slice(&self, range: Range<u64>) -> Result<Bytes> {
        let mut read = self.read.lock();
        let bytes = std::mem::replace(&mut *read, Pending::Ready(Ok(Bytes::new()))).wait();
        *read = Pending::Ready(bytes.clone());
        Ok(bytes?.slice((range.start - self.start) as usize..(range.end - self.start) as usize))
    }
}

/// How far the fetch of one row has come.
#[derive(Default)]
struct Progress {
    /// The number of chains that have yet to take the row. The last one frees it.
    uses: usize,
    /// The request for each of the row's ranges, once its window has started. Local rows have none.
    requests: Vec<Arc<Request>>,
    /// The row, from its arrival until its last use.
    row: Option<Result<Arc<Row>>>,
}

/// A row that one or more chains need.
struct WantedRow {
    location: RowLocation,
    window: usize,
    /// If only some parts of the row are needed, whether each is.
    parts: Option<Vec<bool>>,
    progress: Mutex<Progress>,
}

impl WantedRow {
    /// The bytes to fetch, given the row's index entry: its pages, or the parts that are needed.
    fn ranges(&self, row: &IndexedRow) -> Vec<Range<u64>> {
        match &self.parts {
            Some(parts) => {
                let needed = row.part_ranges().zip(parts).filter(|(range, needed)| **needed && !range.is_empty());
                needed.map(|(range, _)| range).collect()
            }
            None => row.pages.iter().map(|page| page.offset..page.offset + page.len).collect(),
        }
    }
}

/// A wanted row that lies in a file, with its number and index entry there.
struct RowInFile<'a> {
    number: usize,
    indexed: &'a IndexedRow,
    wanted: &'a WantedRow,
}

/// Rows whose requests start together.
struct Window {
    /// Indices into [`Fetch::rows`].
    rows: Range<usize>,
    started: Once,
}

/// For each part of a row, whether the tiles that pass `wanted` need it. `None` if the whole row must be fetched.
fn parts_for(location: &RowLocation, wanted: impl Fn(&Region) -> bool) -> Option<Vec<bool>> {
    let RowLocation::File { row, .. } = location else { return None };
    if row.parts.parts.is_empty() {
        return None;
    }
    let tiles = grid::tiles(&row.header.extent, &row.parts.tile);
    // Every tile needs the first part.
    let needed = Vec::from_iter([true].into_iter().chain(tiles.map(|tile| wanted(&tile))));
    needed.contains(&false).then_some(needed)
}

/// Makes a row of the `needed` parts, each checked on its own. `bodies` has the bytes of those that are not empty.
fn row_from_parts(row: &IndexedRow, needed: &[bool], bodies: Vec<Bytes>) -> Result<Arc<Row>> {
    let mut bodies = bodies.into_iter();
    let mut parts = Vec::with_capacity(needed.len());
    for (&(len, sum), &is_needed) in row.parts.parts.iter().zip(needed) {
        if !is_needed {
            parts.push(None);
            continue;
        }
        let part = if len == 0 { Bytes::new() } else { bodies.next().unwrap_or_default() };
        if checksum(&part) as u32 != sum {
            fail!(Damaged, "checksum mismatch in the row for the chunk at {:?}", row.header.origin);
        }
        parts.push(Some(part));
    }
    let payload = Payload::Parts(Parts { tile: row.parts.tile.clone(), parts });
    Ok(Arc::new(Row { header: row.header.clone(), payload }))
}

/// Makes a verified row of the `bodies` of all its pages.
fn row_from_pages(row: &IndexedRow, bodies: Vec<Bytes>) -> Result<Arc<Row>> {
    let page =
        |(at, body): (&PageAt, Bytes)| Page { column: at.column, values: at.values, plain_len: at.plain_len, body };
    let pages = Vec::from_iter(row.pages.iter().zip(bodies).map(page));
    Row::verified(&row.header, Payload::unpack(row.header.codec.form(), &pages)?)
}

/// Roughly the memory that a row takes once it has been fetched.
fn memory_for(location: &RowLocation) -> u64 {
    let header = location.header();
    let is_foreign = matches!(location, RowLocation::File { file, .. } if file.foreign.is_some());
    // Lists from a file without a row index arrive decompressed.
    let inflation = if is_foreign && header.codec.form() == Form::Lists { 8 } else { 1 };
    header.size.saturating_mul(inflation).max(1024)
}

/// The fetch of a list of chains, which threads take by their index.
pub(crate) struct Fetch<'a> {
    table: &'a DeltaTable,
    /// Each chain as indices into `rows`, or the error that came of locating it.
    chains: Vec<Result<Vec<usize>>>,
    /// The distinct rows, in the order in which they are first needed.
    rows: Vec<WantedRow>,
    windows: Vec<Window>,
}

impl<'a> Fetch<'a> {
    /// Plans the fetch. Nothing is read until [`Fetch::take`].
    pub fn new(table: &'a DeltaTable, wanted: Vec<Result<Chain>>) -> Self {
        let mut chains = Vec::with_capacity(wanted.len());
        let mut rows: Vec<WantedRow> = Vec::new();
        let mut windows: Vec<Window> = Vec::new();
        let mut index_by_id = HashMap::<RowId, usize>::new();
        let mut room_in_window = 0u64;
        for chain in wanted {
            if room_in_window == 0 {
                windows.push(Window { rows: rows.len()..rows.len(), started: Once::new() });
                room_in_window = table.batch_bytes();
            }
            let window = windows.len() - 1;
            let add_row = |location: RowLocation| {
                let index = *index_by_id.entry(location.header().id()).or_insert(rows.len());
                if index == rows.len() {
                    room_in_window = room_in_window.saturating_sub(memory_for(&location));
                    rows.push(WantedRow { location, window, parts: None, progress: Mutex::default() });
                }
                rows[index].progress.get_mut().uses += 1;
                index
            };
            chains.push(chain.map(|chain| chain.into_iter().map(add_row).collect::<Vec<usize>>()));
            windows[window].rows.end = rows.len();
        }
        Fetch { table, chains, rows, windows }
    }

    /// The index in `rows` of a chain's first row. `None` if the chain could not be located.
    fn first_row(&self, chain: usize) -> Option<usize> {
        self.chains.get(chain)?.as_ref().ok()?.first().copied()
    }

    /// Leaves out the tiles of a chain's first row that fail `wanted`, unless another chain shares that row. The cells
    /// of those tiles are then arbitrary, even after deltas are applied.
    pub fn narrow(&mut self, chain: usize, wanted: impl Fn(&Region) -> bool) {
        let Some(index) = self.first_row(chain) else { return };
        let row = &mut self.rows[index];
        if row.progress.get_mut().uses == 1 {
            row.parts = parts_for(&row.location, wanted);
        }
    }

    /// Whether a chain begins with a link, which refers to cells in files outside the lake.
    pub fn is_link(&self, chain: usize) -> bool {
        self.first_row(chain).is_some_and(|index| self.rows[index].location.header().codec.is_link())
    }

    /// The stored bytes of the distinct rows and parts.
    pub fn bytes(&self) -> u64 {
        let size = |wanted: &WantedRow| match (&wanted.location, &wanted.parts) {
            (RowLocation::File { row, .. }, Some(_)) => {
                wanted.ranges(row).iter().map(|range| range.end - range.start).sum()
            }
            _ => wanted.location.header().size,
        };
        self.rows.iter().map(size).sum()
    }

    /// The verified rows of chain `index`. Call it once per chain, and roughly in order.
    pub fn take(&self, index: usize) -> Result<Vec<Arc<Row>>> {
        let chain = self.chains[index].as_ref().map_err(Clone::clone)?;
        chain.iter().map(|&row| self.take_row(&self.rows[row])).collect()
    }

    fn take_row(&self, wanted: &WantedRow) -> Result<Arc<Row>> {
        self.start_window(wanted.window);
        if self.table.store.is_remote() {
            self.start_window(wanted.window + 1);
        }

        let mut progress = wanted.progress.lock();
        let row = match progress.row.take() {
            Some(row) => row,
            None => self.load(wanted, std::mem::take(&mut progress.requests)),
        };
        progress.uses = progress.uses.saturating_sub(1);
        if progress.uses > 0 {
            progress.row = Some(row.clone());
        }
        row
    }

    /// Starts the requests of a window, unless that has been done. Rows of files without a row index are read here too.
    fn start_window(&self, window: usize) {
        let Some(window) = self.windows.get(window) else { return };
        window.started.call_once(|| {
            let mut by_path: BTreeMap<&str, (&RowFile, Vec<RowInFile<'_>>)> = BTreeMap::new();
            for wanted in &self.rows[window.rows.clone()] {
                if let RowLocation::File { file, number, row } = &wanted.location
                    && (file.foreign.is_some() || self.table.store.is_remote())
                {
                    let (_, rows) = by_path.entry(&file.live.path).or_insert((file, Vec::new()));
                    rows.push(RowInFile { number: *number, indexed: row, wanted });
                }
            }
            for (file, mut rows) in by_path.into_values() {
                rows.sort_by_key(|row| row.number);
                match &file.foreign {
                    None => self.request(file, &rows),
                    Some(parquet) => self.read_foreign(file, parquet, &rows),
                }
            }
        });
    }

    /// Reads some rows of a file without a row index in one pass, and leaves each result in the row's progress.
    fn read_foreign(&self, file: &RowFile, parquet: &ParquetFile, rows: &[RowInFile<'_>]) {
        let numbers: Vec<usize> = rows.iter().map(|row| row.number).collect();
        let mut payloads = read_payloads(parquet, &numbers).map(Vec::into_iter);
        for RowInFile { indexed, wanted, .. } in rows {
            self.table.meter().payload_bytes.add(indexed.header.size);
            let row = match &mut payloads {
                Ok(payloads) => payloads.next().map(|payload| Row::verified(&indexed.header, payload)),
                Err(error) => Some(Err(error.clone())),
            };
            wanted.progress.lock().row = row.map(|row| row.map_err(|error| error.about(&file.live.path)));
        }
    }

    /// Starts the reads for some rows of one file, and gives each row the requests that cover its ranges.
    fn request(&self, file: &RowFile, rows: &[RowInFile<'_>]) {
        let mut merged: Vec<Range<u64>> = rows.iter().flat_map(|row| row.wanted.ranges(row.indexed)).collect();
        merged.sort_by_key(|range| range.start);
        merged.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            let joins = overlaps || (next.start <= last.end + MERGE_GAP && next.end - last.start <= MERGE_LIMIT);
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });

        let start = |range: &Range<u64>| {
            let read = self.table.store.read(&file.live.path, Some(range.clone()));
            Arc::new(Request { start: range.start, read: Mutex::new(read) })
        };
        let requests: Vec<Arc<Request>> = merged.iter().map(start).collect();
        for row in rows {
            for range in row.wanted.ranges(row.indexed) {
                let covering = merged.partition_point(|merged| merged.end <= range.start);
                row.wanted.progress.lock().requests.push(requests[covering].clone());
            }
        }
    }

    /// Waits for a row's `requests` and verifies it. A local row has none, and is read here, by the thread that will
    /// decode it while it is still in that core's cache.
    fn load(&self, wanted: &WantedRow, requests: Vec<Arc<Request>>) -> Result<Arc<Row>> {
        let (file, row) = match &wanted.location {
            RowLocation::Memory(row) => {
                return Row::verified(&row.header, Payload::unpack(row.header.codec.form(), &row.pages)?);
            }
            RowLocation::File { file, row, .. } => (file, row),
        };
        let mut bodies = Vec::new();
        for (index, range) in wanted.ranges(row).into_iter().enumerate() {
            self.table.meter().payload_bytes.add(range.end - range.start);
            bodies.push(match requests.get(index) {
                Some(request) => request.slice(range)?,
                None => self.table.store.read(&file.live.path, Some(range)).wait()?,
            });
        }

        let loaded = match &wanted.parts {
            Some(needed) => row_from_parts(row, needed, bodies),
            None => row_from_pages(row, bodies),
        };
        loaded.map_err(|error| error.about(&file.live.path))
    }
}
