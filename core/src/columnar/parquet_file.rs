//! The general way to read a Parquet file, whoever wrote it.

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
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, Length};

use crate::parallel::Pending;
use crate::store::backend::Store;

/// A file up to this size is fetched whole.
pub(crate) const SMALL_FILE_BYTES: u64 = 256 << 10;

/// A file's bytes: from the part already fetched if possible, else from the store.
#[derive(Clone)]
struct Source {
    rest: Option<(Arc<Store>, Arc<str>)>,
    size: u64,
    fetched: (u64, Bytes),
    /// The Parquet reader turns errors into text, so the store's own is kept here.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Source {
    fn held(&self, range: &Range<u64>) -> Option<Bytes> {
        let (start, bytes) = &self.fetched;
        (range.start >= *start && range.end <= start + bytes.len() as u64)
            .then(|| bytes.slice((range.start - start) as usize..(range.end - start) as usize))
    }

    /// Runs Parquet code, which may panic on a corrupt file.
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

struct Cursor {
    source: Source,
    position: u64,
    buffer: Bytes,
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        if self.buffer.is_empty() && self.position < self.source.size {
            let (start, bytes) = &self.source.fetched;
            let held = Some(self.position..start + bytes.len() as u64)
                .filter(|rest| !rest.is_empty())
                .and_then(|rest| self.source.held(&rest));
            let len = (self.source.size - self.position).min(4096) as usize;
            self.buffer =
                held.map_or_else(|| self.source.get_bytes(self.position, len), Ok).map_err(std::io::Error::other)?;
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
        match (self.held(&range), &self.rest) {
            (Some(bytes), _) => Ok(bytes),
            _ if len == 0 => Ok(Bytes::new()),
            (None, Some((store, path))) if range.end <= self.size => store
                .read(path, Some(range))
                .wait()
                .map_err(|error| ParquetError::General(self.failure.lock().insert(error).to_string())),
            _ => Err(ParquetError::EOF("a page lies beyond the end of the file".to_owned())),
        }
    }
}

#[derive(Clone)]
pub(crate) struct ParquetFile {
    source: Source,
    metadata: ArrowReaderMetadata,
}

impl ParquetFile {
    /// The part of a file to fetch for [`ParquetFile::open`] when the log gives no hint.
    pub fn likely_footer(size: u64) -> Range<u64> {
        (if size <= SMALL_FILE_BYTES { 0 } else { size - SMALL_FILE_BYTES / 4 })..size
    }

    pub fn in_memory(bytes: Bytes) -> Result<Self> {
        ParquetFile::load(Source { rest: None, size: bytes.len() as u64, fetched: (0, bytes), failure: Arc::default() })
    }

    /// `end` is the last part of the file.
    pub fn open(store: &Arc<Store>, path: &Arc<str>, size: u64, end: Bytes) -> Result<Self> {
        let fetched = (size.saturating_sub(end.len() as u64), end);
        ParquetFile::load(Source { rest: Some((store.clone(), path.clone())), size, fetched, failure: Arc::default() })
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
        self.source.fetched.1.len() + 2 * self.metadata().memory_size()
    }

    /// Starts to fetch the wanted columns of a row group in one request.
    pub fn prefetch(&self, group: usize, wanted: impl Fn(&[String]) -> bool) -> Result<Prefetch> {
        let mut start = u64::MAX;
        let mut end = 0;
        for column in
            self.metadata().row_group(group).columns().iter().filter(|column| wanted(column.column_path().parts()))
        {
            let offset =
                column.dictionary_page_offset().filter(|&offset| offset > 0).unwrap_or(column.data_page_offset())
                    as u64;
            (start, end) = (start.min(offset), end.max(offset.saturating_add(column.compressed_size() as u64)));
        }
        if end > self.source.size {
            fail!(Damaged, "a row group lies beyond the end of the file");
        }
        let store = self.source.rest.as_ref().filter(|_| start < end && self.source.held(&(start..end)).is_none());
        Ok(Prefetch {
            file: self.clone(),
            read: store.map(|(store, path)| (start, store.read(path, Some(start..end)))),
        })
    }

    /// Reads the leaf columns whose path is `wanted`, from one row group or all. `rows` picks
    /// ascending rows among those.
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
            let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source.clone(), self.metadata.clone())
                .with_projection(ProjectionMask::leaves(schema, leaves))
                .with_batch_size(batch_size.min(
                    group.map_or(usize::MAX, |group| self.metadata().row_group(group).num_rows().max(1) as usize),
                ));
            if let Some(group) = group {
                builder = builder.with_row_groups(vec![group]);
            }
            if let Some(rows) = rows {
                let selection = RowSelection::from_consecutive_ranges(
                    rows.iter().map(|&row| row..row + 1),
                    rows.last().map_or(0, |row| row + 1),
                );
                builder = builder
                    .with_row_selection(selection)
                    .with_row_selection_policy(parquet::arrow::arrow_reader::RowSelectionPolicy::Selectors);
            }
            builder.build().map_err(damaged)?.try_for_each(|batch| visit(batch.map_err(damaged)?))
        })
    }
}

/// A row group on its way from the store.
pub(crate) struct Prefetch {
    file: ParquetFile,
    read: Option<(u64, Pending<Bytes>)>,
}

impl Prefetch {
    pub fn wait(mut self) -> Result<ParquetFile> {
        if let Some((start, read)) = self.read {
            self.file.source.fetched = (start, read.wait()?);
        }
        Ok(self.file)
    }
}
