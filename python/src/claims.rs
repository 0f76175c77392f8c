//! Keeps two calls from writing to the same memory of the caller's, such as tied weights, at once.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;

/// Each with the id of its process, since a forked child inherits the claims but not the threads that end them.
type Claims = Vec<(u32, Range<usize>)>;

/// It is locked only under the GIL, and so never while the process forks.
fn claims(_: Python<'_>) -> MutexGuard<'static, Claims> {
    static CLAIMS: Mutex<Claims> = Mutex::new(Vec::new());
    CLAIMS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While it lives, no other claim overlaps its addresses.
pub struct Claim<'py> {
    py: Python<'py>,
    entry: (u32, Range<usize>),
}

impl<'py> Claim<'py> {
    /// Waits until the addresses are free.
    pub fn take(py: Python<'py>, addresses: Range<usize>) -> PyResult<Self> {
        let process = std::process::id();
        let overlaps = |(owner, other): &(u32, Range<usize>)| {
            *owner == process && other.start < addresses.end && addresses.start < other.end
        };
        loop {
            let mut claims = claims(py);
            if !claims.iter().any(overlaps) {
                claims.push((process, addresses.clone()));
                return Ok(Claim { py, entry: (process, addresses) });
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
