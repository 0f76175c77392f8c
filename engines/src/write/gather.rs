//! The task that takes the fragments of some buckets, and writes their rows. [`super::route`] explains the terms.

use std::collections::BTreeMap;
use std::ops::Range;

use ndlake_array::c_strides;
use ndlake_core::{Error, Lake, Region, Result};

use super::plan::Writing;
use super::route::RowCells;
use super::task::Task;
use crate::sections::Sections;

/// The task writes what it holds at the first new bucket after so many bytes.
const HELD_BYTES: usize = 16 << 20;
/// The most bytes that it holds while it waits for that bucket.
const MAX_HELD_BYTES: usize = 128 << 20;
/// The rows of a unit are written as one box if they fill one, and have at least so many bytes.
const MIN_BOX_BYTES: usize = 4 << 10;

/// The rows that one fragment has of a unit.
struct UnitRows<'a> {
    /// For each run, the indices of its first row and then the number of its rows.
    runs: Vec<u64>,
    cells: Vec<RowCells<'a>>,
}

/// One run of a unit.
struct Run<'a> {
    point: &'a [u64],
    /// Its rows among `cells`.
    rows: Range<usize>,
    cells: &'a [RowCells<'a>],
}

fn runs_of<'a>(parts: &'a [UnitRows<'a>], keys: usize) -> Vec<Run<'a>> {
    let mut runs = Vec::new();
    for part in parts {
        let mut start = 0;
        for run in part.runs.chunks_exact(keys + 1) {
            let end = start + run[keys] as usize;
            runs.push(Run { point: &run[..keys], rows: start..end, cells: &part.cells });
            start = end;
        }
    }
    runs
}

/// The box that some runs fill, with each of its cells once. It then sorts the runs into the box's C order.
fn filled_box(runs: &mut [Run<'_>]) -> Option<Region> {
    let last = runs.first()?.point.len().checked_sub(1)?;
    let mut bounds = Region::whole(&[]);
    for axis in 0..=last {
        let end = |run: &Run<'_>| run.point[axis] + if axis == last { run.rows.len() as u64 } else { 1 };
        let least = runs.iter().map(|run| run.point[axis]).min()?;
        bounds.origin.push(least);
        bounds.extent.push(runs.iter().map(end).max()? - least);
    }
    if runs.iter().map(|run| run.rows.len() as u64).sum::<u64>() != bounds.volume() {
        return None;
    }

    let strides = c_strides(&bounds.extent, 1);
    let position = |run: &Run<'_>| -> u64 {
        (0..=last).map(|axis| (run.point[axis] - bounds.origin[axis]) * strides[axis] as u64).sum()
    };
    runs.sort_by_cached_key(position);
    let has_no_gap = runs.windows(2).all(|pair| position(&pair[0]) + pair[0].rows.len() as u64 == position(&pair[1]));
    has_no_gap.then_some(bounds)
}

/// Takes fragments in the order of their buckets.
pub(crate) struct Gatherer {
    writing: Writing,
    task: Task,
    fragments: Vec<Vec<u8>>,
    held_bytes: usize,
}

impl Gatherer {
    pub fn new(lake: &Lake, writing: Writing) -> Result<Gatherer> {
        Ok(Gatherer { task: Task::new(lake, writing.clone())?, writing, fragments: Vec::new(), held_bytes: 0 })
    }

    pub fn push(&mut self, fragment: Vec<u8>) -> Result<()> {
        let begins_bucket = self.fragments.last().is_some_and(|last| last.get(..8) != fragment.get(..8));
        if self.held_bytes > if begins_bucket { HELD_BYTES } else { MAX_HELD_BYTES } {
            self.write_held()?;
        }
        self.held_bytes += fragment.len();
        self.fragments.push(fragment);
        Ok(())
    }

    /// The rows of some fragments by their units.
    fn units_of<'a>(&self, fragments: &'a [Vec<u8>]) -> Result<BTreeMap<Vec<u64>, Vec<UnitRows<'a>>>> {
        let mut units = BTreeMap::<_, Vec<_>>::new();
        for fragment in fragments {
            let mut sections = Sections(fragment);
            sections.number()?;
            while !sections.0.is_empty() {
                let runs: Vec<u64> = postcard::from_bytes(sections.take()?).map_err(Error::invalid)?;
                let cells = self.writing.values.iter().map(|value| Ok(RowCells::new(value, sections.take()?)));
                let cells = cells.collect::<Result<_>>()?;
                let mut unit = Vec::new();
                self.writing.find_unit(&runs[..self.writing.keys.len()], &mut unit);
                units.entry(unit).or_default().push(UnitRows { runs, cells });
            }
        }
        Ok(units)
    }

    fn write_unit(&mut self, mut runs: Vec<Run<'_>>) -> Result<()> {
        let bytes: usize = runs.iter().flat_map(|run| run.cells.iter().map(|own| own.of(run.rows.clone()).len())).sum();
        let may_be_box = self.writing.units.is_some() && bytes >= MIN_BOX_BYTES;
        if let Some(region) = may_be_box.then(|| filled_box(&mut runs)).flatten() {
            let of_value =
                |value: usize| Vec::from_iter(runs.iter().map(|run| run.cells[value].of(run.rows.clone()))).concat();
            return self.task.write_box(&region, (0..self.writing.values.len()).map(of_value));
        }
        for Run { point, rows, cells } in runs {
            self.task.hold_run(point, rows.len(), cells.iter().map(|own| own.of(rows.clone())))?;
        }
        self.task.end_unit()
    }

    fn write_held(&mut self) -> Result<()> {
        let fragments = std::mem::take(&mut self.fragments);
        self.held_bytes = 0;
        for parts in self.units_of(&fragments)?.into_values() {
            self.write_unit(runs_of(&parts, self.writing.keys.len()))?;
        }
        Ok(())
    }

    /// Ends the task, and returns what [`Writing::commit`] needs of it.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        self.write_held()?;
        self.task.finish()
    }
}
