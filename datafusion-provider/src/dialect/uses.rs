//! What a query needs of the groups that it reads.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use ndlake_compute::GroupTable;

use crate::lineage::Inputs;
use crate::origin::Origin;

pub(super) type Columns = BTreeSet<usize>;

/// One mention of a group in `FROM`, and those of its columns that the query names.
pub(super) struct Use {
    pub path: String,
    pub group: Arc<GroupTable>,
    /// Anywhere but in the call of an aggregate.
    pub in_rows: Columns,
    pub in_calls: Columns,
}

/// By the address of the table.
pub(super) type Uses = HashMap<usize, Use>;

impl Use {
    pub fn rank(&self) -> usize {
        self.group.coordinates.len()
    }

    /// The dimensions that some columns are or have.
    pub fn dims_of<'a>(&self, columns: impl IntoIterator<Item = &'a usize>) -> Columns {
        let dims = |&column: &usize| {
            column.checked_sub(self.rank()).map_or(vec![column], |variable| self.group.variables[variable].1.clone())
        };
        columns.into_iter().flat_map(dims).collect()
    }

    /// The first of the largest variables that has all these dimensions.
    fn holder_of(&self, dims: &Columns) -> Option<&[usize]> {
        self.group.variables.iter().map(|(_, axes)| &axes[..]).find(|axes| dims.iter().all(|dim| axes.contains(dim)))
    }

    /// The dimensions along which the table has rows. If no variable is named, they are those of the largest.
    pub fn dims(&self) -> Result<Columns> {
        let named = &self.in_rows | &self.in_calls;
        let variables = Vec::from_iter(named.range(self.rank()..));
        let mut dims = self.dims_of(&named);
        if variables.is_empty() {
            dims.extend(self.holder_of(&dims).unwrap_or_default());
        } else if self.holder_of(&self.dims_of(variables.iter().copied())).is_none() {
            let name = |column: usize| self.group.scan.schema().field(column).name().clone();
            let described = |&column: &usize| {
                format!(
                    "{} ({})",
                    name(column),
                    Vec::from_iter(self.dims_of([&column]).into_iter().map(name)).join(", ")
                )
            };
            return plan_err!(
                "these variables of {:?} do not make one table, since none has the dimensions of all: {}; select some that do, or give variables => [...]",
                self.path,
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
