//! Which columns and dimensions a query needs of each group that it reads.
//!
//! A group's table has a column for each of its `rank` dimensions, and then one for each variable. So the number of a
//! dimension is also the number of its column.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;

use crate::lineage::Inputs;
use crate::origin::Origin;
use crate::table::Dimensions;

/// The numbers of some columns, or of some dimensions.
pub(super) type NumberSet = BTreeSet<usize>;

/// One mention of a group in `FROM`, and those of its columns that the query names.
pub(super) struct Mention {
    pub group: Arc<Dimensions>,
    pub schema: SchemaRef,
    /// The columns that are named outside the calls of aggregates.
    pub in_rows: NumberSet,
    /// The columns that are named inside the calls of aggregates.
    pub in_calls: NumberSet,
}

/// The mentions of groups in a plan, by the address of their table.
pub(super) type Mentions = HashMap<usize, Mention>;

impl Mention {
    pub fn rank(&self) -> usize {
        self.group.coordinates.len()
    }

    /// The dimensions of some columns: a dimension's own, and all those of a variable.
    pub fn dims_of<'a>(&self, columns: impl IntoIterator<Item = &'a usize>) -> NumberSet {
        let dims = |&column: &usize| match column.checked_sub(self.rank()) {
            Some(variable) => self.group.variables[variable].clone(),
            None => vec![column],
        };
        columns.into_iter().flat_map(dims).collect()
    }

    /// The dimensions of the first variable that has all of `dims`. The group's largest variable comes first.
    fn holder_of(&self, dims: &NumberSet) -> Option<&[usize]> {
        let holds = |axes: &&Vec<usize>| dims.iter().all(|dim| axes.contains(dim));
        let holders = || self.group.variables.iter().filter(holds);
        holders().find(|axes| !axes.is_empty()).or(holders().next()).map(Vec::as_slice)
    }

    /// The dimensions along which the table has rows. If the query names no variable, it gets the rows of the first one
    /// that has all the named dimensions.
    pub fn dims(&self) -> Result<NumberSet> {
        let named = &self.in_rows | &self.in_calls;
        let variables = Vec::from_iter(named.range(self.rank()..));
        let mut dims = self.dims_of(&named);
        if variables.is_empty() {
            dims.extend(self.holder_of(&dims).unwrap_or_default());
        } else if self.holder_of(&self.dims_of(variables.iter().copied())).is_none() {
            let name = |column: usize| self.schema.field(column).name().clone();
            let described = |&column: &usize| {
                let dims = Vec::from_iter(self.dims_of([&column]).into_iter().map(name));
                format!("{} ({})", name(column), dims.join(", "))
            };
            return plan_err!(
                "these variables of {:?} do not make one table, since none has the dimensions of all: {}; select some that do, or give variables => [...]",
                self.group.path,
                Vec::from_iter(variables.into_iter().map(described)).join(", ")
            );
        }
        Ok(dims)
    }
}

/// The origins of the columns that an expression names, also from inside its subqueries.
pub(super) fn named_by(expr: &Expr, inputs: &Inputs) -> Vec<Origin> {
    let mut named = Vec::new();
    let visited = expr.apply(|expr| {
        let outer = match expr {
            Expr::Column(_) => std::slice::from_ref(expr),
            Expr::ScalarSubquery(subquery) => &subquery.outer_ref_columns,
            Expr::Exists(exists) => &exists.subquery.outer_ref_columns,
            Expr::InSubquery(among) => &among.subquery.outer_ref_columns,
            Expr::SetComparison(comparison) => &comparison.subquery.outer_ref_columns,
            _ => &[],
        };
        for column in outer {
            if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = column {
                named.push(inputs.column(column));
            }
        }
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    });
    visited.map_or(Vec::new(), |_| named)
}
