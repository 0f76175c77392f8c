//! Rechunking across the grain, as from maps to time series. Each slab of the new chunks would need every old chunk,
//! so the cells are first read once, and sorted by those slabs into a temporary file.

use ndlake_array::chunking::slab;
use ndlake_array::limits::byte_size;
use ndlake_array::{Array, DType, DenseSource, Region, Result, Selection, c_strides, lanes, volume};

use crate::read::slice::Slice;
use crate::spill::file::SpillFile;

pub(super) struct Regrouped<'a> {
    source: &'a Slice,
    /// The extents of the slabs that are read, and of those that are written.
    from: Vec<u64>,
    to: Vec<u64>,
    /// Slab after slab of the latter, each as the pieces that it shares with the former.
    file: SpillFile,
}

impl<'a> Regrouped<'a> {
    /// `None` if the source can as well be read as it is.
    pub fn of(source: &'a Slice, chunks: &[u64]) -> Result<Option<Self>> {
        let tensor = source.tensor();
        let shape = source.tensor().shape();
        let grid = source.tensor().spec().grid();
        let size = tensor.dtype().size();
        let room = tensor.lake().table.batch_bytes();
        if tensor.dtype().is_text()
            || chunks.len() != shape.len()
            || chunks.contains(&0)
            || 2 * tensor.chunk_count() <= tensor.grid_size()
        {
            return Ok(None);
        }
        let [from, to] = [&grid[..], chunks].map(|chunks| {
            let cells = Region::of_chunk(&vec![0; shape.len()], chunks, shape).volume().max(1);
            let count = (room / size as u64 / cells).clamp(1, 2048);
            Region::of_chunk(&vec![0; shape.len()], &slab(chunks, shape, count), shape).extent
        });
        let touched =
            Vec::from_iter((0..shape.len()).map(|axis| to[axis].next_multiple_of(grid[axis]).min(shape[axis])));
        if volume(&touched) <= volume(&to).saturating_mul(2) {
            return Ok(None);
        }
        let regrouped = Regrouped { source, from, to, file: SpillFile::default() };
        let all = Region::whole(shape);
        for read in regrouped.slabs(&regrouped.from, &all) {
            let cells = source.read(&read)?;
            for written in regrouped.slabs(&regrouped.to, &read) {
                let (piece, offset) = regrouped.piece(&read, &written);
                let origin = piece.origin.iter().zip(&read.origin).map(|(at, low)| at - low).collect();
                regrouped.file.write(offset, &cells.read(&Region { origin, ..piece })?.into_bytes()?)?;
            }
        }
        Ok(Some(regrouped))
    }

    fn slabs<'s>(&'s self, extent: &'s [u64], touching: &Region) -> impl Iterator<Item = Region> + use<'s, 'a> {
        Selection::of_region(touching).grid(extent).map(move |origin| Region::of_chunk(&origin, extent, self.shape()))
    }

    /// What two slabs share, and where that is in the file.
    fn piece(&self, read: &Region, written: &Region) -> (Region, u64) {
        // The cells of `outer` in the boxes that come before `inner` on their grid.
        let before = |inner: &Region, outer: &Region| -> u64 {
            let along = |axis: usize| {
                volume(&inner.extent[..axis])
                    * (inner.origin[axis] - outer.origin[axis])
                    * volume(&outer.extent[axis + 1..])
            };
            (0..inner.origin.len()).map(along).sum()
        };
        let piece = read.intersection(written);
        let cells = before(written, &Region::whole(self.shape())) + before(&piece, written);
        (piece, cells * self.dtype().size() as u64)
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
        for written in self.slabs(&self.to, region) {
            for read in self.slabs(&self.from, &written.intersection(region)) {
                let (piece, offset) = self.piece(&read, &written);
                buffer.resize(piece.volume() as usize * size, 0);
                self.file.read(offset, &mut buffer)?;
                let axes = lanes::between(&selection, &piece, size, &strides);
                lanes::walk(axes, 0, 0, &mut |lane| lane.copy(&buffer, &mut cells, size));
            }
        }
        Array::new(self.dtype(), &region.extent, cells)
    }
}
