//! `scan(tensor, axis, op)`: a running sum, product, minimum or maximum along an axis.
//!
//! Each chunk is scanned on its own, in parallel; then the carry of the chunks before it is
//! applied. The blocks are the chunks, so the result does not depend on the number of threads.

use std::cmp::{max_by, min_by};
use std::sync::Arc;

use arrow::datatypes::Schema;
use ndlake_core::{Chunk, DType, Kind, Region, Selection, Tensor, fail};

use super::arguments::Arguments;
use crate::boxes::Boxes;
use crate::exec::Provider;
use crate::exec::{LakeResult, Produced, Sink};
use crate::gather::{CellColumns, dim_fields, value_field};

/// Combines two values of the result's dtype, given by their bits.
type Op = fn(u64, u64) -> u64;

fn op(name: &str, result: DType) -> Option<Op> {
    macro_rules! on_floats {
        ($combine:expr) => {
            |a, b| f64::to_bits($combine(f64::from_bits(a), f64::from_bits(b)))
        };
    }
    Some(match (name, result) {
        ("sum", DType::Float64) => on_floats!(std::ops::Add::add),
        ("product", DType::Float64) => on_floats!(std::ops::Mul::mul),
        ("min", DType::Float64) => on_floats!(|a, b| min_by(a, b, f64::total_cmp)),
        ("max", DType::Float64) => on_floats!(|a, b| max_by(a, b, f64::total_cmp)),
        ("sum", _) => u64::wrapping_add,
        ("product", _) => u64::wrapping_mul,
        ("min", DType::Int64) => |a, b| (a as i64).min(b as i64) as u64,
        ("max", DType::Int64) => |a, b| (a as i64).max(b as i64) as u64,
        ("min", _) => u64::min,
        ("max", _) => u64::max,
        _ => return None,
    })
}

struct Scan {
    tensor: Tensor,
    axis: usize,
    op: Op,
    result: DType,
}

impl Scan {
    fn widen(&self, cells: &[u8]) -> Vec<u64> {
        let dtype = self.tensor.dtype();
        if self.result == DType::Float64 {
            dtype.to_f64s(cells).into_iter().map(f64::to_bits).collect()
        } else {
            dtype.to_i64s(cells).into_iter().map(|value| value as u64).collect()
        }
    }

    fn send(&self, mut rows: CellColumns, sink: &mut Sink) -> LakeResult<()> {
        let rank = self.tensor.shape().len();
        sink.send(rows.len, |column| {
            if column < rank {
                Ok(rows.take_axis(column))
            } else {
                self.result.to_arrow(std::mem::take(&mut rows.values))
            }
        })
    }

