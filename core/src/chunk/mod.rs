//! What one row holds: a tensor's description, the three layouts, the codecs and Parquet pages. No I/O.

pub(crate) mod choose;
pub(crate) mod codec;
pub(crate) mod coder;
pub(crate) mod content;
mod delta_packed;
pub(crate) mod derived;
pub(crate) mod filter;
mod layout;
pub(crate) mod page;
mod planes;
pub(crate) mod rounding;
pub(crate) mod spec;
pub(crate) mod wire;
pub(crate) mod zstd;
