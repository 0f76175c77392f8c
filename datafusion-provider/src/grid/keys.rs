//! Expressions of one axis, such as the month of a time. They are evaluated once for each step, and not for each cell.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef};
use arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::utils::normalize_float_zero;
use datafusion::logical_expr::Expr;

use super::table::GridTable;
use crate::prune::{depends_only_on, values_of};

impl GridTable {
    /// The one axis on which `expr` depends.
    pub fn axis_of(&self, expr: &Expr) -> Option<usize> {
        let axis = |name: &str| self.columns[self.schema.index_of(name).ok()?].axis();
        axis(&expr.column_refs().iter().next()?.name)
            .filter(|&first| depends_only_on(expr, |name| axis(name) == Some(first)))
    }

    /// Its value at each step of that axis.
    pub fn labels_of(&self, expr: &Expr) -> Option<ArrayRef> {
        values_of(expr, &self.steps(self.axis_of(expr)?)?).ok()
    }
}

/// Rows that are equal and sort as SQL's keys do.
pub(crate) fn rows_of(columns: &[ArrayRef]) -> Option<Rows> {
    let converter =
        RowConverter::new(columns.iter().map(|column| SortField::new(column.data_type().clone())).collect());
    converter.ok()?.convert_columns(&Vec::from_iter(columns.iter().map(normalize_float_zero))).ok()
}

/// For each key without a NULL, the rows among `among` that have it.
pub(crate) fn by_key<'a>(
    rows: &'a Rows,
    columns: &[ArrayRef],
    among: impl Iterator<Item = u64>,
) -> HashMap<arrow::row::Row<'a>, Vec<u64>> {
    let mut found = HashMap::<_, Vec<u64>>::new();
    for at in among.filter(|&at| columns.iter().all(|column| column.is_valid(at as usize))) {
        found.entry(rows.row(at as usize)).or_default().push(at);
    }
    found
}
