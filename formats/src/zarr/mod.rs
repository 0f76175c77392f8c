//! Zarr stores of version 2 and 3, in folders, on object stores or in zip files.

mod array;
mod codec_list;
mod codecs;
mod items;
pub(crate) mod keys;
mod links;
mod metadata;
pub(crate) mod read;
pub(crate) mod write;
