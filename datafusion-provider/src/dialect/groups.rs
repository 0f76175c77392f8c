//! A group's table has rows only along the dimensions that a query needs, so that no variable is counted twice.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, ScalarUDF, TableScan, lit};
use ndlake_compute::GroupTable;

use super::scope::with_exprs;
use crate::error::external;
use crate::exec::Work;
use crate::lineage::{Inputs, origins};
use crate::origin::Origin;
use crate::table::{Content, LakeTable, Subject};
use crate::udfs::StepOf;

type Columns = BTreeSet<usize>;

/// One mention of a group in `FROM`, and those of its columns that the query names.
struct Use {
    path: String,
    group: Arc<GroupTable>,
    /// Anywhere but in the call of an aggregate.
    in_rows: Columns,
    in_calls: Columns,
}

/// By the address of the table.
type Uses = HashMap<usize, Use>;

impl Use {
    fn rank(&self) -> usize {
        self.group.coordinates.len()
    }

    /// The dimensions that some columns are or have.
    fn dims_of<'a>(&self, columns: impl IntoIterator<Item = &'a usize>) -> Columns {
        let dims = |&column: &usize| {
            column.checked_sub(self.rank()).map_or(vec![column], |variable| self.group.variables[variable].1.clone())
        };
        columns.into_iter().flat_map(dims).collect()
    }

    /// The first of the largest variables that has all these dimensions.
    fn holder_of(&self, dims: &Columns) -> Option<&[usize]> {
        self.group.variables.iter().map(|(_, axes)| &axes[..]).find(|axes| dims.iter().all(|dim| axes.contains(dim)))
    }

    /// The dimensions along which the table has rows. If no variable is named, they are those of the largest.
    fn dims(&self) -> Result<Columns> {
        let named = &self.in_rows | &self.in_calls;
        let variables = Vec::from_iter(named.range(self.rank()..));
        let mut dims = self.dims_of(&named);
        if variables.is_empty() {
            dims.extend(self.holder_of(&dims).unwrap_or_default());
        } else if self.holder_of(&self.dims_of(variables.iter().copied())).is_none() {
            let name = |column: usize| self.group.scan.schema().field(column).name().clone();
            let described = |&column: &usize| {
                format!(
                    "{} ({})",
                    name(column),
                    Vec::from_iter(self.dims_of([&column]).into_iter().map(name)).join(", ")
                )
            };
            return plan_err!(
                "these variables of {:?} do not make one table, since none has the dimensions of all: {}; select some that do, or give variables => [...]",
                self.path,
                Vec::from_iter(variables.into_iter().map(described)).join(", ")
            );
        }
        Ok(dims)
    }
}

fn group_read_by(node: &LogicalPlan) -> Option<(&TableScan, &LakeTable)> {
    let LogicalPlan::TableScan(scan) = node else { return None };
    Some((scan, LakeTable::read_by(scan).filter(|table| matches!(table.subject, Subject::Group(..)))?))
}

fn reading(scan: &TableScan, table: LakeTable) -> LogicalPlan {
    LogicalPlan::TableScan(TableScan { source: provider_as_source(Arc::new(table)), ..scan.clone() })
}

/// The origins of the columns that an expression names, also from inside its subqueries.
fn named_by(expr: &Expr, inputs: &Inputs) -> Vec<Origin> {
    let mut named = Vec::new();
    let visited = expr.apply(|expr| {
        let outer = match expr {
            Expr::Column(_) => std::slice::from_ref(expr),
            Expr::ScalarSubquery(subquery) => &subquery.outer_ref_columns,
            Expr::Exists(exists) => &exists.subquery.outer_ref_columns,
            Expr::InSubquery(among) => &among.subquery.outer_ref_columns,
            Expr::SetComparison(comparison) => &comparison.subquery.outer_ref_columns,
            _ => &[],
        };
        for column in outer {
            if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = column {
                named.push(inputs.column(column));
            }
        }
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    });
    visited.map_or(Vec::new(), |_| named)
}

fn note(uses: &mut Uses, named: impl IntoIterator<Item = Origin>, is_in_call: bool) {
    for (address, column) in named.into_iter().filter_map(|origin| origin.column) {
        if let Some(own) = uses.get_mut(&address) {
            if is_in_call { &mut own.in_calls } else { &mut own.in_rows }.insert(column);
        }
    }
}

