//! Reading a Parquet file as Arrow's batches.

use std::io::{BufReader, Seek, SeekFrom};

use arrow::array::{RecordBatchIterator, RecordBatchReader};
use bytes::Bytes;
use ndlake_core::{Error, Result};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::reader::{ChunkReader, Length};

use crate::columnar::read::Columnar;
use crate::source::blob::{Blob, Cursor};

impl Length for Blob {
    fn len(&self) -> u64 {
        self.len
    }
}

impl ChunkReader for Blob {
    type T = BufReader<Cursor>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        let mut cursor = self.reader().into_inner();
        cursor.seek(SeekFrom::Start(start))?;
        Ok(BufReader::new(cursor))
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        self.read(start, len as u64).map_err(|error| ParquetError::External(Box::new(error)))
    }
}

pub(crate) struct Parquet;

impl Columnar for Parquet {
    fn inspect(&self, blob: &Blob) -> Result<u64> {
        let metadata = ParquetMetaDataReader::new().parse_and_finish(blob).map_err(Error::bad_file)?;
        Ok(metadata.file_metadata().num_rows() as u64)
    }

    fn batches(&self, blob: &Blob) -> Result<Box<dyn RecordBatchReader>> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(blob.clone()).map_err(Error::bad_file)?;
        let schema = builder.schema().clone();
        let reader = builder.with_batch_size(4096).build().map_err(Error::bad_file)?;
        // The reader's own schema lacks the file's metadata.
        Ok(Box::new(RecordBatchIterator::new(reader, schema)))
    }
}
