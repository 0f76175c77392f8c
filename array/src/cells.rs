//! Sparse cells in memory, and where sparse cells come from.

use std::cmp::Ordering;
use std::ops::Range;

use crate::dtype::DType;
use crate::error::Result;
use crate::fail;
use crate::limits::MAX_RANK;
use crate::region::Region;

/// Cells that can be streamed once, in any order and with repeated coordinates.
pub trait SparseSource: Sync {
    /// The type of the cells.
    fn dtype(&self) -> DType;
    /// The number of axes.
    fn rank(&self) -> usize;
    /// The shape, if the source states one. Otherwise it ends at the highest coordinates.
    fn shape(&self) -> Option<Vec<u64>>;
    /// The bytes of the cells that the source does not list. `None` means that they have the tensor's fill value.
    fn fill(&self) -> Option<&[u8]> {
        None
    }
    /// Gives every cell to `sink`, in batches of a few megabytes.
    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()>;
    /// The same cells, if they are in memory.
    fn as_list(&self) -> Option<&dyn CellList> {
        None
    }
}

/// Cells of which any part is quick to read, again and again.
pub trait CellList: Sync {
    /// The number of cells.
    fn count(&self) -> usize;
    /// The cells whose numbers are in `range`.
    fn part(&self, range: Range<usize>) -> Result<Cells>;
}

/// A list of coordinates with their values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cells {
    dtype: DType,
    rank: usize,
    pub(crate) coords: Vec<u64>,
    pub(crate) values: Vec<u8>,
    /// For text, where each value begins.
    starts: Vec<usize>,
}

/// Calls `work` with the rank. Ranks 1 to 4 are passed as constants, so that the compiler unrolls the loops of `work`.
#[inline(always)]
pub fn with_rank<R>(rank: usize, mut work: impl FnMut(usize) -> R) -> R {
    match rank {
        1 => work(1),
        2 => work(2),
        3 => work(3),
        4 => work(4),
        _ => work(rank),
    }
}

impl Cells {
    /// An empty list.
    pub fn new(dtype: DType, rank: usize) -> Self {
        Cells { dtype, rank, coords: Vec::new(), values: Vec::new(), starts: Vec::new() }
    }

    /// Cells from their coordinates and values. `coords` holds `rank` numbers for each little-endian cell of `values`.
    pub fn from_parts(dtype: DType, rank: usize, coords: Vec<u64>, values: Vec<u8>) -> Result<Self> {
        let starts = if dtype.is_text() { dtype.starts(&values)? } else { Vec::new() };
        if !dtype.is_text() && !values.len().is_multiple_of(dtype.size()) || coords.len() != dtype.count(&values) * rank
        {
            fail!(
                Invalid,
                "{} coordinates of rank {rank} do not match {} bytes of {dtype}",
                coords.len(),
                values.len()
            );
        }
        Ok(Cells { dtype, rank, coords, values, starts })
    }

    /// Cells from one array of little-endian `i64` coordinates for each axis.
    pub fn from_axes(dtype: DType, axes: &[std::borrow::Cow<'_, [u8]>], values: Vec<u8>) -> Result<Self> {
        let count = dtype.count(&values);
        if axes.iter().any(|axis| axis.len() != 8 * count) {
            fail!(Invalid, "every axis must have a coordinate for each of the {count} values");
        }

        // The bitwise or of all coordinates has its sign bit set if any coordinate is negative.
        let mut all_bits = 0;
        let mut coords = vec![0; count * axes.len()];
        let columns: Vec<&[[u8; 8]]> = axes.iter().map(|axis| &axis.as_chunks().0[..count]).collect();
        with_rank(
            axes.len(),
            #[inline(always)]
            |rank| {
                for (index, point) in coords.chunks_exact_mut(rank.max(1)).enumerate() {
                    for (at, column) in point.iter_mut().zip(&columns[..rank]) {
                        *at = u64::from_le_bytes(column[index]);
                        all_bits |= *at;
                    }
                }
            },
        );
        if (all_bits as i64) < 0 {
            fail!(OutOfRange, "the coordinate {} is negative", coords.iter().fold(0, |low, &at| low.min(at as i64)));
        }
        Cells::from_parts(dtype, axes.len(), coords, values)
    }

    /// The coordinates and the values, as [`Cells::from_parts`] takes them.
    pub fn into_parts(self) -> (Vec<u64>, Vec<u8>) {
        (self.coords, self.values)
    }

    /// The number of cells.
    #[inline]
    pub fn len(&self) -> usize {
        if self.dtype.is_text() { self.starts.len() } else { self.values.len() / self.dtype.size() }
    }

    /// Whether there are no cells.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// All coordinates, one cell after another.
    #[inline]
    pub fn coords(&self) -> &[u64] {
        &self.coords
    }

    /// All values.
    #[inline]
    pub fn values(&self) -> &[u8] {
        &self.values
    }

    /// The coordinates of one cell.
    #[inline]
    pub fn point(&self, index: usize) -> &[u64] {
        &self.coords[index * self.rank..][..self.rank]
    }

    /// The bytes of one cell.
    #[inline]
    pub fn value(&self, index: usize) -> &[u8] {
        &self.values[self.start(index)..self.start(index + 1)]
    }

    /// Where the value of a cell begins in `values`.
    #[inline]
    fn start(&self, index: usize) -> usize {
        if self.dtype.is_text() {
            self.starts.get(index).copied().unwrap_or(self.values.len())
        } else {
            index * self.dtype.size()
        }
    }

    /// Each cell's coordinates and bytes.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&[u64], &[u8])> {
        self.dtype.split(&self.values).enumerate().map(|(index, value)| (self.point(index), value))
    }

