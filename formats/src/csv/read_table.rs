//! A table of named columns in a text file, as people save one.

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

/// The number of a row's fields, without the empty ones at its end.
fn filled_width(row: &StringRecord) -> usize {
    row.len() - row.iter().rev().take_while(|field| field.is_empty()).count()
}

/// The spellings of a date that can be read in one way only.
const DATES: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%d %B %Y"];
const DAY_FIRST: [&str; 2] = ["%d/%m/%Y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 2] = ["%m/%d/%Y", "%m-%d-%Y"];

fn time(field: &str, spellings: &[&str]) -> Option<i64> {
    let has_year = |date: &&&str| !date.starts_with("%Y") || field.bytes().take(4).all(|byte| byte.is_ascii_digit());
    let local = spellings.iter().filter(has_year).find_map(|date| {
        let mut times = ["T%H:%M:%S%.f", " %H:%M:%S%.f", "T%H:%M", " %H:%M"].into_iter();
        let midnight = || NaiveDate::parse_from_str(field, date).ok()?.and_hms_opt(0, 0, 0);
        midnight()
            .or_else(|| times.find_map(|time| NaiveDateTime::parse_from_str(field, &format!("{date}{time}")).ok()))
    });
    // Two digits are no year.
    let local = local.filter(|_| field.as_bytes().windows(4).any(|digits| digits.iter().all(u8::is_ascii_digit)));
    local.map(|time| time.and_utc()).or_else(|| field.parse::<DateTime<Utc>>().ok()).map(|time| time.timestamp_micros())
}

fn all<T>(fields: &[&str], parse: impl Fn(&str) -> Option<T>) -> Option<Vec<Option<T>>> {
    fields.iter().map(|field| if is_missing(field) { Some(None) } else { parse(field).map(Some) }).collect()
}

/// Dates such as `03/02/2024` are read if some field shows whether the day or the month comes first.
fn times(fields: &[&str]) -> Option<Vec<Option<i64>>> {
    let read = |order: [&str; 2]| {
        let spellings = [&order[..], &DATES].concat();
        all(fields, |field| time(field, &spellings))
    };
    all(fields, |field| time(field, &DATES)).or_else(|| match (read(DAY_FIRST), read(MONTH_FIRST)) {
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

/// Whole numbers, numbers, booleans or times if all fields are, and else text.
fn column(name: &str, fields: &[&str], comma_is_decimal: bool) -> Result<ArrayRef> {
    // A code such as 00123 is no number.
    let is_number = |field: &str| !matches!(field.as_bytes(), [b'0', b'0'..=b'9', ..]) || field.contains(['.', ',']);
    let number =
        |field: &str| field.replace(',', ".").replace('\u{2212}', "-").parse::<f64>().ok().filter(|_| is_number(field));
    let truth = |field: &str| field.to_lowercase().parse::<bool>().ok();
    Ok(if let Some(wholes) = all(fields, |field| field.parse::<i64>().ok().filter(|_| is_number(field))) {
        Arc::new(Int64Array::from(wholes))
    } else if let Some(numbers) = all(fields, number)
        .filter(|_| !fields.iter().any(|field| field.len() > 18 && field.bytes().all(|byte| byte.is_ascii_digit())))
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
    } else if let Some(truths) = all(fields, truth) {
        Arc::new(BooleanArray::from(truths))
    } else if let Some(times) = times(fields) {
        Arc::new(TimestampMicrosecondArray::from(times))
    } else {
        Arc::new(StringArray::from_iter(fields.iter().map(|&field| Some(field).filter(|field| !field.is_empty()))))
    })
}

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
    // Excel's hint stands alone in the first line.
    let text = text.split_once('\n').filter(|(first, _)| first.starts_with("sep=")).map_or(&*text, |(_, rest)| rest);
    let delimiter = delimiter_of_table(text);
    let rows = rows(text, delimiter).collect::<Result<Vec<_>, _>>().map_err(Error::bad_file)?;
    let rows = Vec::from_iter(rows.iter().map(|row| (row, filled_width(row))));
    // A title has fewer fields than the header, also where a spreadsheet has padded it.
    let is_comment = |row: &StringRecord| row[0].starts_with("# ");
    let widest = rows.iter().filter(|row| !is_comment(row.0)).take(64).map(|row| row.1).max();
    let Some(start) = rows.iter().position(|(row, width)| Some(*width) == widest && !is_comment(row)) else {
        fail!(BadFile, "the file has no rows")
    };
    if let Some((row, _)) = rows[..start].iter().rfind(|(row, filled)| !is_comment(row) && 2 * filled > rows[start].1) {
        fail!(
            BadFile,
            "line {} has fewer fields than a row after it; if it is the header, name every column",
            row.position().map_or(0, |position| position.line())
        );
    }
    let (header, width) = &rows[start];
    let rows = &rows[start + 1..];
    if let Some((row, found)) = rows.iter().find(|(row, filled)| filled > width || row.len() < *width) {
        fail!(
            BadFile,
            "line {} has {} fields, and the header {width}",
            row.position().map_or(0, |position| position.line()),
            row.len().min(*found).max(1)
        );
    }
    let is_numeric = header.iter().take(*width).filter(|name| name.parse::<f64>().is_ok()).count() * 2 > *width;
    if is_numeric && (!has_years(header) || rows.iter().all(|(row, _)| has_years(row))) {
        fail!(BadFile, "the first row is mostly numbers; give the file a header");
    }
    let mut columns: Vec<(String, ArrayRef)> = Vec::new();
    for (index, name) in header.iter().take(*width).enumerate() {
        // SQL reads a name without quotes in lower case.
        let name = crate::common::spreadsheet::plain_name(name).to_lowercase();
        let name = if name.is_empty() || columns.iter().any(|known| known.0 == name) {
            format!("{name}_{index}")
        } else {
            name
        };
        let values = column(&name, &Vec::from_iter(rows.iter().map(|row| &row.0[index])), delimiter == b';')?;
        columns.push((name, values));
    }
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, values)| (name, values, true)))
        .map_err(Error::bad_file)
}
