//! Lets `ORDER BY value LIMIT k` read only the chunks whose statistics allow one of the first `k` values.

use datafusion::logical_expr::{ExprSchemable, LogicalPlan, Sort};

use super::scans::{plan_with_first_columns, translator};
use crate::udfs::Computed;

/// The same sort over a scan that is filtered by a bound which all of the first `k` values meet.
pub(super) fn bound(sort: &Sort) -> Option<LogicalPlan> {
    let order = sort.expr.first()?;
    let count = sort.fetch.filter(|&count| count > 0)?;
    if order.nulls_first && order.expr.nullable(sort.input.schema()).ok()? {
        return None;
    }

    let mut input = translator(&sort.input)?;
    let column = input.expr(Computed::unordered(&order.expr))?;
    let bound = input.scan.bound_of_top(&column, count, order.asc)?;
    let input = plan_with_first_columns(input.scan.filter(&bound).ok()?, sort.input.schema())?;
    Some(LogicalPlan::Sort(Sort { input: input.into(), ..sort.clone() }))
}
