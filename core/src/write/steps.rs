//! Moving the steps of an axis, which is how steps are dropped, inserted and reordered.

use std::ops::Range;

use ndlake_array::{Array, Cells, Piece, Region, Result, Selection, fail};
use parking_lot::Mutex;

use super::encode::Job;
use super::link::Relinked;
use super::spool::Spool;
use super::transaction::Transaction;
use crate::chunk::spec::TensorSpec;
use crate::delta::features::MOVED_CHUNKS;
use crate::history::draft::{Change, Draft};
use crate::history::entry::ChunkEntry;
use crate::read::chunk_info::Chunk;
use crate::stream::counted;

/// Old steps, and where the first of them goes.
type Run = (Range<u64>, u64);

/// One call of [`Transaction::keep_steps`].
struct Move<'a> {
    name: &'a str,
    /// The name of a draft that stays as the tensor was.
    frozen: String,
    old: TensorSpec,
    new: TensorSpec,
    axis: usize,
    runs: Vec<Run>,
}

impl Move<'_> {
    /// The parts of the runs that land in `steps`.
    fn landing_in(&self, steps: Range<u64>) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|(from, to)| to + (from.end - from.start) <= steps.start);
        self.runs[first..].iter().take_while(move |run| run.1 < steps.end).map(move |(from, to)| {
            let low = steps.start.max(*to);
            let high = steps.end.min(to + from.end - from.start);
            (from.start + low - to..from.start + high - to, low)
        })
    }

    fn band(&self, shape: &[u64], steps: Range<u64>) -> Region {
        let mut region = Region::whole(shape);
        (region.origin[self.axis], region.extent[self.axis]) = (steps.start, steps.end - steps.start);
        region
    }

    /// How many leading steps stay where they are.
    fn unmoved(&self) -> u64 {
        self.runs.first().filter(|run| run.0.start == 0).map_or(0, |run| run.0.end)
    }
}

impl Transaction {
    /// Makes `axis` consist of these runs of its steps, in this order. No step may be in two of them.
    ///
    /// Dense chunks that move by a whole number of chunks keep their rows. All others that move are stored anew.
    pub fn keep_steps(&mut self, name: &str, axis: usize, steps: &[Range<u64>]) -> Result<()> {
        let old = self.spec(name)?;
        let mut sorted = Vec::from_iter(steps.iter().filter(|run| !run.is_empty()));
        sorted.sort_by_key(|run| run.start);
        if old.shape.get(axis).is_none_or(|&len| sorted.last().is_some_and(|last| last.end > len))
            || sorted.windows(2).any(|pair| pair[0].end > pair[1].start)
        {
            fail!(OutOfRange, "tensor {name:?}: the steps must be distinct ones of axis {axis} of {:?}", old.shape);
        }
        let (mut new, mut runs) = (old.clone(), Vec::<Run>::new());
        new.shape[axis] = 0;
        for run in steps.iter().filter(|run| !run.is_empty()) {
            match runs.last_mut().filter(|last| last.0.end == run.start) {
                Some(last) => last.0.end = run.end,
                None => runs.push((run.clone(), new.shape[axis])),
            }
            new.shape[axis] += run.end - run.start;
        }
        let plan = Move { name, frozen: format!("/{name}"), old, new, axis, runs };
        if plan.unmoved() == plan.new.shape[axis] {
            return self.resize(name, &plan.new.shape);
        }
        self.as_one(|tx| {
            tx.share_rows();
            tx.note_steps(name, axis, &Vec::from_iter(plan.runs.iter().map(|run| run.0.clone())))?;
            let draft = tx.draft(name)?;
            draft.exclusive = true;
            let frozen = draft.clone();
            tx.drafts.insert(plan.frozen.clone(), frozen);
            let moved = tx.set_shape(name, &plan.new.shape).and_then(|()| match plan.old.layout.is_sparse() {
                true => tx.move_cells(&plan),
                false => tx.move_chunks(&plan),
            });
            tx.drafts.remove(&plan.frozen);
            moved
        })
    }

