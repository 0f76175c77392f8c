//! What an operator works on: a tensor, another operator's result, or a query that has a value for each cell.

use arrow::array::Array;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, new_null_array};
use arrow::buffer::NullBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::logical_expr::LogicalPlan;
use ndlake_core::{Region, Selection, Snapshot, Tensor, fail};

use super::arguments::Arguments;
use crate::exec::{LakeResult, Provider, invalid};
use crate::grid::fetch::listed;
use crate::grid::field::{Field, Stored};
use crate::grid::table::{Column, GridTable};
use crate::rules::dense::Dense;

pub(super) struct Operand {
    pub field: Arc<dyn Field>,
    pub dims: Vec<(String, Column)>,
    pub is_dataset: bool,
    /// If it was given by name.
    pub tensor: Option<Tensor>,
}

/// What lies beyond the ends of an axis.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Edge {
    Null,
    Zero,
    Nearest,
    Wrap,
}

impl Edge {
    pub fn of(args: &mut Arguments, default: Edge) -> LakeResult<Edge> {
        Ok(match args.option::<String>("edge")?.map(|name| name.to_lowercase()).as_deref() {
            None => default,
            Some("null") => Edge::Null,
            Some("zero") => Edge::Zero,
            Some("nearest") => Edge::Nearest,
            Some("wrap") => Edge::Wrap,
            Some(other) => fail!(Invalid, "unknown edge {other:?}; use null, zero, nearest or wrap"),
        })
    }
}

/// The cells of a box. Those beyond the shape are
/// NULL, also for [`Edge::Zero`].
pub(super) fn padded(field: &dyn Field, corner: &[i128], extent: &[u64], edge: Edge) -> LakeResult<ArrayRef> {
    let shape = field.shape();
    if (0..shape.len()).all(|axis| corner[axis] >= 0 && corner[axis] + i128::from(extent[axis]) <= shape[axis].into()) {
        let origin = corner.iter().map(|&at| at as u64).collect();
        return field.read(&Selection::of_region(&Region { origin, extent: extent.to_vec() }));
    }
    if shape.contains(&0) {
        return Ok(new_null_array(&field.data_type(), ndlake_array::volume(extent) as usize));
    }
    let along = |axis: usize| {
        let len = i128::from(shape[axis]);
        let inside = |at: i128| match edge {
            Edge::Nearest => Some(at.clamp(0, len - 1) as u64),
            Edge::Wrap => Some(at.rem_euclid(len) as u64),
            _ => (0..len).contains(&at).then_some(at as u64),
        };
        (axis, (corner[axis]..).take(extent[axis] as usize).map(inside).collect())
    };
    listed(field, extent, &Vec::from_iter((0..shape.len()).map(along)))
}

pub(super) fn converted(values: &ArrayRef, to: &DataType) -> LakeResult<ArrayRef> {
    cast_with_options(values, to, &CastOptions { safe: false, ..Default::default() }).map_err(invalid)
}

/// As doubles, and with `skips_nan` as NULL where they are NaN.
pub(super) fn doubles(values: &ArrayRef, skips_nan: bool) -> LakeResult<Float64Array> {
    let values = crate::grid::kernels::widened(values).map_or_else(|| converted(values, &DataType::Float64), Ok)?;
    let values = values.as_primitive::<Float64Type>();
    let are_numbers = skips_nan.then(|| NullBuffer::from_iter(values.values().iter().map(|value| !value.is_nan())));
    Ok(Float64Array::new(values.values().clone(), NullBuffer::union(values.nulls(), are_numbers.as_ref())))
}

