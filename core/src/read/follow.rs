//! Bringing cells that a reader already holds up to date.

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
use crate::parallel;
use crate::rows::packer::Staged;
use crate::rows::row::Row;

impl Tensor {
    /// [`Tensor::read_into`] for all cells, where `out` should hold those of `old`. A chunk that does, by its hash,
    /// takes only the deltas since then, if it is stored so. Any other is fetched whole, and so is one whose hash is
    /// wrong after the deltas.
    pub fn update(&self, old: &Tensor, out: &mut [u8]) -> Result<()> {
        let all = Selection::all(self.shape());
        let spec = &*self.spec;
        if spec.layout.is_sparse() || spec.dtype.is_text() || out.len() != self.dense_size(&all)? {
            return self.read_into(&all, out);
        }
        let output = Output::new(out, &all, spec);
        let staged = Staged::default();
        let reader =
            RowReader { table: &self.lake.table, staged: &staged, tensor_id: self.entry.tensor_id, spec, only: None };

        let held = |chunk: &ChunkInfo| Content::Dense {
            extent: chunk.region.extent.clone(),
            // SAFETY: a plan lists each chunk of the grid once, and one thread at a time has it.
            cells: unsafe { output.cells(&chunk.region) },
        };
        for chunks in self.plan(&all)? {
            let chunks = chunks?;
            let mut before = HashMap::new();
            if let Some(hull) = chunks.iter().map(|chunk| chunk.region.clone()).reduce(|a, b| a.hull(&b))
                && old.entry.tensor_id == self.entry.tensor_id
                && old.shape() == self.shape()
            {
                for chunk in old.stored(&Selection::of_region(&hull))? {
                    before.extend(chunk?.entry.map(|entry| (entry.origin.clone(), entry)));
                }
            }
            // For each chunk that must change, the row that it holds.
            let stale = parallel::map(chunks.len(), |index| {
                let chunk = &chunks[index];
                let coder = Coder { spec, origin: &chunks[index].region.origin };
                let Some(entry) = &chunk.entry else {
                    // SAFETY: as above.
                    return unsafe { output.place(&chunk.region, &[]) }.map(|()| None);
                };
                let hash = coder.hash(&held(chunk));
                let row = before.get(&entry.origin).filter(|old| old.hash == hash).map(|old| old.row);
                Ok((hash != entry.hash).then_some((chunk, entry, row)))
            })?;
            let stale = Vec::from_iter(stale.into_iter().flatten());
            let mispatched = Mutex::new(Vec::new());
            let apply = |index: usize, rows: &[Arc<Row>]| {
                let (chunk, entry, _) = stale[index];
                if rows[0].header.chain.is_empty() {
                    // SAFETY: as above.
                    return unsafe { output.place(&chunk.region, rows) };
                }
                let coder = Coder { spec, origin: &entry.origin };
                let patched = Row::decode_chain(coder, Some(held(chunk)), rows)?;
                if coder.hash(&patched) == entry.hash {
                    let cells = patched.into_dense(&chunk.region.extent, spec)?;
                    // SAFETY: as above.
                    unsafe { output.set(&chunk.region, &cells) };
                } else {
                    mispatched.lock().push(chunk.clone());
                }
                Ok(())
            };
            let entries = Vec::from_iter(stale.iter().map(|own| own.1));
            self.in_context(reader.visit_after(&entries, |index| stale[index].2, |_| true, apply))?;
            let again: Vec<ChunkInfo> = mispatched.into_inner();
            // SAFETY: as above; each of these chunks is listed once.
            self.visit(&again, None, |index, rows| unsafe { output.place(&again[index].region, rows) })?;
        }
        Ok(())
    }
}
