//! The cut stage for lists of cells: sorted batches are divided among chunks, blocks or ranges.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use parking_lot::Mutex;

use super::encode::{Editor, Encoder, Job};
use super::sort;
use super::spool::Spool;
use crate::codec::kernels;
use crate::layout::choose::block_origin;
use crate::layout::{Content, SPARSE_ROW_CELLS};
use crate::tensor::lanes::{self, fill_cells};
use crate::tensor::{CellList, c_strides};
use crate::{Cells, Duplicates, Layout, Region, Result, Selection, TensorSpec, parallel};

/// What happens to one chunk.
#[derive(Clone)]
struct Edit {
    origin: Vec<u64>,
    /// Its part of the batch.
    cells: Range<usize>,
    /// Set if the selection to clear touches it; true if that leaves nothing.
    cleared: Option<bool>,
    /// How many cells it has now.
    stored: u64,
}

impl Editor<'_> {
    /// Resets the cells of `clear` to fill, then sets the spooled ones. Returns how many of those
    /// were duplicates.
    pub(super) fn write_cells(&mut self, spool: Spool, clear: Option<&Selection>, rule: Duplicates) -> Result<u64> {
        let Encoder { table, spec, .. } = self.encoder;
        self.draft.cleared.extend(clear.map(Selection::bounds));
        let doomed = clear.map_or(Ok(Vec::new()), |clear| self.draft.select(table, |region| clear.touches(region)))?;
        let mut doomed: VecDeque<(Vec<u64>, bool)> = doomed
            .iter()
            .map(|entry| (entry.origin.clone(), clear.is_some_and(|clear| clear.covers(&entry.region()))))
            .collect();
        if let (Some(lent), Some(block)) = (&spool.lent, spec.layout.chunks())
            && sort::is_c_order(spec, &spool.ends)
        {
            return self.edit(lent.list, lent.groups(block)?, doomed.into_iter(), clear).map(|()| 0);
        }
        let (mut carried, order) = (spool.held.empty(), spec.storage_order());
        let duplicates = sort::drain(spool, spec, rule, table.batch_bytes() as usize / 2, &mut |mut batch| {
            batch.permute(&order);
            if !carried.is_empty() {
                carried.extend(&batch, 0..batch.len());
                batch = std::mem::replace(&mut carried, batch.empty());
            }
            let mut groups = self.groups(&batch)?;
            // The last chunk may go on in the next batch, and is better written once.
            if let Some((_, cells)) = groups.pop_if(|(_, cells)| cells.start > 0 || cells.len() <= 2 * SPARSE_ROW_CELLS)
            {
                carried = batch.slice(cells);
            }
            let passed = groups.last().map_or(0, |(last, _)| doomed.partition_point(|(origin, _)| origin <= last));
            self.edit(&batch, groups, doomed.drain(..passed), clear)
        })?;
        let groups = self.groups(&carried)?;
        self.edit(&carried, groups, doomed.into_iter(), clear).map(|()| duplicates)
    }

    /// The origin of each chunk that the sorted `batch` touches, with its cells.
    fn groups(&self, batch: &Cells) -> Result<Vec<(Vec<u64>, Range<usize>)>> {
        const FEW: usize = 1024;
        let Encoder { table, spec, .. } = self.encoder;
        let ranges = match (&spec.layout, &self.draft.after) {
            (Layout::Csf(_), Some(entry)) if batch.len() <= FEW && self.draft.changes.is_empty() => {
                let points: Vec<Vec<u64>> = batch.iter().map(|cell| cell.0.to_vec()).collect();
                entry.map.floors(table, &points.iter().collect::<Vec<_>>())?.into_iter().flatten().collect()
            }
            (Layout::Csf(_), _) if !batch.is_empty() => {
                self.draft.span(table, &batch.point(0).to_vec(), &batch.point(batch.len() - 1).to_vec())?
            }
            _ => Vec::new(),
        };
        let (mut groups, mut start) = (Vec::new(), 0);
        while start < batch.len() {
            let (origin, end) = if let Some(block) = spec.layout.chunks() {
                let origin = block_origin(batch.point(start), block);
                let end = batch.partition_point(start, |point| {
                    point.iter().zip(&origin).zip(block).all(|((at, low), len)| at.wrapping_sub(*low) < *len)
                });
                (origin, end)
            } else {
                let next = ranges.partition_point(|range| range.origin[..] <= *batch.point(start));
                let origin =
                    ranges[..next].last().map_or_else(|| vec![0; spec.shape.len()], |range| range.origin.clone());
                (
                    origin,
                    batch.partition_point(start, |point| ranges.get(next).is_none_or(|next| *point < next.origin[..])),
                )
            };
            groups.push((origin, start..end));
            start = end;
        }
        Ok(groups)
    }

    fn edit(
        &mut self,
        batch: &dyn CellList,
        groups: Vec<(Vec<u64>, Range<usize>)>,
        doomed: impl Iterator<Item = (Vec<u64>, bool)>,
        clear: Option<&Selection>,
    ) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        let mut touched: BTreeMap<Vec<u64>, (Range<usize>, Option<bool>)> =
            groups.into_iter().map(|(origin, cells)| (origin, (cells, None))).collect();
        doomed.for_each(|(origin, all)| touched.entry(origin).or_default().1 = Some(all));
        let states = self.draft.look_up(table, &touched.keys().collect::<Vec<_>>())?;
        let stored = states.iter().map(|state| state.after.as_ref().map_or(0, |entry| entry.cell_count()));
        let edits: Vec<Edit> = touched
            .into_iter()
            .zip(stored)
            .map(|((origin, (cells, cleared)), stored)| Edit { origin, cells, cleared, stored })
            .collect();
        let bytes = |edit: &Edit| match &spec.layout {
            Layout::Ftsf(chunks) => {
                Region::of_chunk(&edit.origin, chunks, &spec.shape).volume() * spec.dtype.size() as u64
            }
            _ => (edit.stored + edit.cells.len() as u64) * (8 * spec.shape.len() + spec.dtype.size()) as u64,
        };
        let apply = |edit: &Edit, old: Option<Content>| {
            edited(spec, &edit.origin, old, batch.part(edit.cells.clone())?, clear.filter(|_| edit.cleared.is_some()))
        };
        for edits in parallel::batches(&edits, table.batch_bytes(), bytes) {
            // A CSF range that may outgrow its row is edited first, and then cut into jobs.
            let may_split = |edit: &&Edit| {
                let kept = if edit.cleared == Some(true) { 0 } else { edit.stored as usize };
                matches!(spec.layout, Layout::Csf(_)) && kept + edit.cells.len() > 2 * SPARSE_ROW_CELLS
            };
            let (large, small): (Vec<&Edit>, Vec<&Edit>) = edits.iter().partition(may_split);
            let mut work: BTreeMap<Vec<u64>, Result<Mutex<Option<Cells>>, &Edit>> =
                small.into_iter().map(|edit| (edit.origin.clone(), Err(edit))).collect();
            let states = self.draft.look_up(table, &large.iter().map(|edit| &edit.origin).collect::<Vec<_>>())?;
            let olds: Vec<_> = states
                .iter()
                .zip(&large)
                .map(|(state, edit)| state.after.as_deref().filter(|_| edit.cleared != Some(true)))
                .collect();
            let entries: Vec<_> = olds.iter().flatten().copied().collect();
            let mut contents = self.with_reader(&entries, |reader| reader.contents(&entries))?.into_iter();
            for (edit, old) in large.iter().zip(olds) {
                for (index, piece) in
                    split(apply(edit, old.and_then(|_| contents.next()))?.as_sparse()?).into_iter().enumerate()
                {
                    work.insert(
                        if index == 0 { edit.origin.clone() } else { piece.point(0).to_vec() },
                        Ok(Mutex::new(Some(piece))),
                    );
                }
            }
            let needs_old = |work: &Result<_, &Edit>| work.as_ref().is_err_and(|edit| edit.cleared != Some(true));
            let (jobs, work): (Vec<Job>, Vec<_>) =
                work.into_iter().map(|(origin, work)| (Job { origin, needs_old: needs_old(&work) }, work)).unzip();
            let make = |index: usize, old| match &work[index] {
                Ok(piece) => Ok(piece.lock().take().map_or_else(|| Editor::nothing(spec), Content::Sparse)),
                Err(edit) => apply(edit, old),
            };
            self.rewrite(&jobs, make, || Ok(()))?;
        }
        Ok(())
    }
}

