//! How a view calls the decoder: a *request* is one chunk as a line of JSON, and the answer is lines of JSON, the
//! *pieces*, which each have some of its cells. Text is the one type that every kind of Spark passes on unchanged.
//!
//! Views are stored in catalogs, so later releases must keep answering the requests that this one writes.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use ndlake_compute::as_written;
use ndlake_core::internal::{data_schema, decode_rows};
use ndlake_core::{Attributes, Cells, Chunk, Error, Region, Result, fail};
use ndlake_dataset::Coding;
use serde::{Deserialize, Serialize};
use serde_json::value::Value;

use crate::decoder::{Decoder, TensorRow, indices_in, indices_of};
use crate::json::put_values;

/// The most cells in a piece.
const PIECE_CELLS: usize = 1 << 14;

/// What a view knows of one of its tensors when it is printed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Subject {
    pub name: String,
    /// The tensor's number in the view. A piece has its values under `v` and this number.
    pub number: usize,
    pub row: TensorRow,
    /// For each axis, the number of the index that a piece has for it, after an `i`.
    pub axes: Vec<usize>,
    /// The attributes by which cells are decoded.
    pub attributes: Attributes,
    pub nan_is_null: bool,
    pub has_labels: bool,
    /// The shape of the boxes of fill, for which a request has no rows. `None` if only the set cells are wanted.
    pub fill_grid: Option<Vec<u64>>,
}

#[derive(Deserialize)]
struct Request {
    /// A [`Subject`] as JSON.
    subject: String,
    shape: Vec<u64>,
    /// The lengths of the view's dimensions, which each piece repeats.
    lengths: Vec<u64>,
    origin: Vec<u64>,
    /// The rows of the chunk's chain, with `chunk` in hexadecimal.
    rows: Vec<Value>,
}

fn batch_of(rows: &[Value]) -> Result<Vec<RecordBatch>> {
    let mut decoder =
        arrow::json::ReaderBuilder::new(Arc::new(data_schema())).build_decoder().map_err(Error::invalid)?;
    decoder.serialize(rows).map_err(Error::invalid)?;
    Ok(Vec::from_iter(decoder.flush().map_err(Error::invalid)?))
}

/// The cells of a dense chunk that differ from the fill value.
fn set_cells(decoder: &Decoder, region: &Region, dense: &[u8]) -> Cells {
    let mut cells = Cells::new(decoder.spec.dtype, region.origin.len());
    let mut point = region.origin.clone();
    for (position, cell) in (0..).zip(decoder.spec.dtype.split(dense)).filter(|(_, cell)| *cell != decoder.spec.fill) {
        region.point_at(position, &mut point);
        cells.push(&point, cell);
    }
    cells
}

impl Subject {
    fn values(&self, decoder: &Decoder, cells: Vec<u8>) -> Result<ArrayRef> {
        let mut spec = decoder.spec.clone();
        spec.attributes = self.attributes.clone();
        let coding = if self.nan_is_null { Coding::of(&spec).with_nan_missing() } else { Coding::of(&spec) };
        let values = coding.to_arrow(cells)?;
        Ok(if self.has_labels && *values.data_type() == DataType::Float32 { as_written(&values) } else { values })
    }

    fn chunk(&self, decoder: &Decoder, request: &Request) -> Result<(Region, Chunk)> {
        let Some(grid) = self.fill_grid.as_ref().filter(|_| request.rows.is_empty()) else {
            return match decode_rows(&decoder.spec, &request.origin, &batch_of(&request.rows)?)? {
                (region, Chunk::Dense(cells)) if self.fill_grid.is_none() => {
                    let set = set_cells(decoder, &region, &cells);
                    Ok((region, Chunk::Sparse(set)))
                }
                decoded => Ok(decoded),
            };
        };
        let region = Region::of_chunk(&request.origin, grid, &request.shape);
        if region.origin.len() != request.shape.len() || region.volume() > ndlake_core::MAX_CHUNK_BYTES as u64 {
            fail!(Invalid, "{region} is no chunk");
        }
        let cells = decoder.spec.fill.repeat(region.volume() as usize);
        Ok((region, Chunk::Dense(cells)))
    }

    fn send_pieces(&self, request: &Request, sink: &mut dyn FnMut(String) -> Result<()>) -> Result<()> {
        let decoder = Decoder::new(&self.row, request.shape.clone())?;
        let (region, listed, cells) = match self.chunk(&decoder, request)? {
            (region, Chunk::Sparse(cells)) => (region, Some(indices_of(&cells, self.axes.len())), cells.into_parts().1),
            (region, Chunk::Dense(cells)) => (region, None, cells),
        };
        let values = self.values(&decoder, cells)?;

        // Of the pieces that have a cell, the one with the greatest depth counts.
        let depth = if request.rows.is_empty() { -1 } else { 0 };
        let opening = format!("{{\"n\":{},\"depth\":{depth},\"lengths\":{:?}", self.number, request.lengths);
        for start in (0..values.len()).step_by(PIECE_CELLS) {
            let len = PIECE_CELLS.min(values.len() - start);
            let indices = match &listed {
                Some(listed) => listed.iter().map(|indices| indices.slice(start, len)).collect(),
                None => indices_in(&region, start as u64, (start + len) as u64),
            };
            let mut piece = opening.clone();
            for (dim, indices) in self.axes.iter().zip(&indices) {
                piece += &format!(",\"i{dim}\":");
                put_values(&mut piece, indices)?;
            }
            piece += &format!(",\"v{}\":", self.number);
            put_values(&mut piece, &values.slice(start, len))?;
            sink(piece + "}")?;
        }
        Ok(())
    }
}

fn send_pieces(request: &str, sink: &mut dyn FnMut(String) -> Result<()>) -> Result<()> {
    let unreadable = |error| Error::Invalid(format!("this is no request of a view that ndlake has printed: {error}"));
    let request: Request = serde_json::from_str(request).map_err(unreadable)?;
    let subject: Subject = serde_json::from_str(&request.subject).map_err(unreadable)?;
    subject.send_pieces(&request, sink).map_err(|error| error.about(format_args!("tensor {:?}", subject.name)))
}

/// Gives `sink` the pieces for a view's request. A failure is a piece too, which the view raises as its own error.
pub fn answer(request: &str, sink: &mut dyn FnMut(String) -> Result<()>) -> Result<()> {
    send_pieces(request, sink).or_else(|error| sink(serde_json::json!({"error": error.to_string()}).to_string()))
}
