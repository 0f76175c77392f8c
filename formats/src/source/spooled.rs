//! Cells that arrive front to back, kept in a temporary file so that they can be read by regions.

use ndlake_core::{Array, DType, DenseSource, Region, Result, fail};
use ndlake_dataset::internal::ragged_dimension;

use super::blob::{Blob, Scratch};
use super::input::{InputTensor, join};
use super::raw::RawArray;

/// The cells of one tensor in C order, in batches of whole rows. Many tensors may share one temporary file.
pub(crate) struct Spooled {
    dtype: DType,
    batches: Vec<Batch>,
    /// Empty until `into_source` gives it.
    shape: Vec<u64>,
}

/// The cells of one `push`.
struct Batch {
    /// The number of cells in this batch and all before it.
    end: u64,
    blob: Blob,
}

impl Spooled {
    pub fn new(dtype: DType) -> Self {
        Spooled { dtype, batches: Vec::new(), shape: Vec::new() }
    }

    /// The number of cells so far.
    pub fn count(&self) -> u64 {
        self.batches.last().map_or(0, |batch| batch.end)
    }

    pub fn push(&mut self, scratch: &mut Scratch, cells: &[u8]) -> Result<()> {
        scratch.write(cells)?;
        let end = self.count() + self.dtype.count(cells) as u64;
        self.batches.push(Batch { end, blob: scratch.finish() });
        Ok(())
    }

    /// The cells as an array of `shape`. Numbers can be read by their offsets, while text is read batch by batch.
    pub fn into_source(self, shape: Vec<u64>) -> Result<Box<dyn DenseSource>> {
        if Region::whole(&shape).volume() != self.count() {
            fail!(BadFile, "{} cells do not have the shape {shape:?}", self.count());
        }
        if self.dtype.is_text() {
            return Ok(Box::new(Spooled { shape, ..self }));
        }
        let blob = Blob::joined(self.batches.into_iter().map(|batch| batch.blob).collect());
        Ok(Box::new(RawArray::new(&blob, 0, self.dtype, shape)?))
    }
}

impl DenseSource for Spooled {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let row = Region::whole(&self.shape[1..]).volume();
        let first = region.origin[0] * row;
        let end = region.end(0) * row;
        let skipped = self.batches.partition_point(|batch| batch.end <= first);
        let mut start = skipped.checked_sub(1).map_or(0, |last| self.batches[last].end);

        let mut cells = Vec::new();
        for batch in &self.batches[skipped..] {
            if start >= end {
                break;
            }
            let bytes = batch.blob.read(0, batch.blob.len)?;
            for (index, cell) in (start..).zip(self.dtype.split(&bytes)) {
                if (first..end).contains(&index) {
                    cells.extend_from_slice(cell);
                }
            }
            start = batch.end;
        }
        super::record::cut_inner(self.dtype, cells, region, &self.shape[1..])
    }
}

/// Rows of different lengths as the group `name`: the `values` of one row after another, and the `lengths`.
pub(crate) fn ragged(
    name: &str,
    lengths: Box<dyn DenseSource>,
    values: Box<dyn DenseSource>,
    dims: Option<Vec<String>>,
) -> Result<[InputTensor; 2]> {
    let rank = values.shape().len();
    let rows = dims.iter().flatten().next().map_or("d0", String::as_str);
    let mut values = InputTensor::boxed(Some(join(name, "values")), values)?;
    values.options.dims =
        Some([ragged_dimension(rows)].into_iter().chain((1..rank).map(|axis| format!("d{axis}"))).collect());
    let mut lengths = InputTensor::boxed(Some(join(name, "lengths")), lengths)?;
    lengths.options.dims = dims;
    Ok([values, lengths])
}
