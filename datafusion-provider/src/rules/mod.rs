//! Optimizer rules. Most move the work of a plan into its scans, and only translate: the compute engine decides what a
//! scan can do. `budget` adapts the physical plan to the memory budget.

mod align;
pub(crate) mod budget;
mod fuse;
mod points;
mod reduce;
mod resolve;
mod scans;
mod top;
mod window;

pub(crate) use fuse::Fuse;
pub(crate) use resolve::{Resolving, prepared};
pub(crate) use scans::as_scan;
