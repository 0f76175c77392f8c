//! `DELETE`. On a group, a condition on at most one dimension drops whole *steps*, or positions, from that dimension.
//! Any other `DELETE` empties cells and keeps the shape.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::dataframe::DataFrame;
use datafusion::logical_expr::{LogicalPlan, lit};
use ndlake_compute::Stored;
use ndlake_core::{Selection, fail, split_name};
use ndlake_dataset::{Steps, drop_steps};

use super::axes::Key;
use super::cells::{Packing, set_all, set_by_index};
use super::outcome::Outcome;
use super::target::{Target, TargetVariable};
use crate::error::{LakeResult, lake_error};
use crate::exec::Statement;
use crate::rules::{as_scan, prepared};

pub(crate) struct Delete {
    target: Arc<Target>,
    /// The rows to delete, with the columns of the table.
    rows: DataFrame,
}

/// A variable of which some cells are to be emptied.
struct Emptied {
    stored: Stored,
    axes: Vec<usize>,
    /// Gives every cell the variable's empty value.
    packing: Packing,
}

impl Delete {
    pub fn new(target: Target, rows: DataFrame) -> LakeResult<Delete> {
        if !target.is_group && target.variables[0].stored.tensor().spec().dims == [split_name(&target.name).1] {
            fail!(
                Query,
                "{:?} is a coordinate, which needs all its labels; DELETE FROM its group drops steps",
                target.name
            );
        }
        Ok(Delete { target: Arc::new(target), rows })
    }

    /// The dimensions on which the condition depends.
    fn condition_dims(&self) -> Vec<usize> {
        match self.rows.logical_plan() {
            LogicalPlan::TableScan(_) => Vec::new(),
            LogicalPlan::Filter(filter) => self.target.dims_of(&filter.predicate),
            _ => (0..self.target.rank).collect(),
        }
    }

    /// The dimension of a group from which whole steps are dropped, if there is one.
    fn dropped_dim(&self) -> Option<usize> {
        if !self.target.is_group || self.target.rank == 0 {
            return None;
        }
        match self.condition_dims()[..] {
            [] => Some(0),
            [only] => Some(only),
            _ => None,
        }
    }

    /// What an emptied cell holds: a dense variable's mark for a missing cell, or else the fill value. A group's dense
    /// variable must have such a mark, unless it holds text.
    fn empty_cell(&self, variable: &TargetVariable) -> LakeResult<Vec<u8>> {
        let tensor = variable.stored.tensor();
        match variable.stored.coding().missing_cell().filter(|_| tensor.spec().is_dense()) {
            Some(cell) => Ok(cell),
            None if !self.target.is_group || !tensor.spec().is_dense() || tensor.dtype().is_text() => {
                Ok(tensor.spec().fill.clone())
            }
            None => fail!(
                Query,
                "{:?} has no _FillValue to mark a deleted cell; use UPDATE, or filter on one dimension to drop whole steps",
                tensor.name()
            ),
        }
    }

    async fn drop_steps(&self, dim: usize) -> LakeResult<()> {
        // Only the indices matter. An `Outcome` needs a column of values too, and `true` stands in for it.
        let rows = self.target.indexed(&self.rows, &[dim], vec![lit(true)])?;
        let outcome = Outcome::of(rows.distinct().map_err(lake_error)?, 1).await?;
        let axis = self.target.axis(dim)?;
        let group = self.target.name.clone();
        let change = self.target.destination.change(self.to_string(), move |tx| {
            let mut mask = vec![false; axis.tensor.shape()[axis.axis] as usize];
            outcome.keys(
                |_| true,
                |_, indices| {
                    let steps = Key::indices().steps(indices)?;
                    for &step in steps.values().iter() {
                        mask[step as usize] = true;
                    }
                    Ok(())
                },
            )?;
            if mask.contains(&true) { drop_steps(tx, &group, &axis.name(), &Steps::Masked(mask)) } else { Ok(()) }
        });
        change.await
    }

    /// The rows to delete as a box of the tensor, if they are exactly one box.
    async fn as_box(&self) -> LakeResult<Option<Selection>> {
        let (mut state, plan) = self.rows.clone().into_parts();
        let scan = as_scan(&prepared(&plan, &mut state).await.map_err(lake_error)?);
        let is_plain = |selection: &Selection| selection.axes().iter().all(|axis| axis.as_run().is_some());
        Ok(scan.and_then(|scan| scan.as_box().cloned()).filter(is_plain))
    }

    async fn empty_cells(&self) -> LakeResult<()> {
        if !self.target.is_group
            && let Some(selection) = self.as_box().await?
        {
            let name = self.target.name.clone();
            let cell = self.empty_cell(&self.target.variables[0])?;
            return self
                .target
                .destination
                .change(self.to_string(), move |tx| set_all(tx, &name, &selection, &cell))
                .await;
        }

        // A variable that lacks one of the condition's dimensions keeps its cells, since rows that stay share them.
        let dims = self.condition_dims();
        let is_concerned =
            |variable: &&TargetVariable| !variable.is_describing && dims.iter().all(|dim| variable.axes.contains(dim));
        // Variables with the same axes share one run of the condition, which may give other rows each time.
        let mut outcomes = BTreeMap::new();
        let mut emptied = Vec::new();
        for variable in self.target.variables.iter().filter(is_concerned) {
            let packing = Packing::Constant(variable.stored.tensor().dtype(), self.empty_cell(variable)?);
            emptied.push(Emptied { stored: variable.stored.clone(), axes: variable.axes.clone(), packing });
            if let Entry::Vacant(unknown) = outcomes.entry(variable.axes.clone()) {
                let rows = self.target.indexed(&self.rows, &variable.axes, vec![lit(true)])?;
                // These rows name no variable, so they are those of the group's largest variable. They repeat the
                // indices of a variable that has fewer dimensions.
                let rows =
                    if variable.axes.len() < self.target.rank { rows.distinct().map_err(lake_error)? } else { rows };
                unknown.insert(Outcome::of(rows, variable.axes.len()).await?);
            }
        }
        let change = self.target.destination.change(self.to_string(), move |tx| {
            for Emptied { stored, axes, packing } in emptied {
                set_by_index(tx, &stored, &outcomes[&axes], 0, packing)?;
            }
            Ok(())
        });
        change.await
    }
}

impl fmt::Display for Delete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DELETE FROM {}", self.target.name)
    }
}

#[async_trait]
impl Statement for Delete {
    async fn run(&self) -> LakeResult<Option<u64>> {
        let count = self.rows.clone().count().await.map_err(lake_error)?;
        match self.dropped_dim() {
            Some(dim) => self.drop_steps(dim).await?,
            None => self.empty_cells().await?,
        }
        Ok(Some(count as u64))
    }
}
