//! The loops that apply an expression's functions to Arrow arrays.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Datum, Float64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::{boolean, cmp, numeric, zip};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int64Type};
use arrow::error::ArrowError;
use ndlake_core::{Error, Result, fail};

use super::function::{Comparison, Function, Math};
use crate::arrays::{bits, canonical, converted, holds, mapped, repeated};
use crate::keys::KeyTable;

/// An argument of a function: a value for each row, or one scalar for all rows.
#[derive(Clone)]
pub(super) struct Operand {
    pub values: ArrayRef,
    pub is_scalar: bool,
}

impl Datum for Operand {
    fn get(&self) -> (&dyn Array, bool) {
        (&*self.values, self.is_scalar)
    }
}

impl Operand {
    /// A value for each of `len` rows.
    pub fn expanded(&self, len: usize) -> Result<ArrayRef> {
        if self.is_scalar { repeated(&self.values, len) } else { Ok(self.values.clone()) }
    }
}

macro_rules! math_of {
    ($type:ty, $function:expr, $values:expr; $($name:ident => $method:ident),*) => {
        match $function {
            $(Math::$name => mapped::<$type, $type>($values, |value| value.$method()),)*
        }
    };
    ($type:ty, $function:expr, $values:expr) => {
        math_of!($type, $function, $values;
            Abs => abs, Floor => floor, Ceil => ceil, Round => round, Trunc => trunc, Sqrt => sqrt, Cbrt => cbrt,
            Exp => exp, Ln => ln, Log2 => log2, Log10 => log10, Sin => sin, Cos => cos, Tan => tan, Asin => asin,
            Acos => acos, Atan => atan, Sinh => sinh, Cosh => cosh, Tanh => tanh, Radians => to_radians,
            Degrees => to_degrees)
    };
}

fn math(function: Math, values: &ArrayRef) -> Result<ArrayRef> {
    Ok(match values.data_type() {
        DataType::Float32 => math_of!(Float32Type, function, values),
        _ => math_of!(Float64Type, function, &converted(values, &DataType::Float64)?),
    })
}

/// Compares floats so that NaN equals NaN and is above every number. `left` is a scalar only if `right` is one too.
#[allow(clippy::eq_op, reason = "a float differs from itself only if it is NaN")]
fn compare_floats<T: ArrowPrimitiveType>(comparison: Comparison, left: &ArrayRef, right: &Operand) -> ArrayRef {
    let values = left.as_primitive::<T>().values();
    let others = right.values.as_primitive::<T>().values();
    macro_rules! test {
        ($test:expr) => {
            match others.first().copied().filter(|_| right.is_scalar) {
                Some(bound) => bits(values, values, |value, _| $test(value, bound)),
                None => bits(values, others, $test),
            }
        };
    }

    let is_less = |a: T::Native, b: T::Native| (a < b) | (a == a) & (b != b);
    let found = match comparison {
        Comparison::Less | Comparison::AtLeast => test!(is_less),
        Comparison::Greater | Comparison::AtMost => test!(|a, b| is_less(b, a)),
        Comparison::Equal | Comparison::Unequal => test!(|a: T::Native, b: T::Native| (a == b) | (a != a) & (b != b)),
    };

    let is_negated = matches!(comparison, Comparison::AtLeast | Comparison::AtMost | Comparison::Unequal);
    let nulls = if !right.is_scalar {
        NullBuffer::union(left.nulls(), right.values.nulls())
    } else if right.values.is_null(0) {
        Some(NullBuffer::new_null(left.len()))
    } else {
        left.nulls().cloned()
    };
    Arc::new(BooleanArray::new(if is_negated { !&found } else { found }, nulls))
}

