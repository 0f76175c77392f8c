//! Cuts a scan into *portions* for the tasks of a cluster. The scan travels once, and a portion says only which cells are
//! its own, so a driver can hold very many.
//!
//! A grid is one of the scan's tables, with a row for each cell of a shape. A box is a selection of steps on each axis.

use std::collections::BTreeMap;

use ndlake_core::{Axis, Region, Result, Selection};
use serde::{Deserialize, Serialize};

use super::plan::Scan;
use super::split::sparse_shares;
use crate::boxes::Boxes;
use crate::grid::{Column, Grid, Listing};
use crate::reduce::Aggregate;

/// About the most portions of one grid. Beyond that they grow.
const MAX_PORTIONS: u64 = 1 << 20;
/// Fewer decoded bytes are not worth a task of their own.
const MIN_BYTES: u64 = 4 << 20;

/// Some of the rows of a scan.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Portion {
    grid: usize,
    boxes: Boxes,
}

impl Portion {
    /// A portion without rows.
    pub fn empty() -> Portion {
        Portion { grid: 0, boxes: Boxes::none() }
    }
}

/// How large portions should be.
#[derive(Debug, Clone, Copy)]
pub struct Sizing {
    /// The decoded bytes of the chunks that one portion reads.
    pub bytes: u64,
    /// The number of tasks that run at once. Portions are made smaller to give each of them work.
    pub slots: u64,
}

impl Sizing {
    /// How many of `count` things of `bytes` each make a portion.
    fn share_of(&self, count: u64, bytes: u64) -> u64 {
        let bytes = bytes.max(1);
        let for_all_slots = count.div_ceil(self.slots.max(1)).max(MIN_BYTES / bytes);
        (self.bytes / bytes).min(for_all_slots).max(count.div_ceil(MAX_PORTIONS)).max(1)
    }
}

/// About how many chunks of length `len` some ascending steps touch, and how many lie between the first and the last.
fn chunks_along(steps: &Axis, len: u64) -> (u64, u64) {
    let between = |first: u64, last: u64| last / len - first / len + 1;
    let touched: u64 = steps.runs().map(|run| between(run.start, run.at(run.count - 1)).min(run.count)).sum();
    let spanned = between(steps.span().start, steps.span().end - 1);
    (touched.min(spanned), spanned)
}

/// The extent of a box of whole chunks in which a portion's share of the selected chunks lies.
fn extent_of_portions(grid: &Grid, used: &[usize], sizing: Sizing) -> Vec<u64> {
    let mut extent = grid.chunks(used);
    let cell_bytes = |&column: &usize| match &grid.columns[column] {
        Column::Cells(placed) => placed.field.cell_bytes(),
        _ => 0,
    };
    let chunk_cells = Region::of_chunk(&vec![0; extent.len()], &extent, &grid.shape).volume();
    let chunk_bytes = chunk_cells.saturating_mul(used.iter().map(cell_bytes).sum::<u64>().max(1));
    let along = Vec::from_iter((0..extent.len()).map(|axis| chunks_along(&grid.boxes.steps(axis), extent[axis])));

    let count = along.iter().map(|(touched, _)| *touched).fold(1, u64::saturating_mul);
    let mut room = sizing.share_of(count, chunk_bytes);
    for (axis, &(touched, spanned)) in along.iter().enumerate().rev() {
        let taken = touched.min(room);
        extent[axis] = if taken == touched { grid.shape[axis] } else { extent[axis] * taken * (spanned / touched) };
        room /= taken;
    }
    extent
}

impl Scan {
    /// Whether the scan's partial aggregates follow from the lengths and the labels of a grid's axes, at next to no cost.
    fn is_trivial(&self, grid: &Grid, used: &[usize]) -> bool {
        let Some(partial) = self.partial.as_ref().filter(|_| grid.is_dense()) else { return false };
        let only_counts =
            partial.calls.iter().all(|call| call.function == Aggregate::Count && call.arguments.is_empty());
        let axes = Vec::from_iter(used.iter().map(|&column| grid.columns[column].axis()));
        (only_counts || partial.has_only_extremes())
            && axes.iter().all(|axis| axis.is_some_and(|axis| grid.can_list(axis)) && *axis == axes[0])
    }

    /// The boxes of each portion of a grid that has a row for every cell.
    fn dense_portions(&self, grid: &Grid, sizing: Sizing) -> Vec<Boxes> {
        let used = self.used_in(grid);
        if self.is_trivial(grid, &used) {
            return vec![grid.boxes.clone()];
        }
        let extent = extent_of_portions(grid, &used, sizing);
        let mut rows_left = self.limit.filter(|_| grid.is_dense()).map_or(u64::MAX, |limit| limit as u64);
        let mut portions = BTreeMap::<Vec<u64>, Vec<Selection>>::new();
        for selection in &grid.boxes.list {
            for origin in selection.grid(&extent) {
                let inside = selection.within(&Region { origin: origin.clone(), extent: extent.clone() });
                if self.limit.is_some() {
                    rows_left = rows_left.saturating_sub(inside.volume());
                }
                portions.entry(origin).or_default().push(inside);
                if rows_left == 0 {
                    break;
                }
            }
        }
        portions.into_values().map(|list| Boxes::of(list, grid.boxes.are_apart)).collect()
    }

    /// Portions that together have each row once, or enough rows for the limit. Only a sparse tensor's chunks are listed.
    pub fn portions(&self, sizing: Sizing) -> Result<Vec<Portion>> {
        let mut portions = Vec::new();
        for (number, grid) in self.grids.iter().enumerate().filter(|(_, grid)| !grid.boxes.list.is_empty()) {
            let all = match &grid.listing {
                Listing::Every => self.dense_portions(grid, sizing),
                Listing::Set(stored) => {
                    let cell_bytes = 8 * grid.shape.len() as u64 + stored.tensor().spec().cell_bytes();
                    sparse_shares(grid, stored, |cells| sizing.share_of(cells, cell_bytes))?
                }
                _ => vec![grid.boxes.clone()],
            };
            let own = all.into_iter().filter(|boxes| !boxes.list.is_empty());
            portions.extend(own.map(|boxes| Portion { grid: number, boxes }));
        }
        Ok(portions)
    }

    /// A copy without rows, and without the labels and tensors that it does not use.
    pub(crate) fn stripped(&self) -> Scan {
        let mut scan = self.clone();
        for grid in &mut scan.grids {
            let used = self.used_in(grid);
            for (_, column) in grid.columns.iter_mut().enumerate().filter(|(number, _)| !used.contains(number)) {
                *column = Column::null(&column.data_type());
            }
            grid.boxes = Boxes::none();
        }
        scan
    }

    /// The rows of one of the scan's portions.
    pub(crate) fn only(mut self, portion: Portion) -> Scan {
        self.grids = vec![Grid { boxes: portion.boxes, ..self.grids.swap_remove(portion.grid) }];
        self
    }
}
