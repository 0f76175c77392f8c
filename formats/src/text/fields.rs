//! Lines as fields, and fields as numbers.

use std::cell::Cell;
use std::ops::Range;

use ndlake_core::{DType, Result, Scalar, Setting, fail};

use super::dialect::{Dialect, SPREADSHEET_ERRORS, is_comment};
use super::lines::Lines;
use crate::source::blob::Blob;

/// Which decimal marks a file has used so far.
#[derive(Clone)]
struct Marks {
    comma_is_decimal: Cell<bool>,
    point_is_decimal: Cell<bool>,
}

/// As R, pandas, SQL and spreadsheets write it.
pub(crate) fn is_missing(field: &str) -> bool {
    ["", "NA", "N/A", "#N/A", "#NA", "<NA>", "null", "None"].iter().any(|word| field.eq_ignore_ascii_case(word))
}

/// Where a header of several columns has the one called `value`.
pub(crate) fn value_column(header: &[String]) -> Option<usize> {
    header.iter().rposition(|name| header.len() > 1 && name.eq_ignore_ascii_case("value"))
}

/// The fields of one line, without their quotes.
struct Tokens {
    /// `None` for runs of white space, which CSV does not know.
    reader: Option<csv_core::Reader>,
    text: String,
    ends: Vec<usize>,
    fields: Vec<Range<usize>>,
    /// The number of fields with the empty ones at the end.
    padded_len: usize,
}

impl Tokens {
    fn new(dialect: &Dialect) -> Self {
        let reader = dialect.delimiter.map(|delimiter| csv_core::ReaderBuilder::new().delimiter(delimiter).build());
        Tokens { reader, text: String::new(), ends: Vec::new(), fields: Vec::new(), padded_len: 0 }
    }

    fn split(&mut self, line: &str) {
        let mut bytes = std::mem::take(&mut self.text).into_bytes();
        self.fields.clear();
        if let Some(reader) = &mut self.reader {
            // Nothing grows, and there is at most a field for each byte. No input then means the end of the record.
            bytes.resize(line.len() + 1, 0);
            self.ends.resize(line.len() + 2, 0);
            reader.reset();
            let (_, _, len, count) = reader.read_record(line.as_bytes(), &mut bytes, &mut self.ends);
            let (_, _, _, last) = reader.read_record(&[], &mut bytes[len..], &mut self.ends[count..]);
            bytes.truncate(len);
            let ends = self.ends[..count + last].iter();
            self.fields.extend(ends.scan(0, |start, &end| Some(std::mem::replace(start, end)..end)));
        } else {
            bytes.clear();
            bytes.extend_from_slice(line.as_bytes());
            let mut is_quoted = false;
            let words = line.as_bytes().split(|&byte| {
                is_quoted ^= byte == b'"';
                !is_quoted && matches!(byte, b' ' | b'\t')
            });
            let ranges = words.scan(0, |start, word| {
                *start += word.len() + 1;
                Some(*start - word.len() - 1..*start - 1)
            });
            self.fields.extend(ranges.filter(|range| !range.is_empty()));
        }
        // Only ASCII bytes were dropped.
        self.text = String::from_utf8(bytes).unwrap_or_default();
        self.padded_len = self.fields.len();
        // Spreadsheets pad rows with empty fields.
        while self.fields.pop_if(|field| clean(&self.text[field.clone()]).is_empty()).is_some() {}
    }
}

impl Marks {
    fn number(&self, field: &str) -> Result<Scalar> {
        if let Ok(whole) = field.parse::<i128>() {
            return Ok(if whole == 0 && field.starts_with('-') { Scalar::Float(-0.0) } else { Scalar::Int(whole) });
        }
        let has_comma = field.contains(',');
        let has_point = field.contains('.');
        let plain = || field.replace(',', ".").replace(['D', 'd'], "e").replace('\u{2212}', "-");
        let value = match field.parse::<f64>().or_else(|_| plain().parse()) {
            Ok(value) => value,
            Err(_) if field.eq_ignore_ascii_case("true") || field.eq_ignore_ascii_case("false") => {
                return Ok(Scalar::Int((field.len() == 4).into()));
            }
            Err(_) if field.is_empty() => fail!(BadFile, "a field is empty; write nan or 0 there"),
            Err(_) => fail!(BadFile, "{:?} is not a number", field.chars().take(40).collect::<String>()),
        };
        let may_be_thousands =
            |(whole, rest): (&str, &str)| rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0');
        if has_comma
            && !self.comma_is_decimal.replace(true)
            && field.trim_start_matches(['-', '+']).split_once(',').is_some_and(may_be_thousands)
        {
            self.comma_is_decimal.set(false);
            fail!(needs Setting::DecimalComma,
                "{field:?} could have a decimal comma or a thousands separator; state that commas are decimal marks, or remove the separators"
            );
        }
        self.point_is_decimal.set(self.point_is_decimal.get() || has_point);
        if self.comma_is_decimal.get() && self.point_is_decimal.get() {
            fail!(
                BadFile,
                "{field:?}: the file has both commas and points in its numbers; remove the thousands separators"
            );
        }
        Ok(Scalar::Float(value))
    }
}

