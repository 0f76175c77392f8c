//! Runs a query's scalar subqueries and the small sides of its joins first, when the query is executed.
//!
//! Their results are constants to the rest of the plan, whose scans can then choose chunks by them. A *scan* is the
//! compute engine's description of some rows. A *sieve* narrows a scan to the places that a join's other side matches.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{ScalarValue, exec_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, Subquery, TableScan, lit};
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::future::BoxFuture;

use super::points::Sieve;
use super::scans::{as_scan, renamed};
use crate::exec::RowSource;
use crate::table::{Content, LakeTable};

/// The small side of a join is run first, and held in memory, if it has at most this many rows.
const MOST_ROWS: usize = 1 << 18;

/// The query planner that resolves subqueries and joins before DataFusion makes the physical plan.
#[derive(Debug)]
pub(crate) struct Resolving;

#[async_trait]
impl QueryPlanner for Resolving {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = match session.as_any().downcast_ref::<SessionState>() {
            Some(state) => resolved(plan.clone(), state).await?,
            None => plan.clone(),
        };
        DefaultPhysicalPlanner::default().create_physical_plan(&plan, session).await
    }
}

/// A query's plan as it would be executed. Its subqueries have run, and as much of it as can be is a scan.
pub(crate) async fn prepared(plan: &LogicalPlan, state: &mut SessionState) -> Result<LogicalPlan> {
    // Try a single pass of the optimizer first. It turns most queries into a scan, which further passes would not
    // change.
    let passes = std::mem::replace(&mut state.config_mut().options_mut().optimizer.max_passes, 1);
    let plan = state.optimize(plan)?;
    state.config_mut().options_mut().optimizer.max_passes = passes;
    if as_scan(&plan).is_some() { Ok(plan) } else { resolved(optimised(plan, state)?, state).await }
}

fn optimised(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    state.optimizer().optimize(plan, state, |_, _| ())
}

/// The first rows of an optimised plan.
async fn first_rows(plan: &LogicalPlan, count: usize, state: &SessionState) -> Result<RecordBatch> {
    let limited = LogicalPlanBuilder::from(plan.clone()).limit(0, Some(count))?.build()?;
    let plan = Resolving.create_physical_plan(&limited, state).await?;
    let schema = plan.schema();
    let batches = collect(plan, state.task_ctx()).await?;
    Ok(arrow::compute::concat_batches(&schema, &batches)?)
}

fn is_correlated(plan: &LogicalPlan) -> bool {
    !plan.all_out_ref_exprs().is_empty()
}

/// The scalar subqueries in a plan's own nodes that do not depend on the row.
fn scalar_subqueries(plan: &LogicalPlan) -> Result<Vec<Subquery>> {
    let mut found = Vec::new();
    let mut note = |expr: &Expr| {
        if let Expr::ScalarSubquery(subquery) = expr
            && subquery.outer_ref_columns.is_empty()
            && !found.contains(subquery)
        {
            found.push(subquery.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply(|node| node.apply_expressions(|expr| expr.apply(&mut note)))?;
    Ok(found)
}

/// Runs the scalar subqueries that do not depend on the row, and puts their values in their place.
async fn with_constants(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let mut values = Vec::new();
    for subquery in scalar_subqueries(&plan)? {
        let rows = first_rows(&subquery.subquery, 2, state).await?;
        let value = match rows.num_rows() {
            0 => ScalarValue::try_from(rows.column(0).data_type())?,
            1 => ScalarValue::try_from_array(rows.column(0), 0)?,
            _ => return exec_err!("a subquery that stands for one value gives more than one row"),
        };
        values.push((subquery, value));
    }
    if values.is_empty() {
        return Ok(plan);
    }

    let constant = |expr: Expr| {
        let value = values.iter().find(|(subquery, _)| matches!(&expr, Expr::ScalarSubquery(own) if own == subquery));
        Ok(value.map_or(Transformed::no(expr), |(_, value)| Transformed::yes(lit(value.clone()))))
    };
    let node = |node: LogicalPlan| {
        let names = NamePreserver::new(&node);
        node.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr.transform_up(constant)?.update_data(|expr| name.restore(expr)))
        })
    };
    optimised(plan.transform_up(node)?.data, state)
}

