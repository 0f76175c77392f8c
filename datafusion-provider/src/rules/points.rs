//! Narrows a scan that is joined with a few rows to the places that those rows match: by equal keys, by ranges, or by
//! any condition on the labels of one axis.
//!
//! A *scan* is the compute engine's description of some rows. A *step* is a position along one of its axes, and a
//! *place* has one step for each axis that the join has a condition on. The *other* side of the join is the one with
//! the few rows.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt64Array};
use datafusion::common::{DFSchema, NullEquality};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan, Operator};
use ndlake_compute::{self as compute, Dependence, KeyTable, Scan, holds};

use super::scans::{as_scan, plan_with_columns, plan_with_first_columns, with_filters};
use crate::translate::{evaluate, is_pure};

/// With more places than these, DataFusion joins the rows.
const MOST_PLACES: usize = 1 << 22;
/// With more pairs of a row and a step to test than these, DataFusion joins the rows.
const MOST_TESTS: usize = 1 << 26;

/// A join of which one side is a scan.
pub(super) struct Sieve<'a> {
    join: &'a Join,
    /// 0 if the scan is the left side, and 1 if it is the right.
    side: usize,
    pub scan: Scan,
    /// The scan's columns, and then those of the other side.
    schema: DFSchema,
    /// For each axis, the conditions that relate the other side to that axis alone.
    by_axis: BTreeMap<usize, Vec<Expr>>,
    /// The join's other conditions.
    rest: Vec<Expr>,
}

/// Groups steps by their keys, in the order in which `table` numbers those. Without any key, all are in one group.
fn steps_by_key(table: &mut KeyTable, keys: &[ArrayRef], steps: &[u64]) -> Option<Vec<Vec<u64>>> {
    let numbers = table.number(keys, steps.len(), None).ok()?;
    let mut by_key = vec![Vec::new(); table.len()];
    for (number, &step) in numbers.into_iter().zip(steps) {
        by_key[number].push(step);
    }
    Some(by_key)
}

