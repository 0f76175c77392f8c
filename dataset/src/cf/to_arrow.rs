//! Decoding whole buffers of cells as Arrow arrays, with NULL for the missing cells.
//!
//! A *marker* is a stored number that marks a cell as missing, such as the `_FillValue`. The dtype `read_as` is the
//! stored one, with the sign that `_Unsigned` gives it.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float32Array, Float64Array, StringArray, TimestampMicrosecondArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, TimeUnit};
use ndlake_array::kernels::{packed_bits, vectorised};
use ndlake_core::{DType, Error, Kind, Result, Scalar};

use super::calendar::Calendar;
use super::coding::Coding;
use super::date::Date;
use super::time::Time;
use super::value::{Value, widened};

/// A bit for each value, which is set if `test` holds for that value and any of the markers.
#[inline(always)]
fn matching<T: Copy, M: Copy>(values: &[T], markers: &[M], test: impl Fn(T, M) -> bool) -> BooleanBuffer {
    let words = packed_bits(
        values.len(),
        #[inline(always)]
        |first, marks| {
            let block = &values[first..][..marks.len()];
            for &marker in markers {
                marks.iter_mut().zip(block).for_each(|(mark, &value)| *mark |= u8::from(test(value, marker)));
            }
        },
    );
    BooleanBuffer::new(words.into(), 0, values.len())
}

/// [`marked`] for float32, the commonest dtype. Each pass tests for NaN and two other markers.
fn marked_f32(cells: &[[u8; 4]], markers: &[f64]) -> BooleanBuffer {
    let marks_nan = markers.iter().any(|marker| marker.is_nan());
    let singles =
        Vec::from_iter(markers.iter().filter(|&&real| f64::from(real as f32) == real).map(|&real| real as f32));
    let mut pairs = Vec::from_iter(singles.chunks(2).map(|pair| [pair[0], pair[pair.len() - 1]]));
    if pairs.is_empty() {
        pairs.push([f32::NAN; 2]);
    }
    let is_marked = |cell, [a, b]: [f32; 2]| {
        let value = f32::from_le_bytes(cell);
        (value == a) | (value == b) | (value.is_nan() & marks_nan)
    };

    // Many arrays have no missing cell, and finding that out is quicker than making bits.
    let has_gap = |block: &[[u8; 4]]| {
        vectorised(
            #[inline(always)]
            || {
                pairs
                    .iter()
                    .any(|&pair| block.iter().fold(0, |found, &cell| found | u32::from(is_marked(cell, pair))) != 0)
            },
        )
    };
    if cells.chunks(1 << 12).any(has_gap) {
        matching(cells, &pairs, is_marked)
    } else {
        BooleanBuffer::new_unset(cells.len())
    }
}

/// Which cells equal a marker, where NaN equals NaN.
fn marked(dtype: DType, cells: &[u8], markers: &[Scalar]) -> BooleanBuffer {
    let reals = Vec::from_iter(markers.iter().map(|marker| marker.to_f64()));
    let is_same = |value: f64, marker: f64| (value == marker) | (value.is_nan() & marker.is_nan());
    let wholes = markers.iter().filter_map(|marker| if let Scalar::Int(whole) = marker { Some(*whole) } else { None });
    match (dtype, dtype.kind()) {
        (DType::Float32, _) => marked_f32(cells.as_chunks().0, &reals),
        (DType::Float64, _) => {
            matching(cells.as_chunks().0, &reals, |cell, marker| is_same(f64::from_le_bytes(cell), marker))
        }
        (_, Kind::Float) => matching(&dtype.to_f64s(cells), &reals, is_same),
        (DType::Int16, _) => {
            let shorts = Vec::from_iter(wholes.filter_map(|whole| i16::try_from(whole).ok()));
            matching(cells.as_chunks().0, &shorts, |cell, marker| i16::from_le_bytes(cell) == marker)
        }
        _ => matching(&dtype.to_i64s(cells), &Vec::from_iter(wholes.map(|whole| whole as i64)), |value, marker| {
            value == marker
        }),
    }
}

