//! A scan says which rows are wanted, as plain data, and gives them as Arrow batches.

mod aggregate;
mod arrange;
mod cells;
mod dense;
mod join;
mod pairs;
mod partial;
mod plan;
mod rows;
mod split;
mod tables;
mod window;

pub use cells::DenseCells;
pub use dense::{Dense, Dim, Steps};
pub use plan::Scan;
pub use tables::{GroupTable, Member, distinct_names};
pub use window::Line;
