//! Carries out a plan chunk by chunk, and commits after every so many bytes.
//!
//! A step replaces all files that it has begun. Their rows beyond the step are copied as they are
//! into files of their own, which the next step replaces in turn.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Result};

use super::census::{Census, ChunkKey};
use super::inventory::{Family, chunk_key, data_files};
use super::plan::{Plan, weight};
use super::recode::Recoder;
use crate::chunk::coder::Coder;
use crate::delta::features;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::entry::RowId;
use crate::interrupt::check_interrupt;
use crate::metadata::attempt::{FileChanges, Step};
use crate::parallel;
use crate::rows::data_file::DataFile;
use crate::rows::fetch::Fetch;
use crate::rows::locate::{RowLocation, follow, missing_row};
use crate::rows::packer::{FileLimits, Packer};
use crate::rows::row::PackedRow;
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

/// A chunk's rows that are written, in their new order.
struct Work {
    family: Family,
    kind: FileKind,
    recode: bool,
    rows: Vec<RowId>,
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
        let (packer, recoded) =
            (Packer::new(table, FileLimits::COMPACT, vacuum_cutoff), SpillMap::new(&table.spill_space()));
        PendingStep { packer, removed, recoded, weight: 0, chunks_recoded: 0, rows_dropped: 0 }
    }
}

