//! Bytes in, bytes out: kernels, compression, deltas and Parquet pages. No I/O.

mod delta_packed;
pub(crate) mod dense;
pub(crate) mod kernels;
pub(crate) mod page;
mod patch;
pub(crate) mod planes;
mod predict;
pub(crate) mod wire;
pub(crate) mod zstd;

use crate::{Result, fail};

/// The `codec` column: what a row's payload means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowCodec {
    Raw,
    Shuffle,
    Predict,
    Subtract,
    Patch,
    /// All cells of a sparse row.
    Cells,
    /// The cells of a sparse row that differ from its base.
    Changes,
}

impl RowCodec {
    /// In the order of their numbers in a row index.
    pub const ALL: [RowCodec; 7] =
        [Self::Raw, Self::Shuffle, Self::Predict, Self::Subtract, Self::Patch, Self::Cells, Self::Changes];

    pub fn name(self) -> &'static str {
        ["raw", "shuffle", "predict", "subtract", "patch", "cells", "changes"][self as usize]
    }

    pub fn named(name: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|codec| codec.name() == name) {
            Some(codec) => Ok(codec),
            None => fail!(Damaged, "unknown codec {name:?}"),
        }
    }

    pub fn is_sparse(self) -> bool {
        matches!(self, Self::Cells | Self::Changes)
    }
}

pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
