//! Reading any Parquet file through its footer, whoever wrote it. Bytes that have not been fetched ahead are read from
//! the store on demand.

use std::io::Read;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use ndlake_array::{Error, Result, damaged, fail};
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, Length};

use crate::store::backend::Store;
use ndlake_runtime::parallel::Pending;

/// A file up to this size is fetched whole.
pub(crate) const SMALL_FILE_BYTES: u64 = 256 << 10;

#[derive(Clone)]
struct StoredFile {
    store: Arc<Store>,
    path: Arc<str>,
}

/// A file's bytes: from the part already fetched if possible, else from the store.
#[derive(Clone)]
struct Source {
    /// Where to read the bytes outside `fetched`; `None` if the file exists only in memory.
    stored: Option<StoredFile>,
    size: u64,
    /// The part of the file that is in memory, and the offset at which it begins.
    fetched: Bytes,
    fetched_start: u64,
    /// The Parquet reader turns errors into text, so the store's own error is kept here.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Source {
    fn fetched_end(&self) -> u64 {
        self.fetched_start + self.fetched.len() as u64
    }

    /// The bytes of `range`, if all of them have been fetched.
    fn held(&self, range: &Range<u64>) -> Option<Bytes> {
        let start = self.fetched_start;
        if range.start < start || range.end > self.fetched_end() {
            return None;
        }
        Some(self.fetched.slice((range.start - start) as usize..(range.end - start) as usize))
    }

    /// At least one byte from `position` on, which must lie in the file. That is the rest of the fetched part if
    /// `position` is in it, and otherwise up to 4 KiB from the store.
    fn bytes_from(&self, position: u64) -> Result<Bytes, ParquetError> {
        let rest = position..self.fetched_end();
        if !rest.is_empty()
            && let Some(bytes) = self.held(&rest)
        {
            return Ok(bytes);
        }
        self.get_bytes(position, (self.size - position).min(4096) as usize)
    }

    /// Runs Parquet code, which may panic on a corrupt file. A panic becomes an error, and if the store has failed, the
    /// store's error replaces Parquet's.
    fn guard<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result =
            catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(damaged("the Parquet file is corrupt")));
        result.map_err(|error| self.failure.lock().take().unwrap_or(error))
    }
}

impl Length for Source {
    fn len(&self) -> u64 {
        self.size
    }
}

/// Reads a [`Source`] in sequence.
struct Cursor {
    source: Source,
    /// The offset in the file just past `buffer`.
    position: u64,
    buffer: Bytes,
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        if self.buffer.is_empty() && self.position < self.source.size {
            self.buffer = self.source.bytes_from(self.position).map_err(std::io::Error::other)?;
            self.position += self.buffer.len() as u64;
        }
        let taken = self.buffer.split_to(out.len().min(self.buffer.len()));
        out[..taken.len()].copy_from_slice(&taken);
        Ok(taken.len())
    }
}

impl ChunkReader for Source {
    type T = Cursor;

