//! Carries out a plan chunk by chunk, and commits after every so many bytes.
//!
//! A step replaces all files that it has begun. Their rows beyond the step are copied as they are
//! into files of their own, which the next step replaces in turn.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Result};

use super::census::ChunkKey;
use super::inventory::chunk_key;
use super::links::Links;
use super::plan::Plan;
use super::work::{Work, disturbed, write_rows};
use crate::delta::live_file::{FileKind, LiveFile};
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
pub(super) enum Swept {
    /// After this many commits.
    Done(usize),
    /// Writers have built on these chunks meanwhile, and perhaps on more.
    Disturbed(HashSet<ChunkKey>),
}

/// What a step has committed.
pub(super) struct Progress<'a> {
    pub files: &'a FileChanges,
    pub chunks_recoded: u64,
    pub rows_dropped: u64,
}

struct PendingStep {
    packer: Packer,
    /// The files to replace.
    removed: Vec<Arc<LiveFile>>,
    recoded: SpillMap<ChunkKey, ()>,
    weight: u64,
    chunks_recoded: u64,
    rows_dropped: u64,
}

pub(super) struct Sweep<'a> {
    lake: &'a Lake,
    plan: &'a Plan<'a>,
    vacuum_cutoff: i64,
    /// The files of the plan, and those that have replaced them.
    known: HashSet<Arc<str>>,
    /// For each file that has been begun and not finished, the weight of its rows that lie ahead.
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
        let empty =
            plan.chosen_files().filter(|(index, _)| plan.chosen[*index] == Some(0)).map(|(_, file)| file.clone());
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

    pub fn run(mut self, report: &mut dyn FnMut(Progress<'_>)) -> Result<Swept> {
        let plan = self.plan;
        let table = &*self.lake.table;
        let step_weight = (2 * table.options.memory_budget as u64).clamp(64 << 20, 1 << 30);
        let mut batches = batched(Work::all(plan), table.batch_bytes(), Work::weight).peekable();
        let mut commits = 0;
        loop {
            let works = batches.next().transpose()?.unwrap_or_default();
            self.note(&works)?;
            write_rows(table, &plan.census.specs, plan.scope.links, &works, |kind, row| {
                self.step.packer.push(kind, row)
            })?;
            // A step goes on while much of it would be copying.
            let done = self.step.weight;
            let rest = self.ahead.values().sum::<u64>();
            let is_last = batches.peek().is_none();
            if !(is_last || done >= step_weight && rest <= done / 8 || done >= 4 * step_weight && rest <= done) {
                continue;
            }
            if !self.step.removed.is_empty() {
                let disturbed = self.commit(works.last().map(|work| &work.family.key), report)?;
                if !disturbed.is_empty() {
                    return Ok(Swept::Disturbed(disturbed));
                }
                commits += 1;
            }
            if is_last {
                return Ok(Swept::Done(commits));
            }
        }
    }

    /// Adds the chunks to the step's accounts.
    fn note(&mut self, works: &[Work]) -> Result<()> {
        for Work { family, recode, rows, .. } in works {
            for (file, row) in &family.rows {
                let ahead = self.ahead.entry(*file).or_insert_with(|| {
                    self.step.removed.push(self.plan.inventory.files[*file].0.live.clone());
                    self.plan.chosen[*file].unwrap_or(0)
                });
                let weight = self.plan.scope.links.weight(row);
                (*ahead, self.step.weight) = (*ahead - weight, self.step.weight + weight);
                if *ahead == 0 {
                    self.ahead.remove(file);
                }
            }
            self.step.chunks_recoded += u64::from(*recode && !rows.is_empty());
            self.step.rows_dropped += (family.rows.len() - rows.len()) as u64;
            if *recode {
                self.step.recoded.insert(family.key.clone(), ())?;
            }
        }
        Ok(())
    }

    /// Copies the rows after the chunk `last` out of the unfinished files.
    fn copy_rest(&mut self, last: Option<&ChunkKey>) -> Result<()> {
        let table = &*self.lake.table;
        let files: Vec<_> = self.ahead.keys().map(|&file| &self.plan.inventory.files[file].0.live).collect();
        DataFile::open_each(table, &files, |live, opened| {
            let opened = opened?;
            let rest = opened.rows.iter().filter(|(_, row)| Some(&chunk_key(&row.header)) > last).cloned();
            let chains: Vec<_> = rest
                .map(|(number, row)| Ok(vec![RowLocation::File(opened.file.clone(), number, row.clone())]))
                .collect();
            let count = chains.len();
            let fetch = Fetch::new(table, chains);
            (0..count).try_for_each(|index| {
                self.step.packer.push(live.kind.unwrap_or(FileKind::Ftsf), fetch.take(index)?[0].repacked()?)
            })
        })
    }

    /// Commits the step and begins the next; or returns chunks on which a writer has built meanwhile.
    fn commit(&mut self, last: Option<&ChunkKey>, report: &mut dyn FnMut(Progress<'_>)) -> Result<HashSet<ChunkKey>> {
        self.step.packer.seal_and_wait()?;
        let finished = self.step.packer.files.len();
        self.copy_rest(last).and_then(|()| self.step.packer.seal_and_wait())?;
        let PendingStep { packer, removed, recoded, chunks_recoded, rows_dropped, .. } = &self.step;
        let files = FileChanges {
            add: packer.files.clone(),
            remove: removed.clone(),
            features: packer.features.clone(),
            drops_rows: !recoded.is_empty() || matches!(self.plan.scope.links, Links::Move(_)),
        };
        let outcome = change(self.lake, "OPTIMIZE", |attempt| {
            let disturbed = disturbed(&self.lake.table, &attempt.state, &self.known, recoded)?;
            attempt.head.epoch += 1;
            attempt.files = files.clone();
            Ok(if disturbed.is_empty() { Step::Commit(disturbed) } else { Step::Skip(disturbed) })
        });
        let progress = Progress { files: &files, chunks_recoded: *chunks_recoded, rows_dropped: *rows_dropped };
        match &outcome {
            Ok(disturbed) if disturbed.is_empty() => report(progress),
            Err(Error::OutcomeUnknown(_)) => {}
            _ => return outcome,
        }
        self.step.packer.release();
        self.known.extend(files.add.iter().map(|file| file.path.clone()));
        self.step = PendingStep::new(&self.lake.table, self.vacuum_cutoff, files.add[finished..].to_vec());
        outcome
    }
}
