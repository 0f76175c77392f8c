//! The calendars of the CF conventions.

use ndlake_core::{Attributes, CfTime};

/// Times of different calendars cannot be converted to each other.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Calendar {
    /// The standard and the proleptic Gregorian one, which name the same days.
    Real,
    Julian,
    NoLeap,
    AllLeap,
    Days360,
}

const DAYS_BEFORE_MONTH: [i128; 12] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];

pub(crate) fn units(text: &str) -> Option<CfTime> {
    CfTime::of(&[("units".to_owned(), text.into())].into_iter().collect())
}

impl Calendar {
    /// The calendar and the units of a time axis. Only those of the real one count from 1970.
    pub fn of(attributes: &Attributes) -> Option<(Calendar, CfTime)> {
        let calendar =
            match &*attributes.get("calendar").and_then(|name| name.as_str()).unwrap_or_default().to_lowercase() {
                "julian" => Calendar::Julian,
                "noleap" | "365_day" => Calendar::NoLeap,
                "all_leap" | "366_day" => Calendar::AllLeap,
                "360_day" => Calendar::Days360,
                _ => return Some((Calendar::Real, CfTime::of(attributes)?)),
            };
        let (unit, epoch) = attributes.get("units")?.as_str()?.split_once(" since ")?;
        let epoch = epoch.trim();
        let (date, clock) = epoch.split_at(epoch.find([' ', 'T']).unwrap_or(epoch.len()));
        let [year, month @ 1..=12, day @ 1..=31] =
            date.split('-').map(|part| part.parse::<u32>().ok().map(i128::from)).collect::<Option<Vec<_>>>()?[..]
        else {
            return None;
        };
        let (before, is_past_february) = (DAYS_BEFORE_MONTH[month as usize - 1], i128::from(month > 2));
        let days = day
            + match calendar {
                Calendar::Days360 => 360 * year + 30 * (month - 1),
                Calendar::AllLeap => 366 * year + before + is_past_february,
                Calendar::Julian => 365 * year + (year + 3 + is_past_february) / 4 + before,
                _ => 365 * year + before,
            };
        let mut time = units(&format!("{unit} since 1970-01-01{clock}"))?;
        time.epoch_nanos += days * i128::from(CfTime::UNITS[0].1);
        Some((calendar, time))
    }
}
