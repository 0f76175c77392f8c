//! Copying values of an Arrow array along lanes.

use arrow::array::{Array, ArrayData, ArrayRef, UInt64Array, make_array, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use ndlake_array::lanes::{self, Lane};

use crate::exec::{LakeResult, invalid};

/// Lanes from the given offsets to their positions times `stride`. A position without one is left out.
pub(crate) fn lanes_of(offsets: impl Iterator<Item = Option<i64>>, stride: i64) -> Vec<Lane> {
    let mut lanes: Vec<Lane> = Vec::new();
    for (position, from) in (0..).zip(offsets).filter_map(|(position, from)| Some((position, from?))) {
        let to = position * stride;
        match lanes.last_mut().filter(|last| last.to + last.count * stride == to) {
            Some(last) if last.count == 1 => (last.from_step, last.count) = (from - last.from, 2),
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

/// `len` values, to which the lanes lead from those of `source`. The others are NULL.
pub(crate) fn picked(source: &ArrayRef, axes: Vec<Vec<Lane>>, len: usize) -> LakeResult<ArrayRef> {
    let covered: i64 = axes.iter().map(|lanes| lanes.iter().map(|lane| lane.count).sum::<i64>()).product();
    if covered == 0 || len == 0 {
        return Ok(new_null_array(source.data_type(), len));
    }
    let (mut first, mut count) = (None, 0);
    if axes.iter().all(|lanes| lanes.len() == 1) {
        lanes::walk(axes.clone(), 0, 0, &mut |lane| (first, count) = (Some(lane), count + 1));
    }
    if let Some(lane) = first.filter(|lane| count == 1 && lane.from_step == 1 && lane.count as usize == len) {
        return Ok(source.slice(lane.from as usize, len));
    }
    let nulls = (covered as usize != len || source.null_count() > 0).then(|| {
        let known = source.nulls().map_or_else(|| vec![true; source.len()], |nulls| nulls.iter().collect());
        let known = copied(&known, axes.clone(), len);
        NullBuffer::new(BooleanBuffer::collect_bool(len, |at| known[at]))
    });
    let data = source.to_data();
    let values = match source.data_type().primitive_width() {
        Some(1) => Buffer::from_vec(copied(data.buffer::<u8>(0), axes, len)),
        Some(2) => Buffer::from_vec(copied(data.buffer::<u16>(0), axes, len)),
        Some(4) => Buffer::from_vec(copied(data.buffer::<u32>(0), axes, len)),
        Some(8) => Buffer::from_vec(copied(data.buffer::<u64>(0), axes, len)),
        _ => {
            let indices = copied(&Vec::from_iter(0..source.len() as u64), axes, len);
            return arrow::compute::take(source, &UInt64Array::new(indices.into(), nulls), None).map_err(invalid);
        }
    };
    ArrayData::builder(source.data_type().clone())
        .len(len)
        .add_buffer(values)
        .nulls(nulls)
        .build()
        .map(make_array)
        .map_err(invalid)
}
