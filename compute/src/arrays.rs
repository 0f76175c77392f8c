//! Small tools for Arrow's arrays: copying along lanes, masks, and conversions.

use std::array::from_fn;
use std::mem::MaybeUninit;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, PrimitiveArray, UInt64Array, make_array, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int32Type, Int64Type};
use ndlake_array::kernels::{packed_bits, vectorised};
use ndlake_array::lanes::{self, Lane};
use ndlake_core::{Region, Result, Selection};

use crate::wire::invalid;

/// One bit for each pair of values, from a loop that vectorises.
#[inline(always)]
pub(crate) fn bits<A: Copy, B: Copy>(left: &[A], right: &[B], test: impl Fn(A, B) -> bool) -> BooleanBuffer {
    let words = packed_bits(
        left.len(),
        #[inline(always)]
        |first, marks| {
            let pairs = left[first..][..marks.len()].iter().zip(&right[first..][..marks.len()]);
            marks.iter_mut().zip(pairs).for_each(|(mark, (&left, &right))| *mark = u8::from(test(left, right)));
        },
    );
    BooleanBuffer::new(Buffer::from_vec(words), 0, left.len())
}

/// A byte for each bit, which loops can use without shifting.
pub(crate) fn flags(mask: &BooleanBuffer) -> Vec<bool> {
    static OF_BYTES: LazyLock<[[bool; 8]; 256]> = LazyLock::new(|| from_fn(|byte| from_fn(|bit| byte >> bit & 1 == 1)));
    let of_bytes = &*OF_BYTES;
    let blocks = mask.bit_chunks().iter_padded().map(|word| word.to_le_bytes().map(|byte| of_bytes[usize::from(byte)]));
    let mut flags = Vec::from_iter(blocks).into_flattened().into_flattened();
    flags.truncate(mask.len());
    flags
}

/// Where both hold. `None` holds everywhere.
pub(crate) fn both(left: Option<BooleanBuffer>, right: Option<&BooleanBuffer>) -> Option<BooleanBuffer> {
    match (left, right) {
        (Some(left), Some(right)) => Some(&left & right),
        (left, right) => left.or(right.cloned()),
    }
}

/// Where a condition is true, and so not NULL.
pub fn holds(condition: &ArrayRef) -> BooleanBuffer {
    match condition.as_boolean_opt() {
        Some(truths) => truths.nulls().map_or_else(|| truths.values().clone(), |known| known.inner() & truths.values()),
        None => BooleanBuffer::new_unset(condition.len()),
    }
}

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
    // SAFETY: it has room for as many items as there are values, and the loop has set each of those.
    unsafe { out.set_len(values.len()) };
    Arc::new(PrimitiveArray::<B>::new(out.into(), array.nulls().cloned()))
}

/// Floats as Int32, if all of them fit.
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
    fn of_truths<T: ArrowPrimitiveType<Native: From<u8>>>(truths: &ArrayRef) -> ArrayRef {
        let numbers = flags(truths.as_boolean().values()).into_iter().map(|truth| u8::from(truth).into());
        Arc::new(PrimitiveArray::<T>::new(numbers.collect(), truths.nulls().cloned()))
    }
    // Arrow's own casts for these go value by value.
    Ok(match (values.data_type(), to) {
        (DataType::Float32, DataType::Float64) => mapped::<Float32Type, Float64Type>(values, f64::from),
        (DataType::Int32, DataType::Int64) => mapped::<Int32Type, Int64Type>(values, i64::from),
        (DataType::Int64, DataType::Float64) => mapped::<Int64Type, Float64Type>(values, |whole| whole as f64),
        (DataType::Float32, DataType::Int32) if let Some(wholes) = truncated::<Float32Type>(values) => wholes,
        (DataType::Float64, DataType::Int32) if let Some(wholes) = truncated::<Float64Type>(values) => wholes,
        (DataType::Float32, DataType::Int64) if let Some(wholes) = truncated::<Float32Type>(values) => {
            converted(&wholes, to)?
        }
        (DataType::Float64, DataType::Int64) if let Some(wholes) = truncated::<Float64Type>(values) => {
            converted(&wholes, to)?
        }
        (DataType::Boolean, DataType::Float64) => of_truths::<Float64Type>(values),
        (DataType::Boolean, DataType::Int64) => of_truths::<Int64Type>(values),
        _ => cast_with_options(values, to, &CastOptions { safe: false, ..Default::default() }).map_err(invalid)?,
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

/// NaN in place of NULL, if they are floats.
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

/// The values at some places. A place that is `None` gives NULL.
pub(crate) fn taken(values: &ArrayRef, places: impl IntoIterator<Item = Option<u64>>) -> Result<ArrayRef> {
    arrow::compute::take(values, &UInt64Array::from_iter(places), None).map_err(invalid)
}

/// An array's first value, `len` times.
pub(crate) fn repeated(value: &ArrayRef, len: usize) -> Result<ArrayRef> {
    picked(value, vec![vec![Lane::along(0, 1, len as u64)]], len)
}

/// The values in buffers of their own, so that keeping them does not keep the array of which they are a slice.
pub(crate) fn owned(values: &ArrayRef) -> Result<ArrayRef> {
    arrow::compute::concat(&[values, &values.slice(0, 0)]).map_err(invalid)
}

pub(crate) fn joined(parts: &[ArrayRef], data_type: &DataType) -> Result<ArrayRef> {
    match parts {
        [] => Ok(arrow::array::new_empty_array(data_type)),
        [only] => Ok(only.clone()),
        parts => arrow::compute::concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref))).map_err(invalid),
    }
}

