//! The fetch stage: from map entries to their verified rows, on all cores.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ndlake_array::Result;

use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::delta::table::DeltaTable;
use crate::history::entry::ChunkEntry;
use crate::meter::Counter;
use crate::parallel;
use crate::rows::fetch::Fetch;
use crate::rows::locate::Locator;
use crate::rows::packer::Staged;
use crate::rows::row::Row;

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
}

impl RowReader<'_> {
    /// Calls `visit` once for each entry, with its index and its chain.
    pub fn visit(
        &self,
        entries: &[&ChunkEntry],
        visit: impl Fn(usize, &[Arc<Row>]) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        if entries.is_empty() {
            return Ok(ReadStats::default());
        }
        let done: Vec<AtomicBool> = entries.iter().map(|_| AtomicBool::new(false)).collect();
        let (meter, bytes, longest) = (self.table.meter(), Counter::default(), Counter::default());
        self.table.retrying(|state| {
            let (left, wanted): (Vec<usize>, Vec<&ChunkEntry>) =
                entries.iter().enumerate().filter(|(index, _)| !done[*index].load(Relaxed)).unzip();
            let fetch = Fetch::new(
                self.table,
                Locator::chains(self.table, state, self.staged, self.tensor_id, self.spec, &wanted)?,
            );
            bytes.add(fetch.bytes());
            let read = |job: usize| {
                let rows =
                    fetch.take(job).map_err(|error| error.about(format_args!("chunk {}", wanted[job].region())))?;
                visit(left[job], &rows)?;
                done[left[job]].store(true, Relaxed);
                meter.chunks_read.add(1);
                longest.raise_to(rows.len() as u64 - 1);
                Ok(())
            };
            // Rows from an object store are decoded as they arrive.
            if self.table.store.is_remote() {
                parallel::for_each(left.len(), read)
            } else {
                parallel::for_each_apart(left.len(), read)
            }
        })?;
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
