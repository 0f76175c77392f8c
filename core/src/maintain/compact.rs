//! Compaction: runs the steps of a plan, each as one commit, beside readers and writers.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::census::Census;
use super::metadata;
use super::plan::{Family, FamilyKey, Plan, Scope};
use super::recode::Recoder;
use crate::history::{Commit, RowId};
use crate::layout::Coder;
use crate::storage::commit::{FileChanges, Step};
use crate::storage::data_file::DataFile;
use crate::storage::fetch::Fetch;
use crate::storage::file::LiveFile;
use crate::storage::locate::{Chain, follow, missing_row};
use crate::storage::log::LogState;
use crate::storage::packer::{FileLimits, Packer};
use crate::storage::row::PackedRow;
use crate::{At, Error, Lake, RefKind, Result, parallel};

/// How to compact.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct CompactOptions {
    /// Report what would be rewritten, and write nothing.
    pub dry_run: bool,
    /// The versions whose chunks get a direct link to the head. By default the tagged ones.
    pub link: Option<Vec<At>>,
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
    /// Their size.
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

impl Lake {
    /// Merges small files, makes the head of `main` whole, and re-encodes older states as backward
    /// deltas. It is safe to interrupt, and changes no version.
    pub fn compact(&self, options: &CompactOptions) -> Result<CompactReport> {
        self.rewrite(options, true)
    }

