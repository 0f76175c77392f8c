//! The chores that a writer does in the background after its commits, so that a lake that is never compacted still
//! opens quickly. They merge small metadata files, checkpoint the log, and on an object store leave hints for the next
//! reader.
//!
//! Files are merged in *tiers*: the files of one tier have about as many rows, and those of the next eight times more.
//! No file is in a lower tier than a newer one, so only neighbours in history are merged, and a version is sought in one file.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;

use ndlake_array::{Error, Result};
use parking_lot::Mutex;

use super::contention::Patience;
use super::records;
use super::rewrite::{KeepAll, rewrite};
use super::{ancestry, hints};
use crate::delta::checkpoint;
use crate::delta::live_file::{FileKind, KeyValues, LiveFile};
use crate::delta::table::DeltaTable;
use crate::store::turn::FolderTurn;
use ndlake_runtime::process::PerProcess;

/// This many files of one tier are merged into one of the next.
const TIER_FILES: u64 = 8;
const MAX_MERGED_FILES: usize = 64;
/// Files of this size or more are not merged.
const MAX_FILE_BYTES: u64 = 512 << 10;

/// Runs the chores of one handle on a background thread. Dropping it waits for that thread.
#[derive(Default)]
pub(crate) struct Housekeeper {
    running: PerProcess<Mutex<Option<JoinHandle<()>>>>,
    /// The number of commits whose chores are not done yet. The thread runs while this is above zero.
    waiting: PerProcess<Arc<AtomicU64>>,
    /// The handle's count of commits at the last call of `after_commit`. A call that follows no new commit must write
    /// nothing.
    commits_seen: AtomicU64,
}

impl Housekeeper {
    /// Waits until the running chores have ended.
    pub fn wait(&self) {
        if let Some(thread) = self.running.get().lock().take() {
            // A panic has been reported by its hook.
            let _ = thread.join();
        }
    }

    /// Starts the chores that are due, and returns without waiting for them.
    pub fn after_commit(&self, table: &Arc<DeltaTable>) {
        let waiting = self.waiting.get().clone();
        let commits = table.meter().commits.get();
        let has_committed = self.commits_seen.swap(commits, SeqCst) != commits;
        let has_chores = has_committed && (table.store.is_remote() || checkpoint::is_due(&table.state()));
        if !has_chores {
            return;
        }
        // A running thread will see the raised count, and do the chores once more.
        let is_running = waiting.fetch_add(1, SeqCst) > 0;
        if is_running {
            return;
        }

        let store = &table.store;
        let table = table.clone();
        let work = move || {
            let mut taken = waiting.load(SeqCst);
            while taken > 0 {
                do_chores(&table);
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

impl Drop for Housekeeper {
    fn drop(&mut self) {
        self.wait();
    }
}

/// Does the chores that are due. A failure is at most a warning: correctness needs no chore, and a later commit tries
/// again.
fn do_chores(table: &DeltaTable) {
    // The chores fall due for all writers at once, and one is enough.
    let Some(_turn) = FolderTurn::try_take(&table.store, "") else { return };
    let state = table.state();
    let results = if checkpoint::is_due(&state) || hints::needs_pages(table, &state) {
        vec![("merge metadata files", merge_tiers(table)), ("write a checkpoint", write_checkpoint(table))]
    } else if table.store.is_remote() {
        vec![("write a hint", hints::write_head(table))]
    } else {
        Vec::new()
    };
    for (chore, result) in results {
        match result {
            Ok(()) | Err(Error::Stale(_)) => {}
            Err(error) => table.store.warn(format!("could not {chore}, which slows opening the lake: {error}")),
        }
    }
}

/// Checkpoints the known state unless it has a checkpoint, and renews the hints that are due.
pub(crate) fn write_checkpoint(table: &DeltaTable) -> Result<()> {
    let (state, head) = records::head(table)?;
    if state.version > state.checkpoint {
        let mut checkpointed = (*state).clone();
        checkpoint::write(table, &state, head.vacuum_cutoff)?;
        checkpointed.checkpoint = state.version;
        table.install(checkpointed);
    }
    let period = |version: i64| version.max(0) as u64 / ancestry::INTERVAL;
    if period(state.version) > period(state.checkpoint) {
        ancestry::remember(table)?;
    }
    if table.store.is_remote() {
        hints::write_pages(table)?;
        hints::write_head(table)?;
    }
    Ok(())
}

/// Merges the small metadata files of each tier that has enough of them.
fn merge_tiers(table: &DeltaTable) -> Result<()> {
    let (state, head) = records::head(table)?;
    // The newest commit stays in a small file of its own, which a cold open reads in one request. The ordinal of
    // its commit row is minus its sequence number.
    let ordinal = Some(-(head.sequence as i64));
    let is_newest = |file: &LiveFile| file.bounds.admits(KeyValues { ordinal, ..KeyValues::ANY });
    let is_mergeable = |file: &&Arc<LiveFile>| file.size() < MAX_FILE_BYTES && !is_newest(file);
    let mut files = Vec::from_iter(state.files_of(FileKind::Meta).filter(is_mergeable));
    files.sort_by_key(|file| file.bounds.slots());

    let mut tiers: BTreeMap<u32, VecDeque<_>> = BTreeMap::new();
    let mut tier = 0;
    for file in files.into_iter().rev() {
        tier = tier.max((file.rows / 2).max(1).ilog(TIER_FILES));
        tiers.entry(tier).or_default().push_front(file);
    }

    for tier in tiers.into_values().map(Vec::from) {
        // A thread that has fallen behind finds more files than one merge takes.
        for files in tier.chunks(MAX_MERGED_FILES).filter(|files| files.len() as u64 >= TIER_FILES) {
            rewrite(table, files, head.vacuum_cutoff, &KeepAll, Patience::Chore)?;
        }
    }
    Ok(())
}
