//! Times and durations, which can be converted between units without changing what they mean.

use ndlake_core::{Attributes, CfTime, DType, Kind, Result, Scalar, fail};

use crate::calendar::{self, Calendar};
use crate::values::{Value, missing_values};

/// NumPy's codes for [`CfTime::UNITS`].
const CODES: [&str; 7] = ["D", "h", "m", "s", "ms", "us", "ns"];
const NOT_A_TIME: Value = Value::Whole(i64::MIN as i128);

/// How a variable's cells stand for times, by its dtype or by its attributes.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TimeCoding {
    pub dtype: DType,
    units: CfTime,
    /// `None` for durations.
    calendar: Option<Calendar>,
    missing: Vec<Value>,
}

fn since_1970(unit: &str) -> Option<CfTime> {
    calendar::units(&format!("{unit} since 1970-01-01"))
}

impl TimeCoding {
    /// `None` for other numbers, and for packed times.
    pub fn of(dtype: DType, attributes: &Attributes) -> Option<Self> {
        let (units, calendar) = match (dtype, dtype.kind()) {
            (DType::DateTime64(unit) | DType::TimeDelta64(unit), _) => {
                let mut units = since_1970(CfTime::UNITS[CODES.iter().position(|code| *code == unit.base())?].0)?;
                units.unit_nanos = units.unit_nanos.checked_mul(unit.multiple().into())?;
                (units, matches!(dtype, DType::DateTime64(_)).then_some(Calendar::Real))
            }
            _ if ["scale_factor", "add_offset", "_Unsigned"].iter().any(|key| attributes.contains_key(*key)) => {
                return None;
            }
            (_, Kind::Signed | Kind::Unsigned | Kind::Float) => match attributes.get("units")?.as_str()? {
                units if units.contains(" since ") => {
                    Calendar::of(attributes).map(|(calendar, units)| (units, Some(calendar)))?
                }
                unit => (since_1970(unit)?, None),
            },
            _ => return None,
        };
        let mut missing: Vec<Value> = missing_values(dtype, attributes).into_iter().map(Value::of).collect();
        // NaN is missing whether or not an attribute says so.
        missing.retain(|value| *value != Value::Missing);
        missing.extend((dtype.kind() == Kind::Time || dtype == DType::Int64).then_some(NOT_A_TIME));
        Some(TimeCoding { dtype, units, calendar, missing })
    }

    /// The stored values that mark a missing time, apart from NaN.
    pub fn markers(&self) -> impl Iterator<Item = Scalar> {
        self.missing.iter().filter_map(|value| value.number())
    }

    pub fn converts_to(&self, other: &TimeCoding) -> bool {
        self.calendar == other.calendar
    }

    pub fn is_instant(&self) -> bool {
        self.calendar.is_some()
    }

    fn number_for(&self, nanos: i128) -> Scalar {
        let (span, unit) = (nanos - self.units.epoch_nanos, i128::from(self.units.unit_nanos));
        if span % unit == 0 { Scalar::Int(span / unit) } else { Scalar::Float(span as f64 / unit as f64) }
    }

    /// Each cell in nanoseconds: since 1970, unless it is a duration.
    pub fn decode(&self, cells: &[u8]) -> Result<Vec<Value>> {
        let time = |value: Value| match value.number().filter(|_| !self.missing.contains(&value)) {
            None => Ok(Value::Missing),
            Some(number) => match self.units.instant(number) {
                Some(nanos) => Ok(Value::Whole(nanos)),
                None => fail!(Invalid, "the time {number} is not a finite number"),
            },
        };
        Value::all(self.dtype, cells).into_iter().map(time).collect()
    }

    /// [`decode`](Self::decode) for cells that are to be stored anew. A fraction of a microsecond is
    /// noise in a date, but may be data in a duration.
    pub fn decode_whole(&self, cells: &[u8]) -> Result<Vec<Value>> {
        let times = self.decode(cells)?;
        let is_same = |back: Vec<u8>| {
            Value::all(self.dtype, &back)
                .into_iter()
                .zip(Value::all(self.dtype, cells))
                .zip(&times)
                .all(|((a, b), time)| a == b || *time == Value::Missing)
        };
        if !self.is_instant() && !self.encode(&times).is_some_and(is_same) {
            fail!(
                Invalid,
                "its units or dtype differ from the stored ones, and its durations cannot be converted exactly"
            );
        }
        Ok(times)
    }

    /// The cells for `times`, if it can hold them all exactly.
    pub fn encode(&self, times: &[Value]) -> Option<Vec<u8>> {
        let missing = self.missing.first().and_then(|missing| missing.number()).unwrap_or(Scalar::Float(f64::NAN));
        let mut cells = Vec::with_capacity(times.len() * self.dtype.size());
        for time in times {
            self.dtype
                .encode(if let Value::Whole(nanos) = time { self.number_for(*nanos) } else { missing }, &mut cells)
                .ok()?;
        }
        (self.decode(&cells).ok()? == times).then_some(cells)
    }

    /// The dtypes and attributes that could take its place, coarsest first.
    pub fn replacements(&self, attributes: &Attributes) -> impl Iterator<Item = (DType, Attributes)> {
        let fine_enough = (0..CODES.len()).filter(|&index| CfTime::UNITS[index].1 <= self.units.unit_nanos);
        fine_enough.filter_map(|index| {
            let mut attributes = attributes.clone();
            if self.dtype.kind() == Kind::Time {
                // xarray has no coarser unit than seconds.
                let dtype =
                    format!("{}64[{}]", if self.is_instant() { "datetime" } else { "timedelta" }, CODES[index.max(3)]);
                return Some((dtype.parse().ok()?, attributes));
            }
            let old = attributes.get("units")?.as_str()?;
            let units = format!("{}{}", CfTime::UNITS[index].0, &old[old.find(" since ").unwrap_or(old.len())..]);
            attributes.insert("units".to_owned(), units.into());
            // Those that are numbers in the old units or of the old dtype.
            attributes.retain(|key, _| {
                !["_FillValue", "missing_value", "valid_min", "valid_max", "valid_range", "actual_range"]
                    .contains(&key.as_str())
            });
            if let Some(resolution) = attributes.get_mut("dtype").filter(|_| !self.is_instant() && index > 3) {
                *resolution = "timedelta64[ns]".into();
            }
            Some((DType::Int64, attributes))
        })
    }
}
