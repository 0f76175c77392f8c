//! Compaction, which runs beside readers and writers. Expiry and relinking rewrite files through it too.
//!
//! It works in rounds, first on the data files and then on the metadata files. A round takes a census of what the kept
//! versions need, makes a plan, and carries it out. If a writer gets in the way, another round follows. A round
//! commits in one or more steps.
//!
//! A kept version is one that has not expired. A link is a row that refers to cells in files outside the lake.

use std::collections::HashSet;
use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::census::{Census, ChunkKey};
use super::chunk_rewrite::{ChunkRewrite, write_rows};
use super::links::{LinkAction, Relocation};
use super::plan::{Plan, Scope};
use super::sweep::{CommittedStep, Sweep, SweepOutcome};
use super::tasks::{Workers, distribute};
use crate::delta::features;
use crate::delta::live_file::LiveFile;
use crate::delta::properties::{check_may_drop_rows, is_append_only};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
use crate::history::record::Record;
use crate::history::version::{At, MAIN};
use crate::metadata::attempt::{FileChanges, Step};
use crate::metadata::housekeeping::write_checkpoint;
use crate::metadata::names::{self, RefKind};
use crate::metadata::records;
use crate::metadata::rewrite::{files_to_rewrite, is_needed, rewrite};
use crate::stream::{batched, batches};

/// How to compact.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct CompactOptions {
    /// Report what would be rewritten, and write nothing.
    pub dry_run: bool,
    /// The versions whose chunks get a skip link to the head, so that reading one takes at most one delta. By default
    /// the tagged versions.
    pub link: Option<Vec<At>>,
    /// Copy the cells of linked files into the lake.
    pub materialize: bool,
}

/// What compaction did, or would do.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct CompactReport {
    /// Files rewritten. They stay on the store until a vacuum.
    pub files_removed: u64,
    /// The size of the files rewritten.
    pub bytes_removed: u64,
    /// Files written; 0 in a dry run.
    pub files_added: u64,
    /// The size of the files written; in a dry run, that of the chunks as they would be encoded.
    pub bytes_added: u64,
    /// Chunks whose history was re-encoded.
    pub chunks_recoded: u64,
    /// Rows that no kept version needs.
    pub rows_dropped: u64,
    /// Whether some work was left for a later run, because writers kept changing the same chunks.
    pub incomplete: bool,
}

impl CompactReport {
    fn count_files(&mut self, removed: &[Arc<LiveFile>], added: &[Arc<LiveFile>]) {
        self.files_removed += removed.len() as u64;
        self.bytes_removed += removed.iter().map(|file| file.size()).sum::<u64>();
        self.files_added += added.len() as u64;
        self.bytes_added += added.iter().map(|file| file.size()).sum::<u64>();
    }
}

pub(crate) fn compact(lake: &Lake, options: &CompactOptions, workers: Option<&dyn Workers>) -> Result<CompactReport> {
    rewrite_in_steps(lake, options, LinkAction::materialized_if(options.materialize), workers)
}

/// Points the links under `from` to `to`, and returns the number of rows that this changes.
pub(crate) fn relink(lake: &Lake, from: &str, to: &str, is_copy: bool) -> Result<u64> {
    let mut relocation = Relocation::new(&lake.table, from, to, is_copy)?;
    // The first dry run counts the rows, and finds the newest modification time with which each file was linked.
    let dry_run = CompactOptions { dry_run: true, ..CompactOptions::default() };
    rewrite_in_steps(lake, &dry_run, LinkAction::Relocate(&relocation), None)?;
    let rows = relocation.rows.get();
    if rows == 0 {
        fail!(Invalid, "no link of the lake is under {from:?}");
    }

    // The second dry run checks every file before anything changes.
    relocation.is_surveying = false;
    rewrite_in_steps(lake, &dry_run, LinkAction::Relocate(&relocation), None)?;

    let report = rewrite_in_steps(lake, &CompactOptions::default(), LinkAction::Relocate(&relocation), None)?;
    if report.incomplete {
        lake.table.store.warn("writers disturbed the relinking; run it again to be sure".to_owned());
    }
    Ok(rows)
}