    fn move_cells(&mut self, plan: &Move<'_>) -> Result<()> {
        let old = &plan.old;
        let axis = plan.axis;
        let first = plan.unmoved();
        let mut runs = Vec::from_iter(plan.runs.iter().filter(|run| run.1 >= first));
        runs.sort_by_key(|run| run.0.start);
        let spool = Mutex::new(Spool::new(old.dtype, old.shape.len(), self.lake.table.options.memory_budget));
        let rest = Selection::of_region(&plan.band(&old.shape, first..old.shape[axis]));
        self.visit(&plan.frozen, &rest, |_, chunk| {
            let (Chunk::Sparse(cells), mut moved) = (chunk, Cells::new(old.dtype, old.shape.len())) else {
                fail!(Damaged, "a row does not fit its tensor")
            };
            for (point, value) in cells.iter() {
                let run = runs.get(runs.partition_point(|run| run.0.end <= point[axis]));
                if let Some((from, to)) = run.filter(|run| run.0.contains(&point[axis])) {
                    let mut point = point.to_vec();
                    point[axis] = to + point[axis] - from.start;
                    moved.push(&point, value);
                }
            }
            spool.lock().push(&moved)
        })?;
        let replaced = Selection::of_region(&plan.band(&plan.new.shape, first..plan.new.shape[axis]));
        self.put_cells(plan.name, spool.into_inner(), Some(&replaced))
    }

    fn move_chunks(&mut self, plan: &Move<'_>) -> Result<()> {
        let length = plan.old.grid()[plan.axis];
        let [old_end, end] = [&plan.old, &plan.new].map(|spec| spec.shape[plan.axis]);
        let mut start = plan.unmoved() / length * length;
        while start < end {
            let Some((from, _)) = plan.landing_in(start..end).next() else { break };
            // A last chunk that is cut short can move too, if it stays the last.
            let is_last = from.end == old_end && start + from.end - from.start == end;
            let count = if is_last { end - start } else { (from.end - from.start) / length * length };
            if count > 0 && from.start.is_multiple_of(length) && self.features.contains(MOVED_CHUNKS) {
                self.move_entries(plan, &(from.start..from.start + count, start))?;
                start += count;
            } else {
                let stop = (start + count.max(length)).min(end);
                self.copy_steps(plan, start..stop)?;
                start = stop;
            }
        }
        Ok(())
    }

    /// Lists the rows of whole chunks at another place.
    fn move_entries(&mut self, plan: &Move<'_>, (from, to): &Run) -> Result<()> {
        if from.start == *to {
            return Ok(());
        }
        let source = Selection::of_region(&plan.band(&plan.old.shape, from.clone()));
        self.clear(plan.name, &Selection::of_region(&plan.band(&plan.new.shape, *to..to + from.end - from.start)))?;
        let Some(frozen): Option<Draft> = self.drafts.get(&plan.frozen).cloned() else { return Ok(()) };
        self.edit(plan.name, |editor| {
            let table = editor.encoder.table;
            for batch in counted(frozen.select(table, |region| source.touches(region)), 1024) {
                let batch = batch?;
                let olds = frozen.changes.get_many(&Vec::from_iter(batch.iter().map(|entry| &entry.origin)))?;
                let moved = Vec::from_iter(batch.into_iter().map(|entry: ChunkEntry| {
                    let mut origin = entry.origin.clone();
                    origin[plan.axis] = to + origin[plan.axis] - from.start;
                    entry.moved_to(origin)
                }));
                let states = editor.draft.look_up(table, &Vec::from_iter(moved.iter().map(|entry| &entry.origin)))?;
                for ((entry, old), Change { before, .. }) in moved.into_iter().zip(olds).zip(states) {
                    // Maintenance keeps a committed row's chain within the bounds.
                    let base_bytes = old.filter(|old| old.staged().is_some()).map_or(u64::MAX, |old| old.base_bytes);
                    editor.packer.lock().features.insert(MOVED_CHUNKS.to_owned());
                    editor
                        .draft
                        .changes
                        .insert(entry.origin.clone(), Change { before, after: Some(entry.into()), base_bytes })?;
                }
            }
            Ok(())
        })
    }

