//! Rules that move the work of a plan into its scans. They only translate: what a scan can do is the engine's to say.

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
