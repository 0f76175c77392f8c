//! What a tensor is: dtype, shape, selections, grids and cells in memory. No I/O.

mod array;
mod axis;
mod cells;
mod cf;
pub(crate) mod chunking;
mod dtype;
pub(crate) mod lanes;
pub(crate) mod name;
mod number;
mod region;
mod selection;
mod spec;
mod to_arrow;

pub use array::{Array, DenseSource};
pub use axis::{Axis, Run};
pub(crate) use cells::with_rank;
pub use cells::{CellList, Cells, SparseSource};
pub use cf::{CF_PACKING, CF_UNITS, CfTime};
pub use chunking::{chunks_for_slices, slabs};
pub use dtype::{DType, Kind, TimeUnit};
pub use name::Glob;
pub use number::Scalar;
pub use region::Region;
pub(crate) use region::{byte_size, c_strides, volume};
pub use selection::{Index, Selection};
pub use spec::{Attributes, Codec, Layout, MAX_CHUNK_BYTES, MAX_RANK, TensorSpec};
pub(crate) use spec::{MAX_BLOCK_VOLUME, check_shape};
