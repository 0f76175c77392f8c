//! Checking that the log still has a state's *last entry*: the JSON file of that state's Delta version. No two entries
//! are equal, so its digest tells the state's history from any other.

use bytes::Bytes;
use ndlake_array::{Error, Fault, Result};
use serde::{Deserialize, Serialize};

use super::paths::entry_path;
use crate::chunk::wire::checksum;
use crate::store::backend::Store;
use ndlake_runtime::parallel::Pending;

/// The digest of a longer entry covers only this much of it. An entry begins with a time, or with random ids or names.
const DIGESTED_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct EntryDigest {
    checksum: u64,
    is_partial: bool,
}

impl EntryDigest {
    pub fn of(entry: &[u8]) -> Self {
        let digested = &entry[..entry.len().min(DIGESTED_BYTES)];
        EntryDigest { checksum: checksum(digested), is_partial: digested.len() < entry.len() }
    }
}

/// The expected digest of an entry, and a read of that entry; `None` if no digest is known. The read runs beside other
/// requests, and so costs no round trip.
pub(crate) struct LastEntry(Option<(EntryDigest, Pending<Bytes>)>);

impl LastEntry {
    /// Starts to read the entry of `version`, which should have this `digest`.
    pub fn at(store: &Store, version: i64, digest: Option<EntryDigest>) -> Self {
        let range = |digest: EntryDigest| digest.is_partial.then_some(0..DIGESTED_BYTES as u64);
        LastEntry(digest.map(|digest| (digest, store.read(&entry_path(version), range(digest)))))
    }

    /// Whether the store has the entry with the expected digest. False if no digest is known.
    pub fn still_stands(self) -> Result<bool> {
        let Some((digest, read)) = self.0 else { return Ok(false) };
        match read.wait() {
            Err(error) if error.is(Fault::NotFound) => Ok(false),
            // The entry is shorter than ours was.
            Err(Error::Damaged(_)) => Ok(false),
            entry => Ok(checksum(&entry?) == digest.checksum),
        }
    }
}
