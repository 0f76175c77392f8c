//! Reading a tensor across the grain, as when maps are rechunked to time series, or compared with them.
//!
//! A tensor is written or compared one *slab* at a time, which is a box of whole chunks that fits in memory. Across the grain, each
//! slab of new chunks would need every old chunk. So the cells are read once, by slabs of old chunks, and put into a
//! temporary file as *pieces*: the boxes that an old and a new slab share.

use ndlake_array::chunking::slab;
use ndlake_array::limits::byte_size;
use ndlake_array::{Array, DType, DenseSource, Region, Result, Selection, c_strides, lanes, volume};

use super::chunk_info::Chunk;
use super::collected::Collected;
use super::slice::Slice;
use crate::spill::file::SpillFile;

/// The offset and the length of a piece, as the index has them.
type Place = [u64; 2];

/// A whole tensor as a source from which slabs of its new chunks are cheap to read.
pub(crate) struct Regrouped<'a> {
    source: &'a Slice,
    /// The extent of a slab of old chunks.
    old_slab: Vec<u64>,
    /// The extent of a slab of new chunks.
    new_slab: Vec<u64>,
    /// The cells of each piece in C order.
    pieces: SpillFile,
    /// The place of each piece, by its number.
    index: SpillFile,
}

/// The extent of a slab of `chunks` that has about `cells` cells, in a tensor of this shape.
pub(crate) fn slab_of(chunks: &[u64], shape: &[u64], cells: u64) -> Vec<u64> {
    let corner = vec![0; shape.len()];
    let count = (cells / Region::of_chunk(&corner, chunks, shape).volume().max(1)).clamp(1, 2048);
    Region::of_chunk(&corner, &slab(chunks, shape, count), shape).extent
}

impl<'a> Regrouped<'a> {
    /// Copies `source`, which selects a whole tensor, to a temporary file that suits the new `chunks`. Returns `None`
    /// if it is better read directly, as it is if at most half of its chunks are stored.
    pub fn of(source: &'a Slice, chunks: &[u64]) -> Result<Option<Self>> {
        let tensor = source.tensor();
        let shape = tensor.shape();
        let grid = tensor.spec().grid();
        if chunks.len() != shape.len() || chunks.contains(&0) || 2 * tensor.chunk_count() <= tensor.grid_size() {
            return Ok(None);
        }

        let cells = tensor.lake().table.batch_bytes() / tensor.mean_cell_bytes()?;
        let old_slab = slab_of(&grid, shape, cells);
        // A writer cannot know the size of text, and so asks for smaller boxes of it.
        let new_slab = slab_of(chunks, shape, if tensor.dtype().is_text() { cells / 16 } else { cells });

        // Regrouping pays only if the old chunks under one new slab hold over twice its cells.
        let touched =
            Vec::from_iter((0..shape.len()).map(|axis| new_slab[axis].next_multiple_of(grid[axis]).min(shape[axis])));
        if volume(&touched) <= volume(&new_slab).saturating_mul(2) {
            return Ok(None);
        }

        let regrouped =
            Regrouped { source, old_slab, new_slab, pieces: SpillFile::default(), index: SpillFile::default() };
        for old in regrouped.slabs(&regrouped.old_slab, &Region::whole(shape)) {
            let cells = source.read(&old)?;
            for new in regrouped.slabs(&regrouped.new_slab, &old) {
                let piece = old.intersection(&new);
                let origin = piece.origin.iter().zip(&old.origin).map(|(at, low)| at - low).collect();
                let bytes = cells.read(&Region { origin, extent: piece.extent.clone() })?.into_bytes()?;
                let place: Place = [regrouped.pieces.allot(bytes.len()), bytes.len() as u64];
                regrouped.pieces.write(place[0], &bytes)?;
                regrouped.index.write(regrouped.index_offset(&piece), bytemuck::bytes_of(&place))?;
            }
        }
        Ok(Some(regrouped))
    }

    /// The slabs of this extent that touch a box.
    fn slabs<'s>(&'s self, extent: &'s [u64], touching: &Region) -> impl Iterator<Item = Region> + use<'s, 'a> {
        Selection::of_region(touching).grid(extent).map(move |origin| Region::of_chunk(&origin, extent, self.shape()))
    }

    /// Where the index has the place of a piece. Along each axis, pieces are numbered by the edges of slabs before them.
    fn index_offset(&self, piece: &Region) -> u64 {
        let edges = |axis: usize, at: u64| at / self.old_slab[axis] + at / self.new_slab[axis];
        let number = (0..piece.origin.len()).fold(0, |number, axis| {
            number * (edges(axis, self.shape()[axis] - 1) + 1) + edges(axis, piece.origin[axis])
        });
        number * size_of::<Place>() as u64
    }

    /// Gives `visit` the box and the cells of each piece that touches `region`.
    fn visit_pieces(&self, region: &Region, mut visit: impl FnMut(&Region, Vec<u8>) -> Result<()>) -> Result<()> {
        for new in self.slabs(&self.new_slab, region) {
            for old in self.slabs(&self.old_slab, &new.intersection(region)) {
                let piece = old.intersection(&new);
                let mut place = Place::default();
                self.index.read(self.index_offset(&piece), bytemuck::bytes_of_mut(&mut place))?;
                let [offset, len] = place;
                let mut cells = vec![0; len as usize];
                self.pieces.read(offset, &mut cells)?;
                visit(&piece, cells)?;
            }
        }
        Ok(())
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
        let selection = Selection::of_region(region);
        if self.dtype().is_text() {
            let texts = Collected::new(&selection, self.source.tensor().spec())?;
            self.visit_pieces(region, |piece, cells| texts.add(piece, &Chunk::Dense(cells)))?;
            return Array::new(self.dtype(), &region.extent, texts.finish());
        }

        let size = self.dtype().size();
        let mut cells = vec![0; byte_size(&region.extent, size)?];
        let strides = c_strides(&region.extent, size);
        self.visit_pieces(region, |piece, own| {
            let axes = lanes::between(&selection, piece, size, &strides);
            lanes::walk(axes, 0, 0, &mut |lane| lane.copy(&own, &mut cells, size));
            Ok(())
        })?;
        Array::new(self.dtype(), &region.extent, cells)
    }
}
