//! Writes a query's rows as an aligned table, CSV, JSON, Parquet or a Delta table.

use std::collections::HashSet;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};
use ndlake_core::{Error, Result};
use ndlake_datafusion::lake_error;
use ndlake_formats::TableWriter;
use ndlake_formats::internal::{inert, write_failure};

use crate::print::{output_failure, safe, safe_json, warn};

/// The most rows that an aligned table shows, since it needs them all in memory.
const MAX_TABLE_ROWS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns, for people to read
    Table,
    /// Comma-separated values with a header
    Csv,
    /// A JSON array with an object for each row
    Json,
    /// A Parquet file; needs -o
    Parquet,
    /// A plain Delta table in a new folder; needs -o
    Delta,
}

/// Whether a spreadsheet would see text in a column of this type. Nested values are written as text, too.
fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_nested() || matches!(other, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View),
    }
}

/// Turns the columns whose type is `wanted` into text, with `null` for a null. `escape` is applied to their other
/// values, and to the names of all columns.
fn as_text(
    batch: &RecordBatch,
    wanted: impl Fn(&DataType) -> bool,
    null: &str,
    escape: impl Fn(&str) -> String,
) -> Result<RecordBatch> {
    let options = FormatOptions::new().with_null("NULL");
    let mut columns: Vec<(String, ArrayRef)> = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let formatter = ArrayFormatter::try_new(column, &options).map_err(write_failure)?;
        let nulls = column.logical_nulls();
        let text_of = |row: usize| {
            let is_null = nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
            if is_null { null.to_owned() } else { escape(&formatter.value(row).to_string()) }
        };
        let converted: ArrayRef = if wanted(field.data_type()) {
            Arc::new(StringArray::from_iter_values((0..column.len()).map(text_of)))
        } else {
            column.clone()
        };
        columns.push((escape(field.name()), converted));
    }
    RecordBatch::try_from_iter(columns).map_err(write_failure)
}

/// Makes Arrow's JSON writer give NaN and infinities as strings. JSON has no such numbers, and null means missing.
#[derive(Debug)]
struct NonFiniteAsText;

impl arrow::json::EncoderFactory for NonFiniteAsText {
    fn make_default_encoder<'a>(
        &self,
        _: &'a Arc<Field>,
        array: &'a dyn arrow::array::Array,
        _: &'a arrow::json::EncoderOptions,
    ) -> Result<Option<arrow::json::writer::NullableEncoder<'a>>, arrow::error::ArrowError> {
        if !array.data_type().is_floating() {
            return Ok(None);
        }
        let encoder = FloatEncoder(ArrayFormatter::try_new(array, &FormatOptions::new())?);
        Ok(Some(arrow::json::writer::NullableEncoder::new(Box::new(encoder), array.nulls().cloned())))
    }
}

struct FloatEncoder<'a>(ArrayFormatter<'a>);

impl arrow::json::Encoder for FloatEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let text = self.0.value(row).to_string();
        // Only "NaN", "inf" and "-inf" end in these letters.
        let json = if text.ends_with(['N', 'f']) { format!("{text:?}") } else { text };
        out.extend(json.bytes());
    }
}

/// A batch as CSV, in which no text looks like a formula to a spreadsheet.
fn csv_text(batch: &RecordBatch, has_header: bool, is_terminal: bool) -> Result<Vec<u8>> {
    let escape = |text: &str| if is_terminal { safe(&inert(text)) } else { inert(text) };
    let escaped = as_text(batch, is_text, "", escape)?;

    let mut text = Vec::new();
    arrow::csv::WriterBuilder::new().with_header(has_header).build(&mut text).write(&escaped).map_err(write_failure)?;
    Ok(text)
}

/// The rows of [`Format::Table`], which are held until the widths of the columns are known.
struct AlignedTable {
    batches: Vec<RecordBatch>,
    /// Whether the rows come from `EXPLAIN`, whose line breaks are kept.
    is_plan: bool,
}

impl AlignedTable {
    /// Adds as many rows as [`MAX_TABLE_ROWS`] allows, and returns whether that was all of them.
    fn add(&mut self, batch: &RecordBatch) -> Result<bool> {
        let room = MAX_TABLE_ROWS - self.batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        let escape = |text: &str| {
            if self.is_plan { text.lines().map(safe).collect::<Vec<_>>().join("\n") } else { safe(text) }
        };
        let texts = as_text(&batch.slice(0, room.min(batch.num_rows())), |_| true, "NULL", escape)?;
        self.batches.push(texts);
        Ok(batch.num_rows() <= room)
    }
}

