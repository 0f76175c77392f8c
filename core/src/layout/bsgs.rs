//! BSGS coordinates: each cell's C-order offset inside its block. Sorted offsets have small gaps.

use crate::tensor::{c_strides, volume};
use crate::{Cells, Result, fail};

pub(super) fn offsets(cells: &Cells, origin: &[u64], block: &[u64]) -> Vec<i64> {
    let strides = c_strides(block, 1);
    let offset = |point: &[u64]| {
        point.iter().zip(origin).zip(&strides).map(|((at, low), stride)| (at - low) as i64 * stride).sum()
    };
    cells.coords().chunks_exact(origin.len()).map(offset).collect()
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
    // Advances an odometer by each gap, which seldom needs more than the last wheel.
    let (mut relative, mut previous) = (vec![0u64; origin.len()], 0);
    for (point, &offset) in coords.chunks_exact_mut(origin.len()).zip(offsets) {
        let mut carry = (offset - previous) as u64;
        previous = offset;
        for (at, &len) in relative.iter_mut().zip(block).rev() {
            *at += carry;
            if *at < len {
                break;
            }
            (carry, *at) = (*at / len, *at % len);
        }
        point.iter_mut().zip(&relative).zip(origin).for_each(|((at, relative), low)| *at = low + relative);
    }
    Ok(coords)
}
