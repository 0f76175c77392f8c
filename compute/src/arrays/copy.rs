//! Copies the values of Arrow arrays into another order or shape.
//!
//! A lane is a run of evenly spaced values of a source that go to evenly spaced places of a target. A copy in several
//! dimensions has a list of lanes for each axis, and their offsets add up.

use arrow::array::{Array, ArrayData, ArrayRef, UInt64Array, make_array, new_null_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::DataType;
use ndlake_array::lanes::{self, Lane};
use ndlake_core::{Error, Region, Result, Selection};

use super::masks::{bits, flags};

/// The values at some places. A place that is `None` gives NULL.
pub(crate) fn taken(values: &ArrayRef, places: impl IntoIterator<Item = Option<u64>>) -> Result<ArrayRef> {
    arrow::compute::take(values, &UInt64Array::from_iter(places), None).map_err(Error::invalid)
}

/// An array's first value, `len` times.
pub(crate) fn repeated(value: &ArrayRef, len: usize) -> Result<ArrayRef> {
    picked(value, vec![vec![Lane::along(0, 1, len as u64)]], len)
}

/// Copies the values into buffers of their own, so that keeping a slice does not keep the whole array alive.
pub(crate) fn owned(values: &ArrayRef) -> Result<ArrayRef> {
    arrow::compute::concat(&[values, &values.slice(0, 0)]).map_err(Error::invalid)
}

/// Concatenates arrays. With no parts the result is an empty array of `data_type`.
pub(crate) fn joined(parts: &[ArrayRef], data_type: &DataType) -> Result<ArrayRef> {
    match parts {
        [] => Ok(arrow::array::new_empty_array(data_type)),
        [only] => Ok(only.clone()),
        parts => arrow::compute::concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref))).map_err(Error::invalid),
    }
}

/// Lanes that lead from the source offset at each position to `position * stride` in the target. A position whose
/// offset is `None` is left out.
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

/// Copies values along the lanes into a new vector of length `len`.
fn copied<T: Copy + Default>(source: &[T], axes: Vec<Vec<Lane>>, len: usize) -> Vec<T> {
    let mut target = vec![T::default(); len];
    lanes::walk(axes, 0, 0, &mut |lane| match (lane.from_step, lane.to_step, lane.count as usize) {
        (1, 1, count) => target[lane.to as usize..][..count].copy_from_slice(&source[lane.from as usize..][..count]),
        (0, 1, count) => target[lane.to as usize..][..count].fill(source[lane.from as usize]),
        _ => lane.steps().for_each(|(from, to)| target[to] = source[from]),
    });
    target
}

/// The offset of the first value, if the lanes just take `len` consecutive values of the source.
fn stretch_of(axes: &[Vec<Lane>], len: usize) -> Option<usize> {
    let straight = |lanes: &Vec<Lane>| match lanes[..] {
        [lane] if lane.to == 0 && (lane.from_step == lane.to_step || lane.count == 1) => Some(lane),
        _ => None,
    };
    let lanes = axes.iter().map(straight).collect::<Option<Vec<_>>>()?;
    let count: usize = lanes.iter().map(|lane| lane.count as usize).product();
    (count == len).then(|| lanes.iter().map(|lane| lane.from as usize).sum())
}

/// An array of `len` values, copied from `source` along the lanes of each axis. A value that no lane reaches is NULL.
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
            return arrow::compute::take(source, &UInt64Array::new(places.into(), nulls), None).map_err(Error::invalid);
        }
    };
    let data = ArrayData::builder(source.data_type().clone()).len(len).add_buffer(values).nulls(nulls);
    data.build().map(make_array).map_err(Error::invalid)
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
