//! Views a dense grid, whose rows are all cells of one box, as an array with its axes and steps in another order. A
//! position is an index into that array, and a step is an index into the grid. A place is the number of an axis of the
//! array. The selected steps are those of the box.

use ndlake_core::{Axis, Result};

use crate::boxes::{as_range, steps_of};
use crate::expr::Expr;
use crate::field::{Along, Field, Placed};
use crate::grid::{Computed, Grid};
use crate::keys::KeyTable;

/// The steps of one axis of a grid that make an axis of an array.
pub(super) struct Arrangement {
    pub axis: usize,
    /// The step at each position; `None` for the selected steps in their own order.
    pub steps: Option<Vec<u64>>,
}

impl Arrangement {
    pub fn of(axis: usize) -> Arrangement {
        Arrangement { axis, steps: None }
    }
}

/// Whether some expressions of one axis are known to have a distinct value at each of its selected steps.
pub(super) fn are_distinct_along(grid: &Grid, axis: usize, exprs: &[&Expr]) -> bool {
    let steps = grid.boxes.steps(axis);
    if steps.len() <= 1 || exprs.iter().any(|expr| grid.as_index(expr).is_some()) {
        return true;
    }
    let are_distinct = || {
        let values = exprs.iter().map(|expr| grid.values_at(expr, &steps)).collect::<Result<Vec<_>>>().ok()?;
        let mut table = KeyTable::default();
        table.number(&values, steps.len() as usize, None).ok()?;
        Some(table.len() as u64 == steps.len())
    };
    !exprs.is_empty() && grid.can_list(axis) && are_distinct() == Some(true)
}

/// A dense grid as an array with the given axes. Any other axis of the grid must have one selected step.
pub(super) struct Arranging<'a> {
    pub grid: &'a Grid,
    pub axes: Vec<Arrangement>,
}

impl Arranging<'_> {
    fn selected(&self, axis: usize) -> Axis {
        self.grid.boxes.steps(axis)
    }

    pub fn shape(&self) -> Vec<u64> {
        self.axes.iter().map(|arranged| self.selected(arranged.axis).len()).collect()
    }

    /// The values of `expr` as a field of the array's shape; `None` if an axis that is left out has several steps.
    pub fn field(&self, expr: &Expr) -> Option<Field> {
        let outer = |axis: usize| {
            let selected = self.selected(axis);
            let Some(place) = self.axes.iter().position(|arranged| arranged.axis == axis) else {
                return (selected.len() == 1).then(|| Along::Fixed(selected.span().start));
            };
            Some(match (&self.axes[place].steps, as_range(&selected)) {
                (Some(steps), _) => Along::listed(place, steps.iter().copied().map(Some).collect()),
                (None, Some(range)) => Along::Shift { axis: place, by: range.start as i64 },
                (None, None) => Along::listed(place, steps_of(&selected).map(Some).collect()),
            })
        };
        let outer = (0..self.grid.shape.len()).map(outer).collect::<Option<_>>()?;
        Computed::field(self.grid, expr, outer, &self.shape()).ok()
    }

    /// For the array's axis `place`, the position of each step of the grid's axis.
    pub fn positions(&self, place: usize) -> Option<Along> {
        let Arrangement { axis, steps } = &self.axes[place];
        let selected = self.selected(*axis);
        let is_in_order = steps.as_ref().is_none_or(|steps| steps.is_sorted());
        if let Some(range) = as_range(&selected).filter(|_| is_in_order) {
            return Some(Along::Shift { axis: *axis, by: -(range.start as i64) });
        }

        let mut positions = self.grid.can_list(*axis).then(|| vec![None; self.grid.shape[*axis] as usize])?;
        let steps = steps.clone().unwrap_or_else(|| steps_of(&selected).collect());
        for (step, position) in steps.into_iter().zip(0..) {
            positions[step as usize] = Some(position);
        }
        Some(Along::Lookup { axis: *axis, steps: positions.into() })
    }

    /// Places a field whose axes are the first axes of the array back among the axes of the grid.
    pub fn back(&self, field: Field) -> Option<Placed> {
        let axes = (0..field.shape().len()).map(|place| self.positions(place)).collect::<Option<_>>()?;
        Some(Placed { field, axes })
    }
}
