//! Reading: plan -> fetch -> decode -> place.

mod diff;
mod place;
mod plan;
pub(crate) mod rows;
mod slice;
mod snapshot;
mod tensor;

pub use diff::{Difference, TensorDiff};
pub use plan::ChunkInfo;
pub use rows::ReadStats;
pub use slice::Slice;
pub(crate) use slice::non_fill_cells;
pub use snapshot::Snapshot;
pub use tensor::{Chunk, Tensor};