fn compare(comparison: Comparison, left: &Operand, right: &Operand) -> Result<ArrayRef> {
    if left.is_scalar && !right.is_scalar {
        return compare(comparison.swapped(), right, left);
    }
    let kernel = match (left.values.data_type(), right.values.data_type(), comparison) {
        (DataType::Float32, DataType::Float32, _) => {
            return Ok(compare_floats::<Float32Type>(comparison, &left.values, right));
        }
        (DataType::Float64, DataType::Float64, _) => {
            return Ok(compare_floats::<Float64Type>(comparison, &left.values, right));
        }
        (.., Comparison::Equal) => cmp::eq,
        (.., Comparison::Unequal) => cmp::neq,
        (.., Comparison::Less) => cmp::lt,
        (.., Comparison::AtMost) => cmp::lt_eq,
        (.., Comparison::Greater) => cmp::gt,
        (.., Comparison::AtLeast) => cmp::gt_eq,
    };
    Ok(Arc::new(kernel(left, right).map_err(Error::invalid)?))
}

/// The rows in which two arrays differ in a bit, or in being NULL.
fn differs(old: &ArrayRef, new: &ArrayRef) -> Result<BooleanBuffer> {
    if let Some((old, new)) = old.as_struct_opt().zip(new.as_struct_opt()) {
        let mut any = BooleanBuffer::new_unset(old.len());
        for (old, new) in old.columns().iter().zip(new.columns()) {
            any = &any | &differs(old, new)?;
        }
        return Ok(any);
    }
    // Arrow compares floats by their bits.
    Ok(cmp::distinct(old, new).map_err(Error::invalid)?.values().clone())
}

fn of_two_doubles(sides: [ArrayRef; 2], work: impl Fn(f64, f64) -> f64) -> Result<ArrayRef> {
    let left = converted(&sides[0], &DataType::Float64)?;
    let right = converted(&sides[1], &DataType::Float64)?;
    let result: Float64Array =
        arrow::compute::binary(left.as_primitive::<Float64Type>(), right.as_primitive::<Float64Type>(), work)
            .map_err(Error::invalid)?;
    Ok(Arc::new(result))
}

fn power(base: &Operand, exponent: &Operand, len: usize) -> Result<ArrayRef> {
    let constant = exponent.values.as_primitive_opt::<Float64Type>().filter(|_| exponent.is_scalar);
    if constant.is_some_and(|exponent| exponent.is_valid(0) && exponent.value(0) == 2.0) {
        let bases = converted(&base.values, &DataType::Float64)?;
        return Ok(mapped::<Float64Type, Float64Type>(&bases, |base| base * base));
    }
    of_two_doubles([base.expanded(len)?, exponent.expanded(len)?], |base, exponent| {
        if exponent == 2.0 { base * base } else { base.powf(exponent) }
    })
}

fn is_nan(values: &ArrayRef) -> Result<ArrayRef> {
    let found = match values.as_primitive_opt::<Float32Type>() {
        Some(singles) => bits(singles.values(), singles.values(), |value, _| value.is_nan()),
        None => {
            let doubles = crate::arrays::numbers::<Float64Type>(values)?;
            bits(doubles.values(), doubles.values(), |value, _| value.is_nan())
        }
    };
    Ok(Arc::new(BooleanArray::new(found, values.logical_nulls())))
}

fn is_in(values: &ArrayRef, list: &ArrayRef) -> Result<ArrayRef> {
    let mut keys = KeyTable::default();
    keys.number(std::slice::from_ref(list), list.len(), None)?;
    let listed = keys.len();
    let numbers = keys.number(std::slice::from_ref(values), values.len(), None)?;
    Ok(Arc::new(BooleanArray::new(numbers.iter().map(|&number| number < listed).collect(), values.logical_nulls())))
}

/// Rewords Arrow's overflow error so that it says what to do.
fn arithmetic(result: Result<ArrayRef, ArrowError>) -> Result<ArrayRef> {
    result.map_err(|error| match error {
        ArrowError::ArithmeticOverflow(detail) => {
            let operation = detail.trim_start_matches("Overflow happened on: ");
            Error::Invalid(format!("an integer overflows in {operation}; cast it to DOUBLE"))
        }
        other => Error::invalid(other),
    })
}

