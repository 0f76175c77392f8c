//! Converts the values of Arrow arrays: casts, stand-ins for NULL, and the canonical form of floats.

use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int32Type, Int64Type};
use ndlake_array::kernels::vectorised;
use ndlake_core::{Error, Result};

use super::masks::flags;

/// Applies `map` to each value, also to those under a NULL, in a loop that vectorises. NULL stays NULL.
#[inline(always)]
pub(crate) fn mapped<A: ArrowPrimitiveType, B: ArrowPrimitiveType>(
    array: &ArrayRef,
    map: impl Fn(A::Native) -> B::Native,
) -> ArrayRef {
    let values = array.as_primitive::<A>().values();
    let mut out = Vec::with_capacity(values.len());
    vectorised(
        #[inline(always)]
        || {
            out.spare_capacity_mut()
                .iter_mut()
                .zip(values)
                .for_each(|(out, &value)| *out = MaybeUninit::new(map(value)))
        },
    );
    // SAFETY: `out` has room for as many items as there are values, and the loop has set each of those.
    unsafe { out.set_len(values.len()) };
    Arc::new(PrimitiveArray::<B>::new(out.into(), array.nulls().cloned()))
}

/// Floats truncated to Int32, or `None` if some value does not fit.
fn truncated<T: ArrowPrimitiveType<Native: Into<f64>>>(floats: &ArrayRef) -> Option<ArrayRef> {
    let values = floats.as_primitive::<T>().values();
    let all_fit = vectorised(
        #[inline(always)]
        || values.iter().fold(true, |all_fit, &value| all_fit & (value.into().abs() <= f64::from(i32::MAX))),
    );
    // SAFETY: each value is finite and in range, also under a NULL. A cast that checks this itself does not vectorise.
    all_fit.then(|| mapped::<T, Int32Type>(floats, |value| unsafe { value.into().to_int_unchecked() }))
}

/// A cast that fails for a value which the new type cannot hold.
pub fn converted(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    fn of_booleans<T: ArrowPrimitiveType<Native: From<u8>>>(booleans: &ArrayRef) -> ArrayRef {
        let numbers = flags(booleans.as_boolean().values()).into_iter().map(|boolean| u8::from(boolean).into());
        Arc::new(PrimitiveArray::<T>::new(numbers.collect(), booleans.nulls().cloned()))
    }

    // Arrow's casts between these types go value by value, and do not vectorise.
    Ok(match (values.data_type(), to) {
        (DataType::Float32, DataType::Float64) => mapped::<Float32Type, Float64Type>(values, f64::from),
        (DataType::Int32, DataType::Int64) => mapped::<Int32Type, Int64Type>(values, i64::from),
        (DataType::Int64, DataType::Float64) => mapped::<Int64Type, Float64Type>(values, |integer| integer as f64),
        (DataType::Float32, DataType::Int32) if let Some(integers) = truncated::<Float32Type>(values) => integers,
        (DataType::Float64, DataType::Int32) if let Some(integers) = truncated::<Float64Type>(values) => integers,
        (DataType::Float32, DataType::Int64) if let Some(integers) = truncated::<Float32Type>(values) => {
            converted(&integers, to)?
        }
        (DataType::Float64, DataType::Int64) if let Some(integers) = truncated::<Float64Type>(values) => {
            converted(&integers, to)?
        }
        (DataType::Boolean, DataType::Float64) => of_booleans::<Float64Type>(values),
        (DataType::Boolean, DataType::Int64) => of_booleans::<Int64Type>(values),
        _ => {
            cast_with_options(values, to, &CastOptions { safe: false, ..Default::default() }).map_err(Error::invalid)?
        }
    })
}

/// The values as numbers of one type.
pub(crate) fn numbers<T: ArrowPrimitiveType>(values: &ArrayRef) -> Result<PrimitiveArray<T>> {
    Ok(converted(values, &T::DATA_TYPE)?.as_primitive::<T>().clone())
}

/// The numbers, with `missing` in place of NULL.
pub(crate) fn filled<T: ArrowPrimitiveType>(values: &PrimitiveArray<T>, missing: T::Native) -> Vec<T::Native> {
    let mut cells = values.values().to_vec();
    if let Some(known) = values.nulls() {
        (!known.inner()).set_slices().for_each(|(start, end)| cells[start..end].fill(missing));
    }
    cells
}

/// Puts NaN in place of NULL in an array of Float32 or Float64. Other types stay as they are.
pub fn nan_for_null(values: &ArrayRef) -> ArrayRef {
    match values.data_type() {
        _ if values.null_count() == 0 => values.clone(),
        DataType::Float32 => {
            Arc::new(arrow::array::Float32Array::from(filled::<Float32Type>(values.as_primitive(), f32::NAN)))
        }
        DataType::Float64 => {
            Arc::new(arrow::array::Float64Array::from(filled::<Float64Type>(values.as_primitive(), f64::NAN)))
        }
        _ => values.clone(),
    }
}

/// Gives every NaN the same bits. Adding 0.0 turns -0.0 into 0.0.
#[inline(always)]
pub(crate) fn canonical_single(value: f32) -> f32 {
    if value.is_nan() { f32::NAN } else { value + 0.0 }
}

#[inline(always)]
pub(crate) fn canonical_double(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value + 0.0 }
}

/// Floats in the form in which equal ones have equal bits: with one NaN, which sorts last, and one zero.
pub fn canonical(values: &ArrayRef) -> ArrayRef {
    match values.data_type() {
        DataType::Float32 => mapped::<Float32Type, Float32Type>(values, canonical_single),
        DataType::Float64 => mapped::<Float64Type, Float64Type>(values, canonical_double),
        _ => values.clone(),
    }
}

/// Float32 as the doubles of its shortest decimals, so that a label of 50.1 is 50.1. Other types stay as they are.
pub fn as_written(labels: &ArrayRef) -> ArrayRef {
    match labels.as_primitive_opt::<Float32Type>() {
        Some(singles) => {
            Arc::new(singles.unary::<_, Float64Type>(|label| label.to_string().parse().unwrap_or(f64::NAN)))
        }
        None => labels.clone(),
    }
}
