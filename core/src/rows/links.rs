//! Follows links: fetches the cells that they refer to in files outside the lake.
//!
//! A link is a row that lists pieces, each a box of its chunk with the range of a file that holds its cells. Planning a
//! link picks the wanted pieces, and merges neighbouring ones into reads. Assembling it waits for those reads and puts
//! the cells together. On an object store, links are planned and their reads started ahead of the threads that decode.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use hashlink::LruCache;
use ndlake_array::{Piece, Region, Result, Selection, fail, volume};
use parking_lot::Mutex;

use super::fetch::Fetch;
use super::pieces::{MERGE_GAP, copy_piece, is_whole_chunk, split_at_gaps, undo_filters};
use super::row::Row;
use crate::chunk::codec::link::pieces_of;
use crate::chunk::page::Payload;
use crate::chunk::spec::TensorSpec;
use crate::delta::table::DeltaTable;
use crate::meter::Counter;
use crate::store::linked::LinkRead;
use ndlake_runtime::interrupt::check_interrupt;

/// Neighbouring pieces share a read up to this size.
const MERGE_LIMIT: u64 = 2 << 20;
/// The most rows to plan ahead of the one that is being taken.
const ROWS_AHEAD: usize = 128;
/// The most reads of one link to start at once.
const READS_AHEAD: usize = 256;

/// What a read wants of a linked chunk.
pub(crate) struct WantedCells<'a> {
    pub spec: &'a TensorSpec,
    /// A selection and the chunk's origin. The cells that it does not select may be arbitrary.
    pub only: Option<(&'a Selection, &'a [u64])>,
}

impl WantedCells<'_> {
    /// The pieces of the link `row` that hold wanted cells, cropped to the box around those.
    fn pieces(&self, row: &Row) -> Result<Vec<Piece>> {
        let cell_size = self.spec.dtype.size();
        let mut bounds = Region::whole(&row.header.extent);
        if let Some((selection, origin)) = self.only {
            bounds = selection.bounds().intersection(&bounds.shifted(origin));
            for (at, low) in bounds.origin.iter_mut().zip(origin) {
                *at -= low;
            }
        }
        let is_wanted =
            |region: &Region| self.only.is_none_or(|(selection, origin)| selection.touches(&region.shifted(origin)));

        let mut pieces = Vec::new();
        for piece in pieces_of(&row.payload, &row.header.extent, cell_size)? {
            if let Some(piece) = piece.cropped(&bounds, cell_size) {
                split_at_gaps(piece, cell_size, &is_wanted, &mut pieces);
            }
        }
        Ok(pieces)
    }
}

/// How far the bytes of a piece have come.
enum PieceBytes {
    Unplanned,
    /// This read will bring them, with their filters still applied.
    InRead(Arc<LinkRead>),
    Decoded(Bytes),
}

/// Chunks that need different cells of one compressed piece share its bytes.
type SharedBytes = Arc<Mutex<PieceBytes>>;

struct PlannedPiece {
    piece: Piece,
    bytes: SharedBytes,
}

/// Identifies the bytes of a piece.
#[derive(PartialEq, Eq, Hash)]
struct PieceKey {
    /// The file's URL and stamp.
    file: String,
    offset: u64,
    decoded_size: u64,
}

/// The compressed pieces that were used most recently, of which other chunks may need the rest.
struct PieceCache {
    pieces: LruCache<PieceKey, SharedBytes>,
    /// The sum of their decoded sizes.
    size: u64,
}

impl PieceCache {
    /// The bytes for `key`. A new entry pushes out old ones until the cache is within `capacity` bytes.
    fn get_or_insert(&mut self, key: PieceKey, capacity: u64) -> SharedBytes {
        const LEAST_SIZE: u64 = 1024;
        if let Some(bytes) = self.pieces.get(&key) {
            return bytes.clone();
        }
        while self.size + key.decoded_size > capacity
            && let Some((oldest, _)) = self.pieces.remove_lru()
        {
            self.size -= oldest.decoded_size.max(LEAST_SIZE);
        }
        let bytes = Arc::new(Mutex::new(PieceBytes::Unplanned));
        self.size += key.decoded_size.max(LEAST_SIZE);
        self.pieces.insert(key, bytes.clone());
        bytes
    }
}

/// What to read for one link.
struct Plan {
    row: Arc<Row>,
    /// The pieces that have not been copied into the chunk yet.
    pieces: VecDeque<PlannedPiece>,
    /// The reads that this plan made for its pieces and has not started yet, in order.
    reads: VecDeque<Arc<LinkRead>>,
    /// Roughly the memory that the plan takes once its reads have arrived.
    memory: u64,
}

impl Plan {
    /// Whether `piece` waits for the first of the reads that have not been started.
    fn is_next_read_for(&self, piece: &PlannedPiece) -> bool {
        match (&*piece.bytes.lock(), self.reads.front()) {
            (PieceBytes::InRead(read), Some(next)) => Arc::ptr_eq(read, next),
            _ => false,
        }
    }
}

