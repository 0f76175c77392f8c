//! Moving windows and coarser grids: one aggregate of a box of cells for each result.
//!
//! A padded box is all input cells of the windows of some results, in C order, with NULL beyond the input's shape.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, Int64Array, PrimitiveArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float64Type, Int64Type};
use ndlake_array::kernels::vectorised;
use ndlake_array::{Error, c_strides, volume};
use ndlake_core::{Region, Result, Selection, fail};
use serde::{Deserialize, Serialize};

use super::halo::{Edge, chunks_with_halo, padded};
use crate::arrays::{bits, filled, numbers, strided};
use crate::boxes::Ranges;
use crate::context::Context;
use crate::field::{Beyond, Field, Input, Operator, Reach, SlidingWindow, Uses, by_boxes};
use crate::overflow::overflow;
use crate::reduce::Aggregate;

/// A field with an aggregate of one window of the input in each cell.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Windows {
    input: Field,
    function: Aggregate,
    skips_nan: bool,
    /// The length of a window along each axis.
    widths: Vec<u64>,
    /// How far a window starts before the cell that it belongs to.
    before: Vec<u64>,
    /// The distance from one window to the next.
    pub steps: Vec<u64>,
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
            for step in 1..width {
                combine(&mut block, &cells[start + step * stride..], op);
            }
            cells[start..][..block.len()].copy_from_slice(&block);
        }
        cells.truncate(len);
        return cells;
    }

    // Combine pairs, and then slide over the pairs. An odd width leaves one last cell in each window.
    let last = (width % 2 == 1).then(|| cells[(width - 1) * stride..].to_vec());
    let mut cells = slide(slide(cells, 2, stride, op), width / 2, 2 * stride, op);
    cells.truncate(len);
    if let Some(last) = &last {
        combine(&mut cells, last, op);
    }
    cells
}

impl Windows {
    /// With `is_moving` there is a window around each cell, and otherwise they lie side by side.
    pub fn new(
        input: Field,
        function: Aggregate,
        widths: &[u64],
        is_moving: bool,
        skips_nan: bool,
        room: u64,
    ) -> Result<Self> {
        use Aggregate::{Count, Max, Mean, Min, Sum};
        if !matches!(function, Sum | Mean | Min | Max | Count) {
            fail!(Invalid, "a window takes a sum, a mean, a minimum, a maximum or a count");
        }
        // A window gains nothing by reaching beyond both ends.
        let longest = |len: u64| if is_moving { len.saturating_mul(2) + 1 } else { len.max(1) };
        let widths = Vec::from_iter(widths.iter().zip(input.shape()).map(|(&width, &len)| longest(len).min(width)));
        let steps = Vec::from_iter(widths.iter().map(|&width| if is_moving { 1 } else { width }));
        let before = Vec::from_iter(widths.iter().map(|&width| if is_moving { width / 2 } else { 0 }));
        let shape = Vec::from_iter(input.shape().iter().zip(&steps).map(|(len, &step)| len.div_ceil(step)));
        let halos = Vec::from_iter(widths.iter().zip(&steps).map(|(width, step)| width - step));
        let chunks = chunks_with_halo(&input, &steps, &halos, room)?;
        Ok(Windows { input, function, skips_nan, widths, before, steps, shape, chunks })
    }

    /// Combines the cells of each window of a padded box of this extent. A result is at the place of the window's first
    /// cell. The places at which no whole window starts hold garbage, which the caller skips.
    fn slid<T: Copy>(&self, cells: Vec<T>, extent: &[u64], op: impl Fn(T, T) -> T + Copy) -> Vec<T> {
        let passes = self.widths.iter().zip(c_strides(extent, 1));
        passes.fold(cells, |cells, (&width, stride)| slide(cells, width as usize, stride as usize, op))
    }

    /// Like [`Windows::slid`], with `neutral` in place of NULL.
    fn totals<T: ArrowPrimitiveType>(
        &self,
        cells: &PrimitiveArray<T>,
        extent: &[u64],
        neutral: T::Native,
        op: impl Fn(T::Native, T::Native) -> T::Native + Copy,
    ) -> ArrayRef {
        Arc::new(PrimitiveArray::<T>::new(self.slid(filled(cells, neutral), extent, op).into(), None))
    }

    /// The sum of each window. A sum that overflows is NULL.
    fn integer_sums(&self, cells: &Int64Array, extent: &[u64]) -> ArrayRef {
        let largest = cells.values().iter().map(|cell| cell.unsigned_abs()).max().unwrap_or(0);
        if largest.saturating_mul(volume(&self.widths)) <= i64::MAX as u64 {
            return self.totals(cells, extent, 0, i64::wrapping_add);
        }
        let wide = self.slid(filled(cells, 0).into_iter().map(i128::from).collect(), extent, |a, b| a + b);
        Arc::new(Int64Array::from_iter(wide.into_iter().map(|sum| i64::try_from(sum).ok())))
    }

