//! NetCDF's classic format. NetCDF-4 is a convention within HDF5, and lives with that format.

pub(crate) mod read;
