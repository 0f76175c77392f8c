//! The spool, which holds a stream of cells until their layout is known and they can be sorted.
//!
//! Cells gather in memory. Whenever they reach their share of the memory budget, they are *spilled* to a temporary file
//! as one *run*. The spool also keeps a random sample of the cells, from which a layout is chosen.

use std::ops::Range;
use std::sync::Arc;

use ndlake_array::{CellList, Cells, DType, Region, Result, SparseSource, fail, text};

use super::sorted_list::SortedList;
use crate::spill::file::SpillFile;
use ndlake_runtime::interrupt::check_interrupt;
use ndlake_runtime::parallel;

/// A full sample has between this many cells and twice as many.
const SAMPLE_CELLS: usize = 1 << 14;
const MOST_RESERVED_CELLS: usize = 1 << 23;

/// One run of cells in a temporary file: all coordinates, then all values.
pub(super) struct Spilled {
    file: Arc<SpillFile>,
    start: u64,
    pub len: usize,
}

impl Spilled {
    /// Where in the file the coordinates and the value of cell `index` are. `like` has the run's rank and dtype.
    fn offsets(&self, like: &Cells, index: usize) -> [u64; 2] {
        [8 * like.rank() * index, 8 * like.rank() * self.len + like.dtype().size() * index]
            .map(|offset| self.start + offset as u64)
    }

    /// Overwrites the cells of the run from `first` on.
    pub fn write(&mut self, first: usize, cells: &Cells) -> Result<()> {
        let [coords_at, values_at] = self.offsets(cells, first);
        self.file.write(coords_at, bytemuck::cast_slice::<u64, u8>(cells.coords()))?;
        self.file.write(values_at, cells.values())
    }

    /// Replaces `cells` by up to `count` cells of the run, from `first` on.
    pub fn read(&mut self, first: usize, count: usize, cells: &mut Cells) -> Result<()> {
        let count = count.min(self.len - first);
        let [coords_at, values_at] = self.offsets(cells, first);
        cells.resize(count);
        let (coords, values) = cells.parts_mut();
        self.file.read(coords_at, bytemuck::cast_slice_mut::<u64, u8>(coords))?;
        self.file.read(values_at, values)
    }
}

/// Spooled cells as a list with their real values: for text, each offset into `texts` is replaced by the text there.
pub(super) struct Resolved<'a> {
    pub cells: &'a Cells,
    pub texts: &'a [u8],
    pub dtype: DType,
}

impl CellList for Resolved<'_> {
    fn count(&self) -> usize {
        self.cells.len()
    }

    fn part(&self, range: Range<usize>) -> Result<Cells> {
        let cells = self.cells.slice(range);
        if !self.dtype.is_text() {
            return Ok(cells);
        }
        let (coords, starts) = cells.into_parts();
        let texts = starts.as_chunks().0.iter().map(|&start| text::cell_at(self.texts, usize::from_le_bytes(start)));
        Cells::from_parts(self.dtype, self.cells.rank(), coords, Vec::from_iter(texts).concat())
    }
}

/// Cells in the order in which they were given, duplicates included.
pub(super) struct Spool<'a> {
    dtype: DType,
    /// The values, if they are text. Each cell then holds the offset of its text in here, so that all cells have one
    /// size.
    pub texts: Vec<u8>,
    memory_budget: usize,
    /// The caller's own list, if it has been borrowed. Then nothing is held or spilled.
    pub sorted_list: Option<SortedList<'a>>,
    /// The earlier cells, in runs that each fit the budget.
    pub spilled: Vec<Spilled>,
    file: Arc<SpillFile>,
    /// The latest cells, which are in memory.
    pub held: Cells,
    /// How many cells make a full run.
    run_cells: usize,
    /// How many cells have been given.
    pub count: u64,
    /// One past the highest coordinate on each axis.
    pub ends: Vec<u64>,
    /// About every `stride`-th cell.
    pub sample: Cells,
    stride: u64,
    /// The number of the next cell that goes into the sample.
    next_sample: u64,
    random: fastrand::Rng,
}

impl<'a> Spool<'a> {
    pub fn new(dtype: DType, rank: usize, memory_budget: usize) -> Self {
        let held_dtype = if dtype.is_text() { DType::UInt64 } else { dtype };
        // Sorting takes up to twenty more bytes per cell.
        let run_cells = (memory_budget / 5 * 2 / (8 * rank + held_dtype.size() + 20)).min(u32::MAX as usize);
        let held = Cells::new(held_dtype, rank);
        let random = fastrand::Rng::with_seed(0);
        Spool {
            dtype,
            texts: Vec::new(),
            memory_budget,
            sorted_list: None,
            spilled: Vec::new(),
            file: Arc::default(),
            sample: held.clone(),
            held,
            run_cells,
            count: 0,
            ends: vec![0; rank],
            stride: 1,
            next_sample: 0,
            random,
        }
    }

