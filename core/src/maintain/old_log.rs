//! Finds the files of the Delta log that vacuum may delete: those that an old checkpoint has made unnecessary.
//!
//! A sidecar is a file that holds some of a checkpoint's actions. All times are in microseconds.

use std::collections::HashSet;

use ndlake_array::{Fault, Result};

use super::unneeded::checksummed_path;
use crate::delta::paths::{LogFile, SIDECARS, parse_path};
use crate::delta::replay::sidecars_of;
use crate::store::backend::Store;
use crate::store::object::Object;

const SECOND: i64 = 1_000_000;
/// Delta's bound on the time between writing a checkpoint's first sidecar and writing the checkpoint itself.
const CHECKPOINT_TIME: i64 = 24 * 3600 * SECOND;

/// The Delta version of a checkpoint that is one file, classic or v2.
fn checkpoint_version(object: &Object) -> Option<i64> {
    let (version, kind) = parse_path(&object.path)?;
    matches!(kind, LogFile::Checkpoint | LogFile::CheckpointV2).then_some(version)
}

/// Whether `object` is an abandoned temporary file of ours. A file that a writer is about to publish is only moments
/// old.
fn is_leftover(object: &Object, cutoff: i64) -> bool {
    let random = object
        .path
        .strip_prefix("_delta_log/.")
        .or(object.path.strip_prefix("_ndlake/."))
        .and_then(|name| name.strip_suffix(".tmp"));
    random.is_some_and(|random| random.len() == 16 && u64::from_str_radix(random, 16).is_ok())
        && object.stamp.modified < cutoff - 60 * SECOND
}

/// The sidecars older than `cutoff` that belong neither to a checkpoint of version `first_kept` or later, nor to one
/// that may still be being written.
fn unused_sidecars<'a>(
    store: &Store,
    objects: &'a [Object],
    first_kept: i64,
    cutoff: i64,
    now: i64,
) -> Result<Vec<&'a Object>> {
    let is_old_sidecar = |object: &&Object| object.path.starts_with(SIDECARS) && object.stamp.modified < cutoff;
    let mut sidecars = Vec::from_iter(objects.iter().filter(is_old_sidecar));
    if sidecars.is_empty() {
        return Ok(sidecars);
    }

    let mut kept = HashSet::new();
    let mut superseded = HashSet::new();
    for object in objects {
        let Some(version) = checkpoint_version(object) else { continue };
        match sidecars_of(store, &object.path) {
            // Another clean-up has deleted the checkpoint since the listing.
            Err(error) if error.is(Fault::NotFound) => return Ok(Vec::new()),
            named if version >= first_kept => kept.extend(named?),
            named => superseded.extend(named?),
        }
    }

    sidecars.retain(|sidecar| {
        // Hadoop's checksum of a sidecar is kept or deleted with that sidecar.
        let path = checksummed_path(&sidecar.path);
        !kept.contains(&path) && (superseded.contains(&path) || sidecar.stamp.modified < now - CHECKPOINT_TIME)
    });
    Ok(sidecars)
}

/// The log files to delete, oldest first, followed by the unused sidecars. The log is kept from the newest checkpoint
/// that is older than `cutoff` and whose version is at most `checkpoint`.
pub(super) fn deletable_log_files<'a>(
    store: &Store,
    objects: &'a [Object],
    checkpoint: i64,
    cutoff: i64,
    now: i64,
) -> Result<Vec<&'a Object>> {
    let old = || objects.iter().filter(|object| object.stamp.modified < cutoff);
    let first_kept = old().filter_map(checkpoint_version).filter(|&version| version <= checkpoint).max().unwrap_or(0);

    let is_behind = |object: &Object| parse_path(&object.path).is_some_and(|(version, _)| version < first_kept);
    let mut files = Vec::from_iter(old().filter(|object| is_leftover(object, cutoff) || is_behind(object)));
    files.sort_by_key(|object| &object.path);
    files.extend(unused_sidecars(store, objects, first_kept, cutoff, now)?);
    Ok(files)
}
