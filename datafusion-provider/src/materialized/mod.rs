//! Materialized views: planning their queries, choosing what to refresh and in which order, and pyramids.
//!
//! A refresh plans a view's query twice: on the present state, and on a version that has the sources as the last refresh
//! read them. `statements::view` compares the two, and writes what differs.

mod commits;
mod plan;
mod pyramid;
mod refresh;
mod statement;

pub use commits::{Maintained, RefreshReport, maintain, refresh, refresh_in};
pub use pyramid::{PyramidOptions, pyramid};
pub use refresh::Refreshed;
pub(crate) use statement::{Change, ViewStatement, explain};
