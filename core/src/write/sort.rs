//! Sorts spooled cells into the order in which a layout stores them, and combines duplicates.
//!
//! A cell's *sort key* is a sequence of *digits*, each taken from one of its coordinates. Where they fit, the digits
//! are packed into one integer. Cells that were spilled to disk are sorted one *run* at a time, and the runs are then
//! merged.
//!
//! A *spool* has its cells in memory (`held`), in runs on disk (`spilled`), or in a list of the caller's that is in C
//! order (`sorted_list`). Its `ends` are one past the highest coordinate on each axis.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::{BitOr, Shl};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ndlake_array::{Cells, Result, SparseSource, fail};
use strength_reduce::StrengthReducedU64;

use super::options::Duplicates;
use super::spool::Spool;
use crate::chunk::spec::TensorSpec;
use ndlake_runtime::parallel;

/// One digit of a sort key.
struct Digit {
    axis: usize,
    part: Part,
    /// How many bits its largest value takes.
    bits: u32,
}

/// What a digit takes from its coordinate.
enum Part {
    Coordinate,
    /// The index of the chunk, for chunks of this length.
    Chunk(StrengthReducedU64),
    /// The position inside the chunk.
    InChunk(StrengthReducedU64),
}

impl Digit {
    #[inline]
    fn of(&self, point: &[u64]) -> u64 {
        match self.part {
            Part::Coordinate => point[self.axis],
            Part::Chunk(len) => point[self.axis] / len,
            Part::InChunk(len) => point[self.axis] % len,
        }
    }
}

/// The digits of the layout's sort key, most significant first, for cells whose coordinates are below `ends`. Cells go
/// chunk by chunk and in C order inside each, or for CSF, in its order of the axes. Digits that are always 0 are left
/// out.
fn digits(spec: &TensorSpec, ends: &[u64]) -> Vec<Digit> {
    let digit = |axis, part, values: u64| Digit { axis, part, bits: 64 - values.saturating_sub(1).leading_zeros() };
    let digits: Vec<Digit> = match spec.layout.chunks() {
        None => spec.storage_order().into_iter().map(|axis| digit(axis, Part::Coordinate, ends[axis])).collect(),
        Some(chunks) => {
            let axes = || chunks.iter().map(|&len| StrengthReducedU64::new(len)).enumerate();
            let outer = axes().map(|(axis, len)| {
                let part = if len.get() == 1 { Part::Coordinate } else { Part::Chunk(len) };
                digit(axis, part, ends[axis].div_ceil(len.get()))
            });
            let inner = axes().map(|(axis, len)| {
                if len.get() < ends[axis] {
                    digit(axis, Part::InChunk(len), len.get())
                } else {
                    digit(axis, Part::Coordinate, ends[axis])
                }
            });
            outer.chain(inner).collect()
        }
    };
    digits.into_iter().filter(|digit| digit.bits > 0).collect()
}

/// Whether the layout stores the cells below `ends` in C order.
pub(super) fn is_c_order(spec: &TensorSpec, ends: &[u64]) -> bool {
    digits(spec, ends).is_sorted_by_key(|digit| digit.axis)
}

/// How many cells one parallel job works on. They stay in the processor's cache.
const JOB_CELLS: usize = 1 << 12;

/// Whether the cells are sorted already, and none is given twice. It answers false if a key needs 64 bits or more.
fn is_in_order(cells: &Cells, digits: &[Digit]) -> Result<bool> {
    let is_sorted = AtomicBool::new(digits.iter().map(|digit| digit.bits).sum::<u32>() < 64);
    parallel::for_each(cells.len().div_ceil(JOB_CELLS), |job| {
        if is_sorted.load(Relaxed) {
            let mut keys = vec![0u64; (cells.len() - job * JOB_CELLS).min(JOB_CELLS + 1)];
            pack_keys(cells, job * JOB_CELLS, digits, &mut keys);
            is_sorted.fetch_and(keys.is_sorted_by(|a, b| a < b), Relaxed);
        }
        Ok(())
    })?;
    Ok(is_sorted.into_inner())
}

