//! The columns of a grid, which is a table with a row for each cell of a shape. A step is an index along one axis.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use ndlake_array::c_strides;
use ndlake_array::lanes::Lane;
use ndlake_core::{Axis, Result, Selection, fail};
use serde::{Deserialize, Serialize};

use super::block::Place;
use crate::arrays::{picked, repeated, strided, taken};
use crate::boxes::steps_of;
use crate::field::{Along, Placed};
use crate::wire;

/// Where the value of a column comes from, for each cell of the grid.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Column {
    /// The step along an axis, plus `offset`.
    Index { axis: usize, offset: i64 },
    /// A value for each step of an axis.
    Labels {
        axis: usize,
        #[serde(with = "wire::array")]
        values: ArrayRef,
    },
    /// The same value in every row, as an array of length 1.
    Constant(#[serde(with = "wire::array")] ArrayRef),
    /// The values of a field, such as a tensor.
    Cells(Placed),
    /// One of the arrays that the source of the rows gives along with them, by its number. An example is the values of
    /// a sparse tensor, which are read together with their coordinates.
    Listed(usize, #[serde(with = "wire::data_type")] DataType),
    /// The sum of each step times its axis's stride.
    Position(Vec<i64>),
}

/// The values of [`Column::Position`] for the selected cells, in C order.
fn positions(selection: &Selection, strides: &[i64]) -> ArrayRef {
    let mut all = vec![0];
    for (axis, &stride) in selection.axes().iter().zip(strides) {
        let offsets = Vec::from_iter(steps_of(axis).map(|step| step as i64 * stride));
        let mut longer = Vec::with_capacity(all.len() * offsets.len());
        for outer in &all {
            longer.extend(offsets.iter().map(|offset| outer + offset));
        }
        all = longer;
    }
    Arc::new(Int64Array::from(all))
}

impl Column {
    pub fn index(axis: usize) -> Column {
        Column::Index { axis, offset: 0 }
    }

    pub fn null(data_type: &DataType) -> Column {
        Column::Constant(arrow::array::new_null_array(data_type, 1))
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Column::Index { .. } | Column::Position(_) => DataType::Int64,
            Column::Labels { values, .. } | Column::Constant(values) => values.data_type().clone(),
            Column::Cells(placed) => placed.field.data_type(),
            Column::Listed(_, data_type) => data_type.clone(),
        }
    }

    /// The axis of a column of indices or labels.
    pub fn axis(&self) -> Option<usize> {
        if let Column::Index { axis, .. } | Column::Labels { axis, .. } = self { Some(*axis) } else { None }
    }

    /// Whether the column's value may change along `axis`.
    pub fn follows(&self, axis: usize) -> bool {
        match self {
            Column::Index { .. } | Column::Labels { .. } | Column::Constant(_) => self.axis() == Some(axis),
            Column::Cells(placed) => placed.axes.iter().any(|along| along.axis() == Some(axis)),
            Column::Listed(..) | Column::Position(_) => true,
        }
    }

    /// The values of a column of indices or labels at some steps of its axis.
    pub fn along(&self, steps: &Axis) -> Result<ArrayRef> {
        match self {
            Column::Labels { values, .. } => {
                let mut lanes = Vec::new();
                let mut to = 0;
                for run in steps.runs() {
                    lanes.push(Lane { from: run.start as i64, to, ..Lane::along(run.step, 1, run.count) });
                    to += run.count as i64;
                }
                picked(values, vec![lanes], steps.len() as usize)
            }
            Column::Index { offset, .. } => Ok(Arc::new(Int64Array::from_iter_values(
                steps_of(steps).map(|step| (step as i64).wrapping_add(*offset)),
            ))),
            _ => fail!(Invalid, "a column depends on more than one axis"),
        }
    }

    /// The value for each row at `place`. `listed` has the arrays that came with those rows.
    pub fn read(&self, place: &Place, listed: &[ArrayRef]) -> Result<ArrayRef> {
        match (self, place) {
            (Column::Constant(value), _) => repeated(value, place.len()),
            (Column::Listed(number, _), _) => Ok(listed[*number].clone()),
            (Column::Cells(placed), Place::Box(selection)) => placed.read(selection),
            (Column::Cells(placed), Place::Points(points)) => placed.read_at(points),
            (Column::Position(strides), Place::Box(selection)) => Ok(positions(selection, strides)),
            (Column::Position(strides), Place::Points(points)) => {
                let position =
                    |point: &[u64]| point.iter().zip(strides).map(|(&step, stride)| step as i64 * stride).sum::<i64>();
                Ok(Arc::new(Int64Array::from_iter_values(points.iter().map(position))))
            }
            (Column::Index { axis, .. } | Column::Labels { axis, .. }, Place::Box(selection)) => {
                let strides = Vec::from_iter((0..selection.axes().len()).map(|other| i64::from(other == *axis)));
                strided(&self.along(&selection.axes()[*axis])?, &strides, &selection.counts())
            }
            (Column::Index { axis, offset }, Place::Points(points)) => Ok(Arc::new(Int64Array::from_iter_values(
                points.along(*axis).map(|step| (step as i64).wrapping_add(*offset)),
            ))),
            (Column::Labels { axis, values }, Place::Points(points)) => taken(values, points.along(*axis).map(Some)),
        }
    }

    /// A column with each cell's number in C order, or `None` if the shape has too many cells.
    pub fn position(shape: &[u64]) -> Option<Column> {
        (ndlake_array::volume(shape) < 1 << 62).then(|| Column::Position(c_strides(shape, 1)))
    }

    /// The same column in a new grid of shape `shape`. `outer` says how each axis of the present grid follows the new
    /// one. Returns `None` if the column cannot be expressed there.
    pub fn through(&self, outer: &[Along], shape: &[u64]) -> Option<Column> {
        let along = match self {
            Column::Constant(_) => return Some(self.clone()),
            Column::Listed(..) | Column::Position(_) => return None,
            Column::Cells(Placed { field, axes }) => {
                let axes = axes.iter().map(|along| along.through(outer, shape)).collect::<Option<_>>()?;
                return Some(Column::Cells(Placed { field: field.clone(), axes }));
            }
            Column::Index { axis, .. } | Column::Labels { axis, .. } => &outer[*axis],
        };

        let steps = || (0..along.axis().map_or(1, |axis| shape[axis])).map(|step| along.at(step));
        let values = match (self, along) {
            (Column::Index { offset, .. }, &Along::Shift { axis, by }) => {
                return Some(Column::Index { axis, offset: offset.checked_add(by)? });
            }
            (Column::Index { offset, .. }, _) => {
                Arc::new(Int64Array::from_iter(steps().map(|step| Some(step? as i64 + offset))))
            }
            (Column::Labels { values, .. }, _) => {
                taken(values, steps().map(|step| step.filter(|&step| step < values.len() as u64))).ok()?
            }
            _ => return None,
        };
        Some(along.axis().map_or(Column::Constant(values.clone()), |axis| Column::Labels { axis, values }))
    }
}
