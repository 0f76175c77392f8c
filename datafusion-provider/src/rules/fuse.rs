//! The optimizer rule that moves work into scans. A *scan* is the compute engine's description of some rows. From the
//! leaves up, each node whose inputs are scans becomes a scan itself if it can.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Filter, LogicalPlan, Projection};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::scans::{plan_with_columns, plan_with_first_columns, translator, unaliased, with_filters};
use super::{align, reduce, top, window};

#[derive(Debug, Default)]
pub(crate) struct Fuse {
    /// Whether an aggregate becomes a scan even if its results exceed the memory budget. It must then be run in pieces.
    pub allows_large_results: bool,
}

/// Moves a filter's conditions into the scan; `None` if none of them can be moved.
fn filter(node: &Filter) -> Option<LogicalPlan> {
    let (scan, rest) = translator(&node.input)?.filtered(std::slice::from_ref(&node.predicate)).ok()?;
    if rest.len() >= split_conjunction(&node.predicate).len() {
        return None;
    }
    with_filters(plan_with_first_columns(scan, node.input.schema())?, rest)
}

/// Moves computed columns into the scan. A projection that only picks columns already counts as a scan.
fn projection(node: &Projection) -> Option<LogicalPlan> {
    if node.expr.iter().all(|expr| unaliased(expr).try_as_col().is_some()) {
        return None;
    }
    let mut input = translator(&node.input)?;
    let columns = input.all(&node.expr)?;
    plan_with_columns(input.scan, columns, &node.schema)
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
            LogicalPlan::Aggregate(node) => reduce::fuse(node, self.allows_large_results),
            LogicalPlan::Window(node) => window::fuse(node, self.allows_large_results),
            LogicalPlan::Join(node) => align::fuse(node),
            LogicalPlan::Sort(node) => top::bound(node),
            _ => None,
        };
        Ok(fused.map_or(Transformed::no(plan), Transformed::yes))
    }
}