enum PlanState {
    Waiting,
    /// Planned ahead, by the thread that took an earlier link.
    Planned(Result<Plan>),
    Taken,
}

/// A link that is to be followed.
struct Job<'a> {
    wanted: WantedCells<'a>,
    state: Mutex<PlanState>,
}

/// Wraps a [`Fetch`], and gives the cells of a link in place of its list of pieces.
pub(crate) struct LinkFollower<'a> {
    table: &'a DeltaTable,
    fetch: &'a Fetch<'a>,
    /// For each chain of the fetch, a job if it is a link to follow.
    jobs: Vec<Option<Job<'a>>>,
    /// The memory of the plans that have not been taken.
    memory_ahead: AtomicU64,
    cache: Mutex<PieceCache>,
    /// The bytes of all planned reads of linked files.
    pub bytes: Counter,
}

impl<'a> LinkFollower<'a> {
    /// `wanted` has an item for each chain of `fetch`. A link whose item is `None` is not followed.
    pub fn new(
        table: &'a DeltaTable,
        fetch: &'a Fetch<'a>,
        wanted: impl IntoIterator<Item = Option<WantedCells<'a>>>,
    ) -> Self {
        let job = |(index, wanted): (usize, Option<WantedCells<'a>>)| {
            let wanted = wanted.filter(|_| fetch.is_link(index))?;
            Some(Job { wanted, state: Mutex::new(PlanState::Waiting) })
        };
        LinkFollower {
            table,
            fetch,
            jobs: wanted.into_iter().enumerate().map(job).collect(),
            memory_ahead: AtomicU64::new(0),
            cache: Mutex::new(PieceCache { pieces: LruCache::new_unbounded(), size: 0 }),
            bytes: Counter::default(),
        }
    }

    /// The rows of chain `index`, where a followed link is one row of plain cells. Call it once per chain, and roughly
    /// in order.
    pub fn take(&self, index: usize) -> Result<Vec<Arc<Row>>> {
        let Some(job) = &self.jobs[index] else { return self.fetch.take(index) };
        let state = std::mem::replace(&mut *job.state.lock(), PlanState::Taken);
        let plan = match state {
            PlanState::Planned(plan) => plan?,
            PlanState::Waiting | PlanState::Taken => self.plan(index, &job.wanted)?,
        };
        self.memory_ahead.fetch_sub(plan.memory, Relaxed);

        let mut files = plan.pieces.iter().filter_map(|planned| planned.piece.file.as_ref());
        let is_remote = files.any(|file| !file.url.starts_with('/'));
        if is_remote {
            self.plan_after(index);
        }
        Ok(vec![self.assemble(plan, job.wanted.spec)?])
    }

    /// Plans the links that follow chain `index`, which starts their reads, as far as the memory budget allows.
    fn plan_after(&self, index: usize) {
        for (later, job) in self.jobs.iter().enumerate().skip(index + 1).take(ROWS_AHEAD) {
            if self.memory_ahead.load(Relaxed) < self.table.batch_bytes()
                && let Some(job) = job
                && let Some(mut state) = job.state.try_lock()
                && matches!(*state, PlanState::Waiting)
            {
                *state = PlanState::Planned(self.plan(later, &job.wanted));
            }
        }
    }

    /// Where the bytes of a piece will be kept. They are shared with other chunks if the piece is filtered, and so must
    /// be decoded whole, while this chunk needs at most half of it.
    fn bytes_for(&self, piece: &Piece, cell_size: usize) -> SharedBytes {
        let Some(file) = &piece.file else {
            return Arc::new(Mutex::new(PieceBytes::Decoded(piece.value.clone().into())));
        };
        if piece.filters.is_empty() || 2 * piece.region.volume() * cell_size as u64 > piece.size {
            return Arc::new(Mutex::new(PieceBytes::Unplanned));
        }
        let key = PieceKey { file: format!("{file:?}"), offset: piece.offset, decoded_size: piece.size };
        self.cache.lock().get_or_insert(key, 2 * self.table.batch_bytes())
    }

    /// Fetches the link of chain `index`, plans the reads of its wanted pieces, and starts the first ones.
    fn plan(&self, index: usize, wanted: &WantedCells<'_>) -> Result<Plan> {
        let mut rows = self.fetch.take(index)?;
        let fits = |extent: &[u64]| {
            let grid = wanted.spec.grid();
            extent.len() == grid.len() && extent.iter().zip(grid).all(|(len, most)| *len <= most)
        };
        let Some(row) = rows.pop().filter(|row| rows.is_empty() && fits(&row.header.extent)) else {
            fail!(Damaged, "a link does not fit its tensor or its chain")
        };

        let cell_size = wanted.spec.dtype.size();
        let with_bytes = |piece: Piece| PlannedPiece { bytes: self.bytes_for(&piece, cell_size), piece };
        let pieces = VecDeque::from_iter(wanted.pieces(&row)?.into_iter().map(with_bytes));
        let reads = plan_reads(&pieces);
        let read_bytes = reads.iter().map(|read| read.range.end - read.range.start).sum::<u64>();
        self.bytes.add(read_bytes);

        let memory = read_bytes + 1024 * pieces.len() as u64;
        self.memory_ahead.fetch_add(memory, Relaxed);
        let mut plan = Plan { row, pieces, reads, memory };
        self.start_reads(&mut plan);
        Ok(plan)
    }

