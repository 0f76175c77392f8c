//! Decoding whole arrays for Arrow.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float32Array, Float64Array, StringArray, TimestampMicrosecondArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, TimeUnit};
use ndlake_array::kernels::vectorised;
use ndlake_core::{DType, Error, Kind, Result, Scalar};

use super::calendar::Calendar;
use super::coding::Coding;
use super::date::Date;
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
        (DType::Float32, ..) if real.is_nan() => {
            matching(cells.as_chunks().0, |&cell| f32::from_le_bytes(cell).is_nan())
        }
        (DType::Float64, ..) => matching(cells.as_chunks().0, |&cell| is_marked(f64::from_le_bytes(cell))),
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
    /// The units and the calendar of numbers that stand for dates.
    pub(super) fn date_units(&self) -> Option<(Time, Calendar)> {
        let time = self.time.filter(|_| self.dtype.kind() != Kind::Time)?;
        Some((time, time.calendar?))
    }

    /// The calendar of its dates, unless that is the usual one.
    pub fn model_calendar(&self) -> Option<Calendar> {
        self.date_units().map(|(_, calendar)| calendar).filter(|calendar| !calendar.is_real())
    }

    /// The same coding, except that NaN is missing too.
    pub fn with_nan_missing(mut self) -> Coding {
        if self.dtype.kind() == Kind::Float && !self.is_nan_missing() {
            self.markers.push(Scalar::Float(f64::NAN));
        }
        self
    }

    /// Whether the same cells stand for the same values in both.
    pub fn reads_like(&self, other: &Coding) -> bool {
        let marks = |coding: &Coding| Vec::from_iter(coding.missing_marks().map(Value::of));
        let rest = |coding: &Coding| (coding.dtype, coding.read_as, coding.valid, coding.scaling, coding.date_units());
        marks(self) == marks(other) && rest(self) == rest(other) && self.are_characters == other.are_characters
    }

    pub(super) fn is_nan_missing(&self) -> bool {
        self.markers.iter().any(|marker| marker.to_f64().is_nan())
    }

    /// Timestamps, or text if the calendar has dates that those cannot show.
    fn dates(&self, cells: &[u8], time: Time, calendar: Calendar) -> ArrayRef {
        let stored = Value::all(self.read_as, cells).into_iter();
        let times =
            stored.map(|stored| time.nanos(self.unpacked(stored)?).filter(|nanos| i64::try_from(nanos / 1000).is_ok()));
        if calendar.has_odd_dates() {
            return Arc::new(StringArray::from_iter(times.map(|nanos| Some(Date::at(nanos?, calendar).to_string()))));
        }
        let micros = |nanos: Option<i128>| {
            let real = if calendar.is_real() {
                nanos?
            } else {
                Date::at(nanos?, calendar).nanos(Calendar::ProlepticGregorian)?
            };
            i64::try_from(real.div_euclid(1000)).ok()
        };
        Arc::new(TimestampMicrosecondArray::from_iter(times.map(micros)))
    }

    /// Whether [`Coding::to_arrow`] leaves every cell as it is.
    pub fn is_identity(&self) -> bool {
        self.dtype.kind() == Kind::Time
            || self.missing_marks().next().is_none()
                && self.valid == [None; 2]
                && self.scaling.is_none()
                && self.date_units().is_none()
                && self.read_as == self.dtype
                && !self.are_characters
    }

    fn missing_cells(&self, cells: &[u8]) -> Option<BooleanArray> {
        let marked = self.missing_marks().map(|marker| marked(self.read_as, cells, marker));
        let invalid = (self.valid != [None; 2]).then(|| invalid(self.read_as, cells, self.valid));
        let mask = marked.chain(invalid).reduce(|a, b| &a | &b)?;
        (mask.count_set_bits() > 0).then(|| BooleanArray::from(mask))
    }

    /// The type of what [`Coding::to_arrow`] gives.
    pub fn arrow_type(&self) -> DataType {
        match (self.date_units(), self.scaling) {
            _ if self.are_characters => DataType::Utf8,
            (Some((_, calendar)), _) if calendar.has_odd_dates() => DataType::Utf8,
            (Some(_), _) => DataType::Timestamp(TimeUnit::Microsecond, None),
            (None, Some(scaling)) if scaling.is_single => DataType::Float32,
            (None, Some(_)) => DataType::Float64,
            (None, None) => self.read_as.arrow_type(),
        }
    }

    /// What `cells` stand for, with NULL for the missing ones.
    pub fn to_arrow(&self, cells: Vec<u8>) -> Result<ArrayRef> {
        if self.is_identity() {
            return self.dtype.to_arrow(cells);
        }
        if self.are_characters {
            return Ok(Arc::new(StringArray::from_iter_values(self.dtype.texts(&cells).map(String::from_utf8_lossy))));
        }
        if let Some((time, calendar)) = self.date_units() {
            return Ok(self.dates(&cells, time, calendar));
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
