//! PNG pictures of two-dimensional slices.

mod colour_bar;
pub(crate) mod write;
