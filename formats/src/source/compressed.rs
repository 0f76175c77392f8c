//! Sparse matrices that are stored as vectors of pointers, indices and values, as SciPy, AnnData and 10x do.

use ndlake_core::{DenseSource, Kind, Region, Result, fail, slabs};

/// The cells of an array one by one, in C order.
pub(crate) struct Items<'a> {
    pub array: &'a dyn DenseSource,
    slabs: Box<dyn Iterator<Item = Region>>,
    /// The cells of the current slab.
    held: Vec<u8>,
    /// How many bytes of `held` have been given out.
    used: usize,
}

impl<'a> Items<'a> {
    pub fn new(array: &'a dyn DenseSource) -> Self {
        Items { array, slabs: Box::new(slabs(array.shape(), 1 << 18)), held: Vec::new(), used: 0 }
    }

    /// One row of a two-dimensional array.
    pub fn row(array: &'a dyn DenseSource, row: u64) -> Self {
        let part = move |slab: Region| Region { origin: vec![row, slab.origin[0]], extent: vec![1, slab.extent[0]] };
        Items { slabs: Box::new(slabs(&array.shape()[1..], 1 << 18).map(part)), ..Items::new(array) }
    }

    /// The bytes of the next cell.
    pub fn cell(&mut self) -> Result<&[u8]> {
        if self.used == self.held.len() {
            let Some(slab) = self.slabs.next() else {
                fail!(BadFile, "the arrays of the sparse matrix differ in length")
            };
            self.held = self.array.read(&slab)?.into_bytes()?.into_owned();
            self.used = 0;
        }
        self.used += self.array.dtype().size();
        Ok(&self.held[self.used - self.array.dtype().size()..self.used])
    }

    /// The next cell of an array of integers.
    pub fn integer(&mut self) -> Result<i64> {
        let is_signed = self.array.dtype().kind() == Kind::Signed;
        let cell = self.cell()?;
        let mut wide = [if is_signed && cell[cell.len() - 1] >= 0x80 { 0xff } else { 0 }; 8];
        wide[..cell.len()].copy_from_slice(cell);
        Ok(i64::from_le_bytes(wide))
    }

    /// The next cell as an index, which must not be negative.
    pub fn index(&mut self) -> Result<u64> {
        let index = self.integer()?;
        u64::try_from(index).or_else(|_| fail!(BadFile, "the sparse matrix has the negative index {index}"))
    }
}

type Visit<'a> = &'a mut dyn FnMut([u64; 2], &[u8]) -> Result<()>;

/// Gives `visit` the row, the column and the value of each stored cell of a CSR or BSR matrix. In BSR, `data` has two
/// more axes for the cells of a block. For CSC, the caller swaps row and column.
pub(crate) fn compressed(
    pointers: &dyn DenseSource,
    indices: &dyn DenseSource,
    data: &dyn DenseSource,
    visit: Visit<'_>,
) -> Result<()> {
    let [height, width] = [1, 2].map(|axis| data.shape().get(axis).copied().unwrap_or(1));
    let mut ends = Items::new(pointers);
    let mut indices = Items::new(indices);
    let mut values = Items::new(data);
    let mut start = 0;
    for pointer in 0..pointers.shape()[0] {
        let end = ends.index()?;
        if end < start || pointer == 0 && end > 0 {
            fail!(BadFile, "the sparse matrix's indptr does not ascend from 0");
        }
        for _ in start..end {
            let top = (pointer - 1).saturating_mul(height);
            let left = indices.index()?.saturating_mul(width);
            for cell in 0..height.saturating_mul(width) {
                visit([top.saturating_add(cell / width), left.saturating_add(cell % width)], values.cell()?)?;
            }
        }
        start = end;
    }
    Ok(())
}
