//! One temporary file for all that a job spills, since a process may open only so many.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ndlake_array::{Error, Result};
use parking_lot::Mutex;

use crate::interrupt::check_interrupt;

pub(super) fn temp_failure(error: std::io::Error) -> Error {
    Error::io(std::env::temp_dir(), &error)
}

/// It has no name, and is not created until it is written to.
#[derive(Debug, Default)]
pub(crate) struct SpillFile {
    file: Mutex<Option<File>>,
    end: AtomicU64,
}

impl SpillFile {
    /// The offset of `len` bytes that nothing else uses.
    pub fn allot(&self, len: usize) -> u64 {
        self.end.fetch_add(len as u64, Relaxed)
    }

    fn at(&self, offset: u64, work: impl FnOnce(&mut File) -> std::io::Result<()>) -> Result<()> {
        check_interrupt()?;
        let mut guard = self.file.lock();
        let file = match &mut *guard {
            Some(file) => file,
            None => guard.insert(tempfile::tempfile().map_err(temp_failure)?),
        };
        file.seek(SeekFrom::Start(offset)).and_then(|_| work(file)).map_err(temp_failure)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.at(offset, |file| file.write_all(bytes))
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.at(offset, |file| file.read_exact(bytes))
    }
}
