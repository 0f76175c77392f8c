//! Small tools for Arrow's arrays: conversions, copying, and masks.

mod convert;
mod copy;
mod masks;

pub use convert::{as_written, canonical, converted, nan_for_null};
pub(crate) use convert::{canonical_double, canonical_single, filled, mapped, numbers};
pub(crate) use copy::{joined, lanes_of, owned, picked, repeated, selected, strided, taken};
pub use masks::holds;
pub(crate) use masks::{bits, both, flags};
