//! Dropping and reordering the *steps* of an axis, where a step is one index along it. Inserting a step is an append
//! followed by a reordering.
//!
//! A *draft* holds the transaction's changes to one tensor. A linked chunk refers to cells in files outside the lake.
//! It lists *pieces*: boxes of the chunk, each with the place of its cells.

use std::ops::Range;

use ndlake_array::{Array, Cells, Piece, Region, Result, Selection, fail};
use parking_lot::Mutex;

use super::encode::Job;
use super::link::{Relinked, relative_to};
use super::transaction::Transaction;
use crate::chunk::spec::TensorSpec;
use crate::delta::features::{MOVED_CHUNKS, OFFSET_CHUNKS};
use crate::history::chunk_map::Offset;
use crate::history::draft::Change;
use crate::read::chunk_info::Chunk;
use crate::stream::counted;

/// Consecutive steps that move together.
struct Run {
    /// Where they are in the old tensor.
    from: Range<u64>,
    /// Where the first of them goes.
    to: u64,
}

impl Run {
    fn count(&self) -> u64 {
        self.from.end - self.from.start
    }

    /// Where the steps are in the new tensor.
    fn target(&self) -> Range<u64> {
        self.to..self.to + self.count()
    }

    /// Where one of the old steps goes.
    fn new_index(&self, step: u64) -> u64 {
        self.to + step - self.from.start
    }
}

/// The plan for one call of [`Transaction::keep_steps`].
struct Move<'a> {
    name: &'a str,
    /// The name of a temporary draft that keeps the tensor as it was, for reading while the tensor is overwritten.
    /// It begins with a slash, as no tensor's name does.
    frozen: String,
    old: TensorSpec,
    new: TensorSpec,
    axis: usize,
    /// In their new order. None is empty, and none continues the one before it.
    runs: Vec<Run>,
}

impl<'a> Move<'a> {
    fn plan(name: &'a str, old: TensorSpec, axis: usize, steps: &[Range<u64>]) -> Result<Self> {
        let mut sorted = Vec::from_iter(steps.iter().filter(|run| !run.is_empty()));
        sorted.sort_by_key(|run| run.start);
        if old.shape.get(axis).is_none_or(|&len| sorted.last().is_some_and(|last| last.end > len))
            || sorted.windows(2).any(|pair| pair[0].end > pair[1].start)
        {
            fail!(OutOfRange, "tensor {name:?}: the steps must be distinct ones of axis {axis} of {:?}", old.shape);
        }

        let mut runs = Vec::<Run>::new();
        let mut new_length = 0;
        for range in steps.iter().filter(|range| !range.is_empty()) {
            match runs.last_mut().filter(|last| last.from.end == range.start) {
                Some(last) => last.from.end = range.end,
                None => runs.push(Run { from: range.clone(), to: new_length }),
            }
            new_length += range.end - range.start;
        }
        let mut new = old.clone();
        new.shape[axis] = new_length;
        Ok(Move { name, frozen: format!("/{name}"), old, new, axis, runs })
    }

    /// The parts of the runs that land in the new `steps`.
    fn landing_in(&self, steps: Range<u64>) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.target().end <= steps.start);
        self.runs[first..].iter().take_while(move |run| run.to < steps.end).map(move |run| {
            let low = steps.start.max(run.to);
            let high = steps.end.min(run.target().end);
            Run { from: run.from.start + low - run.to..run.from.start + high - run.to, to: low }
        })
    }

    /// `region` with these steps in place of its own.
    fn with_steps(&self, mut region: Region, steps: Range<u64>) -> Region {
        region.origin[self.axis] = steps.start;
        region.extent[self.axis] = steps.end - steps.start;
        region
    }

    /// All cells of these steps in a tensor of this shape.
    fn band(&self, shape: &[u64], steps: Range<u64>) -> Selection {
        Selection::of_region(&self.with_steps(Region::whole(shape), steps))
    }

    /// The number of steps before the only run, if they are whole chunks.
    fn chunks_dropped(&self) -> Option<u64> {
        let ([run], Some(chunks)) = (&self.runs[..], self.old.layout.chunks()) else { return None };
        run.from.start.is_multiple_of(chunks[self.axis]).then_some(run.from.start)
    }

    /// How many leading steps stay where they are.
    fn unmoved(&self) -> u64 {
        self.runs.first().filter(|run| run.from.start == 0).map_or(0, |run| run.from.end)
    }
}

