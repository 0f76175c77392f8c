//! Writing Parquet: a slice as a list of cells, or the rows of any table.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use ndlake_core::{DenseSource, Error, Kind, Result, Slice};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::WriterProperties;

use crate::columnar::read::{DIMS_KEY, SHAPE_KEY, column_names};
use crate::sink::cells::{dim_names, listed};
use crate::sink::rows::{RowSink, write_failure};

/// A column of indices for each of `index_columns`, and a column of values. The metadata has the shape and the
/// dimension names of the slice.
fn cell_schema(slice: &Slice, index_columns: &[String]) -> Schema {
    let dtype = slice.dtype();
    let mut fields = Vec::from_iter(index_columns.iter().map(|name| Field::new(name, DataType::Int64, false)));
    let is_nullable = dtype.kind() == Kind::Time;
    fields.push(Field::new("value", dtype.arrow_type(), is_nullable));

    let metadata = [
        (SHAPE_KEY.to_owned(), format!("{:?}", slice.shape())),
        (DIMS_KEY.to_owned(), serde_json::json!(dim_names(slice)).to_string()),
    ];
    Schema::new(fields).with_metadata(metadata.into())
}

/// Neighbouring cells have close indices, so the index columns are stored as differences.
fn cell_properties(index_columns: &[String]) -> WriterProperties {
    let mut properties = WriterProperties::builder();
    for name in index_columns {
        properties = properties
            .set_column_dictionary_enabled(name.as_str().into(), false)
            .set_column_encoding(name.as_str().into(), Encoding::DELTA_BINARY_PACKED);
    }
    properties.set_compression(Compression::ZSTD(ZstdLevel::default())).build()
}

/// Writes a slice as a list of cells, with a column of indices for each axis, and one of values.
pub(crate) fn write(slice: &Slice, file: impl std::io::Write + Send, path: &Path) -> Result<()> {
    let dtype = slice.dtype();
    let dims = column_names(&dim_names(slice));
    let failed = |error| Error::io(path, &std::io::Error::other(error));
    let schema = Arc::new(cell_schema(slice, &dims));
    let mut writer = ArrowWriter::try_new(file, schema.clone(), Some(cell_properties(&dims))).map_err(failed)?;

    listed(slice, &mut |cells| {
        let indices = |axis: usize| {
            Arc::new(Int64Array::from_iter_values(cells.iter().map(|(point, _)| point[axis] as i64))) as ArrayRef
        };
        let values = dtype.to_arrow(cells.values().to_vec())?;
        let columns = (0..dims.len()).map(indices).chain([values]).collect();
        let batch = RecordBatch::try_new(schema.clone(), columns).map_err(Error::invalid)?;
        writer.write(&batch).map_err(failed)
    })?;
    writer.close().map_err(failed)?;
    Ok(())
}

/// A Parquet file that takes the rows of a table.
pub(crate) struct Rows {
    schema: SchemaRef,
    writer: ArrowWriter<File>,
}

impl Rows {
    pub fn create(schema: SchemaRef, path: &Path) -> Result<Self> {
        let file = File::create(path).map_err(|error| Error::io(path, &error))?;
        let properties = WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build();
        let writer = ArrowWriter::try_new(file, schema.clone(), Some(properties)).map_err(write_failure)?;
        Ok(Rows { schema, writer })
    }
}

impl RowSink for Rows {
    /// Casts each column to the type that it has in the file.
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut columns = Vec::new();
        for (column, field) in batch.columns().iter().zip(self.schema.fields()) {
            columns.push(arrow::compute::cast(column, field.data_type()).map_err(write_failure)?);
        }
        let batch = RecordBatch::try_new(self.schema.clone(), columns).map_err(write_failure)?;
        self.writer.write(&batch).map_err(write_failure)
    }

    fn finish(&mut self) -> Result<()> {
        self.writer.finish().map_err(write_failure)?;
        Ok(())
    }
}
