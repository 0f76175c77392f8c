//! Finding out which files the Delta log has, in as few requests as possible.
//!
//! An *entry* is the JSON file of one Delta version. The *pointer* is the version that `_last_checkpoint` names, which
//! may be out of date. The version -1 stands for none. The *head hint* is a small object that names the files which
//! opening the lake will need, so that they can be fetched while the log is listed.

use std::collections::BTreeMap;

use ndlake_array::{Result, fail};

use super::head_hint::{HINT, HeadHint};
use super::paths::{FOLDER, LogFile, MAX_VERSION, POINTER, checkpoint_path, entry_path, parse_path, stem};
use crate::store::backend::{Backend, Store};
use crate::store::local::Folder;

/// A checkpoint of which all parts are present.
pub(super) struct Checkpoint {
    pub version: i64,
    pub paths: Vec<String>,
}

/// The files of the log from some Delta version on.
#[derive(Default)]
pub(super) struct Listing {
    /// The newest complete checkpoint.
    pub checkpoint: Option<Checkpoint>,
    /// The versions of the entries, ascending.
    pub entries: Vec<i64>,
}

impl Listing {
    /// Asks the store for the log's files from the version `from` on.
    fn of(store: &Store, from: i64) -> Result<Self> {
        let after = if from > 0 { stem(from) } else { String::new() };
        let mut objects = store.list(FOLDER, &after)?;
        // OneLake answers every listing from an offset with nothing.
        if objects.is_empty() && from > 0 && store.is_remote() {
            objects = store.list(FOLDER, "")?;
        }

        let mut listing = Listing::default();
        // The files of each checkpoint, by its version and its number of parts. A classic checkpoint has the number 0.
        // A v2 checkpoint has the number 1, since any one of its top-level files is complete by itself.
        let mut checkpoints = BTreeMap::<(i64, usize), Vec<String>>::new();
        for object in objects.into_iter().filter(|object| object.path > after) {
            let Some((version, kind)) = parse_path(&object.path) else { continue };
            match kind {
                LogFile::Entry => listing.entries.push(version),
                LogFile::Checkpoint => checkpoints.entry((version, 0)).or_default().push(object.path),
                LogFile::CheckpointV2 => {
                    checkpoints.insert((version, 1), vec![object.path]);
                }
                LogFile::CheckpointPart(parts) => checkpoints.entry((version, parts)).or_default().push(object.path),
                LogFile::Other => {}
            }
        }

        listing.entries.sort_unstable();
        listing.checkpoint = checkpoints
            .into_iter()
            .rfind(|((_, parts), found)| found.len() == (*parts).max(1))
            .map(|((version, _), paths)| Checkpoint { version, paths });
        Ok(listing)
    }

    /// Tests for the likely names one by one, since a folder on a disk can only be listed whole. Returns `None` if the
    /// log is not as the pointer suggests, and must be listed after all.
    fn probe(folder: &Folder, from: i64, pointer: i64) -> Result<Option<Self>> {
        /// Looking past the last entry notices a missing one, which would otherwise roll the lake back.
        const LOOK_AHEAD: i64 = 12;
        let checkpoint = (pointer >= 0).then(|| Checkpoint { version: pointer, paths: vec![checkpoint_path(pointer)] });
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

    /// Finds at least the files from the version `from` on; or from the last checkpoint on, if that is later. When a
    /// lake on an object store is first opened, this also starts the reads that its head hint names.
    pub fn since(store: &Store, from: i64) -> Result<Self> {
        let pointer = match &store.backend {
            Backend::Remote(_) if from >= 0 => return Listing::of(store, from),
            Backend::Remote(_) => {
                let hint = store.read(HINT, None);
                let pointer = read_pointer(store)?;
                if let Ok(hint) = hint.wait() {
                    HeadHint::follow(store, &hint, pointer);
                }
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
        let is_pointer_wrong = pointer > from && listing.checkpoint.is_none();
        if is_pointer_wrong && listing.entries.is_empty() {
            fail!(Damaged, "{POINTER} names Delta version {pointer}, but the log ends before it");
        }
        if is_pointer_wrong { Listing::of(store, from) } else { Ok(listing) }
    }

    pub fn checkpoint_version(&self) -> i64 {
        self.checkpoint.as_ref().map_or(-1, |checkpoint| checkpoint.version)
    }
}

/// The pointer; -1 if its file is missing or malformed.
fn read_pointer(store: &Store) -> Result<i64> {
    let Some(bytes) = store.read_if_present(POINTER)? else { return Ok(-1) };
    let pointer = serde_json::from_slice::<serde_json::Value>(&bytes).unwrap_or_default();
    Ok(pointer["version"].as_i64().filter(|&version| version < MAX_VERSION).unwrap_or(-1))
}

/// Whether a checkpoint covers `version`. If so, an entry just written under that number may
/// only have taken the place of one that log clean-up deleted.
pub(super) fn is_overtaken(store: &Store, version: i64) -> Result<bool> {
    Ok(Listing::since(store, (version - 1).max(0))?.checkpoint_version() >= version)
}
