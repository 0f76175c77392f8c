//! One task of a write. It uploads the chunks of its rows, and commits nothing.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use ndlake_array::volume;
use ndlake_core::{Array, Cells, DType, Duplicates, Error, Lake, Region, Result, SparseSource, Transaction, fail};
use serde::{Deserialize, Serialize};

use super::cells::exactly;
use super::plan::{Key, Value, Writing};
use crate::wire;

/// A task writes its rows at the first edge of a chunk after it holds so many bytes.
const HELD_BYTES: usize = 16 << 20;
/// The most bytes that it holds while it waits for that edge.
const MAX_HELD_BYTES: usize = 64 << 20;
/// The cells that are listed at once.
const LISTED_CELLS: usize = 1 << 16;
/// Rows that follow each other are written as one box if there are about so many bytes in each such run.
const RUN_BYTES: usize = 256 << 10;

/// What a task tells the driver.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub receipt: Vec<u8>,
    pub rows: u64,
    /// The rows that lie in a step which was added for a new label.
    pub rows_in_new_steps: u64,
    /// The box around the rows' indices.
    pub bounds: Option<Region>,
}

impl Report {
    /// Adds some rows that lie within `bounds`, and returns the lengths that the keys' axes need for them.
    fn count(&mut self, bounds: &Region, rows: u64, rows_in_new_steps: u64) -> Vec<u64> {
        self.rows += rows;
        self.rows_in_new_steps += rows_in_new_steps;
        self.bounds = Some(self.bounds.as_ref().map_or(bounds.clone(), |earlier| earlier.hull(bounds)));
        (0..bounds.origin.len()).map(|axis| bounds.end(axis)).collect()
    }
}

impl Key {
    /// Refuses indices up to `end` if the axis cannot have them.
    pub(super) fn check(&self, end: u64) -> Result<()> {
        match &self.limit {
            Some((len, reason)) if end > *len => {
                fail!(OutOfRange, "the index {} is out of range for the length {len}, and {reason}", end - 1)
            }
            _ => Ok(()),
        }
    }

    /// The indices that a column of numbers holds.
    pub(super) fn indices(&self, column: &arrow::array::ArrayRef) -> Result<Vec<u64>> {
        if column.logical_null_count() > 0 {
            fail!(Invalid, "a coordinate is NULL, so its row has no place");
        }
        let indices = DType::Int64.to_i64s(&DType::Int64.cells_from_arrow(&exactly(column, &DataType::Int64)?)?);
        if let Some(index) = indices.iter().find(|&&index| index < 0) {
            fail!(OutOfRange, "the index {index} is negative");
        }
        self.check(indices.iter().max().map_or(0, |&last| last as u64 + 1))?;
        Ok(indices.into_iter().map(|index| index as u64).collect())
    }
}

/// Lengthens the first axes of a tensor to at least `lengths`.
pub(super) fn grow(tx: &mut Transaction, name: &str, lengths: &[u64]) -> Result<()> {
    let old = tx.spec(name)?.shape;
    let shape =
        Vec::from_iter(old.iter().enumerate().map(|(axis, &len)| lengths.get(axis).map_or(len, |&own| own.max(len))));
    if shape == old { Ok(()) } else { tx.resize(name, &shape) }
}

/// The values of some rows as a list of cells.
struct Listed<'a> {
    dtype: DType,
    /// For each key, the index of each row.
    indices: &'a [Vec<u64>],
    inner: Region,
    cells: &'a [u8],
}

impl SparseSource for Listed<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn rank(&self) -> usize {
        self.indices.len() + self.inner.extent.len()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        None
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        let width = self.inner.volume().max(1) as usize;
        let mut point = vec![0; self.rank()];
        let mut batch = Cells::new(self.dtype, point.len());
        for (position, cell) in self.dtype.split(self.cells).enumerate() {
            for (at, indices) in point.iter_mut().zip(self.indices) {
                *at = indices[position / width];
            }
            self.inner.point_at((position % width) as u64, &mut point[self.indices.len()..]);
            batch.push(&point, cell);
            if batch.len() == LISTED_CELLS {
                sink(&batch)?;
                batch.clear();
            }
        }
        sink(&batch)
    }
}

