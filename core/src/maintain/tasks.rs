//! Compaction on a cluster. The driver cuts its plan into tasks, workers write the new files, and the driver commits
//! them all at once. Tasks and their results travel as JSON.
//!
//! The weight of a chunk is a rough cost of rewriting it, in bytes. If a writer has stored a delta for a re-encoded
//! chunk since the plan was made, that chunk is disturbed, and nothing is committed.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Result, damaged, fail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::chunk_rewrite::{ChunkRewrite, write_rows};
use super::inventory::{ChunkRows, Need, StoredRow};
use super::ledger::Role;
use super::links::LinkAction;
use super::parts::{ChunkKey, Specs};
use super::plan::Plan;
use super::sweep::{CommittedStep, SweepOutcome, commit_unless_disturbed, pack};
use crate::chunk::codec::table::FeatureSet;
use crate::delta::actions::Add;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::handle::Lake;
use crate::history::entry::{RowId, TensorEntry};
use crate::history::ids::TensorId;
use crate::metadata::attempt::FileChanges;
use crate::rows::data_file::{DataFile, RowFile};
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

/// A stored row in a task: the index of its file in the plan, its number in that file, and its index entry.
type TaskRow = (usize, usize, Arc<IndexedRow>);

/// A [`ChunkRewrite`] in a form that can be sent to a worker.
#[derive(Serialize, Deserialize)]
struct TaskChunk {
    key: ChunkKey,
    stored: Vec<TaskRow>,
    needs: Vec<(RowId, Need)>,
    rows: Vec<RowId>,
    recoded: BTreeSet<RowId>,
    anchor: Option<RowId>,
    weight: u64,
}

impl TaskChunk {
    /// `None` if the chunk has no row, or names a file that is not in `files`.
    fn into_rewrite(self, files: &BTreeMap<usize, Arc<RowFile>>) -> Option<ChunkRewrite> {
        let (first_file, ..) = self.stored.first()?;
        let kind = files.get(first_file)?.live.kind?;
        let mut stored = Vec::with_capacity(self.stored.len());
        for (file_index, number, row) in self.stored {
            let file = files.get(&file_index)?.clone();
            stored.push(StoredRow { file_index, location: RowLocation::File { file, number, row } });
        }
        let TaskChunk { key, needs, rows, recoded, anchor, weight, .. } = self;
        let chunk = ChunkRows { key, stored, needs: needs.into_iter().collect() };
        Some(ChunkRewrite { chunk, kind, rows, recoded, dropped: BTreeSet::new(), anchor, weight })
    }
}

/// The chunks that one worker rewrites, with all that it needs to know about them.
#[derive(Default, Serialize, Deserialize)]
struct Task {
    /// The id of the Delta table.
    table: String,
    vacuum_cutoff: i64,
    materialize: bool,
    /// The files to read, by their index in the plan.
    files: BTreeMap<usize, Arc<Add>>,
    /// The specs of the tensors by id, as catalog entries without a name.
    tensors: BTreeMap<TensorId, TensorEntry>,
    chunks: Vec<TaskChunk>,
}

/// The files that a worker wrote, and the features that their rows need.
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
    fn add(&mut self, specs: &Specs, rewrite: ChunkRewrite) -> Result<()> {
        let ChunkRewrite { chunk, rows, recoded, anchor, weight, .. } = rewrite;
        let (tensor_id, _) = chunk.key;
        if let Some(spec) = specs.by_id.get(&tensor_id)
            && let Entry::Vacant(unknown) = self.tensors.entry(tensor_id)
        {
            unknown.insert(TensorEntry::new("", spec)?);
        }

        let mut stored = Vec::new();
        for StoredRow { file_index, location } in chunk.stored {
            if let RowLocation::File { file, number, row } = location {
                self.files.insert(file_index, file.live.add.clone());
                stored.push((file_index, number, row));
            }
        }
        let needs = Vec::from_iter(chunk.needs);
        self.chunks.push(TaskChunk { key: chunk.key, stored, needs, rows, recoded, anchor, weight });
        Ok(())
    }

    fn specs(&self) -> Result<Specs> {
        let mut specs = Specs::default();
        for (&id, tensor) in &self.tensors {
            specs.by_id.insert(id, tensor.spec()?);
        }
        Ok(specs)
    }

    /// Opens the task's files, and returns them by their index in the plan.
    fn open_files(&self, table: &DeltaTable) -> Result<BTreeMap<usize, Arc<RowFile>>> {
        let live = self.files.values().cloned().map(LiveFile::from_add).collect::<Result<Vec<_>>>()?;
        let mut opened = Vec::new();
        DataFile::open_each(table, &Vec::from_iter(&live), |_, file| {
            opened.push(file?.file.clone());
            Ok(())
        })?;
        Ok(self.files.keys().copied().zip(opened).collect())
    }
}