    /// Stores or links the chunks of the new `steps` anew.
    fn copy_steps(&mut self, plan: &Move<'_>, steps: Range<u64>) -> Result<()> {
        let spec = &plan.new;
        let band = Selection::of_region(&plan.band(&plan.new.shape, steps));
        for slab in band.slabs(&spec.grid(), self.lake.table.batch_bytes() / 2 / spec.cell_bytes()) {
            let unlinked = self.move_links(plan, &band.within(&slab).bounds())?;
            self.copy_boxes(plan, unlinked)?;
        }
        Ok(())
    }

    /// Links those chunks of a new box whose cells were all linked, and returns the rest of it.
    fn move_links(&mut self, plan: &Move<'_>, slab: &Region) -> Result<Vec<Region>> {
        let spec = &plan.new;
        let axis = plan.axis;
        let mut landed = 0;
        let mut source = Relinked { dtype: spec.dtype, shape: slab.extent.clone(), chunks: Vec::new() };
        for (from, _) in plan.landing_in(slab.origin[axis]..slab.end(axis)) {
            let mut part = slab.clone();
            (part.origin[axis], part.extent[axis]) = (from.start, from.end - from.start);
            let (entries, pieces) = self.edit(&plan.frozen, |editor| {
                let entries = editor.draft.select(editor.encoder.table, |region| region.overlaps(&part));
                let entries = entries.collect::<Result<Vec<_>>>()?;
                editor.pieces_of(&Vec::from_iter(entries.iter().map(Some))).map(|pieces| (entries, pieces))
            })?;
            let in_slab = |mut region: Region| {
                region.origin.iter_mut().zip(&part.origin).for_each(|(at, low)| *at -= low);
                region.origin[axis] += landed;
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
            landed += part.extent[axis];
        }
        if source.chunks.iter().all(|(_, pieces)| pieces.is_none()) {
            return Ok(vec![slab.clone()]);
        }
        let jobs =
            Selection::of_region(slab).grid(&spec.grid()).map(|origin| Job { origin, needs_old: false }).collect();
        let rest = self.edit(plan.name, |editor| editor.link(jobs, slab, &source))?;
        Ok(rest.iter().map(|job| Region::of_chunk(&job.origin, &spec.grid(), &spec.shape)).collect())
    }

    fn copy_boxes(&mut self, plan: &Move<'_>, slabs: Vec<Region>) -> Result<()> {
        let spec = &plan.new;
        let axis = plan.axis;
        for slab in slabs {
            let mut parts = Vec::new();
            for (from, _) in plan.landing_in(slab.origin[axis]..slab.end(axis)) {
                let mut part = slab.clone();
                (part.origin[axis], part.extent[axis]) = (from.start, from.end - from.start);
                parts.push((self.read(&plan.frozen, &part)?, part.extent[axis..].iter().product::<u64>() as usize));
            }
            // Each part in turn gives its cells for one index of the axes before `axis`.
            let mut cells = Vec::with_capacity(parts.iter().map(|part| part.0.len()).sum());
            let mut rests = Vec::from_iter(parts.iter().map(|(bytes, count)| (&bytes[..], *count)));
            for _ in 0..slab.extent[..axis].iter().product() {
                for (rest, count) in &mut rests {
                    let size = match spec.dtype.is_text() {
                        true => spec.dtype.split(rest).take(*count).map(<[u8]>::len).sum(),
                        false => *count * spec.dtype.size(),
                    };
                    cells.extend(rest.split_off(..size).unwrap_or_default());
                }
            }
            self.assign(plan.name, &Selection::of_region(&slab), &Array::new(spec.dtype, &slab.extent, cells)?)?;
        }
        Ok(())
    }
}
