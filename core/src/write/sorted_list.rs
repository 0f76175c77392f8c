//! A list of cells that the caller holds in memory in C order, and that therefore needs neither a copy nor a sort.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ndlake_array::{CellList, Cells, Region, Result};

use crate::chunk::choose::block_origin;
use ndlake_runtime::parallel;

/// The list is read in parts of this many cells, which stay in the processor's cache.
const PART: usize = 1 << 13;

pub(super) struct SortedList<'a> {
    pub list: &'a dyn CellList,
    /// For each part, the box around its cells and the first cell of the next part.
    pub bounds: Vec<Region>,
}

impl<'a> SortedList<'a> {
    /// Reads the list once to check its order, and adds about every `stride`-th cell to `sample`. Returns `None` if the
    /// cells are not in C order.
    pub fn survey(list: &'a dyn CellList, stride: usize, sample: &mut Cells) -> Result<Option<Self>> {
        let is_sorted = AtomicBool::new(true);
        let parts = parallel::map(list.count().div_ceil(PART), |index| {
            if !is_sorted.load(Relaxed) {
                return Ok(None);
            }
            let start = index * PART;
            let end = list.count().min((index + 1) * PART);
            let cells = list.part(start..list.count().min(end + 1))?;
            is_sorted.fetch_and(cells.is_ascending(), Relaxed);

            // One at random from each stride, so that a periodic input does not fool the sample.
            let pick = |at: usize| at * stride + fastrand::Rng::with_seed(at as u64).usize(..stride);
            let picks = (start / stride..=end / stride).map(pick).filter(|at| (start..end).contains(at));
            let picked = cells.gather(&picks.map(|at| (at - start) as u32).collect::<Vec<_>>());
            Ok(cells.bounds().map(|bounds| (picked, bounds)))
        })?;

        if !is_sorted.into_inner() {
            return Ok(None);
        }
        let (picked, bounds): (Vec<Cells>, _) = parts.into_iter().flatten().unzip();
        for cells in &picked {
            sample.extend(cells, 0..cells.len());
        }
        Ok(Some(SortedList { list, bounds }))
    }

    /// Gives `sink` the parts whose box passes `wanted`, in order.
    pub fn read(&self, wanted: impl Fn(&Region) -> bool, mut sink: impl FnMut(&Cells) -> Result<()>) -> Result<()> {
        let starts = (0usize..).step_by(PART).zip(&self.bounds).filter(|(_, bounds)| wanted(bounds));
        for (start, _) in starts {
            let end = self.list.count().min(start + PART);
            sink(&self.list.part(start..end)?)?;
        }
        Ok(())
    }

    /// The origin of each block that has cells, and the range of those cells in the list. The block shape must be one
    /// for which the cells of a block are consecutive in C order.
    pub fn groups(&self, block: &[u64]) -> impl Iterator<Item = Result<(Vec<u64>, Range<usize>)>> {
        let origin_at = |index: usize| self.list.part(index..index + 1).map(|cell| block_origin(cell.point(0), block));
        let group = move |start: usize| -> Result<(Vec<u64>, Range<usize>)> {
            // A galloping search for the block's end, so that a small block takes few probes.
            let origin = origin_at(start)?;
            let mut inside = start;
            let mut outside = self.list.count();
            let mut step = 1;
            while outside - inside > 1 {
                let probe = inside + step.min((outside - inside) / 2);
                if origin_at(probe)? == origin {
                    inside = probe;
                    step *= 2;
                } else {
                    outside = probe;
                }
            }
            Ok((origin, start..outside))
        };
        std::iter::successors(Some(group(0)), move |last| {
            let (_, cells) = last.as_ref().ok()?;
            (cells.end < self.list.count()).then(|| group(cells.end))
        })
    }
}
