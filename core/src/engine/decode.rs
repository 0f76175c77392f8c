//! Decodes one chunk from its rows alone.

use arrow::array::RecordBatch;
use ndlake_array::{Region, Result, Selection, fail};

use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::read::chunk_info::Chunk;
use crate::rows::given::{chain_of, verified_rows};
use crate::rows::row::Row;

/// Decodes a chunk of a tensor from its row and the rows of that row's chain, which may come in any order. Returns the
/// box around its cells, and the cells.
///
/// `origin` is where the chunk begins in the tensor. It differs from the rows' own only if steps were dropped or moved.
pub fn decode_rows(spec: &TensorSpec, origin: &[u64], rows: &[RecordBatch]) -> Result<(Region, Chunk)> {
    spec.check()?;
    let rows = verified_rows(rows, |_| true)?;
    let Some(own) = rows.values().max_by_key(|row| row.header.chain.len()) else {
        fail!(Damaged, "a chunk has no row")
    };
    let chain = chain_of(own.header.id(), &rows)?;
    if chain.len() != rows.len() {
        fail!(Invalid, "{} rows were given, and the chunk at {:?} has {}", rows.len(), own.header.origin, chain.len());
    }

    let origin = if spec.layout.chunks().is_some() { origin } else { &own.header.origin };
    let is_on_grid = |chunks: &[u64]| {
        origin.iter().zip(chunks).zip(&spec.shape).all(|((at, chunk), len)| at % chunk == 0 && at < len)
    };
    if origin.len() != spec.shape.len() || !spec.layout.chunks().is_none_or(is_on_grid) {
        fail!(Invalid, "no chunk of a tensor of shape {:?} begins at {origin:?}", spec.shape);
    }
    match Row::decode_chain(Coder { spec, origin }, None, &chain)? {
        Content::Sparse(mut cells) => {
            cells.permute(&spec.natural_order());
            let region = cells.bounds().unwrap_or_else(|| Region::whole(&vec![0; origin.len()]));
            Selection::of_region(&region).check(&spec.shape)?;
            Ok((region, Chunk::Sparse(cells)))
        }
        dense => {
            let region = Region::of_chunk(origin, &spec.grid(), &spec.shape);
            let cells = dense.into_dense(&region.extent, spec)?;
            Ok((region, Chunk::Dense(cells)))
        }
    }
}
