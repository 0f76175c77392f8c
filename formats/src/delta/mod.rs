//! Plain Delta tables, which hold rows and no tensors.

pub(crate) mod read;
pub(crate) mod write;
