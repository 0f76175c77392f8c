//! A CSV or TSV file as a table of named columns, each of which gets the narrowest type that holds its fields.

use std::io::Read;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use csv::StringRecord;
use ndlake_core::chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use ndlake_core::{Error, Options, Result, fail};

use crate::source::blob::Blob;
use crate::text::dialect::{delimiter_of_table, rows};
use crate::text::fields::is_missing;
use crate::text::lines::decoded;

struct Row<'a> {
    fields: &'a StringRecord,
    /// The number of fields, without the empty ones at the end.
    width: usize,
}

impl<'a> Row<'a> {
    fn new(fields: &'a StringRecord) -> Self {
        let padding = fields.iter().rev().take_while(|field| field.is_empty()).count();
        Row { fields, width: fields.len() - padding }
    }

    fn is_comment(&self) -> bool {
        self.fields[0].starts_with("# ")
    }

    fn line(&self) -> u64 {
        self.fields.position().map_or(0, |position| position.line())
    }
}

/// The spellings of a date that can be read in one way only.
const DATES: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%d %B %Y"];
const DAY_FIRST: [&str; 2] = ["%d/%m/%Y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 2] = ["%m/%d/%Y", "%m-%d-%Y"];

/// A date in one of the `spellings`, perhaps with a time of day, or an RFC 3339 time, in microseconds since 1970.
/// A time without a zone counts as UTC.
fn time(field: &str, spellings: &[&str]) -> Option<i64> {
    let begins_with_year = field.bytes().take(4).all(|byte| byte.is_ascii_digit());
    let mut possible = spellings.iter().filter(|date| begins_with_year || !date.starts_with("%Y"));
    let local = possible.find_map(|date| local_time(field, date));
    // A year must have four digits, so a date such as `01.02.03` is not read.
    let local = local.filter(|_| field.as_bytes().windows(4).any(|digits| digits.iter().all(u8::is_ascii_digit)));
    let utc = local.map(|time| time.and_utc()).or_else(|| field.parse::<DateTime<Utc>>().ok())?;
    Some(utc.timestamp_micros())
}

/// A date that is spelled as `date`, at midnight unless a time of day follows it.
fn local_time(field: &str, date: &str) -> Option<NaiveDateTime> {
    if let Ok(day) = NaiveDate::parse_from_str(field, date) {
        return day.and_hms_opt(0, 0, 0);
    }
    let times = ["T%H:%M:%S%.f", " %H:%M:%S%.f", "T%H:%M", " %H:%M"];
    times.into_iter().find_map(|time| NaiveDateTime::parse_from_str(field, &format!("{date}{time}")).ok())
}

/// The parsed fields, with `None` for each missing value; `None` altogether if any other field does not parse.
fn parse_all<T>(fields: &[&str], parse: impl Fn(&str) -> Option<T>) -> Option<Vec<Option<T>>> {
    fields.iter().map(|field| if is_missing(field) { Some(None) } else { parse(field).map(Some) }).collect()
}

/// The fields as times. Dates such as `03/02/2024` are read only if some field shows whether the day or the month comes
/// first, or if the order makes no difference.
fn times(fields: &[&str]) -> Option<Vec<Option<i64>>> {
    let read = |order: [&str; 2]| {
        let spellings = [&order[..], &DATES].concat();
        parse_all(fields, |field| time(field, &spellings))
    };
    parse_all(fields, |field| time(field, &DATES)).or_else(|| match (read(DAY_FIRST), read(MONTH_FIRST)) {
        (Some(day_first), Some(month_first)) => Some(day_first).filter(|times| *times == month_first),
        (day_first, month_first) => day_first.or(month_first),
    })
}

/// Whether the numbers in a row are years in order, as the header of a wide table has them.
fn has_years(row: &StringRecord) -> bool {
    let numbers = Vec::from_iter(row.iter().filter_map(|field| field.parse::<f64>().ok()));
    let is_year = |number: &f64| number.fract() == 0.0 && (1700.0..=2300.0).contains(number);
    numbers.iter().all(is_year) && (numbers.is_sorted_by(|a, b| a < b) || numbers.is_sorted_by(|a, b| a > b))
}

/// A column of whole numbers, floats, Booleans or times if all its fields are such, and else of text.
fn column(name: &str, fields: &[&str], comma_is_decimal: bool) -> Result<ArrayRef> {
    // A code such as 00123 is no number.
    let is_number = |field: &str| !matches!(field.as_bytes(), [b'0', b'0'..=b'9', ..]) || field.contains(['.', ',']);
    let number =
        |field: &str| field.replace(',', ".").replace('\u{2212}', "-").parse::<f64>().ok().filter(|_| is_number(field));
    let truth = |field: &str| field.to_lowercase().parse::<bool>().ok();
    // Floats would lose digits of a long identifier.
    let is_long_integer = |field: &&str| field.len() > 18 && field.bytes().all(|byte| byte.is_ascii_digit());

    Ok(if let Some(wholes) = parse_all(fields, |field| field.parse::<i64>().ok().filter(|_| is_number(field))) {
        Arc::new(Int64Array::from(wholes))
    } else if let Some(numbers) = parse_all(fields, number)
        && !fields.iter().any(is_long_integer)
    {
        let with_comma = Vec::from_iter(fields.iter().filter_map(|field| field.split_once(',')));
        let may_be_thousands = !comma_is_decimal && with_comma.iter().all(|(_, rest)| rest.len() == 3);
        if !with_comma.is_empty() && (may_be_thousands || fields.iter().any(|field| field.contains('.'))) {
            fail!(
                BadFile,
                "the commas in the column {name:?} could be decimal marks or separate thousands; save it with points and no separators"
            );
        }
        Arc::new(Float64Array::from(numbers))
    } else if let Some(truths) = parse_all(fields, truth) {
        Arc::new(BooleanArray::from(truths))
    } else if let Some(times) = times(fields) {
        Arc::new(TimestampMicrosecondArray::from(times))
    } else {
        Arc::new(StringArray::from_iter(fields.iter().map(|&field| Some(field).filter(|field| !field.is_empty()))))
    })
}

/// Reads the whole file into memory as one batch.
pub(crate) fn read(blob: &Blob, options: &Options) -> Result<RecordBatch> {
    if blob.len > options.memory_budget as u64 / 8 {
        fail!(
            Limit,
            "a CSV table is held in memory, and this one exceeds an eighth of the memory budget; give it as Parquet"
        );
    }

    let mut text = String::new();
    decoded(blob)
        .read_to_string(&mut text)
        .or_else(|error| fail!(BadFile, "cannot read it as text ({error}); save it as UTF-8"))?;
    // Excel's hint at the separator, such as `sep=;`, stands alone in the first line.
    let text = text.split_once('\n').filter(|(first, _)| first.starts_with("sep=")).map_or(&*text, |(_, rest)| rest);
    let delimiter = delimiter_of_table(text);
    let rows = rows(text, delimiter).collect::<Result<Vec<_>, _>>().map_err(Error::bad_file)?;
    let rows = Vec::from_iter(rows.iter().map(Row::new));

    let start = find_header(&rows)?;
    let header = &rows[start];
    let rows = &rows[start + 1..];
    check_rows(header, rows)?;

    let mut columns: Vec<(String, ArrayRef)> = Vec::new();
    for (index, name) in header.fields.iter().take(header.width).enumerate() {
        // SQL reads a name without quotes in lower case.
        let mut name = crate::common::spreadsheet::plain_name(name).to_lowercase();
        while name.is_empty() || columns.iter().any(|(taken, _)| *taken == name) {
            name = format!("{name}_{index}");
        }
        let fields = Vec::from_iter(rows.iter().map(|row| &row.fields[index]));
        let values = column(&name, &fields, delimiter == b';')?;
        columns.push((name, values));
    }
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, values)| (name, values, true)))
        .map_err(Error::bad_file)
}

