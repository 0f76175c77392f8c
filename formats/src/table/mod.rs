//! Tables that are read and written as rows, and not as tensors: the user's own, which a query joins, and the results
//! of queries.

mod geojson;
pub(crate) mod read;
pub(crate) mod write;
