//! What a [`Lake`] is made of. Snapshots and transactions hold one, so its calls stand apart from it,
//! above them all in `lake.rs`.

use std::fmt;
use std::sync::Arc;

use ndlake_array::Result;

use crate::delta::table::DeltaTable;
use crate::metadata::attempt::{self, Attempt, Step};
use crate::metadata::housekeeping::Housekeeper;
use crate::metadata::records;

/// An open lake. Clones share one cache and one view of the history.
///
/// A handle sees the commits made before it was opened, its own, and whatever it found on its last
/// [`refresh`](Lake::refresh). Every write refreshes it.
#[derive(Clone)]
pub struct Lake {
    pub(crate) table: Arc<DeltaTable>,
    pub(crate) housekeeper: Arc<Housekeeper>,
}

impl fmt::Debug for Lake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lake").field(&self.table.store.location).finish()
    }
}

/// Commits on an existing lake. `build` runs again after each lost race, so what it checks
/// holds at the moment of the commit.
pub(crate) fn change<T>(lake: &Lake, operation: &str, build: impl FnMut(&mut Attempt) -> Result<Step<T>>) -> Result<T> {
    records::current_commit(&lake.table)?;
    attempt::commit(&lake.table, operation, build).inspect(|_| lake.housekeeper.after_commit(&lake.table))
}
