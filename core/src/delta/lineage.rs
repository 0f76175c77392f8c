//! Showing that a write extends the very log that it was computed from.
//!
//! Put-if-absent says only that a name was free, which it also is in a lake that has been made anew or put back from
//! a backup. So a writer reads the entry that it builds on both before and after it writes.
//!
//! An *entry* is the JSON file of one Delta version, and the entry of a state is that of the state's version. *Log
//! clean-up* deletes old entries once a checkpoint covers them.

use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::{Fault, Result, fail};

use super::last_entry::LastEntry;
use super::listing;
use super::live_file::LiveFile;
use super::state::LogState;
use super::table::DeltaTable;
use crate::store::backend::Store;

/// Checks before a write that `state` belongs to the log in the store. `last` is a read of the entry of `state`. If
/// that entry is gone, a refresh tells log clean-up from a replaced lake, which is an error. Returns false if the
/// caller must begin again from a newer state.
pub(crate) fn may_extend(table: &DeltaTable, state: &LogState, last: LastEntry) -> Result<bool> {
    Ok(state.version < 0 || last.still_stands()? || table.refresh()?.version == state.version)
}

/// Refuses to commit files that no longer exist, as after the lake was put back from a backup of the state that we
/// know.
pub(crate) fn check_present(store: &Store, files: &[Arc<LiveFile>]) -> Result<()> {
    let stamps = Vec::from_iter(files.iter().map(|file| store.stamp(&file.path)));
    for (file, stamp) in files.iter().zip(stamps) {
        match stamp.wait() {
            Err(error) if error.is(Fault::NotFound) => fail!(
                Stale,
                "{}, which this write has uploaded, is gone: a vacuum has deleted it, or the lake was replaced",
                file.path
            ),
            stamp => stamp?,
        };
    }
    Ok(())
}

/// Checks after a write whether it went into a *foreign* log: another than that of `state`. `last` is a read of the
/// entry of `state` that was started after the write.
pub(super) fn is_foreign(store: &Store, state: &LogState, last: LastEntry) -> Result<bool> {
    if state.entry_digest.is_none() || last.still_stands()? {
        return Ok(false);
    }
    // Log clean-up deletes an entry only once a later checkpoint exists, so this listing must follow the read.
    Ok(!listing::is_overtaken(store, state.version + 1)?)
}

/// Deletes a file that we have written into a foreign log, unless it no longer has our `content`.
pub(super) fn withdraw(store: &Store, path: &str, content: &Bytes) -> Result<()> {
    if store.read_if_present(path)?.as_ref() == Some(content) {
        store.delete(vec![path.to_owned()]).wait()?;
    }
    Ok(())
}
