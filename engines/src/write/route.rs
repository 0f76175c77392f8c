//! Sorts the rows of a write by their chunks before Spark shuffles them, so that it moves a few large *fragments* and not
//! each row.
//!
//! A *unit* is the box of steps that one task must have together. A *run* is rows of one unit that follow each other
//! along the last key. Units are hashed into *buckets*. A fragment begins with its bucket's number, and then has for each
//! of some units a section with its runs, and a section of cells for each value.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use ndlake_array::volume;
use ndlake_compute::{KeyTable, batch_from_bytes, batch_to_bytes};
use ndlake_core::{Error, Result, fail};
use serde::{Deserialize, Serialize};

use super::plan::{Key, Value, Writing};
use crate::sections::put_section;

/// A bucket is sent on once it has so many bytes. Java's serializer keeps its last hundred objects alive.
const FRAGMENT_BYTES: usize = 512 << 10;
/// All buckets are sent on once they have so many bytes together.
const HELD_BYTES: usize = 32 << 20;
/// About what a unit takes in memory without its rows.
const UNIT_BYTES: usize = 256;

/// A write together with all that a task needs to find the bucket of a row.
#[derive(Serialize, Deserialize)]
pub(crate) struct Routing {
    writing: Writing,
    /// For each key that has labels, a table of each label and its step.
    labels: Vec<Option<Vec<u8>>>,
    buckets: u64,
}

impl Routing {
    pub fn new(writing: Writing, labels: &[Option<RecordBatch>], buckets: u64) -> Result<Routing> {
        let labels =
            labels.iter().map(|steps| steps.as_ref().map(batch_to_bytes).transpose()).collect::<Result<_>>()?;
        Ok(Routing { writing, labels, buckets })
    }
}

/// Finds the steps of labels.
struct Lookup {
    labels: KeyTable,
    /// The step for each number of `labels`.
    steps: Vec<u64>,
}

impl Lookup {
    fn new(table: &[u8]) -> Result<Lookup> {
        let table = batch_from_bytes(table)?;
        let mut labels = KeyTable::default();
        let numbers = labels.number(&table.columns()[..1], table.num_rows(), None)?;
        let mut steps = vec![0; labels.len()];
        for (&number, &step) in numbers.iter().zip(table.column(1).as_primitive::<Int64Type>().values()) {
            steps[number] = step as u64;
        }
        Ok(Lookup { labels, steps })
    }

    fn steps_of(&mut self, column: &ArrayRef) -> Result<Vec<u64>> {
        let numbers = self.labels.number(std::slice::from_ref(column), column.len(), None)?;
        // The survey has seen every other value.
        if self.labels.len() > self.steps.len() {
            fail!(Invalid, "a coordinate is NULL, so its row has no place");
        }
        Ok(numbers.into_iter().map(|number| self.steps[number]).collect())
    }
}

/// The cells that some rows have for one tensor.
pub(super) struct RowCells<'a> {
    cells: &'a [u8],
    row_bytes: usize,
    /// For text, where the cells of each row begin, and where the last end.
    starts: Option<Vec<usize>>,
}

impl<'a> RowCells<'a> {
    pub fn new(value: &Value, cells: &'a [u8]) -> Self {
        let dtype = value.packing.coding.dtype();
        let width = volume(&value.packing.inner) as usize;
        let ends = dtype.split(cells).scan(0, |end, cell| {
            *end += cell.len();
            Some(*end)
        });
        let starts = (dtype.is_text() && width > 0).then(|| [0].into_iter().chain(ends).step_by(width).collect());
        RowCells { cells, row_bytes: width * dtype.size(), starts }
    }

    pub fn of(&self, rows: Range<usize>) -> &'a [u8] {
        match &self.starts {
            Some(starts) => &self.cells[starts[rows.start]..starts[rows.end]],
            None => &self.cells[rows.start * self.row_bytes..rows.end * self.row_bytes],
        }
    }
}

/// The rows that are held for one unit.
struct Unit {
    /// For each run, the indices of its first row and then the number of its rows.
    runs: Vec<u64>,
    /// For each value, the cells of those rows.
    cells: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Bucket {
    units: HashMap<Vec<u64>, Unit>,
    bytes: usize,
}

impl Bucket {
    fn into_fragment(self, number: u64) -> Result<Vec<u8>> {
        let mut fragment = Vec::with_capacity(self.bytes);
        fragment.extend(number.to_le_bytes());
        for unit in self.units.into_values() {
            put_section(&mut fragment, &postcard::to_stdvec(&unit.runs).map_err(Error::invalid)?);
            for cells in &unit.cells {
                put_section(&mut fragment, cells);
            }
        }
        Ok(fragment)
    }
}

impl Writing {
    /// Sets `unit` to the unit of the row at `point`. If one task has all rows, a unit is a range of the first key that
    /// grows with the index, so that these come about in order.
    pub(super) fn find_unit(&self, point: &[u64], unit: &mut Vec<u64>) {
        unit.clear();
        match &self.units {
            Some(lengths) => unit.extend(point.iter().zip(lengths).map(|(index, len)| index / len)),
            None => unit.push(point.first().map_or(0, |&index| (index as f64).to_bits() >> 44)),
        }
    }
}

type Sink<'a> = &'a mut dyn FnMut(Vec<u8>) -> Result<()>;

/// Turns the rows of one task into fragments.
pub(crate) struct Router {
    writing: Writing,
    lookups: Vec<Option<Lookup>>,
    bucket_count: u64,
    buckets: BTreeMap<u64, Bucket>,
    held_bytes: usize,
}

impl Router {
    pub fn new(Routing { writing, labels, buckets }: Routing) -> Result<Router> {
        let lookups =
            labels.iter().map(|table| table.as_deref().map(Lookup::new).transpose()).collect::<Result<_>>()?;
        Ok(Router { writing, lookups, bucket_count: buckets, buckets: BTreeMap::new(), held_bytes: 0 })
    }

