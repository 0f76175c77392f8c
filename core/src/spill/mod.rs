//! What outgrows the memory budget goes to a temporary file.

pub(crate) mod copies;
pub(crate) mod file;
pub(crate) mod map;
