//! The decoder that does no I/O: a chunk's row and the rows of its chain go in, and Arrow cells come out.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use ndlake_compute::distinct_names;
use ndlake_core::internal::decode_rows;
use ndlake_core::{Cells, Chunk, Error, Layout, Region, Result, TensorSpec, fail};
use serde::{Deserialize, Serialize};

/// The fields of a tensor's entry in the catalog on which the meaning of its rows depends.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TensorRow {
    pub dtype: String,
    pub fill: Vec<u8>,
    pub layout: String,
    pub grid: Vec<u64>,
    pub codec: String,
}

impl TensorRow {
    pub(crate) fn of(spec: &TensorSpec) -> TensorRow {
        let grid = match &spec.layout {
            Layout::Csf(order) => order.iter().map(|&axis| axis as u64).collect(),
            layout => layout.chunks().unwrap_or_default().to_vec(),
        };
        TensorRow {
            dtype: spec.dtype.to_string(),
            fill: spec.fill.clone(),
            layout: spec.layout.name().to_owned(),
            grid,
            codec: spec.codec.name().to_owned(),
        }
    }
}

/// Decodes the chunks of one tensor at one version.
pub struct Decoder {
    pub(crate) spec: TensorSpec,
}

/// The indices of the cells of a box from position `start` to `end` in C order, as one array for each axis.
pub(crate) fn indices_in(region: &Region, start: u64, end: u64) -> Vec<ArrayRef> {
    let of_axis = |axis: usize| {
        let stride = ndlake_array::volume(&region.extent[axis + 1..]);
        let index = |position: u64| (region.origin[axis] + position / stride % region.extent[axis]) as i64;
        Arc::new(Int64Array::from_iter_values((start..end).map(index))) as ArrayRef
    };
    (0..region.origin.len()).map(of_axis).collect()
}

/// The indices of listed cells, as one array for each of `rank` axes.
pub(crate) fn indices_of(cells: &Cells, rank: usize) -> Vec<ArrayRef> {
    let of_axis = |axis| Arc::new(Int64Array::from_iter_values(cells.iter().map(|(point, _)| point[axis] as i64))) as _;
    (0..rank).map(of_axis).collect()
}

impl Decoder {
    /// A decoder for a tensor that has this entry and shape.
    pub fn new(tensor: &TensorRow, shape: Vec<u64>) -> Result<Decoder> {
        let mut spec = TensorSpec::new(tensor.dtype.parse()?, shape);
        spec.fill = tensor.fill.clone();
        spec.codec = tensor.codec.parse()?;
        spec.layout = match &tensor.layout[..] {
            "ftsf" => Layout::Ftsf(tensor.grid.clone()),
            "bsgs" => Layout::Bsgs(tensor.grid.clone()),
            "csf" => Layout::Csf(tensor.grid.iter().map(|&axis| axis as usize).collect()),
            other => fail!(Unsupported, "the layout {other:?} needs a newer ndlake"),
        };
        Ok(Decoder { spec })
    }

    /// The cells of one chunk: an index for each of `dims`, and `value`. A dense chunk gives all its cells, and a sparse
    /// one those that are set.
    ///
    /// `rows` may come in any order. `origin` is where the chunk begins in the tensor.
    /// It fails if a checksum does not match, a row is missing, or the chunk is linked.
    pub fn cells(&self, dims: &[String], origin: &[u64], rows: &[RecordBatch]) -> Result<RecordBatch> {
        let rank = self.spec.shape.len();
        let (mut columns, values) = match decode_rows(&self.spec, origin, rows)? {
            (_, Chunk::Sparse(cells)) => (indices_of(&cells, rank), cells.into_parts().1),
            (region, Chunk::Dense(cells)) => (indices_in(&region, 0, region.volume()), cells),
        };
        columns.push(self.spec.dtype.to_arrow(values)?);

        let dims = if dims.len() == rank { dims.to_vec() } else { self.spec.dim_names() };
        let names = distinct_names(dims.iter().map(String::as_str), &["value"]).into_iter().chain(["value".to_owned()]);
        let columns = names.zip(columns).map(|(name, values)| (name, values, true));
        RecordBatch::try_from_iter_with_nullable(columns).map_err(Error::invalid)
    }
}
