//! Cutting the stored chunks of a tensor to a smaller shape.
//!
//! A linked chunk refers to cells in files outside the lake. It lists *pieces*: boxes of the chunk, each with the place
//! of its cells.

use ndlake_array::{Region, Result, Selection};

use super::encode::{Editor, Encoder, Job};
use super::link::Relinked;
use crate::chunk::content::Content;
use crate::history::entry::ChunkEntry;
use crate::stream::{batched, filtered};

/// What a crop removes outside a tensor's shape.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Crop {
    /// Every cell.
    Cells,
    /// Only the chunks that lie wholly outside. The caller is about to overwrite the others.
    WholeChunks,
}

impl Editor<'_> {
    /// Cuts the linked chunks among `entries` to the tensor's shape without reading their cells. Returns the other
    /// entries, and those that cannot stay links.
    fn crop_links(&mut self, entries: Vec<ChunkEntry>) -> Result<Vec<ChunkEntry>> {
        let spec = self.encoder.spec;
        let inside = Region::whole(&spec.shape);
        let reaching_inside = entries.iter().map(|entry| inside.overlaps(&entry.region()).then_some(entry));
        let all_pieces = self.pieces_of(&Vec::from_iter(reaching_inside))?;

        let mut rest = Vec::new();
        for (entry, pieces) in entries.into_iter().zip(all_pieces) {
            let Some(mut pieces) = pieces else {
                rest.push(entry);
                continue;
            };
            for piece in &mut pieces {
                piece.region = piece.region.shifted(&entry.origin);
            }
            let chunks = vec![(entry.region(), Some(pieces))];
            let source = Relinked { dtype: spec.dtype, shape: spec.shape.clone(), chunks };
            let job = Job { origin: entry.origin.clone(), needs_old: false };
            let to_copy = self.link(vec![job], &inside, &source)?;
            if !to_copy.is_empty() {
                rest.push(entry);
            }
        }
        Ok(rest)
    }

    /// Removes what lies outside the tensor's shape, so that it does not return if the tensor grows again.
    pub fn crop(&mut self, what: Crop) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        let inside = Selection::all(&spec.shape);
        let entries = filtered(self.draft.select(table, |region| !inside.covers(region)), |entry| {
            what == Crop::Cells || !inside.touches(&entry.region())
        });
        // The coordinates of sparse cells are in the layout's order of the axes.
        let ends: Vec<u64> = spec.storage_order().into_iter().map(|axis| spec.shape[axis]).collect();

        for batch in batched(entries, table.batch_bytes(), |entry| entry.cell_count() * spec.cell_bytes().max(16)) {
            let batch = self.crop_links(batch?)?;
            let jobs: Vec<Job> = batch
                .iter()
                .map(|entry| Job { origin: entry.origin.clone(), needs_old: inside.touches(&entry.region()) })
                .collect();
            let cropped = |index: usize, old| match old {
                // The chunk lies wholly outside, and empty content removes it.
                None => Ok(Editor::empty_content(spec)),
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
