//! Optimizer rules. The main one runs aggregates and joins on chunks, without a row for each cell.

mod accumulate;
mod aggregate;
mod align;
pub(crate) mod budget;
pub(crate) mod dense;
mod flat;
mod histogram;
mod join;
mod points;
mod reduce;
mod top;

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
            LogicalPlan::Aggregate(node) => {
                aggregate::fuse(node).or_else(|| reduce::fuse(node)).or_else(|| histogram::fuse(node))
            }
            LogicalPlan::Join(node) => join::fuse(node).or_else(|| align::fuse(node)).or_else(|| points::sieve(node)),
            LogicalPlan::Window(node) => reduce::fuse_window(node),
            LogicalPlan::Sort(node) => top::bound(node),
            _ => None,
        };
        Ok(fused.map_or(Transformed::no(plan), Transformed::yes))
    }
}

/// A plan as a session would run it.
pub(crate) fn optimised(plan: LogicalPlan) -> crate::exec::LakeResult<LogicalPlan> {
    let (context, mut optimizer) =
        (datafusion::optimizer::OptimizerContext::new(), datafusion::optimizer::Optimizer::new());
    optimizer.rules.push(std::sync::Arc::new(Fuse));
    let analysed = datafusion::optimizer::Analyzer::new().execute_and_check(plan, &context.options(), |_, _| ());
    analysed.and_then(|plan| optimizer.optimize(plan, &context, |_, _| ())).map_err(crate::exec::lake_error)
}
