//! The numbers that identify a version and a tensor's rows.
//!
//! A lake has other numbers that look the same: the version of the Delta log, the sequence number of a commit, the id
//! of a write. These types keep them apart. The public API gives version numbers as plain `u64`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::chunk::spec::TensorSpec;

/// The number of a version: 1, 2, 3, ... across all branches of a lake.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct VersionNumber(pub u64);

impl VersionNumber {
    /// Stands for the empty lake, before its first version.
    pub const NONE: Self = VersionNumber(0);
    pub const FIRST: Self = VersionNumber(1);

    pub fn next(self) -> Self {
        VersionNumber(self.0 + 1)
    }

    /// Where the version stands in the list of all versions. For [`Self::NONE`] that is beyond any list.
    pub fn index(self) -> usize {
        (self.0 as usize).wrapping_sub(1)
    }

    /// The number as the key column `slot` of a metadata row holds it.
    pub fn to_slot(self) -> i64 {
        self.0 as i64
    }
}

impl fmt::Display for VersionNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<VersionNumber> for u64 {
    fn from(number: VersionNumber) -> u64 {
        number.0
    }
}

/// The column `tensor_id`. Tensors with one id can share rows, and their rows can serve as each other's bases.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct TensorId(pub i64);

impl TensorId {
    /// The id of a new tensor, which is positive. It depends only on the name and the description, so that independent
    /// workers agree on it.
    pub fn of(name: &str, spec: &TensorSpec) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{name}\0{}\0{}\0{}\0", spec.dtype, spec.layout.name(), spec.codec.name()).as_bytes());
        let hash = hasher.update(&spec.fill).update(bytemuck::cast_slice(&spec.grid())).finalize();
        let bits = hash.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        TensorId((bits >> 2) as i64 + 1)
    }
}
