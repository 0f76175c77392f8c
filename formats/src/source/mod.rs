//! What the readers of all formats are made of: the bytes of a file, and the tensors that are found in them.

#[cfg(any(feature = "npz", feature = "zarr"))]
pub(crate) mod archive;
pub(crate) mod blob;
pub(crate) mod compressed;
pub(crate) mod input;
pub(crate) mod raw;
pub(crate) mod record;
pub(crate) mod spooled;
pub(crate) mod variables;
