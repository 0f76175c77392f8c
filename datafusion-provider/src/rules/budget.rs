//! Keeps joins and sorts within the memory budget, and lets joins be stopped.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::joins::{HashJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::{ExecutionPlan, StatisticsArgs, StatisticsContext};

use crate::exec::TensorExec;

/// The bytes that a row takes in a hash table, apart from its columns.
const ROW_OVERHEAD: usize = 40;

/// DataFusion's physical rules together with this file's, for operators that share `pool` bytes.
pub(crate) fn with_default_rules(pool: usize) -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    // A hash join *holds* its left side in a table. `SortIfLarge` must run after `join_selection` has put the smaller
    // side there, and before inputs are partitioned and sorted.
    let place = rules.iter().position(|rule| rule.name() == "join_selection").map_or(0, |at| at + 1);
    rules.insert(place, Arc::new(SortIfLarge { pool }));
    rules.push(Arc::new(YieldAfterJoins));
    rules.push(Arc::new(MarkHeldScans));
    rules
}

/// A hash join cannot spill, so one whose table might not fit becomes a sort-merge join.
#[derive(Debug)]
struct SortIfLarge {
    pool: usize,
}

impl SortIfLarge {
    /// Whether the hash table of a join's `held` side is likely to fit in the pool.
    fn fits(&self, held: &Arc<dyn ExecutionPlan>) -> Result<bool> {
        let statistics = StatisticsContext::new().compute(&**held, &StatisticsArgs::new())?;
        let rows = statistics.num_rows.get_value().copied().unwrap_or(0);
        let width: usize =
            held.schema().fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(16)).sum();
        // Each row is held twice while the batches are copied into one.
        Ok(rows.saturating_mul(2 * width + ROW_OVERHEAD) <= self.pool)
    }
}

impl PhysicalOptimizerRule for SortIfLarge {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let replace = |plan: Arc<dyn ExecutionPlan>| match plan.downcast_ref::<HashJoinExec>() {
            Some(join) if !join.null_aware && !join.contains_projection() && !self.fits(join.left())? => {
                Ok(Transformed::yes(Arc::new(SortMergeJoinExec::try_new(
                    join.left().clone(),
                    join.right().clone(),
                    join.on().to_vec(),
                    join.filter().cloned(),
                    *join.join_type(),
                    vec![SortOptions::default(); join.on().len()],
                    join.null_equality(),
                )?) as _))
            }
            _ => Ok(Transformed::no(plan)),
        };
        plan.transform_up(replace).data()
    }

    fn name(&self) -> &str {
        "ndlake_sort_large_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Makes joins yield. A join can produce any number of batches from one, and a task stops only where it yields.
#[derive(Debug)]
struct YieldAfterJoins;

impl PhysicalOptimizerRule for YieldAfterJoins {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let wrap = |plan: Arc<dyn ExecutionPlan>| {
            if plan.name().ends_with("JoinExec") {
                Ok(Transformed::yes(Arc::new(CooperativeExec::new(plan)) as _))
            } else {
                Ok(Transformed::no(plan))
            }
        };
        plan.transform_up(wrap).data()
    }

    fn name(&self) -> &str {
        "ndlake_yield_after_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Marks the scans whose batches some operator keeps, so that they give copies and not slices of larger buffers.
#[derive(Debug)]
struct MarkHeldScans;

/// `is_held` says whether an operator above `plan` keeps its batches.
fn mark(plan: Arc<dyn ExecutionPlan>, is_held: bool) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    if let Some(scan) = plan.downcast_ref::<TensorExec>() {
        let mut scan = scan.clone();
        scan.is_held = is_held;
        return Ok(Transformed::yes(Arc::new(scan)));
    }
    let holds = ["Join", "Sort", "Window", "Repartition"].iter().any(|kind| plan.name().contains(kind));
    let is_held = holds || is_held && plan.name() != "AggregateExec";
    plan.map_children(|child| mark(child, is_held))
}

impl PhysicalOptimizerRule for MarkHeldScans {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        mark(plan, false).data()
    }

    fn name(&self) -> &str {
        "ndlake_mark_held_scans"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
