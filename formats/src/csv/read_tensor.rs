//! CSV and its kin: a dense matrix, or a list of coordinates and values.

use ndlake_core::{Attributes, DType, Result, Scalar, Setting, fail};
use ndlake_dataset::{MAX_TABLE_LABEL_BYTES, TABLE_LABELS};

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

impl Table {
    fn records(&self) -> Records {
        let mut records = Records::new(&self.blob, &self.dialect);
        records.has_labels = self.has_labels;
        records
    }

    /// The most fields in a row, and whether every row begins with text.
    fn survey(&self) -> Result<(usize, bool)> {
        let mut width = 0;
        let mut begins_with_text = true;
        self.records().each(self.first, |row| {
            width = width.max(row.len());
            begins_with_text =
                begins_with_text && row.len() > 1 && row.value(0).is_err() && !is_malformed(row.field(0));
            Ok(())
        })?;
        Ok((width, begins_with_text))
    }

    /// The narrowest of bool, int64, uint64 and float64 for the fields in `columns`.
    fn infer_dtype(&self, columns: std::ops::Range<usize>) -> Result<DType> {
        let mut is_bool = true;
        let mut is_whole = true;
        let mut has_missing = false;
        let mut low = 0;
        let mut high = 0;
        self.records().each(self.first, |row| {
            for index in columns.clone().take_while(|&index| index < row.padded_len()) {
                is_bool &= row.field(index).starts_with(['t', 'T', 'f', 'F']);
                match row.value(index).map_err(|error| error.about(format_args!("column {}", index + 1)))? {
                    Scalar::Int(value) => (low, high) = (value.min(low), value.max(high)),
                    value => {
                        (is_whole, has_missing) =
                            (false, has_missing || value.to_f64().is_nan() && is_missing(row.field(index)))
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
        Ok([DType::Bool, DType::Int64, DType::UInt64][usize::from(!is_bool)..]
            .iter()
            .copied()
            .find(holds)
            .unwrap_or(DType::Float64))
    }

    fn list_of_cells(self, dtype: DType, rank: usize, base: u64) -> Result<InputTensor> {
        InputTensor::sparse(dtype, rank, None, move |out: &mut Batcher<'_>| {
            let mut point = vec![0; rank];
            let mut cell = Vec::new();
            self.records().each(self.first, |row| {
                // The value may be empty.
                if (row.len(), row.padded_len().min(rank + 1)) != (rank, rank + 1) {
                    row.expect(rank + 1)?;
                }
                row.point(base, None, &mut point)?;
                out.push(&point, encode(dtype, row.value(rank)?, &mut cell)?)
            })
        })
    }

    fn matrix(&self, dtype: DType, width: usize, header: Option<Vec<String>>) -> Result<Input> {
        let mut scratch = Scratch::new()?;
        let mut cells = Vec::new();
        let mut height = 0;
        let mut records = self.records();
        let mut labels = Vec::new();
        let mut label_bytes = 0;
        records.each(self.first, |row| {
            if let Some(line) = row.lines.gap.filter(|_| height > 0 || header.is_some()) {
                fail!(BadFile, "the row before it, line {line}, has only separators; write nan in a row of missing values, or else remove the line");
            }
            if !(row.len()..=row.padded_len()).contains(&width) { row.expect(width)?; }
            (0..width).try_for_each(|index| dtype.encode(row.value(index)?, &mut cells))?;
            (height, label_bytes) = (height + 1, label_bytes + row.label().len() + 3);
            labels.extend((self.has_labels && label_bytes <= MAX_TABLE_LABEL_BYTES).then(|| row.label().to_owned()));
            if cells.len() >= 1 << 20 { scratch.write(&std::mem::take(&mut cells)) } else { Ok(()) }
        })?;
        scratch.write(&cells)?;
        let mut input = Input::of(InputTensor::dense(
            None,
            RawArray::new(&scratch.finish(), 0, dtype, vec![height, width as u64])?,
        )?);
        let [rows_key, columns_key] = TABLE_LABELS;
        let mut attributes: Attributes =
            header.into_iter().map(|header| (columns_key.to_owned(), header.into())).collect();
        if self.has_labels && label_bytes <= MAX_TABLE_LABEL_BYTES {
            attributes.insert(rows_key.to_owned(), labels.into());
        } else if self.has_labels {
            input.warnings.push("skipped the first column, whose labels are too many for an attribute".to_owned());
        }
        input
            .warnings
            .extend(records.lines.gap.map(|line| format!("the empty rows from line {line} on were taken for padding")));
        input.warnings.extend(records.padded_comment.map(|line| {
            format!("line {line} was taken for a comment; if it is a row of missing values, write nan in it")
        }));
        input.tensors[0].options.attributes = Some(attributes).filter(|attributes| !attributes.is_empty());
        Ok(input)
    }
}

/// Whether it is a number with separators that cannot be read, and so no label.
fn is_malformed(field: &str) -> bool {
    field.trim_start_matches(['-', '+']).chars().all(|c| c.is_ascii_digit() || ",. '".contains(c))
        && field.matches('.').count() < 2
        || field.starts_with('#')
}

pub(crate) fn open(blob: &Blob, start: &[String], options: &ReadOptions) -> Result<Input> {
    let dialect = Dialect::of_numbers(start, options.decimal_comma, Tabs::Separate);
    let mut rows = Records::new(blob, &dialect);
    let found = rows.skip_titles()?;
    let numbers = Table { blob: blob.clone(), dialect: dialect.clone(), first: rows.lines.number, has_labels: false };
    let (mut width, begins_with_text) = match found {
        None => (0, true),
        Some(_) if rows.len() == rows.padded_len() && rows.value(0).is_ok() => (rows.len(), false),
        Some(_) => numbers.survey()?,
    };
    let found = if begins_with_text {
        // A label and a single number look like a title.
        rows = Table { has_labels: true, ..numbers }.records();
        let header = rows.skip_titles()?;
        rows.has_labels = false;
        header
    } else {
        found
    };
    let Some(mut header) = found else {
        fail!(BadFile, "the format is not recognised, and no line is a row of numbers")
    };
    if let Some(line) = rows.doubtful_header.filter(|_| value_column(&header).is_none()) {
        fail!(
            BadFile,
            "line {line} has both text and numbers; if it is a row, write only numbers, and if it is the header, remove the line above"
        );
    }
    let mut table = Table { blob: blob.clone(), dialect, first: rows.lines.number, has_labels: false };
    let comment = rows.comment_like_a_row();
    let is_header = |header: &[String]| (rows.len()..=rows.padded_len()).contains(&header.len());
    if options.header && !is_header(&header) {
        if let Some(line) = comment {
            fail!(
                BadFile,
                "line {line} begins like a comment, and has the table's columns; remove its # or % if it is the header or a row, and else the line"
            );
        }
        (header, table.first) = (rows.names(), table.first + 1);
    } else if rows.field(0).is_empty() && !is_header(&header) {
        fail!(needs Setting::Header,
            "line {} begins with an empty field; if it is a header, say so, and else write nan there",
            table.first
        );
    }
    if begins_with_text && !options.header && !is_header(&header) {
        fail!(needs Setting::Header,
            "line {} begins with text; if it is a header, say so, and else give the file one",
            table.first
        );
    }
    let has_text = begins_with_text || options.header && table.survey()?.1;
    if has_text || options.header {
        width = table.survey()?.0;
    }
    let value_at = value_column(&header).filter(|_| options.coordinates.is_none());
    if value_at == Some(width) && header.len() == width + 1 && rows.padded_len() > width {
        width += 1;
    }
    if value_at.is_some() && header.len() != width {
        fail!(BadFile, "line {} has {} fields, but the header has {}", table.first, rows.len(), header.len());
    } else if value_at.is_some_and(|column| column + 1 != width) {
        fail!(needs Setting::Coordinates, "a list of cells needs its value column last; to read a matrix, state that the table lists no coordinates");
    }
    let lists_cells = options.coordinates.unwrap_or(value_at.is_some());
    // A last column may have a name and no value.
    let mut header = Some(header).filter(|header| header.len() == width || header.len() > width && is_header(header));
    width = header.as_ref().map_or(width, Vec::len);
    // pandas writes its index as a first column without a name.
    table.has_labels =
        width > 1 && (has_text && !lists_cells || header.as_ref().is_some_and(|header| header[0].is_empty()));
    if table.has_labels {
        width -= 1;
        header.iter_mut().for_each(|header| drop(header.remove(0)));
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
