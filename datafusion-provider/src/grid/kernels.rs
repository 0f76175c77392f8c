//! Vector loops in place of the few functions that DataFusion runs cell by cell. They give the same bits.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, Volatility, create_udf};
use ndlake_array::kernels::vectorised;

fn call(
    argument: &Expr,
    from: DataType,
    to: DataType,
    name: String,
    work: impl Fn(&ArrayRef) -> ArrayRef + Send + Sync + 'static,
) -> Expr {
    let work = move |arguments: &[ColumnarValue]| Ok(work(&ColumnarValue::values_to_arrays(arguments)?[0]).into());
    create_udf(&name, vec![from], to, Volatility::Immutable, Arc::new(work)).call(vec![argument.clone()])
}

#[inline(always)]
fn mapped<A: ArrowPrimitiveType, B: ArrowPrimitiveType>(
    array: &ArrayRef,
    map: impl Fn(A::Native) -> B::Native,
) -> ArrayRef {
    let (values, mut out) = (array.as_primitive::<A>().values(), vec![B::Native::default(); array.len()]);
    vectorised(
        #[inline(always)]
        || out.iter_mut().zip(values).for_each(|(out, &value)| *out = map(value)),
    );
    Arc::new(PrimitiveArray::<B>::new(out.into(), array.nulls().cloned()))
}

/// Whether each value lies in a range of SQL's order, or outside it.
fn within<T: ArrowPrimitiveType>(array: &ArrayRef, [low, high]: [i64; 2], is_negated: bool) -> ArrayRef
where
    T::Native: Into<f64>,
{
    let mut words = vec![0u64; array.len().div_ceil(64)];
    vectorised(
        #[inline(always)]
        || {
            for (word, block) in words.iter_mut().zip(array.as_primitive::<T>().values().chunks(64)) {
                let is_inside = |value: T::Native| (low..=high).contains(&rank(value.into() + 0.0)) != is_negated;
                *word =
                    block.iter().enumerate().fold(0, |word, (bit, &value)| word | u64::from(is_inside(value)) << bit);
            }
        },
    );
    Arc::new(BooleanArray::new(BooleanBuffer::new(Buffer::from_vec(words), 0, array.len()), array.nulls().cloned()))
}

/// An integer that orders as the float does, totally. It is its own inverse on the bits.
#[inline(always)]
pub(super) fn rank(value: f64) -> i64 {
    let bits = value.to_bits() as i64;
    bits ^ ((bits >> 63) & i64::MAX)
}

fn float(expr: &Expr) -> Option<f64> {
    match expr.as_literal()? {
        ScalarValue::Float32(value) => value.map(f64::from),
        ScalarValue::Float64(value) => *value,
        _ => None,
    }
}

/// What stands below a cast from float32 to float64, or else the expression.
pub(crate) fn unwidened<'a>(expr: &'a Expr, schema: &DFSchema) -> &'a Expr {
    match expr {
        Expr::Cast(cast)
            if *cast.field.data_type() == DataType::Float64
                && cast.expr.get_type(schema).is_ok_and(|own| own == DataType::Float32) =>
        {
            &cast.expr
        }
        _ => expr,
    }
}

/// Float32 as float64.
pub(crate) fn widened(array: &ArrayRef) -> Option<ArrayRef> {
    (*array.data_type() == DataType::Float32).then(|| mapped::<Float32Type, Float64Type>(array, f64::from))
}

/// A quicker twin of the outermost step of `expr`.
pub(super) fn quicker(expr: &Expr, schema: &DFSchema) -> Option<Expr> {
    use DataType::{Boolean, Float32, Float64};
    macro_rules! unary {
        ($argument:expr, $name:expr, $map:expr) => {
            match $argument.get_type(schema).ok()? {
                Float32 => Some(call($argument, Float32, Float32, $name, |array| {
                    mapped::<Float32Type, Float32Type>(array, $map)
                })),
                Float64 => Some(call($argument, Float64, Float64, $name, |array| {
                    mapped::<Float64Type, Float64Type>(array, $map)
                })),
                _ => None,
            }
            .filter(|twin| twin.get_type(schema).ok() == expr.get_type(schema).ok())
        };
    }
    match expr {
        Expr::Cast(_) if unwidened(expr, schema) != expr => {
            Some(call(unwidened(expr, schema), Float32, Float64, "widen".into(), |array| {
                mapped::<Float32Type, Float64Type>(array, f64::from)
            }))
        }
        Expr::ScalarFunction(function) => match (function.name(), &function.args[..]) {
            ("floor", [argument]) => unary!(argument, "lower".into(), |value| value.floor()),
            ("ceil", [argument]) => unary!(argument, "upper".into(), |value| value.ceil()),
            ("round", [argument]) => unary!(argument, "nearest".into(), |value| value.round()),
            ("sqrt", [argument]) => unary!(argument, "root".into(), |value| value.sqrt()),
            ("power", [base, exponent])
                if float(exponent) == Some(2.0) || exponent.as_literal() == Some(&2i64.into()) =>
            {
                unary!(base, "square".into(), |value| value * value)
            }
            _ => None,
        },
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let (argument, bound) =
                (unwidened(left, schema), rank(float(right).filter(|bound| !bound.is_nan())? + 0.0));
            let (range, is_negated) = match op {
                Operator::Lt | Operator::GtEq => ([bound, i64::MAX], *op == Operator::Lt),
                Operator::Gt | Operator::LtEq => ([i64::MIN, bound], *op == Operator::Gt),
                Operator::Eq | Operator::NotEq => ([bound, bound], *op == Operator::NotEq),
                _ => return None,
            };
            let name = format!("{op} {bound}");
            match argument.get_type(schema).ok()? {
                Float32 => Some(call(argument, Float32, Boolean, name, move |array| {
                    within::<Float32Type>(array, range, is_negated)
                })),
                Float64 => Some(call(argument, Float64, Boolean, name, move |array| {
                    within::<Float64Type>(array, range, is_negated)
                })),
                _ => None,
            }
        }
        _ => None,
    }
}
