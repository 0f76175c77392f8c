//! Cells that arrive front to back, kept in a temporary file so that they can be read by regions.

use ndlake_core::{Array, DType, DenseSource, Region, Result, fail};
use ndlake_dataset::ragged_dimension;

use super::blob::{Blob, Scratch};
use super::input::{InputTensor, join};
use super::raw::RawArray;

/// Pieces of whole rows. Many share one file.
pub(crate) struct Spooled {
    dtype: DType,
    /// Each with the number of cells up to its end.
    pieces: Vec<(u64, Blob)>,
    shape: Vec<u64>,
}

impl Spooled {
    pub fn new(dtype: DType) -> Self {
        Spooled { dtype, pieces: Vec::new(), shape: Vec::new() }
    }

    pub fn count(&self) -> u64 {
        self.pieces.last().map_or(0, |piece| piece.0)
    }

    pub fn push(&mut self, scratch: &mut Scratch, cells: &[u8]) -> Result<()> {
        scratch.write(cells)?;
        self.pieces.push((self.count() + self.dtype.count(cells) as u64, scratch.finish()));
        Ok(())
    }

    pub fn into_source(self, shape: Vec<u64>) -> Result<Box<dyn DenseSource>> {
        if Region::whole(&shape).volume() != self.count() {
            fail!(BadFile, "{} cells do not have the shape {shape:?}", self.count());
        }
        if self.dtype.is_text() {
            return Ok(Box::new(Spooled { shape, ..self }));
        }
        let blob = Blob::joined(self.pieces.into_iter().map(|piece| piece.1).collect());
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
        let mut cells = Vec::new();
        let skipped = self.pieces.partition_point(|piece| piece.0 <= first);
        let mut at = skipped.checked_sub(1).map_or(0, |last| self.pieces[last].0);
        for (piece_end, blob) in &self.pieces[skipped..] {
            if at >= end {
                break;
            }
            let bytes = blob.read(0, blob.len)?;
            let wanted = (at..).zip(self.dtype.split(&bytes)).filter(|(index, _)| (first..end).contains(index));
            wanted.for_each(|(_, cell)| cells.extend_from_slice(cell));
            at = *piece_end;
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
