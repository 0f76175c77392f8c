//! Carries out a compaction plan in this process. The sweep goes through the chunks in key order, and commits a step
//! after every so many bytes.
//!
//! A step replaces every file from which it has taken a row. The rows of those files that lie beyond the step are
//! copied as they are into files of their own, which the next step replaces in turn.
//!
//! The weight of a row is a rough cost of rewriting it, in bytes. A re-encoded chunk is disturbed if a writer has
//! stored a delta for it since the plan was made. The chain of that delta would no longer be what it says, so such a
//! step is not committed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Result};

use super::census::ChunkKey;
use super::chunk_rewrite::{ChunkRewrite, write_rows};
use super::inventory::{chunk_key, data_files};
use super::links::LinkAction;
use super::plan::Plan;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::metadata::attempt::{FileChanges, Step};
use crate::rows::data_file::DataFile;
use crate::rows::fetch::Fetch;
use crate::rows::locate::RowLocation;
use crate::rows::packer::{FileLimits, Packer};
use crate::spill::map::SpillMap;
use crate::stream::batched;

/// How the sweep ended.
pub(super) enum SweepOutcome {
    /// The whole plan was carried out, in this many commits.
    Done(usize),
    /// The sweep stopped, because writers have disturbed these chunks, and perhaps more.
    Disturbed(HashSet<ChunkKey>),
}

/// What a step has committed.
pub(super) struct CommittedStep<'a> {
    pub files: &'a FileChanges,
    pub chunks_recoded: u64,
    pub rows_dropped: u64,
}

/// The step that is being written.
struct PendingStep {
    packer: Packer,
    /// The files to replace.
    removed: Vec<Arc<LiveFile>>,
    /// The chunks that have been re-encoded.
    recoded: SpillMap<ChunkKey, ()>,
    /// The weight of the rows that the step has dealt with.
    weight: u64,
    chunks_recoded: u64,
    rows_dropped: u64,
}

/// One pass over the chunks of a plan.
pub(super) struct Sweep<'a> {
    lake: &'a Lake,
    plan: &'a Plan<'a>,
    vacuum_cutoff: i64,
    /// The paths of the plan's files, and of the files that have replaced them. Any other file is a writer's.
    known: HashSet<Arc<str>>,
    /// For each file that the sweep has begun and not finished, by its index in the inventory, the weight of the rows
    /// that are still to come.
    ahead: BTreeMap<usize, u64>,
    step: PendingStep,
}

impl PendingStep {
    fn new(table: &Arc<DeltaTable>, vacuum_cutoff: i64, removed: Vec<Arc<LiveFile>>) -> Self {
        let packer = Packer::new(table, FileLimits::COMPACT, vacuum_cutoff);
        let recoded = SpillMap::new(&table.spill_space());
        PendingStep { packer, removed, recoded, weight: 0, chunks_recoded: 0, rows_dropped: 0 }
    }
}

impl<'a> Sweep<'a> {
    pub fn new(lake: &'a Lake, plan: &'a Plan<'a>, vacuum_cutoff: i64) -> Self {
        // Files without rows belong to no chunk, so the first step removes them.
        let empty = plan.chosen_with_weights().filter(|(_, weight)| *weight == 0).map(|(file, _)| file.clone());
        let known = plan.inventory.paths();
        Sweep {
            lake,
            plan,
            vacuum_cutoff,
            known,
            ahead: BTreeMap::new(),
            step: PendingStep::new(&lake.table, vacuum_cutoff, empty.collect()),
        }
    }

