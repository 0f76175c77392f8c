//! The optimizer rule. From the leaves up, each node whose inputs are scans becomes a scan itself if it can.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::scans::{filtered, plan_of, plan_of_first, translator};
use super::{align, reduce, top, window};

#[derive(Debug)]
pub(crate) struct Fuse;

fn filter(node: &Filter) -> Option<LogicalPlan> {
    let (scan, rest) = translator(&node.input)?.filtered(std::slice::from_ref(&node.predicate)).ok()?;
    (rest.len() < split_conjunction(&node.predicate).len()).then_some(())?;
    filtered(plan_of_first(scan, node.input.schema())?, rest)
}

fn projection(node: &Projection) -> Option<LogicalPlan> {
    let is_bare = |expr: &Expr| if let Expr::Alias(alias) = expr { &alias.expr } else { expr }.try_as_col().is_some();
    (!node.expr.iter().all(is_bare)).then_some(())?;
    let mut input = translator(&node.input)?;
    let columns = input.all(&node.expr)?;
    plan_of(input.scan, columns, &node.schema)
}

impl OptimizerRule for Fuse {
    fn name(&self) -> &str {
        "ndlake_fuse"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let fused = match &plan {
            LogicalPlan::Filter(node) => filter(node),
            LogicalPlan::Projection(node) => projection(node),
            LogicalPlan::Aggregate(node) => reduce::fuse(node),
            LogicalPlan::Window(node) => window::fuse(node),
            LogicalPlan::Join(node) => align::fuse(node),
            LogicalPlan::Sort(node) => top::bound(node),
            _ => None,
        };
        Ok(fused.map_or(Transformed::no(plan), Transformed::yes))
    }
}