/// Writes the rows as CSV or JSON, a batch at a time, or else as an aligned table.
async fn write_text(
    mut rows: SendableRecordBatchStream,
    format: Format,
    out: &mut (dyn Write + Send),
    is_terminal: bool,
) -> Result<()> {
    // Nothing is printed before the first batch, so that an INSERT has run even if the output is closed.
    let first = rows.try_next().await.map_err(lake_error)?.unwrap_or_else(|| RecordBatch::new_empty(rows.schema()));
    let is_plan = rows.schema().fields().first().is_some_and(|field| field.name() == "plan_type");
    let mut table = AlignedTable { batches: Vec::new(), is_plan };
    let mut json = arrow::json::WriterBuilder::new()
        .with_explicit_nulls(true)
        .with_encoder_factory(Arc::new(NonFiniteAsText))
        .build::<_, arrow::json::writer::JsonArray>(Vec::new());

    let mut is_first = true;
    let mut next = Some(first);
    while let Some(batch) = next.filter(|batch| batch.num_columns() > 0) {
        match format {
            Format::Csv => out.write_all(&csv_text(&batch, is_first, is_terminal)?).map_err(output_failure)?,
            Format::Json => {
                json.write(&batch).map_err(write_failure)?;
                let text = safe_json(&String::from_utf8_lossy(&std::mem::take(json.get_mut())));
                out.write_all(text.as_bytes()).map_err(output_failure)?;
            }
            _ => {
                let has_all_rows = table.add(&batch)?;
                if !has_all_rows {
                    warn("warning", &format!("a table shows the first {MAX_TABLE_ROWS} rows; --format csv gives all"));
                    break;
                }
            }
        }
        is_first = false;
        next = rows.try_next().await.map_err(lake_error)?;
    }

    if format == Format::Json {
        json.finish().map_err(write_failure)?;
        writeln!(out, "{}", String::from_utf8_lossy(json.get_ref())).map_err(output_failure)?;
    } else if !table.batches.is_empty() {
        let text = arrow::util::pretty::pretty_format_batches(&table.batches).map_err(write_failure)?;
        writeln!(out, "{text}").map_err(output_failure)?;
    }
    out.flush().map_err(output_failure)
}

/// Writes the rows to a Parquet file or a Delta table.
async fn write_table(mut rows: SendableRecordBatchStream, mut writer: TableWriter) -> Result<()> {
    while let Some(batch) = rows.try_next().await.map_err(lake_error)? {
        writer.write(&batch)?;
    }
    writer.finish()
}

/// Makes repeated column names distinct, by appending the column's position. `SELECT *` of a join can repeat names.
fn with_distinct_names(rows: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let mut taken = HashSet::new();
    let mut fields = Vec::new();
    for (position, field) in rows.schema().fields().iter().enumerate() {
        let mut name = field.name().clone();
        while !taken.insert(name.clone()) {
            name = format!("{name}_{position}");
        }
        fields.push(Field::clone(field).with_name(name));
    }

    if rows.schema().fields().iter().map(|field| field.name()).eq(fields.iter().map(Field::name)) {
        return rows;
    }

    let schema = Arc::new(Schema::new(fields));
    Box::pin(RecordBatchStreamAdapter::new(
        schema.clone(),
        rows.map(move |batch| {
            let batch = batch?;
            let options =
                RecordBatchOptions::new().with_row_count(Some(batch.num_rows())).with_match_field_names(false);
            Ok(RecordBatch::try_new_with_options(schema.clone(), batch.columns().to_vec(), &options)?)
        }),
    ))
}

/// Writes to a new file or folder, or else as text to standard output.
pub async fn write(rows: SendableRecordBatchStream, format: Format, output: Option<&Path>) -> Result<()> {
    let rows = with_distinct_names(rows);
    let schema = rows.schema();
    match (format, output) {
        (_, None) => write_text(rows, format, &mut std::io::stdout(), std::io::stdout().is_terminal()).await,
        (Format::Parquet, Some(path)) => write_table(rows, TableWriter::parquet(schema, path)?).await,
        (Format::Delta, Some(path)) => write_table(rows, TableWriter::delta(schema, path)?).await,
        (_, Some(path)) => {
            let mut file = std::fs::File::create(path).map_err(|error| Error::io(path, &error))?;
            write_text(rows, format, &mut file, false).await
        }
    }
}