/// [`rewrite_files`] with an error that says how much was committed before the failure.
fn rewrite_in_steps(
    lake: &Lake,
    options: &CompactOptions,
    links: LinkAction<'_>,
    workers: Option<&dyn Workers>,
) -> Result<CompactReport> {
    let mut report = CompactReport::default();
    let tidy = !matches!(links, LinkAction::Relocate(_));
    match rewrite_files(lake, options, tidy, links, workers, &mut report) {
        Err(error) if report.files_removed > 0 && !options.dry_run => Err(error.after(format!(
            "the steps that rewrote {} files are committed, and the next run goes on from there",
            report.files_removed
        ))),
        result => result.map(|()| report),
    }
}

/// Runs `round` until it returns true. Returns false if that has not happened after a few rounds.
fn in_rounds(table: &DeltaTable, mut round: impl FnMut() -> Result<bool>) -> Result<bool> {
    const ROUNDS: usize = 8;
    for _ in 0..ROUNDS {
        records::current_commit(table)?;
        match table.retrying(|_| round()) {
            Ok(false) | Err(Error::Stale(_)) => {}
            result => return result,
        }
    }
    Ok(false)
}

/// Rewrites data and metadata files, and adds to `report` as it commits. With `tidy` it merges small files and improves
/// chains of deltas. Without, it only drops what no kept version needs, and applies `links`.
pub(super) fn rewrite_files(
    lake: &Lake,
    options: &CompactOptions,
    tidy: bool,
    links: LinkAction<'_>,
    workers: Option<&dyn Workers>,
    report: &mut CompactReport,
) -> Result<()> {
    lake.housekeeper.wait();
    let mut compaction =
        Compaction { lake, options, tidy, links, workers, report, census: None, busy: HashSet::new(), collisions: 0 };
    let is_data_done = in_rounds(&lake.table, || compaction.data_round())?;
    let is_metadata_done = in_rounds(&lake.table, || compaction.metadata_round())?;
    report.incomplete |= !(is_data_done && is_metadata_done);
    if report.files_added > 0 {
        write_checkpoint(&lake.table)?;
    }
    Ok(())
}

/// What a compaction carries from one round to the next.
struct Compaction<'a> {
    lake: &'a Lake,
    options: &'a CompactOptions,
    tidy: bool,
    links: LinkAction<'a>,
    workers: Option<&'a dyn Workers>,
    report: &'a mut CompactReport,
    /// The last census, and the commit that it was taken at, with the fields that do not affect a census zeroed.
    census: Option<(Commit, Arc<Census>)>,
    /// The chunks on which writers stored deltas while an earlier round re-encoded them.
    busy: HashSet<ChunkKey>,
    /// The number of rounds that stopped because of such deltas.
    collisions: usize,
}

/// The lake as a round finds it.
struct Survey {
    state: Arc<LogState>,
    head: Arc<Commit>,
    census: Arc<Census>,
}

