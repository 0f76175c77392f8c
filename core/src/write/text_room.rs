//! Keeping the chunks of a text tensor within their limit when longer cells arrive.

use ndlake_array::chunking::text_chunks;
use ndlake_array::text::Lengths;
use ndlake_array::{Array, MAX_CHUNK_BYTES, Region, Result, volume};

use super::options::{LayoutChoice, WriteOptions};
use super::transaction::Transaction;

impl Transaction {
    /// Rewrites a text tensor in smaller chunks if new cells of these lengths might not fit its present ones. A tensor
    /// that exceeds the memory budget stays as it is, and a chunk that then overflows is an error.
    pub(super) fn make_room_for_text(&mut self, name: &str, mut lengths: Lengths) -> Result<()> {
        let spec = self.spec(name)?;
        let lake = self.lake.clone();
        let chunk_cells = volume(&spec.grid());
        let limit = MAX_CHUNK_BYTES as u64;
        // Appends of short cells are the usual case, and must not read every chunk's entry.
        if lengths.mean().saturating_mul(chunk_cells) < limit / 2 && lengths.fitting(limit / 16) >= chunk_cells {
            return Ok(());
        }

        // The bytes of the fullest chunk, and roughly the memory that it takes to read the whole tensor.
        let mut fullest = 0;
        let mut total = volume(&spec.shape).saturating_mul(spec.fill.len() as u64 + 16);
        for entry in self.draft(name)?.select(&*lake.table, |_| true) {
            let bytes = entry?.text_bytes();
            fullest = bytes.max(fullest);
            total = total.saturating_add(bytes);
        }
        if lengths.fitting(limit.saturating_sub(fullest)) >= chunk_cells || total > lake.options().memory_budget as u64
        {
            return Ok(());
        }

        let stored = self.read(name, &Region::whole(&spec.shape))?;
        lengths.add(&stored);
        let chunks = text_chunks(&spec.shape, &lengths);
        if volume(&chunks) >= chunk_cells {
            return Ok(());
        }
        let options = WriteOptions { layout: LayoutChoice::Ftsf, chunks: Some(chunks), ..WriteOptions::default() };
        self.write(name, &Array::new(spec.dtype, &spec.shape, stored)?, &options)
    }
}
