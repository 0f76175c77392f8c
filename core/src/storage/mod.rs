//! The physical layer: stores, the Delta log, Parquet files and ranged fetches. All the I/O.

mod cache;
mod column;
pub(crate) mod commit;
mod compression;
pub(crate) mod data_file;
mod data_writer;
pub(crate) mod fetch;
pub(crate) mod file;
pub(crate) mod files;
mod local;
pub(crate) mod locate;
pub(crate) mod log;
pub(crate) mod meta_file;
pub(crate) mod packer;
pub(crate) mod parquet_file;
mod records;
mod remote;
pub(crate) mod row;
pub(crate) mod row_index;
mod s3;
mod schema;
pub(crate) mod store;
pub(crate) mod table;