/// Which cells lie outside a valid range.
fn invalid(dtype: DType, cells: &[u8], [low, high]: [Option<Scalar>; 2]) -> BooleanBuffer {
    if dtype.kind() == Kind::Float {
        let low = low.map_or(f64::NEG_INFINITY, Scalar::to_f64);
        let high = high.map_or(f64::INFINITY, Scalar::to_f64);
        return matching(&dtype.to_f64s(cells), &[(low, high)], |value, (low, high)| (value < low) | (value > high));
    }
    let whole = |limit| if let Some(Scalar::Int(whole)) = limit { Some(whole) } else { None };
    let range = whole(low).unwrap_or(i128::MIN)..=whole(high).unwrap_or(i128::MAX);
    matching(&dtype.to_i64s(cells), &[&range], |value, range| !range.contains(&widened(dtype, value)))
}

impl Coding {
    /// The units and the calendar of numbers that stand for dates.
    pub(super) fn date_units(&self) -> Option<(Time, Calendar)> {
        let time = self.time.filter(|_| self.dtype.kind() != Kind::Time)?;
        Some((time, time.calendar?))
    }

    /// The calendar of the dates; `None` if there are no dates, or if they are in the real world's calendar.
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

    /// Whether the same cells stand for the same values in both codings.
    pub fn reads_like(&self, other: &Coding) -> bool {
        let marks = |coding: &Coding| Vec::from_iter(coding.missing_marks().map(Value::of));
        let rest = |coding: &Coding| (coding.dtype, coding.read_as, coding.valid, coding.scaling, coding.date_units());
        marks(self) == marks(other) && rest(self) == rest(other) && self.are_characters == other.are_characters
    }

    pub(super) fn is_nan_missing(&self) -> bool {
        self.markers.iter().any(|marker| marker.to_f64().is_nan())
    }

    /// Decodes dates as timestamps, or as text if the calendar has dates that timestamps cannot show.
    fn dates(&self, cells: &[u8], time: Time, calendar: Calendar) -> ArrayRef {
        let stored = Value::all(self.read_as, cells).into_iter();
        let times =
            stored.map(|stored| time.nanos(self.unpacked(stored)?).filter(|nanos| i64::try_from(nanos / 1000).is_ok()));
        if calendar.has_odd_dates() {
            return Arc::new(StringArray::from_iter(times.map(|nanos| Some(Date::at(nanos?, calendar).to_string()))));
        }
        let micros = |nanos: Option<i128>| {
            let nanos = nanos?;
            let real = if calendar.is_gregorian_at(nanos) {
                nanos
            } else {
                Date::at(nanos, calendar).nanos(Calendar::ProlepticGregorian)?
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

    /// Which cells are marked or invalid; `None` if no cell is.
    fn missing_cells(&self, cells: &[u8]) -> Option<BooleanArray> {
        let mut markers = Vec::from_iter(self.missing_marks());
        markers.dedup();
        let marked = (!markers.is_empty()).then(|| marked(self.read_as, cells, &markers));
        let invalid = (self.valid != [None; 2]).then(|| invalid(self.read_as, cells, self.valid));
        let mask = marked.into_iter().chain(invalid).reduce(|a, b| &a | &b)?;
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
            let texts = Vec::from_iter(self.dtype.texts(&cells).map(String::from_utf8_lossy));
            return Ok(Arc::new(StringArray::from_iter_values(texts)));
        }
        if let Some((time, calendar)) = self.date_units() {
            return Ok(self.dates(&cells, time, calendar));
        }

        let mask = self.missing_cells(&cells);
        let values: ArrayRef = match self.scaling {
            None => self.read_as.to_arrow(cells)?,
            Some(scaling) => {
                let unpacked = self.read_as.to_f64s(&cells).into_iter().map(|stored| scaling.unpack(stored));
                if scaling.is_single {
                    Arc::new(Float32Array::from(Vec::from_iter(unpacked.map(|value| value as f32)))) as ArrayRef
                } else {
                    Arc::new(Float64Array::from(Vec::from_iter(unpacked)))
                }
            }
        };
        let Some(mask) = mask else { return Ok(values) };
        arrow::compute::nullif(&values, &mask).map_err(Error::invalid)
    }
}
