//! Following links: the wanted pieces of each row are fetched, on an object store ahead of the threads
//! that decode, and put together as its cells.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use hashlink::LruCache;
use ndlake_array::lanes::Lane;
use ndlake_array::{Array, DType, Piece, Region, Result, Selection, c_strides, fail, volume};
use parking_lot::Mutex;

use super::fetch::Fetch;
use super::row::Row;
use crate::chunk::codec::link::pieces_of;
use crate::chunk::filter::Filter;
use crate::chunk::page::Payload;
use crate::chunk::spec::TensorSpec;
use crate::delta::table::DeltaTable;
use crate::interrupt::check_interrupt;
use crate::meter::Counter;
use crate::store::linked::LinkRead;

/// Ranges this close are fetched as one, up to a size.
const MERGE_GAP: u64 = 16 << 10;
const MERGE_LIMIT: u64 = 2 << 20;
const ROWS_AHEAD: usize = 128;
const READS_AHEAD: usize = 256;

/// What a read wants of a linked chunk.
pub(crate) struct Wanted<'a> {
    pub spec: &'a TensorSpec,
    /// A selection and the chunk's origin. The cells that it does not select may be arbitrary.
    pub only: Option<(&'a Selection, &'a [u64])>,
}

/// The bytes of a piece, before or after its filters are undone.
enum Stored {
    Unplanned,
    In(Arc<LinkRead>),
    Decoded(Bytes),
}

type Shared = Arc<Mutex<Stored>>;
type Part = (Piece, Shared);
/// A file, an offset and a decoded size.
type PieceKey = (String, u64, u64);

struct Plan {
    row: Arc<Row>,
    parts: VecDeque<Part>,
    /// Those of its own parts that have not been started, in order.
    reads: VecDeque<Arc<LinkRead>>,
    bytes: u64,
}

enum Slot {
    Waiting,
    Planned(Result<Plan>),
    Taken,
}

/// A [`Fetch`] that gives the cells of a link in place of its pieces.
pub(crate) struct Follower<'a> {
    table: &'a DeltaTable,
    fetch: &'a Fetch<'a>,
    /// For each chain that is a link to follow.
    jobs: Vec<Option<(Wanted<'a>, Mutex<Slot>)>>,
    /// The bytes of the plans that have not been taken.
    ahead: AtomicU64,
    /// Compressed pieces of which other chunks may need the rest, and the sum of their sizes.
    shared: Mutex<(LruCache<PieceKey, Shared>, u64)>,
    pub bytes: Counter,
}

/// Cuts bare cells that lie far apart into pieces without long gaps, and keeps the wanted ones.
fn cut(piece: Piece, cell: usize, is_wanted: &dyn Fn(&Region) -> bool, out: &mut Vec<Piece>) {
    let Piece { region, strides, .. } = &piece;
    let widest = (0..strides.len()).max_by_key(|&axis| (region.extent[axis] - 1) * strides[axis]);
    let has_gaps = piece.filters.is_empty() && piece.length > region.volume() * cell as u64 + MERGE_GAP;
    match widest.filter(|_| has_gaps && piece.file.is_some()) {
        _ if !is_wanted(region) => {}
        None => out.push(piece),
        Some(axis) => {
            let mut low = region.clone();
            let mut high = region.clone();
            low.extent[axis] /= 2;
            (high.origin[axis], high.extent[axis]) = (low.end(axis), region.extent[axis] - low.extent[axis]);
            [low, high]
                .iter()
                .filter_map(|half| piece.cropped(half, cell))
                .for_each(|half| cut(half, cell, is_wanted, out));
        }
    }
}

fn undo_filters(piece: &Piece, stored: Bytes) -> Result<Bytes> {
    // A filter may store cells in a wider dtype.
    let limit = (8 * piece.size as usize + (1 << 16)).min(Filter::MAX_BYTES);
    let undo = |bytes: Bytes, filter: &String| filter.parse::<Filter>()?.undo(&bytes, limit).map(Bytes::from);
    let cause = match catch_unwind(AssertUnwindSafe(|| piece.filters.iter().rev().try_fold(stored, undo))) {
        Ok(Ok(bytes)) if bytes.len() as u64 == piece.size => return Ok(bytes),
        Ok(Ok(bytes)) => format!("a chunk has {} bytes instead of {}", bytes.len(), piece.size),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "a chunk is corrupt".to_owned(),
    };
    fail!(
        Damaged,
        "the linked file {:?} at byte {}: {cause}",
        piece.file.as_ref().map_or("", |file| &file.url),
        piece.offset
    )
}