/// Notes the columns that one node names. Those below it have been noted.
fn note_node(uses: &mut Uses, node: &LogicalPlan) {
    let inputs = Inputs::of(node);
    let named = |exprs: &[Expr]| Vec::from_iter(exprs.iter().flat_map(|expr| named_by(expr, &inputs)));
    match node {
        LogicalPlan::Projection(projection) => {
            let (bare, computed): (Vec<Expr>, Vec<Expr>) =
                projection.expr.iter().cloned().partition(|expr| expr.try_as_col().is_some());
            note(uses, named(&computed), false);
            // `SELECT *` names no column. It only hands them on.
            let bare = named(&bare);
            let hands_on_all = |(address, _): (usize, usize)| {
                uses.get(&address).is_some_and(|own| {
                    let is_there = |column| {
                        own.in_rows.contains(&column)
                            || bare.iter().any(|origin| origin.column == Some((address, column)))
                    };
                    (0..own.group.scan.schema().fields().len()).all(is_there)
                })
            };
            let chosen = Vec::from_iter(bare.iter().filter(|origin| !origin.column.is_some_and(hands_on_all)).cloned());
            note(uses, chosen, false);
        }
        LogicalPlan::Aggregate(aggregate) => {
            note(uses, named(&aggregate.group_expr), false);
            note(uses, named(&aggregate.aggr_expr), true);
        }
        LogicalPlan::Filter(_)
        | LogicalPlan::Join(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Window(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::SubqueryAlias(_) => note(uses, named(&node.expressions()), false),
        _ => note(uses, inputs.all().cloned(), false),
    }
}

/// For each call, the columns of one table that it names, with those of the calls with which it shares a variable.
/// So in `sum(t * weight) / sum(weight)` both sums go over the same rows.
fn linked(mut columns: Vec<Columns>, rank: usize) -> Vec<Columns> {
    for _ in 0..columns.len() {
        for own in 0..columns.len() {
            let shares = |other: &&Columns| other.range(rank..).any(|variable| columns[own].contains(variable));
            let more = Vec::from_iter(columns.iter().filter(shares).flatten().copied());
            columns[own].extend(more);
        }
    }
    columns
}

/// For each call of an aggregate, the conditions that keep it to the first step of the dimensions that only other calls have.
fn first_steps(calls: &[Expr], inputs: &Inputs, address: usize, own: &Use) -> Result<Vec<Vec<Expr>>> {
    let in_table = |call: &Expr| {
        named_by(call, inputs)
            .into_iter()
            .filter_map(|origin| origin.column)
            .filter(|column| column.0 == address)
            .map(|column| column.1)
            .collect()
    };
    let columns = linked(calls.iter().map(in_table).collect(), own.rank());
    let spare = &own.dims()? - &own.dims_of(&own.in_rows);
    let is_first = |&dim: &usize| {
        let columns = inputs.schemas.iter().flat_map(|(schema, origins)| schema.columns().into_iter().zip(origins));
        let Some((column, _)) = { columns }.find(|(_, origin)| origin.column == Some((address, dim))) else {
            return plan_err!(
                "the variables of {:?} in this query have different dimensions; aggregate each in a query of its own",
                own.path
            );
        };
        let step = match &own.group.coordinates[dim] {
            Some(coordinate) => {
                ScalarUDF::from(StepOf::of(coordinate).map_err(external)?).call(vec![Expr::Column(column)])
            }
            None => Expr::Column(column),
        };
        Ok(step.eq(lit(0i64)))
    };
    let conditions = |columns: &Columns| match columns.range(own.rank()..).next() {
        Some(_) => (&spare - &own.dims_of(columns)).iter().map(is_first).collect(),
        None => Ok(Vec::new()),
    };
    columns.iter().map(conditions).collect()
}

fn counted_once(node: LogicalPlan, uses: &Uses) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Aggregate(aggregate) = &node else { return Ok(Transformed::no(node)) };
    let inputs = Inputs::of(&node);
    let mut conditions = HashMap::<Expr, Vec<Expr>>::new();
    for (&address, own) in uses {
        for (call, more) in aggregate.aggr_expr.iter().zip(first_steps(&aggregate.aggr_expr, &inputs, address, own)?) {
            conditions.entry(call.clone()).or_default().extend(more);
        }
    }
    if conditions.values().all(Vec::is_empty) {
        return Ok(Transformed::no(node));
    }
    let filtered = |expr: Expr| {
        let more = conditions.remove(&expr).unwrap_or_default();
        let add = |expr| {
            let Expr::AggregateFunction(mut call) = expr else { return Ok(Transformed::no(expr)) };
            let all = call.params.filter.take().map(|filter| *filter).into_iter().chain(more.iter().cloned());
            call.params.filter = all.reduce(Expr::and).map(Box::new);
            Ok(Transformed::yes(Expr::AggregateFunction(call)))
        };
        expr.transform_up(add).data()
    };
    with_exprs(node, filtered).map(Transformed::yes)
}

/// Gives each group's table in a plan the dimensions that the plan needs of it.
pub(super) fn shape_groups(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut uses = Uses::new();
    // A table that stands twice in the plan may be used in two ways, so each mention gets a copy.
    let copy = |node: LogicalPlan| {
        let Some((scan, table)) = group_read_by(&node) else { return Ok(Transformed::no(node)) };
        let copied = reading(scan, table.clone());
        if let Some((_, table @ LakeTable { subject: Subject::Group(path, group), .. })) = group_read_by(&copied) {
            uses.insert(
                table.address(),
                Use { path: path.clone(), group: group.clone(), in_rows: Columns::new(), in_calls: Columns::new() },
            );
        }
        Ok(Transformed::yes(copied))
    };
    let plan = plan.transform_up_with_subqueries(copy)?.data;
    // Most groups have only variables with all dimensions, and one shape whatever the query names.
    uses.retain(|_, own| own.group.variables.iter().any(|(_, axes)| axes.len() < own.rank()));
    if uses.is_empty() {
        return Ok(plan);
    }
    let noted = |node: LogicalPlan| {
        note_node(&mut uses, &node);
        Ok(Transformed::no(node))
    };
    let plan = plan.transform_up_with_subqueries(noted)?.data;
    note(&mut uses, origins(&plan), false);

    let plan = plan.transform_up_with_subqueries(|node| counted_once(node, &uses))?.data;
    let shaped = |node: LogicalPlan| {
        let Some((scan, table, own)) =
            group_read_by(&node).and_then(|(scan, table)| Some((scan, table, uses.get(&table.address())?)))
        else {
            return Ok(Transformed::no(node));
        };
        let dims = own.dims()?;
        let rows = own
            .group
            .scan
            .without_axes(&Vec::from_iter((0..own.rank()).filter(|dim| !dims.contains(dim))))
            .map_err(external)?;
        let mut shaped = table.clone();
        shaped.content = Content::Work(Work::Scan(rows.into()));
        shaped.subject = Subject::Other;
        Ok(Transformed::yes(reading(scan, shaped)))
    };
    plan.transform_up_with_subqueries(shaped).data()
}
