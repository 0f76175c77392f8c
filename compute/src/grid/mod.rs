//! A grid is a table whose rows are the cells of one shape, and whose columns are indices, labels and fields.
//!
//! A `Pipeline` reads a grid in blocks, which the cores share, and evaluates each block in pieces that stay in the CPU
//! cache. A `Reduction` aggregates a grid into a smaller grid of groups.

mod block;
mod call;
mod changes;
mod chunk_rows;
mod column;
mod computed;
mod drive;
mod listing;
mod pass;
mod pipeline;
mod prepare;
mod reduced;
mod reduction;
mod table;
mod tracing;

pub(crate) use block::Place;
pub use call::Call;
pub(crate) use changes::{Diff, History};
pub(crate) use chunk_rows::ChunkRows;
pub(crate) use column::Column;
pub(crate) use computed::Computed;
pub(crate) use drive::Pace;
pub(crate) use listing::Listing;
pub(crate) use pass::Key;
pub(crate) use pipeline::Pipeline;
pub(crate) use reduced::Reduced;
pub(crate) use reduction::Reduction;
pub use table::Dependence;
pub(crate) use table::Grid;
