//! The byte ranges at which a dataset's chunks lie in its file, so that a tensor can link to them instead of copying
//! them.
//!
//! A *piece* is a box of cells that a file stores together, with the byte range and the filters that a link needs to
//! read it.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use hdf5_metno_sys::h5d::{
    H5D_fill_time_t, H5D_layout_t, H5Dchunk_iter, H5Dget_create_plist, H5Dget_offset, H5Dget_space,
    H5Dget_storage_size, H5Dget_type,
};
use hdf5_metno_sys::h5f::H5Fget_name;
use hdf5_metno_sys::h5i::hid_t;
use hdf5_metno_sys::h5p::{H5Pget_external_count, H5Pget_fill_time, H5Pget_fill_value, H5Pget_layout};
use hdf5_metno_sys::h5t::{H5T_order_t, H5Tcopy, H5Tequal, H5Tget_size, H5Tset_order};
use ndlake_core::{Filter, Piece, Region, Result, Selection, fail};

use super::driver::ROOT;
use super::library::{DEFAULT, Id, UNLIMITED, copied, h5, h5_id};
use crate::source::blob::Blob;

unsafe extern "C" {
    fn H5Dget_chunk_index_type(dataset: hid_t, kind: *mut c_int) -> c_int;
}

/// `H5D_CHUNK_IDX_EARRAY`, the kind of chunk index of a dataset with one unlimited axis.
const EXTENSIBLE_ARRAY: c_int = 4;

struct StoredChunk {
    /// The chunk's position in the chunk grid, counted in C order.
    number: u64,
    offset: u64,
    length: u32,
    /// A bit for each filter that was skipped.
    skipped: u32,
}

/// The location and encoding of every chunk of one dataset.
#[derive(Default)]
pub(super) struct ChunkIndex {
    shape: Vec<u64>,
    /// The chunk shape. A contiguous dataset counts as one chunk.
    chunks: Vec<u64>,
    filters: Arc<[String]>,
    big_endian: bool,
    /// The one cell that fills a chunk that was never written.
    fill: Vec<u8>,
    /// Where a contiguous dataset begins.
    contiguous: Option<u64>,
    /// The chunks that were written, sorted by number.
    stored: Vec<StoredChunk>,
    /// The most chunks that `stored` may hold.
    room: usize,
}

/// The callback of `H5Dchunk_iter`. It stops the iteration if the chunk is too long or the index is full.
unsafe extern "C" fn push_chunk(
    origin: *const u64,
    skipped: c_uint,
    offset: u64,
    length: u64,
    index: *mut c_void,
) -> c_int {
    // SAFETY: the library passes our own index, and a coordinate for each axis of the dataset.
    let (index, origin) = unsafe {
        let index = &mut *index.cast::<ChunkIndex>();
        let origin = std::slice::from_raw_parts(origin, index.shape.len());
        (index, origin)
    };
    let Ok(length) = u32::try_from(length) else { return -1 };
    if index.stored.len() >= index.room {
        return -1;
    }

    if origin.iter().zip(&index.shape).all(|(at, len)| at < len) {
        index.stored.push(StoredChunk { number: index.number_of(origin), offset, length, skipped });
    }
    0
}

/// Whether the library lists the chunks of this dataset correctly. It gives wrong origins for those of an extensible
/// array that grows along any axis but the first.
fn lists_correctly(dataset: &Id, space: &Id) -> Result<bool> {
    let mut kind = 0;
    h5!(H5Dget_chunk_index_type(dataset.0, &mut kind))?;
    Ok(kind != EXTENSIBLE_ARRAY || space.largest_shape()?.first() == Some(&UNLIMITED))
}

/// The cell, of the type `memory`, that fills the unwritten chunks of a dataset with these creation properties.
fn fill_cell(creation: &Id, memory: &Id) -> Result<Vec<u8>> {
    let mut cell = vec![0u8; h5!(H5Tget_size(memory.0))?];
    let mut fill_time = H5D_fill_time_t::H5D_FILL_TIME_IFSET;
    h5!(H5Pget_fill_time(creation.0, &mut fill_time))?;
    if fill_time != H5D_fill_time_t::H5D_FILL_TIME_NEVER {
        // Without a fill value the cell stays zero.
        let _ = h5!(H5Pget_fill_value(creation.0, memory.0, cell.as_mut_ptr().cast()));
    }
    Ok(cell)
}

