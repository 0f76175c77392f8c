//! Vacuum deletes the files that no commit names, unfinished uploads, and the log behind an old checkpoint. All times
//! are in microseconds.
//!
//! The name of each file of ours holds the time at which it was begun. Before it deletes such files, vacuum commits a
//! cut-off time as a fence: from then on, no writer can commit a file that was begun earlier. New files are named with
//! a time no earlier than the cut-off.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ndlake_array::{Error, Fault, Result};

use super::census::Census;
use super::ledger::{self, Kept};
use super::needs::check_complete;
use super::old_log::deletable_log_files;
use super::unneeded::{CLOCK_SKEW, Cutoffs, unreferenced};
use crate::delta::features;
use crate::delta::live_file::begun_at;
use crate::delta::paths::FOLDER;
use crate::delta::properties::{file_retention, log_retention};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::metadata::attempt::Step;
use crate::metadata::housekeeping::write_checkpoint;
use crate::metadata::records;
use crate::random::random_bits;
use crate::store::backend::{Backend, Store};
use crate::store::object::{Object, Put};

const MANY_FILES: usize = 100;

/// How to vacuum.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct VacuumOptions {
    /// Files that were begun or replaced more recently stay. A write that takes longer than this
    /// fails cleanly. By default 24 hours.
    pub grace: Duration,
    /// Report what would be deleted, and delete nothing.
    pub dry_run: bool,
}

impl Default for VacuumOptions {
    fn default() -> Self {
        VacuumOptions { grace: Duration::from_secs(24 * 3600), dry_run: false }
    }
}

/// What vacuum deleted, or would delete.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct VacuumReport {
    /// Data and metadata files.
    pub files_deleted: u64,
    /// Entries and checkpoints of the Delta log.
    pub log_files_deleted: u64,
    /// The size of all deleted files, those of the log included.
    pub bytes_deleted: u64,
    /// Files that nothing needs, but that are within the grace period.
    pub files_spared: u64,
    /// Unfinished multipart uploads on S3.
    pub uploads_aborted: u64,
}

/// The current state. Fails unless we may write the table and every kept version has its rows: if another engine has
/// damaged the lake, the files that it replaced are needed for the repair.
fn sound_state(table: &DeltaTable, dry_run: bool) -> Result<Arc<LogState>> {
    /// Vacuum keeps a ledger of its own only if it had to look at this many files and versions that no other ledger knew.
    const WORTH_REMEMBERING: usize = 16;
    let before = Kept::at(table, records::current_commit(table)?)?;
    let checked = table.retrying(|_| {
        let (state, head) = records::head(table)?;
        features::check_writable(&state)?;
        let mut census = Census::resume(table, ledger::PATH)?;
        if census.ledger.latest() < head.latest {
            let own = Census::resume(table, ledger::VACUUM_PATH)?;
            census = std::cmp::max_by_key(own, census, |census| census.ledger.latest());
        }

        let known: BTreeSet<u64> = census.ledger.data.keys().copied().collect();
        let counted = census.ledger.latest();
        let kept = Kept::at(table, head)?;
        census.update(table, &state, &kept, |census| check_complete(table, &state, census, &known))?;
        let walked = if census.is_full { kept.head.latest.0 } else { kept.head.latest.0 - counted.0 };
        let opened = census.ledger.data.len() - if census.is_full { 0 } else { known.len() };
        if !dry_run && opened + walked as usize >= WORTH_REMEMBERING {
            census.save_for_vacuum(table)?;
        }
        Ok(state)
    });
    match checked {
        // An expiry has dropped rows meanwhile, so this may be no damage.
        Err(Error::Damaged(_)) if !before.is_current(table)? => sound_state(table, dry_run),
        result => result,
    }
}

/// The time by the store's clock, read from a temporary file that is written for the purpose.
fn store_time(store: &Store) -> Result<i64> {
    let path = format!("{FOLDER}/.{:016x}.tmp", random_bits());
    store.put(&path, Default::default(), Put::Fresh).wait()?;
    let stamp = store.stamp(&path).wait();
    store.discard(vec![path]);
    Ok(stamp?.modified)
}

/// `now`, or the store's time if our clock is far ahead of it. A fast clock would cut the grace period short, and
/// commit a cut-off that dates every later file into the future.
fn trusted_time(store: &Store, objects: &[Object], now: i64) -> Result<i64> {
    let is_plausible = |store_time: i64| now - store_time < CLOCK_SKEW;
    if objects.iter().any(|object| is_plausible(object.stamp.modified)) {
        return Ok(now);
    }
    match store_time(store) {
        Ok(time) => Ok(if is_plausible(time) { now } else { time }),
        // The store's clock has reached at least the time of its newest file.
        Err(error) if error.is(Fault::Full) => {
            Ok(objects.iter().map(|object| object.stamp.modified).max().unwrap_or(0))
        }
        Err(error) => Err(error),
    }
}