/// Takes the rows of one task.
pub struct Task {
    writing: Writing,
    tx: Transaction,
    /// For each key, the index of each row that is held.
    indices: Vec<Vec<u64>>,
    /// For each value, the cells of those rows.
    cells: Vec<Vec<u8>>,
    held_rows: usize,
    report: Report,
}

impl Task {
    /// Begins a task.
    pub fn new(lake: &Lake, writing: Writing) -> Result<Task> {
        let mut tx = writing.begin(lake)?;
        tx.on_duplicates(Duplicates::Error);
        let indices = vec![Vec::new(); writing.keys.len()];
        let cells = vec![Vec::new(); writing.values.len()];
        Ok(Task { writing, tx, indices, cells, held_rows: 0, report: Report::default() })
    }

    fn held_bytes(&self) -> usize {
        8 * self.indices.len() * self.held_rows + self.cells.iter().map(Vec::len).sum::<usize>()
    }

    /// Takes some rows, whose columns are the keys as indices, and then the values.
    pub fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut indices = Vec::new();
        for (key, column) in self.writing.keys.iter().zip(batch.columns()) {
            indices.push(key.indices(column).map_err(|error| error.about(format_args!("column {:?}", key.name)))?);
        }

        // Rows of one chunk are written together, which also lets the write notice two of them in one place.
        let begins_chunk = |row: &usize| {
            let before =
                |axis: usize| row.checked_sub(1).map_or(self.indices[axis].last(), |row| indices[axis].get(row));
            let is_new =
                |(axis, len): (usize, &u64)| before(axis).is_some_and(|last| last / len != indices[axis][*row] / len);
            self.writing.chunks.iter().enumerate().any(is_new)
        };
        let edge = match self.held_bytes() {
            ..HELD_BYTES => None,
            HELD_BYTES..MAX_HELD_BYTES => (0..batch.num_rows()).find(begins_chunk),
            _ => (0..batch.num_rows()).find(begins_chunk).or(Some(0)),
        };
        let Some(edge) = edge else { return self.hold(batch, &indices, 0..batch.num_rows()) };
        self.hold(batch, &indices, 0..edge)?;
        self.write_held()?;
        self.hold(batch, &indices, edge..batch.num_rows())
    }

    fn hold(&mut self, batch: &RecordBatch, indices: &[Vec<u64>], rows: std::ops::Range<usize>) -> Result<()> {
        let columns = &batch.columns()[indices.len()..];
        for ((value, column), held) in self.writing.values.iter().zip(columns).zip(&mut self.cells) {
            let cells = value.packing.cells(&column.slice(rows.start, rows.len()));
            held.append(&mut cells.map_err(|error| error.about(format_args!("column {:?}", value.name)))?);
        }
        for (held, indices) in self.indices.iter_mut().zip(indices) {
            held.extend(&indices[rows.clone()]);
        }
        self.held_rows += rows.len();
        Ok(())
    }

    /// Takes `count` rows that follow each other along the last key from `point` on, with their cells for each value.
    pub(super) fn hold_run<'a>(
        &mut self,
        point: &[u64],
        count: usize,
        cells: impl Iterator<Item = &'a [u8]>,
    ) -> Result<()> {
        if self.held_bytes() > MAX_HELD_BYTES {
            self.write_held()?;
        }
        for (axis, (held, &first)) in self.indices.iter_mut().zip(point).enumerate() {
            let step = u64::from(axis + 1 == point.len());
            held.extend((0..count as u64).map(|row| first + row * step));
        }
        for (held, cells) in self.cells.iter_mut().zip(cells) {
            held.extend_from_slice(cells);
        }
        self.held_rows += count;
        Ok(())
    }

    /// Says that no later row is in the chunks of those that are held.
    pub(super) fn end_unit(&mut self) -> Result<()> {
        if self.held_bytes() > HELD_BYTES { self.write_held() } else { Ok(()) }
    }

    /// Writes a row for each cell of a box of the keys. `cells` has those rows' cells for each value.
    pub(super) fn write_box(&mut self, region: &Region, cells: impl Iterator<Item = Vec<u8>>) -> Result<()> {
        let old_steps = |(axis, key): (usize, &Key)| {
            let new_before = |step: u64| key.new_steps.partition_point(|&new| new < step) as u64;
            region.extent[axis] - (new_before(region.end(axis)) - new_before(region.origin[axis]))
        };
        let old_rows: u64 = self.writing.keys.iter().enumerate().map(old_steps).product();
        let lengths = self.report.count(region, region.volume(), region.volume() - old_rows);

        for (value, cells) in self.writing.values.iter().zip(cells) {
            let inner = &value.packing.inner;
            let array = Array::new(value.packing.coding.dtype(), &[&region.extent[..], inner].concat(), cells)?;
            grow(&mut self.tx, &value.tensor, &lengths)?;
            self.tx.write_at(&value.tensor, &[&region.origin[..], &vec![0; inner.len()]].concat(), &array)?;
        }
        Ok(())
    }

    /// Adds the held rows to the report, and returns the lengths that the keys' axes need for them.
    fn count_held(&mut self) -> Vec<u64> {
        let span = |indices: &Vec<u64>| {
            let least = indices.iter().copied().min().unwrap_or(0);
            (least, indices.iter().map(|index| index - least + 1).max().unwrap_or(0))
        };
        let (origin, extent) = self.indices.iter().map(span).unzip();
        let bounds = Region { origin, extent };
        let is_new = |row: &usize| {
            let mut keys = self.writing.keys.iter().zip(&self.indices);
            keys.any(|(key, indices)| key.new_steps.binary_search(&indices[*row]).is_ok())
        };
        let rows_in_new_steps = (0..self.held_rows).filter(is_new).count();
        self.report.count(&bounds, self.held_rows as u64, rows_in_new_steps as u64)
    }

    fn write_held(&mut self) -> Result<()> {
        if self.held_rows == 0 {
            return Ok(());
        }
        let lengths = self.count_held();
        for (value, cells) in self.writing.values.iter().zip(&mut self.cells) {
            grow(&mut self.tx, &value.tensor, &lengths)?;
            write_value(&mut self.tx, value, &self.indices, cells)
                .map_err(|error| explained(error, &self.writing.keys))?;
            cells.clear();
        }
        self.indices.iter_mut().for_each(Vec::clear);
        self.held_rows = 0;
        Ok(())
    }

    /// Ends the task, and returns what [`Writing::commit`] needs of it.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        self.write_held()?;
        self.report.receipt = self.tx.stage()?.to_bytes();
        wire::to_bytes(&self.report)
    }
}

