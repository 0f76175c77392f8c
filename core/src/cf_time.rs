//! Time axes in the CF conventions, as NetCDF files and xarray write them.

use chrono::NaiveDate;
use ndlake_array::Scalar;

use crate::attributes::Attributes;

/// A `units` attribute such as `hours since 1900-01-01`, on the standard calendar.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CfTime {
    /// The length of one unit.
    pub unit_nanos: i64,
    /// The time that 0 stands for, in nanoseconds since 1970 UTC.
    pub epoch_nanos: i128,
}

impl CfTime {
    /// The units' names and lengths, longest first.
    pub const UNITS: [(&str, i64); 7] = [
        ("days", 86_400_000_000_000),
        ("hours", 3_600_000_000_000),
        ("minutes", 60_000_000_000),
        ("seconds", 1_000_000_000),
        ("milliseconds", 1_000_000),
        ("microseconds", 1000),
        ("nanoseconds", 1),
    ];

    /// `None` unless the attributes describe times that Gregorian dates can express.
    pub fn of(attributes: &Attributes) -> Option<CfTime> {
        let calendar =
            attributes.get("calendar").and_then(|calendar| calendar.as_str()).unwrap_or("standard").to_lowercase();
        let (unit, epoch) = attributes.get("units")?.as_str()?.split_once(" since ")?;
        let unit = unit.trim().trim_end_matches('s').to_lowercase();
        let (_, unit_nanos) = CfTime::UNITS.into_iter().find(|(name, _)| name.trim_end_matches('s') == unit)?;
        let epoch = epoch.trim().trim_end_matches("UTC").trim_end_matches('Z').trim();
        let (date, rest) = epoch.split_once([' ', 'T']).unwrap_or((epoch, "0"));
        let (clock, zone) = rest.split_at(rest.find(['+', '-']).unwrap_or(rest.len()));
        let zone = if zone.len() == 5 && !zone.contains(':') {
            format!("{}:{}", zone.get(..3)?, zone.get(3..)?)
        } else {
            zone.to_owned()
        };
        let seconds = |text: &str| {
            text.trim()
                .split(':')
                .zip([3600.0, 60.0, 1.0])
                .map(|(part, size)| Some(part.parse::<f64>().ok().filter(|part| part.abs() < 100.0)? * size))
                .sum::<Option<f64>>()
        };
        let offset =
            if zone.is_empty() { 0.0 } else { seconds(&zone[1..])? * if zone.starts_with('-') { -1.0 } else { 1.0 } };
        let [year, month, day] = date.split('-').map(|part| part.parse::<u32>().ok()).collect::<Option<Vec<_>>>()?[..]
        else {
            return None;
        };
        // The standard calendar is Julian before October 1582.
        let lag = match calendar.as_str() {
            "standard" | "gregorian" if (year, month, day) < (1582, 10, 15) => {
                let century = (i64::from(year) - i64::from(month < 3)).div_euclid(100);
                century - century.div_euclid(4) - 2
            }
            "standard" | "gregorian" | "proleptic_gregorian" => 0,
            _ => return None,
        };
        let midnight = NaiveDate::from_ymd_opt(year as i32, month, day)?.and_hms_opt(0, 0, 0)?.and_utc().timestamp()
            + lag * 86_400;
        Some(CfTime {
            unit_nanos,
            epoch_nanos: i128::from(midnight) * 1_000_000_000 + ((seconds(clock)? - offset) * 1e9).round() as i128,
        })
    }

    /// The time that a stored value stands for, in nanoseconds since 1970. A fraction is rounded
    /// to microseconds, since floats hold no more.
    pub fn instant(&self, value: Scalar) -> Option<i128> {
        let (whole, fraction) = match value {
            Scalar::Int(whole) => (whole, 0.0),
            _ => Some(value.to_f64()).filter(|real| real.abs() < 1e20).map(|real| (real as i128, real.fract()))?,
        };
        Some(
            self.epoch_nanos
                + whole * i128::from(self.unit_nanos)
                + (fraction * self.unit_nanos as f64 / 1000.0).round() as i128 * 1000,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn epochs_in_the_usual_spellings() {
        let seconds = |units: &str| {
            CfTime::of(serde_json::json!({"units": units}).as_object().unwrap())
                .map(|time| time.epoch_nanos / 1_000_000_000)
        };
        assert_eq!(seconds("hours since 1970-01-02"), Some(86_400));
        assert_eq!(seconds("Days since 1970-1-1T01:00:30.0Z"), Some(3630));
        assert_eq!(seconds("seconds since 1970-01-01 00:00:00 -6:00"), Some(21_600));
        // Julian 4 October 1582 was followed by Gregorian 15 October.
        assert_eq!(seconds("days since 1582-10-04").map(|epoch| epoch + 86_400), seconds("days since 1582-10-15"));
        assert_eq!(seconds("months since 1970-01-01").or(seconds("m s**-1")), None);
    }
}
