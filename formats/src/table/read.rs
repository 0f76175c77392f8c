//! Telling a table's format, and reading it batch by batch.

use std::path::Path;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use ndlake_core::{Error, Fault, Files, Options, Result, fail};

use super::geojson;
use crate::columnar::read::Columnar;
use crate::common::feature::with_feature;
use crate::files::detect::{columnar_format, without_gzip};
use crate::files::opener::split;
use crate::files::pattern::refuse_unreachable;
use crate::source::blob::Blob;
use crate::source::input::guarded;

/// Where a table's rows come from.
enum Rows {
    /// Parquet or Arrow files with one schema.
    Columnar(&'static dyn Columnar, Vec<Blob>),
    /// A CSV or GeoJSON file, which has been read whole.
    Held(RecordBatch),
    #[cfg(feature = "delta")]
    Delta(crate::delta::read::Table),
}

/// A Parquet, Arrow, CSV or GeoJSON file, a folder of Parquet files, or a Delta table.
pub struct TableFile {
    location: String,
    schema: SchemaRef,
    estimated_rows: u64,
    rows: Rows,
}

/// Whether a file of a folder is part of its table. Paths that begin with `.` or `_` hold a writer's own notes.
fn is_parquet(path: &str) -> bool {
    path.to_lowercase().ends_with(".parquet") && !path.starts_with(['.', '_'])
}

impl TableFile {
    /// Reads the table's description. A CSV or GeoJSON file is read whole.
    pub fn open(location: &str, options: &Options) -> Result<Self> {
        Self::find(location, options).map_err(|error| error.about(location.escape_debug()))
    }

    fn find(location: &str, options: &Options) -> Result<Self> {
        let path = ndlake_core::local_path(location)?.map(|path| Path::new(".").join(path));
        let (folder, name) = split(path.as_deref().and_then(Path::to_str).unwrap_or(location));
        let files = Files::open(folder, options)?;
        match files.stamp(name) {
            Ok(_) if path.as_deref().is_some_and(Path::is_dir) => Self::of_folder(location, options),
            Ok(stamp) => Self::of_files(location, vec![Blob::stored(&files, name, stamp)], options),
            Err(Error::Storage { fault: Fault::NotFound, .. }) => Self::of_folder(location, options),
            Err(error) => Err(error),
        }
    }

    fn of_folder(location: &str, options: &Options) -> Result<Self> {
        let files = Files::open(location, options)?;
        let listing = files.list("")?;
        refuse_unreachable(listing.unreachable.iter().filter(|path| is_parquet(path)))?;
        let mut inside = listing.files;
        if inside.iter().any(|(path, _)| path.starts_with("_delta_log/")) {
            return with_feature!("delta", {
                let table = crate::delta::read::Table::open(&files)?;
                Ok(TableFile {
                    location: location.to_owned(),
                    schema: table.schema.clone(),
                    estimated_rows: inside.iter().map(|(_, stamp)| stamp.size / 8).sum(),
                    rows: Rows::Delta(table),
                })
            });
        }
        inside.retain(|(path, _)| is_parquet(path));
        if inside.iter().any(|(path, _)| path.contains('=')) {
            fail!(
                Unsupported,
                "the folder is partitioned, and its files lack those columns; give a Delta table or one file"
            );
        }
        inside.sort_by(|(a, _), (b, _)| a.cmp(b));
        let blobs = inside.into_iter().map(|(path, stamp)| Blob::stored(&files, &path, stamp));
        Self::of_files(location, blobs.collect(), options)
    }

    /// The table that the files make up. The first decides the format and the schema.
    fn of_files(location: &str, blobs: Vec<Blob>, options: &Options) -> Result<Self> {
        let location = location.to_owned();
        let Some(first) = blobs.first() else {
            fail!(Invalid, "there is no such file, Delta table or folder of Parquet files")
        };
        let Some(format) = columnar_format(&first.head(8)?)? else {
            let text = without_gzip(first)?;
            let batch: RecordBatch = if geojson::is_json(&text)? {
                geojson::read(&text, options)?
            } else {
                with_feature!("csv", crate::csv::read_table::read(&text, options))?
            };
            let estimated_rows = batch.num_rows() as u64;
            return Ok(TableFile { location, schema: batch.schema(), estimated_rows, rows: Rows::Held(batch) });
        };
        let mut estimated_rows = 0;
        for blob in &blobs {
            estimated_rows += guarded(blob, |blob| format.inspect(blob))?;
        }
        let schema = guarded(first, |blob| Ok(format.batches(blob)?.schema()))?;
        Ok(TableFile { location, schema, estimated_rows, rows: Rows::Columnar(format, blobs) })
    }

    /// The table's columns.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// About how many rows the table has.
    pub fn rows(&self) -> u64 {
        self.estimated_rows
    }

    /// Gives `sink` all rows.
    pub fn read(&self, sink: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut checked = |batch: RecordBatch| {
            let names = batch.schema_ref().fields().iter().map(|field| field.name());
            if !names.eq(self.schema.fields().iter().map(|field| field.name())) {
                fail!(BadFile, "its files have different columns");
            }
            sink(batch)
        };
        let result = match &self.rows {
            Rows::Held(batch) => checked(batch.clone()),
            #[cfg(feature = "delta")]
            Rows::Delta(table) => table.read(&mut checked),
            Rows::Columnar(format, blobs) => blobs.iter().try_for_each(|blob| {
                guarded(blob, |blob| {
                    for batch in format.batches(blob)? {
                        checked(batch.map_err(Error::bad_file)?)?;
                    }
                    Ok(())
                })
            }),
        };
        result.map_err(|error| error.about(self.location.escape_debug()))
    }
}
