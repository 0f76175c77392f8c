//! What an operator works on: a tensor, another operator's result, or a query that has a value for each cell.

use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use ndlake_compute::{Dense, Stored};
use ndlake_core::{Snapshot, fail};
use parking_lot::Mutex;

use super::arguments::Argument;
use crate::error::LakeResult;
use crate::lineage::origins;
use crate::origin::{Origin, Role};
use crate::reads::Reads;
use crate::rules::as_scan;
use crate::table::LakeTable;

/// What a table function needs of the statement that calls it.
pub(crate) trait Caller {
    /// Whether the statement is a stored view, which may read nothing but its own lake.
    fn is_confined(&self) -> bool;

    /// The table of a group, with the chosen variables or else all.
    fn group(&self, snapshot: &Snapshot, path: &str, chosen: Option<Vec<String>>) -> LakeResult<LakeTable>;

    /// What the statement has opened.
    fn reads(&self) -> Arc<Mutex<Reads>>;

    /// The table that a name stands for in the statement.
    fn table(&mut self, name: &str) -> LakeResult<Option<LogicalPlan>>;

    fn optimised(&self, plan: &LogicalPlan) -> LakeResult<LogicalPlan>;

    /// The rows of `plan` that pass the argument `filter`, if the call has one.
    fn filtered(&mut self, plan: LogicalPlan) -> LakeResult<Option<LogicalPlan>>;
}

pub(super) struct Operand {
    /// The operand as a lazy array, of which nothing has been read yet.
    pub dense: Dense,
    /// What each column stands for, such as indices or labels: one for each dimension, and then one for the values.
    pub origins: Vec<Origin>,
}

impl Operand {
    pub fn of(snapshot: &Snapshot, argument: Argument, caller: &dyn Caller) -> LakeResult<Operand> {
        let Some(plan) = argument.table else {
            let stored = Stored::values(snapshot.tensor(&argument.texts.join("|"))?);
            let mut origins = Origin::indices(stored.tensor());
            origins.push(Origin::stored(Role::Value, &stored));
            return Ok(Operand { dense: Dense::of(stored), origins });
        };

        let names = Vec::from_iter(plan.schema().fields().iter().map(|field| field.name().clone()));
        let rank = names.len().saturating_sub(1);
        let mut optimised = caller.optimised(&plan)?;
        // An array has no order of rows.
        while let LogicalPlan::Sort(datafusion::logical_expr::Sort { input, fetch: None, .. }) = &optimised {
            optimised = (**input).clone();
        }
        let Some(mut dense) =
            as_scan(&optimised).filter(|_| !names.is_empty()).and_then(|scan| scan.as_dense(rank, rank))
        else {
            fail!(
                Query,
                "a query as an operand must give each dimension of dense tensors and then one value, with no filter on values; store it with CREATE TABLE first"
            )
        };
        for (dim, name) in dense.dims.iter_mut().zip(names) {
            dim.name = name;
        }
        Ok(Operand { dense, origins: origins(&plan) })
    }

    /// The origins of the operand's dimensions, for a table that has other rows than the operand.
    pub fn dim_origins(&self) -> impl Iterator<Item = Origin> {
        self.origins[..self.dense.dims.len()].iter().map(|origin| Origin {
            length: None,
            is_key: false,
            ..origin.clone()
        })
    }

    /// The table of a result that has the operand's dimensions. With `keeps_units`, its values have the operand's
    /// units.
    pub fn table(&self, result: &Dense, keeps_units: bool) -> LakeTable {
        let own = &self.origins[self.dense.dims.len()];
        let value = if keeps_units { own.with_same_units() } else { Origin::default() };
        let mut origins =
            Vec::from_iter(self.dim_origins().chain([Origin { role: Role::Value, is_masked: own.is_masked, ..value }]));
        // Along an axis that has changed its length, as in `regrid`, an index counts blocks and not cells.
        for (axis, origin) in origins.iter_mut().enumerate().take(result.dims.len()) {
            origin.is_bare &= origin.role != Role::Index || result.shape()[axis] == self.dense.shape()[axis];
        }
        LakeTable::of_scan(result.scan(), origins)
    }
}