impl<'a> Sweep<'a> {
    pub fn new(lake: &'a Lake, plan: &'a Plan<'a>, vacuum_cutoff: i64) -> Self {
        let empty =
            plan.chosen_files().filter(|(index, _)| plan.chosen[*index] == Some(0)).map(|(_, file)| file.clone());
        let known = plan
            .inventory
            .files
            .iter()
            .map(|file| &file.0.live)
            .chain(&plan.inventory.lost)
            .map(|file| file.path.clone())
            .collect();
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
        let (plan, table) = (self.plan, &*self.lake.table);
        let step_weight = (2 * table.options.memory_budget as u64).clamp(64 << 20, 1 << 30);
        let works = plan
            .inventory
            .families(plan.census)
            .filter_map(|family| family.map(|family| Self::work(plan, family)).transpose());
        let size = |work: &Work| work.family.rows.iter().map(|row| weight(&row.1)).sum();
        let (mut batches, mut commits) = (batched(works, table.batch_bytes(), size).peekable(), 0);
        loop {
            let works = batches.next().transpose()?.unwrap_or_default();
            self.note(&works)?;
            write_rows(table, plan.census, &works, &mut self.step.packer)?;
            // A step goes on while much of it would be copying.
            let (done, rest, is_last) = (self.step.weight, self.ahead.values().sum::<u64>(), batches.peek().is_none());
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

    fn work(plan: &Plan<'_>, mut family: Family) -> Option<Work> {
        let recode = plan.recodes(&family);
        family.rows.retain(|row| plan.chosen[row.0].is_some());
        let kind = plan.inventory.files[family.rows.first()?.0].0.live.kind?;
        let mut rows: Vec<RowId> = family
            .rows
            .iter()
            .map(|row| row.1.header().id())
            .filter(|id| !recode || family.uses.contains_key(id))
            .collect();
        rows.sort_by_key(|id| Reverse((family.uses.get(id).copied(), *id)));
        rows.dedup();
        Some(Work { family, kind, recode, rows })
    }

    /// Adds the chunks to the step's accounts.
    fn note(&mut self, works: &[Work]) -> Result<()> {
        for Work { family, recode, rows, .. } in works {
            for (file, row) in &family.rows {
                let ahead = self.ahead.entry(*file).or_insert_with(|| {
                    self.step.removed.push(self.plan.inventory.files[*file].0.live.clone());
                    self.plan.chosen[*file].unwrap_or(0)
                });
                (*ahead, self.step.weight) = (*ahead - weight(row), self.step.weight + weight(row));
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
            let rest = opened.rows.iter().enumerate().filter(|(_, row)| Some(&chunk_key(&row.header)) > last);
            let chains: Vec<_> = rest
                .map(|(number, row)| Ok(vec![RowLocation::File(opened.file.clone(), number, row.clone())]))
                .collect();
            let (count, fetch) = (chains.len(), Fetch::new(table, chains));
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
            drops_rows: !recoded.is_empty(),
        };
        let outcome = change(self.lake, "OPTIMIZE", |attempt| {
            let disturbed = self.disturbed(&attempt.state)?;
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

    /// The re-encoded chunks that have a delta in a file newer than the plan. Its chain would no
    /// longer be what it says.
    fn disturbed(&self, state: &LogState) -> Result<HashSet<ChunkKey>> {
        const ENOUGH: usize = 1 << 14;
        let new: Vec<_> = data_files(state)
            .filter(|file| !self.step.recoded.is_empty() && !self.known.contains(&file.path))
            .collect();
        let mut disturbed = HashSet::new();
        DataFile::open_each(&self.lake.table, &new, |_, file| {
            let deltas: BTreeSet<ChunkKey> = file?
                .rows
                .iter()
                .filter(|row| !row.header.chain.is_empty())
                .map(|row| chunk_key(&row.header))
                .collect();
            let recoded = self.step.recoded.get_many(&Vec::from_iter(&deltas))?;
            let room = ENOUGH - disturbed.len();
            disturbed
                .extend(deltas.into_iter().zip(recoded).filter_map(|(key, recoded)| recoded.map(|()| key)).take(room));
            Ok(())
        })?;
        Ok(disturbed)
    }
}

/// Writes the rows of some chunks, each chunk's side by side.
fn write_rows(table: &DeltaTable, census: &Census, works: &[Work], packer: &mut Packer) -> Result<()> {
    let chain = |work: &Work, id: RowId| match work.recode {
        true => follow(id, |id| Ok(work.family.find(id).cloned()))?.or_else(|_| missing_row()),
        false => work.family.find(id).map_or_else(missing_row, |row| Ok(vec![row.clone()])),
    };
    let fetch =
        Fetch::new(table, works.iter().flat_map(|work| work.rows.iter().map(move |&id| chain(work, id))).collect());
    let features = features::allowed(&table.state());
    let firsts: Vec<usize> =
        works.iter().scan(0, |next, work| Some(std::mem::replace(next, *next + work.rows.len()))).collect();
    let run = |index: usize, emit: &mut dyn FnMut(PackedRow) -> Result<()>| {
        let Work { family: Family { key: (tensor_id, origin), uses, .. }, recode, rows, .. } = &works[index];
        let spec = census.specs.0.get(tensor_id).filter(|_| *recode);
        let mut recoder = spec.map(|spec| {
            Recoder::new(Coder { spec, origin }, rows.len(), &features, table.chain_factor(), 2 * table.batch_bytes())
        });
        for (offset, id) in rows.iter().enumerate() {
            check_interrupt()?;
            let chain = fetch.take(firsts[index] + offset)?;
            let row = match &mut recoder {
                Some(recoder) => recoder.next(&chain, uses[id])?,
                None => chain[0].repacked()?,
            };
            table.meter().bytes_processed.add(row.header.size);
            emit(row)?;
        }
        Ok(())
    };
    // The last chunk is the one that filled the batch, and its history may be of any size, so
    // it goes straight to the file, once the others have.
    let is_huge = works
        .last()
        .is_some_and(|work| work.family.rows.iter().map(|row| weight(&row.1)).sum::<u64>() > table.batch_bytes());
    let buffered = parallel::map(works.len() - usize::from(is_huge), |index| {
        let mut rows = Vec::new();
        let keep = &mut |row| {
            rows.push(row);
            Ok(())
        };
        run(index, keep).map(|()| rows)
    })?;
    works
        .iter()
        .zip(buffered)
        .try_for_each(|(work, rows)| rows.into_iter().try_for_each(|row| packer.push(work.kind, row)))?;
    works.last().filter(|_| is_huge).map_or(Ok(()), |work| run(works.len() - 1, &mut |row| packer.push(work.kind, row)))
}
