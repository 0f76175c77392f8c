//! The grid: a table with a row for each cell of a shape. This file says what its expressions depend on, and how
//! filters narrow it.
//!
//! A step is an index along one axis. A box is a selection of steps on each axis. A condition on indices or labels
//! shrinks the boxes, so that fewer chunks are read. Any other condition is kept as a filter, and tested row by row.
//!
//! A column holds indices, labels (a value for each step of one axis), a constant, or the cells of a field, which is an
//! array that can be read in parts. The listing is the source of the rows: every cell, or only some, such as the stored
//! cells of a sparse tensor.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_array::volume;
use ndlake_core::{Axis, Lake, Result};
use serde::{Deserialize, Serialize};

use super::column::Column;
use super::listing::Listing;
use crate::arrays::holds;
use crate::boxes::{Boxes, Condition, ranges_of};
use crate::context::{UNIT_CELLS, budget};
use crate::expr::{Batch, Expr};
use crate::field::{Along, plain_chunks};
use crate::wire;

/// The longest axis without labels for which a value is computed and held for each step.
const MAX_STEPS: u64 = 1 << 22;

/// What the value of an expression changes with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dependence {
    /// The value is constant, though it may differ between the tensors of a scan.
    Nothing,
    /// The value changes only with the step along this axis.
    Axis(usize),
    /// The value may change from cell to cell.
    Cells,
}

impl Dependence {
    /// The dependence of a function of two values that have these dependences.
    pub fn and(self, other: Dependence) -> Dependence {
        match (self, other) {
            (Dependence::Nothing, one) | (one, Dependence::Nothing) => one,
            _ if self == other => self,
            _ => Dependence::Cells,
        }
    }
}

/// A table whose rows are the cells that `listing` gives, that lie in `boxes` and that pass all `filters`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Grid {
    #[serde(with = "wire::lake")]
    pub lake: Lake,
    pub shape: Vec<u64>,
    pub columns: Vec<Column>,
    pub listing: Listing,
    pub boxes: Boxes,
    pub filters: Vec<Expr>,
}

impl Grid {
    pub fn new(lake: &Lake, shape: &[u64], columns: Vec<Column>) -> Grid {
        let boxes = Boxes::all(shape);
        Grid { lake: lake.clone(), shape: shape.to_vec(), columns, listing: Listing::Every, boxes, filters: Vec::new() }
    }

    /// Adds a column, and returns an expression that reads it.
    pub fn push(&mut self, column: Column) -> Expr {
        self.columns.push(column);
        Expr::Column(self.columns.len() - 1)
    }

    /// Whether the rows are exactly the cells of one box.
    pub fn is_dense(&self) -> bool {
        self.listing.is_every() && self.filters.is_empty() && self.boxes.only().is_some()
    }

    /// A rough upper bound on the number of rows.
    pub fn rows(&self) -> u64 {
        self.listing.rows_among(self.boxes.volume())
    }

    /// The names of the listing and the fields, for plans and errors.
    pub fn description(&self) -> String {
        let fields = self.columns.iter().filter_map(|column| match column {
            Column::Cells(placed) => Some(placed.field.name()),
            _ => None,
        });
        let mut names = Vec::from_iter(self.listing.name().into_iter().chain(fields));
        names.dedup();
        names.join(", ")
    }

    pub fn dependence(&self, expr: &Expr) -> Dependence {
        let of_column = |column: usize| match &self.columns[column] {
            Column::Constant(_) => Dependence::Nothing,
            column => column.axis().map_or(Dependence::Cells, Dependence::Axis),
        };
        expr.columns().into_iter().map(of_column).fold(Dependence::Nothing, Dependence::and)
    }

    /// The axis, if `expr` depends on exactly one.
    pub fn axis_of(&self, expr: &Expr) -> Option<usize> {
        if let Dependence::Axis(axis) = self.dependence(expr) { Some(axis) } else { None }
    }

    /// Returns `(axis, offset)` if `expr` is the index along an axis plus a constant.
    pub fn as_index(&self, expr: &Expr) -> Option<(usize, i64)> {
        expr.as_index(&|column| self.index_at(column))
    }

    fn index_at(&self, column: usize) -> Option<(usize, i64)> {
        if let Column::Index { axis, offset } = self.columns[column] { Some((axis, offset)) } else { None }
    }

    /// A copy of `expr` with literals in place of the constant columns.
    pub fn specialised(&self, expr: &Expr) -> Expr {
        expr.substituted(&|column| match &self.columns[column] {
            Column::Constant(value) => Expr::Literal(value.clone()),
            _ => Expr::Column(column),
        })
    }

    /// The type of `expr`, found by evaluating it on no rows.
    pub fn type_of(&self, expr: &Expr) -> Result<DataType> {
        let mut columns = vec![None; self.columns.len()];
        for column in expr.columns() {
            columns[column] = Some(arrow::array::new_empty_array(&self.columns[column].data_type()));
        }
        let no_rows = arrow::buffer::BooleanBuffer::new_unset(0);
        Ok(Batch { columns, len: 0 }.evaluate(expr, Some(&no_rows))?.data_type().clone())
    }

