//! Finding and reading the log files that lead to the current state.

use std::collections::BTreeMap;

use bytes::Bytes;
use ndlake_array::{Error, Fault, Result, fail};

use super::head_hint::{HINT, HeadHint};
use super::last_entry::LastEntry;
use super::live_file::decode_path;
use super::paths::{FOLDER, LogFile, MAX_VERSION, POINTER, SIDECARS, checkpoint_path, entry_path, parse_path, stem};
use super::section::Section;
use super::state::LogState;
use super::{actions, features};
use crate::parallel::Pending;
use crate::store::backend::{Backend, Store};
use crate::store::local::Folder;

/// The log from some Delta version on.
#[derive(Default)]
struct Listing {
    /// The newest complete checkpoint, and its parts.
    checkpoint: Option<(i64, Vec<String>)>,
    /// Ascending.
    entries: Vec<i64>,
}

impl Listing {
    fn of(store: &Store, from: i64) -> Result<Self> {
        let mut listing = Listing::default();
        let mut checkpoints = BTreeMap::<(i64, usize), Vec<String>>::new();
        let after = if from > 0 { stem(from) } else { String::new() };
        let mut objects = store.list(FOLDER, &after)?;
        // OneLake answers every listing from an offset with nothing.
        if objects.is_empty() && from > 0 && store.is_remote() {
            objects = store.list(FOLDER, "")?;
        }
        for object in objects.into_iter().filter(|object| object.path > after) {
            let Some((version, kind)) = parse_path(&object.path) else { continue };
            match kind {
                LogFile::Entry => listing.entries.push(version),
                LogFile::Checkpoint => checkpoints.entry((version, 0)).or_default().push(object.path),
                LogFile::CheckpointV2 => drop(checkpoints.insert((version, 1), vec![object.path])),
                LogFile::CheckpointPart(parts) => checkpoints.entry((version, parts)).or_default().push(object.path),
                LogFile::Other => {}
            }
        }
        listing.entries.sort_unstable();
        listing.checkpoint = checkpoints
            .into_iter()
            .rfind(|((_, parts), found)| found.len() == (*parts).max(1))
            .map(|((version, _), found)| (version, found));
        Ok(listing)
    }

    /// A folder is listed whole or not at all, so this asks for the likely names instead.
    /// `None` if the pointer cannot be trusted.
    fn probe(folder: &Folder, from: i64, pointer: i64) -> Result<Option<Self>> {
        /// Looking past the last entry notices a gap, which would otherwise roll the lake back.
        const LOOK_AHEAD: i64 = 12;
        let checkpoint = (pointer >= 0).then(|| (pointer, vec![checkpoint_path(pointer)]));
        let first = from.max(pointer).max(0);
        let mut end = first;
        while folder.exists(&entry_path(end))? {
            end += 1;
        }
        for version in end + 1..end + LOOK_AHEAD {
            if folder.exists(&entry_path(version))? {
                return Ok(None);
            }
        }
        let is_whole = end > first && (pointer < 0 || folder.exists(&checkpoint_path(pointer))?);
        Ok(is_whole.then(|| Listing { checkpoint, entries: (first..end).collect() }))
    }

    /// Covers at least the versions from `from` on; or from the last checkpoint, if that is later.
    fn from(store: &Store, from: i64) -> Result<Self> {
        let pointer = match &store.backend {
            Backend::Remote(_) if from >= 0 => return Listing::of(store, from),
            Backend::Remote(_) => {
                let hint = store.read(HINT, None);
                let pointer = read_pointer(store)?;
                hint.wait().iter().for_each(|hint| HeadHint::follow(store, hint, pointer));
                pointer
            }
            Backend::Local(_) => read_pointer(store)?,
        };
        if let Backend::Local(folder) = &store.backend
            && let Some(listing) = Listing::probe(folder, from, pointer)?
        {
            return Ok(listing);
        }
        let listing = Listing::of(store, pointer.max(from))?;
        if pointer > from && listing.checkpoint.is_none() && listing.entries.is_empty() {
            fail!(Damaged, "{POINTER} names Delta version {pointer}, but the log ends before it");
        }
        if pointer > from && listing.checkpoint.is_none() { Listing::of(store, from) } else { Ok(listing) }
    }

    fn checkpoint_version(&self) -> i64 {
        self.checkpoint.as_ref().map_or(-1, |checkpoint| checkpoint.0)
    }
}

fn read_pointer(store: &Store) -> Result<i64> {
    let pointer =
        store.read_if_present(POINTER)?.and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
    Ok(pointer.and_then(|pointer| pointer["version"].as_i64()).filter(|&version| version < MAX_VERSION).unwrap_or(-1))
}

/// `None` if clean-up has taken the entry.
fn unless_gone(entry: Pending<Bytes>) -> Result<Option<Bytes>> {
    match entry.wait() {
        Err(error) if error.is(Fault::NotFound) => Ok(None),
        entry => entry.map(Some),
    }
}

/// The path of a sidecar that a v2 checkpoint names.
fn sidecar_path(name: &str) -> Result<String> {
    Ok(format!("{SIDECARS}/{}", decode_path(name.rsplit('/').next().unwrap_or_default())?))
}

