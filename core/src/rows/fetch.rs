//! Fetching the rows of many chains: each row once, nearby rows in one request, and on an object
//! store one window ahead of the threads that decode.

use crate::chunk::page::Parts;
use crate::chunk::wire::checksum;
use crate::rows::row_index::PageAt;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Once};

use bytes::Bytes;
use ndlake_array::Result;
use parking_lot::Mutex;

use super::data_file::{RowFile, read_payloads};
use super::locate::{Chain, RowLocation};
use super::row::Row;
use super::row_index::IndexedRow;
use crate::chunk::page::{Form, Page, Payload};
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::parallel::Pending;

use crate::chunk::codec::tiles::grid;
use ndlake_array::{Region, fail};

/// Ranges this close are fetched as one, up to a size that still spreads over connections.
const MERGE_GAP: u64 = 4 << 10;
const MERGE_LIMIT: u64 = 2 << 20;

/// A read that several rows wait for.
struct Request {
    start: u64,
    read: Mutex<Pending<Bytes>>,
}

impl Request {
    fn slice(&self, range: Range<u64>) -> Result<Bytes> {
        let mut read = self.read.lock();
        let bytes = std::mem::replace(&mut *read, Pending::Ready(Ok(Bytes::new()))).wait();
        *read = Pending::Ready(bytes.clone());
        Ok(bytes?.slice((range.start - self.start) as usize..(range.end - self.start) as usize))
    }
}

#[derive(Default)]
struct Progress {
    /// The chains that have yet to take this row; the last one frees it.
    uses: usize,
    requests: Vec<Arc<Request>>,
    row: Option<Result<Arc<Row>>>,
}

struct Slot {
    place: RowLocation,
    window: usize,
    /// If only some parts of the row are needed, whether each is.
    parts: Option<Vec<bool>>,
    progress: Mutex<Progress>,
}

impl Slot {
    /// What to fetch of a row that is in a file of ours: its pages, or the parts needed.
    fn ranges(&self, row: &IndexedRow) -> Vec<Range<u64>> {
        match &self.parts {
            Some(parts) => row
                .part_ranges()
                .zip(parts)
                .filter(|(range, needed)| **needed && !range.is_empty())
                .map(|part| part.0)
                .collect(),
            None => row.pages.iter().map(|page| page.offset..page.offset + page.len).collect(),
        }
    }
}

/// The parts of a row that `wanted` needs, unless that is all of them.
fn parts_for(place: &RowLocation, wanted: impl Fn(&Region) -> bool) -> Option<Vec<bool>> {
    let RowLocation::File(_, _, row) = place else { return None };
    let tiles = (!row.parts.parts.is_empty()).then(|| grid::tiles(&row.header.extent, &row.parts.tile))?;
    Some(Vec::from_iter([true].into_iter().chain(tiles.map(|tile| wanted(&tile)))))
        .filter(|parts| parts.contains(&false))
}

fn checked_parts(row: &IndexedRow, needed: &[bool], bodies: Vec<Bytes>) -> Result<Arc<Row>> {
    let mut bodies = bodies.into_iter();
    let part = |(&(len, sum), &is_needed): (&(u32, u32), &bool)| {
        let part = is_needed.then(|| if len == 0 { Bytes::new() } else { bodies.next().unwrap_or_default() });
        if part.as_ref().is_some_and(|part| checksum(part) as u32 != sum) {
            fail!(Damaged, "checksum mismatch in the row for the chunk at {:?}", row.header.origin);
        }
        Ok(part)
    };
    let parts = row.parts.parts.iter().zip(needed).map(part).collect::<Result<_>>()?;
    Ok(Arc::new(Row {
        header: row.header.clone(),
        payload: Payload::Parts(Parts { tile: row.parts.tile.clone(), parts }),
    }))
}

pub(crate) struct Fetch<'a> {
    table: &'a DeltaTable,
    chains: Vec<Result<Vec<usize>>>,
    slots: Vec<Slot>,
    /// The slots that are requested together.
    windows: Vec<(Range<usize>, Once)>,
}

impl<'a> Fetch<'a> {
    /// Nothing is fetched until [`Fetch::take`].
    pub fn new(table: &'a DeltaTable, wanted: Vec<Result<Chain>>) -> Self {
        let mut fetch =
            Fetch { table, chains: Vec::with_capacity(wanted.len()), slots: Vec::new(), windows: Vec::new() };
        let mut known = HashMap::<RowId, usize>::new();
        let mut room = 0u64;
        for chain in wanted {
            if room == 0 {
                fetch.windows.push((fetch.slots.len()..fetch.slots.len(), Once::new()));
                room = table.batch_bytes();
            }
            let window = fetch.windows.len() - 1;
            let slot_of = |place: RowLocation| {
                let slot = *known.entry(place.header().id()).or_insert_with(|| {
                    // Rows of a file without an index arrive decompressed.
                    let inflation = if matches!(&place, RowLocation::File(file, ..) if file.foreign.is_some())
                        && place.header().codec.form() == Form::Lists
                    {
                        8
                    } else {
                        1
                    };
                    room = room.saturating_sub(place.header().size.saturating_mul(inflation).max(1024));
                    fetch.slots.push(Slot { place, window, parts: None, progress: Mutex::default() });
                    fetch.slots.len() - 1
                });
                fetch.slots[slot].progress.get_mut().uses += 1;
                slot
            };
            let slots = chain.map(|chain| chain.into_iter().map(slot_of).collect());
            fetch.chains.push(slots);
            fetch.windows[window].0.end = fetch.slots.len();
        }
        fetch
    }

