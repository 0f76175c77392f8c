//! Cuts a query into a plan and parts, and runs one part in an executor.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use ndlake_compute::{Context, Counts, Portion, Scan, Sizing};
use ndlake_core::{Error, Lake, Result};
use ndlake_runtime::ahead::Ahead;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::partial::Partials;
use super::query::{Query, Work};
use super::table::Source;
use crate::connector::access::{Pin, parsed, snapshot_at};
use crate::connector::exchange::{Pieces, encoded};
use crate::read::Reading;
use crate::types::for_spark;
use crate::wire::{from_bytes, to_bytes};

/// What all tasks of a query share. A scan is the bytes of its template.
#[derive(Serialize, Deserialize)]
enum Plan {
    Cells(Vec<u8>),
    Aggregates(Vec<u8>),
    Arrays { reading: Box<Reading>, version: u64, columns: Vec<usize> },
}

#[derive(Deserialize)]
struct Request {
    source: Source,
    query: Query,
    /// The number of tasks that run at once.
    slots: u64,
}

fn with_parts<T: Serialize>(plan: &Plan, parts: &[T]) -> Result<Vec<Vec<u8>>> {
    [to_bytes(plan)].into_iter().chain(parts.iter().map(to_bytes)).collect()
}

/// Plans a read. Returns the plan, and then a part for each task. A stream whose table does not exist gets neither.
pub fn plan_read(request: &str) -> Result<Vec<Vec<u8>>> {
    let Request { source, query, slots } = parsed(request)?;
    if source.is_stream_without_table()? {
        return Ok(Vec::new());
    }
    let table = source.table()?;
    match query.on(&table)?.work {
        Work::Cells(scan) => {
            let portions = scan.portions(Sizing { bytes: table.bytes_of_a_task(false), slots })?;
            with_parts(&Plan::Cells(scan.template().to_bytes()?), &portions)
        }
        Work::Aggregates(scan) => {
            let mut portions = scan.portions(Sizing { bytes: table.bytes_of_a_task(true), slots })?;
            // Some task must give the count of no rows.
            portions.extend(portions.is_empty().then(Portion::empty));
            with_parts(&Plan::Aggregates(scan.template().to_bytes()?), &portions)
        }
        Work::Arrays(reading, snapshot, columns) => {
            let parts = if reading.selection.volume() == 0 { Vec::new() } else { reading.parts(&snapshot)? };
            with_parts(&Plan::Arrays { reading, version: snapshot.version().number, columns }, &parts)
        }
    }
}

/// Takes a number of rows, and their columns.
type Rows<'a> = &'a mut dyn FnMut(usize, &[ArrayRef]) -> Result<()>;

fn run_aggregates(scan: &Scan, context: &Context, sink: Rows<'_>) -> Result<()> {
    let partials = Partials::of(scan)?;
    scan.run(context, &mut |states| {
        partials.rows(&states)?.iter().try_for_each(|columns| sink(columns[0].len(), columns))
    })?;
    partials.row_for_nothing()?.map_or(Ok(()), |row| sink(1, &row))
}

impl Plan {
    fn run(&self, lake: &Lake, part: &[u8], context: &Context, sink: Rows<'_>) -> Result<()> {
        let scan_of =
            |template: &[u8]| Ok::<_, Error>(ndlake_compute::Part::from_bytes(lake, template)?.with(from_bytes(part)?));
        match self {
            Plan::Cells(template) => scan_of(template)?.run(context, &mut |batch| {
                sink(batch.num_rows(), &batch.columns().iter().map(for_spark).collect::<Result<Vec<_>>>()?)
            }),
            Plan::Aggregates(template) => run_aggregates(&scan_of(template)?, context, sink),
            Plan::Arrays { reading, version, columns } => {
                let mut send = |batch: RecordBatch| {
                    sink(batch.num_rows(), &Vec::from_iter(columns.iter().map(|&column| batch.column(column).clone())))
                };
                snapshot_at(lake, *version)?
                    .map_or(Ok(()), |snapshot| reading.run(&snapshot, &from_bytes(part)?, &mut send))
            }
        }
    }
}

/// A running task of a read. Dropping it stops the task, and frees its memory.
pub struct Reader {
    batches: Ahead<Pieces>,
    counts: Arc<Mutex<Counts>>,
}

impl Reader {
    /// Starts the task for one part of a plan. `pin` is the JSON that names the lake.
    pub fn start(pin: &str, plan: &[u8], part: Vec<u8>) -> Result<Reader> {
        let pin: Pin = parsed(pin)?;
        let plan: Plan = from_bytes(plan)?;
        let counts = Arc::new(Mutex::new(Counts::default()));
        let shared = counts.clone();
        let batches = Ahead::of(move |sink| {
            let lake = pin.lake()?;
            let context = Context::default();
            let before = lake.stats();
            let count = || {
                // The context counts what was read only at the end of a scan, and nothing for vectors.
                let now = lake.stats();
                let mut counts = context.counts();
                counts.chunks_read = now.chunks_read - before.chunks_read;
                counts.bytes_fetched = now.payload_bytes - before.payload_bytes;
                *shared.lock() = counts;
            };
            let ended = plan.run(&lake, &part, &context, &mut |rows, columns| {
                count();
                if rows == 0 { Ok(()) } else { sink(encoded(rows, columns)?) }
            });
            count();
            ended
        });
        Ok(Reader { batches, counts })
    }

    /// Waits for the next batch. Returns `None` after the last.
    pub fn next(&self) -> Result<Option<Pieces>> {
        self.batches.next()
    }

    /// What the task has done so far.
    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }
}
