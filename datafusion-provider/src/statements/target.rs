//! The table that `INSERT`, `UPDATE` or `DELETE` changes.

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
    /// The column of each of its axes.
    pub axes: Vec<usize>,
    /// Whether it only says where or what the others are.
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
                (
                    stored.tensor().name().to_owned(),
                    vec![TargetVariable { stored: stored.clone(), axes, is_describing: false }],
                )
            }
            Subject::Group(path, group) => {
                let described = group.variables.iter().cloned().zip(&group.are_describing);
                (
                    path.clone(),
                    described
                        .map(|((stored, axes), &is_describing)| TargetVariable { stored, axes, is_describing })
                        .collect(),
                )
            }
            Subject::Other => fail!(Invalid, "only tensors and groups can be written"),
        };
        let schema = table.schema();
        let rank = schema.fields().len() - variables.len();
        Ok(Target { name, is_group: matches!(table.subject, Subject::Group(..)), schema, rank, variables, destination })
    }

    pub(super) fn column_name(&self, column: usize) -> &String {
        self.schema.field(column).name()
    }

    /// An axis that stands for a dimension.
    pub(super) fn axis(&self, dim: usize) -> LakeResult<TensorAxis> {
        let of = |variable: &TargetVariable| {
            let axis = variable.axes.iter().position(|&own| own == dim)?;
            Some(TensorAxis { tensor: variable.stored.tensor().clone(), axis, is_in_file: false })
        };
        self.variables
            .iter()
            .find_map(of)
            .map_or_else(|| fail!(Invalid, "no variable has the dimension {:?}", self.column_name(dim)), Ok)
    }

    /// The dimensions along which an expression over its columns can change.
    pub(super) fn dims_of(&self, expr: &Expr) -> Vec<usize> {
        let columns = expr
            .column_refs()
            .into_iter()
            .map(|column| self.schema.index_of(&column.name).ok())
            .collect::<Option<Vec<_>>>();
        let has_subquery = |expr: &Expr| {
            Ok(match expr {
                Expr::ScalarSubquery(subquery) => !subquery.outer_ref_columns.is_empty(),
                Expr::InSubquery(among) => !among.subquery.outer_ref_columns.is_empty(),
                _ => matches!(expr, Expr::Exists(_) | Expr::SetComparison(_)),
            })
        };
        let is_plain = !expr.is_volatile() && expr.exists(has_subquery).is_ok_and(|found| !found);
        let Some(columns) = columns.filter(|_| is_plain) else { return (0..self.rank).collect() };
        let has = |column: &usize, dim| {
            column
                .checked_sub(self.rank)
                .map_or(*column == dim, |variable| self.variables[variable].axes.contains(&dim))
        };
        (0..self.rank).filter(|&dim| columns.iter().any(|column| has(column, dim))).collect()
    }

    /// From some rows that have its columns, the indices along these dimensions and then some values.
    pub(super) fn indexed(&self, rows: &DataFrame, dims: &[usize], values: Vec<Expr>) -> LakeResult<DataFrame> {
        let columns = rows.schema().columns();
        let indices = dims.iter().map(|&dim| crate::udfs::index().call(vec![Expr::Column(columns[dim].clone())]));
        let numbered = indices.chain(values).enumerate().map(|(number, expr)| expr.alias(format!("ndlake_{number}")));
        rows.clone().select(numbered).map_err(lake_error)
    }
}
