//! A dense result that is put together under a lock: one of text, or of a transaction's own chunks.

use ndlake_array::limits::byte_size;
use ndlake_array::{Region, Result, Selection, c_strides, fail, lanes, text};
use parking_lot::Mutex;

use super::chunk_info::Chunk;
use super::place::for_selected;
use crate::chunk::spec::TensorSpec;

pub(crate) struct Collected<'a> {
    selection: &'a Selection,
    spec: &'a TensorSpec,
    /// The cells. Text is in the order of its arrival, after the fill value, with where each cell begins.
    state: Mutex<(Vec<u8>, Vec<usize>)>,
}

impl<'a> Collected<'a> {
    pub fn new(selection: &'a Selection, spec: &'a TensorSpec) -> Result<Self> {
        let size = if spec.dtype.is_text() { size_of::<usize>() } else { spec.dtype.size() };
        let count = byte_size(&selection.counts(), size)? / size;
        let state = match spec.dtype.is_text() {
            true => bytemuck::allocation::try_zeroed_vec(count).map(|starts| (spec.fill.clone(), starts)),
            false => bytemuck::allocation::try_zeroed_vec(count * size).map(|mut cells| {
                lanes::fill_cells(&mut cells, &spec.fill);
                (cells, Vec::new())
            }),
        };
        let Ok(state) = state else {
            fail!(Limit, "a dense array of shape {:?} does not fit in memory; select less", selection.shape())
        };
        Ok(Collected { selection, spec, state: Mutex::new(state) })
    }

    pub fn add(&self, region: &Region, chunk: &Chunk) -> Result<()> {
        let dtype = self.spec.dtype;
        let (output, starts) = &mut *self.state.lock();
        let size = if dtype.is_text() { 1 } else { dtype.size() };
        let strides = c_strides(&self.selection.counts(), size);
        let lanes = || lanes::between(self.selection, region, size, &strides);
        match chunk {
            Chunk::Dense(cells) if dtype.is_text() => {
                let cells = Vec::from_iter(dtype.split(cells));
                lanes::walk(lanes(), 0, 0, &mut |lane| {
                    for (from, to) in lane.steps() {
                        starts[to] = output.len();
                        output.extend_from_slice(cells[from]);
                    }
                });
            }
            Chunk::Dense(cells) => lanes::walk(lanes(), 0, 0, &mut |lane| lane.copy(cells, output, size)),
            Chunk::Sparse(cells) => for_selected(cells, self.selection, |position, value| {
                let at: i64 = position.iter().zip(&strides).map(|(&index, stride)| index as i64 * stride).sum();
                output[at as usize..][..size].copy_from_slice(value);
            }),
        }
        Ok(())
    }

    pub fn finish(self) -> Vec<u8> {
        let (cells, starts) = self.state.into_inner();
        if !self.spec.dtype.is_text() {
            return cells;
        }
        let mut ordered = Vec::with_capacity(cells.len());
        starts.into_iter().for_each(|start| ordered.extend_from_slice(text::cell_at(&cells, start)));
        ordered
    }
}
