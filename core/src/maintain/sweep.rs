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

use ndlake_array::{Error, Result, fail};

use super::chunk_rewrite::{ChunkRewrite, write_rows};
use super::inventory::chunk_key;
use super::ledger::{Role, data_files};
use super::links::LinkAction;
use super::parts::{ChunkKey, Specs};
use super::plan::Plan;
use super::streams::{Sorter, Stream};
use crate::delta::features::CROPPED_TEXT;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::metadata::attempt::{FileChanges, Step};
use crate::rows::data_file::DataFile;
use crate::rows::fetch::Fetch;
use crate::rows::locate::RowLocation;
use crate::rows::packer::{FileLimits, Packer};
use crate::rows::row::PackedRow;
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
#[derive(Default)]
pub(super) struct CommittedStep {
    pub removed: Vec<Arc<LiveFile>>,
    pub added: Vec<(Arc<LiveFile>, Role)>,
    pub chunks_recoded: u64,
    pub rows_dropped: u64,
}

impl CommittedStep {
    pub fn count(&mut self, plan: &Plan<'_>, rewrite: &ChunkRewrite) {
        self.chunks_recoded += u64::from(!rewrite.recoded.is_empty());
        self.rows_dropped +=
            (rewrite.chunk.stored.iter().filter(|row| plan.is_chosen(row)).count() - rewrite.rows.len()) as u64;
    }
}

/// Gives `packer` a new row of a chunk.
pub(super) fn pack(packer: &mut Packer, specs: &Specs, rewrite: &ChunkRewrite, row: PackedRow) -> Result<()> {
    let is_text = specs.by_id.get(&row.header.tensor_id).is_some_and(|spec| spec.dtype.is_text());
    let base = row.header.chain.last().and_then(|&base| rewrite.chunk.find(base));
    if is_text && base.is_some_and(|base| row.header.crops(base.header())) {
        packer.features.insert(CROPPED_TEXT.to_owned());
    }
    packer.push(rewrite.kind, row)
}

/// The step that is being written.
struct PendingStep {
    packers: BTreeMap<Stream, Packer>,
    /// Takes the rows that lie beyond the step.
    rest: Packer,
    done: CommittedStep,
    /// The chunks that have had rows re-encoded or dropped.
    recoded: SpillMap<ChunkKey, ()>,
    /// The weight of the rows that the step has dealt with.
    weight: u64,
}

/// One pass over the chunks of a plan.
pub(super) struct Sweep<'a> {
    lake: &'a Lake,
    plan: &'a Plan<'a>,
    specs: &'a Specs,
    sorter: Sorter,
    vacuum_cutoff: i64,
    /// The paths of the data files as the plan found them and the sweep has left them. Any other file is a writer's.
    known: HashSet<Arc<str>>,
    /// For each file that the sweep has begun and not finished, by its index in the inventory, the weight of the rows
    /// that are still to come.
    ahead: BTreeMap<usize, u64>,
    step: PendingStep,
}

impl PendingStep {
    fn new(table: &Arc<DeltaTable>, vacuum_cutoff: i64, removed: Vec<Arc<LiveFile>>) -> Self {
        PendingStep {
            packers: BTreeMap::new(),
            rest: Packer::new(table, FileLimits::COMPACT, vacuum_cutoff),
            done: CommittedStep { removed, ..CommittedStep::default() },
            recoded: SpillMap::new(&table.spill_space()),
            weight: 0,
        }
    }
}

impl<'a> Sweep<'a> {
    pub fn new(lake: &'a Lake, plan: &'a Plan<'a>, specs: &'a Specs, sorter: Sorter, vacuum_cutoff: i64) -> Self {
        // Files without rows belong to no chunk, so the first step removes them.
        let empty = plan.chosen().filter(|(_, file)| file.weight == 0).map(|(file, _)| file.clone());
        let step = PendingStep::new(&lake.table, vacuum_cutoff, empty.collect());
        Sweep { lake, plan, specs, sorter, vacuum_cutoff, known: plan.known.clone(), ahead: BTreeMap::new(), step }
    }

