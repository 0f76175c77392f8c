//! Parts of dates: `year(time)` and its like, and their counterparts for the calendars of climate models.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int32Array, StringArray};
use arrow::compute::DatePart;
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use ndlake_compute::converted;
use ndlake_core::fail;
use ndlake_dataset::{Calendar, Date};

use crate::error::{LakeResult, external};

struct NamedPart {
    /// The name of the SQL function that gives the part.
    name: &'static str,
    /// The part's name in `date_part`.
    in_date_part: &'static str,
    part: DatePart,
}

const PARTS: [NamedPart; 10] = [
    NamedPart { name: "year", in_date_part: "year", part: DatePart::Year },
    NamedPart { name: "quarter", in_date_part: "quarter", part: DatePart::Quarter },
    NamedPart { name: "month", in_date_part: "month", part: DatePart::Month },
    NamedPart { name: "week", in_date_part: "week", part: DatePart::Week },
    NamedPart { name: "day", in_date_part: "day", part: DatePart::Day },
    NamedPart { name: "dayofyear", in_date_part: "doy", part: DatePart::DayOfYear },
    NamedPart { name: "dayofweek", in_date_part: "dow", part: DatePart::DayOfWeekSunday0 },
    NamedPart { name: "hour", in_date_part: "hour", part: DatePart::Hour },
    NamedPart { name: "minute", in_date_part: "minute", part: DatePart::Minute },
    NamedPart { name: "second", in_date_part: "second", part: DatePart::Second },
];

/// The usual name of a part of a date, from that of its function or any that `date_part` takes.
pub(crate) fn part_named(name: &str) -> Option<&'static str> {
    let name = name.trim_matches(['\'', '"']).to_lowercase();
    let singular = name.strip_suffix('s').unwrap_or(&name);
    PARTS.iter().find(|part| part.name == singular || part.in_date_part == singular).map(|part| part.in_date_part)
}

/// A function such as `year`, for dates of the usual calendar.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Part {
    /// The part's place in [`PARTS`].
    number: usize,
    signature: Signature,
}

pub(super) fn named() -> impl Iterator<Item = ScalarUDF> {
    let parts =
        (0..PARTS.len()).map(|number| Part { number, signature: Signature::any(1, Volatility::Immutable) }.into());
    parts.chain([datafusion::functions::datetime::to_char().as_ref().clone().with_aliases(["strftime"])])
}

impl ScalarUDFImpl for Part {
    fn name(&self) -> &str {
        PARTS[self.number].name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match &types[0] {
            own if own.is_temporal() || own.is_string() || own.is_null() => Ok(DataType::Int32),
            own => datafusion::common::plan_err!(
                "{} takes a date, and not {own}; a tensor's own table has indices, and its group's has dates",
                self.name()
            ),
        }
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let mut dates = args.args[0].to_array(args.number_rows)?;
        if !dates.data_type().is_temporal() {
            dates = converted(&dates, &DataType::Timestamp(TimeUnit::Microsecond, None)).map_err(external)?;
        }
        Ok(arrow::compute::date_part(&dates, PARTS[self.number].part)?.into())
    }
}

/// What to make of a date of a model's calendar.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum DateOperation {
    /// Gives one part of the date, as `date_part` does.
    Part(&'static str),
    /// Truncates the date as `date_trunc` does, but gives text.
    Truncate(&'static str),
    /// Gives the date's full text, which sorts where it belongs among the calendar's dates even if the calendar lacks
    /// it.
    Spell,
}

/// A function of dates, given as text or as timestamps, that knows their calendar.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct InCalendar {
    calendar: Calendar,
    pub operation: DateOperation,
    signature: Signature,
}

impl InCalendar {
    pub fn new(calendar: Calendar, operation: DateOperation) -> Self {
        InCalendar { calendar, operation, signature: Signature::any(1, Volatility::Immutable) }
    }

    fn parse(&self, text: &str) -> LakeResult<Date> {
        match Date::parse(text, self.calendar).or_else(|| Date::parse(text, Calendar::AllLeap)) {
            Some(date) => Ok(date),
            None => fail!(Query, "{text:?} is no date of the {} calendar", self.calendar.name()),
        }
    }

    fn refuse<T>(&self, part: &str) -> LakeResult<T> {
        fail!(Query, "a date of the {} calendar has no {part}", self.calendar.name())
    }

    fn part(&self, date: Date, part: &str) -> LakeResult<i32> {
        let seconds = date.clock / 1_000_000_000;
        Ok(match part {
            "year" => date.year,
            "quarter" => (i64::from(date.month) + 2) / 3,
            "month" => date.month.into(),
            "day" => date.day.into(),
            "doy" if let Some(day) = date.day_of_year(self.calendar) => day,
            "hour" => seconds / 3600,
            "minute" => seconds / 60 % 60,
            "second" => seconds % 60,
            other => return self.refuse(other),
        } as i32)
    }

    fn truncated(&self, date: Date, part: &str) -> LakeResult<Date> {
        let midnight = Date { clock: 0, ..date };
        let whole = |seconds: i64| Date { clock: date.clock - date.clock % (seconds * 1_000_000_000), ..date };
        Ok(match part {
            "year" => Date { month: 1, day: 1, ..midnight },
            "quarter" => Date { month: (date.month - 1) / 3 * 3 + 1, day: 1, ..midnight },
            "month" => Date { day: 1, ..midnight },
            "day" => midnight,
            "hour" => whole(3600),
            "minute" => whole(60),
            "second" => whole(1),
            other => return self.refuse(other),
        })
    }

    pub fn apply(&self, dates: &ArrayRef) -> LakeResult<ArrayRef> {
        let texts = converted(dates, &DataType::Utf8)?;
        let dates = texts.as_string::<i32>().iter().map(|text| text.map(|text| self.parse(text)).transpose());
        let dates = dates.collect::<LakeResult<Vec<_>>>()?.into_iter();
        Ok(match self.operation {
            DateOperation::Part(part) => {
                let number = |date: Date| self.part(date, part);
                Arc::new(dates.map(|date| date.map(number).transpose()).collect::<LakeResult<Int32Array>>()?)
            }
            DateOperation::Truncate(part) => {
                let text = |date: Date| self.truncated(date, part).map(|date| date.to_string());
                Arc::new(dates.map(|date| date.map(text).transpose()).collect::<LakeResult<StringArray>>()?)
            }
            DateOperation::Spell => Arc::new(StringArray::from_iter(dates.map(|date| Some(date?.to_string())))),
        })
    }
}

impl ScalarUDFImpl for InCalendar {
    fn name(&self) -> &str {
        match self.operation {
            DateOperation::Part(_) => "calendar_part",
            DateOperation::Truncate(_) => "calendar_trunc",
            DateOperation::Spell => "calendar_date",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(if let DateOperation::Part(_) = self.operation { DataType::Int32 } else { DataType::Utf8 })
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(self.apply(&args.args[0].to_array(args.number_rows)?).map_err(external)?.into())
    }
}
