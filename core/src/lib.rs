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
//! What these pages show is supported, and keeps working in later releases. Name Arrow, chrono and
//! object_store types through the re-exports here, since they follow those crates' versions.

#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod attributes;
mod chunk;
mod columnar;
mod conventions;
mod credentials;
mod delta;
mod engine;
mod handle;
mod history;
mod lake;
mod maintain;
mod metadata;
mod meter;
mod options;
mod random;
mod read;
mod rows;
mod spill;
mod store;
mod stream;
mod typed;
mod write;

pub use attributes::Attributes;
pub use chunk::derived::{CatalogStamp, Derivation, Derived};
pub use chunk::filter::Filter;
pub use chunk::rounding::Landmarks;
pub use chunk::spec::{Codec, Layout, TensorSpec};
pub use conventions::{Catalog, Conventions, Edit, Race, Side};
pub use credentials::{CredentialSource, Credentials};
pub use delta::features::Features;
pub use handle::Lake;
pub use history::name::{Glob, is_within, split_name};
pub use history::version::{At, Version};
pub use maintain::compact::{CompactOptions, CompactReport};
pub use maintain::expire::{ExpireOptions, ExpireReport};
pub use maintain::retention::Retention;
pub use maintain::routine::{MaintainOptions, MaintainReport};
pub use maintain::tasks::Workers;
pub use maintain::usage::{LakeUsage, TensorUsage, VersionCounts};
pub use maintain::vacuum::{VacuumOptions, VacuumReport};
pub use maintain::verify::{Damage, VerifyReport};
pub use metadata::names::{Ref, RefKind};
pub use meter::IoStats;
pub use ndlake_array::{
    Array, Axis, CellList, Cells, Class, Conflict, DType, DenseSource, Error, Fault, Index, Kind, LinkedFile,
    MAX_CHUNK_BYTES, MAX_RANK, Occupied, Piece, Region, Result, Run, Scalar, Selection, Setting, SparseSource, Stamp,
    Stats, TimeUnit, chunks_for_slices, fail, slabs,
};
pub use ndlake_runtime::interrupt::{check_interrupt, with_interrupt};
pub use options::Options;
pub use read::chunk_cache::ChunkCache;
pub use read::chunk_info::{Chunk, ChunkInfo};
pub use read::diff::TensorDiff;
pub use read::diff_cells::Difference;
pub use read::row_reader::ReadStats;
pub use read::slice::Slice;
pub use read::snapshot::Snapshot;
pub use read::tensor::Tensor;
pub use store::inputs::{FileListing, Files};
pub use store::location::local_path;
pub use typed::{TypedAttribute, overlaid, without_notes};
pub use write::merge::Merged;
pub use write::options::{Duplicates, LayoutChoice, WriteOptions};
pub use write::receipt::Receipt;
pub use write::source::Source;
pub use write::transaction::Transaction;
pub use write::turns::Turn;
pub use {arrow, chrono, object_store};

/// What ndlake's other crates need from this one. It is no part of the supported API, and may change in any release.
pub mod internal {
    pub use crate::chunk::choose::block_shape;
    pub use crate::delta::engine::{Engine, Select};
    pub use crate::engine::decode::decode_rows;
    pub use crate::engine::excerpt::{Chained, Listed, Outline, RowsNeeded, depths, root_keys, rows_needed};
    pub use crate::engine::open::{check_table, open_rows, open_through};
    pub use crate::rows::given::data_schema;
    pub use crate::write::scratch::Scratch;
}

#[cfg(test)]
#[path = "../../tests/src/mutation.rs"]
mod mutation;
#[cfg(test)]
mod mutation_tests;
