//! What writers do in the background after every few commits, so that a lake that is never
//! compacted still opens quickly: merge small metadata files in tiers, checkpoint the log,
//! and on an object store leave hints for the next reader.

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

use crate::metadata::hints;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// This many files of one tier are merged into one of the next.
const TIER_FILES: u64 = 8;
const MAX_MERGED_FILES: usize = 64;
const MAX_FILE_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub(crate) struct Housekeeper {
    running: PerProcess<Mutex<Option<JoinHandle<()>>>>,
    /// The commits that are yet to be looked after.
    waiting: PerProcess<Arc<AtomicU64>>,
    /// The handle's count of commits at the last call, since a call that committed nothing must write nothing.
    seen: AtomicU64,
}

impl Housekeeper {
    pub fn wait(&self) {
        if let Some(thread) = self.running.get().lock().take() {
            // A panic has been reported by its hook.
            drop(thread.join());
        }
    }

    pub fn after_commit(&self, table: &Arc<DeltaTable>) {
        let waiting = self.waiting.get().clone();
        let commits = table.meter().commits.get();
        let has_chores = self.seen.swap(commits, SeqCst) != commits
            && (table.store.is_remote() || checkpoint::is_due(&table.state()));
        // A thread that is at work goes on for the commits that come meanwhile.
        if !has_chores || waiting.fetch_add(1, SeqCst) > 0 {
            return;
        }
        let store = &table.store;
        let table = table.clone();
        let work = move || {
            let mut taken = waiting.load(SeqCst);
            while taken > 0 {
                chores(&table);
                taken = waiting.fetch_sub(taken, SeqCst) - taken;
            }
        };
        let mut running = self.running.get().lock();
        match std::thread::Builder::new().name("ndlake-housekeeping".into()).spawn(work) {
            Ok(thread) => *running = Some(thread),
            Err(error) => {
                self.waiting.get().store(0, SeqCst);
                store.warn(format!("could not start to write a checkpoint: {error}"))
            }
        }
    }
}

/// None is needed for correctness, and a later commit tries again.
fn chores(table: &DeltaTable) {
    let state = table.state();
    let results = match checkpoint::is_due(&state) || hints::needs_pages(table, &state) {
        true => vec![("merge metadata files", merge_tiers(table)), ("write a checkpoint", write_checkpoint(table))],
        false if table.store.is_remote() => vec![("write a hint", hints::write_head(table))],
        false => Vec::new(),
    };
    for (chore, result) in results {
        match result {
            Ok(()) | Err(Error::Stale(_)) => {}
            Err(error) => table.store.warn(format!("could not {chore}, which slows opening the lake: {error}")),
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
        checkpoint::write(table, &state)?;
        state.checkpoint = state.version;
        table.install(state);
    }
    if table.store.is_remote() { hints::write_pages(table).and_then(|()| hints::write_head(table)) } else { Ok(()) }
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
    // A thread that has fallen behind finds more files than one merge takes.
    full.try_for_each(|tier| {
        let mut merges = tier.chunks(MAX_MERGED_FILES).filter(|files| files.len() as u64 >= TIER_FILES);
        merges.try_for_each(|files| rewrite(table, files, head.vacuum_cutoff, |_| true, 3).map(drop))
    })
}
