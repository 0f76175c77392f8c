//! safetensors files, their shards, and the folders of models that hold them.

pub(crate) mod read;
pub(crate) mod read_folder;
pub(crate) mod write;
pub(crate) mod write_folder;
