//! Encoding Arrow's values as the stored cells that stand for them.
//!
//! The dtype `read_as` is the stored one, with the sign that `_Unsigned` gives it.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Float64Type, TimeUnit, TimestampMicrosecondType};
use ndlake_core::{DType, Error, Kind, Result, Scalar, fail};

use super::calendar::Calendar;
use super::coding::Coding;
use super::date::Date;
use super::value::Value;

/// Casts an array, and fails for a value that the type cannot hold.
fn cast_strictly(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let strictly = CastOptions { safe: false, ..Default::default() };
    cast_with_options(values, to, &strictly).map_err(Error::invalid)
}

/// Dates as nanoseconds since 1970 in `calendar`. The dates are texts, or timestamps that show the same year, month and
/// day.
fn times_of(dates: &ArrayRef, calendar: Calendar) -> Result<Vec<Value>> {
    let known = |nanos: Option<i128>, shown: &dyn std::fmt::Display| match nanos {
        Some(nanos) => Ok(Value::Whole(nanos)),
        None => fail!(Invalid, "{shown} is no date of the {} calendar", calendar.name()),
    };
    if dates.data_type().is_string() {
        let of_text = |text: &str| known(super::date::period(text, calendar).map(|period| period.start), &text);
        let texts = cast_strictly(dates, &DataType::Utf8)?;
        return texts.as_string::<i32>().iter().map(|text| text.map_or(Ok(Value::Missing), of_text)).collect();
    }
    let of_micros = |micros: i64| {
        let nanos = i128::from(micros) * 1000;
        let date = Date::at(nanos, Calendar::ProlepticGregorian);
        known(if calendar.is_gregorian_at(nanos) { Some(nanos) } else { date.nanos(calendar) }, &date)
    };
    let stamps = cast_strictly(dates, &DataType::Timestamp(TimeUnit::Microsecond, None))?;
    let stamps = stamps.as_primitive::<TimestampMicrosecondType>();
    stamps.iter().map(|micros| micros.map_or(Ok(Value::Missing), of_micros)).collect()
}

impl Coding {
    /// The cell that stands for a missing value, if the coding has one.
    pub fn missing_cell(&self) -> Option<Vec<u8>> {
        let mut cell = Vec::new();
        self.read_as.encode(self.missing_marks().next()?, &mut cell).ok()?;
        Some(cell)
    }

    /// The inverse of [`Coding::to_arrow`]. Numbers are cast as SQL casts them, and packed.
    ///
    /// It fails for a value that would be read back as a very different one, or as missing.
    pub fn cells_from_arrow(&self, values: &ArrayRef) -> Result<Vec<u8>> {
        if self.is_identity() || self.are_characters {
            return self.dtype.cells_from_arrow(values);
        }
        let missing = self.missing_cell().filter(|_| values.logical_null_count() > 0);
        if values.logical_null_count() > 0 && missing.is_none() {
            fail!(Invalid, "a value is NULL, and this {} has no _FillValue to stand for that", self.dtype);
        }
        if let Some((_, calendar)) = self.date_units() {
            return match self.cells_for(&times_of(values, calendar)?) {
                Some(cells) => Ok(cells),
                None => fail!(Invalid, "a date is not one that its units and its dtype, {}, can hold", self.dtype),
            };
        }

        // The values other than NULL are encoded together, and then spread among the missing cells.
        let Some(missing) = missing else { return self.cells_of_numbers(values) };
        let is_known = arrow::compute::is_not_null(values).map_err(Error::invalid)?;
        let known = arrow::compute::filter(values, &is_known).map_err(Error::invalid)?;
        let known = self.cells_of_numbers(&known)?;
        let size = self.dtype.size();
        let mut cells = missing.repeat(values.len());
        let mut taken = 0;
        for (start, end) in is_known.values().set_slices() {
            cells[start * size..end * size].copy_from_slice(&known[taken * size..][..(end - start) * size]);
            taken += end - start;
        }
        Ok(cells)
    }

    /// [`Coding::cells_from_arrow`] for numbers of which none is NULL.
    fn cells_of_numbers(&self, values: &ArrayRef) -> Result<Vec<u8>> {
        let only_nan_is_missing = self.missing_marks().all(|mark| mark.to_f64().is_nan()) && self.valid == [None; 2];
        if self.scaling.is_none() && only_nan_is_missing {
            return self.read_as.cells_from_arrow(values);
        }
        let cells = if self.scaling.is_some() || self.dtype.kind() == Kind::Float {
            self.pack(DType::Float64, &DType::Float64.cells_from_arrow(values)?, true)?
        } else {
            self.read_as.cells_from_arrow(values)?
        };

        if let Some(read_back) = self.to_arrow(cells.clone())?.logical_nulls() {
            let given = cast_strictly(values, &DataType::Float64)?;
            let given = given.as_primitive::<Float64Type>();
            let is_null = !read_back.inner();
            if let Some(lost) = is_null.set_indices().map(|at| given.value(at)).find(|value| !value.is_nan()) {
                let lost = Scalar::Float(lost);
                fail!(
                    Invalid,
                    "the value {lost} is outside the valid range, or marks a missing cell; write NULL for that"
                );
            }
        }
        Ok(cells)
    }
}
