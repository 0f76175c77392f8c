//! A transaction's changes as a version that can be read, though it is not committed.

use std::sync::Arc;

use ndlake_array::Result;

use super::commit::NewVersion;
use super::transaction::Transaction;
use crate::handle::Lake;
use crate::metadata::attempt::Attempt;
use crate::metadata::records;
use crate::read::snapshot::Snapshot;

impl Transaction {
    /// A snapshot of the lake as it would be if the changes so far were committed on the version that they began from.
    ///
    /// The snapshot can be read only until the transaction ends, and its [`lake`](Snapshot::lake) cannot be written to.
    /// Each call uploads the cells that the transaction still holds in memory.
    pub fn preview(&mut self) -> Result<Snapshot> {
        self.check_intact()?;
        if let Some(base) = &self.base
            && self.drafts.is_empty()
        {
            return Ok(base.clone());
        }

        // A commit is built as usual, but applied only to a copy of the log's state in memory.
        self.packer.seal_and_wait()?;
        let table = &*self.lake.table;
        let (state, head) = records::head(table)?;
        let mut attempt = Attempt::new(table, state, &head)?;
        attempt.files.add = self.packer.files.clone();
        attempt.files.features = self.packer.features.clone();

        let parents = Vec::from_iter(self.base.as_ref().map(|base| base.version().clone()));
        let new = NewVersion { branch: &self.branch, parents, message: "", bytes_added: 0 };
        let version = attempt.add_version(table, new, &self.drafts)?;

        let lake = Lake { table: Arc::new(attempt.preview(table)?), housekeeper: Arc::default() };
        Snapshot::of(&lake, version)
    }
}
