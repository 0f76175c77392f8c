//! The scalar and aggregate functions that ndlake adds to DataFusion's, or puts in their place.

mod accumulators;
mod arg_extremes;
mod attribute;
mod computed;
mod dates;
mod index;
mod reduce;
mod signed;
mod user;

use datafusion::prelude::SessionContext;

pub(crate) use computed::{Computed, math_named};
pub(crate) use dates::{DateOperation, InCalendar, part_named};
pub(crate) use index::{INDEX, StepOf, index};
pub(crate) use reduce::{Reduce, aggregate_named};
pub(crate) use signed::SIGNED;
pub(crate) use user::UserFunction;

/// Registers the functions that the tables of a lake need in any context.
pub(crate) fn register_for_tables(context: &SessionContext) {
    for function in [attribute::attribute(), index::index(), signed::signed()] {
        context.register_udf(function);
    }
    for function in arg_extremes::arg_extremes() {
        context.register_udaf(function);
    }
}

/// Registers the further functions of ndlake's own sessions. Some replace DataFusion's functions of the same name.
pub(crate) fn register_for_sessions(context: &SessionContext) {
    for function in computed::named().into_iter().chain(dates::named()) {
        context.register_udf(function);
    }
    for function in reduce::named() {
        context.register_udaf(function);
    }
}
