//! A field is a dense array of values that can be read in parts: a tensor, or an operator's result.

mod along;
mod excerpt;
mod held;
mod operator;
mod placed;
mod points;
mod stored;
mod uses;

pub(crate) use along::Along;
pub(crate) use excerpt::{Counting, Excerpt};
pub(crate) use held::Held;
pub(crate) use operator::{Field, Input, Operator, Reach, by_boxes, narrowed, plain_chunks, with_decoder};
pub(crate) use placed::{Arranged, Placed};
pub(crate) use points::Points;
pub(crate) use stored::SetCells;
pub use stored::Stored;
pub(crate) use uses::{Beyond, SlidingWindow, Used, Uses};
