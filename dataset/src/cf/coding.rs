//! The one decoder: from stored cells to the values that they stand for, and back.
//!
//! A stored number is missing if it equals a *marker*, such as the `_FillValue`, or lies outside the valid range. Any
//! other number is *unpacked* by `scale_factor` and `add_offset`, and may then count a unit of time.

use std::ops::Range;

use ndlake_core::{Attributes, DType, Kind, Landmarks, Result, Scalar, TensorSpec, TypedAttribute, fail};

use super::characters::Characters;
use super::keys::{ENUM, numbers, text};
use super::time::Time;
use super::value::{Value, parse_number};

/// The hidden attribute that marks a NetCDF variable whose unwritten cells hold the [`default_fill`].
pub const DEFAULT_FILL_NOTE: &str = "_ndlake:default_fill";

/// What NetCDF gives the skipped cells of a variable without `_FillValue`, and its readers take for missing.
pub fn default_fill(dtype: DType) -> Option<Scalar> {
    const FLOAT: f64 = 9.969_209_968_386_869e36;
    let bits = 8 * dtype.size() as u32;
    Some(match dtype {
        DType::Int8 | DType::Int16 | DType::Int32 => Scalar::Int(1 - (1 << (bits - 1))),
        DType::Int64 => Scalar::Int(2 + i128::from(i64::MIN)),
        DType::UInt8 | DType::UInt16 | DType::UInt32 => Scalar::Int((1 << bits) - 1),
        DType::UInt64 => Scalar::Int(i128::from(u64::MAX) - 1),
        DType::Float32 | DType::Float64 => Scalar::Float(FLOAT),
        _ => return None,
    })
}

/// The integer that NumPy stores for NaT, a missing time.
const NOT_A_TIME: Scalar = Scalar::Int(i64::MIN as i128);

/// `scale_factor` and `add_offset`.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Scaling {
    pub scale: f64,
    pub offset: f64,
    /// Whether the arithmetic is done in float32, as the dtype of the two attributes asks.
    pub is_single: bool,
}

impl Scaling {
    fn of(dtype: DType, attributes: &Attributes) -> Option<Scaling> {
        let number = |key| numbers(attributes, key).first().map(|number| number.to_f64());
        let scale = number("scale_factor");
        let offset = number("add_offset");
        let is_single = |key: &str| {
            !attributes.contains_key(key)
                || TypedAttribute::noted(attributes, key).is_some_and(|typed| typed.dtype == DType::Float32)
        };
        if scale.is_none() && offset.is_none() {
            return None;
        }
        Some(Scaling {
            scale: scale.unwrap_or(1.0),
            offset: offset.unwrap_or(0.0),
            is_single: is_single("scale_factor")
                && is_single("add_offset")
                && (dtype.size() < 4 || dtype == DType::Float32),
        })
    }

    #[inline]
    pub fn unpack(self, stored: f64) -> f64 {
        if self.is_single {
            (stored as f32 * self.scale as f32 + self.offset as f32).into()
        } else {
            stored * self.scale + self.offset
        }
    }

    #[inline]
    pub fn pack(self, value: f64) -> f64 {
        if self.is_single {
            ((value as f32 - self.offset as f32) / self.scale as f32).into()
        } else {
            (value - self.offset) / self.scale
        }
    }
}

/// How the cells of one variable stand for values.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Coding {
    /// The dtype of the stored cells.
    pub(super) dtype: DType,
    /// The same as `dtype`, unless `_Unsigned` gives the bits another sign. The numbers below are of this dtype.
    pub(super) read_as: DType,
    /// The numbers that mark a missing cell. The first is the one to write.
    pub(super) markers: Vec<Scalar>,
    /// NetCDF's mark of a cell that was never written. xarray takes it for a number, so it is not written for NaN.
    unwritten: Option<Scalar>,
    /// The least and the greatest valid number.
    pub(super) valid: [Option<Scalar>; 2],
    pub(super) scaling: Option<Scaling>,
    pub(super) time: Option<Time>,
    /// The names that an enum or flags give to numbers.
    categories: Vec<(String, Scalar)>,
    /// Whether bytes are the characters of a NetCDF file, and so text.
    pub(super) are_characters: bool,
}

