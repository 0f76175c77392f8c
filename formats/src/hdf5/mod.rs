//! HDF5, and NetCDF-4 as its convention, read by the HDF Group's library.

mod attributes;
mod chunk_index;
mod dataset;
mod driver;
mod heap;
mod import;
pub(crate) mod library;
mod links;
pub(crate) mod types;

pub(crate) use driver::LINK_BLOCK;
pub(crate) use import::{BARE_DIMENSION, NOT_A_COORDINATE, SCALE_NOTE, is_hdf5, open};
