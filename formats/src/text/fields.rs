//! Lines as fields, and fields as numbers.
//!
//! *Padding* is the empty fields at the end of a line, which spreadsheets add. A *label* is text in a row's first
//! field, which names the row. *Titles* are the lines of text before the first row of numbers, and one of them may be
//! the *header*, which names the columns. A *comment mark* is a `#` or `%` at the start of a line.

use std::cell::Cell;
use std::ops::Range;

use ndlake_core::{DType, Result, Scalar, Setting, fail};

use super::dialect::{Dialect, SPREADSHEET_ERRORS, is_comment};
use super::lines::Lines;
use crate::common::spreadsheet::plain_name;
use crate::source::blob::Blob;

/// Which decimal marks a file has used so far.
#[derive(Clone)]
struct DecimalMarks {
    comma_is_decimal: Cell<bool>,
    point_is_decimal: Cell<bool>,
}

/// Whether `field` stands for a missing value, as R, pandas, SQL and spreadsheets write one.
pub(crate) fn is_missing(field: &str) -> bool {
    ["", "NA", "N/A", "#N/A", "#NA", "<NA>", "null", "None"].iter().any(|word| field.eq_ignore_ascii_case(word))
}

/// The index of the last column called `value`, if the header has several columns.
pub(crate) fn value_column(header: &[String]) -> Option<usize> {
    header.iter().rposition(|name| header.len() > 1 && name.eq_ignore_ascii_case("value"))
}

/// The fields of one line, without their quotes.
struct Tokens {
    /// `None` if runs of white space separate the fields, which the CSV reader cannot do.
    reader: Option<csv_core::Reader>,
    text: String,
    /// A buffer in which `reader` puts the end of each field.
    ends: Vec<usize>,
    /// Where each field is in `text`, without the padding.
    fields: Vec<Range<usize>>,
    /// The number of fields with the padding.
    padded_len: usize,
}

impl Tokens {
    fn new(dialect: &Dialect) -> Self {
        let reader = dialect.delimiter.map(|delimiter| csv_core::ReaderBuilder::new().delimiter(delimiter).build());
        Tokens { reader, text: String::new(), ends: Vec::new(), fields: Vec::new(), padded_len: 0 }
    }

    /// Whether a delimiter separates the fields, and not white space.
    fn is_delimited(&self) -> bool {
        self.reader.is_some()
    }

    /// Replaces the fields by those of `line`.
    fn split(&mut self, line: &str) {
        let mut bytes = std::mem::take(&mut self.text).into_bytes();
        self.fields.clear();
        if let Some(reader) = &mut self.reader {
            // Unquoting never makes a line longer, and there is at most one field for each byte.
            bytes.resize(line.len() + 1, 0);
            self.ends.resize(line.len() + 2, 0);
            reader.reset();
            let (_, _, len, count) = reader.read_record(line.as_bytes(), &mut bytes, &mut self.ends);
            // Empty input tells the reader that the record ends.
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

        // The text is still UTF-8, since only ASCII bytes were dropped.
        self.text = String::from_utf8(bytes).unwrap_or_default();
        self.padded_len = self.fields.len();
        // Spreadsheets pad rows with empty fields.
        while self.fields.pop_if(|field| clean(&self.text[field.clone()]).is_empty()).is_some() {}
    }
}

impl DecimalMarks {
    /// Parses a number or a Boolean, and notes its decimal mark. Fortran's exponent `D` and the Unicode minus are
    /// allowed.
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
                return Ok(Scalar::Int(field.eq_ignore_ascii_case("true").into()));
            }
            Err(_) if field.is_empty() => fail!(BadFile, "a field is empty; write nan or 0 there"),
            Err(_) => fail!(BadFile, "{:?} is not a number", field.chars().take(40).collect::<String>()),
        };

        let may_be_thousands =
            |(whole, rest): (&str, &str)| rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0');
        if has_comma && !self.comma_is_decimal.get() {
            if field.trim_start_matches(['-', '+']).split_once(',').is_some_and(may_be_thousands) {
                fail!(needs Setting::DecimalComma,
                    "{field:?} could have a decimal comma or a thousands separator; state that commas are decimal marks, or remove the separators"
                );
            }
            self.comma_is_decimal.set(true);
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

/// A field without the white space and quotes around it.
fn clean(field: &str) -> &str {
    let is_bare = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_digit);
    if is_bare(field.as_bytes().first()) && is_bare(field.as_bytes().last()) {
        field
    } else {
        field.trim().trim_matches('"').trim()
    }
}

