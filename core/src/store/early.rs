//! Early reads: requests that are started on a guess while a lake is opened, so that the answers are there when they
//! are needed.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use parking_lot::Mutex;

use ndlake_runtime::parallel::Pending;
use ndlake_runtime::process::PerProcess;

/// A path, and a range of that file or `None` for all of it.
type Request = (String, Option<Range<u64>>);

pub(crate) struct EarlyReads(PerProcess<Mutex<HashMap<Request, Pending<Bytes>>>>);

impl EarlyReads {
    pub fn new() -> Self {
        EarlyReads(PerProcess::new())
    }

    pub fn put(&self, path: String, range: Option<Range<u64>>, read: Pending<Bytes>) {
        self.0.get().lock().insert((path, range), read);
    }

    /// Removes the early read of exactly this path and range, and waits for its bytes. Returns `None` if there is no
    /// such read or if it has failed; the caller's own request then reports any error.
    pub fn take(&self, path: &str, range: Option<Range<u64>>) -> Option<Bytes> {
        let read = self.0.get().lock().remove(&(path.to_owned(), range));
        read?.wait().ok()
    }

    /// Drops the early reads whose path `is_unwanted`.
    pub fn forget(&self, is_unwanted: impl Fn(&str) -> bool) {
        self.0.get().lock().retain(|(path, _), _| !is_unwanted(path));
    }
}
