//! The jobs that a write runs on its spooled rows: in Spark's executors, or in the driver if the rows are few.

use std::sync::Arc;

use ndlake_core::{Lake, Result, fail};
use ndlake_runtime::ahead::Ahead;
use serde::{Deserialize, Serialize};

use super::request::Write;
use super::spool::Sheaf;
use super::tally::Questions;
use crate::connector::access::{Borrowed, parsed};
use crate::wire::{from_bytes, to_bytes};
use crate::write::{Gatherer, Router, Routing, Writing};

/// Fewer spooled bytes are not worth a task of their own.
const MIN_TASK_BYTES: u64 = 4 << 20;
/// The spooled bytes of a task, unless that would leave slots idle.
const TASK_BYTES: u64 = 256 << 20;

/// What the tasks do with their sheaves.
#[derive(Serialize, Deserialize)]
pub(super) enum Job {
    /// Each gives one tally.
    Tally(Questions),
    /// Each gives fragments.
    Route(Box<Routing>),
}

/// Spark, as it runs jobs for the driver. Each task calls [`run_job`] with the job and one of the inputs.
pub trait Cluster {
    /// The number of tasks that run at once.
    fn slots(&self) -> u64;

    /// Returns what the tasks give.
    fn map(&self, job: &[u8], inputs: &[Vec<u8>]) -> Result<Vec<Vec<u8>>>;

    /// Shuffles what the tasks give by its first 8 bytes, a little-endian number, into `partitions` further tasks. Each
    /// of those hands its share in ascending order to a [`Storer`] for `writing`. Returns their reports.
    fn shuffle(&self, job: &[u8], inputs: &[Vec<u8>], writing: &[u8], partitions: u64) -> Result<Vec<Vec<u8>>>;
}

impl Job {
    fn run(
        self,
        lake: &Lake,
        write: &Write,
        sheaves: &[Sheaf],
        sink: &mut dyn FnMut(Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let schema = Arc::new(write.schema()?);
        match self {
            Job::Tally(questions) => sink(to_bytes(&questions.tally(lake, &schema, sheaves)?)?),
            Job::Route(routing) => {
                let mut router = Router::new(*routing)?;
                for sheaf in sheaves {
                    sheaf.each_whole_batch(lake, &schema, &mut |batch| router.push(&batch, sink))?;
                }
                router.flush(sink)
            }
        }
    }
}

/// Starts one task of a job of the write that the JSON `write` describes.
pub fn run_job(write: &str, job: &[u8], input: &[u8]) -> Result<Ahead<Vec<u8>>> {
    let write: Write = parsed(write)?;
    let job: Job = from_bytes(job)?;
    let sheaves: Vec<Sheaf> = from_bytes(input)?;
    Ok(Ahead::of(move |sink| job.run(&*write.access()?.newest()?, &write, &sheaves, &mut |item| sink(item))))
}

/// A task that stores fragments as chunks. Dropping it before it is finished deletes its files.
pub struct Storer {
    gatherer: Option<Gatherer>,
    _lake: Borrowed,
}

impl Storer {
    /// Begins a task of the write that the JSON `write` describes.
    pub fn new(write: &str, writing: &[u8]) -> Result<Storer> {
        let lake = parsed::<Write>(write)?.access()?.newest()?;
        Ok(Storer { gatherer: Some(Gatherer::new(&lake, from_bytes(writing)?)?), _lake: lake })
    }

    /// Takes a fragment.
    pub fn push(&mut self, fragment: Vec<u8>) -> Result<()> {
        let Some(gatherer) = &mut self.gatherer else { fail!(Invalid, "the task has ended") };
        gatherer.push(fragment)
    }

    /// Ends the task, and returns its report.
    pub fn finish(&mut self) -> Result<Vec<u8>> {
        let Some(gatherer) = self.gatherer.take() else { fail!(Invalid, "the task has ended") };
        gatherer.finish()
    }
}

/// Runs the jobs of one write, from the driver.
pub(super) struct Jobs<'a> {
    pub lake: &'a Lake,
    pub write: &'a Write,
    pub sheaves: &'a [Sheaf],
    pub cluster: &'a dyn Cluster,
}

impl Jobs<'_> {
    pub fn rows(&self) -> u64 {
        self.sheaves.iter().map(Sheaf::rows).sum()
    }

    fn bytes(&self) -> u64 {
        self.sheaves.iter().map(|sheaf| sheaf.bytes).sum()
    }

    /// How many tasks share the rows: whole rounds of the slots if they are enough. 0 leaves them to the driver.
    pub fn tasks(&self) -> u64 {
        let for_all_slots = self.bytes().div_ceil(TASK_BYTES).next_multiple_of(self.cluster.slots().max(1));
        for_all_slots.min(self.bytes() / MIN_TASK_BYTES)
    }

    /// The sheaves of each task.
    fn inputs(&self) -> Result<Vec<Vec<u8>>> {
        let share = self.bytes().div_ceil(self.tasks());
        let mut inputs = vec![Vec::new(); self.tasks() as usize];
        let mut before = 0;
        for sheaf in self.sheaves {
            inputs[((before + sheaf.bytes / 2) / share) as usize].push(sheaf);
            before += sheaf.bytes;
        }
        inputs.iter().filter(|sheaves| !sheaves.is_empty()).map(to_bytes).collect()
    }

    fn run_here(&self, job: Job) -> Result<Vec<Vec<u8>>> {
        let mut items = Vec::new();
        job.run(self.lake, self.write, self.sheaves, &mut |item| {
            items.push(item);
            Ok(())
        })?;
        Ok(items)
    }

    /// What the tasks of a job give.
    pub fn map(&self, job: Job) -> Result<Vec<Vec<u8>>> {
        if self.tasks() == 0 { self.run_here(job) } else { self.cluster.map(&to_bytes(&job)?, &self.inputs()?) }
    }

    /// Routes the rows and stores them. Returns the reports of the tasks that have done that.
    pub fn store(&self, routing: Routing, writing: &Writing) -> Result<Vec<Vec<u8>>> {
        let job = Job::Route(Box::new(routing));
        if self.tasks() > 0 {
            let partitions = if writing.units().is_some() { self.tasks() } else { 1 };
            return self.cluster.shuffle(&to_bytes(&job)?, &self.inputs()?, &to_bytes(writing)?, partitions);
        }
        // So few fragments are all held until the end, so their order does not matter.
        let mut gatherer = Gatherer::new(self.lake, writing.clone())?;
        self.run_here(job)?.into_iter().try_for_each(|fragment| gatherer.push(fragment))?;
        Ok(vec![gatherer.finish()?])
    }
}
