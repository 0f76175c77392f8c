//! Appending to the log: compare-and-swap on its next entry, with a truthful answer.

use std::time::Duration;

use bytes::Bytes;
use ndlake_array::{Error, Fault, Result};

use super::actions::{self, Action, CommitFacts};
use super::last_entry::LastEntry;
use super::lineage;
use super::paths::entry_path;
use super::replay;
use super::state::LogState;
use super::table::DeltaTable;
use crate::interrupt::with_interrupt;
use crate::random::random_bits;
use crate::store::backend::Store;
use crate::store::object::Put;

use crate::delta::tracking;

const PUT_ATTEMPTS: u32 = 4;

fn unknown(error: Error) -> Error {
    if matches!(error, Error::OutcomeUnknown(_)) { error } else { Error::OutcomeUnknown(error.to_string()) }
}

pub(crate) fn back_off(attempt: u32, unit: Duration) {
    std::thread::sleep(unit.mul_f64(f64::from(1 << attempt.min(5)) * (random_bits() % 1000) as f64 / 1000.0));
}

fn insisting<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    (1..PUT_ATTEMPTS).fold(call(), |result, _| result.or_else(|_| call()))
}

/// Where the entry after a state has gone.
#[derive(PartialEq)]
enum Landing {
    InPlace,
    /// Its number may only have been free because clean-up deleted an entry.
    BehindCheckpoint,
    InAnotherLog,
}

fn landing(store: &Store, state: &LogState) -> Result<Landing> {
    let last = LastEntry::read(store, state);
    Ok(if replay::is_overtaken(store, state.version + 1)? {
        Landing::BehindCheckpoint
    } else if lineage::is_foreign(store, state, last)? {
        Landing::InAnotherLog
    } else {
        Landing::InPlace
    })
}

/// Writes the entry after `state`; false if someone else did first. `last` is a recent read of the entry of `state`,
/// and `is_visible` says whether the current state shows this commit.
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
    with_interrupt(
        || false,
        || {
            let (is_ours, is_certain) = put_entry(table, &entry_path(version), &entry)?;
            if is_certain && !is_ours {
                return Ok(false);
            }
            let landing = insisting(|| landing(&table.store, state)).map_err(unknown)?;
            if landing == Landing::InAnotherLog {
                insisting(|| lineage::withdraw(&table.store, &entry_path(version), &entry)).map_err(unknown)?;
                return Err(table.store.replaced());
            }
            if landing == Landing::BehindCheckpoint {
                return insisting(|| table.refresh().and_then(|_| is_visible())).map_err(unknown);
            }
            if is_ours {
                table.install(next);
            }
            Ok(is_ours)
        },
    )
}

/// Whether the entry at `path` is now ours, and whether no earlier PUT of ours can have landed
/// unseen. A PUT can take effect and still fail, so the entry itself has the last word.
fn put_entry(table: &DeltaTable, path: &str, entry: &Bytes) -> Result<(bool, bool)> {
    let mut doubt: Option<Error> = None;
    for attempt in 0..PUT_ATTEMPTS {
        match table.store.put(path, entry.clone(), Put::Create).wait() {
            Ok(()) => return Ok((true, doubt.is_none())),
            Err(error) if error.is(Fault::AlreadyExists) => {}
            Err(error) if doubt.is_none() && !table.store.is_remote() => return Err(error),
            // The client retries by itself, so even a refusal may follow a try that has landed.
            Err(error) if doubt.is_none() && !error.is(Fault::Other) => {
                return table
                    .store
                    .read_if_present(path)
                    .map_err(unknown)?
                    .map_or(Err(error), |found| Ok((found == entry, false)));
            }
            Err(error) => doubt = Some(error),
        }
        match table.store.read_if_present(path) {
            Ok(Some(found)) => return Ok((found == entry, doubt.is_none())),
            Ok(None) => back_off(attempt, Duration::from_millis(50)),
            Err(error) => doubt = Some(error),
        }
    }
    Err(Error::OutcomeUnknown(
        doubt.map_or_else(|| format!("{path} is taken but cannot be read"), |error| error.to_string()),
    ))
}
