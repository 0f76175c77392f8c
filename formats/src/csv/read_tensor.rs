//! A CSV or TSV file as one tensor: a dense matrix, or a list of cells with their coordinates and values.
//!
//! *Titles* are the lines of text before the numbers, and the last of them may be the *header*, which names the
//! columns. A *label* is text in a row's first field, which names the row. *Padding* is the empty fields at the end of
//! a row. A row *fits* a width if it has that many fields, with or without some of its padding. A *gap* is a skipped
//! line that has only separators.

use ndlake_core::{Attributes, DType, Result, Scalar, Setting, fail};
use ndlake_dataset::internal::{MAX_TABLE_LABEL_BYTES, TABLE_LABELS};

use crate::source::blob::{Blob, Scratch};
use crate::source::input::{Batcher, Input, InputTensor, ReadOptions};
use crate::source::raw::RawArray;
use crate::text::dialect::{Dialect, Tabs};
use crate::text::fields::{Records, encode, is_missing, value_column};

/// Where a file's rows of numbers are.
#[derive(Clone)]
struct Table {
    blob: Blob,
    dialect: Dialect,
    /// The line of the first row.
    first: u64,
    has_labels: bool,
}

/// What the rows of a table have in common.
struct Survey {
    /// The most fields in a row, without padding.
    width: usize,
    /// Whether the first field of every row is text.
    begins_with_text: bool,
}

impl Table {
    fn records(&self) -> Records {
        let mut records = Records::new(&self.blob, &self.dialect);
        records.has_labels = self.has_labels;
        records
    }

    /// Reads all rows to find the table's width, and whether it may have labels.
    fn survey(&self) -> Result<Survey> {
        let mut width = 0;
        let mut begins_with_text = true;
        self.records().for_each_row(self.first, |row| {
            width = width.max(row.len());
            begins_with_text =
                begins_with_text && row.len() > 1 && row.value(0).is_err() && !is_malformed(row.field(0));
            Ok(())
        })?;
        Ok(Survey { width, begins_with_text })
    }

    /// The narrowest of bool, int64, uint64 and float64 for the fields in `columns`.
    fn infer_dtype(&self, columns: std::ops::Range<usize>) -> Result<DType> {
        let mut is_bool = true;
        let mut is_whole = true;
        let mut has_missing = false;
        let mut low = 0;
        let mut high = 0;
        self.records().for_each_row(self.first, |row| {
            for index in columns.clone().take_while(|&index| index < row.padded_len()) {
                is_bool &= row.field(index).starts_with(['t', 'T', 'f', 'F']);
                match row.value(index).map_err(|error| error.about(format_args!("column {}", index + 1)))? {
                    Scalar::Int(value) => {
                        low = value.min(low);
                        high = value.max(high);
                    }
                    value => {
                        is_whole = false;
                        has_missing = has_missing || value.to_f64().is_nan() && is_missing(row.field(index));
                    }
                }
            }
            Ok(())
        })?;

        if has_missing && high.max(low.saturating_neg()) > 1 << 53 {
            fail!(needs Setting::Dtype,
                "missing values need floats, which cannot hold its large integers; fill them in, or ask for the dtype float64"
            );
        }
        let holds = |dtype: &DType| {
            is_whole && [low, high].iter().all(|&value| dtype.encode(Scalar::Int(value), &mut Vec::new()).is_ok())
        };
        let candidates: &[DType] =
            if is_bool { &[DType::Bool, DType::Int64, DType::UInt64] } else { &[DType::Int64, DType::UInt64] };
        Ok(candidates.iter().copied().find(holds).unwrap_or(DType::Float64))
    }