    /// Adds a cell.
    ///
    /// # Panics
    /// If `point` or `value` has the wrong length.
    #[inline]
    pub fn push(&mut self, point: &[u64], value: &[u8]) {
        assert!(point.len() == self.rank && self.dtype.is_cell(value), "a cell of another rank or dtype");
        if self.dtype.is_text() {
            self.starts.push(self.values.len());
        }
        self.coords.extend_from_slice(point);
        self.values.extend_from_slice(value);
    }

    /// Removes all cells and keeps the memory.
    pub fn clear(&mut self) {
        self.coords.clear();
        self.values.clear();
        self.starts.clear();
    }

    /// The cells for which `keep` is true.
    pub fn filter(&self, mut keep: impl FnMut(&[u64], &[u8]) -> bool) -> Cells {
        let mut kept = self.empty();
        for (point, value) in self.iter() {
            if keep(point, value) {
                kept.push(point, value);
            }
        }
        kept
    }

    /// An empty list of the same dtype and rank.
    pub fn empty(&self) -> Cells {
        Cells::new(self.dtype, self.rank)
    }

    /// The memory that the cells take.
    #[inline]
    pub fn byte_size(&self) -> usize {
        8 * self.coords.len() + self.values.len()
    }

    /// Changes the number of cells to `count`, by adding cells of zeros or dropping the last ones.
    pub fn resize(&mut self, count: usize) {
        self.coords.resize(count * self.rank, 0);
        let kept = count.min(self.len());
        let size = self.dtype.size();
        let end = self.start(kept);
        self.values.truncate(end);
        self.values.resize(end + (count - kept) * size, 0);
        if self.dtype.is_text() {
            self.starts.truncate(kept);
            self.starts.extend((end..self.values.len()).step_by(size));
        }
    }

    /// All coordinates and all values, to be changed. A text cell must keep its length.
    #[inline]
    pub fn parts_mut(&mut self) -> (&mut [u64], &mut [u8]) {
        (&mut self.coords, &mut self.values)
    }

    /// Makes room for `count` more cells.
    pub fn reserve(&mut self, count: usize) {
        self.coords.reserve(count * self.rank);
        self.values.reserve(count * self.dtype.size());
    }

    /// Whether the cells, which have at least one axis, are in C order and none is given twice.
    pub fn is_ascending(&self) -> bool {
        with_rank(
            self.rank,
            #[inline(always)]
            |rank| {
                // Neighbours are compared without branches, from the last axis to the first.
                let points = self.coords.chunks_exact(rank);
                points.clone().zip(points.skip(1)).fold(true, |all, (a, b)| {
                    all & (0..rank).rev().fold(false, |less, axis| (a[axis] < b[axis]) | (a[axis] == b[axis]) & less)
                })
            },
        )
    }

    /// Adds some cells of `other`, which has the same dtype and rank.
    #[inline]
    pub fn extend(&mut self, other: &Cells, range: Range<usize>) {
        let bytes = other.start(range.start)..other.start(range.end);
        self.coords.extend_from_slice(&other.coords[range.start * self.rank..range.end * self.rank]);
        if self.dtype.is_text() {
            self.starts.extend(other.starts[range].iter().map(|start| start - bytes.start + self.values.len()));
        }
        self.values.extend_from_slice(&other.values[bytes]);
    }

