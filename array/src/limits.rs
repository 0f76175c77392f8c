//! How large shapes and chunks may be.

use crate::error::Result;
use crate::fail;
use crate::region::volume;

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 32;

/// The most bytes that one stored chunk may decode to. For a sparse chunk, each coordinate counts as eight bytes.
pub const MAX_CHUNK_BYTES: usize = 64 << 20;

/// Refuses too many axes, and one that is too long.
pub fn check_shape(shape: &[u64]) -> Result<()> {
    if shape.len() > MAX_RANK {
        fail!(Limit, "rank {} exceeds the limit of {MAX_RANK}", shape.len());
    }
    if shape.iter().any(|&len| len > i64::MAX as u64) {
        fail!(Limit, "shape {shape:?} has an axis longer than the limit of 2^63 - 1");
    }
    Ok(())
}

/// The bytes that an array of this shape takes in memory.
pub fn byte_size(shape: &[u64], cell_size: usize) -> Result<usize> {
    match isize::try_from(volume(shape).saturating_mul(cell_size as u64)) {
        Ok(size) => Ok(size as usize),
        Err(_) => fail!(
            Limit,
            "a dense array of shape {shape:?} does not fit in memory; select less, or read it as sparse cells"
        ),
    }
}
