//! The files that people bring, as sources of cells, and the files that they leave with.
//!
//! [`open`] tells a file's format by its content. [`import`] writes files' tensors to a
//! transaction, and [`export`] writes slices to a file.

#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod anndata;
mod archive;
mod blob;
mod columnar;
mod columns;
mod combine;
mod detect;
mod hdf5;
mod import;
mod input;
mod ipc;
mod link;
mod model;
mod model_folder;
mod netcdf;
mod npy;
mod null_masks;
mod pattern;
mod place;
mod raw;
mod record;
mod safetensors;
mod scipy;
mod single_cell;
mod spooled;
mod spreadsheet;
mod table;
mod text;
mod type_code;
mod write;
mod zarr;
mod zarr_codecs;
mod zarr_keys;
mod zarr_links;
mod zarr_metadata;

pub use detect::open;
pub use import::{ImportOptions, ImportReport, import};
pub use input::{Input, InputTensor, ReadOptions};
pub use link::link_variable;
pub use ndlake_dataset::Combine;
pub use pattern::expand;
pub use place::Destination;
pub use spreadsheet::inert;
pub use table::file::TableFile;
pub use write::Staging;
pub use write::{Selected, export};
