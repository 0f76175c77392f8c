//! Dense queries as arrays: fields of cells over shared axes, read and computed box by box.

pub(crate) mod accumulators;
pub(crate) mod fetch;
pub(crate) mod field;
pub(crate) mod kernels;
pub(crate) mod keys;
pub(crate) mod pick;
pub(crate) mod program;
mod provider;
pub(crate) mod reduction;
pub(crate) mod table;
