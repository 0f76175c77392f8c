//! Appending to the Delta log: creating its next *entry*, the JSON file of one version, only if that is absent.
//!
//! A PUT can take effect and still fail. So a writer reads the log back to learn whether its entry has *landed*, and
//! reports `OutcomeUnknown` if it cannot tell.

use std::time::Duration;

use bytes::Bytes;
use ndlake_array::{Error, Fault, Result};

use super::actions::{self, Action, CommitFacts};
use super::last_entry::LastEntry;
use super::lineage;
use super::listing;
use super::paths::entry_path;
use super::state::LogState;
use super::table::DeltaTable;
use super::tracking;
use crate::random::up_to;
use crate::store::backend::Store;
use crate::store::object::Put;
use ndlake_runtime::interrupt::with_interrupt;

const PUT_ATTEMPTS: u32 = 4;

fn outcome_unknown(error: Error) -> Error {
    if matches!(error, Error::OutcomeUnknown(_)) { error } else { Error::OutcomeUnknown(error.to_string()) }
}

/// Sleeps for a random time of up to `unit`, doubled for each `attempt` until the fifth.
pub(crate) fn back_off(attempt: u32, unit: Duration) {
    std::thread::sleep(up_to(unit * (1 << attempt.min(5))));
}

/// Calls `call` until it succeeds, at most `PUT_ATTEMPTS` times.
fn with_retries<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..PUT_ATTEMPTS {
        if let Ok(value) = call() {
            return Ok(value);
        }
    }
    call()
}

/// Where an entry that was just written has gone.
enum Landing {
    /// It follows the state that it was built on.
    InPlace,
    /// A checkpoint covers its number, which may only have been free because log clean-up deleted an entry.
    BehindCheckpoint,
    /// The lake has been replaced by another since the state was read.
    InAnotherLog,
}

/// Finds out where the entry that follows `state` has gone. Call it only after that entry was written.
fn landing(store: &Store, state: &LogState) -> Result<Landing> {
    let last = state.read_last_entry(store);
    Ok(if listing::is_overtaken(store, state.version + 1)? {
        Landing::BehindCheckpoint
    } else if lineage::is_foreign(store, state, last)? {
        Landing::InAnotherLog
    } else {
        Landing::InPlace
    })
}

/// Writes the entry that follows `state`. Returns false if another writer did so first.
///
/// `last` is a recent read of the entry of `state`. `is_visible` says whether the table's current state has this
/// commit, and is asked only if a checkpoint already covers the new entry.
pub(crate) fn append(
    table: &DeltaTable,
    operation: &str,
    state: &LogState,
    last: LastEntry,
    mut actions: Vec<Action>,
    is_visible: impl Fn() -> Result<bool>,
) -> Result<bool> {
    table.check_conditional_put()?;
    if !lineage::may_extend(table, state, last)? {
        return Ok(false);
    }

    tracking::number_rows(state, &mut actions)?;
    let version = state.version + 1;
    let facts = CommitFacts {
        operation,
        in_commit_time: tracking::next_commit_time(state),
        keeps_row_ids: tracking::keeps_row_ids(state, &actions),
    };
    let entry = Bytes::from(actions::to_entry(&facts, &actions)?);
    let mut next = state.clone();
    next.apply(version, actions)?;
    next.note_entry(Some(&entry));

    // From here on the caller must learn what happened, so nothing interrupts.
    with_interrupt(|| false, || publish(table, state, next, &entry, is_visible))
}

/// Writes `entry`, which leads from `state` to `next`, and returns whether it has landed.
fn publish(
    table: &DeltaTable,
    state: &LogState,
    next: LogState,
    entry: &Bytes,
    is_visible: impl Fn() -> Result<bool>,
) -> Result<bool> {
    let path = entry_path(next.version);
    let PutOutcome { is_ours, is_certain } = put_entry(table, &path, entry)?;
    if is_certain && !is_ours {
        return Ok(false);
    }

    match with_retries(|| landing(&table.store, state)).map_err(outcome_unknown)? {
        Landing::InPlace => {
            if is_ours {
                table.install(next);
            }
            Ok(is_ours)
        }
        Landing::BehindCheckpoint => {
            with_retries(|| table.refresh().and_then(|_| is_visible())).map_err(outcome_unknown)
        }
        Landing::InAnotherLog => {
            with_retries(|| lineage::withdraw(&table.store, &path, entry)).map_err(outcome_unknown)?;
            Err(table.store.replaced())
        }
    }
}

struct PutOutcome {
    /// Whether the entry that is now in the log is ours.
    is_ours: bool,
    /// False if an earlier PUT of ours may have landed unseen.
    is_certain: bool,
}

/// Creates the entry at `path` if it is absent. After a failed PUT, reading the entry back tells whose it is.
fn put_entry(table: &DeltaTable, path: &str, entry: &Bytes) -> Result<PutOutcome> {
    // The last failure that has left open whether a PUT took effect.
    let mut doubt: Option<Error> = None;
    for attempt in 0..PUT_ATTEMPTS {
        match table.store.put(path, entry.clone(), Put::Create).wait() {
            Ok(()) => return Ok(PutOutcome { is_ours: true, is_certain: doubt.is_none() }),
            Err(error) if error.is(Fault::AlreadyExists) => {}
            Err(error) if doubt.is_none() && !table.store.is_remote() => return Err(error),
            // Any fault but `Other` is a clear refusal, such as denied access. The client retries by itself, so even a
            // refusal may follow a try that has landed.
            Err(error) if doubt.is_none() && !error.is(Fault::Other) => {
                return match table.store.read_if_present(path).map_err(outcome_unknown)? {
                    Some(found) => Ok(PutOutcome { is_ours: found == entry, is_certain: false }),
                    None => Err(error),
                };
            }
            Err(error) => doubt = Some(error),
        }
        match table.store.read_if_present(path) {
            Ok(Some(found)) => return Ok(PutOutcome { is_ours: found == entry, is_certain: doubt.is_none() }),
            Ok(None) => back_off(attempt, Duration::from_millis(50)),
            Err(error) => doubt = Some(error),
        }
    }
    Err(Error::OutcomeUnknown(
        doubt.map_or_else(|| format!("{path} is taken but cannot be read"), |error| error.to_string()),
    ))
}
