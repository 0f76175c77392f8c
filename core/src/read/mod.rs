//! Reading goes through four stages. `plan` lists the chunks that a selection touches, `row_reader` fetches their rows,
//! the codecs decode those, and `place` copies the cells into the result. `chunks` drives the stages.

pub(crate) mod chunk_cache;
pub(crate) mod chunk_info;
mod chunks;
pub(crate) mod collected;
pub(crate) mod diff;
pub(crate) mod diff_cells;
pub(crate) mod history;
pub(crate) mod linked;
mod place;
mod plan;
pub(crate) mod regroup;
pub(crate) mod row_reader;
pub(crate) mod slice;
pub(crate) mod snapshot;
pub(crate) mod stamps;
pub(crate) mod tensor;
mod update;
