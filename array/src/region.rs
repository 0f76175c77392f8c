//! Boxes of cells.

use std::fmt;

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
    #[inline]
    pub fn end(&self, axis: usize) -> u64 {
        self.origin[axis].saturating_add(self.extent[axis])
    }

    /// The number of cells, saturating.
    #[inline]
    pub fn volume(&self) -> u64 {
        volume(&self.extent)
    }

    /// The chunk of a regular grid that starts at `origin`, cut off at the tensor's `shape`.
    pub fn of_chunk(origin: &[u64], chunks: &[u64], shape: &[u64]) -> Self {
        let extent =
            origin.iter().zip(chunks).zip(shape).map(|((&at, &chunk), &len)| chunk.min(len.saturating_sub(at)));
        Region { origin: origin.to_vec(), extent: extent.collect() }
    }

    /// Sets `point` to the coordinates of the cell with this C-order index.
    #[inline]
    pub fn point_at(&self, mut index: u64, point: &mut [u64]) {
        for ((at, low), len) in point.iter_mut().zip(&self.origin).zip(&self.extent).rev() {
            *at = low + index % len;
            index /= len;
        }
    }

    /// The box that becomes this one when axis `order[i]` is made the `i`-th.
    pub fn before_permuting(&self, order: &[usize]) -> Region {
        let mut before = self.clone();
        for (position, &axis) in order.iter().enumerate() {
            before.origin[axis] = self.origin[position];
            before.extent[axis] = self.extent[position];
        }
        before
    }

    /// The same box, further along each axis by `offset`.
    pub fn shifted(&self, offset: &[u64]) -> Region {
        Region { origin: self.origin.iter().zip(offset).map(|(at, by)| at + by).collect(), extent: self.extent.clone() }
    }

    /// The cells that two boxes have in common, which may be none.
    pub fn intersection(&self, other: &Region) -> Region {
        let origin: Vec<u64> = self.origin.iter().zip(&other.origin).map(|(a, b)| *a.max(b)).collect();
        let length = |(axis, &low): (usize, &u64)| self.end(axis).min(other.end(axis)).saturating_sub(low);
        Region { extent: origin.iter().enumerate().map(length).collect(), origin }
    }

    /// Whether two boxes have a cell in common.
    pub fn overlaps(&self, other: &Region) -> bool {
        (0..self.origin.len())
            .all(|axis| self.origin[axis].max(other.origin[axis]) < self.end(axis).min(other.end(axis)))
    }

    /// The smallest box that holds both boxes.
    pub fn hull(&self, other: &Region) -> Region {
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
#[inline]
pub fn volume(shape: &[u64]) -> u64 {
    shape.iter().fold(1, |product, &len| product.saturating_mul(len))
}

/// C-order strides in multiples of `unit`.
pub fn c_strides(shape: &[u64], unit: usize) -> Vec<i64> {
    let mut strides = vec![unit as i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as i64);
    }
    strides
}
