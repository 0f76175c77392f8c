//! Dense cells in memory, and where dense cells come from.

use std::borrow::Cow;

use crate::dtype::DType;
use crate::error::Result;
use crate::fail;
use crate::lanes::{self, Lane};
use crate::limits::byte_size;
use crate::piece::Piece;
use crate::region::{Region, c_strides};
use crate::selection::Selection;
use crate::text;

/// Dense cells that can be read one box at a time, from several threads.
pub trait DenseSource: Sync {
    /// The type of the cells.
    fn dtype(&self) -> DType;
    /// The length of each axis.
    fn shape(&self) -> &[u64];
    /// The cells of `region`, which lies inside the shape.
    fn read(&self, region: &Region) -> Result<Array<'_>>;
    /// Where the source has cells, if it is vast and nearly all of it is one value. A write then reads only those
    /// parts.
    fn occupied(&self) -> Option<Occupied> {
        None
    }
    /// Pieces of files that cover `region` and may reach beyond it, if a write is to link to these cells and not copy
    /// them.
    fn pieces(&self, _region: &Region) -> Result<Option<Vec<Piece>>> {
        Ok(None)
    }
}

/// The parts of a [`DenseSource`] that are worth reading.
#[derive(Debug, Clone)]
pub struct Occupied {
    /// Boxes that do not overlap.
    pub regions: Vec<Region>,
    /// The bytes of every cell outside them.
    pub fill: Vec<u8>,
}

/// An owned or borrowed array with any strides and either byte order.
#[derive(Debug, Clone)]
pub struct Array<'a> {
    dtype: DType,
    shape: Vec<u64>,
    strides: Vec<i64>,
    offset: usize,
    bytes: Cow<'a, [u8]>,
    big_endian: bool,
    /// For text, the cells. `bytes` then holds, for each cell, the eight-byte offset at which it begins in `texts`.
    texts: Cow<'a, [u8]>,
}

/// The bytes that one cell takes in an array's strided buffer. For text, that buffer holds offsets.
fn width(dtype: DType) -> usize {
    if dtype.is_text() { size_of::<usize>() } else { dtype.size() }
}

impl<'a> Array<'a> {
    /// Little-endian cells in C order.
    pub fn new(dtype: DType, shape: &[u64], bytes: impl Into<Cow<'a, [u8]>>) -> Result<Self> {
        let bytes = bytes.into();
        let size = byte_size(shape, width(dtype))?;
        if dtype.is_text() {
            let starts: Vec<u8> = dtype.starts(&bytes)?.into_iter().flat_map(usize::to_le_bytes).collect();
            if starts.len() != size {
                fail!(Invalid, "{} {dtype} cells do not have the shape {shape:?}", dtype.count(&bytes));
            }
            return Ok(Array { dtype, texts: bytes, ..Array::new(DType::UInt64, shape, starts)? });
        }
        if bytes.len() != size {
            fail!(Invalid, "{dtype} cells of shape {shape:?} take {size} bytes, not {}", bytes.len());
        }
        Array::strided(dtype, shape, &c_strides(shape, dtype.size()), 0, bytes)
    }

