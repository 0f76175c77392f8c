//! Fields that are computed from other fields.

mod contraction;
mod formula;
mod frames;
mod halo;
mod lists;
mod nearest;
mod neighbours;
mod sampled;
mod sparse_product;
mod windows;

pub(crate) use contraction::Contraction;
pub use formula::Formula;
pub(crate) use frames::Frames;
pub use halo::Edge;
pub(crate) use lists::Lists;
pub use nearest::Metric;
pub(crate) use nearest::Nearest;
pub(crate) use neighbours::Neighbours;
pub use sampled::Between;
pub(crate) use sampled::Sampled;
pub(crate) use sparse_product::SparseProduct;
pub(crate) use windows::Windows;
