//! Where a statement's changes go: into a version of their own, or into an open transaction.

use std::sync::Arc;

use ndlake_core::{Duplicates, Snapshot, Transaction, fail};
use parking_lot::Mutex;

use crate::error::LakeResult;
use crate::runtime::write_apart;

/// A transaction that statements run in. Clones share it.
#[derive(Clone)]
pub struct SharedTransaction(Arc<Mutex<Option<Transaction>>>);

impl SharedTransaction {
    /// Lends a transaction to [sessions](crate::Session::in_transaction).
    pub fn new(transaction: Transaction) -> Self {
        SharedTransaction(Arc::new(Mutex::new(Some(transaction))))
    }

    /// Takes the transaction back, to go on with it or to commit it. Returns `None` the second time.
    pub fn take(&self) -> Option<Transaction> {
        self.0.lock().take()
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Transaction) -> LakeResult<T>) -> LakeResult<T> {
        match &mut *self.0.lock() {
            Some(transaction) => work(transaction),
            None => fail!(Query, "the session's transaction has been taken back"),
        }
    }
}

/// Where a statement writes.
#[derive(Clone)]
pub(crate) enum Destination {
    /// A commit of its own. `base` is the version that the statement reads, so that a change since then is a conflict.
    Branch { base: Snapshot, branch: String },
    /// A transaction that the caller commits.
    Open(SharedTransaction),
}

/// Runs `work` as one change under a rule for duplicate cells, and then restores the transaction's own rule.
pub(crate) fn with_rule<T>(
    tx: &mut Transaction,
    rule: Duplicates,
    work: impl FnOnce(&mut Transaction) -> LakeResult<T>,
) -> LakeResult<T> {
    let own_rule = tx.duplicates_rule();
    tx.on_duplicates(rule);
    let result = tx.as_one(work);
    tx.on_duplicates(own_rule);
    result
}

impl Destination {
    /// Makes a change as a whole or not at all. Rows come in no order, so a cell that two of them give is an error.
    pub(super) async fn change<T: Send + 'static>(
        &self,
        message: String,
        work: impl FnOnce(&mut Transaction) -> LakeResult<T> + Send + 'static,
    ) -> LakeResult<T> {
        let destination = self.clone();
        let change = move || match destination {
            Destination::Open(transaction) => transaction.with(|tx| with_rule(tx, Duplicates::Error, work)),
            Destination::Branch { base, branch } => {
                let mut tx = base.lake().begin_from(&branch, base.version().number)?;
                let result = with_rule(&mut tx, Duplicates::Error, work)?;
                tx.commit(&message)?;
                Ok(result)
            }
        };
        write_apart(true, change).await
    }
}
