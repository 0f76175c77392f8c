//! The calendars of the CF conventions.

/// A calendar of the CF conventions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub enum Calendar {
    /// Julian before 15 October 1582, and Gregorian from then on.
    Standard,
    ProlepticGregorian,
    Julian,
    NoLeap,
    AllLeap,
    Days360,
}

const MONTH_LENGTHS: [i64; 12] = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];

impl Calendar {
    /// The calendar that has this name, or this alias, in CF.
    pub fn named(name: &str) -> Option<Calendar> {
        Some(match &*name.trim().to_lowercase() {
            "" | "standard" | "gregorian" | "utc" | "tai" => Calendar::Standard,
            "proleptic_gregorian" => Calendar::ProlepticGregorian,
            "julian" => Calendar::Julian,
            "noleap" | "no_leap" | "365_day" => Calendar::NoLeap,
            "all_leap" | "366_day" => Calendar::AllLeap,
            "360_day" => Calendar::Days360,
            _ => return None,
        })
    }

    /// The calendar's usual name in CF.
    pub fn name(self) -> &'static str {
        match self {
            Calendar::Standard => "standard",
            Calendar::ProlepticGregorian => "proleptic_gregorian",
            Calendar::Julian => "julian",
            Calendar::NoLeap => "noleap",
            Calendar::AllLeap => "all_leap",
            Calendar::Days360 => "360_day",
        }
    }

    /// Whether the calendar has dates that a timestamp cannot show, such as 30 February.
    pub fn has_odd_dates(self) -> bool {
        matches!(self, Calendar::Julian | Calendar::AllLeap | Calendar::Days360)
    }

    /// The year, month and day that lie some days after 1 January 1970.
    pub(super) fn date_of_day(self, days: i64) -> (i64, u8, u8) {
        let mean_year =
            if self == Calendar::Days360 { 360.0 } else { 365.0 + self.leap_years_before(400) as f64 / 400.0 };
        let has_begun = |year, month| self.days_since_1970(year, month, 1).is_some_and(|first| first <= days);
        let guess = 1970 + (days as f64 / mean_year).floor() as i64;
        let year = (guess - 2..=guess + 2).rev().find(|&year| has_begun(year, 1)).unwrap_or(guess);
        let month = (1..=12).rev().find(|&month| has_begun(year, month)).unwrap_or(1);
        let first = self.days_since_1970(year, month, 1).unwrap_or(days);
        (year, month, (days - first + 1) as u8)
    }

    /// Whether the time that lies some nanoseconds after the start of 1970 has the date that a timestamp shows for it.
    pub(super) fn is_gregorian_at(self, nanos: i128) -> bool {
        /// 15 October 1582.
        const REFORM_SECONDS: i128 = -12_219_292_800;
        self == Calendar::ProlepticGregorian || self == Calendar::Standard && nanos >= REFORM_SECONDS * 1_000_000_000
    }

    /// Whether the calendar counts the real world's days, so that NumPy and Arrow can hold its times.
    pub fn is_real(self) -> bool {
        matches!(self, Calendar::Standard | Calendar::ProlepticGregorian)
    }

    /// Whether times can be converted between the two calendars.
    pub fn has_days_of(self, other: Calendar) -> bool {
        self == other || self.is_real() && other.is_real()
    }

    /// How many of the years from 0 to just before `year` are leap years.
    fn leap_years_before(self, year: i64) -> i64 {
        let multiples = |of: i64| (year + of - 1).div_euclid(of);
        match self {
            Calendar::Standard | Calendar::ProlepticGregorian => multiples(4) - multiples(100) + multiples(400),
            Calendar::Julian => multiples(4),
            Calendar::AllLeap => year,
            Calendar::NoLeap | Calendar::Days360 => 0,
        }
    }

    fn month_length(self, year: i64, month: u8) -> i64 {
        match (self, month) {
            (Calendar::Days360, _) => 30,
            (_, 2) => 28 + self.leap_years_before(year + 1) - self.leap_years_before(year),
            _ => MONTH_LENGTHS[usize::from(month) - 1],
        }
    }

    fn days_since_year_0(self, year: i64, month: u8, day: u8) -> i64 {
        let year_length = if self == Calendar::Days360 { 360 } else { 365 };
        let earlier_months: i64 = (1..month).map(|month| self.month_length(year, month)).sum();
        year * year_length + self.leap_years_before(year) + earlier_months + i64::from(day) - 1
    }

    /// The days from 1 January 1970 to a date; `None` if the calendar lacks that date.
    pub fn days_since_1970(self, year: i64, month: u8, day: u8) -> Option<i64> {
        /// Julian year 0 begins this many days before the Gregorian one.
        const JULIAN_LEAD: i64 = 2;
        let is_before_reform = self == Calendar::Standard && (year, month, day) < (1582, 10, 15);
        let rule = if is_before_reform { Calendar::Julian } else { self };
        // The Julian calendar has no year 0: it goes from the year -1 to the year 1.
        let year = year + i64::from(year < 0 && rule == Calendar::Julian);
        if !(1..=12).contains(&month) || !(1..=rule.month_length(year, month)).contains(&day.into()) {
            return None;
        }
        let lead = if is_before_reform { JULIAN_LEAD } else { 0 };
        Some(rule.days_since_year_0(year, month, day) - lead - self.days_since_year_0(1970, 1, 1))
    }
}
