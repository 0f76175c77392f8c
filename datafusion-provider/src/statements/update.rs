//! `UPDATE`. It writes only the chunks that it changes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::dataframe::DataFrame;
use datafusion::logical_expr::{Expr, LogicalPlan};
use ndlake_core::fail;

use super::cells::{Packing, set_by_index};
use super::outcome::Outcome;
use super::target::Target;
use crate::error::{LakeResult, lake_error};
use crate::exec::Statement;

/// The new values of the variables that have the same axes.
struct Assignment {
    variables: Vec<usize>,
    /// The indices, and a value for each of the variables.
    rows: DataFrame,
}

pub(crate) struct Update {
    target: Arc<Target>,
    assignments: Vec<Assignment>,
}

impl Update {
    /// `planned` is DataFusion's plan for the statement: the rows to update, with their new values.
    pub fn new(target: Target, planned: DataFrame) -> LakeResult<Update> {
        let (state, LogicalPlan::Projection(new)) = planned.into_parts() else {
            fail!(Unsupported, "this form of UPDATE is not supported")
        };
        let value = |column: usize| new.expr[column].clone().unalias();
        let is_set =
            |&column: &usize| value(column).try_as_col().is_none_or(|given| given.name != *target.column_name(column));
        if let Some(dim) = (0..target.rank).find(is_set) {
            let settable = if target.is_group { "variables" } else { "value" };
            fail!(
                Query,
                "UPDATE can set only {settable}, and not {:?}; to move cells, INSERT them at their new place",
                target.column_name(dim)
            );
        }

        let mut columns = Vec::from_iter((target.rank..new.expr.len()).filter(is_set));
        // `SET value = value` assigns nothing new. The first variable is set to itself, so that the rows are counted.
        if columns.is_empty() {
            columns.push(target.rank);
        }
        let mut by_axes = BTreeMap::<&[usize], Vec<usize>>::new();
        for variable in columns.into_iter().map(|column| column - target.rank) {
            by_axes.entry(&target.variables[variable].axes).or_default().push(variable);
        }

        let concerned = DataFrame::new(state, (*new.input).clone());
        let assignment = |(axes, variables): (&[usize], Vec<usize>)| {
            let values: Vec<Expr> = variables.iter().map(|variable| value(target.rank + variable)).collect();
            // The rows may also run over a dimension that the variables lack, and so repeat a cell.
            let has_repeats = axes.len() < target.rank;
            let rows = target.indexed(&concerned, axes, values)?;
            Ok(Assignment { variables, rows: if has_repeats { rows.distinct().map_err(lake_error)? } else { rows } })
        };
        let assignments = by_axes.into_iter().map(assignment).collect::<LakeResult<_>>()?;
        Ok(Update { target: Arc::new(target), assignments })
    }
}

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UPDATE {}", self.target.name)
    }
}

#[async_trait]
impl Statement for Update {
    async fn run(&self) -> LakeResult<Option<u64>> {
        let mut outcomes = Vec::new();
        for Assignment { variables, rows } in &self.assignments {
            let rank = self.target.variables[variables[0]].axes.len();
            outcomes.push((variables.clone(), Outcome::of(rows.clone(), rank).await?));
        }

        let target = self.target.clone();
        let change = self.target.destination.change(self.to_string(), move |tx| {
            for (variables, outcome) in &outcomes {
                for (value, &variable) in variables.iter().enumerate() {
                    let stored = &target.variables[variable].stored;
                    set_by_index(tx, stored, outcome, value, Packing::of(stored))?;
                }
            }
            Ok(outcomes.iter().map(|(_, outcome)| outcome.count).max())
        });
        change.await
    }
}
