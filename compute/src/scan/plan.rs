//! The scan itself, and the operations that narrow it.
//!
//! A scan has a grid for each of its tables: a table with a row for each cell of a shape. The columns of the scan are
//! expressions over the columns of those grids. Public methods take expressions over the scan's columns, and
//! [`Scan::inner`] translates them.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use ndlake_core::{Axis, Lake, Result, Selection, fail};
use serde::{Deserialize, Serialize};

use crate::arrays::joined;
use crate::expr::{Expr, Function};
use crate::grid::{Call, Column, Dependence, Grid};
use crate::wire;

/// A number of rows, and their columns.
pub(super) type Rows = (usize, Vec<ArrayRef>);

/// Aggregates that a scan leaves unfinished, for [`Groups`](crate::Groups) to combine.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Partial {
    pub keys: Vec<Expr>,
    pub calls: Vec<Call>,
}

/// Rows of some tensors at some versions: which cells, which filters, which columns, and perhaps partial aggregates.
///
/// It is plain data. Building one reads coordinates and metadata at most, and [`Scan::run`] does the work.
/// The expressions that its methods take are over its own columns.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scan {
    /// At least one grid. All have columns of the same types.
    pub(super) grids: Vec<Grid>,
    /// The columns of the scan, as expressions over the columns of any of its grids.
    pub(super) outputs: Vec<Expr>,
    #[serde(with = "wire::schema")]
    pub(super) schema: SchemaRef,
    pub(super) partial: Option<Partial>,
    pub(super) limit: Option<usize>,
    /// See [`Scan::allow_large_results`].
    pub(super) allows_large_results: bool,
}

