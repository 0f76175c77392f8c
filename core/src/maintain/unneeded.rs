//! Which files outside the log can be shown to be the lake's, and to be needed no more.

use std::collections::{BTreeMap, HashMap, HashSet};

use ndlake_array::{Fault, Result};

use crate::delta::actions::{self, Remove};
use crate::delta::deleted_rows::vector_path;
use crate::delta::live_file::{begun_at, decode_path};
use crate::delta::paths::{FOLDER, LogFile, parse_path};
use crate::delta::properties::{TOMBSTONE_RETENTION, file_retention};
use crate::delta::state::LogState;
use crate::store::backend::Store;
use crate::store::object::Object;

/// By how many microseconds two clocks may differ before one is taken to be wrong. S3 allows as much.
pub(super) const CLOCK_SKEW: i64 = 15 * 60 * 1_000_000;

/// In microseconds.
#[derive(Clone, Copy)]
pub(super) struct Cutoffs {
    pub now: i64,
    /// A file stays unless it was begun before this,
    pub begun: i64,
    /// and taken out of the table before this.
    pub removed: i64,
}

/// The files that nothing needs.
#[derive(Default)]
pub(super) struct Unneeded<'a> {
    /// Those that the log has taken out of the table. No writer will add them again.
    pub removed: Vec<&'a Object>,
    /// Those of which the log says nothing. A slow writer may still want to commit one.
    pub orphaned: Vec<&'a Object>,
    /// The number of those that are not old enough.
    pub spared: u64,
}

impl<'a> Unneeded<'a> {
    pub fn all(&self) -> Vec<&'a Object> {
        [&self.removed[..], &self.orphaned].concat()
    }
}

/// When each file was last taken out of the table, in milliseconds.
#[derive(Default)]
struct Removals(HashMap<String, i64>);

/// The paths of the file that an action removes, and of its deletion vector. One outside the lake is not ours to delete.
fn removed_paths(remove: &Remove) -> impl Iterator<Item = String> {
    let vector = remove.deletion_vector.as_ref().and_then(|vector| vector_path(vector).ok()?);
    decode_path(&remove.path).into_iter().chain(vector)
}

/// The log's entries by their versions.
fn entries(objects: &[Object]) -> BTreeMap<i64, &Object> {
    let version =
        |object: &Object| parse_path(&object.path).filter(|(_, kind)| *kind == LogFile::Entry).map(|parsed| parsed.0);
    objects.iter().filter_map(|object| Some((version(object)?, object))).collect()
}

/// Gives `visit` each removal with its entry. False if an entry is gone, because another clean-up is at work.
fn visit_removals(store: &Store, entries: &[&Object], mut visit: impl FnMut(&Object, &Remove)) -> Result<bool> {
    for batch in entries.chunks(64) {
        let reads = Vec::from_iter(batch.iter().map(|entry| store.read(&entry.path, None)));
        for (entry, read) in batch.iter().zip(reads) {
            let actions = match read.wait().and_then(|bytes| actions::from_entry(&bytes)) {
                Err(error) if error.is(Fault::NotFound) => return Ok(false),
                actions => actions.map_err(|error| error.about(&entry.path))?,
            };
            actions.iter().filter_map(|action| action.remove.as_deref()).for_each(|remove| visit(entry, remove));
        }
    }
    Ok(true)
}

impl Removals {
    fn add(&mut self, remove: &Remove) {
        for path in removed_paths(remove) {
            let time = self.0.entry(path).or_insert(i64::MIN);
            *time = remove.deletion_timestamp.unwrap_or(0).max(*time);
        }
    }

    /// Adds those that checkpoints have forgotten, and returns the time from which the log has them all.
    fn add_from_log(&mut self, store: &Store, objects: &[Object], checkpoint: i64) -> Result<i64> {
        let entries = entries(objects);
        let covered = Vec::from_iter(entries.range(..=checkpoint).map(|(_, entry)| *entry));
        if !visit_removals(store, &covered, |_, remove| self.add(remove))? {
            return Ok(i64::MAX);
        }
        let unbroken =
            (0..=checkpoint).rev().map_while(|version| Some((version, entries.get(&version)?.stamp.modified)));
        Ok(unbroken.last().map_or(i64::MAX, |(version, modified)| if version == 0 { i64::MIN } else { modified }))
    }

    /// Redates the removals after `limit`, which a writer with a fast clock has made, by the store's time of their
    /// entries. A removal whose entry has been cleaned up is older than the first that is left.
    fn redate(&mut self, store: &Store, objects: &[Object], limit: i64) -> Result<()> {
        let entries = Vec::from_iter(entries(objects).into_values());
        let Some(oldest) = entries.first() else { return Ok(()) };
        let doubtful = self.0.iter().filter(|(_, time)| **time > limit);
        let mut times: HashMap<String, i64> =
            doubtful.map(|(path, _)| (path.clone(), oldest.stamp.modified / 1000)).collect();
        let note = |entry: &Object, remove: &Remove| {
            for path in removed_paths(remove) {
                times.entry(path).and_modify(|time| *time = entry.stamp.modified / 1000);
            }
        };
        if visit_removals(store, &entries, note)? {
            self.0.extend(times);
        }
        Ok(())
    }
}

/// Hadoop keeps a checksum of FILE in .FILE.crc, which goes with it.
pub(super) fn owner(path: &str) -> String {
    let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    format!("{folder}{}", name.strip_prefix('.').and_then(|name| name.strip_suffix(".crc")).unwrap_or(name))
}

/// The files that are live in neither of two states, and that have a name of ours or were once in the table.
pub(super) fn unreferenced<'a>(
    store: &Store,
    objects: &'a [Object],
    states: [&LogState; 2],
    cutoffs: Cutoffs,
) -> Result<Unneeded<'a>> {
    let live = states.map(LogState::live_paths);
    let vectors = states.iter().flat_map(|state| state.files()).filter_map(|file| file.add.deletion_vector.as_ref());
    let live_vectors = vectors.filter_map(|vector| vector_path(vector).transpose()).collect::<Result<HashSet<_>>>()?;
    let dead: Vec<(&Object, String)> = objects
        .iter()
        .filter(|object| !object.path.starts_with(FOLDER) && !object.path.starts_with("_ndlake/"))
        .map(|object| (object, owner(&object.path)))
        .filter(|(_, owner)| !live.iter().any(|live| live.contains(&**owner)) && !live_vectors.contains(owner))
        .collect();

    let state = states[1];
    let mut removals = Removals::default();
    state.tombstones()?.iter().for_each(|remove| removals.add(remove));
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
    let plausible = (cutoffs.now + CLOCK_SKEW) / 1000;
    if dead.iter().any(|(_, owner)| removals.0.get(owner).is_some_and(|&time| time > plausible)) {
        removals.redate(store, objects, plausible)?;
    }

    let mut unneeded = Unneeded::default();
    for (object, owner) in dead {
        // The time in the name of a removed file does not count. After a vacuum with a fast clock, it lies ahead.
        match (removals.0.get(&owner), begun_at(&owner)) {
            (Some(&removed), _) if removed <= cutoffs.removed / 1000 => unneeded.removed.push(object),
            (None, Some(begun)) if begun < cutoffs.begun && horizon <= cutoffs.removed => {
                unneeded.orphaned.push(object)
            }
            (None, None) => {}
            _ => unneeded.spared += 1,
        }
    }
    Ok(unneeded)
}
