//! A dense result to which threads add decoded chunks under a lock. It serves reads of text, whose size is not known
//! beforehand, and reads of a transaction's own chunks.

use bytemuck::allocation::try_zeroed_vec;
use ndlake_array::limits::byte_size;
use ndlake_array::{Region, Result, Selection, c_strides, fail, lanes, text};
use parking_lot::Mutex;

use super::chunk_info::Chunk;
use super::place::for_selected;
use crate::chunk::spec::TensorSpec;

/// The selected cells of a tensor, collected chunk by chunk. Cells that no chunk covers are fill.
pub(crate) struct Collected<'a> {
    selection: &'a Selection,
    spec: &'a TensorSpec,
    buffers: Mutex<Buffers>,
}

struct Buffers {
    /// Numbers are in C order. Text is the fill value, followed by the cells in the order of their arrival.
    output: Vec<u8>,
    /// For text, where in `output` each cell of the result begins, in C order.
    starts: Vec<usize>,
}

impl Buffers {
    /// `count` cells of fill. `None` if they do not fit in memory.
    fn filled(spec: &TensorSpec, count: usize) -> Option<Self> {
        if spec.dtype.is_text() {
            let starts = try_zeroed_vec(count).ok()?;
            return Some(Buffers { output: spec.fill.clone(), starts });
        }
        let mut output: Vec<u8> = try_zeroed_vec(count * spec.dtype.size()).ok()?;
        lanes::fill_cells(&mut output, &spec.fill);
        Some(Buffers { output, starts: Vec::new() })
    }
}

impl<'a> Collected<'a> {
    pub fn new(selection: &'a Selection, spec: &'a TensorSpec) -> Result<Self> {
        let size = if spec.dtype.is_text() { size_of::<usize>() } else { spec.dtype.size() };
        let count = byte_size(&selection.counts(), size)? / size;
        let Some(buffers) = Buffers::filled(spec, count) else {
            fail!(Limit, "a dense array of shape {:?} does not fit in memory; select less", selection.shape())
        };
        Ok(Collected { selection, spec, buffers: Mutex::new(buffers) })
    }

    /// Adds the selected cells of a chunk that covers `region`.
    pub fn add(&self, region: &Region, chunk: &Chunk) -> Result<()> {
        let dtype = self.spec.dtype;
        let Buffers { output, starts } = &mut *self.buffers.lock();
        // For text, offsets count cells instead of bytes.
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

    /// The cells in C order.
    pub fn finish(self) -> Vec<u8> {
        let Buffers { output, starts } = self.buffers.into_inner();
        if !self.spec.dtype.is_text() {
            return output;
        }
        let mut ordered = Vec::with_capacity(output.len());
        for start in starts {
            ordered.extend_from_slice(text::cell_at(&output, start));
        }
        ordered
    }
}
