//! Writing a DataFrame to a tensor or a group, as one version.
//!
//! A frame has *keys*, which say where a row goes by an index or a label for each leading axis, and *values*, each of
//! which goes to one tensor. A value is one cell, or an array of cells for the further axes.
//!
//! The driver sorts out the `columns`, has Spark `survey` them, settles the `shapes` and the `axes`, and `prepare`s the
//! tensors. Each `task` uploads its chunks and returns a receipt, and the driver `commit`s them all.
//! The connector has its rows `route`d to the tasks in bulk, which `gather` them.

mod axes;
mod cells;
mod columns;
mod commit;
mod create;
mod frame;
mod gather;
mod intent;
mod keys;
mod labels;
mod plan;
mod prepare;
mod route;
mod shapes;
mod survey;
mod task;

pub(crate) use columns::{is_blank, position_of};
pub(crate) use frame::MAX_LABELS;
pub use frame::{Frame, Queried, Total, Totals};
pub(crate) use gather::Gatherer;
pub(crate) use intent::Intent;
pub use plan::Writing;
pub(crate) use plan::begin_at;
pub use prepare::Planned;
pub(crate) use route::{Router, Routing};
pub use task::Task;