/// Shifts the digits of the cells from `first` on into `keys`.
fn pack_keys<K: Key>(cells: &Cells, first: usize, digits: &[Digit], keys: &mut [K]) {
    for digit in digits {
        let pairs = keys.iter_mut().zip(cells.coords()[first * cells.rank()..].chunks_exact(cells.rank()));
        match digit.part {
            Part::Coordinate => pairs.for_each(|(key, point)| *key = *key << digit.bits | point[digit.axis].into()),
            _ => pairs.for_each(|(key, point)| *key = *key << digit.bits | digit.of(point).into()),
        }
    }
}

/// An integer into which digits are packed.
trait Key: Copy + Ord + Send + From<u64> + Into<u128> + Shl<u32, Output = Self> + BitOr<Output = Self> {}
impl Key for u64 {}
impl Key for u128 {}

/// Gives `sink` the cells in sorted order, a part at a time. Duplicates stay in the order in which they were given.
fn stream_sorted(cells: &Cells, digits: &[Digit], mut sink: impl FnMut(Cells) -> Result<()>) -> Result<()> {
    for indices in sorted_indices(cells, digits)?.chunks(32 * JOB_CELLS) {
        let parts: Vec<&[u32]> = indices.chunks(2 * JOB_CELLS).collect();
        for gathered in parallel::map(parts.len(), |part| Ok(cells.gather(parts[part])))? {
            sink(gathered)?;
        }
    }
    Ok(())
}

/// The indices of the cells in sorted order. The sort is stable.
fn sorted_indices(cells: &Cells, digits: &[Digit]) -> Result<Vec<u32>> {
    /// Sorts integers that hold a cell's key in their high bits, and its index in the low `index_bits`.
    fn packed<K: Key>(cells: &Cells, digits: &[Digit], index_bits: u32) -> Result<Vec<u32>> {
        let mut keys = vec![K::from(0); cells.len()];
        parallel::for_each_of(keys.chunks_mut(JOB_CELLS), |job, keys| {
            pack_keys(cells, job * JOB_CELLS, digits, keys);
            keys.iter_mut()
                .zip(job * JOB_CELLS..)
                .for_each(|(key, index)| *key = *key << index_bits | (index as u64).into());
            Ok(())
        })?;
        parallel::sort(&mut keys)?;
        Ok(keys.iter().map(|&key| (key.into() & ((1 << index_bits) - 1)) as u32).collect())
    }

    let index_bits = 64 - (cells.len() as u64).leading_zeros();
    match digits.iter().map(|digit| digit.bits).sum::<u32>() + index_bits {
        ..64 => packed::<u64>(cells, digits, index_bits),
        64..128 => packed::<u128>(cells, digits, index_bits),
        _ => {
            let key = |index: u32| digits.iter().map(move |digit| digit.of(cells.point(index as usize)));
            let mut order: Vec<u32> = (0..cells.len() as u32).collect();
            order.sort_by(|&a, &b| key(a).cmp(key(b)));
            Ok(order)
        }
    }
}

/// Turns sorted cells into batches without duplicates.
struct Combiner<'a> {
    batch: Cells,
    batch_bytes: usize,
    rule: Duplicates,
    duplicates: u64,
    sink: &'a mut dyn FnMut(Cells) -> Result<()>,
}

impl Combiner<'_> {
    #[inline]
    fn push(&mut self, point: &[u64], value: &[u8]) -> Result<()> {
        let coords = self.batch.coords();
        let is_new_point =
            self.batch.is_empty() || coords[coords.len() - point.len()..].iter().zip(point).rev().any(|(a, b)| a != b);
        if is_new_point {
            if self.batch.byte_size() >= self.batch_bytes {
                let next = self.batch.empty();
                (self.sink)(std::mem::replace(&mut self.batch, next))?;
            }
            self.batch.push(point, value);
            return Ok(());
        }

        self.duplicates += 1;
        let dtype = self.batch.dtype();
        let start = self.batch.values().len() - value.len();
        match self.rule {
            Duplicates::Sum => dtype
                .add(&mut self.batch.parts_mut().1[start..], value)
                .map_err(|error| error.about(format_args!("the sum of the cells at {point:?}")))?,
            Duplicates::Last => self.batch.parts_mut().1[start..].copy_from_slice(value),
            Duplicates::Error => fail!(Invalid, "the cell at {point:?} (counting from 0) is given more than once"),
        }
        Ok(())
    }
}

