//! A query's result as arrays that can be compared with those of another version, and computed patch by patch.
//!
//! A *patch* is all combinations of some steps (indices) on each axis.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use ndlake_array::volume;
use ndlake_core::{Region, Result, Selection, Tensor};

use super::dense::{Dense, Dim, Steps};
use super::plan::Scan;
use crate::arrays::{converted, holds};
use crate::boxes::{Boxes, steps_of};
use crate::changes::{Patch, StepMap, changes, is_traceable};
use crate::context::{Context, UNIT_CELLS, budget};
use crate::expr::{Expr, Function};
use crate::field::{Along, Arranged, Field, Placed, Stored, narrowed};
use crate::grid::{Column, Computed, Grid, Listing, Reduced};

/// The value columns of a result, as arrays over its key columns.
#[derive(Clone)]
#[non_exhaustive]
pub struct Cube {
    /// An array for each value column. A cell without a row is NULL.
    pub values: Vec<Dense>,
    /// Whether each cell has a row; `None` if all have.
    pub has_row: Option<Dense>,
    /// Whether the rows are set cells of a sparse tensor. The arrays can then be compared, but not read.
    pub is_sparse: bool,
}

fn truth(value: bool) -> Expr {
    Expr::Literal(Arc::new(BooleanArray::from(vec![value])))
}

/// Calls `visit` with a field and all fields under it.
fn walk(field: &Field, visit: &mut impl FnMut(&Field)) {
    visit(field);
    for input in field.inputs() {
        walk(&input, visit);
    }
}

/// Prefetches the stored cells that `wanted` needs through an operator with a halo. `has_halo` says whether `field` is under
/// one.
fn prefetch(field: &Field, wanted: Patch, has_halo: bool) -> Result<()> {
    if wanted.is_empty() {
        return Ok(());
    }
    if let Some(stored) = field.downcast::<Stored>() {
        return if has_halo { stored.tensor().prefetch(&wanted.selection()) } else { Ok(()) };
    }
    let Some(reach) = field.reach() else { return Ok(()) };
    for input in &reach.inputs {
        prefetch(&input.field, Patch(input.needed(&wanted.0)), has_halo || reach.has_halo)?;
    }
    Ok(())
}

impl Scan {
    /// The tensors whose cells or shapes the scan's rows depend on. Coordinates, which it holds as labels, are not among
    /// them.
    pub fn sources(&self) -> Vec<Tensor> {
        let mut found = Vec::new();
        for field in self.grids.iter().flat_map(|grid| grid.fields(&self.used_in(grid))) {
            walk(&field, &mut |field| found.extend(field.downcast::<Stored>().map(|stored| stored.tensor().clone())));
        }
        found
    }

    /// Lets the aggregates that are added next have more results than fit the memory budget. Such a scan must be computed in
    /// the [pieces](Dense::pieces) of its arrays.
    pub fn allow_large_results(&mut self, is_allowed: bool) {
        self.allows_large_results = is_allowed;
    }

    /// Like [`Scan::as_dense`] for each column after the first `rank`, but the scan may also have filters on values, or be
    /// over a whole sparse tensor.
    pub fn as_cube(&self, rank: usize) -> Option<Cube> {
        let mut grid = self.grid()?.clone();
        grid.boxes = Boxes::of([grid.boxes.as_one()?], true);
        let filters = std::mem::take(&mut grid.filters);

        let is_sparse = matches!(grid.listing, Listing::Set(_));
        if let Some(listed) = grid.listing_input() {
            let is_whole = grid.boxes.volume() == volume(&grid.shape) && rank == grid.shape.len();
            if !is_whole || (0..rank).any(|axis| grid.as_index(&self.outputs[axis]) != Some((axis, 0))) {
                return None;
            }
            // Which cells are set follows from the values.
            let cells = Column::Cells(Placed::on(listed.field, 0..rank));
            for column in grid.columns.iter_mut().filter(|column| matches!(column, Column::Listed(..))) {
                *column = cells.clone();
            }
            grid.listing = Listing::Every;
            return self.cube_of(rank, [vec![grid.push(cells).is_known()], filters].concat(), grid, is_sparse);
        }
        self.cube_of(rank, filters, grid, is_sparse)
    }

