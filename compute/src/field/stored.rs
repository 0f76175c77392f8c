//! A tensor as a field: a dense array of values that can be read in parts.
//!
//! The tensor's coding, such as CF packing, turns the stored cells into values. A cell is set if it differs from the
//! fill value.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_core::{Cells, Chunk, ChunkInfo, Kind, Region, Result, Selection, Tensor};
use ndlake_dataset::{Coding, Summary, Variable};
use serde::{Deserialize, Serialize};

use super::operator::{Field, Operator, offset_in, plain_chunks};
use super::points::Points;
use crate::arrays::{converted, taken};
use crate::context::Context;
use crate::wire;

/// A tensor at one version, with the way in which its cells are read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stored {
    #[serde(with = "wire::tensor")]
    tensor: Tensor,
    coding: Arc<Coding>,
    #[serde(with = "wire::data_type")]
    data_type: DataType,
    /// Whether `cast_to` has changed the type. The statistics of a chunk are then not used.
    is_cast: bool,
}

impl Stored {
    /// The values that the cells stand for under a coding of their dtype.
    pub fn new(tensor: Tensor, coding: Coding) -> Self {
        Stored { tensor, data_type: coding.arrow_type(), coding: Arc::new(coding), is_cast: false }
    }

    /// The cells as they are stored.
    pub fn raw(tensor: Tensor) -> Self {
        let coding = Coding::plain(tensor.dtype());
        Stored::new(tensor, coding)
    }

    /// The values that the cells stand for. If the tensor's attributes say how to decode them, NaN is NULL.
    pub fn values(tensor: Tensor) -> Self {
        let coding = Variable::alone(&tensor).coding();
        Stored::new(tensor, if coding.is_identity() { coding } else { coding.with_nan_missing() })
    }

    /// The values of a variable of a group, where NaN is always NULL.
    pub fn variable(tensor: Tensor, variable: &Variable) -> Self {
        Stored::new(tensor, variable.coding().with_nan_missing())
    }

    /// Casts the values to another type as they are read.
    pub fn cast_to(self, data_type: &DataType) -> Self {
        Stored { is_cast: self.is_cast || self.data_type != *data_type, data_type: data_type.clone(), ..self }
    }

    /// The tensor.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// How the stored cells stand for values.
    pub fn coding(&self) -> &Coding {
        &self.coding
    }

    /// The type of its values.
    pub fn value_type(&self) -> &DataType {
        &self.data_type
    }

    /// Whether a value can be NULL.
    pub fn may_be_null(&self) -> bool {
        !self.coding.is_identity() || self.tensor.dtype().kind() == Kind::Time
    }

    /// Whether the tensor's table has no rows for the cells that hold the fill value, and those cells stand for zero.
    pub fn is_sparse_around_zero(&self) -> bool {
        let spec = self.tensor.spec();
        !spec.is_dense() && self.coding.is_identity() && spec.fill.iter().all(|&byte| byte == 0)
    }

    /// Whether both read the same values from the same version of one tensor.
    pub(crate) fn is_same(&self, other: &Stored) -> bool {
        self.tensor.lake().location() == other.tensor.lake().location()
            && self.name() == other.name()
            && self.data_type == other.data_type
            && self.coding.reads_like(&other.coding)
    }

    /// Turns stored cells into values.
    pub(crate) fn decode(&self, cells: Vec<u8>) -> Result<ArrayRef> {
        let values = self.coding.to_arrow(cells)?;
        if !self.is_cast {
            return Ok(values);
        }
        converted(&values, &self.data_type)
            .map_err(|error| error.about(format_args!("tensor {:?}", self.tensor.name())))
    }

    /// What is known of a chunk's values without reading it.
    pub(crate) fn summary(&self, chunk: &ChunkInfo) -> Option<Summary> {
        self.coding.summary(&chunk.stats().filter(|_| !self.is_cast)?)
    }

    /// The cells of a chunk that differ from the fill value.
    pub(crate) fn set_cells(&self, chunk: Chunk, region: &Region) -> Cells {
        let dense = match chunk {
            Chunk::Sparse(cells) => return cells,
            Chunk::Dense(cells) => cells,
        };
        let spec = self.tensor.spec();
        let mut cells = Cells::new(spec.dtype, spec.shape.len());
        let mut point = region.origin.clone();
        for (index, cell) in (0..).zip(spec.dtype.split(&dense)).filter(|(_, cell)| *cell != spec.fill) {
            region.point_at(index, &mut point);
            cells.push(&point, cell);
        }
        cells
    }
}

/// A sparse tensor with NULL in the cells that are not set. A join reads it at the set cells of another tensor.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SetCells(pub Stored);

impl Operator for SetCells {
    fn name(&self) -> String {
        self.0.name()
    }

    fn shape(&self) -> &[u64] {
        self.0.shape()
    }

    fn data_type(&self) -> DataType {
        self.0.data_type()
    }

    fn chunks(&self) -> Vec<u64> {
        self.0.chunks()
    }

    fn prepared(&self, _: &Context) -> Result<Field> {
        Ok(Field::new(self.clone()))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        let cells = self.0.tensor.read_cells(selection)?;
        let all = Region::whole(&selection.counts());
        let mut places = vec![None; all.volume() as usize];
        for (number, (position, _)) in (0..).zip(cells.iter()) {
            places[offset_in(&all, position) as usize] = Some(number);
        }
        taken(&self.0.decode(cells.values().to_vec())?, places)
    }

    fn read_at(&self, points: &Points) -> Result<ArrayRef> {
        let Some(region) = points.bounds() else { return self.0.decode(Vec::new()) };
        let cells = self.0.tensor.read_cells(&Selection::of_region(&region))?;
        let numbers: HashMap<&[u64], u64> = cells.iter().map(|(position, _)| position).zip(0..).collect();
        let mut position = vec![0; points.rank];
        let places = points.iter().map(|point| {
            for (axis, step) in position.iter_mut().enumerate() {
                *step = point[axis] - region.origin[axis];
            }
            numbers.get(&position[..]).copied()
        });
        taken(&self.0.decode(cells.values().to_vec())?, places)
    }

    fn inputs(&self) -> Vec<Field> {
        vec![Field::new(self.0.clone())]
    }
}

impl Operator for Stored {
    fn name(&self) -> String {
        format!("{:?} at version {}", self.tensor.name(), self.tensor.version())
    }

    fn shape(&self) -> &[u64] {
        self.tensor.shape()
    }

    fn data_type(&self) -> DataType {
        self.data_type.clone()
    }

    fn chunks(&self) -> Vec<u64> {
        let layout = &self.tensor.spec().layout;
        layout.chunks().filter(|_| !layout.is_sparse()).map_or_else(|| plain_chunks(self.shape()), <[u64]>::to_vec)
    }

    fn cell_bytes(&self) -> u64 {
        self.tensor.spec().cell_bytes()
    }

    fn prepared(&self, _: &Context) -> Result<Field> {
        Ok(Field::new(self.clone()))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        self.decode(self.tensor.read(selection)?)
    }
}
