//! The fetch stage: from map entries to their verified rows, on all cores.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ndlake_array::{Error, Result};

use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId};
use crate::meter::Counter;
use crate::parallel;
use crate::rows::fetch::Fetch;
use crate::rows::links::{Follower, Wanted};
use crate::rows::locate::{Locator, RowLocation};
use crate::rows::packer::Staged;
use crate::rows::row::{PackedRow, Row};

use ndlake_array::Selection;

/// What one read took.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadStats {
    /// Stored chunks decoded.
    pub chunks: u64,
    /// The bytes of their rows, deltas and bases included.
    pub payload_bytes: u64,
    /// The most deltas applied to one chunk.
    pub max_chain: u64,
}

/// Reads the rows of one tensor.
pub(crate) struct RowReader<'a> {
    pub table: &'a DeltaTable,
    pub staged: &'a Staged,
    pub tensor_id: i64,
    pub spec: &'a TensorSpec,
    /// If it is set, the cells of dense chunks that it does not select may be arbitrary.
    pub only: Option<&'a Selection>,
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

    /// The same, but of a chain that has the row `held(index)` before its end, only the rows after that are fetched.
    /// A link is left as it is unless `follows(index)`.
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
        let done: Vec<AtomicBool> = entries.iter().map(|_| AtomicBool::new(false)).collect();
        let meter = self.table.meter();
        let bytes = Counter::default();
        let longest = Counter::default();
        let has_links = std::cell::Cell::new(false);
        let attempt = |state: &Arc<LogState>| {
            let (left, wanted): (Vec<usize>, Vec<&ChunkEntry>) =
                entries.iter().enumerate().filter(|(index, _)| !done[*index].load(Relaxed)).unzip();
            let mut chains = Locator::chains(self.table, state, self.staged, self.tensor_id, self.spec, &wanted)?;
            for (chain, &index) in chains.iter_mut().zip(&left) {
                if let (Ok(chain), Some(held)) = (chain, held(index))
                    && let Some(place) = chain.iter().rev().skip(1).position(|row| row.header().id() == held)
                {
                    chain.drain(..chain.len() - 1 - place);
                }
            }
            for place in chains.iter_mut().flatten().flatten().filter(|_| self.staged.keeps_copies) {
                if let Some(pages) = self.table.copies.get().lock().get(&place.header().copy_key()) {
                    *place = RowLocation::Memory(
                        PackedRow { header: place.header().clone(), pages, parts: Default::default() }.into(),
                    );
                }
            }
            let mut fetch = Fetch::new(self.table, chains);
            for (job, entry) in wanted.iter().enumerate() {
                if let Some(selection) = self.only.filter(|selection| !selection.covers(&entry.region())) {
                    fetch.narrow(job, |tile| selection.touches(&tile.shifted(&entry.origin)));
                }
            }
            bytes.add(fetch.bytes());
            let wants = wanted.iter().zip(&left).map(|(entry, &index)| {
                let only = self.only.map(|selection| (selection, &entry.origin[..]));
                follows(index).then_some(Wanted { spec: self.spec, only })
            });
            has_links.set((0..wanted.len()).any(|job| fetch.is_link(job)));
            let follower = Follower::new(self.table, &fetch, wants);
            let read = |job: usize| {
                let rows =
                    follower.take(job).map_err(|error| error.about(format_args!("chunk {}", wanted[job].region())))?;
                visit(left[job], &rows)?;
                for row in rows
                    .iter()
                    .filter(|row| self.staged.keeps_copies && self.only.is_none() && !row.header.codec.is_link())
                {
                    if !self.table.copies.get().lock().has_fresh(&row.header.copy_key()) {
                        let pages = row.payload.pack(row.header.codec.form())?;
                        self.table.copies.get().lock().put(row.header.copy_key(), &pages);
                    }
                }
                done[left[job]].store(true, Relaxed);
                meter.chunks_read.add(1);
                longest.raise_to(rows.len() as u64 - 1);
                Ok(())
            };
            // Rows from an object store are decoded as they arrive.
            let result = if self.table.store.is_remote() || has_links.get() {
                parallel::for_each(left.len(), read)
            } else {
                parallel::for_each_apart(left.len(), read)
            };
            bytes.add(follower.bytes.get());
            result
        };
        let known = self.table.state().version;
        match self.table.retrying(attempt) {
            // Another process may have moved the links, or copied their cells in.
            Err(Error::Damaged(_) | Error::Invalid(_)) if has_links.get() && self.table.refresh()?.version != known => {
                self.table.retrying(attempt)?
            }
            result => result?,
        }
        meter.max_chain.raise_to(longest.get());
        Ok(ReadStats { chunks: entries.len() as u64, payload_bytes: bytes.get(), max_chain: longest.get() })
    }

    pub fn decode(&self, entry: &ChunkEntry, rows: &[Arc<Row>]) -> Result<Content> {
        Row::decode_chain(Coder { spec: self.spec, origin: &entry.origin }, None, rows)
    }

    /// The content of each entry.
    pub fn contents(&self, entries: &[&ChunkEntry]) -> Result<Vec<Content>> {
        let contents: Vec<_> = entries.iter().map(|_| parking_lot::Mutex::new(None)).collect();
        self.visit(entries, |index, rows| {
            self.decode(entries[index], rows).map(|content| *contents[index].lock() = Some(content))
        })?;
        Ok(contents.into_iter().filter_map(parking_lot::Mutex::into_inner).collect())
    }
}
