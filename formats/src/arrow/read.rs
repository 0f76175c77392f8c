//! Reading an IPC file or stream as batches.

use arrow::array::RecordBatchReader;
use arrow::ipc::reader::{FileReader, StreamReader};
use ndlake_core::{Error, Result};

use super::lengths::check_lengths;
use crate::columnar::read::Columnar;
use crate::common::magic;
use crate::source::blob::Blob;

pub(crate) struct Ipc;

impl Columnar for Ipc {
    fn inspect(&self, blob: &Blob) -> Result<u64> {
        check_lengths(blob)?;
        // The file does not state its rows, so this is a guess.
        Ok(blob.len / 8)
    }

    fn batches(&self, blob: &Blob) -> Result<Box<dyn RecordBatchReader>> {
        if blob.head(6)? == magic::ARROW_FILE {
            Ok(Box::new(FileReader::try_new(blob.reader(), None).map_err(Error::bad_file)?))
        } else {
            Ok(Box::new(StreamReader::try_new(blob.reader(), None).map_err(Error::bad_file)?))
        }
    }
}
