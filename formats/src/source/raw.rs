//! An uncompressed array inside a file, and an array whose axes are reordered.
//!
//! A region of the array lies in the file as *runs* of contiguous bytes. Runs that are close together are read as one
//! *window*, with the gaps between them.

use std::ops::Range;

use ndlake_core::{Array, DType, DenseSource, Piece, Region, Result};

use super::blob::Blob;

/// The most bytes between two runs of one window.
const MAX_GAP: u64 = 16 << 10;
/// A window takes no run that would make it longer than this.
const MAX_WINDOW: u64 = 4 << 20;
/// About how many bytes of windows are read together.
const BYTES_AT_ONCE: u64 = 32 << 20;

/// Windows that are read together.
struct Windows {
    /// The bytes of each window.
    ranges: Vec<Range<u64>>,
    /// The numbers of the runs in each window.
    runs: Vec<Range<u64>>,
}

impl Windows {
    /// Covers the runs from number `next` on, until all `count` are covered or the windows hold enough bytes, and moves
    /// `next` past them. Each run has `run_bytes` bytes, from the offset that `start_of` gives for its number.
    fn plan(next: &mut u64, count: u64, run_bytes: u64, start_of: &mut impl FnMut(u64) -> u64) -> Windows {
        let mut ranges = Vec::<Range<u64>>::new();
        let mut runs = Vec::<Range<u64>>::new();
        let mut bytes = 0;
        while *next < count && bytes < BYTES_AT_ONCE {
            let start = start_of(*next);
            let end = start + run_bytes;
            match (ranges.last_mut(), runs.last_mut()) {
                (Some(window), Some(runs)) if start <= window.end + MAX_GAP && end - window.start <= MAX_WINDOW => {
                    bytes += end - window.end;
                    window.end = end;
                    runs.end = *next + 1;
                }
                _ => {
                    ranges.push(start..end);
                    runs.push(*next..*next + 1);
                    bytes += run_bytes.max(1024);
                }
            }
            *next += 1;
        }
        Windows { ranges, runs }
    }
}

#[derive(Clone)]
pub(crate) struct RawArray {
    blob: Blob,
    dtype: DType,
    shape: Vec<u64>,
    pub fortran_order: bool,
    pub big_endian: bool,
    /// The bytes from one step of the first axis to the next, if other things lie between them.
    record_bytes: Option<u64>,
}

impl RawArray {
    /// Little-endian cells in C order, from byte `start` on.
    pub fn new(blob: &Blob, start: u64, dtype: DType, shape: Vec<u64>) -> Result<Self> {
        let bytes = Region::whole(&shape).volume().saturating_mul(dtype.size() as u64);
        Ok(RawArray {
            blob: blob.part(start, bytes)?,
            dtype,
            shape,
            fortran_order: false,
            big_endian: false,
            record_bytes: None,
        })
    }

    /// Like [`RawArray::new`], but a step of the first axis begins every `stride` bytes, as in the records of NetCDF.
    pub fn in_records(blob: &Blob, start: u64, stride: u64, dtype: DType, shape: Vec<u64>) -> Result<Self> {
        let step = Region::whole(&shape[1..]).volume().saturating_mul(dtype.size() as u64);
        let Some(last) = shape[0].checked_sub(1) else { return RawArray::new(blob, 0, dtype, shape) };
        if stride < step {
            ndlake_core::fail!(BadFile, "records of {stride} bytes cannot hold {step}");
        }
        let blob = blob.part(start, last.saturating_mul(stride).saturating_add(step))?;
        Ok(RawArray {
            blob,
            dtype,
            shape,
            fortran_order: false,
            big_endian: false,
            record_bytes: Some(stride).filter(|&stride| stride != step),
        })
    }

    /// The cells of `region`. Both it and `shape` have the file's own order of axes.
    fn gather(&self, shape: &[u64], region: &Region) -> Result<Vec<u8>> {
        let size = self.dtype.size() as u64;
        // The axes from `split` on are contiguous in the file.
        let split = (0..shape.len())
            .rfind(|&axis| region.extent[axis] != shape[axis])
            .unwrap_or(0)
            .max(self.record_bytes.is_some().into());
        let run = Region::whole(&region.extent[split..]).volume() * size;
        let outer = Region { origin: region.origin[..split].to_vec(), extent: region.extent[..split].to_vec() };
        let mut point = region.origin.clone();
        // The offset of a run, by its number.
        let mut start_of = |index: u64| {
            outer.point_at(index, &mut point[..split]);
            let inner = point.iter().zip(shape).skip(self.record_bytes.is_some().into());
            inner.fold(0, |offset, (at, len)| offset * len + at) * size
                + self.record_bytes.map_or(0, |stride| point[0] * stride)
        };
        if region.volume() == 0 {
            return Ok(Vec::new());
        }
        if outer.volume() == 1 {
            return Ok(self.blob.read(start_of(0), run)?.into());
        }

        let mut cells = Vec::with_capacity((region.volume() * size) as usize);
        let mut next = 0;
        while next < outer.volume() {
            let Windows { ranges, runs } = Windows::plan(&mut next, outer.volume(), run, &mut start_of);
            for ((bytes, window), runs) in self.blob.read_many(&ranges)?.iter().zip(&ranges).zip(runs) {
                for index in runs {
                    cells.extend_from_slice(&bytes[(start_of(index) - window.start) as usize..][..run as usize]);
                }
            }
        }
        Ok(cells)
    }
}

impl DenseSource for RawArray {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let stored =
            |axes: &[u64]| if self.fortran_order { axes.iter().rev().copied().collect() } else { axes.to_vec() };
        let region = Region { origin: stored(&region.origin), extent: stored(&region.extent) };
        let array = Array::new(self.dtype, &region.extent, self.gather(&stored(&self.shape), &region)?)?
            .with_big_endian(self.big_endian);
        Ok(if self.fortran_order { array.transposed() } else { array })
    }

    /// A link takes the whole array as one byte range of the file, whatever region is asked for.
    fn pieces(&self, _: &Region) -> Result<Option<Vec<Piece>>> {
        let Some((file, offset)) = self.blob.link() else { return Ok(None) };
        let mut order = Vec::from_iter(0..self.shape.len());
        if self.fortran_order {
            order.reverse();
        }
        let mut piece =
            Piece::bare(file, offset, Region::whole(&self.shape).before_permuting(&order), self.dtype.size());
        if let Some(stride) = self.record_bytes
            && let Some(first) = piece.strides.first_mut()
        {
            *first = stride;
        }
        piece.length = self.blob.len;
        piece.size = self.blob.len;
        piece.big_endian = self.big_endian;
        Ok(Some(vec![piece.permuted(&order)]))
    }
}

/// An array with axis `order[i]` as its `i`-th.
pub(crate) struct Reordered {
    array: Box<dyn DenseSource>,
    order: Vec<usize>,
    shape: Vec<u64>,
}

impl Reordered {
    pub fn new(array: Box<dyn DenseSource>, order: Vec<usize>) -> Result<Self> {
        if order.len() != array.shape().len() || !(0..order.len()).all(|axis| order.contains(&axis)) {
            ndlake_core::fail!(BadFile, "{order:?} is no order of {} axes", array.shape().len());
        }
        Ok(Reordered { shape: order.iter().map(|&axis| array.shape()[axis]).collect(), array, order })
    }
}

impl DenseSource for Reordered {
    fn dtype(&self) -> DType {
        self.array.dtype()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        Ok(self.array.read(&region.before_permuting(&self.order))?.permuted(&self.order))
    }
}