    fn cube_of(&self, rank: usize, filters: Vec<Expr>, grid: Grid, is_sparse: bool) -> Option<Cube> {
        let passing = |value: Expr, otherwise: Expr| {
            filters.iter().rfold(value, |value, filter| Function::If.of([filter.clone(), value, otherwise.clone()]))
        };
        let mut outputs = self.outputs.clone();
        for output in &mut outputs[rank..] {
            *output = passing(output.clone(), Expr::null(&grid.type_of(output).ok()?));
        }
        outputs.push(passing(truth(true), truth(false)));

        let count = self.outputs.len();
        let whole = Scan { grids: vec![grid], outputs, ..self.clone() };
        let values = (rank..count).map(|column| whole.as_dense(rank, column)).collect::<Option<_>>()?;
        let has_row = if filters.is_empty() { None } else { Some(whole.as_dense(rank, count)?) };
        Some(Cube { values, has_row, is_sparse })
    }
}

impl Dense {
    /// Whether a change to a tensor can be followed to the cells of this array that it reaches.
    pub fn is_traceable(&self) -> bool {
        is_traceable(&self.field)
    }

    /// The cells that may differ from those of `old` to which `maps` take them, and the cells that have an unmapped step.
    /// Only metadata is read.
    pub fn changes(&self, old: &Dense, maps: &[StepMap]) -> Result<Vec<Patch>> {
        let shape = self.shape();
        let added =
            maps.iter().enumerate().map(|(axis, map)| Patch::whole(shape).with(axis, map.unmapped(shape[axis])));
        let mut all = changes(&self.field, &old.field, maps)?;
        all.extend(added.filter(|patch| !patch.is_empty()));
        Ok(all)
    }

    fn arranged(&self, axes: Vec<Along>, shape: &[u64]) -> Dense {
        let dims = (0..shape.len()).map(|axis| Dim { name: format!("d{axis}"), steps: Steps::From(0) }).collect();
        Dense {
            lake: self.lake.clone(),
            field: Arranged::field(Placed { field: self.field.clone(), axes }, shape),
            dims,
        }
    }

    /// The array in another `shape`. Each map gives the step of this array for the steps of that shape, and the cells of an
    /// unmapped step are NULL.
    pub fn rearranged(&self, maps: &[StepMap], shape: &[u64]) -> Dense {
        self.arranged(maps.iter().enumerate().map(|(axis, map)| map.along(axis, shape[axis])).collect(), shape)
    }

    /// The array with only the axes `kept`, at the first step of all others.
    pub fn along_only(&self, kept: &[usize]) -> Dense {
        let along = |axis| kept.iter().position(|&own| own == axis).map_or(Along::Fixed(0), Along::same);
        let shape = Vec::from_iter(kept.iter().map(|&axis| self.shape()[axis]));
        self.arranged((0..self.dims.len()).map(along).collect(), &shape)
    }

    /// An array of the same shape that is true in each cell.
    pub fn all_true(&self) -> Dense {
        let one = Dense::holding(&self.lake, &[], Arc::new(BooleanArray::from(vec![true])));
        one.arranged(Vec::new(), self.shape())
    }

    /// The array with zero wherever `has_row` is not true.
    pub fn or_zero(&self, has_row: &Dense) -> Result<Dense> {
        let rank = self.dims.len();
        let columns = [has_row, self].map(|array| Column::Cells(Placed::on(array.field.clone(), 0..rank)));
        let zero: ArrayRef = Arc::new(arrow::array::Int64Array::from(vec![0]));
        let value =
            Function::If.of([Expr::Column(0), Expr::Column(1), Expr::Literal(converted(&zero, &self.data_type())?)]);
        let grid = Grid::new(&self.lake, self.shape(), columns.to_vec());
        Ok(Dense { field: Computed::whole(&grid, &value)?, ..self.clone() })
    }

    /// An array that has the same cells in `patch`, and computes little more than those.
    pub fn narrowed(&self, patch: &Patch) -> Dense {
        Dense { field: narrowed(&self.field, &patch.0), ..self.clone() }
    }

    /// Fetches beforehand those chunks for `patch` that several threads would otherwise each fetch.
    pub fn prefetch(&self, patch: &Patch) -> Result<()> {
        prefetch(&self.field, patch.clone(), false)
    }

