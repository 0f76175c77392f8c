//! How the `tiles` codec cuts a chunk into a regular grid of boxes, the tiles.

use ndlake_array::lanes::{self, Lane};
use ndlake_array::{Region, Selection, c_strides, volume};

/// The size to aim at. A tile and its byte planes then fit a second-level cache, and zstd's tables take under a
/// hundredth of it.
const TILE_BYTES: u64 = 128 << 10;

/// The shape of the tiles of a chunk, found by halving the longest axis until a tile is small enough. The axis of the
/// rows, which is the last one longer than 4, counts an eighth of its length, since long rows copy and predict better.
pub(super) fn tile_shape(extent: &[u64], cell_size: usize) -> Vec<u64> {
    let mut tile = extent.to_vec();
    let row_axis = extent.iter().rposition(|&len| len > 4).unwrap_or(0);
    while volume(&tile) * cell_size as u64 > TILE_BYTES * 5 / 4 {
        let weight = |axis: &usize| (tile[*axis] > 1, tile[*axis] * if *axis < row_axis { 8 } else { 1 });
        let Some(axis) = (0..tile.len()).rev().max_by_key(weight) else { break };
        tile[axis] = tile[axis].div_ceil(2);
    }
    tile
}

/// The tiles of a chunk, in C order and with coordinates from the chunk's corner.
pub(crate) fn tiles<'a>(extent: &'a [u64], tile: &'a [u64]) -> impl Iterator<Item = Region> + 'a {
    Selection::all(extent).grid(tile).map(move |origin| Region::of_chunk(&origin, tile, extent))
}

/// Whether a chunk of this extent can have `count` tiles of this shape.
pub(crate) fn fits(extent: &[u64], tile: &[u64], count: usize) -> bool {
    let counts = extent.iter().zip(tile).map(|(len, step)| len.div_ceil(*step));
    tile.len() == extent.len() && !tile.contains(&0) && counts.fold(1, u64::saturating_mul) == count as u64
}

/// Visits the runs of cells that make up a tile. Each `Lane` gives one run's place in the chunk's buffer, as its
/// source, and in the tile's buffer, as its target.
pub(super) fn runs(extent: &[u64], tile: &Region, cell_size: usize, mut visit: impl FnMut(Lane)) {
    let from = c_strides(extent, cell_size);
    let to = c_strides(&tile.extent, cell_size);
    let start = tile.origin.iter().zip(&from).map(|(&at, stride)| at as i64 * stride).sum();
    let axes = (0..extent.len()).map(|axis| vec![Lane::along(from[axis], to[axis], tile.extent[axis])]);
    lanes::walk(axes.collect(), start, 0, &mut visit);
}
