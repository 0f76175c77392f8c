//! Bringing cells that a reader already holds up to date.

use std::collections::HashMap;

use ndlake_array::{Result, Selection};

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
    /// takes only the deltas since then, if it is stored so. Any other is fetched whole.
    pub fn update(&self, old: &Tensor, out: &mut [u8]) -> Result<()> {
        let (all, spec) = (Selection::all(self.shape()), &*self.spec);
        if spec.layout.is_sparse() || spec.dtype.is_text() || out.len() != self.dense_size(&all)? {
            return self.read_into(&all, out);
        }
        let (output, staged) = (Output::new(out, &all, spec), Staged::default());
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
                let (chunk, coder) = (&chunks[index], Coder { spec, origin: &chunks[index].region.origin });
                let Some(entry) = &chunk.entry else {
                    // SAFETY: as above.
                    return unsafe { output.place(&chunk.region, &[]) }.map(|()| None);
                };
                let hash = coder.hash(&held(chunk));
                let row = before.get(&entry.origin).filter(|old| old.hash == hash).map(|old| old.row);
                Ok((hash != entry.hash).then_some((chunk, entry, row)))
            })?;
            let stale = Vec::from_iter(stale.into_iter().flatten());
            let apply = |index: usize, rows: &[std::sync::Arc<Row>]| {
                let (chunk, coder) = (stale[index].0, Coder { spec, origin: &stale[index].1.origin });
                if rows[0].header.chain.is_empty() {
                    // SAFETY: as above.
                    return unsafe { output.place(&chunk.region, rows) };
                }
                let cells =
                    Row::decode_chain(coder, Some(held(chunk)), rows)?.into_dense(&chunk.region.extent, spec)?;
                // SAFETY: as above.
                unsafe { output.set(&chunk.region, &cells) };
                Ok(())
            };
            self.in_context(reader.visit_after(
                &Vec::from_iter(stale.iter().map(|own| own.1)),
                |index| stale[index].2,
                |_| true,
                apply,
            ))?;
        }
        Ok(())
    }
}
