//! Reading and writing Rust values as Parquet, for both the checkpoints of the Delta log and the lake's rows.

pub(crate) mod column;
pub(crate) mod compression;
pub(crate) mod parquet_file;
