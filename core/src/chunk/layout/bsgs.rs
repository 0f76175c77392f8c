//! The coordinates of a row in the layout BSGS, which holds the sparse cells of one block of a regular grid.
//!
//! Each cell is stored as its C-order offset inside the block. Sorted offsets have small gaps, and so compress well.

use ndlake_array::kernels::vectorised;
use ndlake_array::{Cells, Result, c_strides, fail, volume, with_rank};
use strength_reduce::StrengthReducedU64;

/// The offset of each cell in the block of shape `block` that begins at `origin`.
pub(crate) fn offsets(cells: &Cells, origin: &[u64], block: &[u64]) -> Vec<i64> {
    let strides = c_strides(block, 1);
    let mut offsets = vec![0; cells.len()];
    with_rank(
        origin.len(),
        #[inline(always)]
        |rank| {
            let origin = &origin[..rank];
            let strides = &strides[..rank];
            for (offset, point) in offsets.iter_mut().zip(cells.coords().chunks_exact(rank)) {
                *offset = (0..rank).map(|axis| (point[axis] - origin[axis]) as i64 * strides[axis]).sum();
            }
        },
    );
    offsets
}

/// The inverse of [`offsets`]: the coordinates of `count` cells, one point after another.
pub(crate) fn coordinates(offsets: &[i64], count: usize, origin: &[u64], block: &[u64]) -> Result<Vec<u64>> {
    let inside = |offset: Option<&i64>| offset.is_none_or(|&offset| (offset as u64) < volume(block));
    let is_ascending = vectorised(
        #[inline(always)]
        || offsets.windows(2).fold(true, |all, pair| all & (pair[0] < pair[1])),
    );
    if offsets.len() != count || !inside(offsets.first()) || !inside(offsets.last()) || !is_ascending {
        fail!(Damaged, "the offsets of a block are not ascending positions inside it");
    }

    let mut coords = vec![0; count * origin.len()];
    if volume(block) <= u32::MAX.into() {
        // Multiplying by the inverse needs no branch, and is exact while dividend and divisor fit 32 bits.
        let invert = |len: u64| u64::MAX / len;
        let divide = |rest: u64, inverse: u64| ((u128::from(rest + 1) * u128::from(inverse)) >> 64) as u64;
        unravel(offsets, origin, block, &mut coords, invert, divide);
    } else {
        unravel(offsets, origin, block, &mut coords, StrengthReducedU64::new, |rest, len| rest / len);
    }
    Ok(coords)
}

/// One axis of a block.
#[derive(Clone, Copy)]
struct Axis<D> {
    origin: u64,
    len: u64,
    /// `len`, in a form that is quick to divide by.
    divisor: D,
}

/// Writes the point of each offset to `coords`. `prepare` turns the length of an axis into a divisor for `divide`.
fn unravel<D: Copy>(
    offsets: &[i64],
    origin: &[u64],
    block: &[u64],
    coords: &mut [u64],
    prepare: impl Fn(u64) -> D,
    divide: impl Fn(u64, D) -> u64,
) {
    let axes: Vec<Axis<D>> =
        origin.iter().zip(block).map(|(&origin, &len)| Axis { origin, len, divisor: prepare(len) }).collect();
    // The axes before this one have length 1, so no division is needed from here outwards.
    let outermost = block.iter().position(|&len| len > 1).unwrap_or(0);
    with_rank(
        axes.len(),
        #[inline(always)]
        |rank| {
            let axes = &axes[..rank];
            for (point, &offset) in coords.chunks_exact_mut(rank).zip(offsets) {
                let mut rest = offset as u64;
                for axis in (1..rank).rev() {
                    let Axis { origin, len, divisor } = axes[axis];
                    let above = if axis > outermost { divide(rest, divisor) } else { 0 };
                    point[axis] = origin + (rest - above * len);
                    rest = above;
                }
                point[0] = axes[0].origin + rest;
            }
        },
    );
}

#[test]
fn offsets_become_their_coordinates_at_the_edges_of_large_blocks() {
    for block in
        [[1, 1, 1], [1, 65_535, 65_537], [3, 1, (1 << 30) + 7], [1 << 16, 1 << 16, 1], [5, 1 << 20, (1 << 38) - 1]]
    {
        let region = crate::Region { origin: vec![7, 8, 9], extent: block.to_vec() };
        let last = volume(&block) - 1;
        for offset in [0, block[2] - 1, block[2], last / 2, last + 1 - block[2], last].map(|at| at.min(last)) {
            let mut point = [0; 3];
            region.point_at(offset, &mut point);
            assert_eq!(coordinates(&[offset as i64], 1, &region.origin, &block).unwrap(), point);
        }
    }
}