impl Function {
    /// The function's values in `len` rows. If all operands are scalars, `len` is 1.
    pub(super) fn apply(&self, operands: &[Operand], len: usize) -> Result<ArrayRef> {
        let booleans = |operand: &Operand| {
            Ok::<_, Error>(converted(&operand.expanded(len)?, &DataType::Boolean)?.as_boolean().clone())
        };
        Ok(match (self, operands) {
            (Function::Cast(to), [x]) => converted(&x.values, to)?,
            (Function::Add, [x, y]) => arithmetic(numeric::add(x, y))?,
            (Function::Subtract, [x, y]) => arithmetic(numeric::sub(x, y))?,
            (Function::Multiply, [x, y]) => arithmetic(numeric::mul(x, y))?,
            (Function::Divide, [x, y]) => arithmetic(numeric::div(x, y))?,
            (Function::Remainder, [x, y]) => arithmetic(numeric::rem(x, y))?,
            (Function::Negate, [x]) => arithmetic(numeric::neg(&x.values))?,
            (Function::Compare(comparison), [x, y]) => compare(*comparison, x, y)?,
            (Function::Among(list), [x]) => {
                let numbers = crate::arrays::numbers::<Int64Type>(&x.values)?;
                Arc::new(BooleanArray::from_unary(&numbers, |number| list.binary_search(&number).is_ok()))
            }
            (Function::In(list), [x]) => is_in(&x.values, list)?,
            (Function::Differs, [x, y]) => Arc::new(BooleanArray::from(differs(&x.expanded(len)?, &y.expanded(len)?)?)),
            (Function::And, [x, y]) => {
                Arc::new(boolean::and_kleene(&booleans(x)?, &booleans(y)?).map_err(Error::invalid)?)
            }
            (Function::Or, [x, y]) => {
                Arc::new(boolean::or_kleene(&booleans(x)?, &booleans(y)?).map_err(Error::invalid)?)
            }
            (Function::Not, [x]) => Arc::new(boolean::not(&booleans(x)?).map_err(Error::invalid)?),
            (Function::IsNull, [x]) => Arc::new(boolean::is_null(&x.values).map_err(Error::invalid)?),
            (Function::Canonical, [x]) => canonical(&x.values),
            (Function::IsNan, [x]) => is_nan(&x.values)?,
            (Function::If, [condition, then, otherwise]) => {
                zip::zip(&holds(&condition.expanded(len)?).into(), then, otherwise).map_err(Error::invalid)?
            }
            (Function::Math(function), [x]) => math(*function, &x.values)?,
            (Function::Power, [x, y]) => power(x, y, len)?,
            (Function::Atan2, [x, y]) => of_two_doubles([x.expanded(len)?, y.expanded(len)?], f64::atan2)?,
            (Function::Pick(values), [x]) => arrow::compute::take(values, &x.values, None).map_err(Error::invalid)?,
            (Function::Custom(function), _) if len == 0 => {
                let types = Vec::from_iter(operands.iter().map(|operand| operand.values.data_type().clone()));
                arrow::array::new_empty_array(&function.0.result_type(&types)?)
            }
            (Function::Custom(function), _) => {
                function.0.call(&operands.iter().map(|operand| operand.expanded(len)).collect::<Result<Vec<_>>>()?)?
            }
            _ => fail!(Invalid, "{self:?} cannot take {} arguments", operands.len()),
        })
    }

    /// Applies the function. The result is a scalar if all operands are.
    pub(super) fn operand_of(&self, operands: &[Operand], len: usize) -> Result<Operand> {
        let is_scalar = operands.iter().all(|operand| operand.is_scalar);
        let values = self.apply(operands, if is_scalar { 1 } else { len })?;
        Ok(Operand { values, is_scalar })
    }
}
