//! Cuts a scan into smaller scans that together have each row once. A share is the piece of a grid that one of them
//! gets. A grid is one of the scan's tables, with a row for each cell of a shape, or for each set (stored) cell of a
//! sparse tensor.

use std::iter::once;

use ndlake_core::{ChunkInfo, Layout, Region, Result, Selection};

use super::plan::Scan;
use crate::boxes::{Boxes, Condition};
use crate::field::Stored;
use crate::grid::{Call, Grid, Listing};

/// Cuts the boxes of a sparse tensor's grid into shares. `share_of` takes the number of all set cells, and gives that of
/// a share. The cuts are along the axis by which the stored chunks are sorted.
pub(super) fn sparse_shares(grid: &Grid, stored: &Stored, share_of: impl Fn(u64) -> u64) -> Result<Vec<Boxes>> {
    let tensor = stored.tensor();
    let axis = if let Layout::Csf(order) = &tensor.spec().layout { order.first().copied() } else { Some(0) };
    let Some((axis, bounds)) = axis.zip(grid.boxes.bounds()).filter(|_| !grid.shape.is_empty()) else {
        return Ok(vec![grid.boxes.clone()]);
    };

    // The start and the cells of each chunk. A driver may have millions, so it keeps no more of them than that.
    let mut chunks = Vec::new();
    let mut add = |batch: Vec<ChunkInfo>| {
        chunks.extend(batch.iter().map(|chunk| (chunk.region().origin[axis], chunk.cell_count())))
    };
    let selection = Selection::of_region(&bounds);
    if tensor.spec().layout.is_sparse() {
        tensor.plan(&selection)?.try_for_each(|batch| batch.map(&mut add))?;
    } else {
        add(tensor.stored_chunks(&selection)?);
    }

    let share = share_of(chunks.iter().map(|(_, cells)| cells).sum());
    let block = tensor.spec().layout.chunks().map_or(1, |block| block[axis]);
    let mut cuts = vec![0];
    let mut cells = 0;
    for (origin, count) in chunks {
        let start = origin / block * block;
        if cells >= share && cuts.last() < Some(&start) {
            cuts.push(start);
            cells = 0;
        }
        cells += count;
    }
    cuts.push(u64::MAX);

    let between = |cuts: &[u64]| grid.boxes.restricted(&Condition::on(axis, once(cuts[0]..cuts[1]).collect()));
    Ok(cuts.windows(2).map(between).collect())
}

impl Scan {
    /// The columns of one of its grids that the scan reads.
    pub(super) fn used_in(&self, grid: &Grid) -> Vec<usize> {
        let partial = self
            .partial
            .iter()
            .flat_map(|partial| partial.keys.iter().chain(partial.calls.iter().flat_map(Call::exprs)));
        grid.used_by(&Vec::from_iter(self.outputs.iter().chain(partial).cloned()))
    }

    /// Cuts a grid into shares of about `rows` rows, which are made of whole chunks.
    fn shares(&self, grid: &Grid, rows: u64) -> Result<Vec<Grid>> {
        match (&grid.listing, grid.boxes.bounds()) {
            (Listing::Every, Some(bounds)) => {
                let chunks = grid.chunks(&self.used_in(grid));
                // The boxes may fill only a part of their bounds, so a slab must span more cells than it has rows.
                let spanned = rows.saturating_mul(bounds.volume() / grid.rows().max(1)).max(rows);
                let within = |slab: Region| Grid { boxes: grid.boxes.within(&slab), ..grid.clone() };
                Ok(Selection::of_region(&bounds).slabs(&chunks, spanned).map(within).collect())
            }
            (Listing::Set(stored), _) => {
                let count = grid.rows().div_ceil(rows).max(1);
                let shares = sparse_shares(grid, stored, |cells| cells.div_ceil(count))?;
                Ok(shares.into_iter().map(|boxes| Grid { boxes, ..grid.clone() }).collect())
            }
            _ => Ok(vec![grid.clone()]),
        }
    }

    /// About `count` scans that together have each row once. Each has the limit of the whole.
    pub(crate) fn split(&self, count: usize) -> Result<Vec<Scan>> {
        let total = self.grids.iter().map(Grid::rows).fold(0, u64::saturating_add);
        let rows = total.div_ceil(count.max(1) as u64).max(1);
        let template = Scan { grids: Vec::new(), ..self.clone() };
        let mut parts: Vec<Scan> = Vec::new();
        let mut rows_left = 0;
        for grid in &self.grids {
            let shares = self.shares(grid, rows)?;
            let is_cut = shares.len() > 1;
            for share in shares.into_iter().filter(|share| !share.boxes.list.is_empty()) {
                // Small tensors share a part.
                let fits = !is_cut && share.rows() <= rows_left;
                if !fits {
                    rows_left = rows;
                }
                rows_left = rows_left.saturating_sub(share.rows());
                match parts.last_mut().filter(|_| fits) {
                    Some(last) => last.grids.push(share),
                    None => parts.push(Scan { grids: vec![share], ..template.clone() }),
                }
            }
        }
        Ok(parts)
    }
}
