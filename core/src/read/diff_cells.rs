//! Finds the cells that differ between two tensors.
//!
//! Two versions of one tensor have chunks that pair up, and only the pairs whose hashes differ are read. Other dense
//! tensors are compared slab by slab, and other sparse ones by looking up each chunk's cells in the other tensor. A
//! slab is a box of cells that fits in memory.

use std::collections::HashMap;

use ndlake_array::lanes::conform;
use ndlake_array::{Cells, DenseSource, Region, Result, Selection, fail};
use parking_lot::Mutex;

use super::chunk_info::{Chunk, ChunkInfo};
use super::plan::BATCH;
use super::regroup::{Regrouped, slab_of};
use super::tensor::Tensor;
use crate::chunk::spec::Layout;
use crate::history::entry::same_cells;
use crate::stream::{batched, counted, filtered};

/// Some cells whose bits differ between two tensors.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Difference {
    /// The coordinates of the cells, and their old values.
    pub old: Cells,
    /// The new values, in the same order.
    pub new: Vec<u8>,
}

impl Difference {
    fn push(&mut self, point: &[u64], old: &[u8], new: &[u8]) {
        self.old.push(point, old);
        self.new.extend_from_slice(new);
    }
}

type Sink<'a> = &'a mut dyn FnMut(Difference) -> Result<()>;

/// The old and the new chunk at one origin, where each is stored.
type ChunkPair = [Option<ChunkInfo>; 2];

/// Which of the two compared tensors a chunk belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Old,
    New,
}

impl Tensor {
    /// Fails unless the two tensors can be compared cell by cell.
    pub(super) fn check_comparable(&self, new: &Tensor) -> Result<()> {
        let is_sparse = self.spec.layout.is_sparse() || new.spec.layout.is_sparse();
        if self.dtype() != new.dtype()
            || self.shape().len() != new.shape().len()
            || (is_sparse && self.spec.fill != new.spec.fill)
        {
            fail!(
                Invalid,
                "{:?} has another dtype, rank or fill value at version {} than at {}, so its cells cannot be compared",
                self.name(),
                new.version(),
                self.version()
            );
        }
        Ok(())
    }

    /// How many chunks or rows differ in `new`; `None` if the two tensors' chunks do not pair up. It reads
    /// metadata only.
    pub fn changed_chunks(&self, new: &Tensor) -> Result<Option<u64>> {
        if !self.shares_rows_with(new) {
            return Ok(None);
        }
        let mut count = 0;
        for pair in self.changed_pairs(new) {
            pair?;
            count += 1;
        }
        Ok(Some(count))
    }

    /// The boxes of the old and the new chunks that differ in `new`; `None` if the two tensors' chunks do not pair up. It
    /// reads metadata only.
    pub fn changed_regions(&self, new: &Tensor) -> Result<Option<Vec<Region>>> {
        if !self.shares_rows_with(new) {
            return Ok(None);
        }
        let mut regions = Vec::new();
        for pair in self.changed_pairs(new) {
            regions.extend(pair?.iter().flatten().map(|chunk| chunk.region().clone()));
        }
        regions.dedup();
        Ok(Some(regions))
    }

    /// The pairs of chunks whose cells differ, in two tensors that share their rows.
    fn changed_pairs<'a>(&'a self, new: &'a Tensor) -> impl Iterator<Item = Result<ChunkPair>> + 'a {
        let expired = self.check_kept().and_then(|()| new.check_kept()).err().map(Err);
        let entries = expired.into_iter().chain(self.chunk_map().diff(&new.chunk_map()));
        let changed = filtered(entries, |(old, new)| !same_cells(old.as_ref(), new.as_ref()));
        changed.map(|pair| {
            let (before, after) = self.in_context(pair)?;
            Ok([before.map(|entry| self.info_of(entry)), after.map(|entry| new.info_of(entry))])
        })
    }

