//! Gives a group's table rows only along the dimensions that a query needs, so that no variable is counted twice.
//!
//! A *mention* is one appearance of a group in `FROM`. The columns that the query names are noted for each mention, and
//! decide its dimensions.
//!
//! A mention is known by the address of its table in memory. The `origin` of a column that comes unchanged from a table
//! has that address, and the column's number in the table.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};

use super::counting::count_once;
use super::mentions::{Mention, Mentions, NumberSet, named_by};
use crate::error::external;
use crate::lineage::{Inputs, origins};
use crate::origin::Origin;
use crate::table::{LakeTable, Subject};

fn group_read_by(node: &LogicalPlan) -> Option<(&TableScan, &LakeTable)> {
    let LogicalPlan::TableScan(scan) = node else { return None };
    Some((
        scan,
        LakeTable::read_by(scan).filter(|table| matches!(table.subject, Subject::Group(..) | Subject::AtPlaces(_)))?,
    ))
}

/// The same node, reading another table.
fn with_table(scan: &TableScan, table: LakeTable) -> LogicalPlan {
    LogicalPlan::TableScan(TableScan { source: provider_as_source(Arc::new(table)), ..scan.clone() })
}

/// Notes that the query names these columns, inside the call of an aggregate or outside any.
fn note(mentions: &mut Mentions, named: impl IntoIterator<Item = Origin>, is_in_call: bool) {
    for (address, column) in named.into_iter().filter_map(|origin| origin.column) {
        if let Some(mention) = mentions.get_mut(&address) {
            let columns = if is_in_call { &mut mention.in_calls } else { &mut mention.in_rows };
            columns.insert(column);
        }
    }
}

/// Notes the columns that one node names. The nodes below it must have been noted.
fn note_node(mentions: &mut Mentions, node: &LogicalPlan) {
    let inputs = Inputs::of(node);
    let named = |exprs: &[Expr]| Vec::from_iter(exprs.iter().flat_map(|expr| named_by(expr, &inputs)));
    match node {
        LogicalPlan::Projection(projection) => {
            let (bare, computed): (Vec<Expr>, Vec<Expr>) =
                projection.expr.iter().cloned().partition(|expr| expr.try_as_col().is_some());
            note(mentions, named(&computed), false);
            // A projection that passes on all of a group's columns, as `SELECT *` does, counts as naming none.
            let bare = named(&bare);
            let hands_on_all = |(address, _): (usize, usize)| {
                mentions.get(&address).is_some_and(|mention| {
                    let is_there = |column| {
                        mention.in_rows.contains(&column)
                            || bare.iter().any(|origin| origin.column == Some((address, column)))
                    };
                    (0..mention.schema.fields().len()).all(is_there)
                })
            };
            let chosen = Vec::from_iter(bare.iter().filter(|origin| !origin.column.is_some_and(hands_on_all)).cloned());
            note(mentions, chosen, false);
        }
        LogicalPlan::Aggregate(aggregate) => {
            note(mentions, named(&aggregate.group_expr), false);
            note(mentions, named(&aggregate.aggr_expr), true);
        }
        LogicalPlan::Filter(_)
        | LogicalPlan::Join(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Window(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::SubqueryAlias(_) => note(mentions, named(&node.expressions()), false),
        _ => note(mentions, inputs.all().cloned(), false),
    }
}

/// If a node reads a mentioned group, leaves out the rows along the dimensions that the query does not need.
fn drop_unused_dims(node: LogicalPlan, mentions: &Mentions) -> Result<Transformed<LogicalPlan>> {
    let Some((scan, table)) = group_read_by(&node) else { return Ok(Transformed::no(node)) };
    let Some(mention) = mentions.get(&table.address()) else { return Ok(Transformed::no(node)) };

    let dims = mention.dims()?;
    let unused = Vec::from_iter((0..mention.rank()).filter(|dim| !dims.contains(dim)));
    let shaped = table.without_axes(unused).map_err(external)?;
    Ok(Transformed::yes(with_table(scan, shaped)))
}

/// Gives each group's table in a plan the dimensions that the plan needs of it.
pub(super) fn shape_groups(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut mentions = Mentions::new();
    // A table that stands twice in the plan may be used in two ways, so each mention gets a copy.
    let copy = |node: LogicalPlan| {
        let Some((scan, table)) = group_read_by(&node) else { return Ok(Transformed::no(node)) };
        let copied = with_table(scan, table.clone());
        if let Some((_, table)) = group_read_by(&copied)
            && let Some(group) = table.dimensions()
        {
            let mention =
                Mention { group, schema: table.schema(), in_rows: NumberSet::new(), in_calls: NumberSet::new() };
            mentions.insert(table.address(), mention);
        }
        Ok(Transformed::yes(copied))
    };
    let plan = plan.transform_up_with_subqueries(copy)?.data;

    // Most groups have only variables with all dimensions, and one shape whatever the query names.
    mentions.retain(|_, mention| mention.group.variables.iter().any(|axes| axes.len() < mention.rank()));
    if mentions.is_empty() {
        return Ok(plan);
    }

    let noted = |node: LogicalPlan| {
        note_node(&mut mentions, &node);
        Ok(Transformed::no(node))
    };
    let plan = plan.transform_up_with_subqueries(noted)?.data;
    note(&mut mentions, origins(&plan), false);

    let plan = count_once(plan, &mentions)?;
    plan.transform_up_with_subqueries(|node| drop_unused_dims(node, &mentions)).data()
}