impl Compaction<'_> {
    /// Looks at the current state. The last census is used again if the history has not changed.
    fn survey(&mut self) -> Result<Survey> {
        let (state, head) = records::head(&self.lake.table)?;
        if !self.options.dry_run {
            features::check_writable(&state)?;
        }
        let history = Commit { sequence: 0, epoch: 0, vacuum_cutoff: 0, ..(*head).clone() };
        let reusable = self.census.take().filter(|(taken_at, _)| *taken_at == history);
        let census = match reusable {
            Some((_, census)) => census,
            None => Arc::new(self.take_census(&head)?),
        };
        self.census = Some((history, census.clone()));
        Ok(Survey { state, head, census })
    }

    fn take_census(&self, head: &Commit) -> Result<Census> {
        let table = &*self.lake.table;
        let skip_link_versions: Vec<VersionNumber> = match &self.options.link {
            Some(versions) => versions.iter().map(|at| names::resolve(table, head, at)).collect::<Result<_>>()?,
            None => {
                let tags = names::refs(table, head)?.into_iter().filter(|name| name.kind == RefKind::Tag);
                tags.map(|tag| VersionNumber(tag.version)).collect()
            }
        };
        match Census::take(table, head, Some(head.tip(MAIN)?), &skip_link_versions) {
            Err(Error::Damaged(_)) if records::current_commit(table)?.expired != head.expired => {
                Err(Error::Stale("versions expired during compaction".into()))
            }
            census => census,
        }
    }

    /// Rewrites data files. Returns true if no further round is needed.
    fn data_round(&mut self) -> Result<bool> {
        /// After this many collisions with writers, rows are only copied, which no writer can disturb.
        const RECODE_ATTEMPTS: usize = 3;
        let Survey { state, head, census } = self.survey()?;
        if self.links.changes_links() {
            check_may_drop_rows(&state)?;
        }
        let may_drop = !is_append_only(&state);
        let may_recode = may_drop && self.collisions < RECODE_ATTEMPTS;
        let scope = Scope { links: self.links, tidy: self.tidy, busy: may_recode.then_some(&self.busy) };
        let plan = Plan::new(&self.lake.table, &state, &census, scope)?;
        let lost = if may_drop { &plan.inventory.lost[..] } else { &[] };

        let report = &mut *self.report;
        if self.options.dry_run {
            estimate(&self.lake.table, &plan, lost, report)?;
            return Ok(true);
        }
        if !lost.is_empty() {
            remove_lost_files(self.lake, lost)?;
            report.count_files(lost, &[]);
            return Ok(false);
        }
        if plan.chosen_files().next().is_none() {
            return Ok(true);
        }

        let count_step = &mut |step: CommittedStep<'_>| {
            report.count_files(&step.files.remove, &step.files.add);
            report.chunks_recoded += step.chunks_recoded;
            report.rows_dropped += step.rows_dropped;
        };
        let outcome = match self.workers {
            Some(workers) => distribute(self.lake, &plan, head.vacuum_cutoff, workers, count_step)?,
            None => Sweep::new(self.lake, &plan, head.vacuum_cutoff).run(count_step)?,
        };
        match outcome {
            // Each step may leave a small file, and a further round merges those.
            SweepOutcome::Done(commits) => Ok(commits <= 1 || !self.tidy),
            SweepOutcome::Disturbed(chunks) => {
                self.busy.extend(chunks);
                self.collisions += 1;
                report.incomplete = true;
                Ok(false)
            }
        }
    }

    /// Rewrites metadata files without the records that no kept version needs. Returns true, since one round is enough.
    fn metadata_round(&mut self) -> Result<bool> {
        const STEP_BYTES: u64 = 64 << 20;
        const COMMIT_ATTEMPTS: u32 = 200;
        self.lake.housekeeper.wait();
        let table = &*self.lake.table;
        let Survey { state, head, census } = self.survey()?;
        let keeps_all = is_append_only(&state);
        let keep = |record: &Record| keeps_all || is_needed(record, &head, &census.pages);

        for files in batches(&files_to_rewrite(table, &state, keep, self.tidy)?, STEP_BYTES, |file| file.size()) {
            if self.options.dry_run {
                self.report.count_files(&files.iter().copied().cloned().collect::<Vec<_>>(), &[]);
            } else {
                let FileChanges { add, remove, .. } = rewrite(table, files, head.vacuum_cutoff, keep, COMMIT_ATTEMPTS)?;
                table.meter().commits.add(1);
                self.report.count_files(&remove, &add);
            }
        }
        Ok(true)
    }
}

/// The dry run of a plan: fills in `report`, and encodes the rows without storing them to learn their size.
fn estimate(table: &DeltaTable, plan: &Plan<'_>, lost: &[Arc<LiveFile>], report: &mut CompactReport) -> Result<()> {
    let removed: Vec<Arc<LiveFile>> = plan.chosen_files().chain(lost).cloned().collect();
    report.count_files(&removed, &[]);
    report.chunks_recoded = plan.chunks_recoded;
    report.rows_dropped = plan.rows_dropped;

    if plan.scope.tidy || plan.scope.links.changes_links() {
        for rewrites in batched(ChunkRewrite::all(plan), table.batch_bytes(), ChunkRewrite::weight) {
            write_rows(table, &plan.census.specs, plan.scope.links, &rewrites?, |_, row| {
                report.bytes_added += row.header.size;
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// Takes missing or unreadable files out of the table. No kept version needs them, or planning would have failed.
fn remove_lost_files(lake: &Lake, lost: &[Arc<LiveFile>]) -> Result<()> {
    change(lake, "OPTIMIZE", |attempt| {
        // A new epoch tells open transactions that the bases of their deltas may be gone.
        attempt.head.epoch += 1;
        attempt.files = FileChanges { remove: lost.to_vec(), drops_rows: true, ..FileChanges::default() };
        Ok(Step::Commit(()))
    })
}
