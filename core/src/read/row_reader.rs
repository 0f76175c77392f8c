//! The fetch stage turns entries of a chunk map into verified rows, on all cores.
//!
//! An entry's chain is the rows that it takes to decode its chunk: a whole row, then each delta in turn. A link is a
//! row that refers to cells in files outside the lake. A handle may keep local copies of rows, which spare it a fetch.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ndlake_array::{Error, Result, Selection};
use parking_lot::Mutex;

use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId};
use crate::history::ids::TensorId;
use crate::meter::Counter;
use crate::rows::fetch::Fetch;
use crate::rows::given;
use crate::rows::links::{LinkFollower, WantedCells};
use crate::rows::locate::{Chain, Locator, RowLocation};
use crate::rows::packer::Staged;
use crate::rows::row::{PackedRow, Row};
use ndlake_runtime::parallel;

/// What one read took.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadStats {
    /// Stored chunks decoded.
    pub chunks: u64,
    /// The bytes of those chunks' rows, deltas and bases included.
    pub payload_bytes: u64,
    /// The most deltas applied to one chunk.
    pub max_chain: u64,
}

/// Reads the rows of one tensor.
pub(crate) struct RowReader<'a> {
    pub table: &'a DeltaTable,
    /// Uncommitted rows to read too.
    pub staged: &'a Staged,
    pub tensor_id: TensorId,
    pub spec: &'a TensorSpec,
    /// If set, the cells of dense chunks that lie outside this selection may be arbitrary.
    pub only: Option<&'a Selection>,
}

/// How far a read has come. It outlasts an attempt that fails because maintenance has replaced a file.
struct Progress {
    /// For each entry, whether it has been visited.
    done: Vec<AtomicBool>,
    payload_bytes: Counter,
    max_chain: Counter,
    /// Whether the last attempt met a link.
    has_links: AtomicBool,
}

/// Drops the rows of `chain` up to and including `held`, if that is one of the bases of its last row.
fn drop_through(chain: &mut Chain, held: RowId) {
    let bases = &chain[..chain.len().saturating_sub(1)];
    if let Some(position) = bases.iter().rposition(|row| row.header().id() == held) {
        chain.drain(..=position);
    }
}