    /// Gives `sink` the cells whose bits differ in `new`. Beyond its shape a tensor counts as fill.
    pub fn diff(&self, new: &Tensor, sink: Sink<'_>) -> Result<()> {
        self.check_comparable(new)?;
        let sink: Sink<'_> = &mut |difference| if difference.new.is_empty() { Ok(()) } else { sink(difference) };
        if !self.shares_rows_with(new) {
            if !self.spec.layout.is_sparse() && !new.spec.layout.is_sparse() {
                return self.diff_slabs(new, sink);
            }
            let all = |tensor: &Tensor| tensor.stored(&Selection::all(tensor.shape()));
            return self.diff_unaligned(new, [&mut all(self)?, &mut all(new)?], sink);
        }

        self.begin_read(&Selection::all(self.shape()))?;
        let pairs = || self.changed_pairs(new);
        // A row of the CSF layout holds a range of cells, and cells move between ranges when one is split or removed.
        let lacks_a_side = |pair: &ChunkPair| pair.iter().any(Option::is_none);
        if matches!(self.spec.layout, Layout::Csf(_)) && filtered(pairs(), lacks_a_side).next().transpose()?.is_some() {
            let mut old_chunks = pairs().filter_map(|pair| pair.map(|[before, _]| before).transpose());
            let mut new_chunks = pairs().filter_map(|pair| pair.map(|[_, after]| after).transpose());
            return self.diff_unaligned(new, [&mut old_chunks, &mut new_chunks], sink);
        }
        self.diff_pairs(pairs(), sink)
    }

    /// Reads pairs of chunks a batch at a time, and compares each pair.
    fn diff_pairs(&self, pairs: impl Iterator<Item = Result<ChunkPair>>, sink: Sink<'_>) -> Result<()> {
        let size = |pair: &ChunkPair| pair.iter().flatten().map(ChunkInfo::byte_size).sum();
        for batch in batched(pairs, self.lake.table.batch_bytes(), size) {
            let batch = &batch?;
            let stored: Vec<ChunkInfo> = batch.iter().flatten().flatten().cloned().collect();
            let (chunks, _) = self.map_chunks(&stored, |_, chunk| Ok(chunk))?;
            let mut chunks = chunks.into_iter();
            for pair in batch {
                let sides = pair.each_ref().map(|info| Some((info.as_ref()?.region(), chunks.next()?)));
                sink(self.compare(sides))?;
            }
        }
        Ok(())
    }

    fn no_difference(&self) -> Difference {
        Difference { old: Cells::new(self.dtype(), self.shape().len()), new: Vec::new() }
    }

    /// Compares the old and the new cells of one chunk. A side that is `None` is all fill.
    fn compare(&self, sides: [Option<(&Region, Chunk)>; 2]) -> Difference {
        let mut difference = self.no_difference();
        let fill = &self.spec.fill[..];
        if let [Some((before, Chunk::Dense(old))), Some((after, Chunk::Dense(new)))] = sides {
            let hull = before.hull(after);
            let old = conform(self.dtype(), old, &before.extent, &hull.extent, fill);
            let new = conform(self.dtype(), new, &after.extent, &hull.extent, fill);
            return self.compare_dense(&hull, &old, &new);
        }

        let [old, new] = sides.map(|side| {
            let mut cells = match side {
                Some((region, chunk)) => self.cells_of(region, chunk),
                None => Cells::new(self.dtype(), self.shape().len()),
            };
            // The cells of a CSF row are sorted in the layout's own axis order.
            cells.permute(&self.spec.storage_order());
            cells
        });
        old.zip_sorted(&new, |point, old, new| {
            if old != new {
                difference.push(point, old.unwrap_or(fill), new.unwrap_or(fill));
            }
        });
        difference.old.permute(&self.spec.natural_order());
        difference
    }

    /// Compares two C-order arrays that both cover `region`.
    fn compare_dense(&self, region: &Region, old: &[u8], new: &[u8]) -> Difference {
        let mut difference = self.no_difference();
        let mut point = region.origin.clone();
        let dtype = self.dtype();
        for (index, (old, new)) in dtype.split(old).zip(dtype.split(new)).enumerate() {
            if old != new {
                region.point_at(index as u64, &mut point);
                difference.push(&point, old, new);
            }
        }
        difference
    }

