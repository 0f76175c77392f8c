//! `moving(tensor, op, widths)` and `regrid(tensor, op, factors)`: one aggregate of a box of cells for each result.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Int64Type};
use ndlake_array::kernels::vectorised;
use ndlake_array::lanes::Lane;
use ndlake_array::{c_strides, volume};
use ndlake_core::{Axis, Region, Run, Selection, Snapshot, fail};

use super::arguments::Arguments;
use super::operand::{Edge, Operand, chunks_with_halo, converted, doubles, padded, room};
use crate::exec::{LakeResult, Provider};
use crate::grid::field::Field;
use crate::grid::pick::picked;
use crate::grid::table::Column;

#[derive(Clone, Copy, PartialEq)]
enum Op {
    Sum,
    Mean,
    Min,
    Max,
    Count,
}

struct Windows {
    input: Arc<dyn Field>,
    op: Op,
    skips_nan: bool,
    /// Along each axis: the cells of a window, those before its own, and those from one window to the next.
    widths: Vec<u64>,
    before: Vec<u64>,
    steps: Vec<u64>,
    shape: Vec<u64>,
    chunks: Vec<u64>,
}

/// Combines each cell with the next `width - 1` that lie `stride` apart, in about log2(width) passes. Nothing is
/// ever subtracted, so no rounding error or NaN leaves its window.
fn slide<T: Copy>(mut cells: Vec<T>, width: usize, stride: usize, op: impl Fn(T, T) -> T + Copy) -> Vec<T> {
    #[inline(always)]
    fn combine<T: Copy>(target: &mut [T], other: &[T], op: impl Fn(T, T) -> T) {
        vectorised(
            #[inline(always)]
            || target.iter_mut().zip(other).for_each(|(cell, &other)| *cell = op(*cell, other)),
        )
    }
    const BLOCK: usize = 2048;
    let len = cells.len() - (width - 1) * stride;
    if width <= 8 {
        // Block by block, which takes one pass over memory.
        let mut block = Vec::with_capacity(BLOCK);
        for start in (0..len).step_by(BLOCK).filter(|_| width > 1) {
            block.clear();
            block.extend_from_slice(&cells[start..len.min(start + BLOCK)]);
            (1..width).for_each(|step| combine(&mut block, &cells[start + step * stride..], op));
            cells[start..][..block.len()].copy_from_slice(&block);
        }
        cells.truncate(len);
        return cells;
    }
    let last = (width % 2 == 1).then(|| cells[(width - 1) * stride..].to_vec());
    let mut cells = slide(slide(cells, 2, stride, op), width / 2, 2 * stride, op);
    cells.truncate(len);
    last.iter().for_each(|last| combine(&mut cells, last, op));
    cells
}

impl Windows {
    /// The windows of a padded box of this extent, each at the place of its first cell.
    fn totals<T: ArrowPrimitiveType>(
        &self,
        cells: &PrimitiveArray<T>,
        extent: &[u64],
        neutral: T::Native,
        op: impl Fn(T::Native, T::Native) -> T::Native + Copy,
    ) -> ArrayRef {
        let mut values = cells.values().to_vec();
        cells.nulls().iter().for_each(|known| (!known.inner()).set_indices().for_each(|gap| values[gap] = neutral));
        let passes = self.widths.iter().zip(c_strides(extent, 1));
        let values = passes.fold(values, |values, (&width, stride)| slide(values, width as usize, stride as usize, op));
        Arc::new(PrimitiveArray::<T>::new(values.into(), None))
    }

    /// The cells of each window that lie inside the shape.
    fn sizes(&self, region: &Region) -> Vec<f64> {
        (0..self.shape.len()).fold(vec![1.0], |outer, axis| {
            let size = |at: u64| {
                (at + self.widths[axis]).saturating_sub(self.before[axis]).min(self.input.shape()[axis])
                    - at.saturating_sub(self.before[axis])
            };
            let own =
                Vec::from_iter((region.origin[axis]..region.end(axis)).map(|at| size(at * self.steps[axis]) as f64));
            let mut sizes = Vec::with_capacity(outer.len() * own.len());
            outer.iter().for_each(|outer| sizes.extend(own.iter().map(|own| outer * own)));
            sizes
        })
    }

