//! Aggregates whose keys are functions of single axes, and whose results are therefore a grid again.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use ndlake_core::{Axis, Scalar, Selection};

use super::plan::Scan;
use crate::arrays::{converted, taken};
use crate::boxes::{Boxes, as_range, steps_of};
use crate::expr::{Comparison, Expr, Function};
use crate::field::{Along, Field, Placed};
use crate::grid::{Call, Column, Dependence, Grid, Key, Listing, Pipeline, Reduced, Reduction};
use crate::keys::{KeyTable, sorted_rows};
use crate::reduce::{Aggregate, Reducer};

/// The groups along one axis, and a column for each of `exprs` on the axis `place` of the groups.
///
/// A bare coordinate keeps its order, and other keys are sorted.
fn key(grid: &Grid, axis: usize, exprs: &[&Expr], place: usize) -> Option<(Key, Vec<Column>)> {
    let steps = grid.boxes.steps(axis);
    if let ([only], Some(range)) = (exprs, as_range(&steps))
        && let Some((_, offset)) = grid.as_index(only)
    {
        let key = Key { axis, groups: Along::Shift { axis, by: -(range.start as i64) }, count: steps.len() };
        return Some((key, vec![Column::Index { axis: place, offset: offset.checked_add(range.start as i64)? }]));
    }
    let values = grid
        .can_list(axis)
        .then(|| exprs.iter().map(|expr| grid.values_at(expr, &steps).ok()).collect::<Option<Vec<_>>>())??;
    let mut table = KeyTable::default();
    let numbers = table.number(&values, steps.len() as usize, None).ok()?;
    let labels = if table.is_empty() { values } else { table.keys().ok()? };
    let mut order = Vec::from_iter(0..table.len());
    if exprs.iter().all(|expr| expr.as_column().is_none()) {
        let nulls_last = SortOptions { descending: false, nulls_first: false };
        order = sorted_rows(&Vec::from_iter(labels.iter().map(|labels| (labels.clone(), nulls_last)))).ok()?.0;
    }
    let mut ranks = vec![0; order.len()];
    order.iter().zip(0..).for_each(|(&number, rank)| ranks[number] = rank);
    let first = steps.span().start;
    let mut groups = vec![None; grid.shape[axis] as usize];
    steps_of(&steps).zip(&numbers).for_each(|(step, &number)| groups[step as usize] = Some(ranks[number]));
    let is_shift = as_range(&steps).is_some() && numbers.iter().zip(0..).all(|(&number, next)| ranks[number] == next);
    let groups = if is_shift {
        Along::Shift { axis, by: -(first as i64) }
    } else {
        Along::Lookup { axis, steps: groups.into() }
    };
    let column = |labels: &ArrayRef| {
        Some(Column::Labels {
            axis: place,
            values: taken(labels, order.iter().map(|&number| Some(number as u64))).ok()?,
        })
    };
    Some((Key { axis, groups, count: order.len() as u64 }, labels.iter().map(column).collect::<Option<_>>()?))
}

/// The grid with one step of each axis along which nothing that is read changes, if the calls would not notice.
fn without_repeats(grid: &Grid, keys: &[Expr], calls: &[Call]) -> Grid {
    let mut grid = grid.clone();
    let can_drop = grid.listing.is_every() && calls.iter().all(|call| call.function.ignores_repeats());
    let Some(selection) = grid.boxes.only().filter(|_| can_drop) else { return grid };
    let used = grid.used_by(&Vec::from_iter(keys.iter().chain(calls.iter().flat_map(Call::exprs)).cloned()));
    let axis = |(axis, steps): (usize, &Axis)| match used.iter().any(|&column| grid.columns[column].follows(axis)) {
        true => steps.clone(),
        false => Axis::range(steps.span().start..steps.span().start + 1),
    };
    grid.boxes = Boxes::of([Selection::from_axes(selection.axes().iter().enumerate().map(axis).collect())], true);
    grid
}

