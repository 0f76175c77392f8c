//! Reads that were started before anyone asked for them.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::parallel::Pending;
use crate::process::PerProcess;

type Request = (String, Option<Range<u64>>);

pub(crate) struct EarlyReads(PerProcess<Mutex<HashMap<Request, Pending<Bytes>>>>);

impl EarlyReads {
    pub fn new() -> Self {
        EarlyReads(PerProcess::new())
    }

    pub fn put(&self, path: String, range: Option<Range<u64>>, read: Pending<Bytes>) {
        self.0.get().lock().insert((path, range), read);
    }

    /// The answer to just this request, once. A guess that has failed is for the real request to report.
    pub fn take(&self, path: &str, range: Option<Range<u64>>) -> Option<Bytes> {
        let read = self.0.get().lock().remove(&(path.to_owned(), range));
        read?.wait().ok()
    }

    pub fn forget(&self, is_unwanted: impl Fn(&str) -> bool) {
        self.0.get().lock().retain(|(path, _), _| !is_unwanted(path));
    }
}
