//! A *mark* records a point in a lake's history. A worker's staged writes and a pickled handle carry one between
//! processes, so that the receiver can check that its lake has the same history.
//!
//! A log *entry* is the JSON file of one Delta version. No two are equal, so an entry's digest identifies a history.

use ndlake_array::Result;
use serde::{Deserialize, Serialize};

use super::last_entry::{EntryDigest, LastEntry};
use super::table::DeltaTable;
use crate::history::tree::PageRef;

/// What a handle knew of its lake's history at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// The Delta table's id; `None` if the lake did not exist yet.
    pub table: Option<String>,
    /// The Delta version.
    version: i64,
    /// The digest of the log entry of `version`.
    entry_digest: Option<EntryDigest>,
    /// The catalog of the newest version that the handle had read or written.
    newest_seen: Option<PageRef>,
}

impl Mark {
    pub fn of(table: &DeltaTable) -> Mark {
        let newest_seen = table.newest_seen();
        let state = table.state();
        Mark {
            table: state.id().map(str::to_owned),
            version: state.version,
            entry_digest: state.entry_digest,
            newest_seen,
        }
    }

    /// Whether the history of `table` passes through this mark.
    pub fn is_in(&self, table: &DeltaTable) -> Result<bool> {
        if self.table.is_none() {
            return Ok(true);
        }
        let known = table.state();
        let state = if known.version < self.version { table.refresh()? } else { known };
        if state.id() != self.table.as_deref() || state.version < self.version {
            return Ok(false);
        }

        let is_current = self.entry_digest.is_some() && self.entry_digest == state.entry_digest;
        if is_current || LastEntry::at(&table.store, self.version, self.entry_digest).still_stands()? {
            return Ok(true);
        }

        // Log clean-up may have deleted the entry, but only if a checkpoint covers it.
        let state = table.refresh()?;
        Ok(state.checkpoint >= self.version && table.has_seen(&state, self.newest_seen)?)
    }
}
