//! FROSTT's `.tns` files of sparse tensors.

pub(crate) mod read;
pub(crate) mod write;
