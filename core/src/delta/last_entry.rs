//! Checking that the log still has a state's *last entry*: the JSON file of that state's Delta version. No two entries
//! are equal, so its digest tells the state's history from any other.

use bytes::Bytes;
use ndlake_array::{Fault, Result};

use super::paths::entry_path;
use super::state::LogState;
use crate::chunk::wire::checksum;
use crate::store::backend::Store;
use ndlake_runtime::parallel::Pending;

/// The expected digest of an entry, and a read of that entry; `None` if no digest is known. The read runs beside other
/// requests, and so costs no round trip.
pub(crate) struct LastEntry(Option<(u64, Pending<Bytes>)>);

impl LastEntry {
    /// Starts to read the last entry of `state`.
    pub fn read(store: &Store, state: &LogState) -> Self {
        LastEntry::at(store, state.version, state.entry_digest)
    }

    /// Starts to read the entry of `version`, which should have this `digest`.
    pub fn at(store: &Store, version: i64, digest: Option<u64>) -> Self {
        LastEntry(digest.map(|digest| (digest, store.read(&entry_path(version), None))))
    }

    /// Whether the store has the entry with the expected digest. False if no digest is known.
    pub fn still_stands(self) -> Result<bool> {
        let Some((digest, read)) = self.0 else { return Ok(false) };
        match read.wait() {
            Err(error) if error.is(Fault::NotFound) => Ok(false),
            entry => Ok(checksum(&entry?) == digest),
        }
    }
}
