//! Lets one query aggregate variables of a group that have different dimensions, without counting any cell twice.
//!
//! The group's table repeats a variable along the dimensions that it lacks. A *call* is one aggregate, such as
//! `sum(t)`, and a *formula* is a selected column or a `HAVING` that is built from calls. Each formula gives what it
//! would give alone, because its calls are filtered to the first step of their *spare* dimensions: those that only
//! other formulas need.
//!
//! A group's table has `rank` columns for its dimensions, and then one for each variable. A table is known by its
//! address in memory, which is in the `origin` of each of its columns.

use std::collections::HashMap;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, ScalarUDF, lit};

use super::mentions::{Mention, Mentions, NumberSet, named_by};
use super::scope::with_exprs;
use crate::error::external;
use crate::lineage::Inputs;
use crate::udfs::StepOf;

/// The numbers of the calls that stand in one selected column, or in one `HAVING`.
struct Formula {
    calls: Vec<usize>,
    is_selected: bool,
}

fn aggregate_below(node: &LogicalPlan) -> Option<&Aggregate> {
    match node.inputs()[..] {
        [LogicalPlan::Aggregate(aggregate)] => Some(aggregate),
        [input @ (LogicalPlan::Filter(_) | LogicalPlan::Window(_))] => aggregate_below(input),
        _ => None,
    }
}

