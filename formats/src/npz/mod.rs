//! NumPy's `.npz` archives, and SciPy's sparse matrices in them.

pub(crate) mod read;
mod scipy;
pub(crate) mod write;