    fn dense(&self, chunks: &[u64], sink: &mut Sink) -> LakeResult<()> {
        let (tensor, shape, axis) = (&self.tensor, self.tensor.shape(), self.axis);
        let (mut columns, all) = (chunks.to_vec(), Boxes::all(shape));
        columns[axis] = shape[axis].max(1);
        for (number, origin) in all.0[0].grid(&columns).enumerate() {
            if !sink.owns(number) {
                continue;
            }
            let column = Region::of_chunk(&origin, &columns, shape);
            // The cells of one step along the axis lie in runs of `inner`.
            let inner = Region::whole(&column.extent[axis + 1..]).volume() as usize;
            let mut carry: Vec<u64> = Vec::new();
            for infos in tensor.plan(&Selection::of_region(&column))? {
                for batch in tensor.batches(&infos?) {
                    let span = |index: usize| batch[index].region().extent[axis] as usize * inner;
                    let (scanned, stats) = tensor.map_chunks(batch, |index, chunk| {
                        let mut values = if let Chunk::Dense(cells) = chunk { self.widen(&cells) } else { Vec::new() };
                        values.chunks_exact_mut(span(index)).for_each(|block| {
                            (inner..block.len()).for_each(|at| block[at] = (self.op)(block[at - inner], block[at]))
                        });
                        Ok(values)
                    })?;
                    sink.count_read(stats);
                    for (index, mut values) in scanned.into_iter().enumerate() {
                        for (block, carry) in values.chunks_exact_mut(span(index)).zip(carry.chunks_exact(inner)) {
                            block
                                .iter_mut()
                                .zip(carry.iter().cycle())
                                .for_each(|(value, &carry)| *value = (self.op)(carry, *value));
                        }
                        carry = values
                            .chunks_exact(span(index))
                            .flat_map(|block| &block[block.len() - inner..])
                            .copied()
                            .collect();
                        let cells = Chunk::Dense(bytemuck::cast_slice(&values).to_vec());
                        self.send(
                            CellColumns::new((0..shape.len()).map(|axis| sink.wants(axis))).gather(
                                &cells,
                                batch[index].region(),
                                self.result,
                                &all,
                            ),
                            sink,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Over the stored cells, as a window function over the tensor's table would go.
    fn sparse(&self, sink: &mut Sink) -> LakeResult<()> {
        let (tensor, all) = (&self.tensor, Selection::all(self.tensor.shape()));
        let bytes: u64 = tensor.stored_chunks(&all)?.iter().map(ndlake_core::ChunkInfo::byte_size).sum();
        if 2 * bytes > tensor.lake().options().memory_budget as u64 {
            fail!(
                Limit,
                "a scan of a sparse tensor sorts its cells in memory, and {:?} exceeds the memory budget; use a window function",
                tensor.name()
            );
        }
        let cells = sink.counting(tensor.lake(), |_| tensor.read_cells(&all))?;
        let line = |index: usize| (&cells.point(index)[..self.axis], &cells.point(index)[self.axis + 1..]);
        let (mut order, values): (Vec<usize>, _) = ((0..cells.len()).collect(), self.widen(cells.values()));
        order.sort_by_key(|&index| (line(index), cells.point(index)[self.axis]));
        let mut rows = CellColumns::new((0..tensor.shape().len()).map(|axis| sink.wants(axis)));
        for line in order.chunk_by(|&a, &b| line(a) == line(b)) {
            let mut running = None;
            line.iter().for_each(|&index| {
                rows.push(
                    cells.point(index),
                    &running
                        .insert(running.map_or(values[index], |before| (self.op)(before, values[index])))
                        .to_le_bytes(),
                )
            });
        }
        self.send(rows, sink)
    }
}

pub(super) fn scan(tensor: Tensor, args: &mut Arguments) -> LakeResult<Provider> {
    let (given, name, dims) =
        (args.required("axis")?, args.next("op").unwrap_or("sum".to_owned()), tensor.spec().dim_names());
    let Some(axis) = dims.iter().position(|dim| *dim == given).or(given.parse().ok().filter(|&axis| axis < dims.len()))
    else {
        fail!(OutOfRange, "{:?} has no axis {given:?}; it has {dims:?}", tensor.name())
    };
    let result = match tensor.dtype().kind() {
        Kind::Float => DType::Float64,
        Kind::Signed => DType::Int64,
        Kind::Unsigned | Kind::Bool => DType::UInt64,
        _ => fail!(Invalid, "it takes real numbers, and {:?} holds {}", tensor.name(), tensor.dtype()),
    };
    let Some(op) = op(&name, result) else {
        fail!(Invalid, "unknown operation {name:?}; use sum, product, min or max")
    };
    let schema = Arc::new(Schema::new(
        dim_fields(&dims, &["value"]).into_iter().chain([value_field("value", result)]).collect::<Vec<_>>(),
    ));
    let (description, is_dense) =
        (format!("running {name} of {:?} along {}", tensor.name(), dims[axis]), !tensor.spec().layout.is_sparse());
    let scan = Scan { tensor, axis, op, result };
    let produce = move |sink: &mut Sink| match scan.tensor.spec().layout.chunks().filter(|_| is_dense) {
        Some(chunks) => scan.dense(chunks, sink),
        None => scan.sparse(sink),
    };
    Ok(Arc::new(Produced::new(description, schema, is_dense, produce)))
}
