//! BSGS coordinates: each cell's C-order offset inside its block. Sorted offsets have small gaps.

use strength_reduce::StrengthReducedU64;

use crate::tensor::{c_strides, volume, with_rank};
use crate::{Cells, Result, fail};

pub(super) fn offsets(cells: &Cells, origin: &[u64], block: &[u64]) -> Vec<i64> {
    let (strides, mut offsets) = (c_strides(block, 1), vec![0; cells.len()]);
    with_rank(
        origin.len(),
        #[inline(always)]
        |rank| {
            let (origin, strides) = (&origin[..rank], &strides[..rank]);
            for (offset, point) in offsets.iter_mut().zip(cells.coords().chunks_exact(rank)) {
                *offset = (0..rank).map(|axis| (point[axis] - origin[axis]) as i64 * strides[axis]).sum();
            }
        },
    );
    offsets
}

pub(super) fn coordinates(offsets: &[i64], count: usize, origin: &[u64], block: &[u64]) -> Result<Vec<u64>> {
    let inside = |offset: Option<&i64>| offset.is_none_or(|&offset| (offset as u64) < volume(block));
    if offsets.len() != count
        || !inside(offsets.first())
        || !inside(offsets.last())
        || !offsets.is_sorted_by(|a, b| a < b)
    {
        fail!(Damaged, "the offsets of a block are not ascending positions inside it");
    }
    let mut coords = vec![0; count * origin.len()];
    let lengths: Vec<StrengthReducedU64> = block.iter().map(|&len| StrengthReducedU64::new(len)).collect();
    with_rank(
        origin.len(),
        #[inline(always)]
        |rank| {
            let (origin, lengths) = (&origin[..rank], &lengths[..rank]);
            for (point, &offset) in coords.chunks_exact_mut(rank).zip(offsets) {
                let mut rest = offset as u64;
                for axis in (1..rank).rev() {
                    let (above, at) = StrengthReducedU64::div_rem(rest, lengths[axis]);
                    (rest, point[axis]) = (above, origin[axis] + at);
                }
                point[0] = origin[0] + rest;
            }
        },
    );
    Ok(coords)
}