impl<'a> Sieve<'a> {
    /// `None` if the join needs the scan's rows that match nothing, or if no condition is on one axis.
    pub fn of(join: &'a Join, side: usize) -> Option<Sieve<'a>> {
        use JoinType::{Inner, Left, LeftAnti, LeftSemi, Right, RightAnti, RightSemi};
        let kinds = [[Inner, LeftSemi, RightSemi, Right, RightAnti], [Inner, LeftSemi, RightSemi, Left, LeftAnti]];
        if !kinds[side].contains(&join.join_type)
            || join.null_equality != NullEquality::NullEqualsNothing
            || join.null_aware
        {
            return None;
        }

        let sides = [&join.left, &join.right];
        let scan = as_scan(sides[side])?;
        let schema = sides[side].schema().join(sides[1 - side].schema()).ok()?;
        let mut sieve = Sieve { join, side, scan, schema, by_axis: BTreeMap::new(), rest: Vec::new() };
        let equal = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
        for condition in equal.chain(join.filter.iter().flat_map(split_conjunction).cloned()) {
            match sieve.dependence(&condition) {
                Some(Dependence::Axis(axis)) if is_pure(&condition) => {
                    sieve.by_axis.entry(axis).or_default().push(condition)
                }
                _ => sieve.rest.push(condition),
            }
        }

        let has_steps = |&axis: &usize| sieve.scan.steps(axis).is_some();
        if sieve.by_axis.is_empty() || !sieve.by_axis.keys().all(has_steps) {
            return None;
        }
        Some(sieve)
    }

    /// The side of the join that is not the scan.
    pub fn other(&self) -> &LogicalPlan {
        if self.side == 0 { &self.join.right } else { &self.join.left }
    }

    /// The number of the scan's columns.
    fn width(&self) -> usize {
        self.scan.schema().fields().len()
    }

    fn columns_of(&self, expr: &Expr) -> Vec<usize> {
        expr.column_refs().into_iter().filter_map(|column| self.schema.maybe_index_of_column(column)).collect()
    }

    /// What the scan's columns in an expression change with; `None` if the expression reads none of them.
    fn dependence(&self, expr: &Expr) -> Option<Dependence> {
        let own = self.columns_of(expr).into_iter().filter(|&column| column < self.width());
        own.map(|column| self.scan.dependence(&compute::Expr::Column(column))).reduce(Dependence::and)
    }

    /// The values of an expression for the pairs of `steps[i]` of `axis` and `rows[i]` of `other`. One of the two lists
    /// may be empty if the expression does not read that side.
    fn values(&self, expr: &Expr, axis: usize, steps: &[u64], other: &RecordBatch, rows: &[u64]) -> Option<ArrayRef> {
        let column = |column: usize| {
            let (values, places) = match column.checked_sub(self.width()) {
                Some(column) => (Some(other.column(column).clone()), rows),
                None => (self.scan.values_over(&compute::Expr::Column(column), Dependence::Axis(axis)), steps),
            };
            let Some(values) = values else { return datafusion::common::exec_err!("a column has no labels") };
            Ok(arrow::compute::take(&values, &UInt64Array::from(places.to_vec()), None)?)
        };
        evaluate(expr, &self.schema, steps.len().max(rows.len()), column).ok()
    }

    /// If a condition equates an expression over the scan with one over the other side, those two in that order.
    fn as_key<'e>(&self, condition: &'e Expr) -> Option<[&'e Expr; 2]> {
        let Expr::BinaryExpr(equation) = condition else { return None };
        let is_own = |side: &Expr| self.columns_of(side).iter().all(|&column| column < self.width());
        let orders = [[&*equation.left, &equation.right], [&equation.right, &equation.left]];
        orders
            .into_iter()
            .find(|[own, other]| equation.op == Operator::Eq && is_own(own) && self.dependence(other).is_none())
    }

    /// For each row of the other side, the steps of an axis that meet all conditions on it.
    fn matches(&self, axis: usize, conditions: &[Expr], other: &RecordBatch) -> Option<Vec<Vec<u64>>> {
        let steps = self.scan.steps(axis)?;
        let rows = Vec::from_iter(0..other.num_rows() as u64);
        let keys = Vec::from_iter(conditions.iter().filter_map(|condition| self.as_key(condition)));
        let own = keys.iter().map(|[own, _]| self.values(own, axis, &steps, other, &[]));
        let own = own.collect::<Option<Vec<_>>>()?;
        let theirs = keys.iter().map(|[_, theirs]| self.values(theirs, axis, &[], other, &rows));
        let theirs = theirs.collect::<Option<Vec<_>>>()?;
        if own.iter().zip(&theirs).any(|(own, theirs)| own.data_type() != theirs.data_type()) {
            return None;
        }

        let mut table = KeyTable::default();
        // `table` gives equal keys the same number. A key that no step has gets a number beyond `by_key`.
        let by_key = steps_by_key(&mut table, &own, &steps)?;
        let numbers = table.number(&theirs, rows.len(), None).ok()?;
        let candidates = |row: usize| {
            by_key
                .get(numbers[row])
                .filter(|_| theirs.iter().all(|key| key.is_valid(row)))
                .map_or(&[][..], Vec::as_slice)
        };
        let tests: usize = (0..rows.len()).map(|row| candidates(row).len()).sum();
        if tests > MOST_TESTS {
            return None;
        }

        let tested = conditions.iter().filter(|condition| self.as_key(condition).is_none()).cloned().reduce(Expr::and);
        let mut found = vec![Vec::new(); rows.len()];
        let mut count = 0;
        let least_batch_rows = if keys.is_empty() { 1 } else { 1 << 10 };
        let batch_rows = (1usize << 20).div_ceil(steps.len().max(1)).max(least_batch_rows);
        for batch in rows.chunks(batch_rows) {
            let pairs = batch.iter().flat_map(|&row| candidates(row as usize).iter().map(move |&step| (step, row)));
            let (steps, rows): (Vec<u64>, Vec<u64>) = pairs.unzip();
            let passes = match &tested {
                Some(condition) => holds(&self.values(condition, axis, &steps, other, &rows)?),
                None => arrow::buffer::BooleanBuffer::new_set(steps.len()),
            };
            for pair in passes.set_indices() {
                found[rows[pair] as usize].push(steps[pair]);
            }
            count += passes.count_set_bits();
            if count > MOST_PLACES {
                return None;
            }
        }
        Some(found)
    }

