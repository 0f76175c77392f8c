//! Values from the rows before and after each one along an axis: window functions, and rows as lists.
//!
//! They work on a dense grid: a table whose rows are exactly the cells of one box. A step is an index along one of its
//! axes. An `Arranging` views the grid as an array whose axes and steps are in another order, and its `back` turns a
//! result on that array into a column of the grid.

use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use ndlake_array::volume;

use super::arrange::{Arrangement, Arranging, are_distinct_along};
use super::plan::Scan;
use crate::arrays::taken;
use crate::boxes::{as_range, steps_of};
use crate::context::room;
use crate::expr::{Expr, Function};
use crate::field::{Along, Field, Placed};
use crate::grid::{Call, Column, Dependence, Grid};
use crate::keys::sorted_rows;
use crate::operators::{Frames, Lists};

/// The steps of one axis in the order of a window. A position is an index into that order.
pub struct Line {
    axis: usize,
    /// The step at each position.
    steps: Vec<u64>,
    /// For each position, the positions of its partition.
    pub partitions: Vec<Range<usize>>,
    /// For each position, the positions of its partition that have the same sort keys.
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
    /// Sorts the selected steps of `axis` by partition and then by `order`. Each key is a function of `axis`, or
    /// constant.
    fn of(grid: &Grid, axis: usize, partition: &[&Expr], order: &[(&Expr, SortOptions)]) -> Option<Line> {
        if !grid.can_list(axis) {
            return None;
        }
        let selected = grid.boxes.steps(axis);
        let all_keys = partition.iter().map(|&key| (key, SortOptions::default())).chain(order.iter().copied());
        let columns = all_keys
            .map(|(key, options)| Some((grid.values_at(key, &selected).ok()?, options)))
            .collect::<Option<Vec<_>>>()?;
        let (partition_columns, order_columns) = columns.split_at(partition.len());

        let (sorted, rows) = sorted_rows(&columns).ok()?;
        let partition_rows = if partition.is_empty() { None } else { Some(sorted_rows(partition_columns).ok()?.1) };
        let partitions = runs(sorted.len(), |a, b| {
            partition_rows.as_ref().is_none_or(|rows| rows.row(sorted[a]) == rows.row(sorted[b]))
        });
        let peers = runs(sorted.len(), |a, b| rows.row(sorted[a]) == rows.row(sorted[b]));

        let unsorted_steps = Vec::from_iter(steps_of(&selected));
        let steps = sorted.iter().map(|&row| unsorted_steps[row]).collect();
        let in_order = |(values, _): &(ArrayRef, _)| taken(values, sorted.iter().map(|&row| Some(row as u64))).ok();
        let keys = order_columns.iter().map(in_order).collect::<Option<_>>()?;
        Some(Line { axis, steps, partitions, peers, keys })
    }

    /// The grid as an array in which the line's axis is in the window's order.
    fn arranging<'a>(&self, grid: &'a Grid) -> Arranging<'a> {
        let arranged = |axis| Arrangement { axis, steps: (axis == self.axis).then(|| self.steps.clone()) };
        Arranging { grid, axes: (0..grid.shape.len()).map(arranged).collect() }
    }
}

/// The keys that depend on just `axis`.
fn on_axis<'a>(grid: &Grid, axis: usize, keys: &'a [Expr]) -> Vec<&'a Expr> {
    keys.iter().filter(|key| grid.axis_of(key) == Some(axis)).collect()
}

/// A key that is constant or a function of one axis, as a column on the axes of the arranged array.
fn key_column(arranging: &Arranging<'_>, key: &Expr) -> Option<Column> {
    let grid = arranging.grid;
    let Some(axis) = grid.axis_of(key) else {
        return grid.values_at(key, &ndlake_core::Axis::range(0..1)).ok().map(Column::Constant);
    };
    let place = arranging.axes.iter().position(|arranged| arranged.axis == axis)?;
    let steps = grid.boxes.steps(axis);
    match grid.as_index(key).zip(as_range(&steps)) {
        Some(((_, offset), range)) => Some(Column::Index { axis: place, offset: offset + range.start as i64 }),
        None if grid.can_list(axis) => Some(Column::Labels { axis: place, values: grid.values_at(key, &steps).ok()? }),
        None => None,
    }
}

impl Scan {
    fn dense_grid(&self) -> Option<&Grid> {
        self.grid().filter(|grid| grid.is_dense())
    }

