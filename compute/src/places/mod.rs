//! Where points and polygons lie on the grid of a group.

mod cover;
mod locate;
mod polygons;

pub use cover::{Covered, Edges, covered};
pub use locate::{nearest_cells, on_axis};
pub use polygons::Shape;
