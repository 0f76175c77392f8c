//! Turns the pieces of a link into cells.
//!
//! A link is a row that refers to cells in files outside the lake. It lists pieces: each is a box of the chunk, with
//! the range of bytes that holds its cells and the filters, such as compression, that were applied to those bytes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use ndlake_array::lanes::Lane;
use ndlake_array::{Array, DType, Piece, Region, Result, c_strides, fail};

use crate::chunk::filter::Filter;

/// It is cheaper to read this many unwanted bytes of a linked file than to make another request.
pub(super) const MERGE_GAP: u64 = 16 << 10;

/// Adds `piece` to `out` if its box passes `is_wanted`. An unfiltered piece whose cells lie far apart in its file is
/// halved first, again and again, until no piece has long gaps.
pub(super) fn split_at_gaps(piece: Piece, cell_size: usize, is_wanted: &dyn Fn(&Region) -> bool, out: &mut Vec<Piece>) {
    let Piece { region, strides, .. } = &piece;
    if !is_wanted(region) {
        return;
    }
    let widest_axis = (0..strides.len()).max_by_key(|&axis| (region.extent[axis] - 1) * strides[axis]);
    let has_gaps = piece.filters.is_empty() && piece.length > region.volume() * cell_size as u64 + MERGE_GAP;
    let Some(axis) = widest_axis.filter(|_| has_gaps && piece.file.is_some()) else {
        out.push(piece);
        return;
    };

    let mut low = region.clone();
    low.extent[axis] /= 2;
    let mut high = region.clone();
    high.origin[axis] = low.end(axis);
    high.extent[axis] -= low.extent[axis];
    for half in [low, high] {
        if let Some(half) = piece.cropped(&half, cell_size) {
            split_at_gaps(half, cell_size, is_wanted, out);
        }
    }
}

/// Undoes the piece's filters on its `stored` bytes, the last filter first, and checks the size of the result.
pub(super) fn undo_filters(piece: &Piece, stored: Bytes) -> Result<Bytes> {
    // A filter may store cells in a wider dtype.
    let limit = (8 * piece.size as usize + (1 << 16)).min(Filter::MAX_BYTES);
    let undo = |bytes: Bytes, filter: &String| filter.parse::<Filter>()?.undo(&bytes, limit).map(Bytes::from);
    let cause = match catch_unwind(AssertUnwindSafe(|| piece.filters.iter().rev().try_fold(stored, undo))) {
        Ok(Ok(bytes)) if bytes.len() as u64 == piece.size => return Ok(bytes),
        Ok(Ok(bytes)) => format!("a chunk has {} bytes instead of {}", bytes.len(), piece.size),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "a chunk is corrupt".to_owned(),
    };
    let url = piece.file.as_ref().map_or("", |file| &file.url);
    fail!(Damaged, "the linked file {url:?} at byte {}: {cause}", piece.offset)
}

/// Whether a piece covers a chunk of this `extent` with little-endian cells in C order, so that it needs no copy.
pub(super) fn is_whole_chunk(piece: &Piece, extent: &[u64], cell_size: usize) -> bool {
    let strides = c_strides(extent, cell_size);
    let matches_along = |axis: usize| {
        piece.region.extent[axis] == extent[axis] && (extent[axis] == 1 || piece.strides[axis] == strides[axis] as u64)
    };
    !piece.big_endian && (0..extent.len()).all(matches_along)
}

/// Copies a piece from its decoded `bytes` into the `cells` of a chunk of this `extent`.
pub(super) fn copy_piece(piece: &Piece, bytes: &[u8], dtype: DType, extent: &[u64], cells: &mut [u8]) -> Result<()> {
    let region = &piece.region;
    let stride_of = |(&stride, &len): (&u64, &u64)| if len > 1 { stride as i64 } else { 0 };
    let from_strides = Vec::from_iter(piece.strides.iter().zip(&region.extent).map(stride_of));
    let array = Array::strided(dtype, &region.extent, &from_strides, piece.start as usize, bytes)?
        .with_big_endian(piece.big_endian);

    let to_strides = c_strides(extent, dtype.size());
    let corner: i64 = region.origin.iter().zip(&to_strides).map(|(&at, stride)| at as i64 * stride).sum();
    let lane_along = |axis: usize| vec![Lane::along(from_strides[axis], to_strides[axis], region.extent[axis])];
    array.copy((0..region.extent.len()).map(lane_along).collect(), 0, &mut cells[corner as usize..]);
    Ok(())
}