    fn get_read(&self, position: u64) -> Result<Cursor, ParquetError> {
        Ok(Cursor { source: self.clone(), position, buffer: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        let range = start..start.saturating_add(len as u64);
        if let Some(bytes) = self.held(&range) {
            return Ok(bytes);
        }
        if len == 0 {
            return Ok(Bytes::new());
        }

        match &self.stored {
            Some(StoredFile { store, path }) if range.end <= self.size => {
                store.read(path, Some(range)).wait().map_err(|error| {
                    let message = error.to_string();
                    *self.failure.lock() = Some(error);
                    ParquetError::General(message)
                })
            }
            _ => Err(ParquetError::EOF("a page lies beyond the end of the file".to_owned())),
        }
    }
}

/// A Parquet file whose footer has been read.
#[derive(Clone)]
pub(crate) struct ParquetFile {
    source: Source,
    metadata: ArrowReaderMetadata,
}

impl ParquetFile {
    /// The part of a file to fetch for [`ParquetFile::open`] when the Delta log does not say where its footer is.
    pub fn likely_footer(size: u64) -> Range<u64> {
        let start = if size <= SMALL_FILE_BYTES { 0 } else { size - SMALL_FILE_BYTES / 4 };
        start..size
    }

    pub fn in_memory(bytes: Bytes) -> Result<Self> {
        let size = bytes.len() as u64;
        ParquetFile::load(Source { stored: None, size, fetched: bytes, fetched_start: 0, failure: Arc::default() })
    }

    /// Opens a file of `size` bytes in the store. `end` is its last part, which the caller has already fetched.
    pub fn open(store: &Arc<Store>, path: &Arc<str>, size: u64, end: Bytes) -> Result<Self> {
        let stored = Some(StoredFile { store: store.clone(), path: path.clone() });
        let fetched_start = size.saturating_sub(end.len() as u64);
        ParquetFile::load(Source { stored, size, fetched: end, fetched_start, failure: Arc::default() })
    }

    fn load(source: Source) -> Result<Self> {
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = source.guard(|| ArrowReaderMetadata::load(&source, options).map_err(damaged))?;
        Ok(ParquetFile { source, metadata })
    }

    pub fn metadata(&self) -> &ParquetMetaData {
        self.metadata.metadata()
    }

    pub fn memory_size(&self) -> usize {
        self.source.fetched.len() + 2 * self.metadata().memory_size()
    }

    /// Starts to fetch, in one request, the leaf columns of a row group whose path is `wanted`.
    pub fn prefetch(&self, group: usize, wanted: impl Fn(&[String]) -> bool) -> Result<Prefetch> {
        let mut start = u64::MAX;
        let mut end = 0;
        for column in self.metadata().row_group(group).columns() {
            if wanted(column.column_path().parts()) {
                let dictionary_offset = column.dictionary_page_offset().filter(|&offset| offset > 0);
                let offset = dictionary_offset.unwrap_or(column.data_page_offset()) as u64;
                start = start.min(offset);
                end = end.max(offset.saturating_add(column.compressed_size() as u64));
            }
        }
        if end > self.source.size {
            fail!(Damaged, "a row group lies beyond the end of the file");
        }

        let is_missing = start < end && self.source.held(&(start..end)).is_none();
        let read = match &self.source.stored {
            Some(StoredFile { store, path }) if is_missing => Some(store.read(path, Some(start..end))),
            _ => None,
        };
        Ok(Prefetch { file: self.clone(), start, read })
    }

    /// Calls `visit` with batches of the leaf columns whose path is `wanted`. `group` limits the read to one row group.
    /// `rows` limits it to these ascending row numbers, counted from the start of that group or else of the file.
    pub fn read(
        &self,
        group: Option<usize>,
        rows: Option<&[usize]>,
        wanted: impl Fn(&[String]) -> bool,
        batch_size: usize,
        mut visit: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let source = Source { failure: Arc::default(), ..self.source.clone() };
        source.guard(|| {
            let schema = self.metadata.parquet_schema();
            let leaves = (0..schema.num_columns()).filter(|&leaf| wanted(schema.column(leaf).path().parts()));
            let max_rows =
                group.map_or(usize::MAX, |group| self.metadata().row_group(group).num_rows().max(1) as usize);
            let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source.clone(), self.metadata.clone())
                .with_projection(ProjectionMask::leaves(schema, leaves))
                .with_batch_size(batch_size.min(max_rows));

            if let Some(group) = group {
                builder = builder.with_row_groups(vec![group]);
            }
            if let Some(rows) = rows {
                let ranges = rows.iter().map(|&row| row..row + 1);
                let end = rows.last().map_or(0, |row| row + 1);
                let selection = RowSelection::from_consecutive_ranges(ranges, end);
                builder =
                    builder.with_row_selection(selection).with_row_selection_policy(RowSelectionPolicy::Selectors);
            }

            for batch in builder.build().map_err(damaged)? {
                visit(batch.map_err(damaged)?)?;
            }
            Ok(())
        })
    }
}

/// A row group on its way from the store.
pub(crate) struct Prefetch {
    file: ParquetFile,
    /// The offset in the file at which `read` begins.
    start: u64,
    /// `None` if nothing needs fetching.
    read: Option<Pending<Bytes>>,
}

impl Prefetch {
    /// Waits for the request, and returns the file with the row group's columns in memory.
    pub fn wait(mut self) -> Result<ParquetFile> {
        if let Some(read) = self.read {
            self.file.source.fetched = read.wait()?;
            self.file.source.fetched_start = self.start;
        }
        Ok(self.file)
    }
}
