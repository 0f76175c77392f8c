//! Which stored files can be shown to be the lake's, and to be needed no more.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ndlake_array::{Fault, Result};

use crate::delta::actions::{self, Remove};
use crate::delta::live_file::{begun_at, decode_path};
use crate::delta::paths::{FOLDER, parse_path};
use crate::delta::properties::{TOMBSTONE_RETENTION, file_retention};
use crate::delta::state::LogState;
use crate::store::backend::Store;
use crate::store::object::Object;

/// In microseconds.
#[derive(Clone, Copy)]
pub(super) struct Cutoffs {
    pub now: i64,
    /// A file stays unless it was begun before this,
    pub begun: i64,
    /// and taken out of the table before this.
    pub removed: i64,
}

/// When each file was last taken out of the table, in milliseconds.
#[derive(Default)]
struct Removals(HashMap<String, i64>);

impl Removals {
    fn add(&mut self, removes: impl IntoIterator<Item = Arc<Remove>>) {
        // A file outside the lake is not ours to delete.
        for (path, remove) in removes.into_iter().filter_map(|remove| Some((decode_path(&remove.path).ok()?, remove))) {
            let time = self.0.entry(path).or_insert(i64::MIN);
            *time = remove.deletion_timestamp.unwrap_or(0).max(*time);
        }
    }

    /// Adds those that checkpoints have forgotten, and returns the time from which the log has them all.
    fn add_from_log(&mut self, store: &Store, objects: &[Object], checkpoint: i64) -> Result<i64> {
        let is_covered = |(version, rest): &(i64, &str)| *rest == "json" && *version <= checkpoint;
        let entries: BTreeMap<i64, &Object> = objects
            .iter()
            .filter_map(|object| Some((parse_path(&object.path).filter(is_covered)?.0, object)))
            .collect();
        for batch in Vec::from_iter(entries.values()).chunks(64) {
            for (object, read) in
                batch.iter().map(|object| (object, store.read(&object.path, None))).collect::<Vec<_>>()
            {
                match read.wait().and_then(|entry| actions::from_entry(&entry)) {
                    Ok(actions) => self.add(actions.into_iter().filter_map(|action| action.remove)),
                    // Another clean-up is at work.
                    Err(error) if error.is(Fault::NotFound) => return Ok(i64::MAX),
                    Err(error) => return Err(error.about(&object.path)),
                }
            }
        }
        let unbroken =
            (0..=checkpoint).rev().map_while(|version| Some((version, entries.get(&version)?.stamp.modified)));
        Ok(unbroken.last().map_or(i64::MAX, |(version, modified)| if version == 0 { i64::MIN } else { modified }))
    }
}

/// Hadoop keeps a checksum of FILE in .FILE.crc, which goes with it.
fn owner(path: &str) -> String {
    let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    format!("{folder}{}", name.strip_prefix('.').and_then(|name| name.strip_suffix(".crc")).unwrap_or(name))
}

/// The files that are live in neither of two states, that have a name of ours or were once in the
/// table, and that are old enough; and the number of those that are not old enough.
pub(super) fn unreferenced<'a>(
    store: &Store,
    objects: &'a [Object],
    states: [&LogState; 2],
    cutoffs: Cutoffs,
) -> Result<(Vec<&'a Object>, u64)> {
    let (live, state, mut removals) = (states.map(LogState::live_paths), states[1], Removals::default());
    let dead: Vec<(&Object, String)> = objects
        .iter()
        .filter(|object| !object.path.starts_with(FOLDER) && !object.path.starts_with("_ndlake/"))
        .map(|object| (object, owner(&object.path)))
        .filter(|(_, owner)| !live.iter().any(|live| live.contains(&**owner)))
        .collect();
    removals.add(state.tombstones()?);
    // The removals are complete from this time on.
    let mut horizon = match state.checkpoint {
        ..0 => i64::MIN,
        _ => cutoffs.now - file_retention(state)?.unwrap_or(TOMBSTONE_RETENTION).min(TOMBSTONE_RETENTION),
    };
    let is_unclear =
        |owner: &str| !removals.0.contains_key(owner) && (cutoffs.removed < horizon || begun_at(owner).is_none());
    if dead.iter().any(|(_, owner)| is_unclear(owner)) {
        horizon = horizon.min(removals.add_from_log(store, objects, state.checkpoint)?);
    }
    let (mut old, mut spared) = (Vec::new(), 0);
    for (object, owner) in dead {
        let (begun, removed) = (begun_at(&owner), removals.0.get(&owner));
        let is_old = begun.is_none_or(|begun| begun < cutoffs.begun)
            && removed.map_or(horizon <= cutoffs.removed, |&millis| millis <= cutoffs.removed / 1000);
        if begun.is_some() || removed.is_some() {
            if is_old { old.push(object) } else { spared += 1 }
        }
    }
    Ok((old, spared))
}

/// The log files before the newest checkpoint up to `checkpoint` that is older than `cutoff`, oldest first.
pub(super) fn superseded(objects: &[Object], checkpoint: i64, cutoff: i64) -> Vec<&Object> {
    let old = || objects.iter().filter(|object| object.stamp.modified < cutoff);
    let checkpoints = old()
        .filter_map(|object| parse_path(&object.path))
        .filter(|&(version, rest)| rest == "checkpoint.parquet" && version <= checkpoint);
    let first_kept = checkpoints.map(|(version, _)| version).max().unwrap_or(0);
    // A temporary file that a writer is about to link is never more than moments old.
    let is_leftover = |object: &Object| {
        let random = object.path.strip_prefix("_delta_log/.").and_then(|name| name.strip_suffix(".tmp"));
        random.is_some_and(|random| random.len() == 16 && u64::from_str_radix(random, 16).is_ok())
            && object.stamp.modified < cutoff - 60_000_000
    };
    let mut files: Vec<&Object> = old()
        .filter(|object| {
            is_leftover(object) || parse_path(&object.path).is_some_and(|(version, _)| version < first_kept)
        })
        .collect();
    files.sort_by_key(|object| &object.path);
    files
}
