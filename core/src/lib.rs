//! Versioned dense and sparse tensors in an ordinary Delta Lake table.
//!
//! ```
//! use ndlake_core::{Array, DType, Lake, Selection, WriteOptions};
//! # let folder = tempfile::tempdir().unwrap();
//! # let location = folder.path().to_str().unwrap();
//!
//! let lake = Lake::open(location)?;
//! let mut tx = lake.begin()?;
//! tx.write("counts", &Array::new(DType::UInt8, &[2, 3], vec![1, 2, 3, 4, 5, 6])?, &WriteOptions::default())?;
//! tx.commit("first")?;
//!
//! let mut tx = lake.begin()?;
//! tx.write_at("counts", &[1, 1], &Array::new(DType::UInt8, &[1, 1], vec![50])?)?;
//! tx.commit("one cell")?;
//!
//! let row = Selection::parse("1", &[2, 3])?;
//! assert_eq!(lake.head()?.tensor("counts")?.read(&row)?, [4, 50, 6]);
//! assert_eq!(lake.at(1)?.tensor("counts")?.read(&row)?, [4, 5, 6]);
//! # Ok::<(), ndlake_core::Error>(())
//! ```
//!
//! Every call blocks, uses all cores, and may be made from any thread.
//!
//! What these pages show is supported, and keeps working in later releases. Hidden items serve
//! ndlake's other crates, and may change. Name Arrow, chrono and object_store types through the
//! re-exports here, since they follow those crates' versions.

#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

#[cfg(any(target_endian = "big", not(target_pointer_width = "64")))]
compile_error!("ndlake needs a 64-bit little-endian processor");

mod codec;
mod error;
mod history;
mod lake;
mod layout;
mod maintain;
mod meter;
mod parallel;
mod read;
mod storage;
mod tensor;
mod write;

pub use error::{Conflict, Error, Fault, Result};
pub use history::{At, Version};
pub use lake::{Lake, Options};
pub use layout::Stats;
pub use maintain::{
    CompactOptions, CompactReport, Damage, ExpireOptions, ExpireReport, LakeUsage, TensorUsage, VacuumOptions,
    VacuumReport, VerifyReport,
};
pub use meter::IoStats;
pub use parallel::{check_interrupt, with_interrupt};
pub use read::{Chunk, ChunkInfo, Difference, ReadStats, Slice, Snapshot, Tensor, TensorDiff};
pub use tensor::{
    Array, Attributes, Axis, Cells, Codec, DType, DenseSource, Index, Kind, Layout, MAX_CHUNK_BYTES, MAX_RANK, Region,
    Run, Scalar, Selection, SparseSource, TensorSpec, TimeUnit, chunks_for_slices,
};
pub use write::{Duplicates, LayoutChoice, Merged, Receipt, Ref, RefKind, Source, Transaction, WriteOptions};

pub use {arrow, chrono, object_store};
#[doc(hidden)]
pub use {
    storage::files::Files,
    tensor::{CF_PACKING, CF_UNITS, CellList, CfTime, Glob, slabs},
};

#[cfg(test)]
mod mutation_tests;
