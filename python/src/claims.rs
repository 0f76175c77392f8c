//! Keeps two calls from writing to the same memory at once, as they would when two tensors of a model share their
//! weights. A call first takes a *claim* on the addresses that it will write, and waits while another claim overlaps.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;

/// The record of one claim.
#[derive(Clone, PartialEq)]
struct Entry {
    /// A forked child inherits its parent's claims but not the threads that end them, so it must ignore them.
    process: u32,
    addresses: Range<usize>,
}

impl Entry {
    fn overlaps(&self, other: &Entry) -> bool {
        self.process == other.process
            && self.addresses.start < other.addresses.end
            && other.addresses.start < self.addresses.end
    }
}

/// Locks the list of claims. The lock is held only under the GIL, and so never while the process forks.
fn claims(_: Python<'_>) -> MutexGuard<'static, Vec<Entry>> {
    static CLAIMS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    CLAIMS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The right to write to a range of addresses. No other claim overlaps them until it is dropped.
pub struct Claim<'py> {
    py: Python<'py>,
    entry: Entry,
}

impl<'py> Claim<'py> {
    /// Waits until no other claim overlaps the addresses, and claims them.
    pub fn take(py: Python<'py>, addresses: Range<usize>) -> PyResult<Self> {
        let entry = Entry { process: std::process::id(), addresses };
        loop {
            let mut claims = claims(py);
            if !claims.iter().any(|other| other.overlaps(&entry)) {
                claims.push(entry.clone());
                return Ok(Claim { py, entry });
            }
            drop(claims);

            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
            py.check_signals()?;
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        claims(self.py).retain(|entry| *entry != self.entry);
    }
}