    /// Without `tidy`, it only gets rid of what has expired.
    pub(super) fn rewrite(&self, options: &CompactOptions, tidy: bool) -> Result<CompactReport> {
        /// After this many collisions with writers, rows are only moved, which nothing can upset.
        const RECODE_ATTEMPTS: usize = 3;
        const ROUNDS: usize = 8;
        self.settle();
        let (mut report, mut busy, mut collisions) = (CompactReport::default(), HashSet::new(), 0);
        let mut known = None;
        let mut rounds = |round: &mut dyn FnMut(&mut CompactReport) -> Result<bool>| {
            for _ in 0..ROUNDS {
                self.current_commit()?;
                match self.table.retrying(|_| round(&mut report)) {
                    Ok(true) => return Ok(()),
                    Ok(false) | Err(Error::Stale(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            report.incomplete = true;
            Ok(())
        };
        rounds(&mut |report| {
            let (state, head, census) = self.survey(options, &mut known)?;
            let plans = Plan::all(
                &self.table,
                &state,
                &census,
                &Scope { tidy, busy: Some(&busy).filter(|_| collisions < RECODE_ATTEMPTS) },
            )?;
            let lost: Vec<_> = plans.iter().flat_map(|plan| &plan.lost).cloned().collect();
            if !lost.is_empty() && !options.dry_run {
                self.forget(&lost)?;
                report.count(&lost, &[]);
                return Ok(false);
            }
            report.count(&lost, &[]);
            for (plan, files) in plans.iter().flat_map(|plan| plan.steps.iter().map(move |files| (plan, files))) {
                let disturbed = Job { lake: self, census: &census, plan, files }.run(&head, options.dry_run, report)?;
                if !disturbed.is_empty() {
                    busy.extend(disturbed);
                    (collisions, report.incomplete) = (collisions + 1, true);
                    return Ok(false);
                }
            }
            // Each step may leave a small file, and a further round merges those.
            Ok(options.dry_run || plans.iter().all(|plan| plan.steps.len() <= 1))
        })?;
        rounds(&mut |report| {
            self.settle();
            let (state, head, census) = self.survey(options, &mut known)?;
            let files = metadata::degraded(&self.table, &state, &head, &census.pages, tidy)?;
            if options.dry_run || files.is_empty() {
                report.count(&files.into_iter().cloned().collect::<Vec<_>>(), &[]);
            } else {
                let FileChanges { add, remove } = metadata::compact(&self.table, &files, &head, &census.pages)?;
                report.count(&remove, &add);
            }
            Ok(true)
        })?;
        if report.files_added > 0 {
            super::housekeeping::write_checkpoint(&self.table)?;
        }
        Ok(report)
    }

    /// Takes damaged files that no kept version needs out of the table.
    fn forget(&self, files: &[Arc<LiveFile>]) -> Result<()> {
        self.change("OPTIMIZE", |attempt| {
            attempt.head.epoch += 1;
            attempt.files.remove = files.to_vec();
            Ok(Step::Commit(()))
        })
    }

    /// The current state with its census, which is the `known` one unless the history has changed.
    fn survey(
        &self,
        options: &CompactOptions,
        known: &mut Option<(Commit, Arc<Census>)>,
    ) -> Result<(Arc<LogState>, Arc<Commit>, Arc<Census>)> {
        let (table, (state, head)) = (&*self.table, self.table.head()?);
        let history = Commit { sequence: 0, epoch: 0, vacuum_cutoff: 0, ..(*head).clone() };
        if let Some((_, census)) = known.take().filter(|known| known.0 == history) {
            return Ok((state, head, known.insert((history, census)).1.clone()));
        }
        let linked: Vec<u64> = match &options.link {
            Some(versions) => versions.iter().map(|at| table.resolve(&head, at)).collect::<Result<_>>()?,
            None => {
                table.refs(&head)?.into_iter().filter(|name| name.kind == RefKind::Tag).map(|tag| tag.version).collect()
            }
        };
        match Census::take(table, &head, &linked) {
            Err(Error::Damaged(_)) if self.current_commit()?.expired != head.expired => {
                Err(Error::Stale("versions expired during compaction".into()))
            }
            census => Ok((state, head, known.insert((history, Arc::new(census?))).1.clone())),
        }
    }
}

/// One step: some files, rewritten and committed together.
struct Job<'a> {
    lake: &'a Lake,
    census: &'a Census,
    plan: &'a Plan,
    files: &'a BTreeSet<usize>,
}

/// A chunk's rows that the step writes, in their new order.
struct Work<'a> {
    key: &'a FamilyKey,
    recode: bool,
    rows: Vec<RowId>,
}

impl Job<'_> {
    fn work<'a>(&self, (key, family): (&'a FamilyKey, &Family)) -> Option<Work<'a>> {
        let mine = family.rows.iter().filter(|(file, _)| self.files.contains(file));
        let mut rows: Vec<RowId> = mine.map(|(_, place)| place.header().id()).collect();
        let is_mine = !rows.is_empty();
        rows.retain(|id| !family.recode || self.census.rows.contains_key(id));
        rows.sort_by_key(|id| std::cmp::Reverse((self.census.rows.get(id).copied(), *id)));
        rows.dedup();
        is_mine.then_some(Work { key, recode: family.recode, rows })
    }

    /// Commits the step; or returns the chunks on which a writer has built meanwhile.
    fn run(&self, head: &Commit, dry_run: bool, report: &mut CompactReport) -> Result<HashSet<FamilyKey>> {
        let (table, plan) = (&self.lake.table, self.plan);
        let works: Vec<Work<'_>> = plan.families.iter().filter_map(|family| self.work(family)).collect();
        let removed: Vec<Arc<LiveFile>> = self.files.iter().map(|&file| plan.files[file].live.clone()).collect();
        let mut packer = Packer::new(table, FileLimits::COMPACT, head.vacuum_cutoff);
        if !dry_run {
            let size = |work: &Work<'_>| work.rows.iter().map(|id| plan.places[id].header().size + 256).sum();
            parallel::batches(&works, table.batch_bytes(), size)
                .into_iter()
                .try_for_each(|batch| self.rewrite(batch, &mut packer))?;
            packer.seal_and_wait()?;
            let recoded: HashSet<&FamilyKey> = works.iter().filter(|work| work.recode).map(|work| work.key).collect();
            let outcome = self.lake.change("OPTIMIZE", |attempt| {
                let disturbed = self.disturbed(&attempt.state, &recoded)?;
                attempt.head.epoch += 1;
                attempt.files = FileChanges { add: packer.files.clone(), remove: removed.clone() };
                Ok(if disturbed.is_empty() { Step::Commit(disturbed) } else { Step::Skip(disturbed) })
            });
            match outcome {
                Ok(disturbed) if !disturbed.is_empty() => return Ok(disturbed),
                Err(error) if !matches!(error, Error::OutcomeUnknown(_)) => return Err(error),
                landed => {
                    packer.release();
                    landed?;
                }
            }
        }
        report.count(&removed, &packer.files);
        report.chunks_recoded += works.iter().filter(|work| work.recode && !work.rows.is_empty()).count() as u64;
        report.rows_dropped += (self.files.iter().map(|&file| plan.files[file].rows.len()).sum::<usize>()
            - works.iter().map(|work| work.rows.len()).sum::<usize>()) as u64;
        Ok(HashSet::new())
    }

    /// The re-encoded chunks that have a delta in a file newer than the plan. Its chain would no
    /// longer be what it says.
    fn disturbed(&self, state: &LogState, recoded: &HashSet<&FamilyKey>) -> Result<HashSet<FamilyKey>> {
        let known: HashSet<&str> = self.plan.files.iter().map(|file| &*file.live.path).collect();
        let new: Vec<_> =
            state.files_of(self.plan.kind).filter(|file| !recoded.is_empty() && !known.contains(&*file.path)).collect();
        let mut disturbed = HashSet::new();
        for file in DataFile::open_all(&self.lake.table, &new)? {
            let file = file?;
            let deltas = file
                .rows
                .iter()
                .map(|row| &row.header)
                .filter(|header| header.chain.iter().any(|id| self.plan.places.contains_key(id)));
            disturbed.extend(
                deltas
                    .map(|header| (header.tensor_id, header.slot, header.origin.clone()))
                    .filter(|key| recoded.contains(key)),
            );
        }
        Ok(disturbed)
    }

    /// Writes the rows of some chunks, each chunk's side by side.
    fn rewrite(&self, works: &[Work<'_>], packer: &mut Packer) -> Result<()> {
        let (table, places) = (&*self.lake.table, &self.plan.places);
        let chain = |work: &Work<'_>, id: RowId| -> Result<Chain> {
            if work.recode {
                follow(id, |id| Ok(places.get(&id).cloned()))?.or_else(|_| missing_row())
            } else {
                Ok(vec![places[&id].clone()])
            }
        };
        let fetch =
            Fetch::new(table, works.iter().flat_map(|work| work.rows.iter().map(move |&id| chain(work, id))).collect());
        let firsts: Vec<usize> =
            works.iter().scan(0, |next, work| Some(std::mem::replace(next, *next + work.rows.len()))).collect();
        let run = |index: usize, emit: &mut dyn FnMut(PackedRow) -> Result<()>| {
            let Work { key: (tensor_id, _, origin), recode, rows } = &works[index];
            let spec = self.census.specs.get(tensor_id).filter(|_| *recode);
            let mut recoder = spec.map(|spec| {
                Recoder::new(Coder { spec, origin }, rows.len(), table.chain_factor(), 2 * table.batch_bytes())
            });
            for (offset, id) in rows.iter().enumerate() {
                parallel::check_interrupt()?;
                let chain = fetch.take(firsts[index] + offset)?;
                let row = match &mut recoder {
                    Some(recoder) => recoder.next(&chain, self.census.rows[id])?,
                    None => chain[0].repacked()?,
                };
                table.meter().bytes_processed.add(row.header.size);
                emit(row)?;
            }
            Ok(())
        };
        // The last chunk is the one that filled the batch, and its history may be of any size, so
        // it goes straight to the file, once the others have.
        let last = works.len() - 1;
        let is_huge = works[last].rows.iter().map(|id| places[id].header().size).sum::<u64>() > table.batch_bytes();
        let buffered: Vec<Mutex<Vec<PackedRow>>> =
            works[..works.len() - usize::from(is_huge)].iter().map(|_| Mutex::default()).collect();
        parallel::for_each(buffered.len(), |index| {
            run(index, &mut |row| {
                buffered[index].lock().push(row);
                Ok(())
            })
        })?;
        buffered.into_iter().flat_map(Mutex::into_inner).try_for_each(|row| packer.push(self.plan.kind, row))?;
        if is_huge { run(last, &mut |row| packer.push(self.plan.kind, row)) } else { Ok(()) }
    }
}