    /// Rewrites all chunks of the plan, and calls `report` after each commit.
    pub fn run(mut self, report: &mut dyn FnMut(CommittedStep<'_>)) -> Result<SweepOutcome> {
        let plan = self.plan;
        let table = &*self.lake.table;
        let mut batches = batched(ChunkRewrite::all(plan), table.batch_bytes(), ChunkRewrite::weight).peekable();
        let mut commits = 0;
        loop {
            let rewrites = batches.next().transpose()?.unwrap_or_default();
            self.account_for(&rewrites)?;
            write_rows(table, &plan.census.specs, plan.scope.links, &rewrites, |kind, row| {
                self.step.packer.push(kind, row)
            })?;

            let is_last = batches.peek().is_none();
            if !is_last && !self.is_step_full() {
                continue;
            }
            if !self.step.removed.is_empty() {
                let disturbed = self.commit(rewrites.last().map(|rewrite| &rewrite.chunk.key), report)?;
                if !disturbed.is_empty() {
                    return Ok(SweepOutcome::Disturbed(disturbed));
                }
                commits += 1;
            }
            if is_last {
                return Ok(SweepOutcome::Done(commits));
            }
        }
    }

    /// Whether it is time to commit. A step goes on past its target while a commit would have many rows to copy.
    fn is_step_full(&self) -> bool {
        let target = (2 * self.lake.table.options.memory_budget as u64).clamp(64 << 20, 1 << 30);
        let done = self.step.weight;
        let to_copy = self.ahead.values().sum::<u64>();
        (done >= target && to_copy <= done / 8) || (done >= 4 * target && to_copy <= done)
    }

    /// Adds the chunks to the step's counts, and their files to those that it replaces.
    fn account_for(&mut self, rewrites: &[ChunkRewrite]) -> Result<()> {
        for ChunkRewrite { chunk, recode, rows, .. } in rewrites {
            for row in &chunk.stored {
                let ahead = self.ahead.entry(row.file_index).or_insert_with(|| {
                    self.step.removed.push(self.plan.inventory.live_file(row.file_index).clone());
                    self.plan.chosen[row.file_index].unwrap_or(0)
                });
                let weight = self.plan.scope.links.weight(row.header());
                *ahead -= weight;
                self.step.weight += weight;
                if *ahead == 0 {
                    self.ahead.remove(&row.file_index);
                }
            }
            self.step.chunks_recoded += u64::from(*recode && !rows.is_empty());
            self.step.rows_dropped += (chunk.stored.len() - rows.len()) as u64;
            if *recode {
                self.step.recoded.insert(chunk.key.clone(), ())?;
            }
        }
        Ok(())
    }

    /// Copies the rows after the chunk `last` out of the unfinished files.
    fn copy_rest(&mut self, last: Option<&ChunkKey>) -> Result<()> {
        let table = &*self.lake.table;
        let files: Vec<_> = self.ahead.keys().map(|&index| self.plan.inventory.live_file(index)).collect();
        DataFile::open_each(table, &files, |live, opened| {
            let opened = opened?;
            let rest = opened.rows.iter().filter(|(_, row)| Some(&chunk_key(&row.header)) > last);
            let chains: Vec<_> =
                rest.map(|(number, row)| Ok(vec![RowLocation::in_file(&opened, *number, row)])).collect();
            let count = chains.len();
            let fetch = Fetch::new(table, chains);
            for index in 0..count {
                let row = fetch.take(index)?[0].repacked()?;
                self.step.packer.push(live.kind.unwrap_or(FileKind::Ftsf), row)?;
            }
            Ok(())
        })
    }

    /// Commits the step, which ends with the chunk `last`, and begins the next. If writers have disturbed any chunks,
    /// it returns those and commits nothing.
    fn commit(
        &mut self,
        last: Option<&ChunkKey>,
        report: &mut dyn FnMut(CommittedStep<'_>),
    ) -> Result<HashSet<ChunkKey>> {
        self.step.packer.seal_and_wait()?;
        let finished = self.step.packer.files.len();
        self.copy_rest(last)?;
        self.step.packer.seal_and_wait()?;

        let PendingStep { packer, removed, recoded, chunks_recoded, rows_dropped, .. } = &self.step;
        let files = FileChanges {
            add: packer.files.clone(),
            remove: removed.clone(),
            features: packer.features.clone(),
            drops_rows: !recoded.is_empty() || matches!(self.plan.scope.links, LinkAction::Relocate(_)),
        };
        let outcome = commit_unless_disturbed(self.lake, &files, &self.known, recoded);
        let committed = CommittedStep { files: &files, chunks_recoded: *chunks_recoded, rows_dropped: *rows_dropped };
        match &outcome {
            Ok(disturbed) if disturbed.is_empty() => report(committed),
            // The commit may have landed, so its files must not be deleted.
            Err(Error::OutcomeUnknown(_)) => {}
            _ => return outcome,
        }

        self.step.packer.release();
        self.known.extend(files.add.iter().map(|file| file.path.clone()));
        // The files that `copy_rest` wrote are the first that the next step replaces.
        let copied = files.add[finished..].to_vec();
        self.step = PendingStep::new(&self.lake.table, self.vacuum_cutoff, copied);
        outcome
    }
}

/// Commits `files` and returns an empty set, or else returns the chunks of `recoded` that writers have disturbed.
pub(super) fn commit_unless_disturbed(
    lake: &Lake,
    files: &FileChanges,
    known: &HashSet<Arc<str>>,
    recoded: &SpillMap<ChunkKey, ()>,
) -> Result<HashSet<ChunkKey>> {
    change(lake, "OPTIMIZE", |attempt| {
        let disturbed = disturbed_chunks(&lake.table, &attempt.state, known, recoded)?;
        // A new epoch tells open transactions that the bases of their deltas may have changed.
        attempt.head.epoch += 1;
        attempt.files = files.clone();
        Ok(if disturbed.is_empty() { Step::Commit(disturbed) } else { Step::Skip(disturbed) })
    })
}

/// The chunks of `recoded`, up to a limit, that have a delta in a file whose path is not `known`.
fn disturbed_chunks(
    table: &DeltaTable,
    state: &LogState,
    known: &HashSet<Arc<str>>,
    recoded: &SpillMap<ChunkKey, ()>,
) -> Result<HashSet<ChunkKey>> {
    const MAX_CHUNKS: usize = 1 << 14;
    let new: Vec<_> = data_files(state).filter(|file| !recoded.is_empty() && !known.contains(&file.path)).collect();
    let mut disturbed = HashSet::new();
    DataFile::open_each(table, &new, |_, file| {
        let with_deltas: BTreeSet<ChunkKey> =
            file?.headers().filter(|row| !row.chain.is_empty()).map(chunk_key).collect();
        let found = recoded.get_many(&Vec::from_iter(&with_deltas))?;
        let in_both = with_deltas.into_iter().zip(found).filter_map(|(key, found)| found.map(|()| key));
        let room = MAX_CHUNKS - disturbed.len();
        disturbed.extend(in_both.take(room));
        Ok(())
    })?;
    Ok(disturbed)
}
