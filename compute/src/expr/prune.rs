//! What a filter says before any cell is read: about the steps of axes, and about chunks by their statistics.
//!
//! A step is an index along one axis. A summary is the statistics of a chunk's decoded values.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};
use ndlake_core::Scalar;
use ndlake_dataset::Summary;

use super::function::{Comparison, Function};
use super::tree::Expr;
use crate::arrays::numbers;
use crate::boxes::{Condition, tidy};

fn number_of(literal: &ArrayRef) -> Option<Scalar> {
    match literal.data_type() {
        _ if literal.is_null(0) => None,
        DataType::UInt64 => Some(Scalar::Int(numbers::<UInt64Type>(literal).ok()?.value(0).into())),
        data_type if data_type.is_integer() => Some(Scalar::Int(numbers::<Int64Type>(literal).ok()?.value(0).into())),
        data_type if data_type.is_floating() => Some(Scalar::Float(numbers::<Float64Type>(literal).ok()?.value(0))),
        _ => None,
    }
}

fn order(left: Scalar, right: Scalar) -> Option<Ordering> {
    match (left, right) {
        (Scalar::Int(left), Scalar::Int(right)) => Some(left.cmp(&right)),
        _ => left.to_f64().partial_cmp(&right.to_f64()),
    }
}

/// A comparison that is turned so that its literal is on the right.
struct LiteralComparison<'a> {
    side: &'a Expr,
    comparison: Comparison,
    literal: &'a Expr,
}