fn clean(field: &str) -> &str {
    let is_bare = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_digit);
    if is_bare(field.as_bytes().first()) && is_bare(field.as_bytes().last()) {
        field
    } else {
        field.trim().trim_matches('"').trim()
    }
}

/// The lines of a file that are not comments, as fields.
pub(crate) struct Records {
    pub lines: Lines,
    marks: Marks,
    tokens: Tokens,
    /// Whether each row begins with a label, which is not counted among its fields.
    pub has_labels: bool,
    /// The number of fields in the last line that had no comment mark.
    width: Option<usize>,
    /// The last comment before any such line, and its number.
    opening_comment: (String, u64),
    /// The last line that was skipped as a comment, though it may be a label and a row of missing values.
    pub padded_comment: Option<u64>,
    /// The line of the header, if it has a number and stands under a line as wide, and so may be a row with a typo.
    pub doubtful_header: Option<u64>,
}

impl Records {
    pub fn new(blob: &Blob, dialect: &Dialect) -> Self {
        let marks = Marks { comma_is_decimal: dialect.comma_is_decimal.into(), point_is_decimal: false.into() };
        let tokens = Tokens::new(dialect);
        Records {
            lines: Lines::new(blob),
            marks,
            tokens,
            has_labels: false,
            width: None,
            opening_comment: Default::default(),
            padded_comment: None,
            doubtful_header: None,
        }
    }

    pub fn advance(&mut self) -> Result<bool> {
        while self.lines.advance()? {
            let is_marked = is_comment(self.lines.line());
            if is_marked && self.width.is_none() {
                self.opening_comment = (self.lines.line().to_owned(), self.lines.number);
                continue;
            } else if is_marked && !self.has_labels {
                continue;
            }
            self.tokens.split(self.lines.line());
            if !is_marked && !self.tokens.fields.is_empty() {
                self.width = Some(self.tokens.padded_len);
                return Ok(true);
            }
            if is_marked && self.is_labelled_row() {
                return Ok(true);
            }
            if is_marked && self.len() == 0 && self.width == Some(self.tokens.padded_len) {
                self.padded_comment = Some(self.lines.number);
            }
        }
        Ok(false)
    }

    /// The fields of the line that are numbers, or say that one is missing.
    fn numbers_in_row(&self) -> usize {
        let is_number =
            |field: &str| self.marks.clone().number(field).is_ok() || !field.is_empty() && is_missing(field);
        (0..self.len()).filter(|&index| is_number(self.field(index))).count()
    }

    /// Whether a line with a comment mark is a row whose label begins so, such as `% change` or `#2 store`.
    fn is_labelled_row(&self) -> bool {
        let fits = self.width.is_some_and(|width| (self.tokens.fields.len()..=self.tokens.padded_len).contains(&width));
        // Between spaces, a sentence may well have as many words as the table has columns.
        let needed = if self.tokens.reader.is_some() { 1 } else { self.len().max(1) };
        fits && self.numbers_in_row() >= needed
    }

    /// The comment just before the current row, which is the first, if it names each column, as in `#id,a,b`.
    fn commented_header(&mut self) -> Vec<String> {
        let width = self.tokens.padded_len;
        self.tokens.split(&self.opening_comment.0);
        let is_header = self.tokens.reader.is_some() && self.tokens.padded_len == width && self.numbers_in_row() == 0;
        let header = if is_header { self.names() } else { Vec::new() };
        self.tokens.split(self.lines.line());
        header
    }

    /// The number of the line just before the current row, if that is a comment with as many fields.
    pub fn comment_like_a_row(&mut self) -> Option<u64> {
        let width = self.tokens.padded_len;
        let (comment, line) = &self.opening_comment;
        let unmarked = comment.trim_start_matches([' ', '#', '%']);
        self.tokens.split(if self.tokens.reader.is_some() { comment } else { unmarked });
        let is_alike = self.tokens.fields.len() == width && line + 1 == self.lines.number;
        self.tokens.split(self.lines.line());
        is_alike.then_some(self.opening_comment.1)
    }

