//! Reads a field along the axes of a grid, which need not be its own: transposed, repeated, shifted or looked up.
//!
//! A field is a dense array that can be read in parts, and a grid is a table with a row for each cell of a shape. A
//! step is an index along one axis. An axis of the field follows an axis of the grid if its step is a function of the
//! step on that axis.

use arrow::array::{ArrayRef, new_null_array};
use arrow::datatypes::DataType;
use ndlake_array::lanes::Lane;
use ndlake_array::{c_strides, volume};
use ndlake_core::{Axis, Result, Run, Selection};
use serde::{Deserialize, Serialize};

use super::along::Along;
use super::operator::{Field, Input, Operator, Reach};
use super::points::Points;
use super::uses::Uses;
use crate::arrays::{lanes_of, picked, strided, taken};
use crate::boxes::{Ranges, axis_of, steps_of};
use crate::context::Context;

/// A field among the axes of a grid. The field is repeated along the grid axes that none of its own axes follows.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub field: Field,
    /// For each axis of the field, how its step follows from a cell of the grid.
    pub axes: Vec<Along>,
}

impl Placed {
    /// Places each axis of the field on the given axis of the grid, step for step.
    pub fn on(field: Field, axes: impl IntoIterator<Item = usize>) -> Self {
        Placed { field, axes: axes.into_iter().map(Along::same).collect() }
    }

    /// Whether the field's axes are exactly those of a grid of this rank, in order and unshifted.
    pub fn is_straight(&self, rank: usize) -> bool {
        self.axes.iter().cloned().eq((0..rank).map(Along::same))
    }

    pub fn prepared(&self, context: &Context) -> Result<Placed> {
        Ok(Placed { field: self.field.prepared(context)?, axes: self.axes.clone() })
    }

    /// The field as an input of the grid's cells.
    pub fn input(&self) -> Input {
        Input { field: self.field.clone(), axes: self.axes.iter().map(Uses::of).collect() }
    }

    /// For each axis of a grid, how many steps share a chunk of the field; `None` where the field is repeated.
    pub fn chunks(&self, shape: &[u64]) -> Vec<Option<u64>> {
        let mut chunks = vec![None::<u64>; shape.len()];
        for (along, len) in self.axes.iter().zip(self.field.chunks()) {
            if let Some(axis) = along.axis() {
                chunks[axis] = Some(len.saturating_mul(chunks[axis].unwrap_or(1)).clamp(1, shape[axis].max(1)));
            }
        }
        chunks
    }

    /// Translates a selection of the grid into one of the field. Returns `None` if an axis is looked up, or if two axes
    /// of the field follow the same axis of the grid.
    pub fn field_selection(&self, selection: &Selection) -> Option<Selection> {
        let field_axis = |(index, along): (usize, &Along)| match *along {
            Along::Fixed(step) => Some(Axis::range(step..step + 1)),
            Along::Shift { axis, by } if self.axes[..index].iter().all(|earlier| earlier.axis() != Some(axis)) => {
                Some(Axis::new(
                    selection.axes()[axis].runs().map(|run| Run { start: run.start.wrapping_add_signed(by), ..run }),
                ))
            }
            _ => None,
        };
        self.axes.iter().enumerate().map(field_axis).collect::<Option<_>>().map(Selection::from_axes)
    }

