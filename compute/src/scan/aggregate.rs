//! Aggregates whose keys are functions of single axes, such as the month of `time`. The groups then form a grid with an
//! axis for each grouped axis, so the result is a scan again.
//!
//! A grid is a table with a row for each cell of a shape, and a step is an index along one of its axes. The methods of
//! `Scan` take expressions over the scan's columns, which `inner` rewrites over the columns of its grid.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use ndlake_core::{Axis, Selection};

use super::plan::Scan;
use crate::arrays::taken;
use crate::boxes::{Boxes, as_range, steps_of};
use crate::expr::{Comparison, Expr, Function};
use crate::field::{Along, Field, Placed};
use crate::grid::{Call, Column, Dependence, Grid, Key, Reduced, Reduction};
use crate::keys::{KeyTable, sorted_rows};
use crate::reduce::{Aggregate, Reducer};

/// Groups the steps of `axis` by the values of `exprs`. Also returns a column for each of `exprs` on the grid of the
/// groups, in which these groups lie along the axis `group_axis`.
///
/// If a key is a bare column, such as a coordinate, the groups keep the order of the axis. Otherwise they are sorted.
fn group_axis_by(grid: &Grid, axis: usize, exprs: &[&Expr], group_axis: usize) -> Option<(Key, Vec<Column>)> {
    let steps = grid.boxes.steps(axis);
    if let ([only], Some(range)) = (exprs, as_range(&steps))
        && let Some((_, offset)) = grid.as_index(only)
    {
        let key = Key { axis, groups: Along::Shift { axis, by: -(range.start as i64) }, count: steps.len() };
        return Some((key, vec![Column::Index { axis: group_axis, offset: offset.checked_add(range.start as i64)? }]));
    }
    if !grid.can_list(axis) {
        return None;
    }

    // Number the distinct keys, and put them in order.
    let values = exprs.iter().map(|expr| grid.values_at(expr, &steps).ok()).collect::<Option<Vec<_>>>()?;
    let mut table = KeyTable::default();
    let numbers = table.number(&values, steps.len() as usize, None).ok()?;
    let labels = if table.is_empty() { values } else { table.keys().ok()? };
    let mut order = Vec::from_iter(0..table.len());
    if exprs.iter().all(|expr| expr.as_column().is_none()) {
        let nulls_last = SortOptions { descending: false, nulls_first: false };
        order = sorted_rows(&Vec::from_iter(labels.iter().map(|labels| (labels.clone(), nulls_last)))).ok()?.0;
    }

    // The group of a step is the rank of its key in that order.
    let mut ranks = vec![0; order.len()];
    for (&number, rank) in order.iter().zip(0..) {
        ranks[number] = rank;
    }
    let mut groups = vec![None; grid.shape[axis] as usize];
    for (step, &number) in steps_of(&steps).zip(&numbers) {
        groups[step as usize] = Some(ranks[number]);
    }
    let is_shift = as_range(&steps).is_some() && numbers.iter().zip(0..).all(|(&number, next)| ranks[number] == next);
    let groups = if is_shift {
        Along::Shift { axis, by: -(steps.span().start as i64) }
    } else {
        Along::Lookup { axis, steps: groups.into() }
    };

    let column = |labels: &ArrayRef| {
        let values = taken(labels, order.iter().map(|&number| Some(number as u64))).ok()?;
        Some(Column::Labels { axis: group_axis, values })
    };
    Some((Key { axis, groups, count: order.len() as u64 }, labels.iter().map(column).collect::<Option<_>>()?))
}

/// Shrinks to one step each axis along which no key, argument or filter changes. The grid stays as it is unless every
/// call ignores repeated rows.
pub(super) fn without_repeats(grid: &Grid, keys: &[Expr], calls: &[Call]) -> Grid {
    let mut grid = grid.clone();
    let can_drop = grid.listing.is_every() && calls.iter().all(|call| call.function.ignores_repeats());
    let Some(selection) = grid.boxes.only().filter(|_| can_drop) else { return grid };
    let used = grid.used_by(&Vec::from_iter(keys.iter().chain(calls.iter().flat_map(Call::exprs)).cloned()));
    let axis = |(axis, steps): (usize, &Axis)| {
        let is_followed = used.iter().any(|&column| grid.columns[column].follows(axis));
        if is_followed { steps.clone() } else { Axis::range(steps.span().start..steps.span().start + 1) }
    };
    grid.boxes = Boxes::of([Selection::from_axes(selection.axes().iter().enumerate().map(axis).collect())], true);
    grid
}

