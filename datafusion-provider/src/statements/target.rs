//! The table that `INSERT`, `UPDATE` or `DELETE` changes. A single tensor counts as a table with one variable.

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::TreeNode;
use datafusion::dataframe::DataFrame;
use datafusion::logical_expr::Expr;
use ndlake_compute::Stored;
use ndlake_core::fail;

use super::destination::Destination;
use crate::error::{LakeResult, lake_error};
use crate::origin::TensorAxis;
use crate::table::{LakeTable, Subject};

pub(super) struct TargetVariable {
    pub stored: Stored,
    /// For each axis of the variable, the table's column for that dimension.
    pub axes: Vec<usize>,
    /// Whether the variable only describes the others, as bounds and auxiliary coordinates do.
    pub is_describing: bool,
}

/// A tensor or a group. Its table has `rank` dimensions, and then the variables.
pub(crate) struct Target {
    pub(super) name: String,
    pub(super) is_group: bool,
    pub(super) schema: SchemaRef,
    pub(super) rank: usize,
    pub(super) variables: Vec<TargetVariable>,
    pub(super) destination: Destination,
}

impl Target {
    pub fn of(table: &LakeTable, destination: Destination) -> LakeResult<Target> {
        let (name, variables) = match &table.subject {
            Subject::Tensor(stored) => {
                let axes = (0..stored.tensor().shape().len()).collect();
                let variable = TargetVariable { stored: stored.clone(), axes, is_describing: false };
                (stored.tensor().name().to_owned(), vec![variable])
            }
            Subject::Group(path, group) => {
                let described = group.variables.iter().cloned().zip(&group.are_describing);
                let variables =
                    described.map(|((stored, axes), &is_describing)| TargetVariable { stored, axes, is_describing });
                (path.clone(), variables.collect())
            }
            Subject::AtPlaces(_) | Subject::Other => fail!(Query, "only tensors and groups can be written"),
        };
        let schema = table.schema();
        let rank = schema.fields().len() - variables.len();
        Ok(Target { name, is_group: matches!(table.subject, Subject::Group(..)), schema, rank, variables, destination })
    }

    pub(super) fn column_name(&self, column: usize) -> &String {
        self.schema.field(column).name()
    }

    /// The axis of the first variable that has this dimension.
    pub(super) fn axis(&self, dim: usize) -> LakeResult<TensorAxis> {
        let of = |variable: &TargetVariable| {
            let axis = variable.axes.iter().position(|&own| own == dim)?;
            Some(TensorAxis { tensor: variable.stored.tensor().clone(), axis, is_in_file: false })
        };
        match self.variables.iter().find_map(of) {
            Some(axis) => Ok(axis),
            None => fail!(Query, "no variable has the dimension {:?}", self.column_name(dim)),
        }
    }

    /// The dimensions along which an expression over the table's columns can change; all of them if that is unknown.
    pub(super) fn dims_of(&self, expr: &Expr) -> Vec<usize> {
        let columns = expr
            .column_refs()
            .into_iter()
            .map(|column| self.schema.index_of(&column.name).ok())
            .collect::<Option<Vec<_>>>();
        let may_be_correlated = |expr: &Expr| {
            Ok(match expr {
                Expr::ScalarSubquery(subquery) => !subquery.outer_ref_columns.is_empty(),
                Expr::InSubquery(among) => !among.subquery.outer_ref_columns.is_empty(),
                _ => matches!(expr, Expr::Exists(_) | Expr::SetComparison(_)),
            })
        };
        let is_plain = !expr.is_volatile() && expr.exists(may_be_correlated).is_ok_and(|found| !found);
        let Some(columns) = columns.filter(|_| is_plain) else { return (0..self.rank).collect() };

        let varies_along = |column: usize, dim: usize| match column.checked_sub(self.rank) {
            Some(variable) => self.variables[variable].axes.contains(&dim),
            None => column == dim,
        };
        (0..self.rank).filter(|&dim| columns.iter().any(|&column| varies_along(column, dim))).collect()
    }

    /// Selects the indices along `dims`, and then `values`, from rows that have the table's columns.
    pub(super) fn indexed(&self, rows: &DataFrame, dims: &[usize], values: Vec<Expr>) -> LakeResult<DataFrame> {
        let columns = rows.schema().columns();
        let indices = dims.iter().map(|&dim| crate::udfs::index().call(vec![Expr::Column(columns[dim].clone())]));
        let numbered = indices.chain(values).enumerate().map(|(number, expr)| expr.alias(format!("ndlake_{number}")));
        rows.clone().select(numbered).map_err(lake_error)
    }
}
