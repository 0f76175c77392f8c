//! Holds a stream of cells, on disk if it outgrows the budget, until their layout is known.

use std::ops::Range;
use std::sync::Arc;

use ndlake_array::{CellList, Cells, DType, Region, Result, SparseSource, fail, text};

use super::sorted_list::SortedList;
use crate::interrupt::check_interrupt;
use crate::parallel;
use crate::spill::file::SpillFile;

const SAMPLE_CELLS: usize = 1 << 14;
const MOST_RESERVED_CELLS: usize = 1 << 23;

/// Cells in a part of a temporary file: all coordinates, then all values.
pub(super) struct Spilled {
    file: Arc<SpillFile>,
    start: u64,
    pub len: usize,
}

impl Spilled {
    /// Where the coordinates and the value of cell `index` are.
    fn offsets(&self, like: &Cells, index: usize) -> [u64; 2] {
        [8 * like.rank() * index, 8 * like.rank() * self.len + like.dtype().size() * index]
            .map(|offset| self.start + offset as u64)
    }

    pub fn write(&mut self, first: usize, cells: &Cells) -> Result<()> {
        let mut parts =
            self.offsets(cells, first).into_iter().zip([bytemuck::cast_slice(cells.coords()), cells.values()]);
        parts.try_for_each(|(offset, bytes)| self.file.write(offset, bytes))
    }

    /// Replaces `cells` by up to `count` of these, from `first` on.
    pub fn read(&mut self, first: usize, count: usize, cells: &mut Cells) -> Result<()> {
        let count = count.min(self.len - first);
        let offsets = self.offsets(cells, first);
        cells.resize(count);
        let (coords, values) = cells.parts_mut();
        let mut parts = offsets.into_iter().zip([bytemuck::cast_slice_mut(coords), values]);
        parts.try_for_each(|(offset, bytes)| self.file.read(offset, bytes))
    }
}

/// Spooled cells with their own values again.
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

pub(super) struct Spool<'a> {
    dtype: DType,
    /// The values, if they are text. The cells then hold where each begins in here, which sorts as a number does.
    pub texts: Vec<u8>,
    memory_budget: usize,
    /// If set, these are all the cells.
    pub sorted_list: Option<SortedList<'a>>,
    /// Earlier cells, in runs that each fit the budget.
    pub spilled: Vec<Spilled>,
    file: Arc<SpillFile>,
    pub held: Cells,
    run_cells: usize,
    pub count: u64,
    /// One past the highest coordinate on each axis.
    pub ends: Vec<u64>,
    /// About every `stride`-th cell.
    pub sample: Cells,
    stride: u64,
    next_sample: u64,
    random: fastrand::Rng,
}

impl<'a> Spool<'a> {
    pub fn new(dtype: DType, rank: usize, memory_budget: usize) -> Self {
        let announced = dtype;
        let dtype = if dtype.is_text() { DType::UInt64 } else { dtype };
        // Sorting takes up to twenty more bytes per cell.
        let run_cells = (memory_budget / 5 * 2 / (8 * rank + dtype.size() + 20)).min(u32::MAX as usize);
        let held = Cells::new(dtype, rank);
        let random = fastrand::Rng::with_seed(0);
        Spool {
            dtype: announced,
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

    /// Takes the cells of `source` as they lie, if they are many, in memory and in C order.
    pub fn borrow(&mut self, source: &'a dyn SparseSource) -> Result<bool> {
        let Some(list) = source
            .as_list()
            .filter(|list| source.rank() > 0 && !self.dtype.is_text() && list.count() >= 4 * SAMPLE_CELLS)
        else {
            return Ok(false);
        };
        self.sorted_list = SortedList::survey(list, list.count() / SAMPLE_CELLS, &mut self.sample)?;
        if let Some(hull) =
            self.sorted_list.iter().flat_map(|sorted_list| &sorted_list.bounds).cloned().reduce(|a, b| a.hull(&b))
        {
            (self.count, self.ends) = (list.count() as u64, (0..source.rank()).map(|axis| hull.end(axis)).collect());
        }
        Ok(self.sorted_list.is_some())
    }

    pub fn push(&mut self, cells: &Cells) -> Result<()> {
        check_interrupt()?;
        if (cells.dtype(), cells.rank()) != (self.dtype, self.held.rank()) {
            fail!(Invalid, "the source gave {} cells of rank {}, not what it announced", cells.dtype(), cells.rank());
        }
        if let Some(bounds) = cells.bounds() {
            self.ends.iter_mut().enumerate().for_each(|(axis, end)| *end = bounds.end(axis).max(*end));
        }
        let numbered = self.dtype.is_text().then(|| self.keep_texts(cells)).transpose()?;
        let cells = numbered.as_ref().unwrap_or(cells);
        self.take_sample(cells);
        self.count += cells.len() as u64;
        self.hold(cells)
    }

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

    pub fn hold(&mut self, cells: &Cells) -> Result<()> {
        let mut done = 0;
        while done < cells.len() {
            if self.held.len() == self.run_cells {
                self.spill()?;
            }
            let end = cells.len().min(done + self.run_cells - self.held.len());
            if self.held.len() + end - done > SAMPLE_CELLS {
                // Growing step by step would copy the run twice over. Pages cost nothing until they are used.
                self.held.reserve(self.run_cells.min(MOST_RESERVED_CELLS).saturating_sub(self.held.len()));
            }
            self.held.extend(cells, done..end);
            done = end;
        }
        Ok(())
    }

    /// Steps are random, so that a periodic input does not fool the sample.
    fn take_sample(&mut self, cells: &Cells) {
        while self.next_sample < self.count + cells.len() as u64 {
            let index = (self.next_sample - self.count) as usize;
            self.sample.push(cells.point(index), cells.value(index));
            self.next_sample += self.random.u64(1..2 * self.stride);
            if self.sample.len() == 2 * SAMPLE_CELLS {
                (self.sample, self.stride) = (self.sample.filter(|_, _| self.random.bool()), 2 * self.stride);
            }
        }
    }

    pub fn spill(&mut self) -> Result<()> {
        let mut run =
            Spilled { file: self.file.clone(), start: self.file.allot(self.held.byte_size()), len: self.held.len() };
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
        let mut search = |cells: &Cells| {
            let hits = |job: usize| {
                Ok((job * STEP..cells.len()).take(STEP).filter(|&index| wanted(cells.point(index))).collect::<Vec<_>>())
            };
            let hits = parallel::map(cells.len().div_ceil(STEP), hits)?.into_iter().flatten();
            hits.take(limit - found.len()).for_each(|index| found.push(cells.point(index), cells.value(index)));
            Ok(())
        };
        if let Some(sorted_list) = &self.sorted_list {
            sorted_list.read(|bounds| bounds.overlaps(region), &mut search)?;
        }
        for run in &mut self.spilled {
            (0..run.len)
                .step_by(STEP)
                .try_for_each(|first| run.read(first, STEP, &mut part).and_then(|()| search(&part)))?;
        }
        search(&self.held).map(|()| found)
    }
}