/// A cursor over the rows of a file, which are its lines that are no comments. It gives the fields of the current row.
pub(crate) struct Records {
    pub lines: Lines,
    marks: DecimalMarks,
    tokens: Tokens,
    /// Whether each row begins with a label, which is not counted among its fields.
    pub has_labels: bool,
    /// The number of fields in the last line that had no comment mark.
    width: Option<usize>,
    /// The last comment before the first row.
    opening_comment: String,
    /// The number of the line of `opening_comment`.
    opening_comment_line: u64,
    /// The last line that was skipped as a comment, though it may be a label and a row of missing values.
    pub padded_comment: Option<u64>,
    /// The line of the header, if the header holds a number and stands under a line as wide. It may then be a row with
    /// a typo.
    pub doubtful_header: Option<u64>,
}

impl Records {
    pub fn new(blob: &Blob, dialect: &Dialect) -> Self {
        let marks = DecimalMarks { comma_is_decimal: dialect.comma_is_decimal.into(), point_is_decimal: false.into() };
        let tokens = Tokens::new(dialect);
        Records {
            lines: Lines::new(blob),
            marks,
            tokens,
            has_labels: false,
            width: None,
            opening_comment: String::new(),
            opening_comment_line: 0,
            padded_comment: None,
            doubtful_header: None,
        }
    }

