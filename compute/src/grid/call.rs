//! A call of an aggregate function: the function, its arguments and its filter.
//!
//! The arguments are expressions over the columns of a grid, a table with a row for each cell of a shape. A pipeline
//! evaluates them on one piece (a small batch of rows) at a time, and a reducer keeps the totals of each group.

use arrow::datatypes::DataType;
use ndlake_core::Result;
use serde::{Deserialize, Serialize};

use super::pipeline::{Piece, Pipeline};
use super::table::Grid;
use crate::context::Context;
use crate::expr::{Expr, Function};
use crate::reduce::{Aggregate, Assignment, Reducer};

/// An aggregate of some expressions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Call {
    pub function: Aggregate,
    pub arguments: Vec<Expr>,
    /// If set, only the rows for which this is true are aggregated, and only in those can an argument fail.
    pub filter: Option<Expr>,
}

impl Call {
    /// A call without a filter.
    pub fn new(function: Aggregate, arguments: impl Into<Vec<Expr>>) -> Call {
        Call { function, arguments: arguments.into(), filter: None }
    }

    /// The arguments, and then the filter.
    pub(crate) fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.arguments.iter().chain(&self.filter)
    }

    /// A copy in which `map` has replaced each expression, in the order of [`Call::exprs`].
    pub(crate) fn mapped(&self, mut map: impl FnMut(&Expr) -> Expr) -> Call {
        Call {
            function: self.function,
            arguments: self.arguments.iter().map(&mut map).collect(),
            filter: self.filter.as_ref().map(map),
        }
    }

    /// An empty reducer for this call over the columns of `grid`.
    pub(crate) fn reducer(&self, grid: &Grid) -> Result<Reducer> {
        let types = self.arguments.iter().map(|argument| grid.type_of(argument)).collect::<Result<Vec<_>>>()?;
        Reducer::new(self.function, &types)
    }

    /// A copy without the casts to a wider type that the reducer makes anyway, cell by cell.
    pub(crate) fn unwidened(&self, grid: &Grid) -> Call {
        let is_needless = |from: DataType, to: &DataType| match self.function {
            Aggregate::Count | Aggregate::Min | Aggregate::Max | Aggregate::Quantile { .. } | Aggregate::Mode => false,
            _ if from == DataType::Float32 => *to == DataType::Float64,
            Aggregate::Sum | Aggregate::Product | Aggregate::Position { .. } => {
                from.is_signed_integer() && *to == DataType::Int64
            }
            _ => from.is_integer() && *to == DataType::Float64,
        };
        self.mapped(|expr| match expr {
            Expr::Call(Function::Cast(to), inner)
                if grid.type_of(&inner[0]).is_ok_and(|from| is_needless(from, to)) =>
            {
                inner[0].clone()
            }
            _ => expr.clone(),
        })
    }

    /// Adds the rows of a piece to the totals of their groups.
    pub(crate) fn add(&self, piece: &Piece<'_>, groups: Assignment<'_>, reducer: &mut Reducer) -> Result<()> {
        let mask = match &self.filter {
            Some(filter) => Some(piece.passing(filter)?),
            None => piece.mask.clone(),
        };
        let arguments = self.arguments.iter().map(|argument| piece.evaluate(argument, mask.as_ref()));
        reducer.add_assigned(groups, &arguments.collect::<Result<Vec<_>>>()?, mask.as_ref())
    }

    /// Builds one pipeline for `exprs` and the expressions of `calls`. Returns it with the calls rewritten over the
    /// pipeline's columns.
    pub(crate) fn pipeline(
        grid: &Grid,
        exprs: &[Expr],
        calls: &[Call],
        context: &Context,
    ) -> Result<(Pipeline, Vec<Call>)> {
        let all = Vec::from_iter(exprs.iter().chain(calls.iter().flat_map(Call::exprs)).cloned());
        let pipeline = Pipeline::new(grid, &all, context)?;
        let mut rewritten = pipeline.exprs[exprs.len()..].iter();
        let calls = calls.iter().map(|call| call.mapped(|given| rewritten.next().unwrap_or(given).clone())).collect();
        Ok((pipeline, calls))
    }
}