    fn bucket_of(&self, unit: &[u64]) -> u64 {
        if self.writing.units.is_none() {
            return unit[0];
        }
        // Neighbours along the last axis that is cut go to neighbouring buckets, which spreads few units evenly.
        unit.iter().rev().fold(0u64, |hash, &step| hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(step))
            % self.bucket_count
    }

    /// The end of the run that begins at the row `start`.
    fn end_of_run(&self, indices: &[Vec<u64>], start: usize) -> usize {
        let Some((last, others)) = indices.split_last() else { return start + 1 };
        let room = match self.writing.units.as_ref().and_then(|lengths| lengths.last()) {
            Some(len) => len - last[start] % len,
            None if others.is_empty() => 1,
            None => u64::MAX,
        };
        let follows = |&row: &usize| {
            last[row] == last[start] + (row - start) as u64
                && others.iter().all(|indices| indices[row] == indices[start])
        };
        start + (start..last.len()).take(room as usize).take_while(follows).count()
    }

    /// Takes some rows that have the frame's columns.
    pub fn push(&mut self, batch: &RecordBatch, sink: Sink<'_>) -> Result<()> {
        let about = |name: &String| {
            let subject = format!("column {name:?}");
            move |error: Error| error.about(subject)
        };
        let of_key = |(key, lookup): (&Key, &mut Option<Lookup>)| {
            let column = batch.column(key.column);
            lookup
                .as_mut()
                .map_or_else(|| key.indices(column), |lookup| lookup.steps_of(column))
                .map_err(about(&key.name))
        };
        let indices = self.writing.keys.iter().zip(&mut self.lookups).map(of_key).collect::<Result<Vec<_>>>()?;
        let of_value = |value: &Value| value.packing.cells(batch.column(value.column)).map_err(about(&value.name));
        let cells = self.writing.values.iter().map(of_value).collect::<Result<Vec<_>>>()?;
        let cells =
            Vec::from_iter(self.writing.values.iter().zip(&cells).map(|(value, own)| RowCells::new(value, own)));

        let mut point = Vec::new();
        let mut unit = Vec::new();
        let mut start = 0;
        while start < batch.num_rows() {
            let end = self.end_of_run(&indices, start);
            point.clear();
            point.extend(indices.iter().map(|indices| indices[start]));
            self.writing.find_unit(&point, &mut unit);
            self.hold(&unit, &point, &cells, start..end, sink)?;
            start = end;
        }
        if self.held_bytes > HELD_BYTES { self.flush(sink) } else { Ok(()) }
    }

    /// Adds the run of `rows`, which begins at `point`, to its unit.
    fn hold(
        &mut self,
        unit: &[u64],
        point: &[u64],
        cells: &[RowCells<'_>],
        rows: Range<usize>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let number = self.bucket_of(unit);
        let bucket = self.buckets.entry(number).or_default();
        let mut bytes = 8 * (point.len() + 1);
        let held = match bucket.units.get_mut(unit) {
            Some(held) => held,
            None => {
                bytes += UNIT_BYTES;
                bucket
                    .units
                    .entry(unit.to_vec())
                    .or_insert(Unit { runs: Vec::new(), cells: vec![Vec::new(); cells.len()] })
            }
        };
        held.runs.extend_from_slice(point);
        held.runs.push(rows.len() as u64);
        for (held, cells) in held.cells.iter_mut().zip(cells) {
            let own = cells.of(rows.clone());
            held.extend_from_slice(own);
            bytes += own.len();
        }

        bucket.bytes += bytes;
        self.held_bytes += bytes;
        if bucket.bytes >= FRAGMENT_BYTES
            && let Some(full) = self.buckets.remove(&number)
        {
            self.held_bytes -= full.bytes;
            sink(full.into_fragment(number)?)?;
        }
        Ok(())
    }

    /// Sends on all rows that are held.
    pub fn flush(&mut self, sink: Sink<'_>) -> Result<()> {
        self.held_bytes = 0;
        std::mem::take(&mut self.buckets)
            .into_iter()
            .try_for_each(|(number, bucket)| sink(bucket.into_fragment(number)?))
    }
}
