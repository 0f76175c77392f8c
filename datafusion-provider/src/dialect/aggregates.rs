//! Hands the aggregates of numbers to the compute engine's reducer, so that they give the same result inside a scan and
//! above one.
//!
//! The *share* of a quantile is its fraction, such as 0.9. `ordered` wraps a float so that its NaNs sort last.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction, WindowFunctionDefinition};
use datafusion::logical_expr::{AggregateUDF, Expr, SortExpr, lit, when};
use ndlake_compute::Aggregate;

use super::comparisons::ordered;
use super::scope::Scope;
use crate::udfs::{Reduce, aggregate_named};

/// The function that is to run a call: the reducer if that takes the arguments, and else DataFusion's own.
fn chosen(given: &Arc<AggregateUDF>, arguments: &[Expr], is_distinct: bool, scope: &Scope) -> Arc<AggregateUDF> {
    let name = given.name();
    let values = &arguments[..arguments.len().saturating_sub(usize::from(Reduce::takes_share(name)))];
    let types = Vec::from_iter(values.iter().map(|value| scope.type_of(value)));
    let reduces = !is_distinct
        && aggregate_named(name).is_some_and(|function| match function {
            // DataFusion's counts are right, and its optimizer knows them.
            Aggregate::Count => false,
            Aggregate::Min | Aggregate::Max => matches!(types[..], [DataType::Float32 | DataType::Float64]),
            _ => function.result_type(&types).is_some(),
        });
    let other = if reduces { Reduce::named(name).map(Arc::new) } else { Reduce::replaced(name) };
    other.unwrap_or_else(|| given.clone())
}

fn sort_nan_last(order: &mut [SortExpr], scope: &Scope) {
    for key in order {
        key.expr = ordered(std::mem::take(&mut key.expr), scope);
    }
}

/// Wraps each argument that could fail in `CASE WHEN filter`. DataFusion evaluates the arguments of an aggregate in all
/// rows, also in those that its filter excludes.
fn guard_arguments(arguments: &mut [Expr], filter: Option<&Expr>) {
    let can_fail = |argument: &Expr| {
        argument.any_column_refs()
            && argument.exists(|expr| Ok(!matches!(expr, Expr::Column(_) | Expr::Literal(..)))).unwrap_or(true)
    };
    for argument in arguments.iter_mut().filter(|argument| can_fail(argument)) {
        if let Some(Ok(guarded)) = filter.map(|filter| when(filter.clone(), argument.clone()).end()) {
            *argument = guarded;
        }
    }
}

pub(super) fn aggregate(AggregateFunction { func, mut params }: AggregateFunction, scope: &Scope) -> Expr {
    let chosen = chosen(&func, &params.args, params.distinct, scope);
    if chosen.inner().is::<Reduce>() {
        // `WITHIN GROUP (ORDER BY x DESC)` counts its share from the other end.
        if Reduce::takes_share(func.name())
            && let [SortExpr { asc: false, .. }] = &params.order_by[..]
            && let [_, share] = &mut params.args[..]
        {
            *share = lit(1.0) - std::mem::take(share);
        }
        params.order_by.clear();
    }

    let compared = match func.name() {
        "arg_min" | "arg_max" => params.args.get_mut(1..).unwrap_or_default(),
        _ if params.distinct && params.order_by.is_empty() => &mut params.args[..],
        _ => &mut [],
    };
    for argument in compared {
        *argument = ordered(std::mem::take(argument), scope);
    }
    if !params.distinct {
        sort_nan_last(&mut params.order_by, scope);
        guard_arguments(&mut params.args, params.filter.as_deref());
    }
    Expr::AggregateFunction(AggregateFunction { func: chosen, params })
}

pub(super) fn window(WindowFunction { mut fun, mut params }: WindowFunction, scope: &Scope) -> Expr {
    if let WindowFunctionDefinition::AggregateUDF(function) = &mut fun {
        *function = chosen(function, &params.args, params.distinct, scope);
        guard_arguments(&mut params.args, params.filter.as_deref());
    }
    sort_nan_last(&mut params.order_by, scope);
    for key in &mut params.partition_by {
        *key = ordered(std::mem::take(key), scope);
    }
    Expr::from(WindowFunction { fun, params })
}
