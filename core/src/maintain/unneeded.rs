//! Finds the files outside the Delta log that vacuum may delete: those that can be shown to be the lake's, and to be
//! needed no more.
//!
//! A file is the lake's if the log once listed it, or if it has a name of ours, which holds the time at which the file
//! was begun. A removal is the log's action that takes a file out of the table. Checkpoints keep removals only for a
//! while.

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

/// The times that decide whether a file is old enough to delete, in microseconds.
#[derive(Clone, Copy)]
pub(super) struct Cutoffs {
    pub now: i64,
    /// A file that the log does not mention stays unless it was begun before this time.
    pub begun: i64,
    /// A file that was in the table stays unless it was removed by this time.
    pub removed: i64,
}

/// The files that nothing needs.
#[derive(Default)]
pub(super) struct Unneeded<'a> {
    /// Files that the log has taken out of the table. No writer will add them again.
    pub removed: Vec<&'a Object>,
    /// Files of ours that the log does not mention. A slow writer may still want to commit one.
    pub orphaned: Vec<&'a Object>,
    /// The number of files that are not old enough to delete.
    pub spared: u64,
}

impl<'a> Unneeded<'a> {
    pub fn all(&self) -> Vec<&'a Object> {
        [&self.removed[..], &self.orphaned].concat()
    }
}

/// When each file was last taken out of the table, in milliseconds.
#[derive(Default)]
struct Removals {
    times: HashMap<String, i64>,
}

/// The paths of the file that an action removes, and of its deletion vector. A path outside the lake is left out, since
/// it is not ours to delete.
fn removed_paths(remove: &Remove) -> impl Iterator<Item = String> {
    let vector = remove.deletion_vector.as_ref().and_then(|vector| vector_path(vector).ok()?);
    decode_path(&remove.path).into_iter().chain(vector)
}

/// The log's entries by their versions.
fn log_entries(objects: &[Object]) -> BTreeMap<i64, &Object> {
    let version = |object: &Object| {
        let (version, kind) = parse_path(&object.path)?;
        (kind == LogFile::Entry).then_some(version)
    };
    objects.iter().filter_map(|object| Some((version(object)?, object))).collect()
}

/// Gives `visit` each removal in `entries`, with its entry. Returns false if another clean-up has deleted an entry
/// since the listing.
fn visit_removals(store: &Store, entries: &[&Object], mut visit: impl FnMut(&Object, &Remove)) -> Result<bool> {
    for batch in entries.chunks(64) {
        let reads = Vec::from_iter(batch.iter().map(|entry| store.read(&entry.path, None)));
        for (entry, read) in batch.iter().zip(reads) {
            let actions = match read.wait().and_then(|bytes| actions::from_entry(&bytes)) {
                Err(error) if error.is(Fault::NotFound) => return Ok(false),
                actions => actions.map_err(|error| error.about(&entry.path))?,
            };
            for remove in actions.iter().filter_map(|action| action.remove.as_deref()) {
                visit(entry, remove);
            }
        }
    }
    Ok(true)
}

impl Removals {
    fn add(&mut self, remove: &Remove) {
        for path in removed_paths(remove) {
            let time = self.times.entry(path).or_insert(i64::MIN);
            *time = remove.deletion_timestamp.unwrap_or(0).max(*time);
        }
    }

    /// Adds the removals in the entries up to version `checkpoint`, which checkpoints may have forgotten. Returns the
    /// time, in microseconds, from which those entries are complete: `i64::MIN` if they go back to the first, and
    /// `i64::MAX` if they cannot be relied on.
    fn add_from_log(&mut self, store: &Store, objects: &[Object], checkpoint: i64) -> Result<i64> {
        let entries = log_entries(objects);
        let covered = Vec::from_iter(entries.range(..=checkpoint).map(|(_, entry)| *entry));
        if !visit_removals(store, &covered, |_, remove| self.add(remove))? {
            return Ok(i64::MAX);
        }
        // The log is complete back to the first gap in its entries.
        let unbroken =
            (0..=checkpoint).rev().map_while(|version| Some((version, entries.get(&version)?.stamp.modified)));
        Ok(match unbroken.last() {
            None => i64::MAX,
            Some((0, _)) => i64::MIN,
            Some((_, modified)) => modified,
        })
    }