/// Adds to an error about two rows in one place which columns were taken for the keys.
fn explained(error: Error, keys: &[Key]) -> Error {
    let names = Vec::from_iter(keys.iter().map(|key| &key.name));
    match error {
        Error::Invalid(cause) if cause.contains("more than once") => Error::Invalid(format!(
            "{cause}; if other columns than {names:?} say where a row goes too, name them all with the option index"
        )),
        other => other,
    }
}

/// Writes the cells that some rows have for one tensor.
fn write_value(tx: &mut Transaction, value: &Value, indices: &[Vec<u64>], cells: &[u8]) -> Result<()> {
    let dtype = value.packing.coding.dtype();
    let inner = &value.packing.inner;
    let runs = match indices {
        [only] if only.is_sorted_by(|a, b| a < b) => Vec::from_iter(only.chunk_by(|a, b| a + 1 == *b)),
        _ => Vec::new(),
    };
    if runs.is_empty() || runs.len() > 1 + cells.len() / RUN_BYTES {
        return tx.set_cells(&value.tensor, &Listed { dtype, indices, inner: Region::whole(inner), cells });
    }

    let mut rest = cells;
    for run in runs {
        let shape = [&[run.len() as u64], &inner[..]].concat();
        let count = volume(&shape) as usize;
        let len =
            if dtype.is_text() { dtype.split(rest).take(count).map(<[u8]>::len).sum() } else { count * dtype.size() };
        let (own, later) = rest.split_at(len);
        let origin = [vec![run[0]], vec![0; inner.len()]].concat();
        tx.write_at(&value.tensor, &origin, &Array::new(dtype, &shape, own)?)?;
        rest = later;
    }
    Ok(())
}