    /// A value for each cell of the grid's `selection`, in C order.
    pub fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        let Some(field_selection) = self.field_selection(selection) else { return self.look_up(selection) };
        let field_strides = c_strides(&field_selection.counts(), 1);
        let stride = |axis| {
            let follower = self.axes.iter().position(|along| along.axis() == Some(axis));
            follower.map_or(0, |field_axis| field_strides[field_axis])
        };
        let strides = Vec::from_iter((0..selection.axes().len()).map(stride));
        strided(&self.field.read(&field_selection)?, &strides, &selection.counts())
    }

    /// The general case of [`Placed::read`]: reads each wanted step of the field once, and copies the cells to their
    /// places. A cell of the grid that has none in the field is NULL.
    fn look_up(&self, selection: &Selection) -> Result<ArrayRef> {
        let counts = selection.counts();
        let wanted = |along: &Along| match along.axis() {
            Some(axis) => steps_of(&selection.axes()[axis]).map(|step| along.at(step)).collect(),
            None => vec![along.at(0)],
        };
        let wanted: Vec<Vec<Option<u64>>> = self.axes.iter().map(wanted).collect();
        let field_selection =
            Selection::from_axes(wanted.iter().map(|steps| axis_of(steps.iter().flatten().copied())).collect());
        if field_selection.volume() == 0 {
            return Ok(new_null_array(&self.field.data_type(), volume(&counts) as usize));
        }

        let distinct = Vec::from_iter(field_selection.axes().iter().map(|axis| Vec::from_iter(steps_of(axis))));
        let field_strides = c_strides(&field_selection.counts(), 1);
        let strides = c_strides(&counts, 1);
        let lanes = |axis: usize| {
            let followers =
                Vec::from_iter((0..self.axes.len()).filter(|&field_axis| self.axes[field_axis].axis() == Some(axis)));
            if followers.is_empty() {
                return vec![Lane::along(0, strides[axis], counts[axis])];
            }
            let offset = |position: usize| {
                let part = |&field_axis: &usize| {
                    let index = distinct[field_axis].binary_search(&wanted[field_axis][position]?).ok()?;
                    Some(index as i64 * field_strides[field_axis])
                };
                followers.iter().map(part).sum()
            };
            lanes_of((0..counts[axis] as usize).map(offset), strides[axis])
        };
        picked(&self.field.read(&field_selection)?, (0..counts.len()).map(lanes).collect(), volume(&counts) as usize)
    }

    /// A value for each of some cells of the grid.
    pub fn read_at(&self, points: &Points) -> Result<ArrayRef> {
        let mut field_points = Points::new(self.axes.len());
        let mut places = Vec::with_capacity(points.len);
        let mut field_point = Vec::new();
        for point in points.iter() {
            field_point.clear();
            field_point
                .extend(self.axes.iter().map_while(|along| along.at(along.axis().map_or(0, |axis| point[axis]))));
            let is_there = field_point.len() == self.axes.len();
            places.push(is_there.then_some(field_points.len as u64));
            if is_there {
                field_points.push(&field_point);
            }
        }
        let values = self.field.read_at(&field_points)?;
        if field_points.len == points.len { Ok(values) } else { taken(&values, places) }
    }
}

/// A placed field as a field of the grid's shape.
#[derive(Serialize, Deserialize)]
pub(crate) struct Arranged {
    cells: Placed,
    shape: Vec<u64>,
}

impl Arranged {
    pub fn field(cells: Placed, shape: &[u64]) -> Field {
        if cells.is_straight(shape.len()) && cells.field.shape() == shape {
            return cells.field;
        }
        Field::new(Arranged { cells, shape: shape.to_vec() })
    }
}

impl Operator for Arranged {
    fn name(&self) -> String {
        self.cells.field.name()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        self.cells.field.data_type()
    }

    fn chunks(&self) -> Vec<u64> {
        self.cells.chunks(&self.shape).into_iter().map(|len| len.unwrap_or(1)).collect()
    }

    fn cell_bytes(&self) -> u64 {
        self.cells.field.cell_bytes()
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        Ok(Arranged::field(self.cells.prepared(context)?, &self.shape))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        self.cells.read(selection)
    }

    fn reach(&self) -> Option<Reach> {
        Some(Reach::new(&(), vec![self.cells.input()]))
    }

    fn narrowed(&self, wanted: &[Ranges]) -> Option<Field> {
        let cells = Placed { field: self.cells.input().narrowed(wanted), axes: self.cells.axes.clone() };
        Some(Arranged::field(cells, &self.shape))
    }
}