    /// The values of an expression that depends on at most one axis, at some steps of that axis.
    pub fn values_at(&self, expr: &Expr, steps: &Axis) -> Result<ArrayRef> {
        let expr = self.specialised(expr);
        let mut columns = vec![None; self.columns.len()];
        for column in expr.columns() {
            columns[column] = Some(self.columns[column].along(steps)?);
        }
        Batch { columns, len: steps.len() as usize }.evaluate(&expr, None)
    }

    /// Whether an axis is short enough to make a list of its steps.
    pub fn can_list(&self, axis: usize) -> bool {
        let has_labels = |column: &Column| matches!(column, Column::Labels { axis: labelled, .. } if *labelled == axis);
        self.shape[axis] <= MAX_STEPS || self.columns.iter().any(has_labels)
    }

    /// The value of `expr` at each step of `axis`; `None` if the axis is too long, or `expr` fails at some step.
    pub fn labels_of(&self, expr: &Expr, axis: usize) -> Option<ArrayRef> {
        if !self.can_list(axis) {
            return None;
        }
        self.values_at(expr, &Axis::range(0..self.shape[axis])).ok()
    }

    /// The boxes in which a condition holds, if that can be told without reading cells.
    fn boxes_where(&self, condition: &Expr) -> Option<Boxes> {
        if let Some(condition) = condition.as_condition(&|column| self.index_at(column)) {
            return Some(self.boxes.restricted(&condition));
        }
        match self.dependence(condition) {
            Dependence::Nothing => {
                let is_true = holds(&self.values_at(condition, &Axis::range(0..1)).ok()?).value(0);
                Some(if is_true { self.boxes.clone() } else { Boxes::none() })
            }
            Dependence::Axis(axis) => {
                let passes = holds(&self.labels_of(condition, axis)?);
                let steps = ranges_of(passes.set_indices().map(|step| step as u64));
                Some(self.boxes.restricted(&Condition::on(axis, steps)))
            }
            Dependence::Cells => None,
        }
    }

    /// Keeps the rows for which `condition` is true.
    pub fn filter(&mut self, condition: &Expr) {
        for part in self.specialised(condition).conjuncts() {
            match self.boxes_where(part) {
                Some(boxes) => self.boxes = boxes,
                None if self.filters.contains(part) => {}
                None => self.filters.push(part.clone()),
            }
        }
    }

    /// The same columns and filters on a new grid of shape `shape`. `outer` says how each axis of this grid follows the
    /// new one. The boxes and the listing are not carried over: the new grid starts from every cell.
    pub fn through(&self, outer: &[Along], shape: &[u64]) -> Option<Grid> {
        let columns = self.columns.iter().map(|column| column.through(outer, shape)).collect::<Option<_>>()?;
        Some(Grid { filters: self.filters.clone(), ..Grid::new(&self.lake, shape, columns) })
    }

    /// The bytes to plan for a cell of the widest of the columns `used`.
    fn widest_cell(&self, used: &[usize]) -> u64 {
        let bytes = |&column: &usize| {
            if let Column::Cells(placed) = &self.columns[column] { placed.field.cell_bytes() } else { 8 }
        };
        used.iter().map(bytes).fold(16, u64::max)
    }

    /// The most cells of the columns `used` that may be read at once.
    pub fn most_cells(&self, used: &[usize]) -> u64 {
        (budget(&self.lake) / self.widest_cell(used).saturating_mul(16)).clamp(1, 1 << 21)
    }

    /// How many cells make a block, which one thread works on at a time. On an object store a block has many chunks,
    /// since those are fetched in parallel.
    pub fn unit_cells(&self, used: &[usize]) -> u64 {
        let local = (16 * UNIT_CELLS / self.widest_cell(used)).max(1);
        self.most_cells(used).min(if crate::context::is_local(&self.lake) { local } else { u64::MAX })
    }

    /// A chunk shape in which the columns `used` are cheap to read.
    pub fn chunks(&self, used: &[usize]) -> Vec<u64> {
        let of_column = |&column: &usize| match &self.columns[column] {
            Column::Cells(placed) => Some(placed.chunks(&self.shape)),
            _ => None,
        };
        let mut all = Vec::from_iter(used.iter().filter_map(of_column));

        // A field that is repeated along some axis is smaller, and likely to be held in memory.
        let most_axes = all.iter().map(|chunks| chunks.iter().flatten().count()).max().unwrap_or(0);
        all.retain(|chunks| most_axes > 0 && chunks.iter().flatten().count() == most_axes);

        let widest = |a: Vec<u64>, b: Vec<u64>| {
            let both = Vec::from_iter(a.iter().zip(b).map(|(a, b)| b.max(*a)));
            if volume(&both) <= 2 * self.most_cells(used) { both } else { a }
        };
        let grids = all.into_iter().map(|chunks| Vec::from_iter(chunks.into_iter().map(|len| len.unwrap_or(1))));
        grids.reduce(widest).unwrap_or_else(|| plain_chunks(&self.shape))
    }
}
