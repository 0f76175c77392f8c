//! A scan says which rows are wanted, as plain data, and gives them as Arrow batches.

mod aggregate;
mod arrange;
mod axes;
mod cells;
mod changes;
mod cube;
mod dense;
mod group_table;
mod join;
mod partial;
mod places;
mod plan;
mod portions;
mod rows;
mod split;
mod tables;
mod top;
mod window;

pub use cells::DenseCells;
pub use cube::Cube;
pub use dense::{Dense, Dim, Steps};
pub use group_table::{GroupColumns, GroupDim, GroupTable};
pub use places::Places;
pub use plan::Scan;
pub use portions::{Portion, Sizing};
pub use tables::{Member, distinct_names};
pub use window::Line;