impl fmt::Display for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.partial.is_some() {
            f.write_str("partial aggregate of ")?;
        }
        match &self.grids[..] {
            [only] => write!(f, "{} chunk by chunk", only.description()),
            grids => write!(f, "{} tensors chunk by chunk", grids.len()),
        }
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Scan {
    /// A scan whose columns are the first columns of the grids, one for each of `fields`.
    pub(super) fn new(grids: Vec<Grid>, fields: Vec<Field>) -> Scan {
        let outputs = (0..fields.len()).map(Expr::Column).collect();
        Scan {
            grids,
            outputs,
            schema: Arc::new(Schema::new(fields)),
            partial: None,
            limit: None,
            allows_large_results: false,
        }
    }

    /// A scan of `outputs`, whose columns are named `c0`, `c1` and so on.
    pub(super) fn unnamed(grids: Vec<Grid>, outputs: Vec<Expr>) -> Result<Scan> {
        let mut scan = Scan::new(grids, Vec::new());
        for output in outputs {
            scan.push(output)?;
        }
        Ok(scan)
    }

    /// Adds a column, given as an expression over the grids' columns. Returns an expression that reads the new column.
    pub(super) fn push(&mut self, output: Expr) -> Result<Expr> {
        let is_index = self.grids.iter().all(|grid| grid.as_index(&output).is_some());
        let field = Field::new(format!("c{}", self.outputs.len()), self.grids[0].type_of(&output)?, !is_index);
        self.schema = Arc::new(Schema::new([&self.schema.fields()[..], &[field.into()]].concat()));
        self.outputs.push(output);
        Ok(Expr::Column(self.outputs.len() - 1))
    }

    /// Rewrites an expression over the scan's columns as one over the grids' columns.
    pub(super) fn inner(&self, expr: &Expr) -> Expr {
        expr.substituted(&|column| self.outputs[column].clone())
    }

    /// The grid, if the scan has just one and [is open](Scan::is_open).
    pub(super) fn grid(&self) -> Option<&Grid> {
        match &self.grids[..] {
            [only] if self.is_open() => Some(only),
            _ => None,
        }
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if !self.is_open() {
            fail!(Invalid, "a limit or partial aggregates are the last step of a scan");
        }
        Ok(())
    }

    /// Whether more operations can be added: the scan has neither a limit nor partial aggregates.
    pub fn is_open(&self) -> bool {
        self.partial.is_none() && self.limit.is_none()
    }

    /// The columns of the scan's batches.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The lake whose memory budget the scan keeps to.
    pub fn lake(&self) -> &Lake {
        &self.grids[0].lake
    }

    /// A rough upper bound on the number of rows.
    pub fn rows(&self) -> u64 {
        let rows = self.grids.iter().map(Grid::rows).fold(0, u64::saturating_add);
        let rows = if self.partial.as_ref().is_some_and(|partial| partial.keys.is_empty()) {
            self.grids.len() as u64
        } else {
            rows
        };
        rows.min(self.limit.map_or(u64::MAX, |limit| limit as u64))
    }

    /// The number of nodes that an expression has once the scan's own columns are written out in it.
    pub fn size_of(&self, expr: &Expr) -> usize {
        match expr {
            Expr::Column(column) => self.outputs[*column].size(),
            Expr::Literal(_) => 1,
            Expr::Call(_, arguments) => 1 + arguments.iter().map(|argument| self.size_of(argument)).sum::<usize>(),
        }
    }

    /// The type of an expression.
    pub fn type_of(&self, expr: &Expr) -> Result<DataType> {
        self.grids[0].type_of(&self.inner(expr))
    }

    /// Keeps the rows for which `condition` is true. Conditions on indices and labels decide which chunks are read.
    pub fn filter(mut self, condition: &Expr) -> Result<Scan> {
        self.check_open()?;
        let condition = self.inner(condition);
        for grid in &mut self.grids {
            grid.filter(&condition);
        }

        // Drop the grids that have no rows left, but always keep one.
        let kept = self.grids.iter().position(|grid| !grid.boxes.list.is_empty()).unwrap_or(0);
        self.grids.drain(..kept);
        let others = self.grids.split_off(1);
        self.grids.extend(others.into_iter().filter(|grid| !grid.boxes.list.is_empty()));
        Ok(self)
    }

    /// Replaces the scan's columns by these. Each is cast to the type of its field.
    pub fn select(mut self, columns: Vec<(Field, Expr)>) -> Result<Scan> {
        self.check_open()?;
        let mut fields = Vec::new();
        let mut outputs = Vec::new();
        for (field, expr) in columns {
            let output = self.inner(&expr);
            let fits = self.grids[0].type_of(&output)? == *field.data_type();
            outputs.push(if fits { output } else { Function::Cast(field.data_type().clone()).of([output]) });
            fields.push(field);
        }
        self.outputs = outputs;
        self.schema = Arc::new(Schema::new(fields));
        Ok(self)
    }

    /// Keeps the columns with these numbers.
    pub fn project(self, columns: &[usize]) -> Result<Scan> {
        let columns =
            Vec::from_iter(columns.iter().map(|&column| (self.schema.field(column).clone(), Expr::Column(column))));
        self.select(columns)
    }

    /// Keeps the first rows.
    pub fn limit(self, rows: usize) -> Scan {
        Scan { limit: Some(self.limit.map_or(rows, |limit| limit.min(rows))), ..self }
    }

    /// What an expression changes with. If the scan has several tensors, an axis counts as cells.
    pub fn dependence(&self, expr: &Expr) -> Dependence {
        let expr = self.inner(expr);
        match &self.grids[..] {
            [only] => only.dependence(&expr),
            grids if grids.iter().all(|grid| grid.dependence(&expr) == Dependence::Nothing) => Dependence::Nothing,
            _ => Dependence::Cells,
        }
    }

    /// The values of an expression for each tensor, or for each step of an axis. Returns `None` if there are too many
    /// steps, or the expression fails.
    pub fn values_over(&self, expr: &Expr, over: Dependence) -> Option<ArrayRef> {
        let expr = self.inner(expr);
        match over {
            Dependence::Nothing => {
                let each = self
                    .grids
                    .iter()
                    .map(|grid| grid.values_at(&expr, &Axis::range(0..1)).ok())
                    .collect::<Option<Vec<_>>>()?;
                joined(&each, each[0].data_type()).ok()
            }
            Dependence::Axis(axis) => self.grid()?.labels_of(&expr, axis),
            Dependence::Cells => None,
        }
    }

    /// Adds a column that has these values, in the form that [`Scan::values_over`] gives, and returns it.
    pub fn add_values(&mut self, values: &ArrayRef, over: Dependence) -> Result<Expr> {
        self.check_open()?;
        let number = self.grids[0].columns.len();
        for (index, grid) in self.grids.iter_mut().enumerate() {
            grid.push(match over {
                Dependence::Axis(axis) if values.len() as u64 == grid.shape[axis] => {
                    Column::Labels { axis, values: values.clone() }
                }
                Dependence::Nothing if index < values.len() => Column::Constant(values.slice(index, 1)),
                _ => fail!(Invalid, "a new column needs a value for each tensor, or for each step of one axis"),
            });
        }
        self.push(Expr::Column(number))
    }

    /// Adds a column that has the index along an axis, and returns it.
    pub fn add_index(&mut self, axis: usize) -> Result<Expr> {
        if self.grid().is_none_or(|grid| axis >= grid.shape.len()) {
            fail!(Invalid, "the scan has no axis {axis}");
        }
        let column = self.grids[0].push(Column::index(axis));
        self.push(column)
    }

    /// The scan's one box, if it has a single grid and no filter that must be tested row by row.
    pub fn as_box(&self) -> Option<&Selection> {
        self.grid().filter(|grid| grid.filters.is_empty())?.boxes.only()
    }
}
