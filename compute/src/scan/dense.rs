//! An array that is computed part by part, with the names and labels of its axes: what the operators take and give.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array};
use arrow::datatypes::{DataType, Field as ArrowField, Float64Type, Int64Type};
use ndlake_core::{Axis, Lake, Result, Run, Tensor, fail};

use super::arrange::{Arrangement, Arranging, are_distinct_along};
use super::plan::Scan;
use super::tables::distinct_names;
use crate::arrays::{converted, filled, numbers};
use crate::boxes::as_range;
use crate::context::room;
use crate::expr::{Comparison, Expr, Function};
use crate::field::{Field, Held, Placed, Stored};
use crate::grid::{Column, Grid, Listing};
use crate::operators::{Contraction, Edge, Formula, Frames, Metric, Nearest, Neighbours, SparseProduct, Windows};
use crate::reduce::Aggregate;

/// How the steps (indices) of an axis are labelled.
#[derive(Debug, Clone)]
pub enum Steps {
    /// By consecutive integers that start at this one.
    From(i64),
    /// By an array with a value for each step.
    Labels(ArrayRef),
}

/// An axis of a [`Dense`] array.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Dim {
    pub name: String,
    pub steps: Steps,
}

impl Dim {
    fn indexed(name: impl Into<String>) -> Dim {
        Dim { name: name.into(), steps: Steps::From(0) }
    }

    fn column(&self, axis: usize) -> Column {
        match &self.steps {
            Steps::From(first) => Column::Index { axis, offset: *first },
            Steps::Labels(labels) => Column::Labels { axis, values: labels.clone() },
        }
    }
}

/// A lazy array with a value for each cell of a shape. Nothing is read until it is run as a [`Scan`] or as
/// [`DenseCells`](crate::DenseCells).
#[derive(Clone)]
pub struct Dense {
    pub(super) lake: Lake,
    pub(super) field: Field,
    /// The name and the labels of each axis.
    pub dims: Vec<Dim>,
}

/// A scan of `grid` with a column for each of `dims`, and then the column `last` under `name`.
fn table(grid: Grid, dims: &[Dim], name: &str, last: Column) -> Scan {
    let mut grid = Grid { columns: dims.iter().enumerate().map(|(axis, dim)| dim.column(axis)).collect(), ..grid };
    grid.push(last);
    let names = distinct_names(dims.iter().map(|dim| &dim.name[..]), &[name]).into_iter().chain([name.to_owned()]);
    let field = |(name, column): (String, &Column)| {
        ArrowField::new(name, column.data_type(), !matches!(column, Column::Index { .. }))
    };
    let fields = names.zip(&grid.columns).map(field).collect();
    Scan::new(vec![grid], fields)
}

/// The mean of neighbouring longitudes, which may jump as from 355 to 0. It is counted like the one at the block's middle.
fn mean_longitude(block: &[f64]) -> f64 {
    let mut turns = vec![0.0];
    for pair in block.windows(2) {
        turns.push(turns[turns.len() - 1] - ((pair[1] - pair[0]) / 360.0).round_ties_even());
    }
    let middle = turns[(block.len() - 1) / 2];
    block.iter().zip(&turns).map(|(label, own)| label + 360.0 * (own - middle)).sum::<f64>() / block.len() as f64
}

impl Scan {
    /// The scan's column `column` as an array whose dimensions are its first `rank` columns.
    ///
    /// Returns `None` unless the rows are all cells of a box, and each of those columns has a distinct value for each
    /// step of one axis.
    pub fn as_dense(&self, rank: usize, column: usize) -> Option<Dense> {
        let grid = self.grid().filter(|grid| grid.is_dense())?;
        let mut axes: Vec<Arrangement> = Vec::new();
        let mut dims = Vec::new();
        for (key, field) in self.outputs[..rank].iter().zip(self.schema.fields()) {
            let axis = grid.axis_of(key).filter(|&axis| axes.iter().all(|arranged| arranged.axis != axis))?;
            let selected = grid.boxes.steps(axis);
            let steps = match grid.as_index(key).zip(as_range(&selected)) {
                Some(((_, offset), range)) => Steps::From(offset.checked_add(range.start as i64)?),
                None if grid.can_list(axis) && are_distinct_along(grid, axis, &[key]) => {
                    Steps::Labels(grid.values_at(key, &selected).ok()?)
                }
                None => return None,
            };
            axes.push(Arrangement::of(axis));
            dims.push(Dim { name: field.name().clone(), steps });
        }

        let field = Arranging { grid, axes }.field(&self.outputs[column])?;
        Some(Dense { lake: grid.lake.clone(), field, dims })
    }
}

impl Dense {
    /// The values of a tensor. A sparse one has its fill value in the cells that are not set.
    pub fn of(stored: Stored) -> Dense {
        let tensor: &Tensor = stored.tensor();
        let dims = tensor.spec().dim_names().into_iter().map(Dim::indexed).collect();
        Dense { lake: tensor.lake().clone(), dims, field: Field::new(stored) }
    }

