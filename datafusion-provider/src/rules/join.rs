//! An inner join of tensors on all their dimensions becomes one table of both.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan};
use ndlake_core::Region;

use super::flat::{Flat, Leaf, flatten, leaf_column, leaf_index, replacement, resolve, substitute};
use crate::boxes::Boxes;
use crate::gather::value_field;
use crate::zip::{Variable, ZipTable};

fn variables(leaf: &Leaf) -> Option<(Vec<Variable>, &Boxes)> {
    match leaf {
        Leaf::Zip(table) => Some((table.variables.clone(), &table.boxes)),
        Leaf::Cells(table) => {
            let only = table.members.first().filter(|_| table.first_dim == 0)?;
            Some((
                vec![Variable {
                    tensor: only.tensor.clone(),
                    axes: (0..table.rank).collect(),
                    decoding: Default::default(),
                }],
                &only.boxes,
            ))
        }
    }
}

pub(super) fn fuse(join: &Join) -> Option<LogicalPlan> {
    let (left, right): (Flat, Flat) =
        (flatten(&join.left).filter(|_| join.join_type == JoinType::Inner)?, flatten(&join.right)?);
    let ((mut all, left_boxes), (others, right_boxes)) = (variables(&left.leaf)?, variables(&right.leaf)?);
    let (rank, shift) = (all[0].axes.len(), all.len());
    all.extend(others);
    // Dense tensors are read by regions whatever their chunks; sparse ones must share their blocks.
    let (is_dense, grid) =
        (all.iter().all(|variable| !variable.tensor.spec().layout.is_sparse()), all[0].tensor.spec().layout.chunks());
    if rank == 0
        || !all.iter().all(|variable| {
            variable.axes.len() == rank
                && (is_dense || grid.is_some() && variable.tensor.spec().layout.chunks() == grid)
        })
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
            boxes.within(&Region::whole(variable.tensor.shape()))
        });
    let dims = (0..rank).map(|axis| Field::new(format!("c{axis}"), DataType::Int64, false));
    let fields: Vec<Field> = dims
        .chain(
            all.iter()
                .enumerate()
                .map(|(index, variable)| value_field(&format!("c{}", rank + index), variable.tensor.dtype())),
        )
        .collect();
    let table = ZipTable {
        schema: Arc::new(Schema::new(fields)),
        labels: vec![None; rank],
        variables: all,
        boxes,
        is_join: true,
    };
    replacement(Arc::new(table), predicates, columns, &join.schema)
}
