//! `stencil(tensor, weights)` and `shift(tensor, offsets)`: each cell from its neighbours at fixed offsets.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use ndlake_array::kernels::vectorised;
use ndlake_array::lanes::Lane;
use ndlake_array::{c_strides, lanes};
use ndlake_core::{Region, Selection, Snapshot, fail};

use super::arguments::Arguments;
use super::operand::{Edge, Operand, chunks_with_halo, doubles, padded, room};
use crate::exec::{LakeResult, Provider, invalid, lake_error};
use crate::grid::field::{Field, by_boxes};
use crate::grid::pick::picked;

struct Neighbours {
    input: Arc<dyn Field>,
    edge: Edge,
    /// The box of a cell's neighbours: where it begins, counted from the cell, and its extent.
    corner: Vec<i128>,
    extent: Vec<u64>,
    /// In C order. A shift has none, and keeps the dtype.
    weights: Option<Vec<f64>>,
    chunks: Vec<u64>,
}

impl Neighbours {
    /// Which cells of a box lie beyond the shape.
    fn beyond(&self, corner: &[i128], extent: &[u64]) -> BooleanBuffer {
        let (strides, mut is_beyond) = (c_strides(extent, 1), vec![true; ndlake_array::volume(extent) as usize]);
        let inside = |axis: usize| {
            let [first, end] =
                [0, self.shape()[axis].into()].map(|at: i128| (at - corner[axis]).clamp(0, extent[axis].into()) as i64);
            vec![Lane { to: first * strides[axis], ..Lane::along(strides[axis], strides[axis], (end - first) as u64) }]
        };
        lanes::walk((0..extent.len()).map(inside).collect(), 0, 0, &mut |lane| {
            lane.steps().for_each(|(_, to)| is_beyond[to] = false)
        });
        BooleanBuffer::collect_bool(is_beyond.len(), |at| is_beyond[at])
    }

    fn compute(&self, region: &Region) -> LakeResult<ArrayRef> {
        let corner = Vec::from_iter(region.origin.iter().zip(&self.corner).map(|(&at, by)| i128::from(at) + by));
        let extent = Vec::from_iter(region.extent.iter().zip(&self.extent).map(|(len, width)| len + width - 1));
        let mut cells = padded(&*self.input, &corner, &extent, self.edge)?;
        if self.edge == Edge::Zero && cells.null_count() > 0 {
            let zero =
                ScalarValue::new_zero(cells.data_type()).and_then(|zero| zero.to_scalar()).map_err(lake_error)?;
            cells = arrow::compute::kernels::zip::zip(&self.beyond(&corner, &extent).into(), &zero, &cells)
                .map_err(invalid)?;
        }
        let Some(weights) = &self.weights else { return Ok(cells) };
        let (cells, strides, mut point) = (doubles(&cells, false)?, c_strides(&extent, 1), extent.clone());
        let mut offset = |index: u64| {
            Region::whole(&self.extent).point_at(index, &mut point);
            point.iter().zip(&strides).map(|(&at, &stride)| at as usize * stride as usize).sum::<usize>()
        };
        let len = cells.len() - offset(weights.len() as u64 - 1);
        let terms = Vec::from_iter(
            (0..).zip(weights).filter(|(_, weight)| **weight != 0.0).map(|(index, &weight)| (offset(index), weight)),
        );
        let mut sums = vec![0.0; len];
        vectorised(
            #[inline(always)]
            || {
                for (start, block) in (0..).step_by(2048).zip(sums.chunks_mut(2048)) {
                    for &(offset, weight) in &terms {
                        block
                            .iter_mut()
                            .zip(&cells.values()[start + offset..])
                            .for_each(|(sum, cell)| *sum += weight * cell);
                    }
                }
            },
        );
        let nulls = terms.iter().fold(None, |all, term| {
            NullBuffer::union(all.as_ref(), cells.nulls().map(|known| known.slice(term.0, len)).as_ref())
        });
        let to = c_strides(&region.extent, 1);
        let lanes = (0..to.len()).map(|axis| vec![Lane::along(strides[axis], to[axis], region.extent[axis])]);
        picked(
            &(Arc::new(Float64Array::new(sums.into(), nulls)) as ArrayRef),
            lanes.collect(),
            region.volume() as usize,
        )
    }
}

impl Field for Neighbours {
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

    fn prepare(&self) -> LakeResult<()> {
        self.input.prepare()
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        by_boxes(self, selection, |region| self.compute(region))
    }
}

fn table(
    snapshot: &Snapshot,
    operand: Operand,
    edge: Edge,
    corner: Vec<i128>,
    extent: Vec<u64>,
    weights: Option<Vec<f64>>,
) -> LakeResult<Provider> {
    let (input, halos) = (operand.field.clone(), Vec::from_iter(extent.iter().map(|width| width - 1)));
    let chunks = chunks_with_halo(&*input, &vec![1; extent.len()], &halos, room(snapshot))?;
    Ok(operand.table(snapshot, Neighbours { input, edge, corner, extent, weights, chunks }))
}

pub(super) fn stencil(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let (operand, (shape, weights)) = (Operand::next(snapshot, args, false)?, args.numbers("weights")?);
    let Some(missing) = operand.dims.len().checked_sub(shape.len()) else {
        fail!(Invalid, "the weights have {} axes, and the tensor only {}", shape.len(), operand.dims.len())
    };
    let extent = [vec![1; missing], shape].concat();
    let corner = extent.iter().map(|width| -i128::from(width / 2)).collect();
    table(snapshot, operand, Edge::of(args, Edge::Zero)?, corner, extent, Some(weights))
}

pub(super) fn shift(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let operand = Operand::next(snapshot, args, true)?;
    let corner = Vec::from_iter(operand.per_axis(args, "offsets")?.into_iter().map(|by| -i128::from(by)));
    let extent = vec![1; corner.len()];
    table(snapshot, operand, Edge::of(args, Edge::Null)?, corner, extent, None)
}
