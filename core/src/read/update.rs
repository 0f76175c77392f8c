//! Brings a buffer that holds an older version of a dense tensor up to date, fetching only what has changed.

use std::collections::HashMap;
use std::sync::Arc;

use ndlake_array::{Result, Selection};
use parking_lot::Mutex;

use super::chunk_info::ChunkInfo;
use super::place::Output;
use super::row_reader::RowReader;
use super::tensor::Tensor;
use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::history::entry::{ChunkEntry, RowId};
use crate::rows::packer::Staged;
use crate::rows::row::Row;
use ndlake_runtime::parallel;

/// A chunk whose cells in the buffer are not the wanted ones.
struct StaleChunk<'a> {
    chunk: &'a ChunkInfo,
    entry: &'a ChunkEntry,
    /// The row of the old version, if the buffer has that row's cells.
    held_row: Option<RowId>,
}

/// The cells that the buffer has for `chunk`.
///
/// # Safety
/// No other thread may be placing a region that overlaps `chunk`.
unsafe fn held_content(output: &Output<'_>, chunk: &ChunkInfo) -> Content {
    // SAFETY: the caller's promise.
    let cells = unsafe { output.cells(&chunk.region) };
    Content::Dense { extent: chunk.region.extent.clone(), cells }
}

impl Tensor {
    /// [`Tensor::read_into`] for all cells, where `out` should already hold those of `old`.
    ///
    /// Each chunk in `out` is hashed. If it matches `old`, and the new chunk is stored as deltas on the old one, only
    /// those deltas are fetched. Any other changed chunk is fetched whole, and so is one whose hash is wrong after the
    /// deltas.
    pub fn update(&self, old: &Tensor, out: &mut [u8]) -> Result<()> {
        let all = Selection::all(self.shape());
        let spec = &*self.spec;
        if spec.layout.is_sparse() || spec.dtype.is_text() || out.len() != self.dense_size(&all)? {
            return self.read_into(&all, out);
        }

        let output = Output::new(out, &all, spec);
        for chunks in self.plan(&all)? {
            let chunks = chunks?;
            let old_entries = self.old_entries(old, &chunks)?;
            // SAFETY: a plan lists each chunk of the grid once, and chunks do not overlap.
            let stale = unsafe { self.find_stale(&output, &chunks, &old_entries) }?;
            // SAFETY: the stale chunks are some of the plan's, each listed once.
            let failed = unsafe { self.patch(&output, &stale) }?;
            // SAFETY: so are the failed ones.
            self.visit(&failed, None, |index, rows| unsafe { output.place(&failed[index].region, rows) })?;
        }
        Ok(())
    }

    /// The entries of `old` in the box around `chunks`, by origin. Empty if `old` has another tensor id or shape.
    fn old_entries(&self, old: &Tensor, chunks: &[ChunkInfo]) -> Result<HashMap<Vec<u64>, ChunkEntry>> {
        let mut entries = HashMap::new();
        if let Some(hull) = chunks.iter().map(|chunk| chunk.region.clone()).reduce(|a, b| a.hull(&b))
            && old.entry.tensor_id == self.entry.tensor_id
            && old.shape() == self.shape()
        {
            for chunk in old.stored(&Selection::of_region(&hull))? {
                if let Some(entry) = chunk?.entry {
                    entries.insert(entry.origin.clone(), entry);
                }
            }
        }
        Ok(entries)
    }

    /// Hashes the buffer's cells for each of `chunks`, and returns those that differ. Chunks that are all fill are
    /// simply written.
    ///
    /// # Safety
    /// The chunks must not overlap, and no other thread may be using `output`.
    unsafe fn find_stale<'a>(
        &self,
        output: &Output<'_>,
        chunks: &'a [ChunkInfo],
        old_entries: &HashMap<Vec<u64>, ChunkEntry>,
    ) -> Result<Vec<StaleChunk<'a>>> {
        let spec = &*self.spec;
        let stale = parallel::map(chunks.len(), |index| {
            let chunk = &chunks[index];
            let Some(entry) = &chunk.entry else {
                // SAFETY: only this thread has the chunk.
                let filled = unsafe { output.place(&chunk.region, &[]) };
                return filled.map(|()| None);
            };
            // SAFETY: only this thread has the chunk.
            let held = unsafe { held_content(output, chunk) };
            let hash = Coder { spec, origin: &chunk.region.origin }.hash(&held);
            let held_row = old_entries.get(&entry.origin).filter(|old| old.hash == hash).map(|old| old.row);
            Ok((hash != entry.hash).then_some(StaleChunk { chunk, entry, held_row }))
        })?;
        Ok(stale.into_iter().flatten().collect())
    }

    /// Updates the `stale` chunks, with only their newer deltas where that is possible. Returns the chunks for which
    /// those deltas gave the wrong hash, and which are therefore still stale.
    ///
    /// # Safety
    /// The chunks must not overlap, and no other thread may be using `output`.
    unsafe fn patch(&self, output: &Output<'_>, stale: &[StaleChunk<'_>]) -> Result<Vec<ChunkInfo>> {
        let spec = &*self.spec;
        let failed = Mutex::new(Vec::new());
        let apply = |index: usize, rows: &[Arc<Row>]| {
            let StaleChunk { chunk, entry, .. } = stale[index];
            let starts_whole = rows[0].header.chain.is_empty();
            if starts_whole {
                // SAFETY: only this thread has the chunk.
                return unsafe { output.place(&chunk.region, rows) };
            }
            let coder = Coder { spec, origin: &entry.origin };
            // SAFETY: only this thread has the chunk.
            let held = unsafe { held_content(output, chunk) };
            let patched = Row::decode_chain(coder, Some(held), rows)?;
            if coder.hash(&patched) == entry.hash {
                let cells = patched.into_dense(&chunk.region.extent, spec)?;
                // SAFETY: only this thread has the chunk.
                unsafe { output.set(&chunk.region, &cells) };
            } else {
                failed.lock().push(chunk.clone());
            }
            Ok(())
        };

        let staged = Staged::default();
        let reader =
            RowReader { table: &self.lake.table, staged: &staged, tensor_id: self.entry.tensor_id, spec, only: None };
        let entries = Vec::from_iter(stale.iter().map(|chunk| chunk.entry));
        self.in_context(reader.visit_after(&entries, |index| stale[index].held_row, |_| true, apply))?;
        Ok(failed.into_inner())
    }
}