/// A reduction, and a column on the grid of its groups for each key.
pub(super) fn reduction(grid: &Grid, keys: &[Expr], calls: &[Call]) -> Option<(Reduction, Vec<Column>)> {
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
        let own = Vec::from_iter((0..keys.len()).filter(|&key| dependences[key] == Dependence::Axis(axis)));
        if own.is_empty() {
            continue;
        }
        let (key, labels) = key(grid, axis, &Vec::from_iter(own.iter().map(|&key| &keys[key])), axes.len())?;
        own.into_iter().zip(labels).for_each(|(key, labels)| columns[key] = labels);
        axes.push(key);
    }
    Some((Reduction::new(without_repeats(grid, keys, calls), axes, calls)?, columns))
}

fn fields_of(reduction: Reduction) -> Option<Vec<Field>> {
    let reducers = reduction.reducers().ok()?;
    let reduction = Arc::new(reduction);
    let field = |(call, reducer): (usize, &Reducer)| {
        Field::new(Reduced { reduction: reduction.clone(), call, data_type: reducer.result_type().clone() })
    };
    Some(reducers.iter().enumerate().map(field).collect())
}

impl Scan {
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
        // A group has a row only if some cell of it passes.
        let may_be_empty = !keys.is_empty() && !grid.is_dense();
        all.extend(may_be_empty.then(|| Call::new(Aggregate::Count, [])));
        let (reduction, columns) = reduction(grid, &keys, &all)?;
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
        let (reduction, _) = reduction(self.grid()?, &keys, &self.inner_calls(std::slice::from_ref(call)))?;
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

    /// The value that `label`, a function of one axis, has in the cell of some position. That is an expression of any scan.
    pub fn label_at(&self, label: &Expr, position: Expr) -> Option<Expr> {
        let grid = self.grid()?;
        let label = self.inner(label);
        let axis = grid.axis_of(&label)?;
        let stride = ndlake_array::volume(&grid.shape[axis + 1..]).max(1) as i64;
        let step = Function::Remainder.of([
            Function::Divide.of([position, Expr::integer(stride)]),
            Expr::integer(grid.shape[axis].max(1) as i64),
        ]);
        Some(match grid.as_index(&label) {
            Some((_, offset)) => Function::Add.of([step, Expr::integer(offset)]),
            None => Function::Pick(grid.labels_of(&label, axis)?).of([step]),
        })
    }

    /// A condition that the `count` greatest or least values of a stored column meet, from the statistics of its chunks.
    ///
    /// That many chunks reach their own extreme, so no value short of the worst of those is among them.
    pub fn bound_of_top(&self, column: &Expr, count: usize, is_least: bool) -> Option<Expr> {
        const MOST_CHUNKS: u64 = 1 << 20;
        let grid = self.grid().filter(|grid| grid.filters.is_empty())?;
        let own = self.inner(column).as_column()?;
        let pipeline = Pipeline { grid: grid.clone(), exprs: Vec::new(), used: vec![own] };
        let (_, stored) = pipeline.leader().filter(|(column, _)| *column == Some(own))?;
        let has_own_statistics = matches!(grid.listing, Listing::Set(_)) == stored.tensor().spec().layout.is_sparse();
        let selection =
            grid.boxes.only().filter(|_| has_own_statistics && stored.tensor().grid_size() <= MOST_CHUNKS)?;
        let mut extremes = Vec::new();
        for chunks in stored.tensor().plan(selection).ok()? {
            let covered = chunks.ok()?.into_iter().filter(|chunk| selection.covers(chunk.region()));
            let ranges =
                covered.filter_map(|chunk| stored.summary(&chunk).filter(|summary| summary.count.is_some())?.range);
            extremes.extend(ranges.map(|(low, high)| if is_least { low } else { high }));
        }
        extremes.sort_by(|a, b| match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) => a.cmp(b),
            _ => a.to_f64().total_cmp(&b.to_f64()),
        });
        let bound: ArrayRef =
            match *extremes.get(if is_least { count.checked_sub(1)? } else { extremes.len().checked_sub(count)? })? {
                Scalar::Int(whole) => Arc::new(arrow::array::Int64Array::from(vec![i64::try_from(whole).ok()?])),
                real => Arc::new(arrow::array::Float64Array::from(vec![real.to_f64()])),
            };
        let comparison = if is_least { Comparison::AtMost } else { Comparison::AtLeast };
        Some(
            Function::Compare(comparison)
                .of([column.clone(), Expr::Literal(converted(&bound, stored.value_type()).ok()?)]),
        )
    }
}