/// The paths of the sidecars that one file of a checkpoint names.
pub(crate) fn sidecars_of(store: &Store, path: &str) -> Result<Vec<String>> {
    let bytes = store.read(path, None).wait()?;
    let mut actions = Vec::new();
    if path.ends_with(".json") {
        actions = actions::from_entry(&bytes).map_err(|error| error.about(path))?;
    } else {
        for section in Section::all(path.to_owned(), bytes)?.iter().filter(|section| section.may_have_sidecars()) {
            actions.extend(section.actions()?);
        }
    }
    actions.into_iter().filter_map(|action| action.sidecar).map(|sidecar| sidecar_path(&sidecar.path)).collect()
}

/// The state in the parts of a checkpoint, and in the sidecars that those of a v2 checkpoint name.
fn load_checkpoint(store: &Store, version: i64, mut parts: Vec<(String, Pending<Bytes>)>) -> Result<LogState> {
    let mut state = LogState::empty();
    for _ in ["checkpoint", "sidecars"] {
        let mut sections = Vec::new();
        for (path, part) in parts {
            if path.ends_with(".json") {
                state.apply(version, actions::from_entry(&part.wait()?).map_err(|error| error.about(&path))?)?;
            } else {
                sections.extend(Section::all(path, part.wait()?)?);
            }
        }
        state.add_sections(version, sections)?;
        let start = |name: String| {
            let path = sidecar_path(&name)?;
            Ok((path.clone(), store.read(&path, None)))
        };
        parts = std::mem::take(&mut state.sidecars).into_iter().map(start).collect::<Result<_>>()?;
    }
    Ok(state)
}

/// The error for a log that no longer has the entry which we read as `version`, and had no checkpoint to cover it.
fn why_entry_is_lost(store: &Store, version: i64) -> Result<Error> {
    let path = entry_path(version);
    let listing = Listing::from(store, version)?;
    Ok(if listing.checkpoint_version() >= version {
        Error::storage(Fault::NotFound, path, "it was cleaned up while the log was listed")
    } else if listing.entries.contains(&version) {
        store.replaced()
    } else {
        Error::Damaged(format!(
            "{path} has gone since the lake was opened; if the lake was deleted or put back from a backup, open it again"
        ))
    })
}

/// The current state, or `None` if `known` is still current.
pub(super) fn catch_up(store: &Store, known: &LogState) -> Result<Option<LogState>> {
    let known_entry = LastEntry::read(store, known);
    let listing = Listing::from(store, known.version)?;
    let newest_checkpoint = listing.checkpoint_version();
    let has_gap = known.version >= 0 && !known_entry.still_stands()?;
    if has_gap && newest_checkpoint < known.version {
        return Err(why_entry_is_lost(store, known.version)?);
    }
    // Entries at or below a checkpoint are never trusted: after a clean-up, a writer with an old
    // view may have created one of them anew.
    let checkpoint = listing.checkpoint.filter(|checkpoint| has_gap || checkpoint.0 > known.version);
    let base = known.version.max(newest_checkpoint);
    let entries: Vec<i64> = listing.entries.into_iter().filter(|&version| version > base).collect();
    if checkpoint.is_none() && entries.is_empty() && newest_checkpoint <= known.checkpoint {
        return Ok(None);
    }
    // A listing may miss an entry that is created while it runs, so all up to the last are read.
    let last = entries.last().copied().unwrap_or(base);
    if last - base > entries.len() as i64 + 64 {
        fail!(Damaged, "entries of the Delta log between {} and {last} are missing", base + 1);
    }
    let parts: Vec<_> = checkpoint
        .iter()
        .flat_map(|checkpoint| &checkpoint.1)
        .map(|path| (path.clone(), store.read(path, None)))
        .collect();
    let reads: Vec<(i64, Pending<Bytes>)> =
        (base + 1..=last).map(|version| (version, store.read(&entry_path(version), None))).collect();
    let covered = (checkpoint.is_some() && reads.is_empty()).then(|| store.read(&entry_path(base), None));
    let mut state = known.clone();
    if let Some((version, _)) = checkpoint {
        state = load_checkpoint(store, version, parts)?;
        state.gaps = known.gaps + u64::from(has_gap);
        state.note_entry(covered.map_or(Ok(None), unless_gone)?.as_deref());
    }
    for (version, read) in reads {
        let entry = match read.wait() {
            Err(error)
                if error.is(Fault::NotFound) && Listing::from(store, version)?.checkpoint_version() < version =>
            {
                fail!(Damaged, "the log entry {} is missing", entry_path(version))
            }
            entry => entry?,
        };
        state.apply(version, actions::from_entry(&entry).map_err(|error| error.about(entry_path(version)))?)?;
        state.note_entry(Some(&entry));
    }
    state.checkpoint = state.checkpoint.max(newest_checkpoint);
    features::check_readable(&state, store).map(|()| Some(state))
}

/// Whether a checkpoint covers `version`. If so, an entry just written under that number may
/// only have taken the place of one that clean-up deleted.
pub(crate) fn is_overtaken(store: &Store, version: i64) -> Result<bool> {
    Ok(Listing::from(store, (version - 1).max(0))?.checkpoint_version() >= version)
}
