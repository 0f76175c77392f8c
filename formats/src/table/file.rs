//! Telling a table's format, and reading it batch by batch.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use ndlake_core::{Error, Fault, Files, Options, Result, fail};
use parquet::file::metadata::ParquetMetaDataReader;

use super::{csv, delta};
use crate::blob::{Blob, Scratch};
use crate::columnar::batches;
use crate::input::{guarded, invalid};
use crate::pattern::refuse_unreachable;

enum Rows {
    /// Parquet or Arrow files with one schema.
    Columnar(Vec<Blob>),
    Held(RecordBatch),
    Delta(delta::Table),
}

/// A Parquet, Arrow or CSV file, a folder of Parquet files, or a Delta table.
pub struct TableFile {
    location: String,
    schema: SchemaRef,
    count: u64,
    rows: Rows,
}

fn is_parquet(path: &str) -> bool {
    path.to_lowercase().ends_with(".parquet") && !path.starts_with(['.', '_'])
}

impl TableFile {
    /// Reads its description, and a CSV file whole.
    pub fn open(location: &str, options: &Options) -> Result<Self> {
        let (schema, count, rows) =
            Self::find(location, options).map_err(|error| error.about(location.escape_debug()))?;
        Ok(TableFile { location: location.to_owned(), schema, count, rows })
    }

    fn find(location: &str, options: &Options) -> Result<(SchemaRef, u64, Rows)> {
        let path = ndlake_core::local_path(location)?.map(|path| std::path::Path::new(".").join(path));
        let (folder, name) = crate::detect::split(path.as_deref().and_then(|path| path.to_str()).unwrap_or(location));
        let files = Files::open(folder, options)?;
        let blobs = match files.stamp(name) {
            Ok(stamp) if !path.as_ref().is_some_and(|path| path.is_dir()) => vec![Blob::stored(&files, name, stamp)],
            Err(error) if !matches!(error, Error::Storage { fault: Fault::NotFound, .. }) => return Err(error),
            _ => {
                let files = Files::open(location, options)?;
                let listing = files.list("")?;
                refuse_unreachable(listing.unreachable.iter().filter(|path| is_parquet(path)))?;
                let mut inside = listing.files;
                if inside.iter().any(|(path, _)| path.starts_with("_delta_log/")) {
                    let table = delta::Table::open(&files)?;
                    return Ok((
                        table.schema.clone(),
                        inside.iter().map(|file| file.1.size / 8).sum(),
                        Rows::Delta(table),
                    ));
                }
                inside.retain(|(path, _)| is_parquet(path));
                if inside.iter().any(|(path, _)| path.contains('=')) {
                    fail!(
                        Unsupported,
                        "the folder is partitioned, and its files lack those columns; give a Delta table or one file"
                    );
                }
                inside.sort_by(|a, b| a.0.cmp(&b.0));
                Vec::from_iter(inside.into_iter().map(|(path, stamp)| Blob::stored(&files, &path, stamp)))
            }
        };
        let Some(first) = blobs.first() else {
            fail!(Invalid, "there is no such file, Delta table or folder of Parquet files")
        };
        let count = |blob: &Blob| match &blob.head(4)?[..] {
            b"PAR1" => {
                Ok(ParquetMetaDataReader::new().parse_and_finish(blob).map_err(invalid)?.file_metadata().num_rows()
                    as u64)
            }
            _ => crate::ipc::check_lengths(blob).map(|()| blob.len / 8),
        };
        let batch = match &first.head(4)?[..] {
            b"PAR1" | b"ARRO" | b"\xff\xff\xff\xff" => {
                let count = blobs.iter().map(|blob| guarded(blob, count)).sum::<Result<u64>>()?;
                return Ok((guarded(first, |blob| Ok(batches(blob)?.schema()))?, count, Rows::Columnar(blobs)));
            }
            [0x1f, 0x8b, ..] => {
                csv::read(&Scratch::new()?.copy(flate2::read::MultiGzDecoder::new(first.reader()))?, options)?
            }
            _ => csv::read(first, options)?,
        };
        Ok((batch.schema(), batch.num_rows() as u64, Rows::Held(batch)))
    }

    /// Its columns.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// About how many rows it has.
    pub fn rows(&self) -> u64 {
        self.count
    }

    /// Gives `sink` all rows.
    pub fn read(&self, sink: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut checked = |batch: RecordBatch| {
            if !batch.schema_ref().fields().iter().map(|field| field.name()).eq(self
                .schema
                .fields()
                .iter()
                .map(|field| field.name()))
            {
                fail!(Invalid, "its files have different columns");
            }
            sink(batch)
        };
        match &self.rows {
            Rows::Held(batch) => checked(batch.clone()),
            Rows::Delta(table) => table.read(&mut checked),
            Rows::Columnar(blobs) => blobs.iter().try_for_each(|blob| {
                guarded(blob, |blob| batches(blob)?.try_for_each(|batch| checked(batch.map_err(invalid)?)))
            }),
        }
        .map_err(|error| error.about(self.location.escape_debug()))
    }
}
