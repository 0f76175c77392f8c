//! NumPy's `.npy` files.

pub(crate) mod read;
pub(crate) mod write;