impl Expr {
    /// The parts of a comparison that has a literal on either side.
    fn as_comparison(&self) -> Option<LiteralComparison<'_>> {
        let Expr::Call(Function::Compare(comparison), sides) = self else { return None };
        match &sides[..] {
            [side, literal @ Expr::Literal(_)] => Some(LiteralComparison { side, comparison: *comparison, literal }),
            [literal @ Expr::Literal(_), side] => {
                Some(LiteralComparison { side, comparison: comparison.swapped(), literal })
            }
            _ => None,
        }
    }

    /// Returns `(axis, offset)` if the expression is the index along an axis plus a constant. `index` answers the same
    /// question for a column.
    pub(crate) fn as_index(&self, index: &dyn Fn(usize) -> Option<(usize, i64)>) -> Option<(usize, i64)> {
        let (inner, added) = match self {
            Expr::Column(column) => return index(*column),
            Expr::Call(Function::Add, sides) => match sides[0].as_integer() {
                Some(added) => (&sides[1], added),
                None => (&sides[0], sides[1].as_integer()?),
            },
            Expr::Call(Function::Subtract, sides) => (&sides[0], sides[1].as_integer()?.checked_neg()?),
            _ => return None,
        };
        let (axis, offset) = inner.as_index(index)?;
        // Larger offsets could overflow, which must be an error.
        Some((axis, offset.checked_add(added).filter(|sum| sum.unsigned_abs() < 1 << 48)?))
    }

    /// The exact steps for which this condition holds, if it only compares indices with integers. `index` is as for
    /// [`Expr::as_index`].
    pub(crate) fn as_condition(&self, index: &dyn Fn(usize) -> Option<(usize, i64)>) -> Option<Condition> {
        // The step at which an index plus `offset` equals `value + past`, or 0 if that would be negative.
        let step = |value: i64, offset: i64, past: i128| (i128::from(value) - i128::from(offset) + past).max(0) as u64;
        if let Some(LiteralComparison { side, comparison, literal }) = self.as_comparison() {
            let (axis, offset) = side.as_index(index)?;
            let value = literal.as_integer()?;
            let equal = step(value, offset, 0)..step(value, offset, 1);
            let below = 0..equal.start;
            let above = equal.end..u64::MAX;
            let ranges = match comparison {
                Comparison::Equal => vec![equal],
                Comparison::Unequal => vec![below, above],
                Comparison::Less => vec![below],
                Comparison::AtMost => vec![below, equal],
                Comparison::Greater => vec![above],
                Comparison::AtLeast => vec![equal, above],
            };
            return Some(Condition::on(axis, tidy(ranges)));
        }
        let Expr::Call(function, arguments) = self else { return None };
        match (function, &arguments[..]) {
            (Function::And, [left, right]) => left.as_condition(index)?.and(right.as_condition(index)?),
            (Function::Or, [left, right]) => left.as_condition(index)?.or(right.as_condition(index)?),
            (Function::Not, [inner]) => inner.as_condition(index)?.negated(),
            (Function::Among(list), [side]) => {
                let (axis, offset) = side.as_index(index)?;
                let ranges = list.iter().map(|&value| step(value, offset, 0)..step(value, offset, 1));
                Some(Condition::on(axis, tidy(ranges.collect())))
            }
            _ => None,
        }
    }

    /// The value of the expression where `column` has `value`. Returns `None` unless the expression is just that
    /// column, perhaps under casts that keep the order.
    fn applied_to(&self, column: usize, value: Scalar) -> Option<Scalar> {
        let Expr::Call(Function::Cast(to), inner) = self else { return (self.as_column()? == column).then_some(value) };
        match (inner[0].applied_to(column, value)?, to) {
            (Scalar::Int(integer), DataType::Float32) => Some(Scalar::Float((integer as f32).into())),
            (value, DataType::Float32) => Some(Scalar::Float((value.to_f64() as f32).into())),
            (value, DataType::Float64) => Some(Scalar::Float(value.to_f64())),
            (integer @ Scalar::Int(_), to) if to.is_integer() => Some(integer),
            _ => None,
        }
    }

    /// Whether a comparison of `column` with a literal may be true in a chunk with this summary. Returns `None` if the
    /// expression is no such comparison, or the summary cannot tell.
    fn may_compare(&self, column: usize, summary: &Summary) -> Option<bool> {
        let LiteralComparison { side, comparison, literal: Expr::Literal(literal) } = self.as_comparison()? else {
            return None;
        };
        let bound = number_of(literal).filter(|bound| !bound.to_f64().is_nan())?;
        // Only a test that `side` is the column, perhaps under casts. Any value would do in place of 0.
        side.applied_to(column, Scalar::Int(0))?;

        // Whether the chunk may have a value below, equal to and above the bound. NaN is above every number.
        let mut below = false;
        let mut equal = false;
        let mut above = summary.nans > 0;
        if let Some((low, high)) = summary.range {
            let from_low = order(side.applied_to(column, low)?, bound)?;
            let from_high = order(side.applied_to(column, high)?, bound)?;
            below = from_low.is_lt();
            above |= from_high.is_gt();
            equal = from_low.is_le() && from_high.is_ge();
        }
        Some(match comparison {
            Comparison::Less => below,
            Comparison::AtMost => below || equal,
            Comparison::Equal => equal,
            Comparison::Unequal => below || above,
            Comparison::AtLeast => above || equal,
            Comparison::Greater => above,
        })
    }

    /// Whether this condition may be true in a chunk in which `column` has this summary. False is certain, and true is
    /// not.
    pub(crate) fn may_hold(&self, column: usize, summary: &Summary) -> bool {
        let Expr::Call(function, arguments) = self else { return true };
        let is_column = |expr: &Expr| expr.applied_to(column, Scalar::Int(0)).is_some();
        match (function, &arguments[..]) {
            (Function::And, sides) => sides.iter().all(|side| side.may_hold(column, summary)),
            (Function::Or, sides) => sides.iter().any(|side| side.may_hold(column, summary)),
            (Function::IsNan, [side]) if is_column(side) => summary.nans > 0,
            (Function::Among(list), [side]) => list.iter().any(|&value| {
                Function::Compare(Comparison::Equal).of([side.clone(), Expr::integer(value)]).may_hold(column, summary)
            }),
            _ => self.may_compare(column, summary).unwrap_or(true),
        }
    }
}
