//! Rules for comparing and sorting: NaN is above every number, and a constant beside a Float32 is a Float32.
//!
//! A *single label* is a label of a Float32 coordinate, which SQL sees as the double of its shortest decimal.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, cast, lit};

use super::dates;
use super::scope::{Scope, is_constant};
use crate::origin::Role;
use crate::udfs::Computed;

/// The operands that an expression compares with each other.
pub(super) fn compared(expr: &mut Expr) -> Vec<&mut Expr> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    match expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom,
            right,
        }) => {
            vec![left, right]
        }
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => [&mut *list.expr].into_iter().chain(&mut list.list).collect(),
        Expr::Case(case) => match &mut case.expr {
            Some(subject) => [&mut **subject]
                .into_iter()
                .chain(case.when_then_expr.iter_mut().map(|(when, _)| &mut **when))
                .collect(),
            None => Vec::new(),
        },
        Expr::ScalarFunction(call) if call.name() == "nullif" => call.args.iter_mut().collect(),
        _ => Vec::new(),
    }
}

/// Wraps a float that may be NaN so that DataFusion sorts every NaN last. Any other expression is unchanged.
pub(super) fn ordered(expr: Expr, scope: &Scope) -> Expr {
    match &expr {
        Expr::Literal(ScalarValue::Float64(Some(number)), _) if !number.is_nan() => expr,
        _ if !matches!(scope.type_of(&expr), DataType::Float32 | DataType::Float64)
            || scope.origin(&expr).is_never_nan =>
        {
            expr
        }
        _ => Computed::ordered(expr),
    }
}

/// Rounds the doubles among some operands where they meet a Float32, so that numbers that were written alike, such as
/// 50.1, compare as equal.
fn match_precision(operands: &mut [Expr], types: &[DataType], scope: &Scope) {
    let varying = Vec::from_iter(
        (0..operands.len()).filter(|&index| types[index].is_floating() && !is_constant(&operands[index])),
    );
    let origins = Vec::from_iter(varying.iter().map(|&index| scope.origin(&operands[index])));
    let is_single = |place: usize| types[varying[place]] == DataType::Float32 || origins[place].is_single_label();
    let has_label = origins.iter().any(|origin| origin.role == Role::Label && origin.is_bare);
    let are_all = |test: &dyn Fn(usize) -> bool| !varying.is_empty() && (0..varying.len()).all(test);
    let doubles =
        operands.iter_mut().zip(types).filter(|(_, own)| **own == DataType::Float64).map(|(operand, _)| operand);

    if are_all(&|place| origins[place].is_single_label()) {
        // Only the constants change. Without a cast on the label, a filter on it reaches the other side of a join.
        for operand in doubles {
            if let Expr::Literal(ScalarValue::Float64(Some(number)), _) = operand {
                *operand = lit((*number as f32).to_string().parse().unwrap_or(*number));
            }
        }
    } else if are_all(&|place| types[varying[place]] == DataType::Float32)
        || has_label && (0..varying.len()).any(is_single)
    {
        for operand in doubles {
            *operand = cast(std::mem::take(operand), DataType::Float32);
        }
    }
}

/// Rewrites some operands that are compared with each other.
pub(super) fn align(mut given: Vec<&mut Expr>, scope: &Scope) {
    let types = Vec::from_iter(given.iter().map(|operand| scope.type_of(operand)));
    if !types.iter().any(|own| own.is_floating() || own.is_temporal() || own.is_string()) {
        return;
    }
    let mut operands = Vec::from_iter(given.iter_mut().map(|operand| std::mem::take(&mut **operand)));
    dates::align(&mut operands, &types, scope);
    match_precision(&mut operands, &types, scope);
    for (place, operand) in given.into_iter().zip(operands) {
        *place = ordered(operand, scope);
    }
}

/// Takes NULL out of the list of `IN`, since DataFusion combines such lists as if it were a value.
pub(super) fn without_null_items(mut among: InList) -> Expr {
    let is_null = |item: &Expr| {
        let bare = match item {
            Expr::Cast(typed) => &typed.expr,
            bare => bare,
        };
        bare.as_literal().is_some_and(ScalarValue::is_null)
    };
    if !among.list.iter().any(is_null) {
        return Expr::InList(among);
    }
    among.list.retain(|item| !is_null(item));
    let unknown = lit(ScalarValue::Boolean(None));
    if among.list.is_empty() {
        unknown
    } else if among.negated {
        Expr::InList(among).and(unknown)
    } else {
        Expr::InList(among).or(unknown)
    }
}