    /// Rewrites keys over the grid's columns. Returns `None` unless the grid is dense and each key is constant or a
    /// function of one axis.
    fn axis_keys<'a>(&self, keys: impl Iterator<Item = &'a Expr>) -> Option<Vec<Expr>> {
        let grid = self.dense_grid()?;
        keys.map(|key| Some(self.inner(key)).filter(|key| grid.dependence(key) != Dependence::Cells)).collect()
    }

    /// The order of a window along one axis. Returns `None` unless the rows are all cells of a box, each partition lies
    /// along that one axis, and the first sort key is a function of it.
    pub fn line(&self, partition: &[Expr], order: &[(Expr, SortOptions)]) -> Option<Line> {
        let grid = self.dense_grid()?;
        let partition = self.axis_keys(partition.iter())?;
        let keys = self.axis_keys(order.iter().map(|(key, _)| key))?;
        // An axis is free if the partition keys do not tell all its steps apart. The window runs along the only one.
        let mut free =
            (0..grid.shape.len()).filter(|&axis| !are_distinct_along(grid, axis, &on_axis(grid, axis, &partition)));
        let (Some(axis), None) = (free.next(), free.next()) else { return None };
        if grid.axis_of(keys.first()?) != Some(axis) {
            return None;
        }

        // A key of another axis is the same in all rows of a partition.
        let with_options = keys.iter().zip(order).map(|(key, (_, options))| (key, *options));
        let order = Vec::from_iter(with_options.filter(|(key, _)| grid.axis_of(key) == Some(axis)));
        Line::of(grid, axis, &on_axis(grid, axis, &partition), &order)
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

    /// Adds a column that has, at each position of a line, the value of `expr` at the position that `sources` gives, or
    /// NULL. Returns the column.
    pub fn add_moved(&mut self, line: &Line, expr: &Expr, sources: &[Option<usize>]) -> Option<Expr> {
        let grid = self.dense_grid()?;
        let arranging = line.arranging(grid);
        let mut placed = arranging.back(arranging.field(&self.inner(expr))?)?;
        let source = |step| {
            let position = placed.axes[line.axis].at(step)?;
            let source = (*sources.get(position as usize)?)?;
            Some(source as u64)
        };
        placed.axes[line.axis] =
            Along::Lookup { axis: line.axis, steps: (0..grid.shape[line.axis]).map(source).collect() };
        self.add_placed(placed)
    }

    /// Adds a column that has an aggregate over a frame of positions at each position of a line, and returns it.
    ///
    /// It is `None` if the starts or the ends of the frames descend, or one frame exceeds the memory budget.
    pub fn add_framed(&mut self, line: &Line, call: &Call, frames: &[Range<usize>]) -> Option<Expr> {
        let grid = self.dense_grid().filter(|_| !call.function.is_holistic())?;
        if !frames.is_sorted_by(|a, b| a.start <= b.start && a.end <= b.end) {
            return None;
        }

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

    /// A row for each distinct key, with the keys and then the list of the values of `item`, sorted by `order`.
    ///
    /// Returns `None` unless the rows are all cells of a box, and the keys have a distinct value at each step of their
    /// axes.
    pub fn lists(&self, keys: &[Expr], item: &Expr, order: &[(Expr, SortOptions)]) -> Option<Scan> {
        let grid = self.dense_grid()?;
        let keys = self.axis_keys(keys.iter())?;
        let order_keys = self.axis_keys(order.iter().map(|(key, _)| key))?;

        // The axes of the keys come first, then those that are sorted by, and then the rest.
        let all = 0..grid.shape.len();
        let mut axes =
            Vec::from_iter(all.clone().filter(|&axis| !on_axis(grid, axis, &keys).is_empty()).map(Arrangement::of));
        let rank = axes.len();
        if !axes.iter().all(|arranged| are_distinct_along(grid, arranged.axis, &on_axis(grid, arranged.axis, &keys))) {
            return None;
        }
        for (key, (_, options)) in order_keys.iter().zip(order) {
            if let Some(axis) = grid.axis_of(key).filter(|&axis| axes.iter().all(|arranged| arranged.axis != axis)) {
                if !are_distinct_along(grid, axis, &[key]) {
                    return None;
                }
                axes.push(Arrangement { axis, steps: Some(Line::of(grid, axis, &[], &[(key, *options)])?.steps) });
            }
        }
        let unordered = Vec::from_iter(all.filter(|&axis| axes.iter().all(|arranged| arranged.axis != axis)));
        axes.extend(unordered.into_iter().map(Arrangement::of));

        let arranging = Arranging { grid, axes };
        let shape = arranging.shape();
        if volume(&shape[rank..]) > room(&grid.lake) {
            return None;
        }
        let lists = Field::new(Lists { input: arranging.field(&self.inner(item))?, rank });
        let mut columns = keys.iter().map(|key| key_column(&arranging, key)).collect::<Option<Vec<_>>>()?;
        columns.push(Column::Cells(Placed::on(lists, 0..rank)));
        let outputs = (0..=keys.len()).map(Expr::Column).collect();
        Scan::unnamed(vec![Grid::new(&grid.lake, &shape[..rank], columns)], outputs).ok()
    }
}
