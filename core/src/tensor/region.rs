//! Boxes of cells, and sizes that may not fit a machine word.

use std::fmt;

use crate::{Result, fail};

/// A box of cells.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Region {
    /// The lowest coordinate.
    pub origin: Vec<u64>,
    /// The length along each axis.
    pub extent: Vec<u64>,
}

impl Region {
    /// All of a tensor of this shape.
    pub fn whole(shape: &[u64]) -> Self {
        Region { origin: vec![0; shape.len()], extent: shape.to_vec() }
    }

    /// One past the last coordinate along `axis`.
    pub fn end(&self, axis: usize) -> u64 {
        self.origin[axis].saturating_add(self.extent[axis])
    }

    /// The number of cells, saturating.
    pub fn volume(&self) -> u64 {
        volume(&self.extent)
    }

    /// The chunk of a regular grid that starts at `origin`, cut off at the tensor's `shape`.
    #[doc(hidden)]
    pub fn of_chunk(origin: &[u64], chunks: &[u64], shape: &[u64]) -> Self {
        let extent =
            origin.iter().zip(chunks).zip(shape).map(|((&at, &chunk), &len)| chunk.min(len.saturating_sub(at)));
        Region { origin: origin.to_vec(), extent: extent.collect() }
    }

    /// Sets `point` to the coordinates of the cell with this C-order index.
    #[doc(hidden)]
    pub fn point_at(&self, mut index: u64, point: &mut [u64]) {
        for ((at, low), len) in point.iter_mut().zip(&self.origin).zip(&self.extent).rev() {
            (*at, index) = (low + index % len, index / len);
        }
    }

    pub(crate) fn overlaps(&self, other: &Region) -> bool {
        (0..self.origin.len())
            .all(|axis| self.origin[axis].max(other.origin[axis]) < self.end(axis).min(other.end(axis)))
    }

    /// The smallest box that holds both.
    pub(crate) fn hull(&self, other: &Region) -> Region {
        let origin: Vec<u64> = self.origin.iter().zip(&other.origin).map(|(a, b)| *a.min(b)).collect();
        let extent = origin.iter().enumerate().map(|(axis, low)| self.end(axis).max(other.end(axis)) - low).collect();
        Region { origin, extent }
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes: Vec<String> =
            (0..self.origin.len()).map(|axis| format!("{}:{}", self.origin[axis], self.end(axis))).collect();
        write!(f, "[{}]", axes.join(", "))
    }
}

/// The product of the extents, saturating.
pub(crate) fn volume(shape: &[u64]) -> u64 {
    shape.iter().fold(1, |product, &len| product.saturating_mul(len))
}

/// The bytes that an array of this shape takes in memory.
pub(crate) fn byte_size(shape: &[u64], cell_size: usize) -> Result<usize> {
    match isize::try_from(volume(shape).saturating_mul(cell_size as u64)) {
        Ok(size) => Ok(size as usize),
        Err(_) => fail!(
            Limit,
            "a dense array of shape {shape:?} does not fit in memory; select less, or read it as sparse cells"
        ),
    }
}

/// C-order strides in multiples of `unit`.
pub(crate) fn c_strides(shape: &[u64], unit: usize) -> Vec<i64> {
    let mut strides = vec![unit as i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as i64);
    }
    strides
}
