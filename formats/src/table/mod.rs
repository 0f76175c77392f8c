//! Tables whose rows are no cells: the user's own, which a query joins, and the results of queries.

pub(crate) mod read;
pub(crate) mod write;
