//! Arithmetic on integers: small ones widen, and a result that overflows is an error.

use arrow::datatypes::DataType;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, cast};
use ndlake_compute::Function;

use super::scope::Scope;
use crate::udfs::Computed;

fn as_type(expr: Expr, from: &DataType, to: &DataType) -> Expr {
    if from == to { expr } else { cast(expr, to.clone()) }
}

/// The type in which two integers are combined. `None` if one is no integer, and for UInt64 beside a signed integer,
/// where DataFusion takes a decimal that holds both.
fn common(types: [&DataType; 2], operator: Operator) -> Option<DataType> {
    match types {
        _ if !types.iter().all(|own| own.is_integer()) => None,
        _ if !types.contains(&&DataType::UInt64) => Some(DataType::Int64),
        _ if types.iter().any(|own| own.is_signed_integer()) => None,
        // The difference of two sums of counts may well be negative.
        _ => Some(if operator == Operator::Minus { DataType::Int64 } else { DataType::UInt64 }),
    }
}

fn binary(BinaryExpr { left, op, right }: BinaryExpr, scope: &Scope) -> Expr {
    let checked = match op {
        Operator::Plus => Some(Function::Add),
        Operator::Minus => Some(Function::Subtract),
        Operator::Multiply => Some(Function::Multiply),
        Operator::Divide | Operator::Modulo | Operator::BitwiseShiftLeft => None,
        _ => return Expr::BinaryExpr(BinaryExpr { left, op, right }),
    };
    // Finding a type walks the whole operand, and in `a + b + c + ...` the left one is long. So its type is found only
    // if the right one is an integer.
    let right_type = scope.type_of(&right);
    let left_type = if right_type.is_integer() { scope.type_of(&left) } else { DataType::Null };
    let Some(to) = common([&left_type, &right_type], op) else {
        return Expr::BinaryExpr(BinaryExpr { left, op, right });
    };

    let left = as_type(*left, &left_type, &to);
    let right = as_type(*right, &right_type, &to);
    match checked {
        Some(function) => Computed::arithmetic(function, vec![left, right]),
        None => Expr::BinaryExpr(BinaryExpr::new(left.into(), op, right.into())),
    }
}

pub(super) fn rewrite(expr: Expr, scope: &Scope) -> Expr {
    match expr {
        Expr::BinaryExpr(operation) => binary(operation, scope),
        Expr::Negative(inner) => match scope.type_of(&inner) {
            own if own.is_integer() => {
                Computed::arithmetic(Function::Negate, vec![as_type(*inner, &own, &DataType::Int64)])
            }
            _ => Expr::Negative(inner),
        },
        Expr::ScalarFunction(ScalarFunction { func, mut args }) => {
            if let ("abs", [inner]) = (func.name(), &mut args[..])
                && let own @ (DataType::Int8 | DataType::Int16 | DataType::Int32) = scope.type_of(inner)
            {
                *inner = as_type(std::mem::take(inner), &own, &DataType::Int64);
            }
            Expr::ScalarFunction(ScalarFunction { func, args })
        }
        other => other,
    }
}