/// Whether a plan is likely to have few rows, and to be cheap beside a scan of `rows`.
fn is_small(plan: &LogicalPlan, rows: u64) -> bool {
    let is_large = |node: &LogicalPlan| {
        let LogicalPlan::TableScan(node) = node else { return Ok(false) };
        let scan = LakeTable::read_by(node).map(|table| table.scan_for(&node.filters)).transpose()?.flatten();
        Ok(scan.is_some_and(|scan| scan.rows() >= rows.min(MOST_ROWS as u64)))
    };
    !is_correlated(plan)
        && (plan.max_rows().is_some_and(|most| most <= MOST_ROWS) || plan.exists(is_large).is_ok_and(|found| !found))
}

/// Runs the small side of a join, and narrows the scan on its other side. `None` if the join does not allow that.
async fn sieved(join: &Join, state: &SessionState) -> Result<Option<LogicalPlan>> {
    let sieve =
        (0..2).filter_map(|side| Sieve::of(join, side)).find(|sieve| is_small(sieve.other(), sieve.scan.rows()));
    let Some(sieve) = sieve else { return Ok(None) };
    let rows = first_rows(sieve.other(), MOST_ROWS + 1, state).await?;
    if rows.num_rows() > MOST_ROWS {
        return Ok(None);
    }

    // The rows are kept, since a second run of their plan might give others.
    let columns = rows.columns().iter().enumerate().map(|(number, column)| (format!("c{number}"), column.clone()));
    let Ok(numbered) = RecordBatch::try_from_iter(columns) else { return Ok(None) };
    let table = MemTable::try_new(numbered.schema(), vec![vec![numbered]])?;
    let held = LogicalPlanBuilder::scan("ndlake_held", provider_as_source(Arc::new(table)), None)?;
    let columns = held.schema().columns().into_iter().map(Expr::Column);
    Ok(renamed(held, columns, sieve.other().schema()).and_then(|held| sieve.apply(&rows, held)))
}

/// Applies [`sieved`] to each join of a plan, from the leaves up.
fn with_sieves<'a>(plan: LogicalPlan, state: &'a SessionState) -> BoxFuture<'a, Result<Transformed<LogicalPlan>>> {
    Box::pin(async move {
        let mut inputs = Vec::new();
        for input in plan.inputs() {
            inputs.push(with_sieves(input.clone(), state).await?);
        }
        let mut inputs = inputs.into_iter();
        let plan = plan.map_children(|own| Ok(inputs.next().unwrap_or(Transformed::no(own))))?;
        let LogicalPlan::Join(join) = &plan.data else { return Ok(plan) };
        Ok(sieved(join, state).await?.map_or(plan, Transformed::yes))
    })
}

/// Runs the queries from which deferred tables get their scans, so that more work can be moved into those scans.
async fn with_scans(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let mut waiting = Vec::new();
    plan.apply(|node| {
        if let LogicalPlan::TableScan(node) = node
            && let Some(table @ LakeTable { content: Content::Deferred(deferred), .. }) = LakeTable::read_by(node)
            && deferred.rows_read().is_some()
        {
            waiting.push((table.address(), deferred.clone()));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    if waiting.is_empty() {
        return Ok(plan);
    }

    let mut scans = std::collections::HashMap::new();
    for (address, deferred) in waiting {
        scans.insert(address, Arc::new(deferred.scan(state, &[]).await?));
    }
    let ready = |node: LogicalPlan| {
        if let LogicalPlan::TableScan(read) = &node
            && let Some(table) = LakeTable::read_by(read)
            && let Some(scan) = scans.get(&table.address())
        {
            let mut table = table.clone();
            table.content = Content::Ready(RowSource::Scan(scan.clone()));
            let source = provider_as_source(Arc::new(table));
            return Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..read.clone() })));
        }
        Ok(Transformed::no(node))
    };
    optimised(plan.transform_up(ready)?.data, state)
}

/// Resolves the subqueries and joins of an optimised plan.
async fn resolved(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let is_ours =
        |node: &LogicalPlan| Ok(matches!(node, LogicalPlan::TableScan(node) if LakeTable::read_by(node).is_some()));
    // `EXPLAIN` runs nothing, and a part of a recursive query cannot run alone.
    let must_stay = |node: &LogicalPlan| Ok(matches!(node, LogicalPlan::Explain(_) | LogicalPlan::RecursiveQuery(_)));
    if !plan.exists(is_ours)? || plan.exists(must_stay)? {
        return Ok(plan);
    }

    let plan = with_scans(plan, state).await?;
    let plan = with_constants(plan, state).await?;
    let plan = with_sieves(plan, state).await?;
    if plan.transformed { optimised(plan.data, state) } else { Ok(plan.data) }
}
