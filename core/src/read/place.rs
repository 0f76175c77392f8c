//! The place stage copies the selected cells of decoded chunks into the caller's buffer.
//!
//! A run is a range of the output that is contiguous in memory. A [`Lane`] describes a copy of evenly spaced cells, by
//! their byte offsets and steps in the source and the destination.

use std::marker::PhantomData;
use std::sync::Arc;

use ndlake_array::lanes::{self, Lane, fill_cells};
use ndlake_array::{Cells, Region, Result, Selection, c_strides};

use crate::chunk::codec::contract::{Boxes, CopyCells};
use crate::chunk::coder::Coder;
use crate::chunk::spec::TensorSpec;
use crate::rows::row::Row;

/// The result of a dense read, which the threads fill chunk by chunk.
pub(super) struct Output<'a> {
    start: *mut u8,
    len: usize,
    selection: &'a Selection,
    spec: &'a TensorSpec,
    strides: Vec<i64>,
    buffer: PhantomData<&'a mut [u8]>,
}

// SAFETY: the pointer is only written through `Output::runs`, whose callers keep to disjoint cells.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    pub fn new(buffer: &'a mut [u8], selection: &'a Selection, spec: &'a TensorSpec) -> Self {
        let strides = c_strides(&selection.counts(), spec.dtype.size());
        Output { start: buffer.as_mut_ptr(), len: buffer.len(), selection, spec, strides, buffer: PhantomData }
    }

    /// Gives `write` each run of the output that lies in `chunk`, with the lane that copies the chunk's cells into
    /// that run.
    ///
    /// # Safety
    /// No other thread may be placing a region that overlaps `chunk`.
    unsafe fn runs(&self, chunk: &Region, mut write: impl FnMut(Lane, &mut [u8])) {
        let size = self.spec.dtype.size();
        let mut lend = |lane: Lane| {
            let at = lane.to as usize;
            let len = lane.count as usize * size;
            assert!(at <= self.len && len <= self.len - at, "a run outside the output");
            // SAFETY: the run is inside the buffer, and each output cell has one coordinate, which
            // lies in `chunk` and so in no other thread's region.
            let run = unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) };
            write(Lane { to: 0, to_step: size as i64, ..lane }, run);
        };
        lanes::walk(lanes::between(self.selection, chunk, size, &self.strides), 0, 0, &mut |lane| {
            if lane.to_step == size as i64 {
                return lend(lane);
            }
            for index in 0..lane.count {
                let from = lane.from + index * lane.from_step;
                let to = lane.to + index * lane.to_step;
                lend(Lane { from, to, count: 1, ..lane });
            }
        });
    }

    /// Decodes one chunk from its `rows` and places it. Without rows the chunk is all fill.
    ///
    /// # Safety
    /// No other thread may be placing a region that overlaps `chunk`.
    pub unsafe fn place(&self, chunk: &Region, rows: &[Arc<Row>]) -> Result<()> {
        let size = self.spec.dtype.size();
        // SAFETY: the caller's promise.
        let runs = |write: &mut dyn FnMut(Lane, &mut [u8])| unsafe { self.runs(chunk, write) };
        if rows.is_empty() {
            runs(&mut |_, run| fill_cells(run, &self.spec.fill));
            return Ok(());
        }

        // Some codecs can decode only the wanted cells of a whole row, straight into the output.
        let mut take = |copy: CopyCells<'_>| {
            runs(&mut |lane, run| {
                let piece = if lane.from_step == size as i64 { run.len() } else { size };
                for (index, cells) in run.chunks_exact_mut(piece).enumerate() {
                    copy((lane.from + index as i64 * lane.from_step) as usize / size, cells);
                }
            })
        };
        if let [row] = rows
            && row.header.extent == chunk.extent
        {
            let codec = row.header.codec.implementation();
            let dtype = self.spec.dtype;
            if codec.decode_boxes(dtype, &chunk.extent, &row.payload, &mut BoxPlacer { output: self, chunk })? {
                return Ok(());
            }
            if self.has_few_runs(chunk)
                && codec.decode_parts(dtype, chunk.volume() as usize, &row.payload, &mut take)?
            {
                return Ok(());
            }
        }

        let content = Row::decode_chain(Coder { spec: self.spec, origin: &chunk.origin }, None, rows)?;
        let cells = content.into_dense(&chunk.extent, self.spec)?;
        runs(&mut |lane, run| lane.copy(&cells, run, size));
        Ok(())
    }

    /// Copies a chunk's cells back out of the output. The whole chunk must be selected.
    ///
    /// # Safety
    /// No other thread may be placing a region that overlaps `chunk`.
    pub unsafe fn cells(&self, chunk: &Region) -> Vec<u8> {
        let size = self.spec.dtype.size();
        let mut cells = vec![0; chunk.volume() as usize * self.spec.dtype.size()];
        // SAFETY: the caller's promise.
        unsafe { self.runs(chunk, |lane, run| lane.reversed().copy(run, &mut cells, size)) };
        cells
    }

    /// Places the decoded cells of a chunk.
    ///
    /// # Safety
    /// No other thread may be placing a region that overlaps `chunk`.
    pub unsafe fn set(&self, chunk: &Region, cells: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe { self.runs(chunk, |lane, run| lane.copy(cells, run, self.spec.dtype.size())) }
    }

    /// Whether the selected cells of `chunk` form at most one run for every 32 of its cells.
    fn has_few_runs(&self, chunk: &Region) -> bool {
        let last = chunk.origin.len().saturating_sub(1);
        let runs = self.selection.axes().iter().enumerate().map(|(index, axis)| {
            let parts = axis.within(chunk.origin[index]..chunk.end(index));
            parts.map(|(_, run)| if index == last && run.step == 1 { 1 } else { run.count }).sum::<u64>()
        });
        runs.fold(32, u64::saturating_mul) <= chunk.volume()
    }
}

