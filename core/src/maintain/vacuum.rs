//! Vacuum: deletes the files that no commit names, and the log behind an old checkpoint.

use std::collections::HashMap;
use std::time::Duration;

use crate::storage::commit::Step;
use crate::storage::file::{begun_at, decode_path};
use crate::storage::log::{self, LogState};
use crate::storage::store::{Backend, Object};
use crate::{Lake, Result};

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

/// The files in the partitions that are not live, and were neither begun nor replaced since
/// `cutoff`; and the number of those that were.
fn unreferenced<'a>(objects: &'a [Object], state: &LogState, cutoff: i64) -> Result<(Vec<&'a Object>, u64)> {
    let live = state.live_paths();
    let removed: HashMap<String, i64> = state
        .tombstones()?
        .iter()
        .map(|remove| Ok((decode_path(&remove.path)?, remove.deletion_timestamp.unwrap_or(0))))
        .collect::<Result<_>>()?;
    let (mut old, mut spared) = (Vec::new(), 0);
    for object in objects {
        // Hadoop keeps a checksum of FILE in .FILE.crc.
        let (folder, name) = object.path.rsplit_once('/').unwrap_or_default();
        let owner = name
            .strip_prefix('.')
            .and_then(|name| name.strip_suffix(".crc"))
            .map_or_else(|| object.path.clone(), |name| format!("{folder}/{name}"));
        let is_old = begun_at(&owner).unwrap_or(object.modified) < cutoff
            && removed.get(&owner).is_none_or(|&millis| millis <= cutoff / 1000);
        if folder.starts_with("kind=") && !live.contains(&*owner) {
            if is_old { old.push(object) } else { spared += 1 }
        }
    }
    Ok((old, spared))
}

/// The log files before the newest checkpoint that is older than `cutoff`, oldest first.
fn superseded<'a>(objects: &'a [Object], state: &LogState, cutoff: i64) -> Vec<&'a Object> {
    let old = || objects.iter().filter(|object| object.modified < cutoff);
    let checkpoints = old()
        .filter_map(|object| log::parse_path(&object.path))
        .filter(|&(version, rest)| rest == "checkpoint.parquet" && version <= state.checkpoint);
    let first_kept = checkpoints.map(|(version, _)| version).max().unwrap_or(0);
    // A temporary file that a writer is about to link is never more than moments old.
    let is_leftover = |object: &Object| {
        object.path.starts_with("_delta_log/.")
            && object.path.ends_with(".tmp")
            && object.modified < cutoff - 60_000_000
    };
    let mut files: Vec<&Object> = old()
        .filter(|object| {
            is_leftover(object) || log::parse_path(&object.path).is_some_and(|(version, _)| version < first_kept)
        })
        .collect();
    files.sort_by_key(|object| &object.path);
    files
}

impl Lake {
    /// Deletes the files that compaction and expiry replaced, and those of writers that crashed.
    pub fn vacuum(&self, options: &VacuumOptions) -> Result<VacuumReport> {
        self.settle();
        self.current_commit()?;
        let table = &*self.table;
        let cutoff = chrono::Utc::now().timestamp_micros() - options.grace.as_micros().min(1 << 62) as i64;
        let objects = table.store.list("", "")?;
        let abort_uploads = |dry_run| match &table.store.backend {
            Backend::Remote(remote) => remote.s3.clone().map_or(Ok(0), |s3| {
                s3.abort_uploads(
                    move |path| path.starts_with("kind=") && begun_at(path).is_some_and(|begun| begun < cutoff),
                    dry_run,
                )
                .wait()
            }),
            Backend::Local(_) => Ok(0),
        };
        let mut uploads_aborted = abort_uploads(true)?;
        let (mut files, mut files_spared) = unreferenced(&objects, &*table.refresh()?, cutoff)?;
        if !options.dry_run && (uploads_aborted > 0 || !files.is_empty()) {
            // From this commit on, no writer can commit a file that was begun before the cut-off.
            self.change("VACUUM START", |attempt| {
                attempt.head.vacuum_cutoff = attempt.head.vacuum_cutoff.max(cutoff);
                Ok(Step::Commit(()))
            })?;
            self.settle();
            (files, files_spared) = unreferenced(&objects, &table.state(), cutoff)?;
            uploads_aborted = if uploads_aborted > 0 { abort_uploads(false)? } else { 0 };
        }
        let log_files = superseded(&objects, &table.state(), cutoff);
        if !options.dry_run {
            table.store.delete(files.iter().chain(&log_files).map(|object| object.path.clone()).collect()).wait()?;
        }
        let bytes_deleted = files.iter().chain(&log_files).map(|object| object.size).sum();
        Ok(VacuumReport {
            files_deleted: files.len() as u64,
            files_spared,
            log_files_deleted: log_files.len() as u64,
            bytes_deleted,
            uploads_aborted,
        })
    }
}
