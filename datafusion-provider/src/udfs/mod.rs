//! The scalar and aggregate functions that ndlake adds to DataFusion's, or puts in their place.

mod accumulators;
mod arg_extremes;
mod attribute;
mod computed;
mod dates;
mod index;
mod reduce;
mod signed;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

pub(crate) use computed::{Computed, math_named};
pub(crate) use dates::{InCalendar, Step, part_named};
pub(crate) use index::{INDEX, StepOf, index};
pub(crate) use reduce::{Reduce, aggregate_named};
pub(crate) use signed::SIGNED;

/// The functions that the tables of a lake need in any context.
pub(crate) fn for_tables() -> (Vec<ScalarUDF>, Vec<AggregateUDF>) {
    (vec![attribute::attribute(), index::index(), signed::signed()], arg_extremes::arg_extremes().to_vec())
}

/// Those of ndlake's own sessions.
pub(crate) fn for_sessions() -> (Vec<ScalarUDF>, Vec<AggregateUDF>) {
    (computed::named().into_iter().chain(dates::named()).collect(), reduce::named())
}
