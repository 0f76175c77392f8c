//! A field is a dense array of values that can be read in parts: a tensor, or an operator's result.

mod along;
mod held;
mod operator;
mod placed;
mod points;
mod stored;

pub(crate) use along::Along;
pub(crate) use held::Held;
pub(crate) use operator::{Field, Operator, by_boxes, plain_chunks, with_decoder};
pub(crate) use placed::{Arranged, Placed};
pub(crate) use points::Points;
pub(crate) use stored::SetCells;
pub use stored::Stored;
