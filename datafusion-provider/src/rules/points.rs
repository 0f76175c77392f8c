//! A grid that is joined with a small table of the user's reads only the chunks that have its keys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::NullEquality;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::{MemTable, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::physical_plan::{ExecutionPlan, collect};

use super::flat::{on_grid, replacement, resolve};
use crate::boxes::{Boxes, Condition, ranges_of};
use crate::exec::Produced;
use crate::grid::keys::{by_key, rows_of};
use crate::grid::table::GridTable;

/// With more distinct keys, or chunks that have some, the whole grid is read.
const MOST: usize = 1 << 18;

#[derive(Debug)]
struct Sieved {
    table: GridTable,
    /// Each depends on one axis.
    keys: Vec<Expr>,
    /// Their values on the other side.
    wanted: LogicalPlan,
}

impl Sieved {
    /// A box in each chunk that has some of the keys.
    fn boxes(&self, wanted: &[ArrayRef], used: &[usize]) -> Option<Boxes> {
        let (table, count) = (&self.table, Some(wanted.first()?.len()).filter(|&count| count <= MOST)?);
        let (chunks, axes) =
            (table.chunks(used), BTreeSet::from_iter(self.keys.iter().filter_map(|key| table.axis_of(key))));
        // For each axis and each wanted row, the steps that match.
        let mut matches = Vec::new();
        for &axis in &axes {
            let own = Vec::from_iter((0..self.keys.len()).filter(|&key| table.axis_of(&self.keys[key]) == Some(axis)));
            let labels = own
                .iter()
                .map(|&key| {
                    table.labels_of(&self.keys[key]).filter(|labels| labels.data_type() == wanted[key].data_type())
                })
                .collect::<Option<Vec<_>>>()?;
            let (steps, rows) =
                (rows_of(&labels)?, rows_of(&Vec::from_iter(own.iter().map(|&key| wanted[key].clone())))?);
            let steps = by_key(&steps, &labels, 0..table.shape[axis]);
            let mut room = 64 * MOST;
            let found = |row| {
                steps.get(&row).map_or(Some(Vec::new()), |steps| {
                    room.checked_sub(steps.len()).map(|left| (room = left, steps.clone()).1)
                })
            };
            matches.push(rows.iter().map(found).collect::<Option<Vec<Vec<u64>>>>()?);
        }
        let mut found = BTreeMap::<Vec<u64>, Vec<BTreeSet<u64>>>::new();
        for row in 0..count {
            let mut parts: Vec<Vec<&[u64]>> = vec![Vec::new()];
            for (&axis, steps) in axes.iter().zip(&matches) {
                let runs = Vec::from_iter(steps[row].chunk_by(|a, b| a / chunks[axis] == b / chunks[axis]));
                (found.len() + parts.len() * runs.len() <= MOST).then_some(())?;
                parts =
                    parts.iter().flat_map(|part| runs.iter().map(move |run| [&part[..], &[run]].concat())).collect();
            }
            for part in parts {
                let chunk = axes.iter().zip(&part).map(|(&axis, steps)| steps[0] / chunks[axis]).collect();
                found
                    .entry(chunk)
                    .or_insert_with(|| vec![BTreeSet::new(); axes.len()])
                    .iter_mut()
                    .zip(part)
                    .for_each(|(all, steps)| all.extend(steps));
            }
        }
        let product = |steps: Vec<BTreeSet<u64>>| {
            axes.iter().copied().zip(steps.into_iter().map(|steps| ranges_of(steps.into_iter()))).collect()
        };
        Some(table.boxes.restricted(&Condition::any(found.into_values().map(product).collect())))
    }
}

#[async_trait]
impl TableProvider for Sieved {
    fn schema(&self) -> SchemaRef {
        self.table.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = state.create_physical_plan(&self.wanted).await?;
        let wanted = arrow::compute::concat_batches(&plan.schema(), &collect(plan, state.task_ctx()).await?)?;
        let table = match self.boxes(wanted.columns(), &Vec::from_iter(0..self.table.columns.len())) {
            Some(boxes) => GridTable { boxes, are_boxes_apart: true, ..self.table.clone() },
            None => self.table.clone(),
        };
        table.scan(state, projection, &[], limit).await
    }
}

/// Whether a plan is cheap to run twice, and gives the same rows each time.
fn is_of_the_user(plan: &LogicalPlan) -> bool {
    let is_other = |plan: &LogicalPlan| {
        let is_known = match plan {
            LogicalPlan::TableScan(scan) => {
                scan.fetch.is_none()
                    && source_as_provider(&scan.source).is_ok_and(|table| {
                        table.is::<MemTable>() || table.downcast_ref::<Produced>().is_some_and(|rows| rows.is_a_file)
                    })
            }
            LogicalPlan::Limit(_) | LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) | LogicalPlan::Subquery(_) => {
                false
            }
            _ => true,
        };
        Ok(!is_known || plan.expressions().iter().any(|expr| expr.is_volatile() || expr.contains_outer()))
    };
    plan.exists(is_other).is_ok_and(|found| !found)
}

pub(super) fn sieve(join: &Join) -> Option<LogicalPlan> {
    use JoinType::{Inner, Left, LeftAnti, LeftSemi, Right, RightAnti, RightSemi};
    let sides = [&join.left, &join.right];
    let side = [(0, [Inner, Right, RightAnti]), (1, [Inner, Left, LeftAnti])].into_iter().find(|(side, kinds)| {
        (kinds.contains(&join.join_type) || [LeftSemi, RightSemi].contains(&join.join_type))
            && is_of_the_user(sides[1 - side])
    });
    let (side, _) = side.filter(|_| join.null_equality == NullEquality::NullEqualsNothing && !join.null_aware)?;
    let (table, flat) = on_grid(sides[side]).filter(|(table, _)| table.boxes.0.len() == 1)?;
    let key = |(a, b): &(Expr, Expr)| {
        let own = resolve([a, b][side], sides[side].schema(), &flat.columns)?;
        table.axis_of(&own).map(|_| (own, [b, a][side].clone()))
    };
    let (keys, values): (Vec<_>, Vec<_>) = join.on.iter().filter_map(key).unzip();
    let values = (0..).zip(values).map(|(number, value)| value.alias(format!("key{number}")));
    let wanted = LogicalPlanBuilder::from(sides[1 - side].clone()).project(values).ok().filter(|_| !keys.is_empty())?;
    let wanted = wanted.distinct().ok()?.limit(0, Some(MOST + 1)).ok()?.build().ok()?;
    let sieved = Arc::new(replacement(
        Arc::new(Sieved { table, keys, wanted }),
        flat.predicates,
        flat.columns,
        sides[side].schema(),
    )?);
    Some(LogicalPlan::Join(if side == 0 {
        Join { left: sieved, ..join.clone() }
    } else {
        Join { right: sieved, ..join.clone() }
    }))
}
