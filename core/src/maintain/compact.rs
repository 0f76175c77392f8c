//! Compaction, which runs beside readers and writers. Expiry and relinking rewrite files through it too.
//!
//! It works in rounds, first on the data files and then on the metadata files. A round takes a census of what the kept
//! versions need, makes a plan, and carries it out. If a writer gets in the way, another round follows. A round
//! commits in one or more steps.
//!
//! A kept version is one that has not expired. A link is a row that refers to cells in files outside the lake.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::census::Census;
use super::chunk_rewrite::{ChunkRewrite, write_rows};
use super::fate::Scope;
use super::ledger::{self, Kept, Ledger, Role};
use super::links::{LinkAction, Relocation};
use super::metadata_files::MetadataPlan;
use super::needs::Marker;
use super::parts::{ChunkKey, Specs};
use super::plan::{Plan, is_small};
use super::streams::Sorter;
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
use crate::history::version::{At, MAIN};
use crate::metadata::attempt::{FileChanges, Step};
use crate::metadata::housekeeping::write_checkpoint;
use crate::metadata::names::{self, RefKind};
use crate::metadata::{ancestry, records};
use crate::stream::{batched, filtered};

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
    /// Look at the whole lake, whatever earlier runs have remembered, and rewrite every file that could be improved. By
    /// default a run costs about what has changed since the last one.
    pub full: bool,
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
    let job = Job { options, tidy: !matches!(links, LinkAction::Relocate(_)), links, workers };
    match rewrite_files(lake, job, None, &mut report) {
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

/// What a rewrite of the files is asked to do.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub options: &'a CompactOptions,
    /// Whether to merge small files and improve chains of deltas. Without, it only drops what no kept version needs, and
    /// applies `links`.
    pub tidy: bool,
    pub links: LinkAction<'a>,
    pub workers: Option<&'a dyn Workers>,
}

/// Rewrites data and metadata files, and adds to `report` as it commits. It goes on from `census` if there is one.
pub(super) fn rewrite_files(
    lake: &Lake,
    job: Job<'_>,
    census: Option<Census>,
    report: &mut CompactReport,
) -> Result<()> {
    let table = &*lake.table;
    lake.housekeeper.wait();
    records::current_commit(table)?;
    let census = match census {
        Some(census) => census,
        None if job.options.full || job.links.changes_links() => Census::of(table, Ledger::default())?,
        None => Census::resume(table, ledger::PATH)?,
    };

    let mut compaction =
        Compaction { lake, job, report, census, busy: HashSet::new(), collisions: 0, has_dead_pages: true };
    let is_data_done = in_rounds(table, || compaction.data_round())?;
    let is_metadata_done = in_rounds(table, || compaction.metadata_round())?;
    let Compaction { census, has_dead_pages, .. } = compaction;
    report.incomplete |= !(is_data_done && is_metadata_done);
    if job.options.dry_run {
        return Ok(());
    }

    if !has_dead_pages {
        if census.is_full {
            ancestry::remember(table)?;
        }
        census.save(table)?;
    }
    if report.files_added > 0 {
        write_checkpoint(table)?;
    }
    Ok(())
}

/// What a compaction carries from one round to the next.
struct Compaction<'a> {
    lake: &'a Lake,
    job: Job<'a>,
    report: &'a mut CompactReport,
    census: Census,
    /// The chunks on which writers stored deltas while an earlier round re-encoded them.
    busy: HashSet<ChunkKey>,
    /// The number of rounds that stopped because of such deltas.
    collisions: usize,
    /// Whether the census may know of pages that are garbage and still stored.
    has_dead_pages: bool,
}

/// Turns damage into [`Error::Stale`] if something has expired since `kept`, which may explain it.
fn unless_more_expired<T>(table: &DeltaTable, kept: &Kept, result: Result<T>) -> Result<T> {
    if matches!(result, Err(Error::Damaged(_))) && !kept.is_current(table)? {
        fail!(Stale, "versions expired during compaction");
    }
    result
}