/// The dtype as which cells are read, given the `_Unsigned` attribute.
fn with_stated_sign(dtype: DType, attributes: &Attributes) -> DType {
    let flag = attributes.get("_Unsigned").map(|flag| flag.to_string().trim_matches('"').to_lowercase());
    let name = match (flag.as_deref(), dtype.kind()) {
        (Some("true"), Kind::Signed) => format!("u{dtype}"),
        (Some("false"), Kind::Unsigned) => dtype.to_string()[1..].to_owned(),
        _ => return dtype,
    };
    name.parse().unwrap_or(dtype)
}

/// The names and numbers of an enum, or else of `flag_meanings` and `flag_values`.
fn categories_of(attributes: &Attributes) -> Vec<(String, Scalar)> {
    if let Some(members) = attributes.get(ENUM).and_then(|members| members.as_object()) {
        let member = |name: &String| Some((name.clone(), *numbers(members, name).first()?));
        return members.keys().filter_map(member).collect();
    }
    let names = text(attributes, "flag_meanings").unwrap_or_default().split_whitespace();
    names.map(str::to_owned).zip(numbers(attributes, "flag_values")).collect()
}

impl Coding {
    /// The coding that leaves every cell as it is.
    pub fn plain(dtype: DType) -> Coding {
        Coding {
            dtype,
            read_as: dtype,
            markers: Vec::new(),
            unwritten: None,
            valid: [None; 2],
            scaling: None,
            time: None,
            categories: Vec::new(),
            are_characters: false,
        }
    }

    /// The coding that a tensor's own attributes give. [`Variable::coding`](crate::Variable::coding) also heeds
    /// inherited ones.
    pub fn of(spec: &TensorSpec) -> Coding {
        Coding { are_characters: Characters::of(spec).is_some(), ..Coding::new(spec.dtype, &spec.attributes) }
    }

    /// The coding of cells of `dtype` that have these attributes.
    pub fn new(dtype: DType, attributes: &Attributes) -> Coding {
        let mut coding = Coding::plain(dtype);
        match dtype.kind() {
            Kind::Time => coding.time = Time::of_dtype(dtype),
            Kind::Float | Kind::Signed | Kind::Unsigned => {
                coding.read_as = with_stated_sign(dtype, attributes);
                coding.markers = coding.markers_in(attributes);
                coding.unwritten = coding.unwritten_in(attributes);
                coding.valid = coding.valid_range_in(attributes);
                coding.scaling = Scaling::of(dtype, attributes);
                coding.time = Time::of_attributes(attributes);
                coding.categories = categories_of(attributes);
            }
            _ => {}
        }
        if dtype.kind() == Kind::Time || dtype == DType::Int64 && coding.time.is_some() {
            coding.markers.push(NOT_A_TIME);
        }
        coding
    }

    /// An attribute's number as a cell would hold it; `None` if no cell can. Under `_Unsigned` the attribute may be
    /// written with either sign.
    fn as_cell(&self, number: Scalar) -> Option<Scalar> {
        let mut cell = Vec::new();
        self.dtype.encode(number, &mut cell).or_else(|_| self.read_as.encode(number, &mut cell)).ok()?;
        Some(self.read_as.decode(&cell))
    }

    fn markers_in(&self, attributes: &Attributes) -> Vec<Scalar> {
        let stated = [numbers(attributes, "_FillValue"), numbers(attributes, "missing_value")].concat();
        stated.into_iter().filter_map(|number| self.as_cell(number)).collect()
    }

    fn unwritten_in(&self, attributes: &Attributes) -> Option<Scalar> {
        let applies = attributes.contains_key(DEFAULT_FILL_NOTE) && !attributes.contains_key("_FillValue");
        self.as_cell(default_fill(self.dtype).filter(|_| applies)?)
    }

    /// All numbers that are read as missing.
    pub(super) fn missing_marks(&self) -> impl Iterator<Item = Scalar> {
        self.markers.iter().copied().chain(self.unwritten)
    }