    /// Compares dense tensors whose chunks do not pair up, by reading both in slabs.
    fn diff_slabs(&self, new: &Tensor, sink: Sink<'_>) -> Result<()> {
        let hull = Region::whole(self.shape()).hull(&Region::whole(new.shape()));
        if hull.volume() == 0 {
            return Ok(());
        }
        let cell_bytes = self.mean_cell_bytes()?.max(new.mean_cell_bytes()?).max(8);
        let chunks = new.spec.grid();
        let extent = slab_of(&chunks, &hull.extent, self.lake.table.batch_bytes() / cell_bytes);

        let [old_cells, new_cells] = [self, new].map(|tensor| tensor.slice(Selection::all(tensor.shape())));
        let [old_cells, new_cells] = [old_cells?, new_cells?];
        let regrouped = Regrouped::of(&old_cells, &chunks)?;
        let old_cells: &dyn DenseSource = regrouped.as_ref().map_or(&old_cells, |regrouped| regrouped);
        for origin in Selection::all(&hull.extent).grid(&extent) {
            let slab = Region::of_chunk(&origin, &extent, &hull.extent);
            let read_padded = |source: &dyn DenseSource, fill: &[u8]| -> Result<Vec<u8>> {
                let inside = Region::of_chunk(&slab.origin, &slab.extent, source.shape());
                let cells =
                    if inside.volume() == 0 { Vec::new() } else { source.read(&inside)?.into_bytes()?.into_owned() };
                Ok(conform(self.dtype(), cells, &inside.extent, &slab.extent, fill))
            };
            let old = read_padded(old_cells, &self.spec.fill)?;
            sink(self.compare_dense(&slab, &old, &read_padded(&new_cells, &new.spec.fill)?))?;
        }
        Ok(())
    }

    /// Compares the old and the new chunks of tensors, at least one of them sparse, whose chunks do not pair up.
    fn diff_unaligned(
        &self,
        new: &Tensor,
        chunks: [&mut dyn Iterator<Item = Result<ChunkInfo>>; 2],
        sink: Sink<'_>,
    ) -> Result<()> {
        for (side, chunks) in [Side::Old, Side::New].into_iter().zip(chunks) {
            for chunk in chunks {
                sink(self.diff_one_chunk(new, side, &chunk?)?)?;
            }
        }
        Ok(())
    }

    /// Looks up the cells of one side's chunk in the other side's chunks that overlap it. The result has the cells
    /// that the other side lacks. A cell that both sides have with different values is reported for the old side only.
    fn diff_one_chunk(&self, new: &Tensor, side: Side, info: &ChunkInfo) -> Result<Difference> {
        let (owner, other) = match side {
            Side::Old => (self, new),
            Side::New => (new, self),
        };
        let (own_cells, _) =
            owner.map_chunks(std::slice::from_ref(info), |_, chunk| Ok(self.cells_of(info.region(), chunk)))?;
        let unmatched = Mutex::new(own_cells.iter().flat_map(Cells::iter).collect::<HashMap<_, _>>());
        let difference = Mutex::new(self.no_difference());

        let Region { origin, extent } = info.region();
        let overlap = Selection::of_region(&Region::of_chunk(origin, extent, other.shape()));
        for overlapping in counted(other.stored(&overlap)?, BATCH) {
            let overlapping = overlapping?;
            other.read_chunks(&overlapping, |index, chunk| {
                let other_cells = self.cells_of(overlapping[index].region(), chunk);
                let mut unmatched = unmatched.lock();
                let mut difference = difference.lock();
                for (point, other_value) in other_cells.iter() {
                    let Some(own_value) = unmatched.remove(point) else { continue };
                    if side == Side::Old && own_value != other_value {
                        difference.push(point, own_value, other_value);
                    }
                }
                Ok(())
            })?;
        }

        let mut difference = difference.into_inner();
        let unmatched = unmatched.into_inner();
        let fill = &self.spec.fill[..];
        for (point, value) in own_cells.iter().flat_map(Cells::iter).filter(|(point, _)| unmatched.contains_key(point))
        {
            match side {
                Side::Old => difference.push(point, value, fill),
                Side::New => difference.push(point, fill, value),
            }
        }
        Ok(difference)
    }
}
