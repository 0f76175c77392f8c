//! Rewrites expressions on dates: partial ones such as `'2024-03'`, those with a zone, and those of the calendars of
//! climate models.
//!
//! A calendar with *odd dates*, such as February 30, has its dates as text. To *spell* a date is to write it as the
//! full text that sorts where the date belongs.

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Expr, ScalarUDF, cast, lit};
use ndlake_dataset::Calendar;

use super::scope::Scope;
use crate::error::LakeResult;
use crate::origin::Role;
use crate::udfs::{DateOperation, InCalendar, part_named};

fn text_of(expr: &Expr) -> Option<&str> {
    expr.as_literal().and_then(ScalarValue::try_as_str)?
}

fn in_calendar(calendar: Calendar, operation: DateOperation, date: Expr) -> Expr {
    ScalarUDF::from(InCalendar::new(calendar, operation)).call(vec![date])
}

/// A time with a zone as the same instant in UTC, which is the zone of a lake's times.
fn without_zone(expr: Expr, own: &DataType) -> Expr {
    match own {
        DataType::Timestamp(unit, Some(_)) => cast(expr, DataType::Timestamp(*unit, None)),
        _ => expr,
    }
}

/// Rewrites operands that are compared or subtracted, so that the dates among them are in the same form.
pub(super) fn align(operands: &mut [Expr], types: &[DataType], scope: &Scope) {
    let has_naive =
        types.iter().any(|own| matches!(own, DataType::Timestamp(_, None) | DataType::Date32 | DataType::Date64));
    let has_dates = has_naive || types.iter().any(|own| matches!(own, DataType::Timestamp(..)));
    let texts = operands.iter().zip(types).filter(|(operand, own)| own.is_string() && operand.any_column_refs());
    let calendar =
        texts.filter_map(|(operand, _)| scope.origin(operand).calendar).find(|calendar| calendar.has_odd_dates());
    for (operand, own) in operands.iter_mut().zip(types) {
        let given = std::mem::take(operand);
        *operand = match calendar {
            Some(calendar) if own.is_temporal() || own.is_string() && scope.origin(&given).calendar.is_none() => {
                // `DATE '2001-02-30'` cannot be cast, but its text can be read.
                let text = if let Expr::Cast(typed) = &given { text_of(&typed.expr).map(lit) } else { None };
                in_calendar(calendar, DateOperation::Spell, text.unwrap_or(given))
            }
            None if has_dates && text_of(&given).is_some_and(is_partial) => {
                in_calendar(Calendar::ProlepticGregorian, DateOperation::Spell, given)
            }
            None if has_naive => without_zone(given, own),
            _ => given,
        };
    }
    use_microseconds(operands, types);
}

/// Casts constants and dates beside a timestamp column to microseconds. DataFusion would compare in nanoseconds, which
/// reach only from 1677 to 2262.
fn use_microseconds(operands: &mut [Expr], types: &[DataType]) {
    const WIDE: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
    let mut columns = operands.iter().zip(types).filter(|(operand, _)| operand.any_column_refs()).map(|(_, own)| own);
    let is_in_nanoseconds = |own: &DataType| matches!(own, DataType::Timestamp(TimeUnit::Nanosecond, _));
    if columns.clone().any(is_in_nanoseconds) || !columns.any(|own| matches!(own, DataType::Timestamp(_, None))) {
        return;
    }
    for (operand, own) in operands.iter_mut().zip(types) {
        let is_constant = !operand.any_column_refs() && (own.is_string() || is_in_nanoseconds(own));
        if is_constant || matches!(own, DataType::Date32 | DataType::Date64) {
            let mut given = std::mem::take(operand);
            // `TIMESTAMP '...'` is text under some casts.
            while let Expr::Cast(typed) = &given
                && matches!(typed.field.data_type(), DataType::Timestamp(_, None))
            {
                given = (*typed.expr).clone();
            }
            *operand = cast(given, WIDE);
        }
    }
}

/// Whether a text is a date that Arrow would not read, such as `2024-03` or `2024-3-1`.
fn is_partial(text: &str) -> bool {
    arrow::compute::kernels::cast_utils::string_to_datetime(&ndlake_core::chrono::Utc, text).is_err()
        && ndlake_dataset::Date::parse(text, Calendar::ProlepticGregorian).is_some()
}

/// Values that are written to a column of dates, in that column's type.
pub(crate) fn as_dates(values: &ArrayRef, to: &DataType, calendar: Option<Calendar>) -> LakeResult<ArrayRef> {
    let is_spelled = values.data_type().is_string() || to.is_string();
    let spelling = InCalendar::new(calendar.unwrap_or(Calendar::ProlepticGregorian), DateOperation::Spell);
    ndlake_compute::converted(&if is_spelled { spelling.apply(values)? } else { values.clone() }, to)
}

/// Replaces a call that takes a part of a date or truncates it, where DataFusion's own function would be wrong.
pub(super) fn rewrite(call: &ScalarFunction, scope: &Scope) -> Option<Expr> {
    let (operation, date) = match (call.func.name(), &call.args[..]) {
        ("date_part", [part, date]) => (DateOperation::Part(part_named(text_of(part)?)?), date),
        ("date_trunc", [part, date]) => (DateOperation::Truncate(part_named(text_of(part)?)?), date),
        (name, [date]) => (DateOperation::Part(part_named(name)?), date),
        _ => return None,
    };
    let origin = scope.origin(date);
    // DataFusion truncates in nanoseconds, which reach only from 1677 to 2262. A model's dates may lie beyond.
    if matches!(operation, DateOperation::Truncate("year" | "quarter" | "month" | "day"))
        && origin.role == Role::Label
        && let own @ DataType::Timestamp(_, None) = scope.type_of(date)
    {
        return Some(cast(in_calendar(Calendar::ProlepticGregorian, operation, date.clone()), own));
    }
    let calendar = origin.calendar?;
    // A calendar without odd dates, such as `noleap`, has timestamps. DataFusion gets only their day of the year wrong.
    (calendar.has_odd_dates() || operation == DateOperation::Part("doy"))
        .then(|| in_calendar(calendar, operation, date.clone()))
}
