//! Reading: plan -> fetch -> decode -> place.

pub(crate) mod chunk_info;
mod chunks;
pub(crate) mod collected;
pub(crate) mod diff;
mod follow;
pub(crate) mod linked;
mod place;
mod plan;
pub(crate) mod row_reader;
pub(crate) mod slice;
pub(crate) mod snapshot;
pub(crate) mod tensor;
