//! The cut stage for lists of cells: the cells are sorted, and each batch of them is divided among the chunks.
//!
//! Here a *chunk* is whatever one row holds: a dense chunk (FTSF), a sparse block (BSGS), or a sparse *range* (CSF),
//! which reaches from its origin to the next range's. *Storage order* is the layout's order of the axes, which differs
//! from the tensor's only for CSF. The cells come in a *spool*, a list of coordinates and values that overflows to
//! disk.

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
use crate::history::chunk_map::Entries;
use crate::history::entry::ChunkEntry;
use crate::stream::{batched, batches, joined, next_if};

/// How much of a stored chunk the selection to clear covers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Clearing {
    Nothing,
    Part,
    All,
}

/// What happens to one chunk.
struct ChunkEdit {
    origin: Vec<u64>,
    /// The cells of the batch that it gets.
    cells: Range<usize>,
    clearing: Clearing,
    /// How many cells it stores before the edit.
    stored: u64,
}

/// Where the new content of a chunk comes from.
enum Planned<'a> {
    /// The job applies this edit.
    Edit(&'a ChunkEdit),
    /// The job takes these cells, which are a part of a CSF range that has been edited already.
    Ready(Mutex<Option<Cells>>),
}

/// A stored chunk that the selection to clear touches.
struct ChunkToClear {
    origin: Vec<u64>,
    clearing: Clearing,
}

impl ChunkToClear {
    fn of(entry: ChunkEntry, clear: &Selection) -> Self {
        let clearing = if clear.covers(&entry.region()) { Clearing::All } else { Clearing::Part };
        ChunkToClear { origin: entry.origin, clearing }
    }
}

/// The origin of a chunk, and its part of a batch of cells.
type Group = (Vec<u64>, Range<usize>);

