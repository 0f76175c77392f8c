//! Rechunking across the grain, as from maps to time series.
//!
//! A tensor is written one *slab* at a time, which is a box of whole chunks that fits in memory. Across the grain, each
//! slab of new chunks would need every old chunk. So the cells are read once, by slabs of old chunks, and put into a
//! temporary file in the order of the new slabs.

use ndlake_array::chunking::slab;
use ndlake_array::limits::byte_size;
use ndlake_array::{Array, DType, DenseSource, Region, Result, Selection, c_strides, lanes, volume};

use crate::read::slice::Slice;
use crate::spill::file::SpillFile;

/// A whole tensor as a source from which slabs of its new chunks are cheap to read.
pub(super) struct Regrouped<'a> {
    source: &'a Slice,
    /// The extent of a slab of old chunks.
    old_slab: Vec<u64>,
    /// The extent of a slab of new chunks.
    new_slab: Vec<u64>,
    /// One new slab after another, each stored as its overlaps with the old slabs. All of them are in C order.
    file: SpillFile,
}

impl<'a> Regrouped<'a> {
    /// Copies `source`, which selects a whole tensor, to a temporary file that suits the new `chunks`. Returns `None`
    /// if it is better read directly, as it is for text and if at most half of its chunks are stored.
    pub fn of(source: &'a Slice, chunks: &[u64]) -> Result<Option<Self>> {
        let tensor = source.tensor();
        let shape = tensor.shape();
        let grid = tensor.spec().grid();
        let size = tensor.dtype().size();
        let room = tensor.lake().table.batch_bytes();
        if tensor.dtype().is_text()
            || chunks.len() != shape.len()
            || chunks.contains(&0)
            || 2 * tensor.chunk_count() <= tensor.grid_size()
        {
            return Ok(None);
        }

        let slab_of = |chunks: &[u64]| {
            let cells = Region::of_chunk(&vec![0; shape.len()], chunks, shape).volume().max(1);
            let count = (room / size as u64 / cells).clamp(1, 2048);
            Region::of_chunk(&vec![0; shape.len()], &slab(chunks, shape, count), shape).extent
        };
        let old_slab = slab_of(&grid);
        let new_slab = slab_of(chunks);

        // Regrouping pays only if the old chunks under one new slab hold over twice its cells.
        let touched =
            Vec::from_iter((0..shape.len()).map(|axis| new_slab[axis].next_multiple_of(grid[axis]).min(shape[axis])));
        if volume(&touched) <= volume(&new_slab).saturating_mul(2) {
            return Ok(None);
        }

        let regrouped = Regrouped { source, old_slab, new_slab, file: SpillFile::default() };
        let all = Region::whole(shape);
        for old in regrouped.slabs(&regrouped.old_slab, &all) {
            let cells = source.read(&old)?;
            for new in regrouped.slabs(&regrouped.new_slab, &old) {
                let (overlap, offset) = regrouped.overlap(&old, &new);
                let origin = overlap.origin.iter().zip(&old.origin).map(|(at, low)| at - low).collect();
                let bytes = cells.read(&Region { origin, ..overlap })?.into_bytes()?;
                regrouped.file.write(offset, &bytes)?;
            }
        }
        Ok(Some(regrouped))
    }

    /// The slabs of this extent that touch a box.
    fn slabs<'s>(&'s self, extent: &'s [u64], touching: &Region) -> impl Iterator<Item = Region> + use<'s, 'a> {
        Selection::of_region(touching).grid(extent).map(move |origin| Region::of_chunk(&origin, extent, self.shape()))
    }

    /// The box that an old and a new slab share, and the offset of its cells in the file.
    fn overlap(&self, old: &Region, new: &Region) -> (Region, u64) {
        // How many cells of `outer` lie in the boxes that come before `inner` on their grid.
        let before = |inner: &Region, outer: &Region| -> u64 {
            let along = |axis: usize| {
                volume(&inner.extent[..axis])
                    * (inner.origin[axis] - outer.origin[axis])
                    * volume(&outer.extent[axis + 1..])
            };
            (0..inner.origin.len()).map(along).sum()
        };
        let overlap = old.intersection(new);
        let cells = before(new, &Region::whole(self.shape())) + before(&overlap, new);
        (overlap, cells * self.dtype().size() as u64)
    }
}

impl DenseSource for Regrouped<'_> {
    fn dtype(&self) -> DType {
        self.source.tensor().dtype()
    }

    fn shape(&self) -> &[u64] {
        self.source.tensor().shape()
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let size = self.dtype().size();
        let selection = Selection::of_region(region);
        let mut buffer = Vec::new();
        let mut cells = vec![0; byte_size(&region.extent, size)?];
        let strides = c_strides(&region.extent, size);
        for new in self.slabs(&self.new_slab, region) {
            for old in self.slabs(&self.old_slab, &new.intersection(region)) {
                let (overlap, offset) = self.overlap(&old, &new);
                buffer.resize(overlap.volume() as usize * size, 0);
                self.file.read(offset, &mut buffer)?;
                let axes = lanes::between(&selection, &overlap, size, &strides);
                lanes::walk(axes, 0, 0, &mut |lane| lane.copy(&buffer, &mut cells, size));
            }
        }
        Array::new(self.dtype(), &region.extent, cells)
    }
}