impl Operand {
    /// The next argument, which must hold real numbers unless `takes_any`.
    pub fn next(snapshot: &Snapshot, args: &mut Arguments, takes_any: bool) -> LakeResult<Operand> {
        let operand = match args.table() {
            Some(plan) => Operand::of_query(plan)?,
            None => {
                let tensor = snapshot.tensor(&args.required("tensor")?)?;
                let dims =
                    tensor.spec().dim_names().into_iter().zip((0..).map(|axis| Column::Index(axis, 0))).collect();
                let coding = ndlake_dataset::Variable::alone(&tensor).coding();
                Operand {
                    field: Stored::decoded(tensor.clone(), coding)?,
                    dims,
                    is_dataset: false,
                    tensor: Some(tensor),
                }
            }
        };
        match operand.field.data_type() {
            own if takes_any || own.is_numeric() || own == DataType::Boolean => Ok(operand),
            own => fail!(Invalid, "it takes real numbers, and {} holds {own}", operand.field.name()),
        }
    }

    fn of_query(plan: LogicalPlan) -> LakeResult<Operand> {
        let Some(dense) = Dense::of(&crate::rules::optimised(plan)?) else {
            fail!(
                Invalid,
                "a query as an operand must give each dimension of dense tensors and then one value, with no filter on values; store it with CREATE TABLE first"
            )
        };
        let column = |(axis, dim): (usize, crate::rules::dense::Dim)| {
            (
                dim.name,
                dim.labels
                    .map_or(Column::Index(axis, dim.first as i64), |labels| Column::Labels(axis, labels, dim.source)),
            )
        };
        Ok(Operand {
            field: dense.field,
            dims: dense.dims.into_iter().enumerate().map(column).collect(),
            is_dataset: dense.is_dataset,
            tensor: None,
        })
    }

    /// One number for each axis.
    pub fn per_axis(&self, args: &mut Arguments, name: &str) -> LakeResult<Vec<i64>> {
        let numbers: Vec<i64> = args.numbers(name)?.1;
        if numbers.len() != self.dims.len() {
            fail!(Invalid, "{name} needs a number for each of the {} axes, and has {}", self.dims.len(), numbers.len());
        }
        Ok(numbers)
    }

    /// `field` over this one's dimensions.
    pub fn table(&self, snapshot: &Snapshot, field: impl Field + 'static) -> Provider {
        Arc::new(GridTable {
            is_dataset: self.is_dataset,
            ..GridTable::of(snapshot.lake(), &self.dims, Arc::new(field))
        })
    }
}

/// Boxes of a result whose inputs fit `most` cells and are not mostly halo.
pub(super) fn chunks_with_halo(field: &dyn Field, steps: &[u64], halos: &[u64], most: u64) -> LakeResult<Vec<u64>> {
    let (shape, grid) = (field.shape(), field.chunks());
    let wanted = Vec::from_iter(
        (0..shape.len())
            .map(|axis| halos[axis].saturating_mul(4).max(1).next_multiple_of(grid[axis]).min(shape[axis].max(1))),
    );
    let wide = ndlake_array::chunking::slab(&wanted, shape, most / 4 / ndlake_array::volume(&wanted).max(1));
    let mut chunks =
        Vec::from_iter((0..shape.len()).map(|axis| wide[axis].min(shape[axis].max(1)).div_ceil(steps[axis])));
    let input = |chunks: &[u64], axis: usize| chunks[axis].saturating_mul(steps[axis]).saturating_add(halos[axis]);
    while (0..shape.len()).map(|axis| input(&chunks, axis)).fold(1, u64::saturating_mul) > most {
        let Some(axis) = (0..shape.len())
            .filter(|&axis| chunks[axis] > 1)
            .max_by_key(|&axis| chunks[axis] * steps[axis] / (halos[axis] + 1))
        else {
            fail!(Limit, "one window has more than the {most} cells that the memory budget allows")
        };
        chunks[axis] = chunks[axis].div_ceil(2);
    }
    Ok(chunks)
}

/// The cells that an operator may hold in one buffer.
pub(super) fn room(snapshot: &Snapshot) -> u64 {
    (snapshot.lake().options().memory_budget as u64 / 64 / crate::exec::threads() as u64).min(1 << 22)
}