    /// An array of values that are in memory, in C order.
    pub fn holding(lake: &Lake, shape: &[u64], values: ArrayRef) -> Dense {
        let dims = (0..shape.len()).map(|axis| Dim::indexed(format!("d{axis}"))).collect();
        Dense { lake: lake.clone(), dims, field: Held::whole("constants", shape, values) }
    }

    /// A description of the array, for messages.
    pub fn name(&self) -> String {
        self.field.name()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[u64] {
        self.field.shape()
    }

    /// The type of its values.
    pub fn data_type(&self) -> DataType {
        self.field.data_type()
    }

    /// The tensor, if the array is a tensor that no operator has changed.
    pub fn as_stored(&self) -> Option<&Stored> {
        self.field.downcast()
    }

    /// A row for each cell, with its dimensions and `value`.
    pub fn scan(&self) -> Scan {
        let value = Column::Cells(Placed::on(self.field.clone(), 0..self.dims.len()));
        table(Grid::new(&self.lake, self.shape(), Vec::new()), &self.dims, "value", value)
    }

    fn with(&self, field: Field) -> Dense {
        Dense { field, ..self.clone() }
    }

    fn check_numbers(&self) -> Result<()> {
        match self.data_type() {
            data_type if data_type.is_numeric() || data_type == DataType::Boolean => Ok(()),
            data_type => fail!(Invalid, "it takes real numbers, and {} holds {data_type}", self.name()),
        }
    }

    fn check_each_axis<T>(&self, name: &str, numbers: &[T]) -> Result<()> {
        if numbers.len() != self.dims.len() {
            fail!(Invalid, "{name} needs a number for each of the {} axes, and has {}", self.dims.len(), numbers.len());
        }
        Ok(())
    }

    fn windows(&self, function: Aggregate, widths: &[i64], is_moving: bool, skips_nan: bool) -> Result<Windows> {
        self.check_numbers()?;
        self.check_each_axis(if is_moving { "widths" } else { "factors" }, widths)?;
        if widths.iter().any(|&width| width < 1) {
            fail!(Invalid, "a window must be at least 1 long on each axis, and not {widths:?}");
        }
        let widths = Vec::from_iter(widths.iter().map(|&width| width as u64));
        Windows::new(self.field.clone(), function, &widths, is_moving, skips_nan, room(&self.lake))
    }

    /// An aggregate of a centred window around each cell. A window is cut off at the ends of an axis.
    pub fn moving(&self, function: Aggregate, widths: &[i64], skips_nan: bool) -> Result<Dense> {
        Ok(self.with(Field::new(self.windows(function, widths, true, skips_nan)?)))
    }

    /// An aggregate of each block of cells. A block has the labels of its first cell.
    pub fn regrid(&self, function: Aggregate, factors: &[i64], skips_nan: bool) -> Result<Dense> {
        let windows = self.windows(function, factors, false, skips_nan)?;
        let steps = windows.steps.clone();
        let mut coarse = self.with(Field::new(windows));
        for (axis, dim) in coarse.dims.iter_mut().enumerate().filter(|(axis, _)| steps[*axis] > 1) {
            let firsts = Axis::new([Run { start: 0, count: coarse.field.shape()[axis], step: steps[axis] as i64 }]);
            dim.steps = match dim.steps {
                Steps::From(_) => Steps::From(0),
                Steps::Labels(_) => Steps::Labels(dim.column(axis).along(&firsts)?),
            };
        }
        Ok(coarse)
    }

    /// The result of [`Dense::regrid`] on `fine`, with the mean of each block's labels where those are numbers or times.
    /// `are_longitudes` has an entry for each axis.
    pub fn with_mean_labels(mut self, fine: &Dense, factors: &[i64], are_longitudes: &[bool]) -> Result<Dense> {
        for (axis, &factor) in factors.iter().enumerate().filter(|(_, factor)| **factor > 1) {
            let dim = &mut self.dims[axis];
            let Steps::Labels(labels) = &fine.dims[axis].steps else { continue };
            if labels.data_type().is_numeric() {
                let labels = filled(&numbers::<Float64Type>(labels)?, f64::NAN);
                let mean = |block: &[f64]| match are_longitudes[axis] {
                    true => mean_longitude(block),
                    false => block.iter().sum::<f64>() / block.len() as f64,
                };
                let means = labels.chunks(factor as usize).map(mean);
                dim.steps = Steps::Labels(Arc::new(Float64Array::from_iter_values(means)));
            } else if labels.data_type().is_temporal() {
                let ticks = numbers::<Int64Type>(labels)?;
                let mean = |block: &[i64]| {
                    (block.iter().map(|&tick| i128::from(tick)).sum::<i128>() / block.len() as i128) as i64
                };
                let means: ArrayRef =
                    Arc::new(Int64Array::from_iter_values(ticks.values().chunks(factor as usize).map(mean)));
                dim.steps = Steps::Labels(converted(&means, labels.data_type())?);
            }
        }
        Ok(self)
    }

    /// The weighted sum of each cell's neighbours. The weights have this shape, and lie on the last axes.
    pub fn stencil(&self, shape: &[u64], weights: Vec<f64>, edge: Edge) -> Result<Dense> {
        self.check_numbers()?;
        let Some(missing) = self.dims.len().checked_sub(shape.len()) else {
            fail!(Invalid, "the weights have {} axes, and the tensor only {}", shape.len(), self.dims.len())
        };
        let extent = [&vec![1; missing], shape].concat();
        Ok(self.with(Neighbours::stencil(self.field.clone(), extent, weights, edge, room(&self.lake))?))
    }

    /// Each cell moved to higher indices by these offsets.
    pub fn shift(&self, offsets: &[i64], edge: Edge) -> Result<Dense> {
        self.check_each_axis("offsets", offsets)?;
        Ok(self.with(Neighbours::shift(self.field.clone(), offsets, edge, room(&self.lake))?))
    }

    /// An aggregate of each cell and all before it along an axis. The result does not depend on the number of threads.
    pub fn running(&self, function: Aggregate, axis: usize) -> Result<Dense> {
        self.check_numbers()?;
        Ok(self.with(Frames::field(vec![self.field.clone()], function, axis, None, room(&self.lake))?))
    }

    /// Sums of products, with a row for each cell of the result.
    ///
    /// If an operand is sparse around zero, only the results other than zero have rows. In that case this returns
    /// `None` unless the other operands and the result fit the memory budget.
    pub fn einsum(formula: &Formula, operands: &[Dense]) -> Result<Option<Scan>> {
        operands.iter().try_for_each(Dense::check_numbers)?;
        let fields = Vec::from_iter(operands.iter().map(|operand| operand.field.clone()));
        formula.lengths(&fields)?;
        let lake = &operands[0].lake;
        let result = |field| Dense {
            lake: lake.clone(),
            field,
            dims: formula.output.iter().copied().map(Dim::indexed).collect(),
        };
        if !operands.iter().any(|operand| operand.as_stored().is_some_and(Stored::is_sparse_around_zero)) {
            return Ok(Some(result(Contraction::field(formula, &fields, room(lake))?).scan()));
        }

        let Some(product) = SparseProduct::field(formula, &fields, lake)?.map(result) else { return Ok(None) };
        if product.dims.is_empty() {
            return Ok(Some(product.scan()));
        }
        let zero = Function::Cast(product.data_type()).of([Expr::integer(0)]);
        let is_not_zero = Function::Compare(Comparison::Unequal).of([Expr::Column(product.dims.len()), zero]);
        product.scan().filter(&is_not_zero).map(Some)
    }

    /// A row for each vector along the last axis, with the other dimensions and the vector's number as `position`.
    pub fn vectors(&self) -> Result<Scan> {
        let leading = &self.shape()[..self.dims.len().saturating_sub(1)];
        let Some(position) = Column::position(leading) else { fail!(Limit, "{} has too many vectors", self.name()) };
        Ok(table(Grid::new(&self.lake, leading, Vec::new()), &self.dims[..leading.len()], "position", position))
    }

    /// The `count` vectors along the last axis that are most like a given one, best first. A row has the vector's other
    /// dimensions and its `score`.
    ///
    /// If `given` is a list of vectors, the first column is `query`, which says what given vector a row belongs to.
    /// `among` has the sorted [positions](Dense::vectors) of the only vectors that may be found.
    pub fn nearest(&self, given: &Dense, count: usize, metric: Metric, among: Option<Arc<[u64]>>) -> Result<Scan> {
        self.check_numbers()?;
        given.check_numbers()?;
        let (&[width] | &[_, width]) = given.shape() else {
            fail!(Invalid, "it takes one vector or a list of them, and not the shape {:?}", given.shape())
        };
        if self.shape().last() != Some(&width) || width == 0 {
            fail!(
                Invalid,
                "the vector has {width} numbers, which is not the last length of the shape {:?}",
                self.shape()
            );
        }

        let search = Nearest { field: self.field.clone(), vectors: given.field.clone(), metric, count, among };
        let query = given.dims[..given.dims.len() - 1]
            .iter()
            .map(|dim| Dim { name: "query".to_owned(), steps: dim.steps.clone() });
        let dims = Vec::from_iter(query.chain(self.dims[..self.dims.len() - 1].iter().cloned()));
        let grid = Grid::new(&self.lake, &search.shape(), Vec::new());
        let grid = Grid { listing: Listing::Nearest(search), ..grid };
        Ok(table(grid, &dims, "score", Column::Listed(0, DataType::Float64)))
    }
}
