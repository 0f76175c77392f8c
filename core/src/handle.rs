//! The [`Lake`] type, without its methods. Snapshots and transactions hold a `Lake`, and its methods call them in turn,
//! so the methods are in `lake.rs` to avoid a cycle between modules.

use std::fmt;
use std::sync::Arc;

use ndlake_array::Result;

use crate::delta::table::DeltaTable;
use crate::metadata::attempt::{self, Attempt, Step};
use crate::metadata::housekeeping::Housekeeper;
use crate::metadata::records;

/// A handle on a lake: a versioned collection of tensors in a folder or an object store.
///
/// Get one with [`Lake::open`], read through [`Lake::head`] or [`Lake::at`], and write through [`Lake::begin`]. Clones
/// are cheap, and share one cache and one view of the history.
///
/// A handle sees the commits made before it was opened, its own, and whatever it found on its last
/// [`refresh`](Lake::refresh). Every write refreshes it.
#[derive(Clone)]
pub struct Lake {
    pub(crate) table: Arc<DeltaTable>,
    /// Does the chores that follow a commit, such as a checkpoint of the Delta log, on a background thread.
    pub(crate) housekeeper: Arc<Housekeeper>,
}

impl fmt::Debug for Lake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lake").field(&self.table.store.location).finish()
    }
}

/// Commits what `build` makes, on a lake that must exist. `build` runs again whenever another writer commits first, so
/// what it checks still holds at the moment of the commit.
/// It records its changes in the `Attempt`, and returns whether to commit them or to skip the commit.
pub(crate) fn change<T>(lake: &Lake, operation: &str, build: impl FnMut(&mut Attempt) -> Result<Step<T>>) -> Result<T> {
    records::current_commit(&lake.table)?;
    let value = attempt::commit(&lake.table, operation, build)?;
    lake.housekeeper.after_commit(&lake.table);
    Ok(value)
}