    /// The cells of a box as an array of their own.
    pub fn part(&self, region: &Region) -> Dense {
        let along = |(axis, &first): (usize, &u64)| Along::Shift { axis, by: first as i64 };
        self.arranged(region.origin.iter().enumerate().map(along).collect(), &region.extent)
    }

    /// The memory that the results of aggregates take while `patch` is computed.
    fn held_bytes(&self, patch: &Patch) -> u64 {
        let mut held = std::collections::HashMap::new();
        walk(&narrowed(&self.field, &patch.0), &mut |field| {
            held.extend(field.downcast::<Reduced>().map(|reduced| reduced.reduction.held()));
        });
        held.into_values().fold(0, u64::saturating_add)
    }

    /// Cuts `patch` into pieces whose aggregates fit the memory budget, between `chunks` if it can. Returns `None` if even
    /// a single cell needs more.
    pub fn pieces(&self, patch: Patch, chunks: &[u64]) -> Option<Vec<Patch>> {
        let held = self.held_bytes(&patch);
        if held <= budget(&self.lake) / 8 {
            return Some(vec![patch]);
        }

        let bounds = patch.selection().bounds();
        let halves = |axis: usize| {
            let (start, end) = (bounds.origin[axis], bounds.end(axis));
            let between_chunks = start.midpoint(end).next_multiple_of(chunks[axis]);
            let cut = if between_chunks < end { between_chunks } else { start.midpoint(end) };
            let halves = [start..cut, cut..end]
                .map(|steps| patch.clone().with(axis, crate::boxes::within(&patch.0[axis], steps)));
            let most = halves.iter().map(|half| self.held_bytes(half)).max()?;
            (cut > start && most < held / 8 * 7).then_some(halves)
        };
        match (0..chunks.len()).find_map(halves) {
            Some([first, second]) => Some([self.pieces(first, chunks)?, self.pieces(second, chunks)?].concat()),
            None => (held <= budget(&self.lake) * 3 / 8).then(|| vec![patch]),
        }
    }

    /// For an array of booleans, calls `found` with the axis and the step of each true cell of `patch`, a slab at a time, for
    /// as long as `is_done` says no.
    pub fn find_true<State>(
        &self,
        patch: &Patch,
        context: impl Fn() -> Context,
        state: &mut State,
        found: impl Fn(&mut State, usize, u64),
        is_done: impl Fn(&State) -> bool,
    ) -> Result<()> {
        let mut cells = UNIT_CELLS;
        let mut waiting = vec![patch.clone()];
        while let Some(patch) = waiting.pop().filter(|_| !is_done(state)) {
            if patch.is_empty() {
                continue;
            }
            let selection = patch.selection();
            let longest = (0..self.dims.len()).find(|&axis| selection.axes()[axis].len() > 1);
            if let Some(axis) = longest.filter(|_| selection.volume() > cells) {
                let span = selection.axes()[axis].span();
                let middle = span.start.midpoint(span.end);
                let half = |steps| patch.clone().with(axis, crate::boxes::within(&patch.0[axis], steps));
                waiting.extend([half(middle..span.end), half(span.start..middle)]);
                continue;
            }

            let is_true = holds(&narrowed(&self.field, &patch.0).prepared(&context())?.read(&selection)?);
            for (axis, step) in true_steps(&is_true, &selection) {
                found(state, axis, step);
            }
            cells = (cells * 2).min(16 * UNIT_CELLS);
        }
        Ok(())
    }
}

/// Each axis with each of its steps that has a true cell. `is_true` has the cells of `selection` in C order.
fn true_steps(is_true: &arrow::buffer::BooleanBuffer, selection: &Selection) -> Vec<(usize, u64)> {
    let counts = selection.counts();
    let mut found = Vec::new();
    for (axis, steps) in selection.axes().iter().enumerate() {
        let run = volume(&counts[axis + 1..]) as usize;
        let turn = run * counts[axis] as usize;
        for (position, step) in steps_of(steps).enumerate() {
            let mut starts = (position * run..is_true.len()).step_by(turn);
            if starts.any(|start| (start..start + run).any(|cell| is_true.value(cell))) {
                found.push((axis, step));
            }
        }
    }
    found
}
