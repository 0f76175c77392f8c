//! Temporary files for data that outgrows the memory budget.

pub(crate) mod copies;
pub(crate) mod file;
pub(crate) mod map;
