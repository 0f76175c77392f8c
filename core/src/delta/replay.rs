//! Replaying the Delta log: reading the checkpoint and the entries that lead from a known state to the current one.
//!
//! An *entry* is the JSON file of one Delta version. *Log clean-up* deletes old entries once a checkpoint covers them.
//! A *gap* means that the last entry of the known state is gone or has changed, so the replay must restart from a
//! checkpoint. A *sidecar* is a file with more actions of a v2 checkpoint.

use bytes::Bytes;
use ndlake_array::{Error, Fault, Result, fail};

use super::listing::Listing;
use super::live_file::decode_path;
use super::paths::{SIDECARS, entry_path};
use super::section::Section;
use super::state::LogState;
use super::{actions, features};
use crate::store::backend::Store;
use ndlake_runtime::parallel::Pending;

/// Waits for an entry; `None` if log clean-up has deleted it.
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

/// The state that a checkpoint and its sidecars hold. `parts` has the path and a started read of each of its files.
fn load_checkpoint(store: &Store, version: i64, mut parts: Vec<(String, Pending<Bytes>)>) -> Result<LogState> {
    let mut state = LogState::empty();
    // The first round reads the checkpoint itself, and the second the sidecars that it has named.
    for _ in ["checkpoint", "sidecars"] {
        let mut sections = Vec::new();
        for (path, part) in parts {
            if path.ends_with(".json") {
                let actions = actions::from_entry(&part.wait()?).map_err(|error| error.about(&path))?;
                state.apply(version, actions)?;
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

/// The error for a log that no longer has the entry that we once read as `version`, although its listing showed no
/// checkpoint that covers it.
fn why_entry_is_lost(store: &Store, version: i64) -> Result<Error> {
    let path = entry_path(version);
    let listing = Listing::since(store, version)?;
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
    let known_entry = known.read_last_entry(store);
    let listing = Listing::since(store, known.version)?;
    let newest_checkpoint = listing.checkpoint_version();
    let has_gap = known.version >= 0 && !known_entry.still_stands()?;
    if has_gap && newest_checkpoint < known.version {
        return Err(why_entry_is_lost(store, known.version)?);
    }

    // Entries at or below a checkpoint are never trusted: after a clean-up, a writer with an old
    // view may have created one of them anew.
    let checkpoint = listing.checkpoint.filter(|checkpoint| has_gap || checkpoint.version > known.version);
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

    // All reads start before any is awaited, which makes them one round trip.
    let paths = checkpoint.iter().flat_map(|checkpoint| &checkpoint.paths);
    let parts: Vec<_> = paths.map(|path| (path.clone(), store.read(path, None))).collect();
    let reads: Vec<(i64, Pending<Bytes>)> =
        (base + 1..=last).map(|version| (version, store.read(&entry_path(version), None))).collect();
    // A state that ends at a checkpoint still needs the digest of its last entry.
    let covered_entry =
        if checkpoint.is_some() && reads.is_empty() { Some(store.read(&entry_path(base), None)) } else { None };

    let mut state = known.clone();
    if let Some(checkpoint) = checkpoint {
        state = load_checkpoint(store, checkpoint.version, parts)?;
        state.checkpoint = checkpoint.version;
        state.gaps = known.gaps + u64::from(has_gap);
        let entry = covered_entry.map_or(Ok(None), unless_gone)?;
        state.note_entry(entry.as_deref());
    }
    for (version, read) in reads {
        apply_entry(store, &mut state, version, read)?;
    }
    state.checkpoint = state.checkpoint.max(newest_checkpoint);
    features::check_readable(&state, store)?;
    Ok(Some(state))
}

/// Waits for the entry of `version`, and advances `state` by it. A missing entry is damage unless a checkpoint covers
/// it by now. In that case the error stays "not found", on which the caller starts over.
fn apply_entry(store: &Store, state: &mut LogState, version: i64, read: Pending<Bytes>) -> Result<()> {
    let entry = match read.wait() {
        Err(error) if error.is(Fault::NotFound) && Listing::since(store, version)?.checkpoint_version() < version => {
            fail!(Damaged, "the log entry {} is missing", entry_path(version))
        }
        entry => entry?,
    };
    let actions = actions::from_entry(&entry).map_err(|error| error.about(entry_path(version)))?;
    state.apply(version, actions)?;
    state.note_entry(Some(&entry));
    Ok(())
}
