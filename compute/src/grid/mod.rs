//! A grid is a table whose rows are cells of one shape, and whose columns are indices, labels and fields.

mod block;
mod changes;
mod chunk_rows;
mod column;
mod computed;
mod drive;
mod listing;
mod pipeline;
mod reduction;
mod table;

pub(crate) use block::Place;
pub(crate) use changes::{Diff, History};
pub(crate) use chunk_rows::ChunkRows;
pub(crate) use column::Column;
pub(crate) use computed::Computed;
pub(crate) use drive::Pace;
pub(crate) use listing::Listing;
pub(crate) use pipeline::Pipeline;
pub use reduction::Call;
pub(crate) use reduction::{Key, Reduced, Reduction};
pub use table::Dependence;
pub(crate) use table::Grid;