    /// The cells with these indices. The loops are tight, so that many cache misses overlap.
    pub fn gather(&self, indices: &[u32]) -> Cells {
        #[inline(always)]
        fn rows<T: Copy + Default>(items: &[T], width: usize, indices: &[u32]) -> Vec<T> {
            let mut rows = vec![T::default(); indices.len() * width];
            for (row, &index) in rows.chunks_exact_mut(width.max(1)).zip(indices) {
                row.copy_from_slice(&items[index as usize * width..][..width]);
            }
            rows
        }
        if self.dtype.is_text() {
            let mut picked = self.empty();
            for &index in indices {
                picked.extend(self, index as usize..index as usize + 1);
            }
            return picked;
        }
        let coords = with_rank(
            self.rank,
            #[inline(always)]
            |rank| rows(&self.coords, rank, indices),
        );
        let values = match self.dtype.size() {
            4 => rows(&self.values, 4, indices),
            8 => rows(&self.values, 8, indices),
            size => rows(&self.values, size, indices),
        };
        Cells { coords, values, ..self.empty() }
    }

    /// A copy of some cells.
    pub fn slice(&self, range: Range<usize>) -> Cells {
        let mut part = self.empty();
        part.extend(self, range);
        part
    }

    /// The index of the first cell, from `from` on, for which `before` is false. All cells for which it is true must
    /// come first.
    pub fn partition_point(&self, from: usize, before: impl Fn(&[u64]) -> bool) -> usize {
        let mut low = from;
        let mut high = self.len();
        while low < high {
            let middle = low + (high - low) / 2;
            if before(self.point(middle)) { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// Makes axis `order[i]` the `i`-th.
    pub fn permute(&mut self, order: &[usize]) {
        if order.is_sorted() {
            return;
        }
        let mut old = vec![0; self.rank];
        for point in self.coords.chunks_exact_mut(self.rank) {
            old.copy_from_slice(point);
            for (at, &axis) in point.iter_mut().zip(order) {
                *at = old[axis];
            }
        }
    }

    /// The smallest box around the cells, if there are any.
    pub fn bounds(&self) -> Option<Region> {
        if self.coords.is_empty() {
            return None;
        }
        let (low, high) = with_rank(
            self.rank,
            #[inline(always)]
            |rank| {
                let mut low = [u64::MAX; MAX_RANK];
                let mut high = [0; MAX_RANK];
                for point in self.coords.chunks_exact(rank.max(1)) {
                    for axis in 0..rank.min(MAX_RANK) {
                        low[axis] = low[axis].min(point[axis]);
                        high[axis] = high[axis].max(point[axis]);
                    }
                }
                (low, high)
            },
        );
        let spans = low.into_iter().zip(high).take(self.rank).map(|(low, high)| (low, (high - low).saturating_add(1)));
        let (origin, extent) = spans.unzip();
        Some(Region { origin, extent })
    }

    /// Visits each coordinate of two sorted lists, in order, with its value on either side.
    pub fn zip_sorted(&self, other: &Cells, mut visit: impl FnMut(&[u64], Option<&[u8]>, Option<&[u8]>)) {
        let mut left = self.iter().peekable();
        let mut right = other.iter().peekable();
        loop {
            let order = match (left.peek(), right.peek()) {
                (Some(&(a, _)), Some(&(b, _))) => a.cmp(b),
                (Some(_), None) => Ordering::Less,
                _ => Ordering::Greater,
            };
            let a = left.next_if(|_| order.is_le());
            let b = right.next_if(|_| order.is_ge());
            let Some((point, _)) = a.or(b) else { return };
            visit(point, a.map(|(_, value)| value), b.map(|(_, value)| value));
        }
    }

    /// These sorted cells with the sorted `changes` on top. A change to `fill` removes a cell.
    pub fn overlaid(&self, changes: &Cells, fill: &[u8]) -> Cells {
        let mut merged = self.empty();
        merged.reserve(self.len() + changes.len());
        self.zip_sorted(changes, |point, old, new| {
            if let Some(value) = new.or(old).filter(|&value| value != fill) {
                merged.push(point, value);
            }
        });
        merged
    }
}

impl SparseSource for Cells {
    #[inline]
    fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    fn rank(&self) -> usize {
        self.rank
    }

    fn shape(&self) -> Option<Vec<u64>> {
        None
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        sink(self)
    }

    fn as_list(&self) -> Option<&dyn CellList> {
        Some(self)
    }
}

impl CellList for Cells {
    fn count(&self) -> usize {
        self.len()
    }

    fn part(&self, range: Range<usize>) -> Result<Cells> {
        Ok(self.slice(range))
    }
}