    /// Corrects the removals dated after `limit` (in milliseconds), which a writer with a fast clock has made. Each
    /// gets the store's time of its log entry, or that of the oldest entry if its own has been cleaned up.
    fn redate(&mut self, store: &Store, objects: &[Object], limit: i64) -> Result<()> {
        let entries = Vec::from_iter(log_entries(objects).into_values());
        let Some(oldest) = entries.first() else { return Ok(()) };
        let doubtful = self.times.iter().filter(|(_, time)| **time > limit);
        let mut times: HashMap<String, i64> =
            doubtful.map(|(path, _)| (path.clone(), oldest.stamp.modified / 1000)).collect();
        let redate = |entry: &Object, remove: &Remove| {
            for path in removed_paths(remove) {
                times.entry(path).and_modify(|time| *time = entry.stamp.modified / 1000);
            }
        };
        if visit_removals(store, &entries, redate)? {
            self.times.extend(times);
        }
        Ok(())
    }
}

/// Hadoop keeps a checksum of FILE in .FILE.crc, which is kept or deleted with FILE. Returns FILE for such a path, and
/// any other path unchanged.
pub(super) fn checksummed_path(path: &str) -> String {
    let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    format!("{folder}{}", name.strip_prefix('.').and_then(|name| name.strip_suffix(".crc")).unwrap_or(name))
}

/// A file that is not live, with the path that decides its fate: see [`checksummed_path`].
type Candidate<'a> = (&'a Object, String);

/// The files outside the log and `_ndlake/` that neither state uses as a data file or a deletion vector.
fn not_live<'a>(objects: &'a [Object], states: [&LogState; 2]) -> Result<Vec<Candidate<'a>>> {
    let live = states.map(LogState::live_paths);
    let vectors = states.iter().flat_map(|state| state.files()).filter_map(|file| file.add.deletion_vector.as_ref());
    let live_vectors = vectors.filter_map(|vector| vector_path(vector).transpose()).collect::<Result<HashSet<_>>>()?;

    let mut candidates = Vec::new();
    for object in objects {
        if object.path.starts_with(FOLDER) || object.path.starts_with("_ndlake/") {
            continue;
        }
        let path = checksummed_path(&object.path);
        if !live.iter().any(|live| live.contains(&*path)) && !live_vectors.contains(&path) {
            candidates.push((object, path));
        }
    }
    Ok(candidates)
}

/// Sorts out the files among `objects` that are live in neither of two states. The later state comes second.
pub(super) fn unreferenced<'a>(
    store: &Store,
    objects: &'a [Object],
    states: [&LogState; 2],
    cutoffs: Cutoffs,
) -> Result<Unneeded<'a>> {
    let candidates = not_live(objects, states)?;

    let [_, state] = states;
    let mut removals = Removals::default();
    for remove in state.tombstones()?.iter() {
        removals.add(remove);
    }
    // `removals` has every removal that was made from this time on.
    let mut complete_since = match state.checkpoint {
        ..0 => i64::MIN,
        _ => cutoffs.now - file_retention(state)?.unwrap_or(TOMBSTONE_RETENTION).min(TOMBSTONE_RETENTION),
    };
    let needs_older_removals = |path: &str| {
        !removals.times.contains_key(path) && (cutoffs.removed < complete_since || begun_at(path).is_none())
    };
    if candidates.iter().any(|(_, path)| needs_older_removals(path)) {
        complete_since = complete_since.min(removals.add_from_log(store, objects, state.checkpoint)?);
    }
    let latest_plausible = (cutoffs.now + CLOCK_SKEW) / 1000;
    if candidates.iter().any(|(_, path)| removals.times.get(path).is_some_and(|&time| time > latest_plausible)) {
        removals.redate(store, objects, latest_plausible)?;
    }

    let mut unneeded = Unneeded::default();
    for (object, path) in candidates {
        // The time in the name of a removed file does not count, since a vacuum with a fast clock can put it ahead.
        match (removals.times.get(&path), begun_at(&path)) {
            (Some(&removed), _) if removed <= cutoffs.removed / 1000 => unneeded.removed.push(object),
            // Without a known removal, a file may go only if every removal that is too recent would be known.
            (None, Some(begun)) if begun < cutoffs.begun && complete_since <= cutoffs.removed => {
                unneeded.orphaned.push(object)
            }
            // Nothing shows that this file is the lake's.
            (None, None) => {}
            _ => unneeded.spared += 1,
        }
    }
    Ok(unneeded)
}
