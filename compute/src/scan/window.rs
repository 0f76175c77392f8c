//! Values from the rows before and after each one along an axis: window functions, and rows as lists.

use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use ndlake_array::volume;

use super::arrange::{Arrangement, Arranging, tell_apart};
use super::plan::Scan;
use crate::arrays::taken;
use crate::boxes::{as_range, steps_of};
use crate::context::room;
use crate::expr::{Expr, Function};
use crate::field::{Along, Field, Placed};
use crate::grid::{Call, Column, Dependence, Grid};
use crate::keys::sorted_rows;
use crate::operators::{Frames, Lists};

/// The steps of one axis in the order of a window. A position is a place in that order.
pub struct Line {
    axis: usize,
    steps: Vec<u64>,
    /// For each position, those of its partition.
    pub partitions: Vec<Range<usize>>,
    /// For each position, those of its partition that sort the same.
    pub peers: Vec<Range<usize>>,
    /// The value of each sort key at each position.
    pub keys: Vec<ArrayRef>,
}

/// For each position, the run around it in which `are_same` holds of neighbours.
fn runs(len: usize, are_same: impl Fn(usize, usize) -> bool) -> Vec<Range<usize>> {
    let mut runs = Vec::with_capacity(len);
    while runs.len() < len {
        let start = runs.len();
        let end = (start + 1..len).find(|&next| !are_same(next - 1, next)).unwrap_or(len);
        runs.resize(end, start..end);
    }
    runs
}

impl Line {
    /// The keys are functions of `axis`, or constant.
    fn of(grid: &Grid, axis: usize, partition: &[&Expr], order: &[(&Expr, SortOptions)]) -> Option<Line> {
        let selected = grid.can_list(axis).then(|| grid.boxes.steps(axis))?;
        let all = partition.iter().map(|&key| (key, SortOptions::default())).chain(order.iter().copied());
        let columns = all
            .map(|(key, options)| Some((grid.values_at(key, &selected).ok()?, options)))
            .collect::<Option<Vec<_>>>()?;
        let (sorted, rows) = sorted_rows(&columns).ok()?;
        let leading = (!partition.is_empty()).then(|| sorted_rows(&columns[..partition.len()])).transpose().ok()?;
        let steps = Vec::from_iter(steps_of(&selected));
        let in_order = |(values, _): &(ArrayRef, _)| taken(values, sorted.iter().map(|&row| Some(row as u64))).ok();
        Some(Line {
            axis,
            steps: sorted.iter().map(|&row| steps[row]).collect(),
            partitions: runs(sorted.len(), |a, b| {
                leading.as_ref().is_none_or(|(_, rows)| rows.row(sorted[a]) == rows.row(sorted[b]))
            }),
            peers: runs(sorted.len(), |a, b| rows.row(sorted[a]) == rows.row(sorted[b])),
            keys: columns[partition.len()..].iter().map(in_order).collect::<Option<_>>()?,
        })
    }

    fn arranging<'a>(&self, grid: &'a Grid) -> Arranging<'a> {
        let own = |axis| Arrangement { axis, steps: (axis == self.axis).then(|| self.steps.clone()) };
        Arranging { grid, axes: (0..grid.shape.len()).map(own).collect() }
    }
}

fn on_axis<'a>(grid: &Grid, axis: usize, keys: &'a [Expr]) -> Vec<&'a Expr> {
    keys.iter().filter(|key| grid.axis_of(key) == Some(axis)).collect()
}

impl Scan {
    fn dense_grid(&self) -> Option<&Grid> {
        self.grid().filter(|grid| grid.is_dense())
    }