impl Transaction {
    /// Keeps only these ranges of indices along `axis`, in the order given, and drops the rest. No index may be in two
    /// ranges. For example, `&[5..8, 0..2]` leaves an axis of length 5 that holds the old indices 5, 6, 7, 0 and 1.
    ///
    /// If the lake's [features](crate::Lake::features) allow it, dropping whole chunks or blocks from the start costs
    /// nothing for those that stay, and a dense chunk that moves by a whole number of chunks is not rewritten. All other
    /// cells that move are stored anew.
    pub fn keep_steps(&mut self, name: &str, axis: usize, steps: &[Range<u64>]) -> Result<()> {
        let plan = Move::plan(name, self.spec(name)?, axis, steps)?;
        if plan.unmoved() == plan.new.shape[axis] {
            return self.resize(name, &plan.new.shape);
        }

        self.as_one(|tx| {
            tx.share_rows(name);
            tx.note_steps(name, axis, &Vec::from_iter(plan.runs.iter().map(|run| run.from.clone())))?;

            let draft = tx.draft(name)?;
            draft.exclusive = true;
            let frozen = draft.clone();
            if let Some(dropped) = plan.chunks_dropped().filter(|_| tx.features.contains(OFFSET_CHUNKS)) {
                return tx.drop_first_chunks(&plan, dropped);
            }
            tx.drafts.insert(plan.frozen.clone(), frozen);
            let moved = tx.carry_out(&plan);
            tx.drafts.remove(&plan.frozen);
            moved
        })
    }

    /// Drops the first steps by raising the tensor's offset, so that the other chunks keep their keys.
    fn drop_first_chunks(&mut self, plan: &Move<'_>, steps: u64) -> Result<()> {
        let mut dropped = Offset(vec![0; plan.old.shape.len()]);
        dropped.0[plan.axis] = steps;
        self.change_spec(plan.name, |spec| {
            spec.offset = spec.key(&dropped.0);
            spec.shape[plan.axis] -= steps;
        })?;
        self.draft(plan.name)?.shift_changes(&dropped)?;
        self.set_shape(plan.name, &plan.new.shape)
    }

    fn carry_out(&mut self, plan: &Move<'_>) -> Result<()> {
        self.set_shape(plan.name, &plan.new.shape)?;
        if plan.old.layout.is_sparse() { self.move_cells(plan) } else { self.move_chunks(plan) }
    }

    /// Moves the steps of a sparse tensor, by rewriting every cell behind the unmoved steps.
    fn move_cells(&mut self, plan: &Move<'_>) -> Result<()> {
        let old = &plan.old;
        let axis = plan.axis;
        let first = plan.unmoved();
        let mut runs = Vec::from_iter(plan.runs.iter().filter(|run| run.to >= first));
        runs.sort_by_key(|run| run.from.start);

        let spool = Mutex::new(self.empty_spool(old.dtype, old.shape.len()));
        let rest = plan.band(&old.shape, first..old.shape[axis]);
        self.visit(&plan.frozen, &rest, |_, chunk| {
            let Chunk::Sparse(cells) = chunk else { fail!(Damaged, "a row does not fit its tensor") };
            let mut moved = Cells::new(old.dtype, old.shape.len());
            for (point, value) in cells.iter() {
                let run = runs.get(runs.partition_point(|run| run.from.end <= point[axis]));
                if let Some(run) = run.filter(|run| run.from.contains(&point[axis])) {
                    let mut point = point.to_vec();
                    point[axis] = run.new_index(point[axis]);
                    moved.push(&point, value);
                }
            }
            spool.lock().push(&moved)
        })?;

        let replaced = plan.band(&plan.new.shape, first..plan.new.shape[axis]);
        self.put_cells(plan.name, spool.into_inner(), Some(&replaced))
    }

    /// Moves the steps of a dense tensor: whole chunks where a run lines up with the grid, and otherwise their cells.
    fn move_chunks(&mut self, plan: &Move<'_>) -> Result<()> {
        let chunk_length = plan.old.grid()[plan.axis];
        let old_end = plan.old.shape[plan.axis];
        let end = plan.new.shape[plan.axis];
        let mut start = plan.unmoved() / chunk_length * chunk_length;
        while start < end {
            let Some(run) = plan.landing_in(start..end).next() else { break };
            let first = run.from.start;
            // A last chunk that is cut short can move too, if it stays the last.
            let is_last = run.from.end == old_end && start + run.count() == end;
            let count = if is_last { end - start } else { run.count() / chunk_length * chunk_length };
            if count > 0 && first.is_multiple_of(chunk_length) && self.features.contains(MOVED_CHUNKS) {
                self.move_entries(plan, &Run { from: first..first + count, to: start })?;
                start += count;
            } else {
                let stop = (start + count.max(chunk_length)).min(end);
                self.copy_steps(plan, start..stop)?;
                start = stop;
            }
        }
        Ok(())
    }

    /// Moves a run of whole chunks by listing their rows at the new place. No cell is read or written.
    fn move_entries(&mut self, plan: &Move<'_>, run: &Run) -> Result<()> {
        if run.from.start == run.to {
            return Ok(());
        }
        let source = plan.band(&plan.old.shape, run.from.clone());
        self.clear(plan.name, &plan.band(&plan.new.shape, run.target()))?;

        let Some(frozen) = self.drafts.get(&plan.frozen).cloned() else { return Ok(()) };
        self.edit(plan.name, |editor| {
            let table = editor.encoder.table;
            for batch in counted(frozen.select(table, |region| source.touches(region)), 1024) {
                let batch = batch?;
                let olds = frozen.changes.get_many(&Vec::from_iter(batch.iter().map(|entry| &entry.origin)))?;
                let moved = Vec::from_iter(batch.into_iter().map(|entry| {
                    let mut origin = entry.origin.clone();
                    origin[plan.axis] = run.new_index(origin[plan.axis]);
                    entry.moved_to(origin)
                }));
                let states = editor.draft.look_up(table, &Vec::from_iter(moved.iter().map(|entry| &entry.origin)))?;

                for ((entry, old), Change { before, .. }) in moved.into_iter().zip(olds).zip(states) {
                    // `base_bytes` limits the size of a delta's bases: if maintenance makes them larger, the commit
                    // stores the chunk again. A committed row needs no limit, because maintenance keeps its chain
                    // within the bounds.
                    let base_bytes = old.filter(|old| old.staged().is_some()).map_or(u64::MAX, |old| old.base_bytes);
                    editor.packer.lock().features.insert(MOVED_CHUNKS.to_owned());
                    let origin = entry.origin.clone();
                    editor.draft.changes.insert(origin, Change { before, after: Some(entry.into()), base_bytes })?;
                }
            }
            Ok(())
        })
    }

