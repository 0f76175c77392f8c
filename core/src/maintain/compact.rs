//! Compaction: plans and sweeps, round after round, beside readers and writers.

use crate::maintain::sweep::Progress;
use std::collections::HashSet;
use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::census::{Census, ChunkKey};
use super::links::{Links, Move};
use super::plan::{Plan, Scope};
use super::sweep::{Sweep, Swept};
use super::work::{Work, write_rows};
use crate::delta::features;
use crate::delta::live_file::LiveFile;
use crate::delta::properties::{check_may_drop_rows, is_append_only};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::head::Commit;
use crate::history::record::Record;
use crate::history::version::{At, MAIN};
use crate::metadata::attempt::{FileChanges, Step};
use crate::metadata::housekeeping::write_checkpoint;
use crate::metadata::names::{self, RefKind};
use crate::metadata::records;
use crate::metadata::rewrite::{degraded, is_needed, rewrite};
use crate::stream::{batched, batches};

use super::tasks::{Workers, distribute};

/// How to compact.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct CompactOptions {
    /// Report what would be rewritten, and write nothing.
    pub dry_run: bool,
    /// The versions whose chunks get a direct link to the head. By default the tagged ones.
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
    /// Their size.
    pub bytes_removed: u64,
    /// Files written; 0 in a dry run.
    pub files_added: u64,
    /// Their size; in a dry run, that of the chunks as they would be encoded.
    pub bytes_added: u64,
    /// Chunks whose history was re-encoded.
    pub chunks_recoded: u64,
    /// Rows that no kept version needs.
    pub rows_dropped: u64,
    /// Whether some work was left for a later run, because writers kept changing the same chunks.
    pub incomplete: bool,
}

impl CompactReport {
    fn count(&mut self, removed: &[Arc<LiveFile>], added: &[Arc<LiveFile>]) {
        self.files_removed += removed.len() as u64;
        self.bytes_removed += removed.iter().map(|file| file.size()).sum::<u64>();
        self.files_added += added.len() as u64;
        self.bytes_added += added.iter().map(|file| file.size()).sum::<u64>();
    }
}

pub(crate) fn compact(lake: &Lake, options: &CompactOptions, workers: Option<&dyn Workers>) -> Result<CompactReport> {
    rewrite_in_steps(lake, options, Links::materialized_if(options.materialize), workers)
}

/// Returns the number of rows whose links have moved.
pub(crate) fn relink(lake: &Lake, from: &str, to: &str, is_copy: bool) -> Result<u64> {
    let mut moved = Move::new(&lake.table, from, to, is_copy)?;
    let dry = CompactOptions { dry_run: true, ..CompactOptions::default() };
    rewrite_in_steps(lake, &dry, Links::Move(&moved), None)?;
    let rows = moved.rows.get();
    if rows == 0 {
        fail!(Invalid, "no link of the lake is under {from:?}");
    }
    // The second dry run checks every file before anything changes.
    moved.is_surveying = false;
    rewrite_in_steps(lake, &dry, Links::Move(&moved), None)?;
    if rewrite_in_steps(lake, &CompactOptions::default(), Links::Move(&moved), None)?.incomplete {
        lake.table.store.warn("writers disturbed the relinking; run it again to be sure".to_owned());
    }
    Ok(rows)
}

fn rewrite_in_steps(
    lake: &Lake,
    options: &CompactOptions,
    links: Links<'_>,
    workers: Option<&dyn Workers>,
) -> Result<CompactReport> {
    let mut report = CompactReport::default();
    match rewrite_files(lake, options, !matches!(links, Links::Move(_)), links, workers, &mut report) {
        Err(error) if report.files_removed > 0 && !options.dry_run => Err(error.after(format!(
            "the steps that rewrote {} files are committed, and the next run goes on from there",
            report.files_removed
        ))),
        result => result.map(|()| report),
    }
}

/// Runs `round` until it says that it is done. False if it never does.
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

/// Without `tidy`, it only gets rid of what has expired.
pub(super) fn rewrite_files(
    lake: &Lake,
    options: &CompactOptions,
    tidy: bool,
    links: Links<'_>,
    workers: Option<&dyn Workers>,
    report: &mut CompactReport,
) -> Result<()> {
    lake.housekeeper.wait();
    let mut job =
        Compaction { lake, options, tidy, links, workers, report, census: None, busy: HashSet::new(), collisions: 0 };
    let is_done = in_rounds(&lake.table, || job.data_round())? & in_rounds(&lake.table, || job.metadata_round())?;
    report.incomplete |= !is_done;
    if report.files_added > 0 {
        write_checkpoint(&lake.table)?;
    }
    Ok(())
}

struct Compaction<'a> {
    lake: &'a Lake,
    options: &'a CompactOptions,
    tidy: bool,
    links: Links<'a>,
    workers: Option<&'a dyn Workers>,
    report: &'a mut CompactReport,
    /// With the history that it is of.
    census: Option<(Commit, Arc<Census>)>,
    busy: HashSet<ChunkKey>,
    collisions: usize,
}