    /// The rows as a sparse tensor. Each has `rank` coordinates, which count from `base`, and then a value.
    fn list_of_cells(self, dtype: DType, rank: usize, base: u64) -> Result<InputTensor> {
        InputTensor::sparse(dtype, rank, None, move |out: &mut Batcher<'_>| {
            let mut point = vec![0; rank];
            let mut cell = Vec::new();
            self.records().for_each_row(self.first, |row| {
                let has_empty_value = row.len() == rank && row.padded_len() > rank;
                if !has_empty_value {
                    row.check_len(rank + 1)?;
                }
                row.point(base, None, &mut point)?;
                out.push(&point, encode(dtype, row.value(rank)?, &mut cell)?)
            })
        })
    }

    /// Copies the rows to a temporary file as a dense matrix. The header and the labels become its attributes.
    fn matrix(&self, dtype: DType, width: usize, header: Option<Vec<String>>) -> Result<Input> {
        let mut scratch = Scratch::new()?;
        let mut cells = Vec::new();
        let mut height = 0;
        let mut records = self.records();
        let mut labels = Vec::new();
        let mut label_bytes = 0;
        records.for_each_row(self.first, |row| {
            if let Some(line) = row.lines.gap.filter(|_| height > 0 || header.is_some()) {
                fail!(BadFile, "the row before it, line {line}, has only separators; write nan in a row of missing values, or else remove the line");
            }
            if !row.fits(width) {
                row.check_len(width)?;
            }
            for index in 0..width {
                dtype.encode(row.value(index)?, &mut cells)?;
            }
            height += 1;
            // In JSON, each label also takes two quotes and a comma.
            label_bytes += row.label().len() + 3;
            if self.has_labels && label_bytes <= MAX_TABLE_LABEL_BYTES {
                labels.push(row.label().to_owned());
            }
            if cells.len() >= 1 << 20 {
                scratch.write(&std::mem::take(&mut cells))?;
            }
            Ok(())
        })?;
        scratch.write(&cells)?;
        let array = RawArray::new(&scratch.finish(), 0, dtype, vec![height, width as u64])?;
        let mut input = Input::of(InputTensor::dense(None, array)?);

        let [rows_key, columns_key] = TABLE_LABELS;
        let mut attributes = Attributes::new();
        if let Some(header) = header {
            attributes.insert(columns_key.to_owned(), header.into());
        }
        if self.has_labels && label_bytes <= MAX_TABLE_LABEL_BYTES {
            attributes.insert(rows_key.to_owned(), labels.into());
        } else if self.has_labels {
            input.warnings.push("skipped the first column, whose labels are too many for an attribute".to_owned());
        }
        warn_of_skipped_lines(&records, &mut input.warnings);
        input.tensors[0].options.attributes = Some(attributes).filter(|attributes| !attributes.is_empty());
        Ok(input)
    }
}

/// Warns of the lines that `records`, which is at its end, has skipped though they may be rows of missing values.
fn warn_of_skipped_lines(records: &Records, warnings: &mut Vec<String>) {
    if let Some(line) = records.lines.gap {
        warnings.push(format!("the empty rows from line {line} on were taken for padding"));
    }
    if let Some(line) = records.padded_comment {
        warnings
            .push(format!("line {line} was taken for a comment; if it is a row of missing values, write nan in it"));
    }
}

/// Whether a field that is no number is a badly written one, such as `1 000` or `#REF!`, and so no label.
fn is_malformed(field: &str) -> bool {
    let is_digits = field.trim_start_matches(['-', '+']).chars().all(|c| c.is_ascii_digit() || ",. '".contains(c));
    is_digits && field.matches('.').count() < 2 || field.starts_with('#')
}

/// Where the titles of a file end.
struct Beginning {
    /// Stands at the first row of numbers.
    row: Records,
    /// The fields of the title that may be the header. Empty if there is none.
    header: Vec<String>,
    survey: Survey,
}

impl Beginning {
    fn find(blob: &Blob, dialect: &Dialect) -> Result<Beginning> {
        let mut row = Records::new(blob, dialect);
        let mut header = row.skip_titles()?;
        let table = Table { blob: blob.clone(), dialect: dialect.clone(), first: row.lines.number, has_labels: false };
        let survey = if header.is_none() {
            Survey { width: 0, begins_with_text: true }
        } else if row.len() == row.padded_len() && row.value(0).is_ok() {
            Survey { width: row.len(), begins_with_text: false }
        } else {
            table.survey()?
        };
        if survey.begins_with_text {
            // A row of a label and a single number looks like a title, so look again without the first column.
            row = Table { has_labels: true, ..table }.records();
            header = row.skip_titles()?;
            row.has_labels = false;
        }

        let Some(header) = header else {
            fail!(BadFile, "the format is not recognised, and no line is a row of numbers")
        };
        if let Some(line) = row.doubtful_header.filter(|_| value_column(&header).is_none()) {
            fail!(
                BadFile,
                "line {line} has both text and numbers; if it is a row, write only numbers, and if it is the header, remove the line above"
            );
        }
        Ok(Beginning { row, header, survey })
    }