    /// Leaves out the tiles of a chain's chunk that fail `wanted`. Their cells are then arbitrary, deltas or not.
    pub fn narrow(&mut self, chain: usize, wanted: impl Fn(&Region) -> bool) {
        let root = self.chains[chain].iter().flatten().next().map(|&slot| &mut self.slots[slot]);
        if let Some(slot) = root.filter(|slot| slot.progress.lock().uses == 1) {
            slot.parts = parts_for(&slot.place, wanted);
        }
    }

    /// Whether a chain begins with a link.
    pub fn is_link(&self, chain: usize) -> bool {
        self.chains
            .get(chain)
            .into_iter()
            .flatten()
            .flatten()
            .next()
            .is_some_and(|&slot| self.slots[slot].place.header().codec.is_link())
    }

    /// The stored bytes of the distinct rows and parts.
    pub fn bytes(&self) -> u64 {
        let size = |slot: &Slot| match (&slot.place, &slot.parts) {
            (RowLocation::File(.., row), Some(_)) => slot.ranges(row).iter().map(|range| range.end - range.start).sum(),
            _ => slot.place.header().size,
        };
        self.slots.iter().map(size).sum()
    }

    /// The verified rows of chain `index`. Call it once per chain, and roughly in order.
    pub fn take(&self, index: usize) -> Result<Vec<Arc<Row>>> {
        let row = |&slot: &usize| {
            let slot = &self.slots[slot];
            self.launch(slot.window);
            if self.table.store.is_remote() {
                self.launch(slot.window + 1);
            }
            let mut progress = slot.progress.lock();
            let row = progress.row.take().unwrap_or_else(|| self.load(slot, std::mem::take(&mut progress.requests)));
            progress.uses = progress.uses.saturating_sub(1);
            progress.row = (progress.uses > 0).then(|| row.clone());
            row
        };
        self.chains[index].as_ref().map_err(Clone::clone)?.iter().map(row).collect()
    }

    fn launch(&self, window: usize) {
        let Some((slots, once)) = self.windows.get(window) else { return };
        once.call_once(|| {
            let mut by_file: BTreeMap<&str, (&RowFile, Vec<_>)> = BTreeMap::new();
            for slot in &self.slots[slots.clone()] {
                if let RowLocation::File(file, number, row) = &slot.place
                    && (file.foreign.is_some() || self.table.store.is_remote())
                {
                    by_file.entry(&file.live.path).or_insert((file, Vec::new())).1.push((*number, &**row, slot));
                }
            }
            for (file, mut rows) in by_file.into_values() {
                rows.sort_by_key(|row| row.0);
                match &file.foreign {
                    None => self.request(file, &rows),
                    Some(parquet) => {
                        let mut payloads = read_payloads(parquet, &rows.iter().map(|row| row.0).collect::<Vec<_>>())
                            .map(Vec::into_iter);
                        for (.., slot) in rows {
                            self.table.meter().payload_bytes.add(slot.place.header().size);
                            let payload =
                                payloads.as_mut().map(Iterator::next).map_err(|error| error.clone()).transpose();
                            let row = payload.map(|payload| Row::verified(slot.place.header(), payload?));
                            slot.progress.lock().row = row.map(|row| row.map_err(|error| error.about(&file.live.path)));
                        }
                    }
                }
            }
        });
    }

    /// Starts the reads for some rows of one file.
    fn request(&self, file: &RowFile, rows: &[(usize, &IndexedRow, &Slot)]) {
        let pages =
            || rows.iter().flat_map(|(_, row, slot)| slot.ranges(row).into_iter().map(move |range| (range, slot)));
        let mut ranges: Vec<Range<u64>> = pages().map(|(range, _)| range).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, merged| {
            let joins = next.start < merged.end
                || next.start <= merged.end + MERGE_GAP && next.end - merged.start <= MERGE_LIMIT;
            if joins {
                merged.end = merged.end.max(next.end);
            }
            joins
        });
        let start = |range: &Range<u64>| {
            Arc::new(Request {
                start: range.start,
                read: Mutex::new(self.table.store.read(&file.live.path, Some(range.clone()))),
            })
        };
        let requests: Vec<Arc<Request>> = ranges.iter().map(start).collect();
        for (page, slot) in pages() {
            slot.progress
                .lock()
                .requests
                .push(requests[ranges.partition_point(|range| range.end <= page.start)].clone());
        }
    }

    /// Local rows are read here, by the thread that decodes them while they are in its cache.
    fn load(&self, slot: &Slot, requests: Vec<Arc<Request>>) -> Result<Arc<Row>> {
        let header = slot.place.header();
        let (file, row) = match &slot.place {
            RowLocation::Memory(row) => {
                return Row::verified(header, Payload::unpack(header.codec.form(), &row.pages)?);
            }
            RowLocation::File(file, _, row) => (file, row),
        };
        let mut bodies = Vec::new();
        for (index, range) in slot.ranges(row).into_iter().enumerate() {
            self.table.meter().payload_bytes.add(range.end - range.start);
            bodies.push(match requests.get(index) {
                Some(request) => request.slice(range)?,
                None => self.table.store.read(&file.live.path, Some(range)).wait()?,
            });
        }
        let page =
            |(at, body): (&PageAt, Bytes)| Page { column: at.column, values: at.values, plain_len: at.plain_len, body };
        match &slot.parts {
            Some(needed) => checked_parts(row, needed, bodies),
            None => Payload::unpack(header.codec.form(), &Vec::from_iter(row.pages.iter().zip(bodies).map(page)))
                .and_then(|payload| Row::verified(header, payload)),
        }
        .map_err(|error| error.about(&file.live.path))
    }
}
