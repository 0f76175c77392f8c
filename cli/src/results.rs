//! A query's rows as a table, CSV, JSON, Parquet or a Delta table.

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
use ndlake_formats::{TableWriter, inert, write_failure};

use crate::print::{output_failure, safe, safe_json, warn};

/// A table needs all its rows in memory to align them.
const MAX_TABLE_ROWS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
    Parquet,
    /// A plain Delta table in a new folder
    Delta,
}

/// Whether a spreadsheet would see text in it. Nested values are written as text, too.
fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_nested() || matches!(other, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View),
    }
}

/// The columns that pass `wanted` as text.
fn as_text(
    batch: &RecordBatch,
    wanted: impl Fn(&DataType) -> bool,
    null: &str,
    edit: impl Fn(&str) -> String,
) -> Result<RecordBatch> {
    let convert = |(field, column): (&Arc<Field>, &ArrayRef)| {
        let formatter =
            ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL")).map_err(write_failure)?;
        let nulls = column.logical_nulls();
        let texts = || {
            Arc::new(StringArray::from_iter_values((0..column.len()).map(|row| {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    null.to_owned()
                } else {
                    edit(&formatter.value(row).to_string())
                }
            }))) as ArrayRef
        };
        Ok((edit(field.name()), if wanted(field.data_type()) { texts() } else { column.clone() }))
    };
    RecordBatch::try_from_iter(
        batch.schema_ref().fields().iter().zip(batch.columns()).map(convert).collect::<Result<Vec<_>>>()?,
    )
    .map_err(write_failure)
}

/// JSON has no NaN or infinity, and null would be another value.
#[derive(Debug)]
struct NonFiniteAsText;

impl arrow::json::EncoderFactory for NonFiniteAsText {
    fn make_default_encoder<'a>(
        &self,
        _: &'a Arc<Field>,
        array: &'a dyn arrow::array::Array,
        _: &'a arrow::json::EncoderOptions,
    ) -> Result<Option<arrow::json::writer::NullableEncoder<'a>>, arrow::error::ArrowError> {
        struct Floats<'a>(ArrayFormatter<'a>);
        impl arrow::json::Encoder for Floats<'_> {
            fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
                let text = self.0.value(row).to_string();
                out.extend(if text.ends_with(['N', 'f']) { format!("{text:?}") } else { text }.bytes());
            }
        }
        let encoder = || {
            Ok(arrow::json::writer::NullableEncoder::new(
                Box::new(Floats(ArrayFormatter::try_new(array, &FormatOptions::new())?)),
                array.nulls().cloned(),
            ))
        };
        array.data_type().is_floating().then(encoder).transpose()
    }
}

async fn write_text(
    mut rows: SendableRecordBatchStream,
    format: Format,
    out: &mut (dyn Write + Send),
    is_terminal: bool,
) -> Result<()> {
    // Nothing is printed before the first batch, so that an INSERT has run even if the output is closed.
    let first = rows.try_next().await.map_err(lake_error)?.unwrap_or_else(|| RecordBatch::new_empty(rows.schema()));
    let mut held = Vec::new();
    let mut count = 0;
    let mut batch = Some(first);
    let is_plan = rows.schema().fields().first().is_some_and(|field| field.name() == "plan_type");
    let mut json = arrow::json::WriterBuilder::new()
        .with_explicit_nulls(true)
        .with_encoder_factory(Arc::new(NonFiniteAsText))
        .build::<_, arrow::json::writer::JsonArray>(Vec::new());
    while let Some(current) = batch.filter(|batch| batch.num_columns() > 0) {
        let mut text = Vec::new();
        match format {
            Format::Csv => arrow::csv::WriterBuilder::new()
                .with_header(count == 0)
                .build(&mut text)
                .write(&as_text(
                    &current,
                    is_text,
                    "",
                    |text| if is_terminal { safe(&inert(text)) } else { inert(text) },
                )?)
                .map_err(write_failure)?,
            Format::Json => json
                .write(&current)
                .map(|()| text = safe_json(&String::from_utf8_lossy(&std::mem::take(json.get_mut()))).into_bytes())
                .map_err(write_failure)?,
            _ => {
                let room = MAX_TABLE_ROWS - held.iter().map(RecordBatch::num_rows).sum::<usize>();
                let edit = |text: &str| {
                    if is_plan { text.lines().map(safe).collect::<Vec<_>>().join("\n") } else { safe(text) }
                };
                held.push(as_text(&current.slice(0, room.min(current.num_rows())), |_| true, "NULL", edit)?);
                if current.num_rows() > room {
                    warn("warning", &format!("a table shows the first {MAX_TABLE_ROWS} rows; --format csv gives all"));
                    break;
                }
            }
        }
        out.write_all(&text).map_err(output_failure)?;
        (count, batch) = (count + 1, rows.try_next().await.map_err(lake_error)?);
    }
    match format {
        Format::Json => json
            .finish()
            .map_err(write_failure)
            .and_then(|()| writeln!(out, "{}", String::from_utf8_lossy(json.get_ref())).map_err(output_failure)),
        _ if held.is_empty() => Ok(()),
        _ => writeln!(out, "{}", arrow::util::pretty::pretty_format_batches(&held).map_err(write_failure)?)
            .map_err(output_failure),
    }?;
    out.flush().map_err(output_failure)
}

async fn write_table(mut rows: SendableRecordBatchStream, mut writer: TableWriter) -> Result<()> {
    while let Some(batch) = rows.try_next().await.map_err(lake_error)? {
        writer.write(&batch)?;
    }
    writer.finish()
}

/// Gives a repeated column name, as `SELECT *` of a join has, its position as a suffix.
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
            write_text(rows, format, &mut std::fs::File::create(path).map_err(|error| Error::io(path, &error))?, false)
                .await
        }
    }
}
