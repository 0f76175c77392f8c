//! Saving the rows of a table, such as the result of a query.

use std::path::Path;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use ndlake_core::Result;

use crate::common::feature::with_feature;
use crate::sink::rows::RowSink;

/// Writes rows as a Parquet file or as a plain Delta table. The output is complete only after [`TableWriter::finish`].
pub struct TableWriter(Box<dyn RowSink>);

impl TableWriter {
    /// Begins a Parquet file at `path`.
    pub fn parquet(schema: SchemaRef, path: &Path) -> Result<Self> {
        with_feature!("parquet", Ok(TableWriter(Box::new(crate::parquet::write::Rows::create(schema, path)?))))
    }

    /// Begins a Delta table in the new `folder`. Each column gets the nearest name and type that every reader of
    /// Delta tables takes.
    pub fn delta(schema: SchemaRef, folder: &Path) -> Result<Self> {
        with_feature!("delta", Ok(TableWriter(Box::new(crate::delta::write::NewTable::create(&schema, folder)?))))
    }

    /// Adds rows.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.0.write(batch)
    }

    /// Makes the output complete.
    pub fn finish(mut self) -> Result<()> {
        self.0.finish()
    }
}
