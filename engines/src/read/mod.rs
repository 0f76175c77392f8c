//! Reading a tensor or a group in parts, each of which one task turns into rows.

mod excerpts;
mod parts;
mod plan;
mod rows;

pub use excerpts::Excerpts;
pub use parts::Part;
pub use plan::Reading;
pub(crate) use plan::{Form, PARTITION_BYTES};
