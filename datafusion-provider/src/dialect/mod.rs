//! What a query means: the steps that come before DataFusion's own analysis.

mod aggregates;
mod comparisons;
mod counting;
mod dates;
mod groups;
mod indices;
mod numbers;
mod rewrite;
mod scope;
mod uses;

pub(crate) use dates::as_dates;
pub(crate) use indices::ambiguity;
pub(crate) use rewrite::{Dialect, Tables};