    /// Moves to the next row that is mostly numbers, and returns the fields of the row before it.
    /// A row with a typo is thus an error later, and not a title.
    pub fn skip_titles(&mut self) -> Result<Option<Vec<String>>> {
        let mut before = Vec::new();
        while self.advance()? {
            let looks_numeric = |index: &usize| {
                let field = self.field(*index);
                self.marks.clone().number(field).is_ok()
                    || !field.is_empty() && is_missing(field)
                    || SPREADSHEET_ERRORS.contains(&field)
                    || field.trim_start_matches(['-', '+', '.']).starts_with(|c: char| c.is_ascii_digit())
            };
            let numeric = (0..self.len()).filter(looks_numeric).count();
            let filled = (0..self.len()).filter(|&index| !self.field(index).is_empty()).count();
            let is_header = self.field(self.len().saturating_sub(1)).eq_ignore_ascii_case("value");
            if !is_header && (2 * numeric > filled || 2 * numeric == filled && looks_numeric(&0)) {
                return Ok(Some(if before.is_empty() && self.has_labels { self.commented_header() } else { before }));
            }
            let row = self.names();
            // A row of units may follow the header of a list of cells.
            if value_column(&row).is_some() || value_column(&before).is_none() {
                // Two fields are more likely a key and its value.
                let is_doubtful = self.tokens.reader.is_some()
                    && row.len() > 2
                    && row.len() == before.len()
                    && self.numbers_in_row() > 0;
                self.doubtful_header = is_doubtful.then_some(self.lines.number);
                before = row;
            }
        }
        Ok(None)
    }

    /// Gives `visit` each row from line `first` on, adding the line's number to its errors.
    pub fn each(&mut self, first: u64, mut visit: impl FnMut(&Records) -> Result<()>) -> Result<()> {
        while self.advance()? {
            if self.lines.number >= first {
                visit(self).map_err(|error| self.lines.locate(error))?;
            }
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.tokens.fields.len().saturating_sub(self.has_labels.into())
    }

    pub fn padded_len(&self) -> usize {
        self.tokens.padded_len.saturating_sub(self.has_labels.into())
    }

    pub fn label(&self) -> &str {
        self.tokens.fields.first().map_or("", |field| clean(&self.tokens.text[field.clone()]))
    }

    /// A cell of a matrix, in which a missing value is NaN.
    pub fn value(&self, index: usize) -> Result<Scalar> {
        self.number(index)
            .or_else(|error| if is_missing(self.field(index)) { Ok(Scalar::Float(f64::NAN)) } else { Err(error) })
    }

    /// The row as the names of columns.
    pub fn names(&self) -> Vec<String> {
        let name = |field: &Range<usize>| {
            let text = &self.tokens.text[field.clone()];
            // The tokenizer has removed the quotes, unless they follow a space.
            crate::common::spreadsheet::plain_name(if self.tokens.reader.is_some() && !text.starts_with(' ') {
                text.trim_end()
            } else {
                clean(text)
            })
            .to_owned()
        };
        self.tokens.fields.iter().map(name).collect()
    }

    pub fn field(&self, index: usize) -> &str {
        self.tokens
            .fields
            .get(index + usize::from(self.has_labels))
            .map_or("", |field| clean(&self.tokens.text[field.clone()]))
    }

    pub fn expect(&self, count: usize) -> Result<()> {
        if self.len() != count {
            fail!(BadFile, "expected {count} fields, found {}", self.len());
        }
        Ok(())
    }

    pub fn number(&self, index: usize) -> Result<Scalar> {
        self.marks.number(self.field(index))
    }

    /// A coordinate or a size.
    pub fn whole(&self, index: usize) -> Result<u64> {
        let exact = || {
            Some(self.number(index).ok()?.to_f64())
                .filter(|value| value.fract() == 0.0 && (0.0..9e15).contains(value))
                .map(|value| value as u64)
        };
        match self.field(index).parse::<u64>().ok().or_else(exact).filter(|&value| value <= i64::MAX as u64) {
            Some(value) => Ok(value),
            None => fail!(
                BadFile,
                "{:?} is not a whole number from 0 to 2^63 - 1",
                self.field(index).chars().take(40).collect::<String>()
            ),
        }
    }

    pub fn wholes(&self) -> Result<Vec<u64>> {
        (0..self.len()).map(|index| self.whole(index)).collect::<Result<_>>().map_err(|error| self.lines.locate(error))
    }

    /// Sets `point` from the first fields, which count from `base` and lie inside `shape`.
    pub fn point(&self, base: u64, shape: Option<&[u64]>, point: &mut [u64]) -> Result<()> {
        for (axis, at) in point.iter_mut().enumerate() {
            match (self.whole(axis)?.checked_sub(base), shape) {
                (None, _) => {
                    fail!(needs Setting::IndexBase, "an index is 0, but indices count from 1; if they count from 0, state that index base")
                }
                (Some(index), Some(shape)) if index >= shape[axis] => {
                    fail!(BadFile, "index {} is outside the shape {shape:?}", index + base)
                }
                (Some(index), _) => *at = index,
            }
        }
        Ok(())
    }
}

/// Replaces `cell` by the bytes of `value`.
pub(crate) fn encode(dtype: DType, value: Scalar, cell: &mut Vec<u8>) -> Result<&[u8]> {
    cell.clear();
    dtype.encode(value, cell).map(|()| &cell[..])
}
