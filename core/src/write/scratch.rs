//! *Scratch files* hold an engine's rows between the stages of a distributed write. No commit names them, and vacuum
//! deletes those that a crash has left.

use std::ops::Range;

use bytes::Bytes;
use ndlake_array::{Result, fail};

use crate::delta::live_file::{is_scratch, new_scratch_path};
use crate::handle::Lake;
use crate::store::object::Put;

/// The scratch files of a lake.
pub struct Scratch<'a>(pub &'a Lake);

impl Scratch<'_> {
    /// Writes a file, and returns its path.
    pub fn put(&self, bytes: Vec<u8>) -> Result<String> {
        let path = new_scratch_path();
        self.0.table.store.put(&path, bytes.into(), Put::Fresh).wait_despite_interrupt()?;
        Ok(path)
    }

    /// Reads a range of a file.
    pub fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        if !is_scratch(path) {
            fail!(Invalid, "{path:?} is no scratch file");
        }
        self.0.table.store.read(path, Some(range)).wait()
    }

    /// Deletes files, or else leaves them for vacuum.
    pub fn discard(&self, mut paths: Vec<String>) {
        paths.retain(|path| is_scratch(path));
        self.0.table.store.discard(paths);
    }
}