impl ChunkIndex {
    /// Lists the chunks of a dataset, in at most `room` bytes of memory. Returns `None` unless the imported file itself
    /// holds the cells, as the type `memory` in either byte order.
    pub fn of(dataset: &Id, memory: &Id, chunks: &[u64], filters: &[Filter], room: usize) -> Result<Option<Self>> {
        let kind = h5_id!(H5Dget_type(dataset.0))?;
        let swapped = h5_id!(H5Tcopy(memory.0))?;
        let creation = h5_id!(H5Dget_create_plist(dataset.0))?;
        let space = h5_id!(H5Dget_space(dataset.0))?;
        let is_little = h5!(H5Tequal(kind.0, memory.0))? > 0;
        let is_big =
            h5!(H5Tset_order(swapped.0, H5T_order_t::H5T_ORDER_BE)).is_ok() && h5!(H5Tequal(kind.0, swapped.0))? > 0;
        // The library knows the imported file by the name `ROOT`. Any other name is that of a file that it refers to.
        let file = copied(|name, size| h5!(H5Fget_name(dataset.0, name, size)).map(drop))?;
        if !(is_little || is_big) || file != ROOT || h5!(H5Pget_external_count(creation.0))? > 0 {
            return Ok(None);
        }

        let mut index = ChunkIndex {
            shape: space.shape()?,
            chunks: chunks.to_vec(),
            filters: filters.iter().map(Filter::to_string).collect(),
            big_endian: !is_little,
            fill: fill_cell(&creation, memory)?,
            room: room / size_of::<StoredChunk>(),
            ..ChunkIndex::default()
        };

        match h5!(H5Pget_layout(creation.0))? {
            H5D_layout_t::H5D_CONTIGUOUS => {
                // After a user block, the library gives an offset even to a dataset that was never written.
                let is_written = h5!(H5Dget_storage_size(dataset.0))? > 0;
                index.chunks = index.shape.clone();
                if is_written {
                    index.contiguous = Some(h5!(H5Dget_offset(dataset.0))?);
                }
            }
            H5D_layout_t::H5D_CHUNKED
                if chunks.len() == index.shape.len() && !chunks.contains(&0) && lists_correctly(dataset, &space)? =>
            {
                let listed = h5!(H5Dchunk_iter(dataset.0, DEFAULT, Some(push_chunk), (&raw mut index).cast()));
                if listed.is_err() && index.stored.len() == index.room {
                    fail!(Limit, "the list of its chunks, of 24 bytes each, exceeds half of the memory budget");
                }
                listed?;
                index.stored.sort_unstable_by_key(|chunk| chunk.number);
            }
            _ => return Ok(None),
        }
        Ok(Some(index))
    }

    /// The position in the chunk grid, counted in C order, of the chunk at `origin`.
    fn number_of(&self, origin: &[u64]) -> u64 {
        let axes = origin.iter().zip(&self.chunks).zip(&self.shape);
        axes.fold(0u64, |number, ((at, step), len)| number.wrapping_mul(len.div_ceil(*step)).wrapping_add(at / step))
    }

    /// A piece for each chunk that overlaps `region`: a byte range of `blob`, or a constant if it was never written.
    pub fn pieces(&self, blob: &Blob, region: &Region) -> Result<Vec<Piece>> {
        let piece = |origin: Vec<u64>| {
            let found = self.stored.binary_search_by_key(&self.number_of(&origin), |chunk| chunk.number);
            let chunk = Region { origin, extent: self.chunks.clone() };
            let (offset, length, skipped) = match (self.contiguous, found.map(|at| &self.stored[at])) {
                (Some(offset), _) => (offset, chunk.volume().saturating_mul(self.fill.len() as u64), 0),
                (_, Ok(stored)) => (stored.offset, stored.length.into(), stored.skipped),
                _ => return Ok(Piece::constant(chunk, self.fill.clone())),
            };
            let Some((file, offset)) = blob.part(offset, length)?.link() else {
                fail!(BadFile, "the file cannot be linked")
            };
            let mut piece = Piece::bare(file, offset, chunk, self.fill.len());
            let applied = self.filters.iter().enumerate().filter(|(index, _)| skipped >> index & 1 == 0);
            piece.filters =
                if skipped == 0 { self.filters.clone() } else { applied.map(|(_, filter)| filter.clone()).collect() };
            if piece.filters.is_empty() && length != piece.size {
                fail!(BadFile, "the chunk {} has {length} bytes instead of {}", piece.region, piece.size);
            }
            piece.length = length;
            piece.big_endian = self.big_endian;
            Ok(piece)
        };
        Selection::of_region(region).grid(&self.chunks).map(piece).collect()
    }
}