/// For the calls of each aggregate of a plan, its formulas. The selected ones come first.
fn formulas(plan: &LogicalPlan) -> Result<HashMap<Vec<Expr>, Vec<Formula>>> {
    let mut found = HashMap::<_, Vec<Formula>>::new();
    plan.apply_with_subqueries(|node| {
        let Some(aggregate) = aggregate_below(node) else { return Ok(TreeNodeRecursion::Continue) };
        let first_call = aggregate.schema.fields().len() - aggregate.aggr_expr.len();
        for expr in node.expressions() {
            let columns =
                expr.column_refs().into_iter().filter_map(|column| aggregate.schema.maybe_index_of_column(column));
            let calls = columns.filter_map(|column| column.checked_sub(first_call)).collect();
            let is_selected = matches!(node, LogicalPlan::Projection(_));
            found.entry(aggregate.aggr_expr.clone()).or_default().push(Formula { calls, is_selected });
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

/// Takes the columns that each call of a formula names, and returns those over whose dimensions each call runs.
///
/// Calls that share a variable run over the same rows, as in `sum(t * weight) / sum(weight)`. A call without a
/// variable, such as `count(*)`, runs over the rows of all others.
fn with_shared_columns(mut columns: Vec<NumberSet>, rank: usize) -> Vec<NumberSet> {
    let all = NumberSet::from_iter(columns.iter().flatten().copied());
    let has_variable = Vec::from_iter(columns.iter().map(|own| own.range(rank..).next().is_some()));
    for _ in 0..columns.len() {
        for own in 0..columns.len() {
            let shares = |other: &&NumberSet| other.range(rank..).any(|variable| columns[own].contains(variable));
            let more = Vec::from_iter(columns.iter().filter(shares).flatten().copied());
            columns[own].extend(more);
        }
    }
    columns
        .into_iter()
        .zip(has_variable)
        .map(|(own, has_variable)| if has_variable { own } else { all.clone() })
        .collect()
}

/// One group's table under an aggregate.
struct AggregatedGroup<'a> {
    address: usize,
    table: &'a Mention,
    inputs: &'a Inputs,
}

impl AggregatedGroup<'_> {
    fn refuse<T>(&self) -> Result<T> {
        let path = &self.table.group.path;
        plan_err!(
            "the variables of {path:?} in this query have different dimensions; aggregate each in a query of its own"
        )
    }

    /// The group's columns that a call names.
    fn columns_of(&self, call: &Expr) -> NumberSet {
        let columns = named_by(call, self.inputs).into_iter().filter_map(|origin| origin.column);
        columns.filter(|(table, _)| *table == self.address).map(|(_, column)| column).collect()
    }

    /// For each call, the dimensions of the rows that the call does not need.
    fn spare_dims(&self, calls: &[Expr], formulas: &[Formula]) -> Result<Vec<NumberSet>> {
        let rank = self.table.rank();
        let spare = &self.table.dims()? - &self.table.dims_of(&self.table.in_rows);
        let of = |columns: NumberSet| match columns.range(rank..).next() {
            Some(_) => &spare - &self.table.dims_of(&columns),
            None => NumberSet::new(),
        };
        let mut found = vec![None; calls.len()];
        for formula in formulas {
            let columns =
                with_shared_columns(formula.calls.iter().map(|&call| self.columns_of(&calls[call])).collect(), rank);
            for (&call, dims) in formula.calls.iter().zip(columns.into_iter().map(of)) {
                let chosen = found[call].get_or_insert_with(|| dims.clone());
                if *chosen != dims && formula.is_selected {
                    return self.refuse();
                }
            }
        }
        Ok(found.into_iter().zip(calls).map(|(dims, call)| dims.unwrap_or_else(|| of(self.columns_of(call)))).collect())
    }

    /// The condition that a row lies at the first step of a dimension.
    fn is_first_step(&self, dim: usize) -> Result<Expr> {
        let mut columns =
            self.inputs.schemas.iter().flat_map(|(schema, origins)| schema.columns().into_iter().zip(origins));
        let Some((column, _)) = columns.find(|(_, origin)| origin.column == Some((self.address, dim))) else {
            return self.refuse();
        };
        let step = match &self.table.group.coordinates[dim] {
            Some(coordinate) => {
                ScalarUDF::from(StepOf::of(coordinate).map_err(external)?).call(vec![Expr::Column(column)])
            }
            None => Expr::Column(column),
        };
        Ok(step.eq(lit(0i64)))
    }
}

/// Adds conditions to the `FILTER` of an aggregate's call.
fn with_conditions(call: Expr, conditions: &[Expr]) -> Result<Expr> {
    let add = |expr| {
        let Expr::AggregateFunction(mut call) = expr else { return Ok(Transformed::no(expr)) };
        let all = call.params.filter.take().map(|filter| *filter).into_iter().chain(conditions.iter().cloned());
        call.params.filter = all.reduce(Expr::and).map(Box::new);
        Ok(Transformed::yes(Expr::AggregateFunction(call)))
    };
    call.transform_up(add).data()
}

/// Filters the calls of each aggregate in a plan to the first step of their spare dimensions.
pub(super) fn count_once(plan: LogicalPlan, mentions: &Mentions) -> Result<LogicalPlan> {
    let formulas = formulas(&plan)?;
    let rewrite = |node: LogicalPlan| {
        let LogicalPlan::Aggregate(Aggregate { aggr_expr: calls, .. }) = &node else {
            return Ok(Transformed::no(node));
        };
        let inputs = Inputs::of(&node);
        let mut conditions = HashMap::<Expr, Vec<Expr>>::new();
        for (&address, table) in mentions {
            let group = AggregatedGroup { address, table, inputs: &inputs };
            let spare_dims = group.spare_dims(calls, formulas.get(calls).map_or(&[], Vec::as_slice))?;
            for (call, dims) in calls.iter().zip(spare_dims) {
                for dim in dims {
                    conditions.entry(call.clone()).or_default().push(group.is_first_step(dim)?);
                }
            }
        }
        if conditions.is_empty() {
            return Ok(Transformed::no(node));
        }
        let filtered = |expr: Expr| match conditions.get(&expr) {
            Some(conditions) => with_conditions(expr, conditions),
            None => Ok(expr),
        };
        with_exprs(node, filtered).map(Transformed::yes)
    };
    plan.transform_up_with_subqueries(rewrite).data()
}
