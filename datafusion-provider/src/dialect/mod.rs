//! The analyzer rules that decide what a query means. They run before DataFusion's own analysis.

mod aggregates;
mod comparisons;
mod counting;
mod dates;
mod groups;
mod indices;
mod mentions;
mod numbers;
mod rewrite;
mod scope;

pub(crate) use dates::as_dates;
pub(crate) use indices::ambiguity;
pub(crate) use rewrite::{Dialect, Tables};
