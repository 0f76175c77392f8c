//! Dates of any calendar, and reading them from text in the spellings of ISO 8601 and UDUNITS.

use std::fmt;
use std::ops::Range;

use super::calendar::Calendar;

pub(super) const SECOND: i128 = 1_000_000_000;
pub(super) const MINUTE: i128 = 60 * SECOND;
pub(super) const HOUR: i128 = 60 * MINUTE;
pub(crate) const DAY: i128 = 24 * HOUR;

/// A date and a time of day in any calendar. As text, the dates of the years 0 to 9999 sort in the order of time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Date {
    pub year: i64,
    pub month: u8,
    pub day: u8,
    /// The nanoseconds since midnight.
    pub clock: i64,
}

impl Date {
    /// The date that lies some nanoseconds after the start of 1970.
    pub fn at(nanos: i128, calendar: Calendar) -> Date {
        let (year, month, day) = calendar.date_of_day(nanos.div_euclid(DAY) as i64);
        Date { year, month, day, clock: nanos.rem_euclid(DAY) as i64 }
    }

    /// The start of the time that a text names, such as `2001-02` or `2001-02-30 06:00`.
    pub fn parse(text: &str, calendar: Calendar) -> Option<Date> {
        period(text, calendar).map(|period| Date::at(period.start, calendar))
    }

    /// The inverse of [`Date::at`]; `None` if the calendar lacks this date.
    pub fn nanos(self, calendar: Calendar) -> Option<i128> {
        Some(i128::from(calendar.days_since_1970(self.year, self.month, self.day)?) * DAY + i128::from(self.clock))
    }

    /// The number of the day in its year, from 1.
    pub fn day_of_year(self, calendar: Calendar) -> Option<i64> {
        let day = calendar.days_since_1970(self.year, self.month, self.day)?;
        let new_year = calendar.days_since_1970(self.year, 1, 1)?;
        Some(day - new_year + 1)
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Date { year, month, day, clock } = *self;
        let seconds = clock / SECOND as i64;
        write!(f, "{year:04}-{month:02}-{day:02} {:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
        match clock % SECOND as i64 / 1000 {
            0 => Ok(()),
            micros => write!(f, ".{micros:06}"),
        }
    }
}

/// A year, with the month and the day if a text gives them.
struct PartialDate {
    year: i64,
    month: Option<u8>,
    day: Option<u8>,
}

/// The text that is still to be read.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    /// Skips the first of `words` that comes next, in any letter case. Returns false if none does.
    fn skip(&mut self, words: &[&str]) -> bool {
        let is_next = |word: &&&str| self.0.get(..word.len()).is_some_and(|next| next.eq_ignore_ascii_case(word));
        let Some(word) = words.iter().find(is_next) else { return false };
        self.0 = &self.0[word.len()..];
        true
    }

    fn skip_spaces(&mut self) {
        self.0 = self.0.trim_start();
    }

    fn is_at_digit(&self) -> bool {
        self.0.starts_with(|next: char| next.is_ascii_digit())
    }

