//! The log entry that a state ends in. No two entries are equal, so it tells one history from any other.

use bytes::Bytes;
use ndlake_array::{Fault, Result};

use super::paths::entry_path;
use super::state::LogState;
use crate::chunk::wire::checksum;
use crate::parallel::Pending;
use crate::store::backend::Store;

/// A read of the log entry that a state ends in. It runs beside other requests, and so costs no round trip.
pub(crate) struct LastEntry(Option<(u64, Pending<Bytes>)>);

impl LastEntry {
    pub fn read(store: &Store, state: &LogState) -> Self {
        LastEntry::at(store, state.version, state.entry_digest)
    }

    pub fn at(store: &Store, version: i64, digest: Option<u64>) -> Self {
        LastEntry(digest.map(|digest| (digest, store.read(&entry_path(version), None))))
    }

    /// Whether the store has the entry from which the state was made.
    pub fn still_stands(self) -> Result<bool> {
        let Some((digest, read)) = self.0 else { return Ok(false) };
        match read.wait() {
            Err(error) if error.is(Fault::NotFound) => Ok(false),
            entry => Ok(checksum(&entry?) == digest),
        }
    }
}
