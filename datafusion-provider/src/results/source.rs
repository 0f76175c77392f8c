//! A query as a source of cells: dense if it can be computed box by box, and else as rows.

use std::sync::Arc;

use arrow::array::{Array as _, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use futures::StreamExt;
use ndlake_array::{c_strides, lanes};
use ndlake_core::{Array, DType, DenseSource, Region, Selection, fail};
use parking_lot::Mutex;

use crate::exec::{LakeResult, lake_error};
use crate::grid::field::{Field, UNIT_CELLS};
use crate::runtime::wait;

pub(super) fn dtype_of(data_type: &DataType) -> LakeResult<DType> {
    let dtype = DType::from_arrow(data_type);
    dtype.map_or_else(|| fail!(Invalid, "the query must give coordinates and then one column of numbers, booleans, times or text, and not {data_type}"), Ok)
}

/// NaN in place of NULL, if they are floats.
pub(super) fn without_nulls(values: &ArrayRef) -> ArrayRef {
    fn filled<T: arrow::datatypes::ArrowPrimitiveType>(values: &ArrayRef, nan: T::Native) -> ArrayRef {
        let mut cells = values.as_primitive::<T>().values().to_vec();
        values.nulls().iter().for_each(|known| (!known.inner()).set_indices().for_each(|gap| cells[gap] = nan));
        Arc::new(arrow::array::PrimitiveArray::<T>::new(cells.into(), None))
    }
    match values.data_type() {
        DataType::Float32 if values.null_count() > 0 => filled::<Float32Type>(values, f32::NAN),
        DataType::Float64 if values.null_count() > 0 => filled::<Float64Type>(values, f64::NAN),
        _ => values.clone(),
    }
}

/// A field of numbers, which has been prepared.
pub(super) struct Computing {
    pub field: Arc<dyn Field>,
    pub dtype: DType,
    /// Whether NULL becomes NaN where it can.
    pub takes_nulls: bool,
}

impl Computing {
    /// Fills `out` with the cells of `region`, on all cores.
    pub fn read_into(&self, region: &Region, out: &mut [u8]) -> LakeResult<()> {
        let (size, all) = (self.dtype.size(), Selection::of_region(region));
        let parts = Vec::from_iter(all.slabs(&self.field.chunks(), UNIT_CELLS).map(|slab| slab.intersection(region)));
        // Each row of parts has its own stretch of the result, and so its own lock.
        let (strides, step) = (
            c_strides(&region.extent, size),
            parts.iter().map(|part| part.extent.first().copied().unwrap_or(1)).max().unwrap_or(1),
        );
        let stretch = (step as usize * strides.first().map_or(size, |&stride| stride as usize)).max(1);
        let stretches = Vec::from_iter(out.chunks_mut(stretch).map(Mutex::new));
        let place = |index: usize| {
            let values = self.field.read(&Selection::of_region(&parts[index]))?;
            let values = if self.takes_nulls { without_nulls(&values) } else { values };
            let is_plain = values.null_count() == 0
                && values.data_type().is_numeric()
                && *values.data_type() == self.dtype.arrow_type()
                && values.data_type().primitive_width() == Some(size);
            let cells = match is_plain {
                true => values.to_data().buffers()[0].slice(values.offset() * size),
                false => self.dtype.cells_from_arrow(&values)?.into(),
            };
            lanes::walk(lanes::between(&all, &parts[index], size, &strides), 0, 0, &mut |mut lane| {
                while lane.count > 0 {
                    let (number, to) = (lane.to as usize / stretch, lane.to % stretch as i64);
                    let count = lane.count.min((stretch as i64 - to + lane.to_step.max(1) - 1) / lane.to_step.max(1));
                    lanes::Lane { to, count, ..lane }.copy(&cells, &mut stretches[number].lock(), size);
                    (lane.from, lane.to, lane.count) =
                        (lane.from + count * lane.from_step, lane.to + count * lane.to_step, lane.count - count);
                }
            });
            Ok(())
        };
        // Far apart, so that threads seldom want one stretch or one fresh page.
        let (threads, count) = (crate::exec::threads(), parts.len());
        let spread = |job: usize| {
            Some(job % threads * count.div_ceil(threads) + job / threads)
                .filter(|&index| index < count)
                .map_or(Ok(()), place)
        };
        ndlake_core::on_all_cores(count.next_multiple_of(threads), spread).map(drop)
    }
}

impl DenseSource for Computing {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        self.field.shape()
    }

    fn read(&self, region: &Region) -> LakeResult<Array<'_>> {
        let mut cells = vec![0; region.volume() as usize * self.dtype.size()];
        self.read_into(region, &mut cells)?;
        Array::new(self.dtype, &region.extent, cells)
    }
}

/// A query's batches for a blocking thread. The query runs in a task, so that the thread can be interrupted.
pub(super) struct Batches(SendableRecordBatchStream);

impl Batches {
    pub fn new(mut batches: SendableRecordBatchStream) -> Self {
        let mut apart = RecordBatchReceiverStream::builder(batches.schema(), 2);
        let sender = apart.tx();
        apart.spawn(async move {
            while let Some(batch) = batches.next().await
                && sender.send(batch).await.is_ok()
            {}
            Ok(())
        });
        Batches(apart.build())
    }
}

impl Iterator for Batches {
    type Item = LakeResult<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        wait(self.0.next(), ndlake_core::check_interrupt)
            .and_then(|batch| batch.transpose().map_err(lake_error))
            .transpose()
    }
}

/// Rows of integer coordinates and a value.
pub(super) struct Rows<'a> {
    pub batches: Mutex<Box<dyn Iterator<Item = LakeResult<RecordBatch>> + Send + 'a>>,
    pub dtype: DType,
    pub rank: usize,
    pub count: std::sync::atomic::AtomicU64,
}

impl<'a> Rows<'a> {
    pub fn new(batches: impl Iterator<Item = LakeResult<RecordBatch>> + Send + 'a, dtype: DType, rank: usize) -> Self {
        Rows { batches: Mutex::new(Box::new(batches)), dtype, rank, count: 0.into() }
    }
}

impl ndlake_core::SparseSource for Rows<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn shape(&self) -> Option<Vec<u64>> {
        None
    }

    fn stream(&self, sink: &mut dyn FnMut(&ndlake_core::Cells) -> LakeResult<()>) -> LakeResult<()> {
        self.batches.lock().try_for_each(|batch| {
            let cells = ndlake_core::Cells::from_batch(self.dtype, &batch?, 0)?;
            self.count.fetch_add(cells.len() as u64, std::sync::atomic::Ordering::Relaxed);
            sink(&cells)
        })
    }
}
