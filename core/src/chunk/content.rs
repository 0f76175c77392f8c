//! The decoded cells of a row, which holds a dense chunk or a part of a sparse tensor.

use ndlake_array::{Cells, Result, fail, kernels, lanes};

use super::spec::TensorSpec;

/// The number of cells that a sparse row aims at: enough to compress well, few enough to slice finely.
pub(crate) const SPARSE_ROW_CELLS: usize = 16_384;

/// The decoded cells of one row.
#[derive(Debug, Clone)]
pub(crate) enum Content {
    /// The cells of a box of size `extent`, in C order. Cells of the chunk beyond `extent` are fill.
    Dense { extent: Vec<u64>, cells: Vec<u8> },
    /// The cells that differ from the fill value, sorted. For CSF the coordinates are in the layout's axis order.
    Sparse(Cells),
}

impl Content {
    pub fn byte_size(&self) -> usize {
        match self {
            Content::Dense { cells, .. } => cells.len(),
            Content::Sparse(cells) => cells.byte_size(),
        }
    }

    /// Whether every cell has the fill value.
    pub fn is_fill(&self, fill: &[u8]) -> bool {
        match self {
            Content::Dense { cells, .. } => kernels::is_constant(cells, fill),
            Content::Sparse(cells) => cells.is_empty(),
        }
    }

    /// The cells of a dense chunk, cropped or padded with the fill value to the extent `to`.
    pub fn into_dense(self, to: &[u64], spec: &TensorSpec) -> Result<Vec<u8>> {
        match self {
            Content::Dense { extent, cells } if extent.len() == to.len() => {
                Ok(lanes::conform(spec.dtype, cells, &extent, to, &spec.fill))
            }
            _ => fail!(Damaged, "a row does not fit its dense tensor"),
        }
    }

    /// The extent of a dense chunk; empty for sparse cells.
    pub fn extent(&self) -> &[u64] {
        if let Content::Dense { extent, .. } = self { extent } else { &[] }
    }

    /// Whether this is a dense chunk that `longer` becomes when it is cropped.
    pub fn is_crop_of(&self, longer: &Content, spec: &TensorSpec) -> bool {
        let (Content::Dense { extent, cells }, Content::Dense { extent: whole, cells: all }) = (self, longer) else {
            return false;
        };
        if extent.len() != whole.len() || extent.iter().zip(whole).any(|(own, whole)| own > whole) {
            return false;
        }
        if extent.get(1..) == whole.get(1..) {
            return all.starts_with(cells);
        }
        lanes::conform(spec.dtype, all.clone(), whole, extent, &spec.fill) == *cells
    }

    pub fn as_sparse(&self) -> Result<&Cells> {
        match self {
            Content::Sparse(cells) => Ok(cells),
            Content::Dense { .. } => fail!(Damaged, "a dense row in a sparse tensor"),
        }
    }
}
