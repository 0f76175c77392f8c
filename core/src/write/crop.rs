//! Cutting the stored chunks of a tensor to a smaller shape.

use ndlake_array::{Region, Result, Selection};

use super::encode::{Editor, Encoder, Job};
use super::link::Relinked;
use crate::chunk::content::Content;
use crate::history::entry::ChunkEntry;
use crate::stream::{batched, filtered};

impl Editor<'_> {
    /// Cuts the links among `entries` to the tensor's shape, and returns the other entries.
    fn crop_links(&mut self, entries: Vec<ChunkEntry>) -> Result<Vec<ChunkEntry>> {
        let spec = self.encoder.spec;
        let mut rest = Vec::new();
        let inside = Region::whole(&spec.shape);
        let all = self.pieces_of(&Vec::from_iter(
            entries.iter().map(|entry| Some(entry).filter(|_| inside.overlaps(&entry.region()))),
        ))?;
        for (entry, pieces) in entries.into_iter().zip(all) {
            if let Some(mut pieces) = pieces {
                pieces.iter_mut().for_each(|piece| piece.region = piece.region.shifted(&entry.origin));
                let source = Relinked {
                    dtype: spec.dtype,
                    shape: spec.shape.clone(),
                    chunks: vec![(entry.region(), Some(pieces))],
                };
                if self.link(vec![Job { origin: entry.origin.clone(), needs_old: false }], &inside, &source)?.is_empty()
                {
                    continue;
                }
            }
            rest.push(entry);
        }
        Ok(rest)
    }

    /// Removes the cells that lie outside the shape, so that they do not return if it grows again.
    /// With `chunks_only`, those of chunks that reach into the shape are left to the caller.
    pub fn crop(&mut self, chunks_only: bool) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        let inside = Selection::all(&spec.shape);
        let entries = filtered(self.draft.select(table, |region| !inside.covers(region)), |entry| {
            !(chunks_only && inside.touches(&entry.region()))
        });
        let ends: Vec<u64> = spec.storage_order().into_iter().map(|axis| spec.shape[axis]).collect();
        for batch in batched(entries, table.batch_bytes(), |entry| entry.cell_count() * spec.cell_bytes().max(16)) {
            let batch = self.crop_links(batch?)?;
            let jobs: Vec<Job> = batch
                .iter()
                .map(|entry| Job { origin: entry.origin.clone(), needs_old: inside.touches(&entry.region()) })
                .collect();
            let cropped = |index: usize, old| match old {
                None => Ok(Editor::nothing(spec)),
                Some(Content::Sparse(cells)) => {
                    Ok(Content::Sparse(cells.filter(|point, _| point.iter().zip(&ends).all(|(at, end)| at < end))))
                }
                Some(dense) => {
                    let extent = Region::of_chunk(&batch[index].origin, &batch[index].extent, &spec.shape).extent;
                    Ok(Content::Dense { cells: dense.into_dense(&extent, spec)?, extent })
                }
            };
            self.rewrite(&jobs, cropped, || Ok(()))?;
        }
        Ok(())
    }
}
