//! The columns that one node of a plan can read, with their types and origins, while that node is rewritten. A column's
//! *origin* says whether it holds indices, labels or values, and of which tensor.

use std::cell::OnceCell;

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};

use crate::lineage::{Inputs, origins};
use crate::origin::Origin;
use crate::translate::is_pure;

pub(super) struct Scope {
    node: LogicalPlan,
    schema: DFSchema,
    /// The origins of the columns. They are found on demand, since that walks the whole plan below.
    inputs: OnceCell<Inputs>,
}

impl Scope {
    pub fn of(node: &LogicalPlan) -> Scope {
        Scope { node: node.clone(), schema: merge_schema(&node.inputs()), inputs: OnceCell::new() }
    }

    /// This scope with the columns of a subquery added.
    pub fn beside(&self, other: &LogicalPlan) -> Scope {
        let mut schema = self.schema.clone();
        schema.merge(other.schema());
        let mut schemas = self.inputs().schemas.clone();
        schemas.push((other.schema().clone(), origins(other)));
        Scope { node: self.node.clone(), schema, inputs: Inputs { schemas }.into() }
    }

    /// An expression's type, or `Null` if it has none. DataFusion's analysis will report that error.
    pub fn type_of(&self, expr: &Expr) -> DataType {
        expr.get_type(&self.schema).unwrap_or(DataType::Null)
    }

    pub fn inputs(&self) -> &Inputs {
        self.inputs.get_or_init(|| Inputs::of(&self.node))
    }

    pub fn origin(&self, expr: &Expr) -> Origin {
        self.inputs().expr(expr)
    }
}

pub(super) fn is_constant(expr: &Expr) -> bool {
    !expr.any_column_refs() && is_pure(expr) && !matches!(expr, Expr::AggregateFunction(_) | Expr::WindowFunction(_))
}

/// The node with each of its expressions rewritten, under the name that it had.
pub(super) fn with_exprs(node: LogicalPlan, mut rewrite: impl FnMut(Expr) -> Result<Expr>) -> Result<LogicalPlan> {
    let names = NamePreserver::new(&node);
    let renamed = node.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(Transformed::yes(name.restore(rewrite(expr)?)))
    })?;
    renamed.data.recompute_schema()
}