impl Compaction<'_> {
    /// The lake as a round finds it.
    fn survey(&self) -> Result<(Arc<LogState>, Kept)> {
        let (state, head) = records::head(&self.lake.table)?;
        if !self.job.options.dry_run {
            features::check_writable(&state)?;
        }
        Ok((state, Kept::at(&self.lake.table, head)?))
    }

    /// The versions that get skip links, each with its time in microseconds.
    fn linked_versions(&self, head: &Commit) -> Result<BTreeMap<VersionNumber, i64>> {
        let table = &*self.lake.table;
        let mut numbers: Vec<VersionNumber> = match &self.job.options.link {
            Some(versions) => versions.iter().map(|at| names::resolve(table, head, at)).collect::<Result<_>>()?,
            None => {
                let tags = names::refs(table, head)?.into_iter().filter(|name| name.kind == RefKind::Tag);
                tags.map(|tag| VersionNumber(tag.version)).collect()
            }
        };
        numbers.retain(|&number| !head.is_expired(number));

        let mut linked = self.census.ledger.linked.clone();
        let wanted = HashSet::<&VersionNumber>::from_iter(&numbers);
        linked.retain(|number, _| wanted.contains(number));
        numbers.retain(|number| !linked.contains_key(number));
        let new = records::some_versions(table, head, &numbers)?;
        linked.extend(new.iter().map(|version| (version.id(), version.time.timestamp_micros())));
        Ok(linked)
    }

    /// Rewrites data files. Returns true if no further round is needed.
    fn data_round(&mut self) -> Result<bool> {
        /// After this many collisions with writers, rows are only copied, which no writer can disturb.
        const RECODE_ATTEMPTS: usize = 3;
        let table = &*self.lake.table;
        let Job { options, tidy, links, .. } = self.job;
        let (state, kept) = self.survey()?;
        if links.changes_links() {
            check_may_drop_rows(&state)?;
        }
        let may_drop = !is_append_only(&state);
        let busy = self.busy.clone();
        let may_recode = may_drop && self.collisions < RECODE_ATTEMPTS;
        let scope = Scope { links, tidy, full: options.full, busy: may_recode.then_some(&busy) };
        let linked = self.linked_versions(&kept.head)?;
        let plan = self.census.update(table, &state, &kept, |census| {
            Plan::new(&state, Marker { table, kept: &kept, census, linked: &linked }, scope)
        });
        let plan = unless_more_expired(table, &kept, plan)?;
        let lost = if may_drop { self.census.lost.clone() } else { Vec::new() };

        if options.dry_run {
            self.report.count_files(&lost, &[]);
            estimate(table, &plan, &self.census.specs, self.report)?;
            return Ok(true);
        }
        if !lost.is_empty() {
            remove_lost_files(self.lake, &lost)?;
            self.report.count_files(&lost, &[]);
            return Ok(false);
        }

        let mut steps = Vec::new();
        let outcome = self.carry_out(&plan, kept.head.vacuum_cutoff, &mut steps);
        let is_tidy = tidy && may_recode && busy.is_empty() && matches!(outcome, Ok(SweepOutcome::Done(_)));
        self.note_steps(steps, is_tidy)?;
        match outcome? {
            SweepOutcome::Done(commits) => {
                self.note_done(scope, is_tidy.then_some((kept.head.tip(MAIN)?, linked)))?;
                // Each step may leave a small file, and a further round merges those.
                Ok(commits <= 1 || !tidy)
            }
            SweepOutcome::Disturbed(chunks) => {
                self.busy.extend(chunks);
                self.collisions += 1;
                self.report.incomplete = true;
                Ok(false)
            }
        }
    }

    fn carry_out(&self, plan: &Plan<'_>, vacuum_cutoff: i64, steps: &mut Vec<CommittedStep>) -> Result<SweepOutcome> {
        let specs = &self.census.specs;
        match self.job.workers {
            _ if plan.chosen().next().is_none() => Ok(SweepOutcome::Done(0)),
            Some(workers) => distribute(self.lake, plan, specs, vacuum_cutoff, workers, steps),
            None => Sweep::new(self.lake, plan, specs, Sorter::new(plan)?, vacuum_cutoff).run(steps),
        }
    }

    /// Adds committed steps to the report and the ledger. With `is_tidy`, they have done all that was to be improved.
    fn note_steps(&mut self, steps: Vec<CommittedStep>, is_tidy: bool) -> Result<()> {
        for CommittedStep { removed, added, chunks_recoded, rows_dropped } in &steps {
            self.report.count_files(removed, &Vec::from_iter(added.iter().map(|(file, _)| file.clone())));
            self.report.chunks_recoded += chunks_recoded;
            self.report.rows_dropped += rows_dropped;
        }

        let ledger = &mut self.census.ledger;
        let is_fresh = |file: &Arc<LiveFile>| ledger.role(file) == Some(Role::Fresh);
        let has_fresh_rows = !is_tidy && steps.iter().flat_map(|step| &step.removed).any(is_fresh);
        if is_tidy {
            ledger.cool_down();
        }
        let has_several = steps.len() > 1;
        for mut step in steps {
            for (file, role) in &mut step.added {
                let is_leftover = has_several && is_small(file);
                if *role != Role::Apart && (has_fresh_rows || is_leftover) {
                    *role = Role::Fresh;
                }
            }
            self.census.replace_files(&self.lake.table, &step.removed, &step.added)?;
        }
        Ok(())
    }

    /// Notes that a plan has been carried out. If it has left nothing to improve, `tidied` has the head and the linked
    /// versions that it was made for.
    fn note_done(
        &mut self,
        scope: Scope<'_>,
        tidied: Option<(VersionNumber, BTreeMap<VersionNumber, i64>)>,
    ) -> Result<()> {
        let census = &mut self.census;
        let left = filtered(census.garbage.iter(), |((chunk, _), _)| !scope.may_recode(chunk));
        census.garbage.clear();
        census.reused.clear();
        for item in left {
            let (key, slot) = item?;
            census.garbage.insert(key, slot)?;
        }
        if let Some((tip, linked)) = tidied {
            census.ledger.tidied = Some(tip);
            census.ledger.linked = linked;
            census.ledger.touched.clear();
        }
        Ok(())
    }

    /// Rewrites metadata files without the records that no kept version needs. Returns true, since one round is enough.
    fn metadata_round(&mut self) -> Result<bool> {
        self.lake.housekeeper.wait();
        let table = &*self.lake.table;
        let Job { options, tidy, .. } = self.job;
        let (state, kept) = self.survey()?;
        let plan = self
            .census
            .update(table, &state, &kept, |census| MetadataPlan::new(table, &state, census, tidy, options.full));
        let plan = unless_more_expired(table, &kept, plan)?;

        self.has_dead_pages = true;
        for batch in &plan.batches {
            if options.dry_run {
                self.report.count_files(&batch.files, &[]);
            } else {
                let FileChanges { add, remove, .. } = batch.rewrite(table, &state, &kept.head, &mut self.census)?;
                table.meter().commits.add(1);
                self.report.count_files(&remove, &add);
            }
        }
        self.has_dead_pages = plan.leaves_garbage;
        Ok(true)
    }
}

/// The dry run of a plan: fills in `report`, and encodes the rows without storing them to learn their size.
fn estimate(table: &DeltaTable, plan: &Plan<'_>, specs: &Specs, report: &mut CompactReport) -> Result<()> {
    report.count_files(&Vec::from_iter(plan.chosen_files().cloned()), &[]);
    let mut step = CommittedStep::default();
    for rewrites in batched(ChunkRewrite::all(plan, specs), table.batch_bytes(), ChunkRewrite::weight) {
        let rewrites = rewrites?;
        rewrites.iter().for_each(|rewrite| step.count(plan, rewrite));
        write_rows(table, specs, plan.scope.links, &rewrites, |_, row| {
            report.bytes_added += row.header.size;
            Ok(())
        })?;
    }
    report.chunks_recoded = step.chunks_recoded;
    report.rows_dropped = step.rows_dropped;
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