    /// Takes the first row for the header if the user says that there is one and no title fits. Refuses a first row
    /// that may or may not be a header. Returns the line from which on the rows are data.
    fn settle_header(&mut self, is_header_stated: bool) -> Result<u64> {
        let first = self.row.lines.number;
        if self.row.fits(self.header.len()) {
            return Ok(first);
        }
        if is_header_stated {
            if let Some(line) = self.row.comment_like_a_row() {
                fail!(
                    BadFile,
                    "line {line} begins like a comment, and has the table's columns; remove its # or % if it is the header or a row, and else the line"
                );
            }
            self.header = self.row.names();
            return Ok(first + 1);
        }
        if self.row.field(0).is_empty() {
            fail!(needs Setting::Header,
                "line {first} begins with an empty field; if it is a header, say so, and else write nan there"
            );
        }
        if self.survey.begins_with_text {
            fail!(needs Setting::Header,
                "line {first} begins with text; if it is a header, say so, and else give the file one"
            );
        }
        Ok(first)
    }
}

/// Reads the file as one tensor without a name. `start` is the file's first lines.
pub(crate) fn open(blob: &Blob, start: &[String], options: &ReadOptions) -> Result<Input> {
    let dialect = Dialect::of_numbers(start, options.decimal_comma, Tabs::Separate);
    let mut beginning = Beginning::find(blob, &dialect)?;
    let first = beginning.settle_header(options.header)?;
    let Beginning { row, header, survey } = beginning;
    let mut table = Table { blob: blob.clone(), dialect, first, has_labels: false };

    let has_text = survey.begins_with_text || options.header && table.survey()?.begins_with_text;
    let mut width = if has_text || options.header { table.survey()?.width } else { survey.width };

    // Unless the user says what the table is, a column called `value` makes it a list of cells.
    let value_at = value_column(&header).filter(|_| options.coordinates.is_none());
    if value_at == Some(width) && header.len() == width + 1 && row.padded_len() > width {
        // The value is an empty field, which was taken for padding.
        width += 1;
    }
    if value_at.is_some() && header.len() != width {
        fail!(BadFile, "line {} has {} fields, but the header has {}", table.first, row.len(), header.len());
    } else if value_at.is_some_and(|column| column + 1 != width) {
        fail!(needs Setting::Coordinates, "a list of cells needs its value column last; to read a matrix, state that the table lists no coordinates");
    }
    let lists_cells = options.coordinates.unwrap_or(value_at.is_some());

    // A last column may have a name and no value.
    let header_fits = header.len() == width || header.len() > width && row.fits(header.len());
    let mut header = header_fits.then_some(header);
    width = header.as_ref().map_or(width, Vec::len);
    // pandas writes its index as a first column without a name.
    table.has_labels =
        width > 1 && (has_text && !lists_cells || header.as_ref().is_some_and(|header| header[0].is_empty()));
    if table.has_labels {
        width -= 1;
        if let Some(header) = &mut header {
            header.remove(0);
        }
    }

    let rank = if lists_cells { width.saturating_sub(1) } else { 0 };
    let dtype = options.dtype.map_or_else(|| table.infer_dtype(rank..width), Ok)?;
    if rank == 0 {
        return table.matrix(dtype, width, header);
    }
    let mut tensor = table.list_of_cells(dtype, rank, options.index_base.unwrap_or(0))?;
    tensor.options.dims = header.map(|header| header[..rank].to_vec()).filter(|dims| !dims.contains(&String::new()));
    Ok(Input::of(tensor))
}
