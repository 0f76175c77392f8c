//! Parquet files of Rust values, as both the log's checkpoints and the rows need them.

pub(crate) mod column;
pub(crate) mod compression;
pub(crate) mod parquet_file;