    /// The sum, minimum or maximum of each window of a padded box, and the mask of the box's cells that count.
    fn totals_of(&self, cells: &ArrayRef, extent: &[u64]) -> Result<(ArrayRef, Option<NullBuffer>)> {
        if self.data_type() == DataType::Int64 && self.function != Aggregate::Count {
            let cells = numbers::<Int64Type>(cells)?;
            let totals = match self.function {
                Aggregate::Min => self.totals(&cells, extent, i64::MAX, i64::min),
                Aggregate::Max => self.totals(&cells, extent, i64::MIN, i64::max),
                _ => self.integer_sums(&cells, extent),
            };
            return Ok((totals, cells.nulls().cloned()));
        }
        let (_, values, known) = numbers::<Float64Type>(cells)?.into_parts();
        let are_numbers = self.skips_nan.then(|| NullBuffer::new(bits(&values, &values, |value, _| !value.is_nan())));
        let cells = Float64Array::new(values, NullBuffer::union(known.as_ref(), are_numbers.as_ref()));
        let totals = match self.function {
            Aggregate::Min => {
                self.totals(&cells, extent, f64::INFINITY, |a, b| if a < b || a.is_nan() { a } else { b })
            }
            Aggregate::Max => {
                self.totals(&cells, extent, f64::NEG_INFINITY, |a, b| if a > b || a.is_nan() { a } else { b })
            }
            _ => self.totals(&cells, extent, 0.0, |a, b| a + b),
        };
        Ok((totals, cells.nulls().cloned()))
    }

    /// For each window in a region of the result, the number of its cells that lie inside the input's shape.
    fn sizes(&self, region: &Region) -> Vec<f64> {
        (0..self.shape.len()).fold(vec![1.0], |outer, axis| {
            let size = |at: u64| {
                let end = (at + self.widths[axis]).saturating_sub(self.before[axis]).min(self.input.shape()[axis]);
                end - at.saturating_sub(self.before[axis])
            };
            let lengths =
                Vec::from_iter((region.origin[axis]..region.end(axis)).map(|at| size(at * self.steps[axis]) as f64));
            let mut sizes = Vec::with_capacity(outer.len() * lengths.len());
            for size in &outer {
                sizes.extend(lengths.iter().map(|len| size * len));
            }
            sizes
        })
    }

    fn compute(&self, region: &Region) -> Result<ArrayRef> {
        let axes = 0..self.shape.len();
        let first = |axis: usize| i128::from(region.origin[axis] * self.steps[axis]) - i128::from(self.before[axis]);
        let corner = Vec::from_iter(axes.clone().map(first));
        let extent =
            Vec::from_iter(axes.clone().map(|axis| (region.extent[axis] - 1) * self.steps[axis] + self.widths[axis]));
        let strides =
            Vec::from_iter(c_strides(&extent, 1).iter().zip(&self.steps).map(|(stride, &step)| stride * step as i64));

        let (totals, known) = self.totals_of(&padded(&self.input, &corner, &extent, Edge::Null)?, &extent)?;
        let totals = strided(&totals, &strides, &region.extent)?;
        if totals.null_count() > 0 {
            return overflow("sum");
        }

        // A window's count is its size, unless some cells inside the shape are NULL or skipped.
        let end = |axis: usize| (corner[axis] + i128::from(extent[axis])).min(self.input.shape()[axis].into());
        let inside = volume(&Vec::from_iter(axes.map(|axis| (end(axis) - corner[axis].max(0)) as u64)));
        let mut nulls = None;
        let with_gaps = known.filter(|known| (known.len() - known.null_count()) as u64 != inside);
        let counts: ScalarBuffer<f64> = match with_gaps {
            None => self.sizes(region).into(),
            Some(known) => {
                let ones = Float64Array::new(vec![1.0; known.len()].into(), Some(known));
                let counts = strided(&self.totals(&ones, &extent, 0.0, |a, b| a + b), &strides, &region.extent)?;
                let counts = numbers::<Float64Type>(&counts)?.values().clone();
                nulls = Some(NullBuffer::new(bits(&counts, &counts, |count, _| count > 0.0)));
                counts
            }
        };

        Ok(match self.function {
            Aggregate::Count => Arc::new(Int64Array::from_iter_values(counts.iter().map(|&count| count as i64))),
            Aggregate::Mean => {
                let sums = numbers::<Float64Type>(&totals)?;
                Arc::new(Float64Array::new(
                    sums.values().iter().zip(&counts).map(|(sum, count)| sum / count).collect(),
                    nulls,
                ))
            }
            _ => {
                arrow::array::make_array(totals.to_data().into_builder().nulls(nulls).build().map_err(Error::invalid)?)
            }
        })
    }

    fn used_input(&self) -> Input {
        let uses = |axis: usize| {
            let first = -i128::from(self.before[axis]);
            let window =
                SlidingWindow { stride: self.steps[axis], first, width: self.widths[axis], beyond: Beyond::Nothing };
            Uses::Sliding { axis, window }
        };
        Input { field: self.input.clone(), axes: (0..self.shape.len()).map(uses).collect() }
    }
}

impl Operator for Windows {
    fn name(&self) -> String {
        format!("windows of {}", self.input.name())
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        let is_integral = self.input.data_type().is_integer() || self.input.data_type() == DataType::Boolean;
        let stays_integral = self.function == Aggregate::Count || is_integral && self.function != Aggregate::Mean;
        if stays_integral { DataType::Int64 } else { DataType::Float64 }
    }

    fn chunks(&self) -> Vec<u64> {
        self.chunks.clone()
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        Ok(Field::new(Windows { input: self.input.prepared(context)?, ..self.clone() }))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        by_boxes(self, selection, |region| self.compute(region))
    }

    fn reach(&self) -> Option<Reach> {
        let reach = Reach::new(&(self.function, self.skips_nan, &self.widths), vec![self.used_input()]);
        Some(reach.with_halo(self.widths.iter().zip(&self.steps).any(|(width, step)| width > step)))
    }

    fn narrowed(&self, wanted: &[Ranges]) -> Option<Field> {
        Some(Field::new(Windows { input: self.used_input().narrowed(wanted), ..self.clone() }))
    }
}
