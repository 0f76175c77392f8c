//! One temporary file for all that a job spills, since a process may open only so many.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ndlake_array::{Error, Result};
use parking_lot::Mutex;

use ndlake_runtime::interrupt::check_interrupt;

/// Reports an I/O error with the path of the temporary folder, since the file itself has no name.
pub(super) fn temp_failure(error: std::io::Error) -> Error {
    Error::io(std::env::temp_dir(), &error)
}

/// An unnamed temporary file that threads share. It is created on first use.
#[derive(Debug, Default)]
pub(crate) struct SpillFile {
    file: Mutex<Option<File>>,
    /// The number of bytes that have been allotted.
    end: AtomicU64,
}

impl SpillFile {
    /// Reserves `len` bytes of the file, and returns their offset.
    pub fn allot(&self, len: usize) -> u64 {
        self.end.fetch_add(len as u64, Relaxed)
    }

    /// Runs `work` on the locked file, positioned at `offset`.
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
