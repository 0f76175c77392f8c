//! What writers do in the background after every few commits, so that a lake that is never
//! compacted still opens quickly: merge small metadata files in tiers, and checkpoint the log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;

use ndlake_array::{Error, Result};
use parking_lot::Mutex;

use super::records;
use super::rewrite::rewrite;
use crate::delta::checkpoint;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::table::DeltaTable;
use crate::process::PerProcess;

/// This many files of one tier are merged into one of the next.
const TIER_FILES: u64 = 8;
const MAX_MERGED_FILES: usize = 64;
const MAX_FILE_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub(crate) struct Housekeeper {
    running: PerProcess<Mutex<Option<JoinHandle<()>>>>,
}

impl Housekeeper {
    pub fn wait(&self) {
        if let Some(thread) = self.running.get().lock().take() {
            // A panic has been reported by its hook.
            drop(thread.join());
        }
    }

    pub fn after_commit(&self, table: &Arc<DeltaTable>) {
        let Some(mut running) = self.running.get().try_lock() else { return };
        if checkpoint::is_due(&table.state()) && running.as_ref().is_none_or(JoinHandle::is_finished) {
            let (store, table) = (&table.store, table.clone());
            let chores = move || {
                // Neither is needed for correctness, and a later commit tries again.
                for (chore, result) in
                    [("merge metadata files", merge_tiers(&table)), ("write a checkpoint", write_checkpoint(&table))]
                {
                    match result {
                        Ok(()) | Err(Error::Stale(_)) => {}
                        Err(error) => {
                            table.store.warn(format!("could not {chore}, which slows opening the lake: {error}"))
                        }
                    }
                }
            };
            match std::thread::Builder::new().name("ndlake-housekeeping".into()).spawn(chores) {
                Ok(thread) => *running = Some(thread),
                Err(error) => store.warn(format!("could not start to write a checkpoint: {error}")),
            }
        }
    }
}

impl Drop for Housekeeper {
    fn drop(&mut self) {
        self.wait();
    }
}

pub(crate) fn write_checkpoint(table: &DeltaTable) -> Result<()> {
    let mut state = (*table.state()).clone();
    if state.version > state.checkpoint {
        checkpoint::write(&table.store, &state)?;
        state.checkpoint = state.version;
        table.install(state);
    }
    Ok(())
}

fn merge_tiers(table: &DeltaTable) -> Result<()> {
    let (state, head) = records::head(table)?;
    // The newest commit stays in a small file of its own, which a cold open reads in one request.
    let is_newest = |file: &LiveFile| file.bounds.admits([None, None, None, Some(-(head.sequence as i64))]);
    let mut tiers: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    for file in state.files_of(FileKind::Meta).filter(|file| file.size() < MAX_FILE_BYTES && !is_newest(file)) {
        tiers.entry((file.rows / 2).max(1).ilog(TIER_FILES)).or_default().push(file);
    }
    let mut full = tiers.into_values().filter(|files| files.len() as u64 >= TIER_FILES);
    full.try_for_each(|files| {
        rewrite(table, &files[..files.len().min(MAX_MERGED_FILES)], head.vacuum_cutoff, |_| true, 3).map(drop)
    })
}
