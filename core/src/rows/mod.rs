//! Parquet files of data rows: packing, locating and fetching.

pub(crate) mod data_file;
mod data_writer;
pub(crate) mod fetch;
pub(crate) mod links;
pub(crate) mod locate;
pub(crate) mod open;
pub(crate) mod packer;
pub(crate) mod row;
pub(crate) mod row_index;
pub(crate) mod schema;