    /// Stores or links the chunks of the new `steps` anew.
    fn copy_steps(&mut self, plan: &Move<'_>, steps: Range<u64>) -> Result<()> {
        let spec = &plan.new;
        let band = plan.band(&plan.new.shape, steps);
        for slab in band.slabs(&spec.grid(), self.lake.table.batch_bytes() / 2 / spec.cell_bytes()) {
            let unlinked = self.move_links(plan, &band.within(&slab).bounds())?;
            self.copy_boxes(plan, unlinked)?;
        }
        Ok(())
    }

    /// Links those chunks of the new box `slab` whose cells were all linked before. Returns the boxes that remain to be
    /// copied.
    fn move_links(&mut self, plan: &Move<'_>, slab: &Region) -> Result<Vec<Region>> {
        let spec = &plan.new;
        let axis = plan.axis;
        let mut steps_done = 0;
        let mut source = Relinked { dtype: spec.dtype, shape: slab.extent.clone(), chunks: Vec::new() };
        for run in plan.landing_in(slab.origin[axis]..slab.end(axis)) {
            let part = plan.with_steps(slab.clone(), run.from);
            let (entries, pieces) = self.edit(&plan.frozen, |editor| {
                let entries = editor.draft.select(editor.encoder.table, |region| region.overlaps(&part));
                let entries = entries.collect::<Result<Vec<_>>>()?;
                let pieces = editor.pieces_of(&Vec::from_iter(entries.iter().map(Some)))?;
                Ok((entries, pieces))
            })?;

            // From the coordinates of the old tensor to those of the new slab.
            let in_slab = |region: Region| {
                let mut region = relative_to(region, &part.origin);
                region.origin[axis] += steps_done;
                region
            };
            for (entry, pieces) in entries.iter().zip(pieces) {
                let moved = |mut piece: Piece| {
                    piece.region = piece.region.shifted(&entry.origin);
                    piece = piece.cropped(&part, spec.dtype.size())?;
                    piece.region = in_slab(piece.region);
                    Some(piece)
                };
                let pieces = pieces.map(|pieces| pieces.into_iter().filter_map(moved).collect());
                source.chunks.push((in_slab(entry.region().intersection(&part)), pieces));
            }
            steps_done += part.extent[axis];
        }

        if source.chunks.iter().all(|(_, pieces)| pieces.is_none()) {
            return Ok(vec![slab.clone()]);
        }
        let jobs =
            Selection::of_region(slab).grid(&spec.grid()).map(|origin| Job { origin, needs_old: false }).collect();
        let rest = self.edit(plan.name, |editor| editor.link(jobs, slab, &source))?;
        Ok(rest.iter().map(|job| Region::of_chunk(&job.origin, &spec.grid(), &spec.shape)).collect())
    }

    /// Fills these boxes of the new tensor with cells read from the old one.
    fn copy_boxes(&mut self, plan: &Move<'_>, slabs: Vec<Region>) -> Result<()> {
        let spec = &plan.new;
        let axis = plan.axis;
        for slab in slabs {
            let mut parts = Vec::new();
            for run in plan.landing_in(slab.origin[axis]..slab.end(axis)) {
                let part = plan.with_steps(slab.clone(), run.from);
                let cells_per_turn = part.extent[axis..].iter().product::<u64>() as usize;
                parts.push((self.read(&plan.frozen, &part)?, cells_per_turn));
            }

            // Each part in turn gives its cells for one index of the axes before `axis`.
            let mut cells = Vec::with_capacity(parts.iter().map(|(bytes, _)| bytes.len()).sum());
            let mut rests = Vec::from_iter(parts.iter().map(|(bytes, count)| (&bytes[..], *count)));
            for _ in 0..slab.extent[..axis].iter().product() {
                for (rest, count) in &mut rests {
                    let size = if spec.dtype.is_text() {
                        spec.dtype.split(rest).take(*count).map(<[u8]>::len).sum()
                    } else {
                        *count * spec.dtype.size()
                    };
                    cells.extend(rest.split_off(..size).unwrap_or_default());
                }
            }
            self.assign(plan.name, &Selection::of_region(&slab), &Array::new(spec.dtype, &slab.extent, cells)?)?;
        }
        Ok(())
    }
}