    /// Reads the valid range. As in netCDF4, a limit that the dtype cannot hold is ignored: it is usually meant for the
    /// unpacked values.
    fn valid_range_in(&self, attributes: &Attributes) -> [Option<Scalar>; 2] {
        let exactly = |number: Scalar| {
            let is_exact = |cell: &Scalar| self.dtype.kind() != Kind::Float || cell.to_f64() == number.to_f64();
            self.as_cell(number).filter(is_exact)
        };
        if let [low, high] = numbers(attributes, "valid_range")[..]
            && let range @ [Some(_), Some(_)] = [exactly(low), exactly(high)]
        {
            return range;
        }
        ["valid_min", "valid_max"].map(|key| exactly(*numbers(attributes, key).first()?))
    }

    /// The dtype of the stored cells.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether the values are dates, in any calendar.
    pub fn is_date(&self) -> bool {
        self.time.is_some_and(|time| time.calendar.is_some())
    }

    /// Whether the values are dates or durations.
    pub(crate) fn is_time(&self) -> bool {
        self.time.is_some()
    }

    /// Whether both codings have durations, or both have dates of calendars with the same days.
    pub(crate) fn has_times_like(&self, other: &Coding) -> bool {
        self.time.zip(other.time).is_some_and(|(own, other)| own.converts_to(&other))
    }

    /// Whether the same valid cells stand for the same times in both codings.
    pub(crate) fn counts_like(&self, other: &Coding) -> bool {
        // NaN is missing whether or not an attribute says so.
        let marks = |coding: &Coding| {
            Vec::from_iter(
                coding.markers.iter().map(|&marker| Value::of(marker)).filter(|mark| *mark != Value::Missing),
            )
        };
        let zero = |coding: &Coding| coding.time.map(|time| (time.unit_nanos, time.nanos(Scalar::Int(0))));
        (self.dtype, self.read_as, self.scaling) == (other.dtype, other.read_as, other.scaling)
            && zero(self) == zero(other)
            && marks(self) == marks(other)
    }

    /// Whether the sum of two cells stands for the sum of their values.
    pub(crate) fn can_be_summed(&self) -> bool {
        self.scaling.is_none_or(|scaling| scaling.offset == 0.0) && !self.is_date()
    }

    /// The least and the greatest valid number of the stored cells, where there is a limit.
    pub(crate) fn valid_range(&self) -> [Option<Value>; 2] {
        self.valid.map(|limit| limit.map(Value::of))
    }

    pub(crate) fn with_valid_range(self, range: [Option<Value>; 2]) -> Coding {
        Coding { valid: range.map(|limit| limit?.number()), ..self }
    }

    /// An attribute that has these numbers in the dtype of the cells.
    pub(crate) fn attribute_of(&self, numbers: &[Value]) -> Result<TypedAttribute> {
        let mut cells = Vec::new();
        for number in numbers.iter().filter_map(|value| value.number()) {
            self.read_as.encode(number, &mut cells)?;
        }
        Ok(TypedAttribute::flat(self.dtype, cells))
    }

    /// The numbers that rounding to a tolerance must respect, so that no cell becomes missing or stops being so: the
    /// markers, the numbers of flags, and the limits of the valid range.
    pub(crate) fn landmarks(&self) -> Landmarks {
        let flags = self.categories.iter().map(|(_, number)| *number);
        Landmarks {
            markers: self.missing_marks().chain(flags).map(|number| number.to_f64()).collect(),
            limits: self.valid.iter().flatten().map(|number| number.to_f64()).collect(),
        }
    }

    /// The relative error that a value may have from the way it is stored.
    pub(crate) fn precision(&self) -> f64 {
        match (self.dtype.kind(), self.dtype.size(), self.scaling) {
            (Kind::Float, ..4, _) => 4e-3,
            (Kind::Float, 4, _) | (.., Some(Scaling { is_single: true, .. })) => 2e-7,
            (Kind::Float, ..) | (.., Some(_)) => 1e-12,
            _ => 0.0,
        }
    }

    fn is_missing(&self, stored: Value) -> bool {
        let [low, high] = self.valid_range();
        self.missing_marks().any(|marker| Value::of(marker) == stored)
            || low.is_some_and(|low| stored.is_below(low))
            || high.is_some_and(|high| high.is_below(stored))
    }

    /// The number that a cell stands for, in the variable's own units; `None` if it is missing or text.
    pub(super) fn unpacked(&self, stored: Value) -> Option<Scalar> {
        let number = stored.number().filter(|_| !self.is_missing(stored))?;
        Some(self.scaling.map_or(number, |scaling| Scalar::Float(scaling.unpack(number.to_f64()))))
    }

