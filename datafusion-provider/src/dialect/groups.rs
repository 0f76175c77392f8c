//! A group's table has rows only along the dimensions that a query needs, so that no variable is counted twice.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};

use super::counting::count_once;
use super::uses::{Columns, Use, Uses, named_by};
use crate::error::external;
use crate::exec::Work;
use crate::lineage::{Inputs, origins};
use crate::origin::Origin;
use crate::table::{Content, LakeTable, Subject};

fn group_read_by(node: &LogicalPlan) -> Option<(&TableScan, &LakeTable)> {
    let LogicalPlan::TableScan(scan) = node else { return None };
    Some((scan, LakeTable::read_by(scan).filter(|table| matches!(table.subject, Subject::Group(..)))?))
}

fn reading(scan: &TableScan, table: LakeTable) -> LogicalPlan {
    LogicalPlan::TableScan(TableScan { source: provider_as_source(Arc::new(table)), ..scan.clone() })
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

    let plan = count_once(plan, &uses)?;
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
