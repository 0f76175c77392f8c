//! What writers do in the background after every few commits, so that a lake that is never
//! compacted still opens quickly: merge small metadata files in tiers, and checkpoint the log.

use std::collections::BTreeMap;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::storage::file::FileKind;
use crate::storage::log::checkpoint;
use crate::storage::table::Table;
use crate::{Lake, Result};

/// This many files of one tier are merged into one of the next.
const TIER_FILES: u64 = 8;
const MAX_MERGED_FILES: usize = 64;
const MAX_FILE_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub(crate) struct Housekeeper {
    /// With the process that started it: a forked child inherits the handle but not the thread.
    running: Mutex<Option<(u32, JoinHandle<()>)>>,
}

impl Housekeeper {
    pub fn wait(&self) {
        match self.running.lock().take() {
            Some((owner, thread)) if owner == std::process::id() => drop(thread.join()),
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Drop for Housekeeper {
    fn drop(&mut self) {
        self.wait();
    }
}

impl Lake {
    pub(crate) fn after_commit(&self) {
        let Some(mut running) = self.housekeeper.running.try_lock() else { return };
        if checkpoint::is_due(&self.table.state()) && running.as_ref().is_none_or(|(_, thread)| thread.is_finished()) {
            let table = self.table.clone();
            let chores = move || {
                // Neither is needed for correctness, and a later commit tries again.
                for error in [merge_tiers(&table), write_checkpoint(&table)].into_iter().filter_map(Result::err) {
                    tracing::debug!(%error, "housekeeping failed");
                }
            };
            *running = std::thread::Builder::new()
                .name("ndlake-housekeeping".into())
                .spawn(chores)
                .ok()
                .map(|thread| (std::process::id(), thread));
        }
    }
}

pub(super) fn write_checkpoint(table: &Table) -> Result<()> {
    let mut state = (*table.state()).clone();
    if state.version > state.checkpoint {
        checkpoint::write(&table.store, &state)?;
        state.checkpoint = state.version;
        table.install(state);
    }
    Ok(())
}

fn merge_tiers(table: &Table) -> Result<()> {
    let (state, head) = table.head()?;
    // The newest commit stays in a small file of its own, which a cold open reads in one request.
    let is_newest =
        |file: &crate::storage::file::LiveFile| file.bounds.admits([None, None, None, Some(-(head.sequence as i64))]);
    let mut tiers: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    for file in state.files_of(FileKind::Meta).filter(|file| file.size() < MAX_FILE_BYTES && !is_newest(file)) {
        tiers.entry((file.rows / 2).max(1).ilog(TIER_FILES)).or_default().push(file);
    }
    let mut full = tiers.into_values().filter(|files| files.len() as u64 >= TIER_FILES);
    full.try_for_each(|files| {
        super::metadata::rewrite(table, &files[..files.len().min(MAX_MERGED_FILES)], head.vacuum_cutoff, |_| true, 3)
            .map(drop)
    })
}