/// Places the boxes that a codec decodes. Only [`Output::place`] makes one, so no other thread is placing `chunk`.
struct BoxPlacer<'a> {
    output: &'a Output<'a>,
    chunk: &'a Region,
}

impl Boxes for BoxPlacer<'_> {
    fn wants(&self, region: &Region) -> bool {
        self.output.selection.touches(&region.shifted(&self.chunk.origin))
    }

    fn take(&mut self, region: &Region, cells: &[u8]) {
        let size = self.output.spec.dtype.size();
        // SAFETY: the box lies in the chunk, which no other thread is placing.
        unsafe { self.output.runs(&region.shifted(&self.chunk.origin), |lane, run| lane.copy(cells, run, size)) }
    }
}

/// Calls `visit` with each selected cell and its position along each of the tensor's axes in
/// the result. A coordinate that is selected twice is visited twice.
pub(super) fn for_selected(cells: &Cells, selection: &Selection, mut visit: impl FnMut(&[u64], &[u8])) {
    /// Extends `position` by each place at which the next axis selects `point`, until it is complete.
    fn descend(selection: &Selection, point: &[u64], position: &mut Vec<u64>, visit: &mut dyn FnMut(&[u64])) {
        let Some(&at) = point.get(position.len()) else { return visit(position) };
        for (index, _) in selection.axes()[position.len()].within(at..at.saturating_add(1)) {
            position.push(index);
            descend(selection, point, position, visit);
            position.pop();
        }
    }

    let axes = selection.axes();
    let mut position = vec![0; axes.len()];
    // The quick way needs each axis to select one range without steps.
    let ranges: Option<Vec<_>> = axes.iter().map(|axis| axis.as_run().filter(|run| run.step == 1)).collect();
    for (point, value) in cells.iter() {
        let Some(runs) = &ranges else {
            position.clear();
            descend(selection, point, &mut position, &mut |position| visit(position, value));
            continue;
        };
        let mut inside = true;
        for ((index, at), run) in position.iter_mut().zip(point).zip(runs) {
            *index = at.wrapping_sub(run.start);
            inside &= *index < run.count;
        }
        if inside {
            visit(&position, value);
        }
    }
}