    /// The nanoseconds that an unpacked number stands for.
    fn time_value(&self, time: Time, number: Scalar) -> Result<Value> {
        let Some(nanos) = time.nanos(number) else { fail!(Invalid, "the time {number} is not a finite number") };
        // A fraction of a microsecond is noise in a date, but may be data in a duration.
        let loses_fraction = time.calendar.is_none()
            && self.scaling.is_none()
            && self.as_cell(time.number(nanos)).map(Value::of) != Some(Value::of(number));
        Ok(if loses_fraction {
            Value::of(Scalar::Float(number.to_f64() * time.unit_nanos as f64))
        } else {
            Value::Whole(nanos)
        })
    }

    /// What cells stand for. Times are nanoseconds, since 1970 unless they are durations.
    pub(crate) fn values(&self, cells: &[u8]) -> Result<Vec<Value>> {
        let value = |stored: Value| match (stored, self.unpacked(stored), self.time) {
            (Value::Text(_), ..) => Ok(stored),
            (_, None, _) => Ok(Value::Missing),
            (_, Some(number), None) => Ok(Value::of(number)),
            (_, Some(number), Some(time)) => self.time_value(time, number),
        };
        Value::all(self.read_as, cells).into_iter().map(value).collect()
    }

    /// The numbers that cells stand for, in the variable's own units, with NaN for the missing ones.
    /// A complex cell gives two.
    pub fn reals(&self, cells: &[u8]) -> Vec<f64> {
        let real = |stored| self.unpacked(stored).map_or(f64::NAN, Scalar::to_f64);
        let blocks = cells.chunks(4096 * self.dtype.size());
        blocks.flat_map(|block| Value::all(self.read_as, block)).map(real).collect()
    }

    /// The cells for some numbers or times; `None` unless the coding holds them all exactly.
    pub(crate) fn cells_for(&self, values: &[Value]) -> Option<Vec<u8>> {
        let unwritten = self.unwritten.filter(|_| self.dtype.kind() != Kind::Float);
        let missing = self.markers.first().copied().or(unwritten).unwrap_or(Scalar::Float(f64::NAN));
        let stored = |value: Value| {
            let number = match (value.number()?, self.time) {
                (Scalar::Int(nanos), Some(time)) => time.number(nanos),
                (nanos, Some(time)) => Scalar::Float(nanos.to_f64() / time.unit_nanos as f64),
                (number, None) => number,
            };
            let Some(scaling) = self.scaling else { return Some(number) };
            let packed = scaling.pack(number.to_f64());
            Some(Scalar::Float(if self.dtype.kind() == Kind::Float { packed } else { packed.round_ties_even() }))
        };

        let mut cells = Vec::with_capacity(values.len() * self.dtype.size());
        for &value in values {
            self.read_as.encode(stored(value).unwrap_or(missing), &mut cells).ok()?;
        }
        (self.values(&cells).ok()? == values).then_some(cells)
    }

    /// The cells of `target` that stand for the same times as `cells` do here; `None` unless `target` holds them all
    /// exactly.
    pub fn convert(&self, cells: &[u8], target: &Coding) -> Option<Vec<u8>> {
        target.cells_for(&self.values(cells).ok().filter(|_| self.has_times_like(target))?)
    }

    /// The nanoseconds that a date or a duration covers; `None` if the values are no times, or the text cannot be read
    /// as one.
    pub(crate) fn parse_period(&self, text: &str) -> Option<Range<i128>> {
        self.time?.parse(text)
    }

    /// The value that a label names: a text, a number, a time or the name of a category.
    pub(crate) fn parse(&self, text: &str) -> Option<Value> {
        if self.dtype.is_text() {
            return Some(Value::text(text.as_bytes()));
        }
        if self.time.is_some() {
            return self.parse_period(text).map(|period| Value::Whole(period.start));
        }
        let text = text.trim();
        let truth = ["false", "true"].iter().position(|word| text.eq_ignore_ascii_case(word));
        let named = self.categories.iter().find(|(name, _)| name == text).map(|(_, number)| *number);
        named.or(parse_number(text)).or(truth.map(|truth| Scalar::Int(truth as i128))).map(Value::of)
    }
}