impl Compaction<'_> {
    /// The current state with its census.
    fn survey(&mut self) -> Result<(Arc<LogState>, Arc<Commit>, Arc<Census>)> {
        let table = &*self.lake.table;
        let (state, head) = records::head(&self.lake.table)?;
        if !self.options.dry_run {
            features::check_writable(&state)?;
        }
        let history = Commit { sequence: 0, epoch: 0, vacuum_cutoff: 0, ..(*head).clone() };
        if let Some((_, census)) = self.census.take().filter(|known| known.0 == history) {
            return Ok((state, head, self.census.insert((history, census)).1.clone()));
        }
        let linked: Vec<u64> = match &self.options.link {
            Some(versions) => versions.iter().map(|at| names::resolve(table, &head, at)).collect::<Result<_>>()?,
            None => names::refs(table, &head)?
                .into_iter()
                .filter(|name| name.kind == RefKind::Tag)
                .map(|tag| tag.version)
                .collect(),
        };
        match Census::take(table, &head, Some(head.tip(MAIN)?), &linked) {
            Err(Error::Damaged(_)) if records::current_commit(table)?.expired != head.expired => {
                Err(Error::Stale("versions expired during compaction".into()))
            }
            census => Ok((state, head, self.census.insert((history, Arc::new(census?))).1.clone())),
        }
    }

    fn data_round(&mut self) -> Result<bool> {
        /// After this many collisions with writers, rows are only moved, which nothing can upset.
        const RECODE_ATTEMPTS: usize = 3;
        let (state, head, census) = self.survey()?;
        let may_drop = !is_append_only(&state);
        let report = &mut *self.report;
        let changes_links = !matches!(self.links, Links::Keep);
        if changes_links {
            check_may_drop_rows(&state)?;
        }
        let scope = Scope {
            links: self.links,
            tidy: self.tidy,
            busy: Some(&self.busy).filter(|_| may_drop && self.collisions < RECODE_ATTEMPTS),
        };
        let plan = Plan::new(&self.lake.table, &state, &census, scope)?;
        let lost = if may_drop { &plan.inventory.lost[..] } else { &[] };
        if self.options.dry_run {
            report.count(&plan.chosen_files().map(|file| file.1).chain(lost).cloned().collect::<Vec<_>>(), &[]);
            (report.chunks_recoded, report.rows_dropped) = (plan.chunks_recoded, plan.rows_dropped);
            for works in batched(Work::all(&plan), self.lake.table.batch_bytes(), Work::weight)
                .take_while(|_| self.tidy || changes_links)
            {
                write_rows(&self.lake.table, &census.specs, self.links, &works?, |_, row| {
                    report.bytes_added += row.header.size;
                    Ok(())
                })?;
            }
            return Ok(true);
        }
        if !lost.is_empty() {
            // No kept version needs these, or there would be no plan.
            change(self.lake, "OPTIMIZE", |attempt| {
                attempt.head.epoch += 1;
                attempt.files = FileChanges { remove: lost.to_vec(), drops_rows: true, ..FileChanges::default() };
                Ok(Step::Commit(()))
            })?;
            report.count(lost, &[]);
            return Ok(false);
        }
        if plan.chosen_files().next().is_none() {
            return Ok(true);
        }
        let count = &mut |step: Progress<'_>| {
            report.count(&step.files.remove, &step.files.add);
            report.chunks_recoded += step.chunks_recoded;
            report.rows_dropped += step.rows_dropped;
        };
        let swept = match self.workers {
            Some(workers) => distribute(self.lake, &plan, head.vacuum_cutoff, workers, count)?,
            None => Sweep::new(self.lake, &plan, head.vacuum_cutoff).run(count)?,
        };
        match swept {
            // Each step may leave a small file, and a further round merges those.
            Swept::Done(commits) => Ok(commits <= 1 || !self.tidy),
            Swept::Disturbed(chunks) => {
                self.busy.extend(chunks);
                (self.collisions, report.incomplete) = (self.collisions + 1, true);
                Ok(false)
            }
        }
    }

    fn metadata_round(&mut self) -> Result<bool> {
        const STEP_BYTES: u64 = 64 << 20;
        self.lake.housekeeper.wait();
        let table = &*self.lake.table;
        let (state, head, census) = self.survey()?;
        let keeps_all = is_append_only(&state);
        let keep = |record: &Record| keeps_all || is_needed(record, &head, &census.pages);
        for files in batches(&degraded(table, &state, keep, self.tidy)?, STEP_BYTES, |file| file.size()) {
            if self.options.dry_run {
                self.report.count(&files.iter().copied().cloned().collect::<Vec<_>>(), &[]);
            } else {
                let FileChanges { add, remove, .. } = rewrite(table, files, head.vacuum_cutoff, keep, 200)?;
                table.meter().commits.add(1);
                self.report.count(&remove, &add);
            }
        }
        Ok(true)
    }
}
