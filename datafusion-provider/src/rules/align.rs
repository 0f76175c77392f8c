//! An inner join of two grids becomes one, if the keys give each axis of the one from an axis of the other:
//! the same, one at an offset, or a function of it such as the month.

use std::sync::Arc;

use arrow::array::{Int64Array, UInt64Array};
use datafusion::common::{NullEquality, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, Join, JoinType, LogicalPlan, Operator};
use ndlake_core::Selection;

use super::flat::{grid_replacement, leaf_column, leaf_index, on_grid, resolve, substitute};
use crate::boxes::{Condition, Ranges, ranges_of};
use crate::grid::fetch::{Map, Variable};
use crate::grid::field::coordinates;
use crate::grid::keys::{by_key, rows_of};
use crate::grid::table::{Column, GridTable};

/// The number that `expr` adds to an index.
fn offset(table: &GridTable, expr: &Expr) -> Option<i64> {
    let number = |expr: &Expr| if let ScalarValue::Int64(number) = expr.as_literal()? { *number } else { None };
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) if number(left).is_some() => {
            offset(table, right)?.checked_add(number(left)?)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) => {
            offset(table, left)?.checked_add(number(right)?)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => {
            offset(table, left)?.checked_sub(number(right)?)
        }
        _ => {
            if let Column::Index(_, by) = table.columns[leaf_index(expr)?] {
                Some(by)
            } else {
                None
            }
        }
    }
}

/// From a step of the leader's axis to the selected one of the follower's that has the same keys, and the steps that have one.
fn matched(
    [leader, follower]: [&GridTable; 2],
    selected: &ndlake_core::Axis,
    keys: &[&[Expr; 2]],
) -> Option<(Map, Ranges)> {
    if let [[own, other]] = keys
        && let Some(by) =
            offset(leader, own).zip(offset(follower, other)).and_then(|(own, other)| own.checked_sub(other))
        && selected.runs().all(|run| run.step == 1)
    {
        let back = |at: u64| at.saturating_add_signed(by.saturating_neg());
        return Some((
            Map::Shift(by),
            selected.runs().map(|run| back(run.start)..back(run.start + run.count)).collect(),
        ));
    }
    let labels = |table: &GridTable, side: usize| {
        keys.iter().map(|pair| table.labels_of(&pair[side])).collect::<Option<Vec<_>>>()
    };
    let (own, other) = (labels(leader, 0)?, labels(follower, 1)?);
    let (own_rows, other_rows) = (rows_of(&own)?, rows_of(&other)?);
    let steps = by_key(&other_rows, &other, coordinates(selected));
    if steps.values().any(|steps| steps.len() > 1)
        || own.iter().zip(&other).any(|(a, b)| a.data_type() != b.data_type())
    {
        return None;
    }
    let map: Arc<[Option<u64>]> = own_rows.iter().map(|row| steps.get(&row).map(|steps| steps[0])).collect();
    let pairs = || (0..).zip(&*map).filter_map(|(step, other)| Some((step, (*other)?)));
    let shift = pairs()
        .next()
        .map(|(step, other)| other as i64 - step as i64)
        .filter(|&by| pairs().all(|(step, other)| other as i64 - step as i64 == by));
    Some((shift.map_or(Map::Lookup(map.clone()), Map::Shift), ranges_of(pairs().map(|pair| pair.0))))
}