    fn digits(&mut self) -> &'a str {
        let (digits, rest) = self.0.split_at(self.0.find(|next: char| !next.is_ascii_digit()).unwrap_or(self.0.len()));
        self.0 = rest;
        digits
    }

    /// Reads `2025`, `2025-01`, `2025/01/02` or `20250102`.
    fn date(&mut self) -> Option<PartialDate> {
        let sign = if self.skip(&["-"]) { -1 } else { 1 };
        let first = self.digits();
        if first.len() == 8 {
            let year = sign * first[..4].parse::<i64>().ok()?;
            return Some(PartialDate { year, month: first[4..6].parse().ok(), day: first[6..].parse().ok() });
        }
        let year = sign * first.parse::<i64>().ok().filter(|_| first.len() < 8)?;
        let mut part = || if self.skip(&["-", "/"]) { self.digits().parse().ok().map(Some) } else { Some(None) };
        let month = part()?;
        let day = part()?;
        Some(PartialDate { year, month, day })
    }

    /// Reads `6`, `6:30`, `0630` or `06:30:00.5`. Returns the nanoseconds since midnight, and those of the last unit
    /// given.
    fn clock(&mut self) -> Option<(i128, i128)> {
        let first = self.digits();
        let mut parts = match first.len() {
            1..=2 => vec![first],
            len @ 3..=4 => vec![&first[..len - 2], &first[len - 2..]],
            len @ 5..=6 => vec![&first[..len - 4], &first[len - 4..len - 2], &first[len - 2..]],
            _ => return None,
        };
        while parts.len() < 3 && self.skip(&[":"]) {
            parts.push(self.digits());
        }

        let mut nanos = 0;
        let mut last_unit = HOUR;
        for (part, (unit, most)) in parts.into_iter().zip([(HOUR, 24), (MINUTE, 59), (SECOND, 60)]) {
            nanos += unit * part.parse::<i128>().ok().filter(|count| *count <= most && part.len() <= 2)?;
            last_unit = unit;
        }
        if self.skip(&["."]) {
            let fraction: f64 = format!("0.{}", self.digits()).parse().ok()?;
            return Some((nanos + (fraction * last_unit as f64).round() as i128, 1));
        }
        Some((nanos, last_unit))
    }

    /// Reads a time zone, as the nanoseconds that it is ahead of UTC. That is 0 if none is given.
    fn zone(&mut self) -> Option<i128> {
        const UTC: [&str; 3] = ["UTC", "GMT", "Z"];
        self.skip_spaces();
        self.skip(&UTC);
        let is_behind = self.skip(&["-"]);
        let has_offset = is_behind || self.skip(&["+"]) || self.is_at_digit();
        let offset = if has_offset { self.clock()?.0 } else { 0 };
        self.skip_spaces();
        self.skip(&UTC);
        Some(if is_behind { -offset } else { offset })
    }
}

/// The time that a date names, in nanoseconds since 1970. `2025-01` is all of that month, and begins on its first day.
pub(super) fn period(text: &str, calendar: Calendar) -> Option<Range<i128>> {
    let mut cursor = Cursor(text.trim());
    let PartialDate { year, month, day } = cursor.date()?;
    cursor.skip(&["T", "_"]);
    cursor.skip_spaces();
    let (clock, unit) = if cursor.is_at_digit() && day.is_some() { cursor.clock()? } else { (0, DAY) };
    let zone = if day.is_some() { cursor.zone()? } else { 0 };
    if !cursor.0.is_empty() {
        return None;
    }

    let midnight = |year, month, day| calendar.days_since_1970(year, month, day).map(|days| i128::from(days) * DAY);
    let start = midnight(year, month.unwrap_or(1), day.unwrap_or(1))? + clock - zone;
    let end = match (month, day) {
        (None | Some(12), None) => midnight(year + 1, 1, 1)?,
        (Some(month), None) => midnight(year, month + 1, 1)?,
        _ => start + unit,
    };
    Some(start..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str) -> Option<i128> {
        period(text, Calendar::Standard).map(|period| period.start / SECOND)
    }

    #[test]
    fn dates_in_the_usual_spellings() {
        assert_eq!(seconds("1970-01-02"), Some(86_400));
        assert_eq!(seconds("1970-1-1T01:00:30.0Z"), Some(3630));
        assert_eq!(seconds("19700101T010030"), Some(3630));
        assert_eq!(seconds("1970-01-01 0030"), Some(1800));
        assert_eq!(seconds("1970-01-01 00:00:00 -6:00"), Some(21_600));
        assert_eq!(seconds("1970-01-01 06:00:00 6:00"), Some(0));
        assert_eq!(seconds("1970-01-01 00:00 GMT"), Some(0));
    }

    #[test]
    fn the_standard_calendar_is_julian_before_the_reform() {
        assert_eq!(seconds("1582-10-04").map(|day| day + 86_400), seconds("1582-10-15"));
        // Julian day 0.
        assert_eq!(seconds("-4713-01-01 12:00"), Some(-2_440_587 * 86_400 - 43_200));
    }

    #[test]
    fn every_day_is_written_as_it_is_read() {
        for calendar in [Calendar::ProlepticGregorian, Calendar::Julian, Calendar::NoLeap, Calendar::Days360] {
            for day in (-700_000..700_000).step_by(97) {
                let nanos = day * DAY + 90 * MINUTE;
                let text = Date::at(nanos, calendar).to_string();
                assert_eq!(Date::parse(&text, calendar).and_then(|date| date.nanos(calendar)), Some(nanos), "{text}");
            }
        }
    }

    #[test]
    fn what_is_no_date_is_refused() {
        for text in ["", "1970-02-29", "1970-13", "1970:1971", "1970-01-01 25:00", "1970-01-01T06:1970-01-02", "é"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }
}
