//! A computed array as cells that can be stored.

use arrow::array::{Array as _, ArrayRef};
use arrow::buffer::Buffer;
use ndlake_array::c_strides;
use ndlake_array::lanes::{self, Lane};
use ndlake_core::{Array, DType, DenseSource, Region, Result, Selection};
use ndlake_dataset::Coding;
use parking_lot::Mutex;

use super::dense::Dense;
use crate::arrays::nan_for_null;
use crate::context::{Context, UNIT_CELLS, threads};
use crate::field::Field;

/// The stored cells for the values of a [`Dense`] array, computed on all cores as they are read. Text is not supported.
pub struct DenseCells {
    field: Field,
    coding: Coding,
    /// Whether a float's NULL is NaN, whatever the coding says.
    takes_null_for_nan: bool,
}

impl Dense {
    /// The array's values as cells of `dtype`. A float's NULL becomes NaN.
    pub fn cells(&self, dtype: DType, context: &Context) -> Result<DenseCells> {
        Ok(DenseCells { takes_null_for_nan: true, ..self.packed(Coding::plain(dtype), context)? })
    }

    /// The array's values as the cells of a variable that has this coding.
    pub fn packed(&self, coding: Coding, context: &Context) -> Result<DenseCells> {
        Ok(DenseCells { field: self.field.prepared(context)?, coding, takes_null_for_nan: false })
    }
}

impl DenseCells {
    /// Turns values into stored cells, without a copy if their bytes are already right.
    fn encode(&self, values: ArrayRef) -> Result<Buffer> {
        let values = if self.takes_null_for_nan { nan_for_null(&values) } else { values };
        let size = self.dtype().size();
        let are_cells = values.null_count() == 0
            && self.coding.is_identity()
            && values.data_type().is_numeric()
            && *values.data_type() == self.dtype().arrow_type()
            && values.data_type().primitive_width() == Some(size);
        if are_cells {
            Ok(values.to_data().buffers()[0].slice(values.offset() * size))
        } else {
            Ok(self.coding.cells_from_arrow(&values)?.into())
        }
    }

    /// Fills `out` with the cells of `region`.
    pub fn read_into(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let size = self.dtype().size();
        let all = Selection::of_region(region);
        let parts = Vec::from_iter(all.slabs(&self.field.chunks(), UNIT_CELLS).map(|slab| slab.intersection(region)));

        // The output is cut along its first axis into stretches as long as a part, and each stretch has its own lock.
        let strides = c_strides(&region.extent, size);
        let steps = parts.iter().map(|part| part.extent.first().copied().unwrap_or(1)).max().unwrap_or(1);
        let stretch = (steps as i64 * strides.first().copied().unwrap_or(size as i64)).max(1);
        let stretches = Vec::from_iter(out.chunks_mut(stretch as usize).map(Mutex::new));
        let place = |part: &Region| {
            let cells = self.encode(self.field.read(&Selection::of_region(part))?)?;
            lanes::walk(lanes::between(&all, part, size, &strides), 0, 0, &mut |mut lane| {
                while lane.count > 0 {
                    let to = lane.to % stretch;
                    let count = lane.count.min((stretch - to + lane.to_step.max(1) - 1) / lane.to_step.max(1));
                    Lane { to, count, ..lane }.copy(&cells, &mut stretches[(lane.to / stretch) as usize].lock(), size);
                    lane.from += count * lane.from_step;
                    lane.to += count * lane.to_step;
                    lane.count -= count;
                }
            });
            Ok(())
        };

        // Consecutive jobs take parts that lie far apart, so that threads seldom wait for the same lock or page fault.
        let share = parts.len().div_ceil(threads());
        let shares = parts.len().div_ceil(share.max(1));
        let spread = |job: usize| parts.get(job % shares * share + job / shares).map_or(Ok(()), place);
        ndlake_runtime::parallel::map(shares * share, spread)?;
        Ok(())
    }
}

impl DenseSource for DenseCells {
    fn dtype(&self) -> DType {
        self.coding.dtype()
    }

    fn shape(&self) -> &[u64] {
        self.field.shape()
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let mut cells = vec![0; region.volume() as usize * self.dtype().size()];
        self.read_into(region, &mut cells)?;
        Array::new(self.dtype(), &region.extent, cells)
    }
}