/// The leader with the follower's columns behind its own.
fn joined(leader: &GridTable, follower: &GridTable, keys: &[[Expr; 2]]) -> Option<GridTable> {
    let nothing = Selection::all(&vec![0; follower.shape.len()]);
    let (selection, mut boxes, mut maps) =
        (follower.boxes.0.first().unwrap_or(&nothing), leader.boxes.clone(), Vec::new());
    let axes =
        keys.iter().map(|[own, other]| leader.axis_of(own).zip(follower.axis_of(other))).collect::<Option<Vec<_>>>()?;
    if follower.boxes.0.len() > 1 || follower.boxes.0.is_empty() && follower.shape.is_empty() {
        return None;
    }
    for (axis, selected) in selection.axes().iter().enumerate() {
        let (own, keys): (Vec<usize>, Vec<_>) =
            axes.iter().zip(keys).filter(|(pair, _)| pair.1 == axis).map(|(pair, key)| (pair.0, key)).unzip();
        let (own, (map, steps)) = match own.first() {
            Some(&first) if own.iter().all(|&other| other == first) => {
                (first, matched([leader, follower], selected, &keys)?)
            }
            // One step, as of `b.time = 0`, goes with every step of some axis.
            None if selected.len() == 1 => {
                let (own, &len) =
                    leader.shape.iter().enumerate().min_by_key(|(_, len)| **len).filter(|(_, len)| **len < 1 << 22)?;
                (
                    own,
                    (
                        Map::Lookup(vec![Some(selected.span().start); len as usize].into()),
                        std::iter::once(0..len).collect(),
                    ),
                )
            }
            _ => return None,
        };
        boxes = boxes.restricted(&Condition::on(own, steps));
        maps.push((own, map));
    }
    let moved = |column: &Column| {
        let steps = |axis: usize| {
            (0..leader.shape[maps[axis].0])
                .map(move |step| (axis, step))
                .map(|(axis, step)| maps[axis].1.at(step).filter(|&at| at < follower.shape[axis]))
        };
        Some(match column {
            Column::Index(axis, by) => match maps[*axis] {
                (own, Map::Shift(shift)) => Column::Index(own, by.checked_add(shift)?),
                (own, _) => Column::Labels(
                    own,
                    Arc::new(Int64Array::from_iter(steps(*axis).map(|at| Some(at? as i64 + by)))),
                    None,
                ),
            },
            Column::Labels(axis, labels, _) => Column::Labels(
                maps[*axis].0,
                arrow::compute::take(labels, &UInt64Array::from_iter(steps(*axis)), None).ok()?,
                None,
            ),
            Column::Cells(Variable { field, axes }) => {
                let through =
                    |(axis, map): &(usize, Map)| (maps[*axis].0, maps[*axis].1.then(map, leader.shape[maps[*axis].0]));
                Column::Cells(Variable { field: field.clone(), axes: axes.iter().map(through).collect() })
            }
        })
    };
    let columns =
        leader.columns.iter().cloned().map(Some).chain(follower.columns.iter().map(moved)).collect::<Option<_>>()?;
    Some(GridTable { boxes, is_dataset: leader.is_dataset || follower.is_dataset, ..leader.with_columns(columns) })
}

pub(super) fn fuse(join: &Join) -> Option<LogicalPlan> {
    if join.join_type != JoinType::Inner || join.null_equality != NullEquality::NullEqualsNothing {
        return None;
    }
    let sides = [on_grid(&join.left)?, on_grid(&join.right)?];
    let key = |(a, b): &(Expr, Expr)| {
        Some([
            resolve(a, join.left.schema(), &sides[0].1.columns)?,
            resolve(b, join.right.schema(), &sides[1].1.columns)?,
        ])
    };
    let keys = join.on.iter().map(key).collect::<Option<Vec<_>>>()?;
    let (first, table) = [0, 1].into_iter().find_map(|first| {
        let keys = Vec::from_iter(keys.iter().map(|pair| [pair[first].clone(), pair[1 - first].clone()]));
        Some((first, joined(&sides[first].0, &sides[1 - first].0, &keys)?))
    })?;
    let (mut columns, mut predicates) = (Vec::new(), Vec::new());
    for (side, (_, flat)) in sides.iter().enumerate() {
        let shift = if side == first { 0 } else { sides[first].0.columns.len() };
        let moved = |expr: &Expr| {
            substitute(expr, |column| Some(leaf_column(leaf_index(&Expr::Column(column.clone()))? + shift)))
        };
        columns.extend(flat.columns.iter().map(moved).collect::<Option<Vec<_>>>()?);
        predicates.extend(flat.predicates.iter().map(moved).collect::<Option<Vec<_>>>()?);
    }
    if let Some(filter) = &join.filter {
        predicates.push(resolve(filter, &join.schema, &columns)?);
    }
    grid_replacement(table, predicates, columns, &join.schema)
}