fn place(piece: &Piece, bytes: &[u8], dtype: DType, extent: &[u64], cells: &mut [u8]) -> Result<()> {
    let (Region { origin, extent: own }, steps) = (&piece.region, c_strides(extent, dtype.size()));
    let strides =
        Vec::from_iter(piece.strides.iter().zip(own).map(|(&stride, &len)| if len > 1 { stride as i64 } else { 0 }));
    let array = Array::strided(dtype, own, &strides, piece.start as usize, bytes)?.with_big_endian(piece.big_endian);
    let corner: i64 = origin.iter().zip(&steps).map(|(&at, step)| at as i64 * step).sum();
    let lanes = (0..own.len()).map(|axis| vec![Lane::along(strides[axis], steps[axis], own[axis])]);
    array.copy(lanes.collect(), 0, &mut cells[corner as usize..]);
    Ok(())
}

impl<'a> Follower<'a> {
    /// A link of which nothing is `wanted` stays as it is.
    pub fn new(
        table: &'a DeltaTable,
        fetch: &'a Fetch<'a>,
        wanted: impl IntoIterator<Item = Option<Wanted<'a>>>,
    ) -> Self {
        let job = |(index, wanted): (usize, Option<Wanted<'a>>)| {
            Some((wanted.filter(|_| fetch.is_link(index))?, Mutex::new(Slot::Waiting)))
        };
        Follower {
            table,
            fetch,
            jobs: wanted.into_iter().enumerate().map(job).collect(),
            ahead: AtomicU64::new(0),
            shared: Mutex::new((LruCache::new_unbounded(), 0)),
            bytes: Counter::default(),
        }
    }

    /// As [`Fetch::take`].
    pub fn take(&self, index: usize) -> Result<Vec<Arc<Row>>> {
        let Some((wanted, slot)) = &self.jobs[index] else { return self.fetch.take(index) };
        let planned = std::mem::replace(&mut *slot.lock(), Slot::Taken);
        let plan = if let Slot::Planned(plan) = planned { plan } else { self.plan(index, wanted) }?;
        self.ahead.fetch_sub(plan.bytes, Relaxed);
        let is_remote = |(piece, _): &Part| piece.file.as_ref().is_some_and(|file| !file.url.starts_with('/'));
        if plan.parts.iter().any(is_remote) {
            self.plan_after(index);
        }
        Ok(vec![self.assemble(plan, wanted)?])
    }

    fn plan_after(&self, index: usize) {
        for (later, job) in self.jobs.iter().enumerate().skip(index + 1).take(ROWS_AHEAD) {
            if self.ahead.load(Relaxed) < self.table.batch_bytes()
                && let Some((wanted, slot)) = job
                && let Some(mut slot) = slot.try_lock().filter(|slot| matches!(**slot, Slot::Waiting))
            {
                *slot = Slot::Planned(self.plan(later, wanted));
            }
        }
    }

    /// The bytes of a piece if another chunk has asked for them, or else new ones.
    fn stored(&self, piece: &Piece, cell: usize) -> Shared {
        let new = || Arc::new(Mutex::new(Stored::Unplanned));
        let Some(file) = &piece.file else { return Arc::new(Mutex::new(Stored::Decoded(piece.value.clone().into()))) };
        if piece.filters.is_empty() || 2 * piece.region.volume() * cell as u64 > piece.size {
            return new();
        }
        let (known, bytes) = &mut *self.shared.lock();
        let key = (format!("{file:?}"), piece.offset, piece.size);
        if let Some(stored) = known.get(&key) {
            return stored.clone();
        }
        while *bytes + piece.size > 2 * self.table.batch_bytes()
            && let Some(((.., size), _)) = known.remove_lru()
        {
            *bytes -= size.max(1024);
        }
        let stored = new();
        known.insert(key, stored.clone());
        *bytes += piece.size.max(1024);
        stored
    }

    fn plan(&self, index: usize, Wanted { spec, only }: &Wanted<'_>) -> Result<Plan> {
        let mut rows = self.fetch.take(index)?;
        let cell = spec.dtype.size();
        let fits = |extent: &[u64]| {
            let grid = spec.grid();
            extent.len() == grid.len() && extent.iter().zip(grid).all(|(len, most)| *len <= most)
        };
        let Some(row) = rows.pop().filter(|row| rows.is_empty() && fits(&row.header.extent)) else {
            fail!(Damaged, "a link does not fit its tensor or its chain")
        };
        let mut bounds = Region::whole(&row.header.extent);
        if let Some((selection, origin)) = only {
            bounds = selection.bounds().intersection(&bounds.shifted(origin));
            bounds.origin.iter_mut().zip(*origin).for_each(|(at, low)| *at -= low);
        }
        let is_wanted =
            |region: &Region| only.is_none_or(|(selection, origin)| selection.touches(&region.shifted(origin)));
        let mut pieces = Vec::new();
        for piece in pieces_of(&row.payload, &row.header.extent, cell)? {
            piece.cropped(&bounds, cell).into_iter().for_each(|piece| cut(piece, cell, &is_wanted, &mut pieces));
        }
        let parts = VecDeque::from_iter(
            pieces.into_iter().map(|piece| (self.stored(&piece, cell), piece)).map(|(stored, piece)| (piece, stored)),
        );
        let reads = plan_reads(&parts);
        let bytes = reads.iter().map(|read| read.range.end - read.range.start).sum::<u64>();
        self.bytes.add(bytes);
        let mut plan = Plan { row, reads, bytes: bytes + 1024 * parts.len() as u64, parts };
        self.ahead.fetch_add(plan.bytes, Relaxed);
        self.start_reads(&mut plan);
        Ok(plan)
    }

