//! The cut stage for lists of cells: sorted batches are divided among chunks, blocks or ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use ndlake_array::lanes;
use ndlake_array::{CellList, Cells, Region, Result, Selection, c_strides, kernels};
use parking_lot::Mutex;

use super::encode::{Editor, Encoder, Job};
use super::options::Duplicates;
use super::sort;
use super::spool::{Resolved, Spool};
use crate::chunk::choose::block_origin;
use crate::chunk::content::{Content, SPARSE_ROW_CELLS};
use crate::chunk::spec::{Layout, TensorSpec};
use crate::history::draft::Entries;
use crate::stream::{batched, batches, joined, next_if};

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

/// A stored chunk that the selection to clear touches.
struct Doomed {
    origin: Vec<u64>,
    is_emptied: bool,
}

/// The origin of a chunk, and its part of a batch of cells.
type Group = (Vec<u64>, Range<usize>);

impl Editor<'_> {
    /// Resets the cells of `clear` to fill, then sets the spooled ones. Returns how many of those
    /// were duplicates.
    pub(super) fn write_cells(&mut self, mut spool: Spool, clear: Option<&Selection>, rule: Duplicates) -> Result<u64> {
        let Encoder { table, spec, .. } = self.encoder;
        self.draft.cleared.extend(clear.map(Selection::bounds));
        let doomed = clear.map(|clear| {
            self.draft.select(table, |region| clear.touches(region)).map(|entry| {
                entry.map(|entry| Doomed { is_emptied: clear.covers(&entry.region()), origin: entry.origin })
            })
        });
        let mut doomed = doomed.into_iter().flatten().peekable();
        if let (Some(sorted_list), Some(block)) = (&spool.sorted_list, spec.layout.chunks())
            && sort::is_c_order(spec, &spool.ends)
        {
            return self.edit(sorted_list.list, sorted_list.groups(block), doomed, clear).map(|()| 0);
        }
        let mut carried = spool.held.empty();
        let order = spec.storage_order();
        let texts = std::mem::take(&mut spool.texts);
        let rule = if spec.dtype.is_text() && rule == Duplicates::Sum { Duplicates::Error } else { rule };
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
            let last = groups.last().map(|group| group.0.clone());
            let passed = std::iter::from_fn(|| {
                next_if(&mut doomed, |chunk| last.as_ref().is_some_and(|last| chunk.origin <= *last)).transpose()
            });
            self.edit(
                &Resolved { cells: &batch, texts: &texts, dtype: spec.dtype },
                groups.into_iter().map(Ok),
                passed,
                clear,
            )
        })?;
        let groups = self.groups(&carried)?;
        self.edit(
            &Resolved { cells: &carried, texts: &texts, dtype: spec.dtype },
            groups.into_iter().map(Ok),
            doomed,
            clear,
        )
        .map(|()| duplicates)
    }

    /// The origin of each chunk that the sorted `batch` touches, with its cells.
    fn groups(&self, batch: &Cells) -> Result<Vec<Group>> {
        const FEW: usize = 1024;
        let Encoder { table, spec, .. } = self.encoder;
        let Some(last) = batch.len().checked_sub(1).map(|last| batch.point(last).to_vec()) else {
            return Ok(Vec::new());
        };
        let ranges: Entries<'_> = match (&spec.layout, &self.draft.after) {
            (Layout::Csf(_), Some(entry)) if batch.len() <= FEW && self.draft.changes.is_empty() => {
                let points: Vec<Vec<u64>> = batch.iter().map(|cell| cell.0.to_vec()).collect();
                Box::new(entry.map.floors(table, &points.iter().collect::<Vec<_>>())?.into_iter().flatten().map(Ok))
            }
            (Layout::Csf(_), _) => self.draft.span(table, &batch.point(0).to_vec(), &last)?,
            _ => Box::new(std::iter::empty()),
        };
        let mut ranges = ranges.peekable();
        let mut range = vec![0; spec.shape.len()];
        let mut groups = Vec::new();
        let mut start = 0;
        while start < batch.len() {
            let (origin, end) = if let Some(block) = spec.layout.chunks() {
                let origin = block_origin(batch.point(start), block);
                let end = batch.partition_point(start, |point| {
                    point.iter().zip(&origin).zip(block).all(|((at, low), len)| at.wrapping_sub(*low) < *len)
                });
                (origin, end)
            } else {
                while let Some(passed) = next_if(&mut ranges, |range| range.origin[..] <= *batch.point(start))? {
                    range = passed.origin;
                }
                let next = ranges.peek().and_then(|next| next.as_ref().ok());
                (range.clone(), batch.partition_point(start, |point| next.is_none_or(|next| *point < next.origin[..])))
            };
            groups.push((origin, start..end));
            start = end;
        }
        Ok(groups)
    }

    fn edit(
        &mut self,
        batch: &dyn CellList,
        groups: impl Iterator<Item = Result<Group>>,
        doomed: impl Iterator<Item = Result<Doomed>>,
        clear: Option<&Selection>,
    ) -> Result<()> {
        let edit = |pair: (Option<Group>, Option<Doomed>)| {
            let cleared = pair.1.as_ref().map(|chunk| chunk.is_emptied);
            let (origin, cells) = pair.0.or(pair.1.map(|chunk| (chunk.origin, 0..0))).unwrap_or_default();
            Edit { origin, cells, cleared, stored: 0 }
        };
        let edits = joined(groups, doomed, |group, chunk| group.0.cmp(&chunk.origin)).map(|pair| pair.map(edit));
        batched(edits, self.encoder.table.batch_bytes(), |_| 0)
            .try_for_each(|edits| self.apply_edits(batch, edits?, clear))
    }

    fn apply_edits(&mut self, batch: &dyn CellList, mut edits: Vec<Edit>, clear: Option<&Selection>) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        let states = self.draft.look_up(table, &edits.iter().map(|edit| &edit.origin).collect::<Vec<_>>())?;
        edits
            .iter_mut()
            .zip(states)
            .for_each(|(edit, state)| edit.stored = state.after.map_or(0, |entry| entry.cell_count()));
        let bytes = |edit: &Edit| match &spec.layout {
            Layout::Ftsf(chunks) => Region::of_chunk(&edit.origin, chunks, &spec.shape).volume() * spec.cell_bytes(),
            _ => (edit.stored + edit.cells.len() as u64) * (8 * spec.shape.len() + spec.dtype.size()) as u64,
        };
        let adds = self.adds;
        let apply = |edit: &Edit, old: Option<Content>| {
            let mut cells = batch.part(edit.cells.clone())?;
            if adds {
                add_stored(spec, &edit.origin, old.as_ref(), &mut cells)?;
            }
            edited(spec, &edit.origin, old, cells, clear.filter(|_| edit.cleared.is_some()))
        };
        for edits in batches(&edits, table.batch_bytes(), bytes) {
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

/// Adds to each of `cells`, which are in storage order, what the chunk holds there.
fn add_stored(spec: &TensorSpec, origin: &[u64], old: Option<&Content>, cells: &mut Cells) -> Result<()> {
    let size = spec.dtype.size();
    let rank = origin.len();
    let mut next = 0;
    let (coords, values) = cells.parts_mut();
    for (index, value) in values.chunks_exact_mut(size).enumerate() {
        let point = &coords[index * rank..][..rank];
        let stored = match old {
            None => None,
            Some(Content::Sparse(old)) => {
                next = old.partition_point(next, |other| other < point);
                (next < old.len() && old.point(next) == point).then(|| old.value(next))
            }
            Some(Content::Dense { extent, cells }) => {
                let inside = point.iter().zip(origin).map(|(at, low)| at - low).zip(extent);
                let index = inside.into_iter().try_fold(0, |index, (at, &len)| (at < len).then_some(index * len + at));
                index.map(|index| &cells[index as usize * size..][..size])
            }
        };
        spec.dtype.add(value, stored.unwrap_or(&spec.fill))?;
    }
    Ok(())
}

/// A chunk's content after clearing a selection and setting `cells`, which are in storage order.
fn edited(
    spec: &TensorSpec,
    origin: &[u64],
    old: Option<Content>,
    cells: Cells,
    clear: Option<&Selection>,
) -> Result<Content> {
    let size = spec.dtype.size();
    let fill = &spec.fill[..];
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
        old.map_or_else(|| Ok(fill.repeat(chunk.volume() as usize)), |old| old.into_dense(&chunk.extent, spec))?;
    let strides = c_strides(&chunk.extent, 1);
    let index_of = |point: &[u64]| {
        point.iter().zip(origin).zip(&strides).map(|((at, low), &stride)| (at - low) as usize * stride as usize).sum()
    };
    let apply = |set: &mut dyn FnMut(usize, Option<usize>)| {
        if let Some(clear) = clear {
            let lanes = lanes::between(clear, &chunk, 1, &vec![0; origin.len()]);
            lanes::walk(lanes, 0, 0, &mut |lane| lane.steps().for_each(|(index, _)| set(index, None)));
        }
        (0..cells.len()).for_each(|cell| set(index_of(cells.point(cell)), Some(cell)));
    };
    let value = |cell: Option<usize>| cell.map_or(fill, |cell| cells.value(cell));
    if spec.dtype.is_text() {
        let mut texts = Vec::from_iter(spec.dtype.split(&dense));
        apply(&mut |index, cell| texts[index] = value(cell));
        dense = texts.concat();
    } else {
        apply(&mut |index, cell| dense[index * size..][..size].copy_from_slice(value(cell)));
    }
    Ok(Content::Dense { extent: chunk.extent, cells: dense })
}

/// Cuts a CSF range that is too large into pieces of similar population. Each cut moves to the
/// nearby boundary of the outermost axis, so that a slice on that axis reads few rows.
fn split(cells: &Cells) -> Vec<Cells> {
    let mut pieces = Vec::new();
    let mut start = 0;
    while cells.len() > 2 * SPARSE_ROW_CELLS && cells.len() - start > 3 * SPARSE_ROW_CELLS / 2 {
        let ideal = start + SPARSE_ROW_CELLS;
        let slack = SPARSE_ROW_CELLS / 4;
        let shared = |cut: usize| cells.point(cut - 1).iter().zip(cells.point(cut)).take_while(|(a, b)| a == b).count();
        let cut = (ideal - slack..ideal + slack).min_by_key(|&cut| (shared(cut), cut.abs_diff(ideal))).unwrap_or(ideal);
        pieces.push(cells.slice(start..cut));
        start = cut;
    }
    pieces.push(cells.slice(start..cells.len()));
    pieces
}
