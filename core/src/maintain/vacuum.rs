//! Vacuum: deletes the files that no commit names, and the log behind an old checkpoint.

use std::sync::Arc;
use std::time::Duration;

use ndlake_array::{Error, Result};

use super::inventory::check_whole;
use super::unneeded::{Cutoffs, superseded, unreferenced};
use crate::delta::features;
use crate::delta::live_file::begun_at;
use crate::delta::properties::{file_retention, log_retention};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::metadata::attempt::Step;
use crate::metadata::records;
use crate::store::backend::Backend;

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
    /// The size of both.
    pub bytes_deleted: u64,
    /// Files that nothing needs, but that are within the grace period.
    pub files_spared: u64,
    /// Unfinished multipart uploads on S3.
    pub uploads_aborted: u64,
}

/// The current state, if we may write it and every kept version has its rows. The files that
/// another engine replaced when it damaged the lake are those that repair it.
fn sound_state(table: &DeltaTable) -> Result<Arc<LogState>> {
    let expired = records::current_commit(table)?.expired.clone();
    let checked = table.retrying(|_| {
        let (state, head) = records::head(table)?;
        features::check_writable(&state).and_then(|()| check_whole(table, &state, &head)).map(|()| state)
    });
    match checked {
        Err(Error::Damaged(_)) if records::current_commit(table)?.expired != expired => sound_state(table),
        result => result,
    }
}

pub(crate) fn vacuum(lake: &Lake, options: &VacuumOptions) -> Result<VacuumReport> {
    lake.housekeeper.wait();
    let (table, now) = (&*lake.table, chrono::Utc::now().timestamp_micros());
    let sound = sound_state(table)?;
    let cutoff = now - options.grace.as_micros().min(1 << 62) as i64;
    let cutoffs = Cutoffs { now, begun: cutoff, removed: cutoff.min(now - file_retention(&sound)?.unwrap_or(0)) };
    let objects = table.store.list("", "")?;
    let abort_uploads = |dry_run| match &table.store.backend {
        Backend::Remote(connection) => connection.client()?.s3.clone().map_or(Ok(0), |s3| {
            s3.abort_uploads(move |path| begun_at(path).is_some_and(|begun| begun < cutoff), dry_run).wait()
        }),
        Backend::Local(_) => Ok(0),
    };
    let find = |state: &LogState| unreferenced(&table.store, &objects, [&sound, state], cutoffs);
    // Listing them takes a right of its own, and a rule of the bucket can abort them instead.
    let mut uploads_aborted = abort_uploads(true).or_else(|error| match error {
        Error::Interrupted => Err(error),
        _ => {
            table.store.warn(format!("unfinished uploads are left: {error}"));
            Ok(0)
        }
    })?;
    let (mut files, mut files_spared) = find(&*table.refresh()?)?;
    let unfinished =
        |error: Error| error.after("the vacuum is committed and may have deleted some files; run it again".to_owned());
    if !options.dry_run && (uploads_aborted > 0 || !files.is_empty()) {
        // From this commit on, no writer can commit a file that was begun before the cut-off.
        change(lake, "VACUUM START", |attempt| {
            attempt.head.vacuum_cutoff = attempt.head.vacuum_cutoff.max(cutoff);
            Ok(Step::Commit(()))
        })?;
        lake.housekeeper.wait();
        (files, files_spared) = find(&table.state()).map_err(unfinished)?;
        uploads_aborted = if uploads_aborted > 0 { abort_uploads(false).map_err(unfinished)? } else { 0 };
        table.store.delete(files.iter().map(|object| object.path.clone()).collect()).wait().map_err(unfinished)?;
    }
    // The log goes last, since it alone tells that a file of another engine's was the lake's.
    let log_cutoff = log_retention(&sound)?.map(|retention| cutoffs.removed.min(now - retention));
    let log_files = log_cutoff.map_or(Vec::new(), |cutoff| superseded(&objects, sound.checkpoint, cutoff));
    if !options.dry_run {
        table.store.delete(log_files.iter().map(|object| object.path.clone()).collect()).wait().map_err(unfinished)?;
    }
    let bytes_deleted = files.iter().chain(&log_files).map(|object| object.stamp.size).sum();
    Ok(VacuumReport {
        files_deleted: files.len() as u64,
        files_spared,
        log_files_deleted: log_files.len() as u64,
        bytes_deleted,
        uploads_aborted,
    })
}
