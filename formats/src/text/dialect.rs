//! Finding out how a text file separates its fields, and how it writes decimals.

use std::collections::HashMap;

use csv::{ReaderBuilder, StringRecord, Trim};

/// The separators, from the one that is likeliest to occur inside a field to the one that is least likely to.
const DELIMITERS: [u8; 4] = *b",\t|;";
/// How many rows of a table decide its separator.
const SAMPLED_ROWS: usize = 64;

/// What spreadsheets write in a cell whose formula has failed. These begin with `#`, but are no comments.
pub(super) const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"];

pub(crate) fn is_comment(line: &str) -> bool {
    let line = line.trim_start_matches([' ', '\t', '"']);
    line.starts_with(['#', '%']) && !SPREADSHEET_ERRORS.iter().any(|error| line.starts_with(error))
}

/// The rows of `text` that have a field that is not empty.
pub(crate) fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .delimiter(delimiter)
        .from_reader(text.as_bytes());
    reader.into_records().filter(|row| !row.as_ref().is_ok_and(|row| row.iter().all(str::is_empty)))
}

/// How many of the first rows `delimiter` cuts into their commonest number of fields, unless that number is one.
fn agreeing_rows(text: &str, delimiter: u8) -> Option<usize> {
    let mut rows_by_width = HashMap::<usize, usize>::new();
    for row in rows(text, delimiter).take(SAMPLED_ROWS).flatten() {
        *rows_by_width.entry(row.len()).or_default() += 1;
    }
    let (width, count) = rows_by_width.into_iter().max_by_key(|&(width, count)| (count, width))?;
    (width > 1).then_some(count)
}

/// The separator that makes the most even table of `text`, among those that are possible. Of two that do equally
/// well, it is the one that is less likely to occur inside a field.
fn find_delimiter(text: &str, is_possible: impl Fn(u8) -> bool) -> Option<u8> {
    let candidates = DELIMITERS.into_iter().filter(|&delimiter| is_possible(delimiter));
    let scored = candidates.filter_map(|delimiter| Some((delimiter, agreeing_rows(text, delimiter)?)));
    scored.max_by_key(|&(_, rows)| rows).map(|(delimiter, _)| delimiter)
}

/// The separator of a table whose fields may hold any text. A single column counts as separated by commas.
pub(crate) fn delimiter_of_table(text: &str) -> u8 {
    find_delimiter(text, |_| true).unwrap_or(b',')
}

/// What a tab between two numbers is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tabs {
    /// A tab is a separator, so two in a row enclose an empty field.
    Separate,
    /// The format has no empty fields, so a tab is like a space.
    AreSpace,
}

/// How a file of numbers separates fields and writes decimals.
#[derive(Clone)]
pub(crate) struct Dialect {
    /// `None` for runs of white space.
    pub delimiter: Option<u8>,
    pub comma_is_decimal: bool,
}

impl Dialect {
    /// Tells the dialect from a file's first lines, `start`. Of the last few that begin with a number, the widest
    /// decides, since earlier lines may be titles with any punctuation. `decimal_comma` says that the user has asked
    /// for that mark.
    pub fn of_numbers(start: &[String], decimal_comma: bool, tabs: Tabs) -> Dialect {
        let data = Vec::from_iter(start.iter().filter(|line| !is_comment(line) && begins_with_number(line)));
        let separators = |line: &&String| line.bytes().filter(|byte| DELIMITERS.contains(byte)).count();
        let widest = data.iter().copied().rev().take(8).max_by_key(separators);
        let line = widest.or(start.last()).map_or("", |line| line.trim());

        // Each quoted field is replaced, since it may hold any separator.
        let unquoted = Vec::from_iter(line.split('"').step_by(2)).join("0");
        let has_spaced_numbers = line.split('"').step_by(2).collect::<String>().split(',').any(has_inner_space);
        let comma_may_separate = !has_spaced_numbers && (!decimal_comma || line.contains('"'));
        let delimiter = find_delimiter(&unquoted, |delimiter| match delimiter {
            b'\t' => tabs == Tabs::Separate,
            b',' => comma_may_separate,
            _ => true,
        });

        let has_commas = data.iter().any(|line| line.contains(','));
        Dialect { delimiter, comma_is_decimal: decimal_comma || delimiter == Some(b';') && has_commas }
    }
}

fn begins_with_number(line: &str) -> bool {
    line.trim_start_matches([' ', '\t', '"', '-', '+', '.']).starts_with(|c: char| c.is_ascii_digit())
}

fn has_inner_space(field: &str) -> bool {
    field.trim().contains([' ', '\t'])
}
