//! A query's result as something other than rows: a tensor, a change to one, or an array.

pub(crate) mod array;
pub(crate) mod change;
mod coordinates;
mod source;
pub(crate) mod store;
