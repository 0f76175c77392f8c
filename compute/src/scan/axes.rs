//! Replaces some axes of a grid by a list of places along them, or drops them. A place has one step (index) on each of
//! the replaced axes. A grid is the table behind a scan, with a row for each cell of a shape.

use arrow::array::ArrayRef;
use ndlake_core::{Axis, Result, Selection, fail};

use super::plan::Scan;
use crate::arrays::taken;
use crate::boxes::Boxes;
use crate::field::Along;
use crate::grid::{Column, Grid};

impl Scan {
    /// The steps of an axis that can have rows, if the scan is over every cell of one box.
    pub fn steps(&self, axis: usize) -> Option<Vec<u64>> {
        let grid = self.grid().filter(|grid| grid.listing.is_every() && grid.can_list(axis))?;
        Some(crate::boxes::steps_of(&grid.boxes.only()?.axes()[axis]).collect())
    }

    /// The steps of an axis that the filters have left, if the scan has no filter that is tested row by row.
    pub fn passing_steps(&self, axis: usize) -> Option<Axis> {
        Some(self.grid().filter(|grid| grid.filters.is_empty())?.boxes.steps(axis))
    }

    /// Narrows a whole table to a selection that takes no step twice.
    pub fn within(mut self, selection: &Selection) -> Scan {
        self.grids[0].boxes = Boxes::of_selection(selection);
        self
    }

    /// A scan in which several axes are replaced by one, which goes over a list of places. A place may come several
    /// times.
    ///
    /// `steps` has each replaced axis with one of its [`Scan::steps`] for each place. `values` are new columns with a
    /// value for each place. Only the chunks that have some place are read, and each of them once.
    pub fn at_places(&self, steps: &[(usize, Vec<u64>)], values: &[ArrayRef]) -> Option<Scan> {
        let grid = self.grid().filter(|grid| grid.listing.is_every())?;
        let selection = grid.boxes.only()?;
        let len = steps.first()?.1.len();

        // Sort the places by their chunks.
        let chunks = &grid.chunks(&grid.used_by(&self.outputs));
        let chunk_of = |place: usize| steps.iter().map(move |(axis, steps)| steps[place] / chunks[*axis]);
        let mut order = Vec::from_iter(0..len);
        order.sort_by(|&a, &b| chunk_of(a).cmp(chunk_of(b)));

        // The list of places takes the position of the first replaced axis.
        let first = steps.iter().map(|(axis, _)| *axis).min()?;
        let is_replaced = |axis: usize| steps.iter().any(|(replaced, _)| *replaced == axis);
        let kept = Vec::from_iter((0..grid.shape.len()).filter(|&axis| axis == first || !is_replaced(axis)));
        let outer = |axis: usize| match steps.iter().find(|(replaced, _)| *replaced == axis) {
            Some((_, steps)) => {
                Some(Along::Lookup { axis: first, steps: order.iter().map(|&place| Some(steps[place])).collect() })
            }
            None => kept.iter().position(|&other| other == axis).map(Along::same),
        };
        let outer = (0..grid.shape.len()).map(outer).collect::<Option<Vec<_>>>()?;
        let shape = Vec::from_iter(kept.iter().map(|&axis| if axis == first { len as u64 } else { grid.shape[axis] }));
        let mut listed = grid.through(&outer, &shape)?;

        // A read takes the outer product of its steps, which for places on several axes must stay inside one chunk.
        let mut boxes = Vec::new();
        let mut start = 0;
        for run in order.chunk_by(|&a, &b| steps.len() == 1 || chunk_of(a).eq(chunk_of(b))) {
            let places = start..start + run.len() as u64;
            let axis = |&axis: &usize| {
                if axis == first { Axis::range(places.clone()) } else { selection.axes()[axis].clone() }
            };
            boxes.push(Selection::from_axes(kept.iter().map(axis).collect()));
            start = places.end;
        }
        listed.boxes = Boxes::of(boxes, true);

        let mut scan = Scan { grids: vec![listed], ..self.clone() };
        for values in values {
            let values = taken(values, order.iter().map(|&place| Some(place as u64))).ok()?;
            let column = scan.grids[0].push(Column::Labels { axis: first, values });
            scan.push(column).ok()?;
        }
        Some(scan)
    }

    /// Drops some axes, so that rows are not repeated along them. A column that changes along a dropped axis is NULL.
    /// The scan must be a whole table, with a row for every cell and no filter.
    pub fn without_axes(&self, dropped: &[usize]) -> Result<Scan> {
        let is_whole = |grid: &&Grid| grid.listing.is_every() && grid.filters.is_empty();
        let Some(grid) = self.grid().filter(is_whole) else { fail!(Invalid, "only a whole table can lose an axis") };
        let kept = Vec::from_iter((0..grid.shape.len()).filter(|axis| !dropped.contains(axis)));
        let shape = Vec::from_iter(kept.iter().map(|&axis| grid.shape[axis]));
        let outer = |axis| kept.iter().position(|&other| other == axis).map_or(Along::Fixed(0), Along::same);
        let outer = Vec::from_iter((0..grid.shape.len()).map(outer));

        let column = |column: &Column| {
            if dropped.iter().all(|&axis| !column.follows(axis))
                && let Some(moved) = column.through(&outer, &shape)
            {
                return moved;
            }
            Column::null(&column.data_type())
        };
        Ok(Scan {
            grids: vec![Grid::new(&grid.lake, &shape, grid.columns.iter().map(column).collect())],
            ..self.clone()
        })
    }
}
