//! Stencils and shifts: each cell from its neighbours at fixed offsets.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, Int64Array, Scalar};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, Float64Type};
use ndlake_array::kernels::vectorised;
use ndlake_array::lanes::{self, Lane};
use ndlake_array::{Error, c_strides, volume};
use ndlake_core::{Region, Result, Selection};
use serde::{Deserialize, Serialize};

use super::halo::{Edge, chunks_with_halo, padded};
use crate::arrays::{converted, numbers, strided};
use crate::boxes::Ranges;
use crate::context::Context;
use crate::field::{Beyond, Field, Input, Operator, Reach, SlidingWindow, Uses, by_boxes};

/// A field in which each cell is a weighted sum of a box of the input's cells, or one of them moved.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Neighbours {
    input: Field,
    edge: Edge,
    /// Where the box of a cell's neighbours begins, counted from the cell.
    corner: Vec<i128>,
    /// The extent of that box.
    extent: Vec<u64>,
    /// The weight of each neighbour in C order. A shift has no weights, and keeps the input's type.
    weights: Option<Vec<f64>>,
    chunks: Vec<u64>,
}

impl Neighbours {
    /// A weighted sum. `weights` has the shape `extent`, and is centred on the cell.
    pub fn stencil(input: Field, extent: Vec<u64>, weights: Vec<f64>, edge: Edge, room: u64) -> Result<Field> {
        let halos = Vec::from_iter(extent.iter().map(|width| width - 1));
        let chunks = chunks_with_halo(&input, &vec![1; extent.len()], &halos, room)?;
        let corner = extent.iter().map(|width| -i128::from(width / 2)).collect();
        Ok(Field::new(Neighbours { input, edge, corner, extent, weights: Some(weights), chunks }))
    }

    /// Moves each cell to higher indices by `offsets`.
    pub fn shift(input: Field, offsets: &[i64], edge: Edge, room: u64) -> Result<Field> {
        let extent = vec![1; offsets.len()];
        let chunks = chunks_with_halo(&input, &extent, &vec![0; offsets.len()], room)?;
        let corner = offsets.iter().map(|&by| -i128::from(by)).collect();
        Ok(Field::new(Neighbours { input, edge, corner, extent, weights: None, chunks }))
    }

    /// Which cells of a box lie beyond the shape.
    fn beyond(&self, corner: &[i128], extent: &[u64]) -> BooleanBuffer {
        let strides = c_strides(extent, 1);
        let inside = |axis: usize| {
            let clamped = |at: i128| (at - corner[axis]).clamp(0, extent[axis].into()) as i64;
            let first = clamped(0);
            let end = clamped(self.shape()[axis].into());
            vec![Lane { to: first * strides[axis], ..Lane::along(strides[axis], strides[axis], (end - first) as u64) }]
        };
        let mut is_beyond = vec![true; volume(extent) as usize];
        lanes::walk((0..extent.len()).map(inside).collect(), 0, 0, &mut |lane| {
            lane.steps().for_each(|(_, to)| is_beyond[to] = false)
        });
        BooleanBuffer::collect_bool(is_beyond.len(), |at| is_beyond[at])
    }

    /// The weighted sums in a box that has been padded to hold all neighbours. `cells` is that box in C order, with
    /// these `strides`. Each sum is at the offset of its first neighbour. The offsets that start no whole set of
    /// neighbours hold garbage, which the caller skips.
    fn weighted(&self, cells: &Float64Array, strides: &[i64], weights: &[f64]) -> ArrayRef {
        const BLOCK: usize = 2048;
        let mut point = self.extent.clone();
        let mut offset = |index: u64| {
            Region::whole(&self.extent).point_at(index, &mut point);
            point.iter().zip(strides).map(|(&at, &stride)| at as usize * stride as usize).sum::<usize>()
        };
        let len = cells.len() - offset(weights.len() as u64 - 1);
        let used = (0..).zip(weights).filter(|(_, weight)| **weight != 0.0);
        let terms = Vec::from_iter(used.map(|(index, &weight)| (offset(index), weight)));

        let mut sums = vec![0.0; len];
        vectorised(
            #[inline(always)]
            || {
                for (start, block) in (0..).step_by(BLOCK).zip(sums.chunks_mut(BLOCK)) {
                    for &(offset, weight) in &terms {
                        let neighbours = &cells.values()[start + offset..];
                        block.iter_mut().zip(neighbours).for_each(|(sum, cell)| *sum += weight * cell);
                    }
                }
            },
        );

        let nulls = terms.iter().fold(None, |all, &(offset, _)| {
            NullBuffer::union(all.as_ref(), cells.nulls().map(|known| known.slice(offset, len)).as_ref())
        });
        Arc::new(Float64Array::new(sums.into(), nulls))
    }

    fn compute(&self, region: &Region) -> Result<ArrayRef> {
        let corner = Vec::from_iter(region.origin.iter().zip(&self.corner).map(|(&at, by)| i128::from(at) + by));
        let extent = Vec::from_iter(region.extent.iter().zip(&self.extent).map(|(len, width)| len + width - 1));
        let mut cells = padded(&self.input, &corner, &extent, self.edge)?;
        if self.edge == Edge::Zero && cells.null_count() > 0 {
            let zero = Scalar::new(converted(&(Arc::new(Int64Array::from(vec![0])) as ArrayRef), cells.data_type())?);
            cells = arrow::compute::kernels::zip::zip(&self.beyond(&corner, &extent).into(), &zero, &cells)
                .map_err(Error::invalid)?;
        }

        let Some(weights) = &self.weights else { return Ok(cells) };
        let strides = c_strides(&extent, 1);
        strided(&self.weighted(&numbers::<Float64Type>(&cells)?, &strides, weights), &strides, &region.extent)
    }

    fn used_input(&self) -> Input {
        let beyond = match self.edge {
            Edge::Null | Edge::Zero => Beyond::Nothing,
            Edge::Nearest => Beyond::Nearest,
            Edge::Wrap => Beyond::Wrap,
        };
        let uses = |axis: usize| Uses::Sliding {
            axis,
            window: SlidingWindow { stride: 1, first: self.corner[axis], width: self.extent[axis], beyond },
        };
        Input { field: self.input.clone(), axes: (0..self.extent.len()).map(uses).collect() }
    }
}

impl Operator for Neighbours {
    fn name(&self) -> String {
        format!("neighbours in {}", self.input.name())
    }

    fn shape(&self) -> &[u64] {
        self.input.shape()
    }

    fn data_type(&self) -> DataType {
        if self.weights.is_some() { DataType::Float64 } else { self.input.data_type() }
    }

    fn chunks(&self) -> Vec<u64> {
        self.chunks.clone()
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        Ok(Field::new(Neighbours { input: self.input.prepared(context)?, ..self.clone() }))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        by_boxes(self, selection, |region| self.compute(region))
    }

    fn reach(&self) -> Option<Reach> {
        Some(Reach::new(&(self.edge, &self.extent, &self.weights), vec![self.used_input()]).with_halo(true))
    }

    fn narrowed(&self, wanted: &[Ranges]) -> Option<Field> {
        Some(Field::new(Neighbours { input: self.used_input().narrowed(wanted), ..self.clone() }))
    }
}
