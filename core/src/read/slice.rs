//! Reading the cells of a tensor that differ from its fill value, and [`Slice`], which serves a selection as a source
//! for exports and for writing it anew.

use ndlake_array::kernels::is_constant;
use ndlake_array::{Array, Cells, DType, DenseSource, Region, Result, Selection, SparseSource, fail};
use parking_lot::Mutex;

use super::chunk_info::{Chunk, ChunkInfo};
use super::place::for_selected;
use super::tensor::Tensor;
use crate::stream::batched;

/// A selection of a tensor, not yet read. It serves dense cells or sparse ones, whatever the layout.
#[derive(Debug, Clone)]
pub struct Slice {
    tensor: Tensor,
    selection: Selection,
    shape: Vec<u64>,
}

/// The cells of a C-order box that differ from `fill`.
pub(crate) fn non_fill_cells(dtype: DType, region: &Region, cells: &[u8], fill: &[u8]) -> Cells {
    const BLOCK: usize = 64;
    let mut found = Cells::new(dtype, region.origin.len());
    let mut point = region.origin.clone();
    if dtype.is_text() {
        for (index, cell) in (0..).zip(dtype.split(cells)).filter(|(_, cell)| *cell != fill) {
            region.point_at(index, &mut point);
            found.push(&point, cell);
        }
        return found;
    }

    // Blocks that are all fill are passed over with one quick test.
    for (block, cells) in cells.chunks(BLOCK * fill.len()).enumerate().filter(|(_, cells)| !is_constant(cells, fill)) {
        for (index, cell) in cells.chunks_exact(fill.len()).enumerate().filter(|(_, cell)| *cell != fill) {
            region.point_at((block * BLOCK + index) as u64, &mut point);
            found.push(&point, cell);
        }
    }
    found
}

impl Tensor {
    /// A lazy view of `selection`.
    pub fn slice(&self, selection: Selection) -> Result<Slice> {
        self.in_context(selection.check(self.shape()))?;
        Ok(Slice { tensor: self.clone(), shape: selection.shape(), selection })
    }

    /// The selected cells that differ from the fill value, with their coordinates in the result,
    /// in storage order.
    pub fn read_cells(&self, selection: &Selection) -> Result<Cells> {
        if self.spec.layout.is_sparse() && *selection == Selection::all(self.shape()) {
            return self.read_all_cells(selection);
        }
        let mut all = Cells::new(self.dtype(), selection.result_axes().len());
        self.slice(selection.clone())?.stream(&mut |cells| {
            all.extend(cells, 0..cells.len());
            Ok(())
        })?;
        Ok(all)
    }

    /// All cells of a sparse tensor. The chunk map says how many cells each row has, so the result is allocated once,
    /// and each thread copies its rows straight to their place in it.
    fn read_all_cells(&self, all: &Selection) -> Result<Cells> {
        let rank = self.shape().len();
        let size = self.dtype().size();
        // The `byte_size` of a sparse row counts a value and 8 bytes for each coordinate, for each of its cells.
        let count = |chunk: &ChunkInfo| chunk.byte_size() as usize / (size + 8 * rank);
        let mut total = 0usize;
        for chunk in self.stored(all)? {
            total = total.saturating_add(count(&chunk?));
        }
        let mut coords = Vec::new();
        let mut values = Vec::new();
        if coords.try_reserve_exact(total.saturating_mul(rank)).is_err()
            || values.try_reserve_exact(total.saturating_mul(size)).is_err()
        {
            fail!(Limit, "the {total} cells of {:?} do not fit in memory; select less", self.name());
        }

        let mut free_coords = coords.spare_capacity_mut();
        let mut free_values = values.spare_capacity_mut();
        let mut filled = 0;
        for chunks in self.plan(all)? {
            let chunks = chunks?;
            let claim_place = |count: usize| {
                Mutex::new(free_coords.split_off_mut(..count * rank).zip(free_values.split_off_mut(..count * size)))
            };
            let places: Vec<_> = chunks.iter().map(count).map(claim_place).collect();
            self.read_chunks(&chunks, |index, chunk| match (chunk, &mut *places[index].lock()) {
                (Chunk::Sparse(cells), Some((coords, values))) if cells.values().len() == values.len() => {
                    coords.write_copy_of_slice(cells.coords());
                    values.write_copy_of_slice(cells.values());
                    Ok(())
                }
                _ => {
                    fail!(Damaged, "the row for {} has another number of cells than its entry", chunks[index].region())
                }
            })?;
            filled += chunks.iter().map(count).sum::<usize>();
        }

        if filled != total {
            fail!(Damaged, "the chunk map of {:?} lists {total} cells, and its rows have {filled}", self.name());
        }
        // SAFETY: the places adjoin from the start of the spare capacity, each chunk has filled its own or has
        // failed the read, and together they have `total` cells.
        unsafe {
            coords.set_len(total * rank);
            values.set_len(total * size);
        }
        Cells::from_parts(self.dtype(), rank, coords, values)
    }

    /// The cells of a chunk that differ from the fill value.
    pub(crate) fn cells_of(&self, region: &Region, chunk: Chunk) -> Cells {
        match chunk {
            Chunk::Sparse(cells) => cells,
            Chunk::Dense(cells) => non_fill_cells(self.dtype(), region, &cells, &self.spec.fill),
        }
    }
}

impl Slice {
    /// The tensor that the slice views.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The cells that the slice selects.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }
}

impl DenseSource for Slice {
    fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        Selection::of_region(region).check(&self.shape)?;
        Array::new(self.tensor.dtype(), &region.extent, self.tensor.read(&self.selection.cut(region))?)
    }
}

impl SparseSource for Slice {
    fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    fn rank(&self) -> usize {
        self.shape.len()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        Some(self.shape.clone())
    }

    fn fill(&self) -> Option<&[u8]> {
        Some(&self.tensor.spec.fill)
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        let tensor = &self.tensor;
        let axes = self.selection.result_axes();
        let is_whole = self.selection == Selection::all(tensor.shape());
        let select = |cells: Cells| {
            let mut selected = Cells::new(tensor.dtype(), axes.len());
            let mut point = vec![0; axes.len()];
            for_selected(&cells, &self.selection, |position, value| {
                for (at, axis) in point.iter_mut().zip(axes) {
                    *at = axis.map_or(0, |axis| position[axis]);
                }
                selected.push(&point, value);
            });
            selected
        };

        // The cells of a dense chunk gain coordinates, so fewer such chunks go in a batch.
        let growth = if tensor.spec.layout.is_sparse() {
            1
        } else {
            1 + 8 * tensor.shape().len() as u64 / tensor.dtype().size() as u64
        };
        let chunks = tensor.stored(&self.selection)?;
        for batch in batched(chunks, tensor.lake.table.batch_bytes(), |chunk| chunk.byte_size() * growth) {
            let batch = &batch?;
            let (converted, _) = tensor.map_chunks(batch, |index, chunk| {
                let cells = tensor.cells_of(batch[index].region(), chunk);
                Ok(if is_whole { cells } else { select(cells) })
            })?;
            for cells in converted.iter().filter(|cells| !cells.is_empty()) {
                sink(cells)?;
            }
        }
        Ok(())
    }
}
