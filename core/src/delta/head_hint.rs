//! The *head hint*: a small object that names what opening a lake and reading its newest version will ask for, so that
//! all of it can be fetched while the log is listed. It decides nothing: a stale, lost or wrong hint only costs time.
//!
//! A file's *tail* is the byte range of it that a reader fetches first.

use std::ops::Range;

use ndlake_array::{Result, damaged};
use serde::{Deserialize, Serialize};

use super::live_file::begun_at;
use super::paths::{MAX_VERSION, checkpoint_path, entry_path};
use crate::store::backend::Store;
use crate::store::object::Put;

/// The path of the head hint. Other engines' VACUUM leaves alone what begins with `_`.
pub(crate) const HINT: &str = "_ndlake/head";
/// The path of a file with copies of *pages*, the stored nodes of the newest version's catalog and chunk maps.
pub(crate) const PAGES: &str = "_ndlake/pages";
pub(crate) const MAX_TAILS: usize = 32;
pub(crate) const MAX_TAIL_BYTES: u64 = 512 << 10;
/// The most log entries that a hint makes a reader fetch.
const MAX_ENTRIES: i64 = 128;

#[derive(Serialize, Deserialize)]
pub(crate) struct HeadHint {
    /// The newest Delta version.
    pub version: i64,
    /// Whether to fetch the file at `PAGES`.
    pub has_pages: bool,
    /// The path and the tail of each file to fetch.
    pub tails: Vec<(String, Range<u64>)>,
}

impl HeadHint {
    pub fn write(&self, store: &Store) -> Result<()> {
        store.put(HINT, serde_json::to_vec(self).map_err(damaged)?.into(), Put::Hint).wait()
    }

    /// The Delta version that the hint in the store names, if it can be read.
    pub fn version_in(store: &Store) -> Option<i64> {
        let hint: HeadHint = serde_json::from_slice(&store.read(HINT, None).wait().ok()?).ok()?;
        Some(hint.version.clamp(-1, MAX_VERSION))
    }

    /// Starts the reads that a hint names. `pointer` is the version of the checkpoint from which the log will be read,
    /// or -1.
    pub fn follow(store: &Store, hint: &[u8], pointer: i64) {
        let Ok(hint) = serde_json::from_slice::<HeadHint>(hint) else { return };
        if pointer >= 0 {
            store.read_early(checkpoint_path(pointer), None);
        }
        let last = hint.version.min(MAX_VERSION).min(pointer + MAX_ENTRIES).max(pointer);
        // If no entry follows the checkpoint, a reader wants the entry of the checkpoint's own version.
        let first = (pointer + 1).min(last).max(0);
        for version in first..=last {
            store.read_early(entry_path(version), None);
        }

        if hint.has_pages {
            store.read_early(PAGES.to_owned(), None);
        }
        for (path, range) in hint.tails.into_iter().take(MAX_TAILS) {
            let is_our_file = begun_at(&path).is_some();
            if is_our_file && !range.is_empty() && range.end - range.start <= MAX_TAIL_BYTES {
                store.read_early(path, Some(range));
            }
        }
    }
}
