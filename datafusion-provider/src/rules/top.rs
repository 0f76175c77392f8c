//! `ORDER BY value LIMIT k`: k chunks reach their own extreme, so no cell short of the k-th of those is needed.

use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Sort, lit};
use ndlake_core::Kind;

use super::flat::{Leaf, flatten, leaf_index, resolve};
use crate::prune::as_scalar;

pub(super) fn bound(sort: &Sort) -> Option<LogicalPlan> {
    let (order, count, flat) = (sort.expr.first()?, sort.fetch.filter(|&count| count > 0)?, flatten(&sort.input)?);
    let (Leaf::Cells(table), []) = (&flat.leaf, &flat.predicates[..]) else { return None };
    let [member] = &table.members[..] else { return None };
    let ([selection], dtype) = (&member.boxes.0[..], member.tensor.dtype()) else { return None };
    let is_value = leaf_index(&resolve(&order.expr, sort.input.schema(), &flat.columns)?) == Some(table.value_column());
    if !is_value
        || !table.is_uncast()
        || !matches!(dtype.kind(), Kind::Float | Kind::Signed | Kind::Unsigned)
        || member.tensor.grid_size() > 1 << 20
    {
        return None;
    }
    let mut extremes = Vec::new();
    for chunks in member.tensor.plan(selection).ok()? {
        let covered = chunks.ok()?.into_iter().filter(|chunk| selection.covers(chunk.region()));
        extremes.extend(
            covered
                .filter_map(|chunk| chunk.stats()?.range)
                .filter_map(|(low, high)| as_scalar(if order.asc { low } else { high }, dtype)),
        );
    }
    extremes.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    let bound = lit(extremes.get(if order.asc { count - 1 } else { extremes.len().checked_sub(count)? })?.clone());
    let filter = if order.asc { Expr::lt_eq } else { Expr::gt_eq }(order.expr.clone(), bound);
    let input = LogicalPlanBuilder::from(sort.input.clone()).filter(filter).ok()?.build().ok()?;
    Some(LogicalPlan::Sort(Sort { input: input.into(), ..sort.clone() }))
}