    /// Moves to the next row, and returns false at the end of the file.
    pub fn advance(&mut self) -> Result<bool> {
        while self.lines.advance()? {
            let is_marked = is_comment(self.lines.line());
            if is_marked && self.width.is_none() {
                self.opening_comment = self.lines.line().to_owned();
                self.opening_comment_line = self.lines.number;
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

    /// How many fields of the row are numbers, or say that one is missing.
    fn numbers_in_row(&self) -> usize {
        (0..self.len()).filter(|&index| self.is_number(self.field(index))).count()
    }

    /// Whether `field` is a number or a word for a missing one. Asking does not commit the file to a decimal mark.
    fn is_number(&self, field: &str) -> bool {
        self.marks.clone().number(field).is_ok() || !field.is_empty() && is_missing(field)
    }

    /// Whether a line with a comment mark is a row whose label begins so, such as `% change` or `#2 store`.
    fn is_labelled_row(&self) -> bool {
        let fits = self.width.is_some_and(|width| (self.tokens.fields.len()..=self.tokens.padded_len).contains(&width));
        // Between spaces, a sentence may well have as many words as the table has columns.
        let needed = if self.tokens.is_delimited() { 1 } else { self.len().max(1) };
        fits && self.numbers_in_row() >= needed
    }

    /// Lets `inspect` see the opening comment as if it were the current row. `without_mark` leaves out its comment mark.
    fn inspect_opening_comment<T>(&mut self, without_mark: bool, inspect: impl FnOnce(&Records) -> T) -> T {
        let comment = self.opening_comment.as_str();
        self.tokens.split(if without_mark { comment.trim_start_matches([' ', '#', '%']) } else { comment });
        let result = inspect(self);
        self.tokens.split(self.lines.line());
        result
    }

    /// The fields of the opening comment if it names each column of the current row, as in `#id,a,b`, and else none.
    fn commented_header(&mut self) -> Vec<String> {
        let width = self.tokens.padded_len;
        self.inspect_opening_comment(false, |comment| {
            let is_header =
                comment.tokens.is_delimited() && comment.tokens.padded_len == width && comment.numbers_in_row() == 0;
            if is_header { comment.names() } else { Vec::new() }
        })
    }

    /// The line of the opening comment, if it stands right above the current row and has as many fields.
    pub fn comment_like_a_row(&mut self) -> Option<u64> {
        let width = self.tokens.padded_len;
        // Between spaces, the comment mark would count as a field.
        let without_mark = !self.tokens.is_delimited();
        let comment_width = self.inspect_opening_comment(without_mark, |comment| comment.tokens.fields.len());
        let is_alike = comment_width == width && self.opening_comment_line + 1 == self.lines.number;
        is_alike.then_some(self.opening_comment_line)
    }

    /// Moves to the next row that is mostly numbers, and returns the fields of the title that may be its header; `None`
    /// if there is no such row. A row with one typo is thus an error later, and not a title.
    pub fn skip_titles(&mut self) -> Result<Option<Vec<String>>> {
        let mut before = Vec::new();
        while self.advance()? {
            let looks_numeric = |index: &usize| {
                let field = self.field(*index);
                self.is_number(field)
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
                let is_doubtful = self.tokens.is_delimited()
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
    pub fn for_each_row(&mut self, first: u64, mut visit: impl FnMut(&Records) -> Result<()>) -> Result<()> {
        while self.advance()? {
            if self.lines.number >= first {
                visit(self).map_err(|error| self.lines.locate(error))?;
            }
        }
        Ok(())
    }

    /// The number of fields in the row, without the label and the padding.
    pub fn len(&self) -> usize {
        self.tokens.fields.len().saturating_sub(self.has_labels.into())
    }

    /// The number of fields in the row, without the label but with the padding.
    pub fn padded_len(&self) -> usize {
        self.tokens.padded_len.saturating_sub(self.has_labels.into())
    }

    /// Whether the row has `width` fields, if some of its padding may count as empty fields.
    pub fn fits(&self, width: usize) -> bool {
        (self.len()..=self.padded_len()).contains(&width)
    }

    pub fn label(&self) -> &str {
        self.tokens.fields.first().map_or("", |field| clean(&self.tokens.text[field.clone()]))
    }

    /// A field as a cell of a matrix, in which a missing value is NaN.
    pub fn value(&self, index: usize) -> Result<Scalar> {
        self.number(index)
            .or_else(|error| if is_missing(self.field(index)) { Ok(Scalar::Float(f64::NAN)) } else { Err(error) })
    }

    /// The row as the names of columns.
    pub fn names(&self) -> Vec<String> {
        let name = |field: &Range<usize>| {
            let text = &self.tokens.text[field.clone()];
            // The tokenizer has removed the quotes, unless they follow a space.
            let is_unquoted = self.tokens.is_delimited() && !text.starts_with(' ');
            plain_name(if is_unquoted { text.trim_end() } else { clean(text) }).to_owned()
        };
        self.tokens.fields.iter().map(name).collect()
    }

    /// The text of a field, counting from after the label. A field beyond the end of the row is empty.
    pub fn field(&self, index: usize) -> &str {
        self.tokens
            .fields
            .get(index + usize::from(self.has_labels))
            .map_or("", |field| clean(&self.tokens.text[field.clone()]))
    }

    /// Refuses a row that does not have `count` fields.
    pub fn check_len(&self, count: usize) -> Result<()> {
        if self.len() != count {
            fail!(BadFile, "expected {count} fields, found {}", self.len());
        }
        Ok(())
    }

    pub fn number(&self, index: usize) -> Result<Scalar> {
        self.marks.number(self.field(index))
    }

    /// A field as a coordinate or a size. It may be written as a float, such as `3.0`.
    pub fn whole_number(&self, index: usize) -> Result<u64> {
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

    /// All fields as coordinates or sizes. An error names the line.
    pub fn whole_numbers(&self) -> Result<Vec<u64>> {
        (0..self.len())
            .map(|index| self.whole_number(index))
            .collect::<Result<_>>()
            .map_err(|error| self.lines.locate(error))
    }

    /// Sets `point` from the first fields, which count from `base` and lie inside `shape`.
    pub fn point(&self, base: u64, shape: Option<&[u64]>, point: &mut [u64]) -> Result<()> {
        for (axis, at) in point.iter_mut().enumerate() {
            match (self.whole_number(axis)?.checked_sub(base), shape) {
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
    dtype.encode(value, cell)?;
    Ok(&cell[..])
}
