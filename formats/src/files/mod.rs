//! From a path, a URL or a pattern to the tensors of each file, whatever its format.

mod anndata;
pub(crate) mod detect;
pub(crate) mod opener;
pub(crate) mod pattern;
mod single_cell;
