//! Decoding whole arrays for Arrow.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float32Array, Float64Array, StringArray, TimestampMicrosecondArray};
use arrow::buffer::BooleanBuffer;
use ndlake_array::kernels::vectorised;
use ndlake_core::{DType, Error, Kind, Result, Scalar};

use super::coding::Coding;
use super::time::Time;
use super::value::{Value, widened};

#[inline(always)]
fn matching<T>(values: &[T], is_marked: impl Fn(&T) -> bool) -> BooleanBuffer {
    let mut words = vec![0u64; values.len().div_ceil(64)];
    vectorised(
        #[inline(always)]
        || {
            for (word, block) in words.iter_mut().zip(values.chunks(64)) {
                *word =
                    block.iter().enumerate().fold(0, |word, (bit, value)| word | u64::from(is_marked(value)) << bit);
            }
        },
    );
    BooleanBuffer::new(words.into(), 0, values.len())
}

/// Which cells equal a marker, where NaN equals NaN.
fn marked(dtype: DType, cells: &[u8], marker: Scalar) -> BooleanBuffer {
    let real = marker.to_f64();
    let is_marked = |value: f64| (value == real) | (value.is_nan() & real.is_nan());
    match (dtype, dtype.kind(), marker) {
        (DType::Float32, ..) => matching(cells.as_chunks().0, |&cell| is_marked(f32::from_le_bytes(cell).into())),
        (_, Kind::Float, _) => matching(&dtype.to_f64s(cells), |&value| is_marked(value)),
        (.., Scalar::Int(whole)) => matching(&dtype.to_i64s(cells), |&value| value == whole as i64),
        _ => BooleanBuffer::new_unset(cells.len() / dtype.size()),
    }
}

/// Which cells lie outside a valid range.
fn invalid(dtype: DType, cells: &[u8], [low, high]: [Option<Scalar>; 2]) -> BooleanBuffer {
    if dtype.kind() == Kind::Float {
        let low = low.map_or(f64::NEG_INFINITY, Scalar::to_f64);
        let high = high.map_or(f64::INFINITY, Scalar::to_f64);
        return matching(&dtype.to_f64s(cells), |&value| (value < low) | (value > high));
    }
    let whole = |limit| if let Some(Scalar::Int(whole)) = limit { Some(whole) } else { None };
    let range = whole(low).unwrap_or(i128::MIN)..=whole(high).unwrap_or(i128::MAX);
    matching(&dtype.to_i64s(cells), |&value| !range.contains(&widened(dtype, value)))
}

impl Coding {
    /// The units of numbers that become Arrow's timestamps.
    fn timestamp_units(&self) -> Option<Time> {
        let is_real = |time: &Time| time.calendar.is_some_and(|calendar| calendar.is_real());
        self.time.filter(|time| is_real(time) && self.dtype.kind() != Kind::Time)
    }

    /// Whether [`Coding::to_arrow`] leaves every cell as it is.
    pub fn is_identity(&self) -> bool {
        self.dtype.kind() == Kind::Time
            || self.missing_marks().next().is_none()
                && self.valid == [None; 2]
                && self.scaling.is_none()
                && self.timestamp_units().is_none()
                && self.read_as == self.dtype
                && !self.are_characters
    }

    fn missing_cells(&self, cells: &[u8]) -> Option<BooleanArray> {
        let marked = self.missing_marks().map(|marker| marked(self.read_as, cells, marker));
        let invalid = (self.valid != [None; 2]).then(|| invalid(self.read_as, cells, self.valid));
        let mask = marked.chain(invalid).reduce(|a, b| &a | &b)?;
        (mask.count_set_bits() > 0).then(|| BooleanArray::from(mask))
    }

    /// What `cells` stand for, with NULL for the missing ones.
    pub fn to_arrow(&self, cells: Vec<u8>) -> Result<ArrayRef> {
        if self.is_identity() {
            return self.dtype.to_arrow(cells);
        }
        if self.are_characters {
            return Ok(Arc::new(StringArray::from_iter_values(self.dtype.texts(&cells).map(String::from_utf8_lossy))));
        }
        if let Some(time) = self.timestamp_units() {
            let micros = |stored| i64::try_from(time.nanos(self.unpacked(stored)?)?.div_euclid(1000)).ok();
            let stored = Value::all(self.read_as, &cells);
            return Ok(Arc::new(stored.into_iter().map(micros).collect::<TimestampMicrosecondArray>()));
        }
        let mask = self.missing_cells(&cells);
        let values: ArrayRef = match self.scaling {
            None => self.read_as.to_arrow(cells)?,
            Some(scaling) => {
                let unpacked = self.read_as.to_f64s(&cells).into_iter().map(|stored| scaling.unpack(stored));
                match scaling.is_single {
                    true => Arc::new(Float32Array::from_iter_values(unpacked.map(|value| value as f32))),
                    false => Arc::new(Float64Array::from_iter_values(unpacked)),
                }
            }
        };
        let Some(mask) = mask else { return Ok(values) };
        arrow::compute::nullif(&values, &mask).map_err(|error| Error::Invalid(error.to_string()))
    }
}