/// Lanes from the given offsets to their positions times `stride`. A position without one is left out.
pub(crate) fn lanes_of(offsets: impl Iterator<Item = Option<i64>>, stride: i64) -> Vec<Lane> {
    let mut lanes: Vec<Lane> = Vec::new();
    for (position, from) in (0..).zip(offsets).filter_map(|(position, from)| Some((position, from?))) {
        let to = position * stride;
        match lanes.last_mut().filter(|last| last.to + last.count * stride == to) {
            Some(last) if last.count == 1 => {
                last.from_step = from - last.from;
                last.count = 2;
            }
            Some(last) if last.from + last.count * last.from_step == from => last.count += 1,
            _ => lanes.push(Lane { from, from_step: 1, to, to_step: stride, count: 1 }),
        }
    }
    lanes
}

fn copied<T: Copy + Default>(source: &[T], axes: Vec<Vec<Lane>>, len: usize) -> Vec<T> {
    let mut target = vec![T::default(); len];
    lanes::walk(axes, 0, 0, &mut |lane| match (lane.from_step, lane.to_step, lane.count as usize) {
        (1, 1, count) => target[lane.to as usize..][..count].copy_from_slice(&source[lane.from as usize..][..count]),
        (0, 1, count) => target[lane.to as usize..][..count].fill(source[lane.from as usize]),
        _ => lane.steps().for_each(|(from, to)| target[to] = source[from]),
    });
    target
}

/// Where they begin, if the lanes take `len` values of a source that follow each other.
fn stretch_of(axes: &[Vec<Lane>], len: usize) -> Option<usize> {
    let straight = |lanes: &Vec<Lane>| match lanes[..] {
        [lane] if lane.to == 0 && (lane.from_step == lane.to_step || lane.count == 1) => Some(lane),
        _ => None,
    };
    let lanes = axes.iter().map(straight).collect::<Option<Vec<_>>>()?;
    let count: usize = lanes.iter().map(|lane| lane.count as usize).product();
    (count == len).then(|| lanes.iter().map(|lane| lane.from as usize).sum())
}

/// `len` values, to which the lanes lead from those of `source`. The others are NULL.
pub(crate) fn picked(source: &ArrayRef, axes: Vec<Vec<Lane>>, len: usize) -> Result<ArrayRef> {
    let covered: i64 = axes.iter().map(|lanes| lanes.iter().map(|lane| lane.count).sum::<i64>()).product();
    if covered == 0 || len == 0 || *source.data_type() == DataType::Null {
        return Ok(new_null_array(source.data_type(), len));
    }
    if let Some(first) = stretch_of(&axes, len) {
        return Ok(source.slice(first, len));
    }
    let nulls = (covered as usize != len || source.null_count() > 0).then(|| {
        let known = source.nulls().map_or_else(|| vec![true; source.len()], |nulls| flags(nulls.inner()));
        let known = copied(&known, axes.clone(), len);
        NullBuffer::new(bits(&known, &known, |is_known, _| is_known))
    });
    let data = source.to_data();
    let values = match source.data_type().primitive_width() {
        Some(1) => Buffer::from_vec(copied(data.buffer::<u8>(0), axes, len)),
        Some(2) => Buffer::from_vec(copied(data.buffer::<u16>(0), axes, len)),
        Some(4) => Buffer::from_vec(copied(data.buffer::<u32>(0), axes, len)),
        Some(8) => Buffer::from_vec(copied(data.buffer::<u64>(0), axes, len)),
        _ => {
            let places = copied(&Vec::from_iter(0..source.len() as u64), axes, len);
            return arrow::compute::take(source, &UInt64Array::new(places.into(), nulls), None).map_err(invalid);
        }
    };
    let data = ArrayData::builder(source.data_type().clone()).len(len).add_buffer(values).nulls(nulls);
    data.build().map(make_array).map_err(invalid)
}

/// The selected cells out of `cells`, which are those of `region`.
pub(crate) fn selected(cells: &ArrayRef, region: &Region, selection: &Selection) -> Result<ArrayRef> {
    let strides = ndlake_array::c_strides(&selection.counts(), 1);
    picked(cells, lanes::between(selection, region, 1, &strides), selection.volume() as usize)
}

/// An array of shape `counts`, whose cells lie `strides` apart in `source`.
pub(crate) fn strided(source: &ArrayRef, strides: &[i64], counts: &[u64]) -> Result<ArrayRef> {
    let to = ndlake_array::c_strides(counts, 1);
    let axes = (0..counts.len()).map(|axis| vec![Lane::along(strides[axis], to[axis], counts[axis])]);
    picked(source, axes.collect(), ndlake_array::volume(counts) as usize)
}