impl Editor<'_> {
    /// Resets the cells of `clear` to the fill value, and then sets the spooled cells. Returns how many of those were
    /// duplicates.
    pub(super) fn write_cells(&mut self, mut spool: Spool, clear: Option<&Selection>, rule: Duplicates) -> Result<u64> {
        let Encoder { table, spec, .. } = self.encoder;
        if let Some(clear) = clear {
            // The draft notes the box, so that conflicts are found in its chunks that have no row too.
            self.draft.cleared.push(clear.bounds());
        }
        let to_clear = clear.map(|clear| {
            let entries = self.draft.select(table, |region| clear.touches(region));
            entries.map(move |entry| entry.map(|entry| ChunkToClear::of(entry, clear)))
        });
        let mut to_clear = to_clear.into_iter().flatten().peekable();

        // Cells that the caller holds in the layout's order need neither a copy nor a sort.
        if let (Some(sorted_list), Some(block)) = (&spool.sorted_list, spec.layout.chunks())
            && sort::is_c_order(spec, &spool.ends)
        {
            self.edit_chunks(sorted_list.list, sorted_list.groups(block), to_clear, clear)?;
            return Ok(0);
        }

        // The last chunk of a batch may go on in the next one. Its cells are carried over, to write it only once.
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
            // A chunk that fills the whole batch with many cells is written now, so that the carry cannot keep growing.
            if let Some((_, cells)) = groups.pop_if(|(_, cells)| cells.start > 0 || cells.len() <= 2 * SPARSE_ROW_CELLS)
            {
                carried = batch.slice(cells);
            }

            let last_origin = groups.last().map(|(origin, _)| origin.clone());
            let is_reached = |chunk: &ChunkToClear| last_origin.as_ref().is_some_and(|last| chunk.origin <= *last);
            let reached = std::iter::from_fn(|| next_if(&mut to_clear, is_reached).transpose());
            let cells = Resolved { cells: &batch, texts: &texts, dtype: spec.dtype };
            self.edit_chunks(&cells, groups.into_iter().map(Ok), reached, clear)
        })?;

        let groups = self.groups(&carried)?;
        let cells = Resolved { cells: &carried, texts: &texts, dtype: spec.dtype };
        self.edit_chunks(&cells, groups.into_iter().map(Ok), to_clear, clear)?;
        Ok(duplicates)
    }

    /// Divides the sorted `batch` among the chunks that its cells fall into.
    fn groups(&self, batch: &Cells) -> Result<Vec<Group>> {
        const FEW: usize = 1024;
        let Encoder { table, spec, .. } = self.encoder;
        let Some(last) = batch.len().checked_sub(1).map(|last| batch.point(last).to_vec()) else {
            return Ok(Vec::new());
        };

        // The stored CSF ranges that the cells may fall into. For a few cells, each is looked up by itself.
        let ranges: Entries<'_> = match (&spec.layout, &self.draft.after) {
            (Layout::Csf(_), Some(entry)) if batch.len() <= FEW && self.draft.changes.is_empty() => {
                let points: Vec<Vec<u64>> = batch.iter().map(|(point, _)| point.to_vec()).collect();
                let floors = entry.map.floors(table, &points.iter().collect::<Vec<_>>())?;
                Box::new(floors.into_iter().flatten().map(Ok))
            }
            (Layout::Csf(_), _) => self.draft.span(table, &batch.point(0).to_vec(), &last)?,
            _ => Box::new(std::iter::empty()),
        };
        let mut ranges = ranges.peekable();

        let mut range_origin = vec![0; spec.shape.len()];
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
                    range_origin = passed.origin;
                }
                let next = ranges.peek().and_then(|next| next.as_ref().ok());
                let end = batch.partition_point(start, |point| next.is_none_or(|next| *point < next.origin[..]));
                (range_origin.clone(), end)
            };
            groups.push((origin, start..end));
            start = end;
        }
        Ok(groups)
    }

    /// Rewrites each chunk that gets cells of `batch`, is touched by `clear`, or both. `groups` and `to_clear` are
    /// sorted by origin.
    fn edit_chunks(
        &mut self,
        batch: &dyn CellList,
        groups: impl Iterator<Item = Result<Group>>,
        to_clear: impl Iterator<Item = Result<ChunkToClear>>,
        clear: Option<&Selection>,
    ) -> Result<()> {
        let edit_of = |group: Option<Group>, chunk: Option<ChunkToClear>| {
            let clearing = chunk.as_ref().map_or(Clearing::Nothing, |chunk| chunk.clearing);
            let (origin, cells) = group.or(chunk.map(|chunk| (chunk.origin, 0..0))).unwrap_or_default();
            ChunkEdit { origin, cells, clearing, stored: 0 }
        };
        let pairs = joined(groups, to_clear, |(origin, _), chunk| origin.cmp(&chunk.origin));
        let all_edits = pairs.map(|pair| pair.map(|(group, chunk)| edit_of(group, chunk)));
        for edits in batched(all_edits, self.encoder.table.batch_bytes(), |_| 0) {
            self.apply_edits(batch, edits?, clear)?;
        }
        Ok(())
    }

    /// Rewrites the chunks of `edits`, as many at a time as fit in memory.
    fn apply_edits(
        &mut self,
        batch: &dyn CellList,
        mut edits: Vec<ChunkEdit>,
        clear: Option<&Selection>,
    ) -> Result<()> {
        let Encoder { table, spec, .. } = self.encoder;
        let states = self.draft.look_up(table, &edits.iter().map(|edit| &edit.origin).collect::<Vec<_>>())?;
        for (edit, state) in edits.iter_mut().zip(states) {
            edit.stored = state.after.map_or(0, |entry| entry.cell_count());
        }

        let bytes = |edit: &ChunkEdit| match &spec.layout {
            Layout::Ftsf(chunks) => Region::of_chunk(&edit.origin, chunks, &spec.shape).volume() * spec.cell_bytes(),
            _ => (edit.stored + edit.cells.len() as u64) * (8 * spec.shape.len() + spec.dtype.size()) as u64,
        };
        let adds_to_stored = self.adds_to_stored;
        let apply = |edit: &ChunkEdit, old: Option<Content>| -> Result<Content> {
            let mut cells = batch.part(edit.cells.clone())?;
            if adds_to_stored {
                add_stored(spec, &edit.origin, old.as_ref(), &mut cells)?;
            }
            edited(spec, &edit.origin, old, cells, clear.filter(|_| edit.clearing != Clearing::Nothing))
        };

        for edits in batches(&edits, table.batch_bytes(), bytes) {
            let mut jobs = Vec::with_capacity(edits.len());
            let mut plans = Vec::with_capacity(edits.len());
            for (origin, plan) in self.plan_chunks(edits, &apply)? {
                let needs_old = matches!(&plan, Planned::Edit(edit) if edit.clearing != Clearing::All);
                jobs.push(Job { origin, needs_old });
                plans.push(plan);
            }
            let make = |index: usize, old| match &plans[index] {
                Planned::Edit(edit) => apply(edit, old),
                Planned::Ready(cells) => {
                    Ok(cells.lock().take().map_or_else(|| Editor::empty_content(spec), Content::Sparse))
                }
            };
            self.rewrite(&jobs, make, || Ok(()))?;
        }
        Ok(())
    }

    /// The chunks that `edits` result in, by origin. A CSF range that may outgrow its row is edited here, with `apply`,
    /// and split into several. Every other edit is left to its job.
    fn plan_chunks<'e>(
        &mut self,
        edits: &'e [ChunkEdit],
        apply: &impl Fn(&ChunkEdit, Option<Content>) -> Result<Content>,
    ) -> Result<BTreeMap<Vec<u64>, Planned<'e>>> {
        let Encoder { table, spec, .. } = self.encoder;
        let may_split = |edit: &&ChunkEdit| {
            let kept = if edit.clearing == Clearing::All { 0 } else { edit.stored as usize };
            matches!(spec.layout, Layout::Csf(_)) && kept + edit.cells.len() > 2 * SPARSE_ROW_CELLS
        };
        let (large, small): (Vec<&ChunkEdit>, Vec<&ChunkEdit>) = edits.iter().partition(may_split);
        let mut plans: BTreeMap<Vec<u64>, Planned<'e>> =
            small.into_iter().map(|edit| (edit.origin.clone(), Planned::Edit(edit))).collect();

        let states = self.draft.look_up(table, &large.iter().map(|edit| &edit.origin).collect::<Vec<_>>())?;
        let old_entries: Vec<_> = states
            .iter()
            .zip(&large)
            .map(|(state, edit)| state.after.as_deref().filter(|_| edit.clearing != Clearing::All))
            .collect();
        let to_read: Vec<_> = old_entries.iter().flatten().copied().collect();
        let mut contents = self.with_reader(&to_read, |reader| reader.contents(&to_read))?.into_iter();

        for (edit, old_entry) in large.into_iter().zip(old_entries) {
            let old = if old_entry.is_some() { contents.next() } else { None };
            let content = apply(edit, old)?;
            for (index, part) in split(content.as_sparse()?).into_iter().enumerate() {
                let origin = if index == 0 { edit.origin.clone() } else { part.point(0).to_vec() };
                plans.insert(origin, Planned::Ready(Mutex::new(Some(part))));
            }
        }
        Ok(plans)
    }
}

