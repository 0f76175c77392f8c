//! HDF5, and NetCDF-4 as its convention. The HDF Group's library reads and writes the files.

mod attributes;
mod chunk_index;
mod dataset;
mod driver;
mod heap;
mod library;
pub(crate) mod read;
mod types;
mod walk;
pub(crate) mod write;
mod write_cells;
mod write_dataset;
mod write_netcdf4;
