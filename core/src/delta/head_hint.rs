//! A small object that names what a cold read of the head will ask for, so that it can all be fetched while the
//! log is listed. It decides nothing: a stale, lost or wrong hint only costs time.

use std::ops::Range;

use ndlake_array::{Result, damaged};
use serde::{Deserialize, Serialize};

use crate::delta::live_file::begun_at;
use crate::delta::paths::{MAX_VERSION, checkpoint_path, entry_path};
use crate::store::backend::Store;
use crate::store::object::Put;

/// Other engines' VACUUM leaves alone what begins with `_`.
pub(crate) const HINT: &str = "_ndlake/head";
/// Copies of the pages of the head's trees.
pub(crate) const PAGES: &str = "_ndlake/pages";
pub(crate) const MAX_TAILS: usize = 32;
pub(crate) const MAX_TAIL_BYTES: u64 = 512 << 10;
const MAX_ENTRIES: i64 = 128;

#[derive(Serialize, Deserialize)]
pub(crate) struct HeadHint {
    /// The newest Delta version.
    pub version: i64,
    pub has_pages: bool,
    pub tails: Vec<(String, Range<u64>)>,
}

impl HeadHint {
    pub fn write(&self, store: &Store) -> Result<()> {
        store.put(HINT, serde_json::to_vec(self).map_err(damaged)?.into(), Put::Hint).wait()
    }

    /// Starts the reads that a hint names. `pointer` is the checkpoint from which the log will be read.
    pub fn follow(store: &Store, hint: &[u8], pointer: i64) {
        let Ok(hint) = serde_json::from_slice::<HeadHint>(hint) else { return };
        if pointer >= 0 {
            store.read_early(checkpoint_path(pointer), None);
        }
        let last = hint.version.min(MAX_VERSION).min(pointer + MAX_ENTRIES).max(pointer);
        ((pointer + 1).min(last).max(0)..=last).for_each(|version| store.read_early(entry_path(version), None));
        if hint.has_pages {
            store.read_early(PAGES.to_owned(), None);
        }
        for (path, range) in hint.tails.into_iter().take(MAX_TAILS) {
            if begun_at(&path).is_some() && !range.is_empty() && range.end - range.start <= MAX_TAIL_BYTES {
                store.read_early(path, Some(range));
            }
        }
    }
}