/// The index of the header, which is the first of the widest rows near the top. A title before it has fewer fields,
/// also where a spreadsheet has padded it.
fn find_header(rows: &[Row<'_>]) -> Result<usize> {
    let widest = rows.iter().filter(|row| !row.is_comment()).take(64).map(|row| row.width).max();
    let Some(start) = rows.iter().position(|row| Some(row.width) == widest && !row.is_comment()) else {
        fail!(BadFile, "the file has no rows")
    };
    if let Some(row) = rows[..start].iter().rfind(|row| !row.is_comment() && 2 * row.width > rows[start].width) {
        fail!(
            BadFile,
            "line {} has fewer fields than a row after it; if it is the header, name every column",
            row.line()
        );
    }
    Ok(start)
}

/// Refuses rows that do not have the header's width, and a header that looks like a row of data.
fn check_rows(header: &Row<'_>, rows: &[Row<'_>]) -> Result<()> {
    let width = header.width;
    if let Some(row) = rows.iter().find(|row| row.width > width || row.fields.len() < width) {
        fail!(BadFile, "line {} has {} fields, and the header {width}", row.line(), row.width.max(1));
    }
    let numbers = header.fields.iter().take(width).filter(|name| name.parse::<f64>().is_ok()).count();
    if numbers * 2 > width && (!has_years(header.fields) || rows.iter().all(|row| has_years(row.fields))) {
        fail!(BadFile, "the first row is mostly numbers; give the file a header");
    }
    Ok(())
}
