//! Retrying a transaction that conflicts: the caller does its work again on the new head of the branch.

use std::time::Duration;

use ndlake_array::{Error, Result};

use super::transaction::{Repeat, Transaction};
use crate::history::version::Version;
use crate::metadata::records;
use crate::random::up_to;
use crate::read::snapshot::Snapshot;
use ndlake_runtime::interrupt::sleep;

/// After this many retries the conflict is reported.
const MAX_REPEATS: u32 = 200;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// How [`Transaction::commit_or_begin_again`] ended.
pub enum Turn {
    /// The changes are committed, as this version.
    Committed(Version),
    /// The changes conflicted with another writer's, and were dropped. Make them again in this new transaction, which
    /// begins from the branch's new head.
    Lost(Box<Transaction>),
}

/// Waits for a random time, so that writers that have just conflicted do not meet again. The wait grows with the time
/// that the `work` took, and with the number of `repeats` so far.
fn let_others_finish(work: Duration, repeats: u32) -> Result<()> {
    sleep(up_to(work.saturating_mul(repeats.min(8)).min(LONGEST_PAUSE)))
}

impl Transaction {
    /// Like [`Transaction::commit`], for changes that the caller can make again.
    ///
    /// After a conflict it waits a little, and returns a new transaction on the same branch with the same idempotency
    /// key. After 200 such retries it fails with [`Error::Conflict`].
    pub fn commit_or_begin_again(self, message: &str) -> Result<Turn> {
        let lake = self.lake.clone();
        let branch = self.branch.clone();
        let key = self.key.clone();
        let began = self.began;
        let mut repeat = self.repeat.clone().unwrap_or_else(|| Repeat { first_base: self.base.clone(), count: 0 });

        match self.commit(message) {
            Err(Error::Conflict(_)) if repeat.count < MAX_REPEATS => {}
            outcome => return outcome.map(Turn::Committed),
        }

        let_others_finish(began.elapsed(), repeat.count)?;
        repeat.count += 1;
        let mut next = Transaction::begin(&lake, &branch, None)?;
        next.key = key;
        next.repeat = Some(repeat);
        match next.version_with_key()? {
            Some(number) => {
                let (_, head) = records::head(&lake.table)?;
                records::version(&lake.table, &head, number).map(Turn::Committed)
            }
            None => Ok(Turn::Lost(Box::new(next))),
        }
    }

    /// Whether this transaction is a retry, which came from [`Turn::Lost`].
    pub fn is_repeat(&self) -> bool {
        self.repeat.is_some()
    }

    /// The version from which the first try began; `None` if the lake had no version.
    pub fn first_base(&self) -> Option<&Snapshot> {
        self.repeat.as_ref().map_or(self.base.as_ref(), |repeat| repeat.first_base.as_ref())
    }
}