/// A chunk's content after clearing a selection and setting `cells`, which are in storage order.
fn edited(
    spec: &TensorSpec,
    origin: &[u64],
    old: Option<Content>,
    cells: Cells,
    clear: Option<&Selection>,
) -> Result<Content> {
    let (size, fill) = (spec.dtype.size(), &spec.fill[..]);
    let Layout::Ftsf(chunks) = &spec.layout else {
        let order = spec.storage_order();
        let is_cleared = |point: &[u64]| {
            clear.is_some_and(|clear| order.iter().zip(point).all(|(&axis, &at)| clear.axes()[axis].contains(at)))
        };
        return Ok(Content::Sparse(match old {
            None if !kernels::contains(cells.values(), fill) => cells,
            None => cells.filter(|_, value| value != fill),
            Some(old) if clear.is_none() => old.as_sparse()?.overlaid(&cells, fill),
            Some(old) => old.as_sparse()?.filter(|point, _| !is_cleared(point)).overlaid(&cells, fill),
        }));
    };
    let chunk = Region::of_chunk(origin, chunks, &spec.shape);
    let mut dense =
        old.map_or_else(|| Ok(fill.repeat(chunk.volume() as usize)), |old| old.into_dense(&chunk.extent, fill))?;
    if let Some(clear) = clear {
        lanes::walk(lanes::between(clear, &chunk, size, &vec![0; origin.len()]), 0, 0, &mut |lane| {
            (0..lane.count).for_each(|index| {
                fill_cells(&mut dense[(lane.from + index * lane.from_step) as usize..][..size], fill)
            });
        });
    }
    let strides = c_strides(&chunk.extent, size);
    for (point, value) in cells.iter() {
        let at: i64 =
            point.iter().zip(origin).zip(&strides).map(|((at, low), stride)| (at - low) as i64 * stride).sum();
        dense[at as usize..][..size].copy_from_slice(value);
    }
    Ok(Content::Dense { extent: chunk.extent, cells: dense })
}

/// Cuts a CSF range that is too large into pieces of similar population. Each cut moves to the
/// nearby boundary of the outermost axis, so that a slice on that axis reads few rows.
fn split(cells: &Cells) -> Vec<Cells> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    while cells.len() > 2 * SPARSE_ROW_CELLS && cells.len() - start > 3 * SPARSE_ROW_CELLS / 2 {
        let (ideal, slack) = (start + SPARSE_ROW_CELLS, SPARSE_ROW_CELLS / 4);
        let shared = |cut: usize| cells.point(cut - 1).iter().zip(cells.point(cut)).take_while(|(a, b)| a == b).count();
        let cut = (ideal - slack..ideal + slack).min_by_key(|&cut| (shared(cut), cut.abs_diff(ideal))).unwrap_or(ideal);
        pieces.push(cells.slice(start..cut));
        start = cut;
    }
    pieces.push(cells.slice(start..cells.len()));
    pieces
}
