//! Optimizer rules. The main one runs aggregates and joins on chunks, without a row for each cell.

mod accumulate;
mod aggregate;
pub(crate) mod budget;
mod flat;
mod join;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

pub(crate) const NAME: &str = "ndlake_fuse";

#[derive(Debug)]
pub(crate) struct Fuse;

impl OptimizerRule for Fuse {
    fn name(&self) -> &str {
        NAME
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let fused = match &plan {
            LogicalPlan::Aggregate(node) => aggregate::fuse(node),
            LogicalPlan::Join(node) => join::fuse(node),
            _ => None,
        };
        Ok(fused.map_or(Transformed::no(plan), Transformed::yes))
    }
}
