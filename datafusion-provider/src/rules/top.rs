//! `ORDER BY value LIMIT k` reads only the chunks that can have one of those values.

use datafusion::logical_expr::{ExprSchemable, LogicalPlan, Sort};

use super::scans::{plan_of_first, translator};
use crate::udfs::Computed;

pub(super) fn bound(sort: &Sort) -> Option<LogicalPlan> {
    let order = sort.expr.first()?;
    let count = sort.fetch.filter(|&count| count > 0)?;
    (!order.nulls_first || !order.expr.nullable(sort.input.schema()).ok()?).then_some(())?;
    let mut input = translator(&sort.input)?;
    let column = input.expr(Computed::unordered(&order.expr))?;
    let bound = input.scan.bound_of_top(&column, count, order.asc)?;
    let input = plan_of_first(input.scan.filter(&bound).ok()?, sort.input.schema())?;
    Some(LogicalPlan::Sort(Sort { input: input.into(), ..sort.clone() }))
}