/// Adds the value that the chunk stores at each of `cells` to that cell's value. `cells` is in storage order.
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
    match &spec.layout {
        Layout::Ftsf(chunks) => edited_dense(spec, Region::of_chunk(origin, chunks, &spec.shape), old, &cells, clear),
        _ => edited_sparse(spec, old, cells, clear).map(Content::Sparse),
    }
}

/// [`edited`] for a block or a range, which stores no cell that has the fill value.
fn edited_sparse(spec: &TensorSpec, old: Option<Content>, cells: Cells, clear: Option<&Selection>) -> Result<Cells> {
    let fill = &spec.fill[..];
    let order = spec.storage_order();
    let is_cleared = |point: &[u64]| {
        clear.is_some_and(|clear| order.iter().zip(point).all(|(&axis, &at)| clear.axes()[axis].contains(at)))
    };
    Ok(match old {
        None if !kernels::contains(cells.values(), fill) => cells,
        None => cells.filter(|_, value| value != fill),
        Some(old) if clear.is_none() => old.as_sparse()?.overlaid(&cells, fill),
        Some(old) => old.as_sparse()?.filter(|point, _| !is_cleared(point)).overlaid(&cells, fill),
    })
}

/// [`edited`] for a dense chunk.
fn edited_dense(
    spec: &TensorSpec,
    chunk: Region,
    old: Option<Content>,
    cells: &Cells,
    clear: Option<&Selection>,
) -> Result<Content> {
    let size = spec.dtype.size();
    let fill = &spec.fill[..];
    let origin = &chunk.origin[..];
    let mut dense = match old {
        Some(old) => old.into_dense(&chunk.extent, spec)?,
        None => fill.repeat(chunk.volume() as usize),
    };

    let strides = c_strides(&chunk.extent, 1);
    let index_of = |point: &[u64]| {
        point.iter().zip(origin).zip(&strides).map(|((at, low), &stride)| (at - low) as usize * stride as usize).sum()
    };
    // Calls `set` with the index of each changed cell in the chunk, and its index in `cells` or `None` for fill.
    let for_each_change = |set: &mut dyn FnMut(usize, Option<usize>)| {
        if let Some(clear) = clear {
            let lanes = lanes::between(clear, &chunk, 1, &vec![0; origin.len()]);
            lanes::walk(lanes, 0, 0, &mut |lane| lane.steps().for_each(|(index, _)| set(index, None)));
        }
        for cell in 0..cells.len() {
            set(index_of(cells.point(cell)), Some(cell));
        }
    };
    let value = |cell: Option<usize>| cell.map_or(fill, |cell| cells.value(cell));

    if spec.dtype.is_text() {
        let mut texts = Vec::from_iter(spec.dtype.split(&dense));
        for_each_change(&mut |index, cell| texts[index] = value(cell));
        dense = texts.concat();
    } else {
        for_each_change(&mut |index, cell| dense[index * size..][..size].copy_from_slice(value(cell)));
    }
    Ok(Content::Dense { extent: chunk.extent, cells: dense })
}

/// Cuts a CSF range that is too large into parts of similar population. Each cut moves to the
/// nearby boundary of the outermost axis, so that a slice on that axis reads few rows.
fn split(cells: &Cells) -> Vec<Cells> {
    let mut parts = Vec::new();
    let mut start = 0;
    while cells.len() > 2 * SPARSE_ROW_CELLS && cells.len() - start > 3 * SPARSE_ROW_CELLS / 2 {
        let ideal = start + SPARSE_ROW_CELLS;
        let slack = SPARSE_ROW_CELLS / 4;
        // How many leading coordinates the cells on the two sides of a cut have in common.
        let shared = |cut: usize| cells.point(cut - 1).iter().zip(cells.point(cut)).take_while(|(a, b)| a == b).count();
        let cut = (ideal - slack..ideal + slack).min_by_key(|&cut| (shared(cut), cut.abs_diff(ideal))).unwrap_or(ideal);
        parts.push(cells.slice(start..cut));
        start = cut;
    }
    parts.push(cells.slice(start..cells.len()));
    parts
}