    /// Each pair of a row of the other side and a place that it matches, in columns: first the rows, and then the steps
    /// of each axis.
    fn places(&self, other: &RecordBatch) -> Option<Vec<Vec<u64>>> {
        let matches = self
            .by_axis
            .iter()
            .map(|(&axis, conditions)| self.matches(axis, conditions, other))
            .collect::<Option<Vec<_>>>()?;
        let count = |row: usize| matches.iter().map(|steps| steps[row].len()).fold(1, usize::saturating_mul);
        let total = (0..other.num_rows()).map(count).fold(0, usize::saturating_add);
        if total > MOST_PLACES {
            return None;
        }

        let mut columns = vec![Vec::new(); 1 + matches.len()];
        for row in 0..other.num_rows() {
            for mut combination in 0..count(row) {
                columns[0].push(row as u64);
                for (column, steps) in columns[1..].iter_mut().zip(&matches).rev() {
                    column.push(steps[row][combination % steps[row].len()]);
                    combination /= steps[row].len();
                }
            }
        }
        Some(columns)
    }

    /// An inner join as one scan. The other side's columns become columns of the scan, with one value for each place.
    fn inner(&self, mut places: Vec<Vec<u64>>, other: &RecordBatch) -> Option<LogicalPlan> {
        let rows = UInt64Array::from(places.remove(0));
        let labels = arrow::compute::take_arrays(other.columns(), &rows, None).ok()?;
        let scan = self.scan.at_places(&Vec::from_iter(self.by_axis.keys().copied().zip(places)), &labels)?;
        let mut columns = Vec::from_iter((0..self.schema.fields().len()).map(compute::Expr::Column));
        columns.rotate_left(self.side * self.width());
        with_filters(plan_with_columns(scan, columns, &self.join.schema)?, self.rest.clone())
    }

    /// The narrowed join. `other` has the other side's rows, and `held` is a plan that returns them.
    pub fn apply(&self, other: &RecordBatch, held: LogicalPlan) -> Option<LogicalPlan> {
        let places = self.places(other)?;
        if self.join.join_type == JoinType::Inner {
            return self.inner(places, other);
        }

        let mut distinct = Vec::from_iter(
            (0..places[0].len()).map(|pair| Vec::from_iter(places[1..].iter().map(|steps| steps[pair]))),
        );
        distinct.sort_unstable();
        distinct.dedup();
        let steps = self
            .by_axis
            .keys()
            .enumerate()
            .map(|(number, &axis)| (axis, distinct.iter().map(|place| place[number]).collect()));
        let scan = self.scan.at_places(&Vec::from_iter(steps), &[])?;
        let own = plan_with_first_columns(scan, [&self.join.left, &self.join.right][self.side].schema())?;

        // A semi join that returns the scan's rows, and has no further condition, is just the narrowed scan.
        let keeps_own = [JoinType::LeftSemi, JoinType::RightSemi][self.side] == self.join.join_type;
        if keeps_own && self.rest.is_empty() {
            return Some(own);
        }
        let [left, right] = if self.side == 0 { [own, held] } else { [held, own] }.map(Into::into);
        Some(LogicalPlan::Join(Join { left, right, ..self.join.clone() }))
    }
}