/// The worker's side: writes the files of a serialized [`Task`], and returns a serialized [`Written`].
pub(crate) fn run_task(lake: &Lake, task: &[u8]) -> Result<Vec<u8>> {
    let task: Task = parse(task)?;
    let table = &lake.table;
    table.refresh()?;
    if table_id(table) != task.table {
        fail!(Invalid, "the compaction task belongs to another lake");
    }
    let specs = task.specs()?;
    let files = task.open_files(table)?;
    let links = LinkAction::materialized_if(task.materialize);

    let to_rewrite = |chunk: TaskChunk| chunk.into_rewrite(&files).ok_or(Error::Invalid("the task is corrupt".into()));
    let mut packer = Packer::new(table, FileLimits::COMPACT, task.vacuum_cutoff);
    for rewrites in batched(task.chunks.into_iter().map(to_rewrite), table.batch_bytes(), ChunkRewrite::weight) {
        let rewrites = rewrites?;
        write_rows(table, &specs, links, &rewrites, |index, row| pack(&mut packer, &specs, &rewrites[index], row))?;
    }
    packer.seal_and_wait()?;
    packer.release();

    let written = packer.files.iter().map(|file| file.add.clone()).collect();
    serde_json::to_vec(&Written { files: written, features: packer.features.clone() }).map_err(damaged)
}

/// The driver's side: carries out a plan on `workers`. If the run fails, the files that they wrote are left to vacuum.
pub(super) fn distribute(
    lake: &Lake,
    plan: &Plan<'_>,
    specs: &Specs,
    vacuum_cutoff: i64,
    workers: &dyn Workers,
    steps: &mut Vec<CommittedStep>,
) -> Result<SweepOutcome> {
    let table = &*lake.table;
    let total_weight = plan.chosen().map(|(_, file)| file.weight).sum::<u64>();
    let task_weight = total_weight.div_ceil(workers.count().max(1) as u64).min(TASK_BYTES);
    let materialize = matches!(plan.scope.links, LinkAction::Materialize);
    let mut tasks = Vec::new();
    let mut step = CommittedStep { removed: plan.chosen_files().cloned().collect(), ..CommittedStep::default() };
    let mut recoded = SpillMap::new(&table.spill_space());
    for rewrites in batched(ChunkRewrite::all(plan, specs), task_weight, ChunkRewrite::weight) {
        let mut task = Task { table: table_id(table), vacuum_cutoff, materialize, ..Task::default() };
        for rewrite in rewrites? {
            step.count(plan, &rewrite);
            if rewrite.changes_rows() {
                recoded.insert(rewrite.chunk.key.clone(), ())?;
            }
            task.add(specs, rewrite)?;
        }
        tasks.push(serde_json::to_vec(&task).map_err(damaged)?);
    }

    let mut files = run_on_workers(workers, tasks)?;
    files.remove = step.removed.clone();
    files.drops_rows = !recoded.is_empty();

    let disturbed = commit_unless_disturbed(lake, &files, &plan.known, &recoded)?;
    if !disturbed.is_empty() {
        return Ok(SweepOutcome::Disturbed(disturbed));
    }
    steps.push(CommittedStep { added: files.add.into_iter().map(|file| (file, Role::Cold)).collect(), ..step });
    Ok(SweepOutcome::Done(1))
}

/// Runs the tasks, and returns the files and features that they add.
fn run_on_workers(workers: &dyn Workers, tasks: Vec<Vec<u8>>) -> Result<FileChanges> {
    let count = tasks.len();
    let results = workers.run(tasks)?;
    let mut files = FileChanges::default();
    for result in &results {
        let written: Written = parse(result)?;
        for add in written.files {
            files.add.push(LiveFile::from_add(add)?);
        }
        files.features.extend(written.features);
    }

    let distinct: HashSet<_> = files.add.iter().map(|file| &file.path).collect();
    if results.len() != count || distinct.len() != files.add.len() {
        fail!(Invalid, "the workers did not give one result for each of the {count} tasks");
    }
    Ok(files)
}