    /// The keys in terms of the grid, if each is constant or a function of one axis.
    fn axis_keys<'a>(&self, keys: impl Iterator<Item = &'a Expr>) -> Option<Vec<Expr>> {
        let grid = self.dense_grid()?;
        keys.map(|key| Some(self.inner(key)).filter(|key| grid.dependence(key) != Dependence::Cells)).collect()
    }

    /// The line of a window whose partitions each lie along one axis, in a scan whose rows are all cells of a box.
    pub fn line(&self, partition: &[Expr], order: &[(Expr, SortOptions)]) -> Option<Line> {
        let grid = self.dense_grid()?;
        let partition = self.axis_keys(partition.iter())?;
        let keys = self.axis_keys(order.iter().map(|(key, _)| key))?;
        let mut free = (0..grid.shape.len()).filter(|&axis| !tell_apart(grid, axis, &on_axis(grid, axis, &partition)));
        let (Some(axis), None) = (free.next(), free.next()) else { return None };
        // A key of another axis is the same in all rows of a partition.
        let order = keys
            .iter()
            .zip(order)
            .filter(|(key, _)| grid.axis_of(key) == Some(axis))
            .map(|(key, given)| (key, given.1));
        let order = Vec::from_iter(order);
        (grid.axis_of(keys.first()?) == Some(axis))
            .then(|| Line::of(grid, axis, &on_axis(grid, axis, &partition), &order))?
    }

    fn add_placed(&mut self, placed: Placed) -> Option<Expr> {
        let column = self.grids[0].push(Column::Cells(placed));
        self.push(column).ok()
    }

    /// Adds a column that has one of `values` at each position of a line, and returns it.
    pub fn add_along(&mut self, line: &Line, values: &ArrayRef) -> Option<Expr> {
        let grid = self.dense_grid()?;
        let positions = line.arranging(grid).positions(line.axis)?;
        let is_there = |position: &u64| *position < values.len() as u64;
        let values = taken(values, (0..grid.shape[line.axis]).map(|step| positions.at(step).filter(is_there))).ok()?;
        self.add_values(&values, Dependence::Axis(line.axis)).ok()
    }

    /// Adds a column that has, at each position of a line, the value of `expr` at another one or NULL, and returns it.
    pub fn add_moved(&mut self, line: &Line, expr: &Expr, sources: &[Option<usize>]) -> Option<Expr> {
        let grid = self.dense_grid()?;
        let arranging = line.arranging(grid);
        let mut placed = arranging.back(arranging.field(&self.inner(expr))?)?;
        let source = |step| Some((*sources.get(placed.axes[line.axis].at(step)? as usize)?)? as u64);
        placed.axes[line.axis] =
            Along::Lookup { axis: line.axis, steps: (0..grid.shape[line.axis]).map(source).collect() };
        self.add_placed(placed)
    }

    /// Adds a column that has an aggregate over a frame of positions at each position of a line, and returns it.
    ///
    /// It is `None` if the starts or the ends of the frames descend, or one frame exceeds the memory budget.
    pub fn add_framed(&mut self, line: &Line, call: &Call, frames: &[Range<usize>]) -> Option<Expr> {
        let grid = self.dense_grid().filter(|_| !call.function.is_holistic())?;
        frames.is_sorted_by(|a, b| a.start <= b.start && a.end <= b.end).then_some(())?;
        let call = self.inner_calls(std::slice::from_ref(call)).pop()?.unwidened(grid);
        let mut arguments = if call.arguments.is_empty() { vec![Expr::integer(1)] } else { call.arguments };
        if let Some(filter) = call.filter {
            for argument in &mut arguments {
                *argument =
                    Function::If.of([filter.clone(), argument.clone(), Expr::null(&grid.type_of(argument).ok()?)]);
            }
        }
        let arranging = line.arranging(grid);
        let inputs = arguments.iter().map(|argument| arranging.field(argument)).collect::<Option<_>>()?;
        let is_running = frames.iter().zip(1..).all(|(frame, end)| *frame == (0..end));
        let frames = (!is_running).then(|| frames.iter().map(|frame| frame.start as u64..frame.end as u64).collect());
        let field = Frames::field(inputs, call.function, line.axis, frames, room(&grid.lake)).ok()?;
        self.add_placed(arranging.back(field)?)
    }

    /// A row for each key, with that and then the list of the values of `item` in some order.
    ///
    /// It is `None` unless the rows are all cells of a box, and the keys tell the steps of their axes apart.
    pub fn lists(&self, keys: &[Expr], item: &Expr, order: &[(Expr, SortOptions)]) -> Option<Scan> {
        let grid = self.dense_grid()?;
        let keys = self.axis_keys(keys.iter())?;
        let order_keys = self.axis_keys(order.iter().map(|(key, _)| key))?;
        let all = 0..grid.shape.len();
        let mut axes =
            Vec::from_iter(all.clone().filter(|&axis| !on_axis(grid, axis, &keys).is_empty()).map(Arrangement::of));
        let rank = axes.len();
        axes.iter().all(|own| tell_apart(grid, own.axis, &on_axis(grid, own.axis, &keys))).then_some(())?;
        for (key, (_, options)) in order_keys.iter().zip(order) {
            if let Some(axis) = grid.axis_of(key).filter(|&axis| axes.iter().all(|own| own.axis != axis)) {
                tell_apart(grid, axis, &[key]).then_some(())?;
                axes.push(Arrangement { axis, steps: Some(Line::of(grid, axis, &[], &[(key, *options)])?.steps) });
            }
        }
        let unordered = Vec::from_iter(all.filter(|&axis| axes.iter().all(|own| own.axis != axis)));
        axes.extend(unordered.into_iter().map(Arrangement::of));

        let arranging = Arranging { grid, axes };
        let shape = arranging.shape();
        (volume(&shape[rank..]) <= room(&grid.lake)).then_some(())?;
        let lists = Field::new(Lists { input: arranging.field(&self.inner(item))?, rank });
        let column = |key: &Expr| {
            let Some(axis) = grid.axis_of(key) else {
                return grid.values_at(key, &ndlake_core::Axis::range(0..1)).ok().map(Column::Constant);
            };
            let place = arranging.axes.iter().position(|own| own.axis == axis)?;
            let steps = grid.boxes.steps(axis);
            Some(match grid.as_index(key).zip(as_range(&steps)) {
                Some(((_, offset), range)) => Column::Index { axis: place, offset: offset + range.start as i64 },
                None => Column::Labels {
                    axis: place,
                    values: grid.can_list(axis).then(|| grid.values_at(key, &steps).ok())??,
                },
            })
        };
        let mut columns = keys.iter().map(column).collect::<Option<Vec<_>>>()?;
        columns.push(Column::Cells(Placed::on(lists, 0..rank)));
        Scan::unnamed(
            vec![Grid::new(&grid.lake, &shape[..rank], columns)],
            (0..=keys.len()).map(Expr::Column).collect(),
        )
        .ok()
    }
}