    /// Starts the next reads on object stores. The others are made by the thread that needs them.
    fn start_reads(&self, plan: &mut Plan) {
        let mut bytes = 0;
        let mut count = 0;
        while bytes < self.table.batch_bytes() / 2
            && count < READS_AHEAD
            && let Some(read) = plan.reads.pop_front()
        {
            (bytes, count) = (bytes + read.range.end - read.range.start, count + 1);
            if read.is_remote() {
                read.start(&self.table.links);
            }
        }
    }

    fn bytes_of(&self, (piece, stored): &Part) -> Result<Bytes> {
        let mut stored = stored.lock();
        let own = piece.offset..piece.offset + piece.length;
        let read = match (&*stored, &piece.file) {
            (Stored::Decoded(bytes), _) => return Ok(bytes.clone()),
            (Stored::In(read), _) if read.range.start <= own.start && own.end <= read.range.end => read.clone(),
            (_, Some(file)) => Arc::new(LinkRead::new(file.clone(), own.clone())),
            (_, None) => return Ok(piece.value.clone().into()),
        };
        let all = read.wait(&self.table.links, self.table.meter())?;
        let first = read.range.start;
        let bytes = undo_filters(piece, all.slice((own.start - first) as usize..(own.end - first) as usize))?;
        *stored = Stored::Decoded(bytes.clone());
        Ok(bytes)
    }

    fn assemble(&self, mut plan: Plan, wanted: &Wanted<'_>) -> Result<Arc<Row>> {
        let header = plan.row.header.clone();
        let TensorSpec { dtype, fill, .. } = wanted.spec;
        let extent = &header.extent;
        let strides = c_strides(&header.extent, dtype.size());
        let is_the_chunk = |Piece { region, strides: own, big_endian, .. }: &Piece| {
            !big_endian
                && (0..extent.len()).all(|axis| {
                    region.extent[axis] == extent[axis] && (extent[axis] == 1 || own[axis] == strides[axis] as u64)
                })
        };
        let cells = match plan.parts.make_contiguous() {
            [only] if is_the_chunk(&only.0) => {
                self.bytes_of(only)?.slice(only.0.start as usize..).slice(..only.0.span(dtype.size()) as usize)
            }
            _ => {
                let mut cells = fill.repeat(volume(extent) as usize);
                while let Some(part) = plan.parts.pop_front() {
                    check_interrupt()?;
                    if matches!((&*part.1.lock(), plan.reads.front()), (Stored::In(own), Some(next)) if Arc::ptr_eq(own, next))
                    {
                        self.start_reads(&mut plan);
                    }
                    place(&part.0, &self.bytes_of(&part)?, *dtype, extent, &mut cells)?;
                }
                cells.into()
            }
        };
        Ok(Arc::new(Row { header, payload: Payload::Cells(cells) }))
    }
}

/// Gives a read to each part that lacks one. Parts that follow each other in a file share it.
fn plan_reads(parts: &VecDeque<Part>) -> VecDeque<Arc<LinkRead>> {
    let is_unplanned =
        |(_, stored): &&Part| stored.try_lock().is_some_and(|stored| matches!(*stored, Stored::Unplanned));
    let mut unplanned = parts.iter().filter(is_unplanned).peekable();
    let mut reads = VecDeque::new();
    while let Some(first @ (Piece { file: Some(file), offset, length, .. }, _)) = unplanned.next() {
        let mut range = *offset..offset + length;
        let mut members = vec![first];
        while let Some(next) = unplanned.next_if(|(next, _)| {
            next.file.as_ref() == Some(file)
                && (range.start..=range.end.saturating_add(MERGE_GAP)).contains(&next.offset)
                && next.offset + next.length - range.start <= MERGE_LIMIT
        }) {
            range.end = range.end.max(next.0.offset + next.0.length);
            members.push(next);
        }
        let read = Arc::new(LinkRead::new(file.clone(), range));
        for mut stored in members.into_iter().filter_map(|(_, stored)| stored.try_lock()) {
            if matches!(*stored, Stored::Unplanned) {
                *stored = Stored::In(read.clone());
            }
        }
        reads.push_back(read);
    }
    reads
}