/// A reduction of `grid`, and a column for each key on the grid of the groups. Returns `None` if a key depends on more
/// than one axis, or the groups are too many.
pub(super) fn reduction(
    grid: &Grid,
    keys: &[Expr],
    calls: &[Call],
    may_be_large: bool,
) -> Option<(Reduction, Vec<Column>)> {
    let dependences = Vec::from_iter(keys.iter().map(|key| grid.dependence(key)));
    let mut columns = Vec::new();
    for (key, dependence) in keys.iter().zip(&dependences) {
        columns.push(match dependence {
            Dependence::Cells => return None,
            Dependence::Nothing => Column::Constant(grid.values_at(key, &Axis::range(0..1)).ok()?),
            Dependence::Axis(axis) => Column::index(*axis),
        });
    }

    let mut axes = Vec::new();
    for axis in 0..grid.shape.len() {
        let on_axis = Vec::from_iter((0..keys.len()).filter(|&key| dependences[key] == Dependence::Axis(axis)));
        if on_axis.is_empty() {
            continue;
        }
        let exprs = Vec::from_iter(on_axis.iter().map(|&key| &keys[key]));
        let (key, labels) = group_axis_by(grid, axis, &exprs, axes.len())?;
        for (number, column) in on_axis.into_iter().zip(labels) {
            columns[number] = column;
        }
        axes.push(key);
    }
    Some((Reduction::new(without_repeats(grid, keys, calls), axes, calls, may_be_large)?, columns))
}

/// A field with the results of each call of a reduction.
fn fields_of(reduction: Reduction) -> Option<Vec<Field>> {
    let reducers = reduction.reducers().ok()?;
    let reduction = Arc::new(reduction);
    let field = |(call, reducer): (usize, &Reducer)| {
        Field::new(Reduced { reduction: reduction.clone(), call, data_type: reducer.result_type().clone() })
    };
    Some(reducers.iter().enumerate().map(field).collect())
}

impl Scan {
    /// Rewrites calls over the scan's columns as calls over the grids' columns.
    pub(super) fn inner_calls(&self, calls: &[Call]) -> Vec<Call> {
        calls.iter().map(|call| call.mapped(|expr| self.inner(expr))).collect()
    }

    /// A row for each group, with its keys and then its aggregates.
    ///
    /// It is `None` unless each key is a function of one axis and the results fit the memory budget.
    /// [`Scan::partial`] takes any others.
    pub fn aggregate(&self, keys: &[Expr], calls: &[Call]) -> Option<Scan> {
        let grid = self.grid()?;
        let keys = Vec::from_iter(keys.iter().map(|key| self.inner(key)));
        let mut all = self.inner_calls(calls);
        // A group has a row only if some cell of it passes the filters. An extra count finds the empty groups.
        let may_be_empty = !keys.is_empty() && !grid.is_dense();
        if may_be_empty {
            all.push(Call::new(Aggregate::Count, []));
        }

        let (reduction, columns) = reduction(grid, &keys, &all, self.allows_large_results)?;
        let mut groups = Grid::new(&grid.lake, &reduction.shape, columns);
        let rank = groups.shape.len();
        groups.columns.extend(fields_of(reduction)?.into_iter().map(|field| Column::Cells(Placed::on(field, 0..rank))));
        if may_be_empty {
            let count = Expr::Column(groups.columns.len() - 1);
            groups.filter(&Function::Compare(Comparison::Greater).of([count, Expr::integer(0)]));
        }
        Scan::unnamed(vec![groups], (0..keys.len() + calls.len()).map(Expr::Column).collect()).ok()
    }

    /// Adds a column that has, in each row, the aggregate of all rows with the same keys, and returns it.
    ///
    /// It is `None` where [`Scan::aggregate`] is.
    pub fn add_partition_total(&mut self, keys: &[Expr], call: &Call) -> Option<Expr> {
        let keys = Vec::from_iter(keys.iter().map(|key| self.inner(key)));
        let (reduction, _) =
            reduction(self.grid()?, &keys, &self.inner_calls(std::slice::from_ref(call)), self.allows_large_results)?;
        let axes = reduction.keys.iter().map(|key| key.groups.clone()).collect();
        let column = self.grids[0].push(Column::Cells(Placed { field: fields_of(reduction)?.pop()?, axes }));
        self.push(column).ok()
    }

    /// Adds a column that numbers the cells in C order, and returns it.
    pub fn add_position(&mut self) -> Option<Expr> {
        let column = Column::position(&self.grid()?.shape)?;
        let column = self.grids[0].push(column);
        self.push(column).ok()
    }

    /// An expression for the value that `label`, a function of one axis, has in the cell with the number `position`
    /// (see [`Scan::add_position`]). `position` and the result may belong to another scan.
    pub fn label_at(&self, label: &Expr, position: Expr) -> Option<Expr> {
        let grid = self.grid()?;
        let label = self.inner(label);
        let axis = grid.axis_of(&label)?;
        let stride = ndlake_array::volume(&grid.shape[axis + 1..]).max(1) as i64;
        let mut step = Function::Divide.of([position, Expr::integer(stride)]);
        if axis > 0 {
            step = Function::Remainder.of([step, Expr::integer(grid.shape[axis].max(1) as i64)]);
        }
        Some(match grid.as_index(&label) {
            Some((_, offset)) => Function::Add.of([step, Expr::integer(offset)]),
            None => Function::Pick(grid.labels_of(&label, axis)?).of([step]),
        })
    }
}
