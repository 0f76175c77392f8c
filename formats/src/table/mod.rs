//! The user's own tables, for joins: files whose rows are no cells.

mod csv;
mod delta;
pub(crate) mod file;
