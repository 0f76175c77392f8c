//! An inner join of sparse tensors with one block shape on all their dimensions becomes one table of both.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan};
use ndlake_core::Region;

use super::flat::{Flat, Leaf, flatten, leaf_column, leaf_index, replacement, resolve, substitute};
use crate::boxes::Boxes;
use crate::gather::value_field;
use crate::zip::ZipTable;

fn variables(leaf: &Leaf) -> Option<(Vec<ndlake_core::Tensor>, &Boxes)> {
    match leaf {
        Leaf::Zip(table) => Some((table.tensors.clone(), &table.boxes)),
        Leaf::Cells(table) => {
            table.members.first().filter(|_| table.first_dim == 0).map(|only| (vec![only.tensor.clone()], &only.boxes))
        }
        Leaf::Grid(_) => None,
    }
}

pub(super) fn fuse(join: &Join) -> Option<LogicalPlan> {
    let (left, right): (Flat, Flat) =
        (flatten(&join.left).filter(|_| join.join_type == JoinType::Inner)?, flatten(&join.right)?);
    let ((mut all, left_boxes), (others, right_boxes)) = (variables(&left.leaf)?, variables(&right.leaf)?);
    let (rank, shift) = (all[0].shape().len(), all.len());
    all.extend(others);
    let grid = all[0].spec().layout.chunks()?;
    if !all.iter().any(|tensor| tensor.spec().layout.is_sparse())
        || all.iter().any(|tensor| tensor.spec().layout.chunks() != Some(grid))
    {
        return None;
    }
    let moved = |expr: &Expr| {
        substitute(expr, |column| {
            leaf_index(&Expr::Column(column.clone()))
                .map(|index| leaf_column(if index < rank { index } else { index + shift }))
        })
    };
    let right_columns: Vec<Expr> = right.columns.iter().map(moved).collect::<Option<_>>()?;
    let mut joined = vec![false; rank];
    for (a, b) in &join.on {
        let (a, b) = (resolve(a, join.left.schema(), &left.columns)?, resolve(b, join.right.schema(), &right_columns)?);
        *joined.get_mut(leaf_index(&a).filter(|_| a == b)?)? = true;
    }
    let columns = [left.columns.clone(), right_columns].concat();
    let mut predicates = [left.predicates.clone(), right.predicates.iter().map(moved).collect::<Option<_>>()?].concat();
    if let Some(filter) = &join.filter {
        predicates.push(resolve(filter, &join.schema, &columns)?);
    }
    let boxes = all
        .iter()
        .fold(left_boxes.intersection(right_boxes).filter(|_| !joined.contains(&false))?, |boxes, variable| {
            boxes.within(&Region::whole(variable.shape()))
        });
    let dims = (0..rank).map(|axis| Field::new(format!("c{axis}"), DataType::Int64, false));
    let fields: Vec<Field> = dims
        .chain(
            all.iter()
                .enumerate()
                .map(|(index, variable)| value_field(&format!("c{}", rank + index), variable.dtype())),
        )
        .collect();
    let table = ZipTable { schema: Arc::new(Schema::new(fields)), tensors: all, boxes };
    replacement(Arc::new(table), predicates, columns, &join.schema)
}