    /// Uses the source's own list without a copy, if it is long, in memory and in C order. Returns whether it did.
    pub fn borrow(&mut self, source: &'a dyn SparseSource) -> Result<bool> {
        let Some(list) = source.as_list() else { return Ok(false) };
        if source.rank() == 0 || self.dtype.is_text() || list.count() < 4 * SAMPLE_CELLS {
            return Ok(false);
        }

        self.sorted_list = SortedList::survey(list, list.count() / SAMPLE_CELLS, &mut self.sample)?;
        let Some(sorted_list) = &self.sorted_list else { return Ok(false) };
        if let Some(hull) = sorted_list.bounds.iter().cloned().reduce(|a, b| a.hull(&b)) {
            self.count = list.count() as u64;
            self.ends = (0..source.rank()).map(|axis| hull.end(axis)).collect();
        }
        Ok(true)
    }

    /// Adds cells, and updates the count, the ends and the sample.
    pub fn push(&mut self, cells: &Cells) -> Result<()> {
        check_interrupt()?;
        if (cells.dtype(), cells.rank()) != (self.dtype, self.held.rank()) {
            fail!(Invalid, "the source gave {} cells of rank {}, not what it announced", cells.dtype(), cells.rank());
        }
        if let Some(bounds) = cells.bounds() {
            for (axis, end) in self.ends.iter_mut().enumerate() {
                *end = bounds.end(axis).max(*end);
            }
        }

        let numbered = if self.dtype.is_text() { Some(self.keep_texts(cells)?) } else { None };
        let cells = numbered.as_ref().unwrap_or(cells);
        self.take_sample(cells);
        self.count += cells.len() as u64;
        self.hold(cells)
    }

    /// Appends the values of `cells` to `texts`, and returns the cells with the offsets as their values.
    fn keep_texts(&mut self, cells: &Cells) -> Result<Cells> {
        if self.texts.len() + cells.values().len() > self.memory_budget {
            fail!(Limit, "a list of text cells must fit the memory budget; write it in parts, or as a dense array");
        }
        let mut numbered = self.held.empty();
        for (point, value) in cells.iter() {
            numbered.push(point, &self.texts.len().to_le_bytes());
            self.texts.extend_from_slice(value);
        }
        Ok(numbered)
    }

    /// Stores cells without counting or sampling them, and spills whenever a run is full.
    pub fn hold(&mut self, cells: &Cells) -> Result<()> {
        let mut done = 0;
        while done < cells.len() {
            if self.held.len() == self.run_cells {
                self.spill()?;
            }
            let end = cells.len().min(done + self.run_cells - self.held.len());
            if self.held.len() + end - done > SAMPLE_CELLS {
                // Growing step by step would copy the run twice over. Reserved memory is free until it is used.
                self.held.reserve(self.run_cells.min(MOST_RESERVED_CELLS).saturating_sub(self.held.len()));
            }
            self.held.extend(cells, done..end);
            done = end;
        }
        Ok(())
    }

    /// Adds some of `cells` to the sample. The gaps between them are random, so that a periodic input does not fool it.
    fn take_sample(&mut self, cells: &Cells) {
        while self.next_sample < self.count + cells.len() as u64 {
            let index = (self.next_sample - self.count) as usize;
            self.sample.push(cells.point(index), cells.value(index));
            self.next_sample += self.random.u64(1..2 * self.stride);
            if self.sample.len() == 2 * SAMPLE_CELLS {
                self.sample = self.sample.filter(|_, _| self.random.bool());
                self.stride *= 2;
            }
        }
    }

    /// Moves the held cells to the file, as a new run.
    pub fn spill(&mut self) -> Result<()> {
        let start = self.file.allot(self.held.byte_size());
        let mut run = Spilled { file: self.file.clone(), start, len: self.held.len() };
        run.write(0, &self.held)?;
        self.spilled.push(run);
        self.held.clear();
        Ok(())
    }

    /// Up to `limit` of the cells in `region`.
    pub fn find(&mut self, limit: usize, region: &Region) -> Result<Cells> {
        const STEP: usize = 1 << 16;
        let wanted = |point: &[u64]| {
            point.iter().zip(&region.origin).zip(&region.extent).all(|((at, low), len)| at.wrapping_sub(*low) < *len)
        };
        let mut found = self.held.empty();
        let mut part = self.held.empty();
        let mut search = |cells: &Cells| -> Result<()> {
            let hits = |job: usize| {
                Ok((job * STEP..cells.len()).take(STEP).filter(|&index| wanted(cells.point(index))).collect::<Vec<_>>())
            };
            let hits = parallel::map(cells.len().div_ceil(STEP), hits)?.into_iter().flatten();
            for index in hits.take(limit - found.len()) {
                found.push(cells.point(index), cells.value(index));
            }
            Ok(())
        };

        if let Some(sorted_list) = &self.sorted_list {
            sorted_list.read(|bounds| bounds.overlaps(region), &mut search)?;
        }
        for run in &mut self.spilled {
            for first in (0..run.len).step_by(STEP) {
                run.read(first, STEP, &mut part)?;
                search(&part)?;
            }
        }
        search(&self.held)?;
        Ok(found)
    }
}