fn delete(store: &Store, files: &[&Object]) -> Result<()> {
    store.delete(files.iter().map(|object| object.path.clone()).collect()).wait()
}

/// Commits `cutoff`, after which no writer can commit a file that was begun before it. If the disk has no room for
/// that commit, the files that are `removed` from the table go first, since they need no such fence.
fn fence_writers(lake: &Lake, cutoff: i64, removed: &[&Object]) -> Result<()> {
    let commit = || {
        change(lake, "VACUUM START", |attempt| {
            attempt.head.vacuum_cutoff = attempt.head.vacuum_cutoff.max(cutoff);
            Ok(Step::Commit(()))
        })
    };
    match commit() {
        Err(error) if error.is(Fault::Full) && !removed.is_empty() => delete(&lake.table.store, removed)
            .and_then(|()| commit())
            .map_err(|error| error.after("replaced files have been deleted to make room; run it again".to_owned())),
        result => result,
    }
}

/// Aborts the multipart uploads on S3 of our files that were begun before `cutoff`, and returns their number. A dry
/// run only counts them.
fn abort_uploads(store: &Store, cutoff: i64, dry_run: bool) -> Result<u64> {
    let Backend::Remote(connection) = &store.backend else { return Ok(0) };
    let Some(s3) = connection.client()?.s3.clone() else { return Ok(0) };
    s3.abort_uploads(move |path| begun_at(path).is_some_and(|begun| begun < cutoff), dry_run).wait()
}

/// The number of uploads to abort. A failure is only a warning, because listing uploads takes a permission of its own,
/// and a rule of the bucket can abort them instead.
fn count_old_uploads(store: &Store, cutoff: i64) -> Result<u64> {
    match abort_uploads(store, cutoff, true) {
        Err(error) if !matches!(error, Error::Interrupted) => {
            store.warn(format!("unfinished uploads are left: {error}"));
            Ok(0)
        }
        result => result,
    }
}

pub(crate) fn vacuum(lake: &Lake, options: &VacuumOptions) -> Result<VacuumReport> {
    lake.housekeeper.wait();
    let table = &*lake.table;
    let own_time = chrono::Utc::now().timestamp_micros();
    let sound = sound_state(table, options.dry_run)?;
    let objects = table.store.list("", "")?;
    let now = if options.dry_run { own_time } else { trusted_time(&table.store, &objects, own_time)? };
    let cutoff = now - options.grace.as_micros().min(1 << 62) as i64;
    let cutoffs = Cutoffs { now, begun: cutoff, removed: cutoff.min(now - file_retention(&sound)?.unwrap_or(0)) };

    let find_unneeded = |state: &LogState| unreferenced(&table.store, &objects, [&sound, state], cutoffs);
    let mut uploads_aborted = count_old_uploads(&table.store, cutoff)?;
    let mut unneeded = find_unneeded(&*table.refresh()?)?;

    let unfinished =
        |error: Error| error.after("the vacuum is committed and may have deleted some files; run it again".to_owned());
    if !options.dry_run && (uploads_aborted > 0 || !unneeded.all().is_empty()) {
        fence_writers(lake, cutoff, &unneeded.removed)?;
        lake.housekeeper.wait();
        // A writer may have committed some of the files just before the fence.
        unneeded = find_unneeded(&table.state()).map_err(unfinished)?;
        if uploads_aborted > 0 {
            uploads_aborted = abort_uploads(&table.store, cutoff, false).map_err(unfinished)?;
        }
        delete(&table.store, &unneeded.all()).map_err(unfinished)?;
        // The last checkpoint lists the deleted files, and every open reads it.
        if unneeded.removed.len() >= MANY_FILES {
            write_checkpoint(table).map_err(unfinished)?;
        }
    }

    // The log goes last, since only the log shows that a file which another engine wrote belongs to the lake.
    let log_files = match log_retention(&sound)? {
        Some(retention) => {
            let cutoff = cutoffs.removed.min(now - retention);
            deletable_log_files(&table.store, &objects, sound.checkpoint, cutoff, now).map_err(unfinished)?
        }
        None => Vec::new(),
    };
    if !options.dry_run {
        delete(&table.store, &log_files).map_err(unfinished)?;
    }

    let files = unneeded.all();
    let bytes_deleted = files.iter().chain(&log_files).map(|object| object.stamp.size).sum();
    Ok(VacuumReport {
        files_deleted: files.len() as u64,
        files_spared: unneeded.spared,
        log_files_deleted: log_files.len() as u64,
        bytes_deleted,
        uploads_aborted,
    })
}