    /// Numbers at `offset + index · strides` bytes. Strides may be negative, or zero to broadcast.
    pub fn strided(
        dtype: DType,
        shape: &[u64],
        strides: &[i64],
        offset: usize,
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Result<Self> {
        if dtype.is_text() {
            fail!(Invalid, "{dtype} cells have no fixed size, and so no strides");
        }
        let bytes = bytes.into();
        let mut low = offset as i128;
        let mut end = offset as i128 + dtype.size() as i128;
        for (&len, &stride) in shape.iter().zip(strides) {
            let reach = i128::from(len.saturating_sub(1)) * i128::from(stride);
            low = low.saturating_add(reach.min(0));
            end = end.saturating_add(reach.max(0));
        }
        if strides.len() != shape.len() || !shape.contains(&0) && (low < 0 || end > bytes.len() as i128) {
            fail!(Invalid, "strides {strides:?} for shape {shape:?} reach outside a buffer of {} bytes", bytes.len());
        }
        Ok(Array {
            dtype,
            shape: shape.to_vec(),
            strides: strides.to_vec(),
            offset,
            bytes,
            big_endian: false,
            texts: Cow::default(),
        })
    }

    /// For each axis, the bytes from one cell to the next.
    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    /// The same cells with axis `order[i]` as the `i`-th. `order` lists each axis once.
    pub fn permuted(self, order: &[usize]) -> Self {
        let (shape, strides) = order.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Array { shape, strides, ..self }
    }

    /// Says whether the buffer's cells are big-endian.
    pub fn with_big_endian(mut self, big_endian: bool) -> Self {
        self.big_endian = big_endian && !self.dtype.is_text();
        self
    }

    /// The same cells with the order of the axes reversed.
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// The same cells with a new first axis of length 1.
    pub fn with_leading_axis(mut self) -> Self {
        self.shape.insert(0, 1);
        self.strides.insert(0, 0);
        self
    }

    /// The same cells, repeated along the axes of length 1 and along new first ones to have `shape`.
    pub fn broadcast(mut self, shape: &[u64]) -> Result<Self> {
        while self.shape.len() < shape.len() {
            self = self.with_leading_axis();
        }
        if self.shape.len() > shape.len() || self.shape.iter().zip(shape).any(|(own, len)| own != len && *own != 1) {
            fail!(Invalid, "cannot broadcast shape {:?} to {shape:?}", self.shape);
        }
        for (stride, &len) in self.strides.iter_mut().zip(&self.shape) {
            if len == 1 {
                *stride = 0;
            }
        }
        Ok(Array { shape: shape.to_vec(), ..self })
    }

    /// The cells, little-endian and in C order. Copies only if they are not so already.
    pub fn into_bytes(self) -> Result<Cow<'a, [u8]>> {
        if self.dtype.is_text() {
            let count = byte_size(&self.shape, size_of::<&[u8]>())? / size_of::<&[u8]>();
            let mut texts = vec![&[][..]; count];
            let axes = self.strides.iter().zip(c_strides(&self.shape, 1)).zip(&self.shape);
            self.place_texts(axes.map(|((&from, to), &len)| vec![Lane::along(from, to, len)]).collect(), 0, &mut texts);
            return Ok(texts.concat().into());
        }

        let size = byte_size(&self.shape, self.dtype.size())?;
        let cell = self.dtype.size();
        let strides = c_strides(&self.shape, cell);
        if !self.big_endian && self.strides == strides && size > 0 {
            match self.bytes {
                Cow::Borrowed(bytes) => return Ok(Cow::Borrowed(&bytes[self.offset..][..size])),
                Cow::Owned(bytes) if bytes.len() == size => return Ok(Cow::Owned(bytes)),
                Cow::Owned(_) => {}
            }
        }

        let mut cells = vec![0; size];
        let axes =
            (0..strides.len()).map(|axis| vec![Lane::along(self.strides[axis], strides[axis], self.shape[axis])]);
        self.copy(axes.collect(), 0, &mut cells);
        Ok(cells.into())
    }

    /// [`Array::copy`] for text. The target's side of the lanes counts cells, not bytes.
    pub fn place_texts<'s>(&'s self, axes: Vec<Vec<Lane>>, shift: i64, target: &mut [&'s [u8]]) {
        let start = |from: usize| self.bytes[from..].first_chunk().map_or(0, |start| usize::from_le_bytes(*start));
        lanes::walk(axes, self.offset as i64 + shift, 0, &mut |lane| {
            lane.steps().for_each(|(from, to)| target[to] = text::cell_at(&self.texts, start(from)))
        });
    }

    /// Copies numbers to `target`, as little-endian. `axes` has the lanes of each axis: evenly spaced runs of byte
    /// offsets in this array and in `target`. `shift` is added to the offsets in this array.
    pub fn copy(&self, axes: Vec<Vec<Lane>>, shift: i64, target: &mut [u8]) {
        let size = self.dtype.size();
        lanes::walk(axes, self.offset as i64 + shift, 0, &mut |lane| {
            lane.copy(&self.bytes, target, size);
            if self.big_endian && lane.to_step == size as i64 {
                self.dtype.swap_bytes(&mut target[lane.to as usize..][..lane.count as usize * size]);
            } else if self.big_endian {
                for index in 0..lane.count {
                    self.dtype.swap_bytes(&mut target[(lane.to + index * lane.to_step) as usize..][..size]);
                }
            }
        });
    }
}

impl DenseSource for Array<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        Selection::of_region(region).check(&self.shape)?;
        let shift: i64 = region.origin.iter().zip(&self.strides).map(|(&at, stride)| at as i64 * stride).sum();
        Ok(Array {
            shape: region.extent.clone(),
            strides: self.strides.clone(),
            offset: (self.offset as i64 + shift).max(0) as usize,
            bytes: Cow::Borrowed(&self.bytes),
            texts: Cow::Borrowed(&self.texts),
            ..*self
        })
    }
}