    /// Starts the plan's next reads on object stores. A local read is made by the thread that waits for it.
    fn start_reads(&self, plan: &mut Plan) {
        let mut bytes = 0;
        let mut count = 0;
        while bytes < self.table.batch_bytes() / 2
            && count < READS_AHEAD
            && let Some(read) = plan.reads.pop_front()
        {
            bytes += read.range.end - read.range.start;
            count += 1;
            if read.is_remote() {
                read.start(&self.table.links);
            }
        }
    }

    /// Waits for the bytes of a piece and undoes its filters, unless another chunk has done so.
    fn decoded_bytes(&self, planned: &PlannedPiece) -> Result<Bytes> {
        let piece = &planned.piece;
        let range = piece.offset..piece.offset + piece.length;
        let mut state = planned.bytes.lock();
        let read = match (&*state, &piece.file) {
            (PieceBytes::Decoded(bytes), _) => return Ok(bytes.clone()),
            (PieceBytes::InRead(read), _) if read.range.start <= range.start && range.end <= read.range.end => {
                read.clone()
            }
            (_, Some(file)) => Arc::new(LinkRead::new(file.clone(), range.clone())),
            (_, None) => return Ok(piece.value.clone().into()),
        };

        let fetched = read.wait(&self.table.links, self.table.meter())?;
        let first = read.range.start;
        let bytes = undo_filters(piece, fetched.slice((range.start - first) as usize..(range.end - first) as usize))?;
        *state = PieceBytes::Decoded(bytes.clone());
        Ok(bytes)
    }

    /// Carries out a plan, and returns its row with the chunk's cells as the payload. Cells in no piece are fill.
    fn assemble(&self, mut plan: Plan, spec: &TensorSpec) -> Result<Arc<Row>> {
        let header = plan.row.header.clone();
        let cell_size = spec.dtype.size();
        let cells = match plan.pieces.make_contiguous() {
            [only] if is_whole_chunk(&only.piece, &header.extent, cell_size) => {
                let bytes = self.decoded_bytes(only)?;
                bytes.slice(only.piece.start as usize..).slice(..only.piece.span(cell_size) as usize)
            }
            _ => {
                let mut cells = spec.fill.repeat(volume(&header.extent) as usize);
                while let Some(planned) = plan.pieces.pop_front() {
                    check_interrupt()?;
                    if plan.is_next_read_for(&planned) {
                        self.start_reads(&mut plan);
                    }
                    let bytes = self.decoded_bytes(&planned)?;
                    copy_piece(&planned.piece, &bytes, spec.dtype, &header.extent, &mut cells)?;
                }
                cells.into()
            }
        };
        Ok(Arc::new(Row { header, payload: Payload::Cells(cells) }))
    }
}

/// Gives a read to each piece that lacks one, and returns those reads. Pieces that follow each other in a file share
/// one. A piece that another thread has locked is passed over, since that thread is seeing to it.
fn plan_reads(pieces: &VecDeque<PlannedPiece>) -> VecDeque<Arc<LinkRead>> {
    let is_unplanned =
        |planned: &&PlannedPiece| planned.bytes.try_lock().is_some_and(|bytes| matches!(*bytes, PieceBytes::Unplanned));
    let mut unplanned = pieces.iter().filter(is_unplanned).peekable();
    let mut reads = VecDeque::new();
    while let Some(first) = unplanned.next()
        && let Some(file) = &first.piece.file
    {
        let mut range = first.piece.offset..first.piece.offset + first.piece.length;
        let mut members = vec![first];
        while let Some(next) = unplanned.next_if(|next| {
            let piece = &next.piece;
            piece.file.as_ref() == Some(file)
                && (range.start..=range.end.saturating_add(MERGE_GAP)).contains(&piece.offset)
                && piece.offset + piece.length - range.start <= MERGE_LIMIT
        }) {
            range.end = range.end.max(next.piece.offset + next.piece.length);
            members.push(next);
        }

        let read = Arc::new(LinkRead::new(file.clone(), range));
        for mut bytes in members.into_iter().filter_map(|member| member.bytes.try_lock()) {
            if matches!(*bytes, PieceBytes::Unplanned) {
                *bytes = PieceBytes::InRead(read.clone());
            }
        }
        reads.push_back(read);
    }
    reads
}
