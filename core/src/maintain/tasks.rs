//! Compaction on a cluster: the driver cuts its plan into tasks, workers write files, and one commit lands.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Result, damaged, fail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::census::{ChunkKey, Specs, Use};
use super::inventory::Family;
use super::links::Links;
use super::plan::Plan;
use super::sweep::{Progress, Swept};
use super::work::{Work, disturbed, write_rows};
use crate::chunk::codec::table::FeatureSet;
use crate::delta::actions::Add;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::entry::{RowId, TensorEntry};
use crate::metadata::attempt::{FileChanges, Step};
use crate::rows::data_file::DataFile;
use crate::rows::locate::RowLocation;
use crate::rows::packer::{FileLimits, Packer};
use crate::rows::row_index::IndexedRow;
use crate::spill::map::SpillMap;
use crate::stream::batched;

/// The most stored bytes that one task rewrites, unless one chunk has more.
const TASK_BYTES: u64 = 1 << 30;

/// Where compaction's tasks run.
pub trait Workers {
    /// How many tasks can run at once.
    fn count(&self) -> usize;

    /// Has [`Lake::run_compaction_task`] called on each task, in any processes, and returns the results in order.
    fn run(&self, tasks: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>>;
}

#[derive(Serialize, Deserialize)]
struct Chunk {
    key: ChunkKey,
    /// Each with the number of its file in the plan, and its own number there.
    stored: Vec<(usize, usize, Arc<IndexedRow>)>,
    uses: Vec<(RowId, Use)>,
    recode: bool,
    rows: Vec<RowId>,
    weight: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Task {
    table: String,
    vacuum_cutoff: i64,
    materialize: bool,
    files: BTreeMap<usize, Arc<Add>>,
    tensors: BTreeMap<i64, TensorEntry>,
    chunks: Vec<Chunk>,
}

#[derive(Serialize, Deserialize)]
struct Written {
    files: Vec<Arc<Add>>,
    features: FeatureSet,
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .or_else(|error| fail!(Invalid, "this is no compaction task or result of this release of ndlake: {error}"))
}

fn table_id(table: &DeltaTable) -> String {
    table.state().metadata.as_ref().map(|metadata| metadata.id.clone()).unwrap_or_default()
}

impl Task {
    fn add(&mut self, plan: &Plan<'_>, Work { family, recode, rows, weight, .. }: Work) -> Result<()> {
        if let Some(spec) = plan.census.specs.0.get(&family.key.0).filter(|_| !self.tensors.contains_key(&family.key.0))
        {
            self.tensors.insert(family.key.0, TensorEntry::new("", spec)?);
        }
        let mut stored = Vec::new();
        for (index, row) in family.rows {
            if let RowLocation::File(file, number, row) = row {
                self.files.insert(index, file.live.add.clone());
                stored.push((index, number, row));
            }
        }
        self.chunks.push(Chunk { key: family.key, stored, uses: Vec::from_iter(family.uses), recode, rows, weight });
        Ok(())
    }
}

pub(crate) fn run_task(lake: &Lake, task: &[u8]) -> Result<Vec<u8>> {
    let task: Task = parse(task)?;
    let table = &lake.table;
    if table.refresh().map(|_| table_id(table))? != task.table {
        fail!(Invalid, "the compaction task belongs to another lake");
    }
    let specs = task.tensors.iter().map(|(&id, tensor)| Ok((id, tensor.spec()?))).collect::<Result<_>>().map(Specs)?;
    let live = task.files.values().cloned().map(LiveFile::from_add).collect::<Result<Vec<_>>>()?;
    let mut opened = Vec::new();
    DataFile::open_each(table, &Vec::from_iter(&live), |_, file| file.map(|file| opened.push(file.file.clone())))?;
    let files = BTreeMap::from_iter(task.files.into_keys().zip(opened));
    let work = |Chunk { key, stored, uses, recode, rows, weight }| {
        let located = |(index, number, row)| Some((index, RowLocation::File(files.get(&index)?.clone(), number, row)));
        let kind = files.get(&stored.first()?.0)?.live.kind?;
        let family = Family {
            key,
            rows: stored.into_iter().map(located).collect::<Option<_>>()?,
            uses: uses.into_iter().collect(),
        };
        Some(Work { family, kind, recode, rows, weight })
    };
    let works = task.chunks.into_iter().map(|chunk| work(chunk).ok_or(Error::Invalid("the task is corrupt".into())));
    let mut packer = Packer::new(table, FileLimits::COMPACT, task.vacuum_cutoff);
    batched(works, table.batch_bytes(), Work::weight).try_for_each(|works| {
        write_rows(table, &specs, Links::materialized_if(task.materialize), &works?, |kind, row| packer.push(kind, row))
    })?;
    packer.seal_and_wait()?;
    packer.release();
    let files = packer.files.iter().map(|file| file.add.clone()).collect();
    serde_json::to_vec(&Written { files, features: packer.features.clone() }).map_err(damaged)
}

/// Carries out a plan. What the workers wrote for a run that fails is left to vacuum.
pub(super) fn distribute(
    lake: &Lake,
    plan: &Plan<'_>,
    vacuum_cutoff: i64,
    workers: &dyn Workers,
    report: &mut dyn FnMut(Progress<'_>),
) -> Result<Swept> {
    let table = &*lake.table;
    let total = plan.chosen.iter().flatten().sum::<u64>();
    let mut tasks = Vec::new();
    let mut recoded = SpillMap::new(&table.spill_space());
    for works in batched(Work::all(plan), total.div_ceil(workers.count().max(1) as u64).min(TASK_BYTES), Work::weight) {
        let materialize = matches!(plan.scope.links, Links::Materialize);
        let mut task = Task { table: table_id(table), vacuum_cutoff, materialize, ..Task::default() };
        for work in works? {
            if work.recode {
                recoded.insert(work.family.key.clone(), ())?;
            }
            task.add(plan, work)?;
        }
        tasks.push(serde_json::to_vec(&task).map_err(damaged)?);
    }
    let count = tasks.len();
    let results = workers.run(tasks)?;
    let remove = plan.chosen_files().map(|file| file.1.clone()).collect();
    let mut files = FileChanges { remove, drops_rows: !recoded.is_empty(), ..FileChanges::default() };
    for result in &results {
        let written: Written = parse(result)?;
        files.add.extend(written.files.into_iter().map(LiveFile::from_add).collect::<Result<Vec<_>>>()?);
        files.features.extend(written.features);
    }
    let distinct: HashSet<_> = files.add.iter().map(|file| &file.path).collect();
    if results.len() != count || distinct.len() != files.add.len() {
        fail!(Invalid, "the workers did not give one result for each of the {count} tasks");
    }
    let known = plan.inventory.paths();
    let disturbed = change(lake, "OPTIMIZE", |attempt| {
        let disturbed = disturbed(table, &attempt.state, &known, &recoded)?;
        attempt.head.epoch += 1;
        attempt.files = files.clone();
        Ok(if disturbed.is_empty() { Step::Commit(disturbed) } else { Step::Skip(disturbed) })
    })?;
    if !disturbed.is_empty() {
        return Ok(Swept::Disturbed(disturbed));
    }
    report(Progress { files: &files, chunks_recoded: plan.chunks_recoded, rows_dropped: plan.rows_dropped });
    Ok(Swept::Done(1))
}
