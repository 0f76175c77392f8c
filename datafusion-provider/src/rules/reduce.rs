//! Moves an aggregate into the scan below it. A *scan* is the compute engine's description of some rows.
//!
//! If the groups form a grid, the scan computes the whole aggregate. Otherwise it computes partial aggregates, which
//! DataFusion merges.

use arrow::compute::SortOptions;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate as AggregateNode, Expr, ExprSchemable, LogicalPlan, SortExpr, cast};
use ndlake_compute::{self as compute, Aggregate, Call, Scan};

use super::scans::{plan_reading, plan_with_columns, plan_with_first_columns, renamed, translator, unaliased};
use crate::translate::Translator;
use crate::udfs::{Computed, Reduce, aggregate_named};

pub(super) fn sort_keys(input: &mut Translator<'_>, order: &[SortExpr]) -> Option<Vec<(compute::Expr, SortOptions)>> {
    let key = |key: &SortExpr| {
        let options = SortOptions { descending: !key.asc, nulls_first: key.nulls_first };
        Some((input.expr(Computed::unordered(&key.expr))?, options))
    };
    order.iter().map(key).collect()
}

/// The engine's call for an aggregate of this name.
pub(super) fn call(input: &mut Translator<'_>, name: &str, arguments: &[Expr], filter: Option<&Expr>) -> Option<Call> {
    let mut function = aggregate_named(name)?;
    let mut arguments = Vec::from_iter(arguments);
    if Reduce::takes_share(name) {
        function = Reduce::at_share(function, arguments.pop()?.as_literal()?)?;
    }
    if function == Aggregate::Count {
        // What is never NULL need not be read to be counted.
        arguments.retain(|argument| {
            !matches!(argument, Expr::Column(_) | Expr::Literal(..)) || argument.nullable(input.schema).unwrap_or(true)
        });
    }
    let filter = match filter {
        Some(filter) => Some(input.expr(filter)?),
        None => None,
    };
    Some(Call { function, arguments: input.all(arguments)?, filter })
}

/// One aggregate of a plan.
enum Output {
    Plain(Call),
    /// `first_value(label ORDER BY value)`. The call finds the number, in C order, of the cell with the extreme value.
    /// The expression is the label to look up at that cell.
    LabelAt(Call, compute::Expr),
}

impl Output {
    fn of(input: &mut Translator<'_>, AggregateFunction { func, params }: &AggregateFunction) -> Option<Output> {
        if params.distinct || params.null_treatment.is_some() {
            return None;
        }
        let filter = params.filter.as_deref();
        match (func.name(), &params.args[..], &params.order_by[..]) {
            (name, arguments, []) => call(input, name, arguments, filter).map(Output::Plain),
            (name @ ("first_value" | "last_value"), [label], [order]) => {
                let is_first = name == "first_value";
                // This call of `count` serves only to translate the filter.
                let mut call = call(input, "count", &[], filter)?;
                call.function = Aggregate::Position {
                    is_least: order.asc == is_first,
                    does_null_win: order.nulls_first == is_first,
                };
                call.arguments = vec![input.expr(Computed::unordered(&order.expr))?, input.scan.add_position()?];
                Some(Output::LabelAt(call, input.expr(label)?))
            }
            _ => None,
        }
    }

    fn call(&self) -> &Call {
        let (Output::Plain(call) | Output::LabelAt(call, _)) = self;
        call
    }
}

/// The aggregate as one scan, if its groups form a grid.
fn whole(node: &AggregateNode, input: &Scan, keys: &[compute::Expr], outputs: &[Output]) -> Option<LogicalPlan> {
    let groups = input.aggregate(keys, &Vec::from_iter(outputs.iter().map(|output| output.call().clone())))?;
    let result = |(column, output): (usize, &Output)| match output {
        Output::Plain(_) => Some(compute::Expr::Column(column)),
        Output::LabelAt(_, label) => input.label_at(label, compute::Expr::Column(column)),
    };
    let results = (keys.len()..).zip(outputs).map(result).collect::<Option<Vec<_>>>()?;
    plan_with_columns(groups, (0..keys.len()).map(compute::Expr::Column).chain(results), &node.schema)
}

/// The aggregate as a scan of partial aggregates, and a node above it that merges them.
fn in_parts(node: &AggregateNode, input: Scan, keys: &[compute::Expr], outputs: &[Output]) -> Option<LogicalPlan> {
    let plain = |output: &Output| if let Output::Plain(call) = output { Some(call.clone()) } else { None };
    let calls = outputs.iter().map(plain).collect::<Option<Vec<_>>>()?;
    if calls.iter().any(|call| call.function.is_holistic()) {
        return None;
    }
    let types =
        |call: &Call| call.arguments.iter().map(|argument| input.type_of(argument).ok()).collect::<Option<Vec<_>>>();
    let types = calls.iter().map(types).collect::<Option<Vec<_>>>()?;
    let partial = input.partial(keys, &calls).ok()?;
    let totals = partial.groups().ok()?;

    let partial = plan_reading(partial)?;
    let mut columns = partial.schema().columns().into_iter().map(Expr::Column);
    let keys = Vec::from_iter(columns.by_ref().take(keys.len()));
    let mut merges = Vec::new();
    for ((call, types), reducer) in calls.iter().zip(types).zip(totals.reducers()) {
        let state = columns.by_ref().take(reducer.state_types().len()).collect();
        merges.push(Reduce::merging(call.function, types).call(state));
    }
    let merged = partial.aggregate(keys, merges).ok()?;

    let mut columns = Vec::new();
    for ((table, field), wanted) in merged.schema().iter().zip(node.schema.fields()) {
        let column = Expr::Column((table, field).into());
        let has_type = field.data_type() == wanted.data_type();
        columns.push(if has_type { column } else { cast(column, wanted.data_type().clone()) });
    }
    renamed(merged, columns, &node.schema)
}

/// A plan that does the aggregate in its input's scan, if it can.
pub(super) fn fuse(node: &AggregateNode, allows_large_results: bool) -> Option<LogicalPlan> {
    let mut input = translator(&node.input)?;
    input.scan.allow_large_results(allows_large_results);
    let keys = input.all(node.group_expr.iter().map(|key| Computed::unordered(unaliased(key))))?;
    let calls = node
        .aggr_expr
        .iter()
        .map(|call| if let Expr::AggregateFunction(call) = unaliased(call) { Some(call) } else { None });
    let calls = calls.collect::<Option<Vec<_>>>()?;

    if let [AggregateFunction { func, params }] = calls[..]
        && func.name() == "array_agg"
        && let [item] = &params.args[..]
        && !params.distinct
        && params.filter.is_none()
        && params.null_treatment.is_none()
    {
        let item = input.expr(item)?;
        let order = sort_keys(&mut input, &params.order_by)?;
        return plan_with_first_columns(input.scan.lists(&keys, &item, &order)?, &node.schema);
    }

    let outputs = calls.into_iter().map(|call| Output::of(&mut input, call)).collect::<Option<Vec<_>>>()?;
    whole(node, &input.scan, &keys, &outputs).or_else(|| in_parts(node, input.scan, &keys, &outputs))
}