impl RowReader<'_> {
    /// Calls `visit` once for each entry, with its index and its chain.
    pub fn visit(
        &self,
        entries: &[&ChunkEntry],
        visit: impl Fn(usize, &[Arc<Row>]) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        self.visit_after(entries, |_| None, |_| true, visit)
    }

    /// [`RowReader::visit`] that fetches less. `held(index)` names a row whose cells the caller has already: if that is
    /// one of the entry's bases, the chain has only the deltas after it. A link is followed only if `follows(index)`.
    pub fn visit_after(
        &self,
        entries: &[&ChunkEntry],
        held: impl Fn(usize) -> Option<RowId>,
        follows: impl Fn(usize) -> bool,
        visit: impl Fn(usize, &[Arc<Row>]) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        if entries.is_empty() {
            return Ok(ReadStats::default());
        }
        if let Some(through) = &self.table.through {
            let chains = given::chains(&*through.engine, self.tensor_id, self.spec, entries)?;
            parallel::for_each(chains.len(), |index| visit(index, &chains[index]))?;
            return Ok(ReadStats { chunks: entries.len() as u64, ..ReadStats::default() });
        }
        let progress = Progress {
            done: entries.iter().map(|_| AtomicBool::new(false)).collect(),
            payload_bytes: Counter::default(),
            max_chain: Counter::default(),
            has_links: AtomicBool::new(false),
        };
        let attempt = |state: &Arc<LogState>| self.visit_rest(state, entries, &progress, &held, &follows, &visit);

        let known_version = self.table.state().version;
        match self.table.retrying(attempt) {
            // Another process may have moved the links, or copied their cells in.
            Err(Error::Damaged(_) | Error::NeedsSetting { .. })
                if progress.has_links.load(Relaxed)
                    && self.table.refresh().is_ok_and(|state| state.version != known_version) =>
            {
                self.table.retrying(attempt)?
            }
            result => result?,
        }

        let max_chain = progress.max_chain.get();
        self.table.meter().max_chain.raise_to(max_chain);
        Ok(ReadStats { chunks: entries.len() as u64, payload_bytes: progress.payload_bytes.get(), max_chain })
    }

    /// One attempt of [`RowReader::visit_after`], for the entries that are not done yet.
    fn visit_rest(
        &self,
        state: &LogState,
        entries: &[&ChunkEntry],
        progress: &Progress,
        held: impl Fn(usize) -> Option<RowId>,
        follows: impl Fn(usize) -> bool,
        visit: impl Fn(usize, &[Arc<Row>]) -> Result<()> + Sync,
    ) -> Result<()> {
        // A job is a position in `rest`, and `indices` has its position in `entries`.
        let (indices, rest): (Vec<usize>, Vec<&ChunkEntry>) =
            entries.iter().enumerate().filter(|(index, _)| !progress.done[*index].load(Relaxed)).unzip();
        let fetch = self.plan_fetch(state, &rest, |job| held(indices[job]))?;
        progress.payload_bytes.add(fetch.bytes());
        let has_links = (0..rest.len()).any(|job| fetch.is_link(job));
        progress.has_links.store(has_links, Relaxed);

        let wanted = rest.iter().zip(&indices).map(|(entry, &index)| {
            let only = self.only.map(|selection| (selection, &entry.origin[..]));
            follows(index).then_some(WantedCells { spec: self.spec, only })
        });
        let follower = LinkFollower::new(self.table, &fetch, wanted);
        let meter = self.table.meter();
        let read = |job: usize| {
            let rows = follower.take(job).map_err(|error| error.about(format_args!("chunk {}", rest[job].region())))?;
            visit(indices[job], &rows)?;
            // A read of a selection may have only some parts of a row.
            if self.staged.keeps_copies && self.only.is_none() {
                self.keep_copies(&rows)?;
            }
            progress.done[indices[job]].store(true, Relaxed);
            meter.chunks_read.add(1);
            progress.max_chain.raise_to(rows.len() as u64 - 1);
            Ok(())
        };

        // Rows from an object store are decoded in order, as they arrive.
        let result = if self.table.store.is_remote() || has_links {
            parallel::for_each(rest.len(), read)
        } else {
            parallel::for_each_apart(rest.len(), read)
        };
        progress.payload_bytes.add(follower.bytes.get());
        result
    }

    /// Locates the chains of `entries`, and leaves out what need not be fetched: the rows that the caller holds, those
    /// with a local copy, and the tiles that are not selected.
    fn plan_fetch(
        &self,
        state: &LogState,
        entries: &[&ChunkEntry],
        held: impl Fn(usize) -> Option<RowId>,
    ) -> Result<Fetch<'_>> {
        let mut chains = Locator::chains(self.table, state, self.staged, self.tensor_id, self.spec, entries)?;
        for (index, chain) in chains.iter_mut().enumerate() {
            if let Ok(chain) = chain
                && let Some(held) = held(index)
            {
                drop_through(chain, held);
            }
        }
        if self.staged.keeps_copies {
            for location in chains.iter_mut().flatten().flatten() {
                if let Some(pages) = self.table.copies.get().lock().get(&location.header().copy_key()) {
                    let copy = PackedRow { header: location.header().clone(), pages, parts: Default::default() };
                    *location = RowLocation::Memory(Arc::new(copy));
                }
            }
        }

        let mut fetch = Fetch::new(self.table, chains);
        if let Some(selection) = self.only {
            for (index, entry) in entries.iter().enumerate() {
                if !selection.covers(&entry.region()) {
                    fetch.narrow(index, |tile| selection.touches(&tile.shifted(&entry.origin)));
                }
            }
        }
        Ok(fetch)
    }

    /// Adds `rows`, other than links, to the handle's local copies.
    fn keep_copies(&self, rows: &[Arc<Row>]) -> Result<()> {
        for row in rows.iter().filter(|row| !row.header.codec.is_link()) {
            let key = row.header.copy_key();
            if !self.table.copies.get().lock().has_fresh(&key) {
                let pages = row.payload.pack(row.header.codec.form())?;
                self.table.copies.get().lock().put(key, &pages);
            }
        }
        Ok(())
    }

    /// Decodes the chunk of `entry` from its chain.
    pub fn decode(&self, entry: &ChunkEntry, rows: &[Arc<Row>]) -> Result<Content> {
        Row::decode_chain(Coder { spec: self.spec, origin: &entry.origin }, None, rows)
    }

    /// The decoded content of each entry.
    pub fn contents(&self, entries: &[&ChunkEntry]) -> Result<Vec<Content>> {
        let contents: Vec<Mutex<Option<Content>>> = entries.iter().map(|_| Mutex::new(None)).collect();
        self.visit(entries, |index, rows| {
            let content = self.decode(entries[index], rows)?;
            *contents[index].lock() = Some(content);
            Ok(())
        })?;
        Ok(contents.into_iter().filter_map(Mutex::into_inner).collect())
    }
}
