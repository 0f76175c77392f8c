//! Gives the aggregates of numbers to the engine's reducer, whatever plan they end up in.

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
            // DataFusion's are right, and its optimizer knows them.
            Aggregate::Count => false,
            Aggregate::Min | Aggregate::Max => matches!(types[..], [DataType::Float32 | DataType::Float64]),
            _ => function.result_type(&types).is_some(),
        });
    let other = if reduces { Reduce::named(name).map(Arc::new) } else { Reduce::replaced(name) };
    other.unwrap_or_else(|| given.clone())
}

fn order_rightly(order: &mut [SortExpr], scope: &Scope) {
    order.iter_mut().for_each(|key| key.expr = ordered(std::mem::take(&mut key.expr), scope));
}

/// DataFusion evaluates the arguments in all rows, also in those that the filter is there to keep them from.
fn guard(arguments: &mut [Expr], filter: Option<&Expr>) {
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
        if let (true, [SortExpr { asc: false, .. }], [_, share]) =
            (Reduce::takes_share(func.name()), &params.order_by[..], &mut params.args[..])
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
    compared.iter_mut().for_each(|argument| *argument = ordered(std::mem::take(argument), scope));
    if !params.distinct {
        order_rightly(&mut params.order_by, scope);
        guard(&mut params.args, params.filter.as_deref());
    }
    Expr::AggregateFunction(AggregateFunction { func: chosen, params })
}

pub(super) fn window(WindowFunction { mut fun, mut params }: WindowFunction, scope: &Scope) -> Expr {
    if let WindowFunctionDefinition::AggregateUDF(function) = &mut fun {
        *function = chosen(function, &params.args, params.distinct, scope);
        guard(&mut params.args, params.filter.as_deref());
    }
    order_rightly(&mut params.order_by, scope);
    params.partition_by.iter_mut().for_each(|key| *key = ordered(std::mem::take(key), scope));
    Expr::from(WindowFunction { fun, params })
}