    /// Rewrites all chunks of the plan, and adds each step that it commits to `steps`.
    pub fn run(mut self, steps: &mut Vec<CommittedStep>) -> Result<SweepOutcome> {
        let table = &*self.lake.table;
        let all = ChunkRewrite::all(self.plan, self.specs);
        let mut batches = batched(all, table.batch_bytes(), ChunkRewrite::weight).peekable();
        let mut commits = 0;
        loop {
            let rewrites = batches.next().transpose()?.unwrap_or_default();
            self.account_for(&rewrites)?;
            self.write(&rewrites)?;

            let is_last = batches.peek().is_none();
            if !is_last && !self.is_step_full() {
                continue;
            }
            if !self.step.done.removed.is_empty() {
                let disturbed = self.commit(rewrites.last().map(|rewrite| &rewrite.chunk.key), steps)?;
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

    fn write(&mut self, rewrites: &[ChunkRewrite]) -> Result<()> {
        let table = &self.lake.table;
        let streams = Vec::from_iter(rewrites.iter().map(|rewrite| self.sorter.sort(rewrite)));
        write_rows(table, self.specs, self.plan.scope.links, rewrites, |index, row| {
            let stream = streams[index][&row.header.id()];
            let packer = self
                .step
                .packers
                .entry(stream)
                .or_insert_with(|| Packer::new(table, FileLimits::COMPACT, self.vacuum_cutoff));
            pack(packer, self.specs, &rewrites[index], row)
        })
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
        let plan = self.plan;
        for rewrite in rewrites {
            for row in rewrite.chunk.stored.iter().filter(|row| plan.is_chosen(row)) {
                let ahead = self.ahead.entry(row.file_index).or_insert_with(|| {
                    self.step.done.removed.push(plan.inventory.live_file(row.file_index).clone());
                    plan.files[row.file_index].weight
                });
                let weight = plan.scope.links.weight(row.header());
                *ahead -= weight;
                self.step.weight += weight;
                if *ahead == 0 {
                    self.ahead.remove(&row.file_index);
                }
            }
            self.step.done.count(plan, rewrite);
            if rewrite.changes_rows() {
                self.step.recoded.insert(rewrite.chunk.key.clone(), ())?;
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
                self.step.rest.push(live.kind.unwrap_or(FileKind::Ftsf), row)?;
            }
            Ok(())
        })
    }

    /// Commits the step, which ends with the chunk `last`, and begins the next. If writers have disturbed any chunks,
    /// it returns those and commits nothing.
    fn commit(&mut self, last: Option<&ChunkKey>, steps: &mut Vec<CommittedStep>) -> Result<HashSet<ChunkKey>> {
        self.step.packers.values_mut().try_for_each(Packer::seal_and_wait)?;
        self.copy_rest(last)?;
        self.step.rest.seal_and_wait()?;

        let PendingStep { packers, rest, done, recoded, .. } = &mut self.step;
        let copied = rest.files.clone();
        let mut packers = Vec::from_iter(packers.iter_mut().map(|(stream, packer)| (packer, stream.role())));
        packers.push((rest, Role::Fresh));
        for (packer, role) in &packers {
            done.added.extend(packer.files.iter().map(|file| (file.clone(), *role)));
        }
        let files = FileChanges {
            add: done.added.iter().map(|(file, _)| file.clone()).collect(),
            remove: done.removed.clone(),
            features: packers.iter().flat_map(|(packer, _)| packer.features.clone()).collect(),
            drops_rows: !recoded.is_empty() || matches!(self.plan.scope.links, LinkAction::Relocate(_)),
        };
        let outcome = commit_unless_disturbed(self.lake, &files, &self.known, recoded);
        match &outcome {
            Ok(disturbed) if disturbed.is_empty() => steps.push(std::mem::take(done)),
            // The commit may have landed, so its files must not be deleted.
            Err(Error::OutcomeUnknown(_)) => {}
            _ => return outcome,
        }

        packers.into_iter().for_each(|(packer, _)| packer.release());
        for file in &files.remove {
            self.known.remove(&file.path);
        }
        self.known.extend(files.add.iter().map(|file| file.path.clone()));
        // The files that `copy_rest` wrote are the first that the next step replaces.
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
        // The new rows may stand on rows in files that stay.
        if !recoded.is_empty()
            && data_files(&attempt.state).filter(|file| known.contains(&file.path)).count() < known.len()
        {
            fail!(Stale, "another maintenance job has rewritten files meanwhile");
        }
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