    fn compute(&self, region: &Region) -> LakeResult<ArrayRef> {
        let axes = 0..self.shape.len();
        let corner = Vec::from_iter(
            axes.clone().map(|axis| i128::from(region.origin[axis] * self.steps[axis]) - i128::from(self.before[axis])),
        );
        let extent =
            Vec::from_iter(axes.clone().map(|axis| (region.extent[axis] - 1) * self.steps[axis] + self.widths[axis]));
        let (from, to) = (c_strides(&extent, 1), c_strides(&region.extent, 1));
        let lanes = Vec::from_iter(
            axes.clone()
                .map(|axis| vec![Lane::along(from[axis] * self.steps[axis] as i64, to[axis], region.extent[axis])]),
        );
        let cropped = |totals: ArrayRef| picked(&totals, lanes.clone(), region.volume() as usize);
        let cells = padded(&*self.input, &corner, &extent, Edge::Null)?;
        let (totals, known) = if self.data_type() == DataType::Int64 && self.op != Op::Count {
            let cells = converted(&cells, &DataType::Int64)?;
            let cells = cells.as_primitive::<Int64Type>();
            let totals = match self.op {
                Op::Min => self.totals(cells, &extent, i64::MAX, i64::min),
                Op::Max => self.totals(cells, &extent, i64::MIN, i64::max),
                _ => self.totals(cells, &extent, 0, i64::wrapping_add),
            };
            (totals, cells.nulls().cloned())
        } else {
            let cells = doubles(&cells, self.skips_nan)?;
            let totals = match self.op {
                Op::Min => self.totals(&cells, &extent, f64::INFINITY, |a, b| if a < b || a.is_nan() { a } else { b }),
                Op::Max => {
                    self.totals(&cells, &extent, f64::NEG_INFINITY, |a, b| if a > b || a.is_nan() { a } else { b })
                }
                _ => self.totals(&cells, &extent, 0.0, |a, b| a + b),
            };
            (totals, cells.nulls().cloned())
        };
        let inside = axes.map(|axis| {
            ((corner[axis] + i128::from(extent[axis])).min(self.input.shape()[axis].into()) - corner[axis].max(0))
                as u64
        });
        let (counts, nulls) =
            match known.filter(|known| (known.len() - known.null_count()) as u64 != volume(&Vec::from_iter(inside))) {
                None => (self.sizes(region).into(), None),
                Some(known) => {
                    let ones = Float64Array::new(vec![1.0; known.len()].into(), Some(known));
                    let counts =
                        doubles(&cropped(self.totals(&ones, &extent, 0.0, |a, b| a + b))?, false)?.values().clone();
                    let nulls = NullBuffer::from_iter(counts.iter().map(|&count| count > 0.0));
                    (counts, Some(nulls))
                }
            };
        let totals = cropped(totals)?;
        Ok(match self.op {
            Op::Count => Arc::new(Int64Array::from_iter_values(counts.iter().map(|&count| count as i64))),
            Op::Mean => Arc::new(Float64Array::new(
                doubles(&totals, false)?.values().iter().zip(&counts).map(|(sum, count)| sum / count).collect(),
                nulls,
            )),
            _ => arrow::array::make_array(
                totals.to_data().into_builder().nulls(nulls).build().map_err(crate::exec::invalid)?,
            ),
        })
    }
}

impl Field for Windows {
    fn name(&self) -> String {
        format!("windows of {}", self.input.name())
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        let is_whole = self.input.data_type().is_integer() || self.input.data_type() == DataType::Boolean;
        if self.op == Op::Count || is_whole && self.op != Op::Mean { DataType::Int64 } else { DataType::Float64 }
    }

    fn chunks(&self) -> Vec<u64> {
        self.chunks.clone()
    }

    fn prepare(&self) -> LakeResult<()> {
        self.input.prepare()
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        crate::grid::field::by_boxes(self, selection, |region| self.compute(region))
    }
}

pub(super) fn windows(snapshot: &Snapshot, args: &mut Arguments, is_moving: bool) -> LakeResult<Provider> {
    let mut operand = Operand::next(snapshot, args, false)?;
    let op = match &*args.required("op")?.to_lowercase() {
        "sum" => Op::Sum,
        "avg" | "mean" => Op::Mean,
        "min" => Op::Min,
        "max" => Op::Max,
        "count" => Op::Count,
        other => fail!(Invalid, "unknown operation {other:?}; use sum, avg, min, max or count"),
    };
    let (given, input) = (operand.per_axis(args, if is_moving { "widths" } else { "factors" })?, operand.field.clone());
    if given.iter().any(|&width| width < 1) {
        fail!(Invalid, "a window must be at least 1 long on each axis, and not {given:?}");
    }
    // A window gains nothing by reaching beyond both ends.
    let longest = |len: u64| if is_moving { len.saturating_mul(2) + 1 } else { len.max(1) };
    let widths = Vec::from_iter(given.iter().zip(input.shape()).map(|(&width, &len)| longest(len).min(width as u64)));
    let steps = Vec::from_iter(widths.iter().map(|&width| if is_moving { 1 } else { width }));
    let before = Vec::from_iter(widths.iter().map(|&width| if is_moving { width / 2 } else { 0 }));
    let shape = Vec::from_iter(input.shape().iter().zip(&steps).map(|(len, &step)| len.div_ceil(step)));
    let halos = Vec::from_iter(widths.iter().zip(&steps).map(|(width, step)| width - step));
    for (axis, (_, column)) in operand.dims.iter_mut().enumerate().filter(|(axis, _)| steps[*axis] > 1) {
        *column = match column {
            Column::Labels(..) => Column::Labels(
                axis,
                column.along(&Axis::new([Run { start: 0, count: shape[axis], step: steps[axis] as i64 }]))?,
                None,
            ),
            _ => Column::Index(axis, 0),
        };
    }
    let (chunks, skips_nan) =
        (chunks_with_halo(&*input, &steps, &halos, room(snapshot))?, args.option("skip_nan")?.unwrap_or(false));
    Ok(operand.table(snapshot, Windows { input, op, skips_nan, widths, before, steps, shape, chunks }))
}