/// Gives `sink` the spooled cells in the order of `spec`'s layout, with duplicates combined by `rule`. Returns how many
/// were duplicates. Batches have about `batch_bytes`, except that cells which are in order already may come all at
/// once.
pub(super) fn drain(
    mut spool: Spool,
    spec: &TensorSpec,
    rule: Duplicates,
    batch_bytes: usize,
    sink: &mut dyn FnMut(Cells) -> Result<()>,
) -> Result<u64> {
    let digits = digits(spec, &spool.ends);
    if let Some(sorted_list) = spool.sorted_list.take() {
        sorted_list.read(|_| true, |cells| spool.hold(cells))?;
    }

    // Cells that are in order already go out all at once, except for CSF. That layout copies the cells when it splits
    // them into ranges, so they must come in small batches.
    if spool.spilled.is_empty() && spec.layout.chunks().is_some() && is_in_order(&spool.held, &digits)? {
        sink(spool.held)?;
        return Ok(0);
    }

    let mut out = Combiner { batch: spool.held.empty(), batch_bytes, rule, duplicates: 0, sink };
    if spool.spilled.is_empty() {
        stream_sorted(&spool.held, &digits, |part| part.iter().try_for_each(|(point, value)| out.push(point, value)))?;
    } else {
        spool.spill()?;
        sort_runs(&mut spool, &digits)?;
        merge_runs(spool, &digits, &mut out)?;
    }
    (out.sink)(out.batch)?;
    Ok(out.duplicates)
}

/// Sorts each spilled run in place.
fn sort_runs(spool: &mut Spool, digits: &[Digit]) -> Result<()> {
    for run in &mut spool.spilled {
        run.read(0, run.len, &mut spool.held)?;
        let mut done = 0;
        stream_sorted(&spool.held, digits, |part| {
            run.write(done, &part)?;
            done += part.len();
            Ok(())
        })?;
    }
    spool.held = spool.held.empty();
    Ok(())
}

/// How far the merge has got in one run.
struct Cursor {
    /// The part of the run that is in memory.
    window: Cells,
    /// How many cells of the run have been merged.
    taken: usize,
}

/// Merges the sorted runs into `out`.
fn merge_runs(mut spool: Spool, digits: &[Digit], out: &mut Combiner<'_>) -> Result<()> {
    let window_cells = (out.batch_bytes / spool.spilled.len() / (8 * spool.ends.len() + 8)).max(256);
    let mut cursors: Vec<Cursor> =
        spool.spilled.iter().map(|_| Cursor { window: spool.held.empty(), taken: 0 }).collect();
    let set_key = |key: &mut Vec<u64>, point: &[u64]| {
        key.iter_mut().zip(digits).for_each(|(part, digit)| *part = digit.of(point))
    };

    // The key of each run's next cell, with the run's index. Of equal cells, that of the earlier run comes first.
    let mut heap = BinaryHeap::new();
    for (index, run) in spool.spilled.iter_mut().enumerate().filter(|(_, run)| run.len > 0) {
        let mut key = vec![0; digits.len()];
        run.read(0, window_cells, &mut cursors[index].window)?;
        set_key(&mut key, cursors[index].window.point(0));
        heap.push(Reverse((key, index)));
    }

    while let Some(mut least) = heap.peek_mut() {
        let Reverse((_, index)) = *least;
        let run = &mut spool.spilled[index];
        let Cursor { window, taken } = &mut cursors[index];
        out.push(window.point(*taken % window_cells), window.value(*taken % window_cells))?;
        *taken += 1;
        if *taken == run.len {
            PeekMut::pop(least);
            continue;
        }
        if taken.is_multiple_of(window_cells) {
            run.read(*taken, window_cells, window)?;
        }
        let Reverse((key, _)) = &mut *least;
        set_key(key, window.point(*taken % window_cells));
    }
    Ok(())
}
