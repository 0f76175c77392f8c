//! The byte ranges at which the chunks of a Zarr array lie, so that a tensor can link to them instead of copying them.
//!
//! A chunk is either a whole file, or a part of a *shard*: a file of several chunks, with an index of their ranges. A
//! *piece* is a box of cells that a file stores together, with the byte range and the filters that a link needs to read
//! it.

use std::sync::Arc;

use bytes::Bytes;
use hashlink::LruCache;
use ndlake_core::{DType, Filter, Piece, Region, Result, Selection, fail};
use parking_lot::Mutex;
use serde_json::Value;

use super::codec_list::{codec_name, codecs, is_big_endian};
use super::codecs::filter;
use super::items::Items;
use crate::source::blob::Blob;

/// How the cells of a chunk become bytes.
struct Coding {
    /// For each axis of a stored chunk, the axis of the array that it is.
    order: Vec<usize>,
    big_endian: bool,
    filters: Arc<[String]>,
}

impl Coding {
    /// `None` unless each codec is a transposition, `bytes`, or a filter that a link can name.
    fn of(codecs: &[Value], dtype: DType, mut order: Vec<usize>, mut big_endian: bool) -> Option<Self> {
        let mut filters = Vec::new();
        for codec in codecs {
            match codec_name(codec) {
                "transpose" if filters.is_empty() => {
                    let permutation: Vec<usize> =
                        serde_json::from_value(codec["configuration"]["order"].clone()).ok()?;
                    order = permutation.into_iter().map(|axis| order.get(axis).copied()).collect::<Option<_>>()?;
                }
                "bytes" if is_big_endian(codec) => {
                    // Earlier filters would have worked on little-endian cells, which a link cannot express.
                    if !filters.is_empty() {
                        return None;
                    }
                    big_endian = true;
                }
                "bytes" => {}
                "crc32c" if codec["id"].is_null() && codec["configuration"]["location"] != "start" => {
                    filters.push(Filter::Crc32c)
                }
                _ => filters.push(filter(codec, &Items::Numbers(dtype))?),
            }
        }
        Some(Coding { order, big_endian, filters: filters.iter().map(Filter::to_string).collect() })
    }
}

/// How the chunks of an array are packed into shards.
struct Sharding {
    /// The shape of a chunk within a shard.
    inner: Vec<u64>,
    index_is_first: bool,
    index_has_checksum: bool,
    /// The indexes that were read last, by the origin of their shard.
    indexes: Mutex<LruCache<Vec<u64>, Bytes>>,
}

/// How an array's cells are laid out in the files of its store.
pub(crate) struct Layout {
    /// The shape that one file holds: a chunk, or a shard.
    chunks: Vec<u64>,
    coding: Coding,
    sharding: Option<Sharding>,
}

/// A chunk shape, unless it is malformed or has a length of zero.
fn lengths(shape: &Value) -> Option<Vec<u64>> {
    serde_json::from_value(shape.clone()).ok().filter(|shape: &Vec<u64>| !shape.contains(&0))
}

impl Sharding {
    fn of(settings: &Value, shard: &[u64]) -> Option<Self> {
        let inner = lengths(&settings["chunk_shape"])?;
        let index = settings["index_codecs"].as_array()?;
        let index_has_checksum = match Vec::from_iter(index.iter().map(codec_name))[..] {
            _ if index.iter().any(is_big_endian) => return None,
            ["bytes"] => false,
            ["bytes", "crc32c"] => true,
            _ => return None,
        };
        let divides = inner.len() == shard.len() && shard.iter().zip(&inner).all(|(outer, inner)| outer % inner == 0);
        let index_is_first = settings["index_location"] == "start";
        let indexes = Mutex::new(LruCache::new(64));
        divides.then_some(Sharding { inner, index_is_first, index_has_checksum, indexes })
    }

    /// The bytes of the chunk at `origin`, or `None` if it is not stored. `blob` is the file of the region `shard`.
    fn find(&self, blob: &Blob, shard: &Region, origin: &[u64]) -> Result<Option<Blob>> {
        let counts = Vec::from_iter(shard.extent.iter().zip(&self.inner).map(|(outer, inner)| outer / inner));
        let known = self.indexes.lock().get(&shard.origin).cloned();
        let index = known.map_or_else(|| self.read_index(blob, Region::whole(&counts).volume()), Ok)?;
        self.indexes.lock().insert(shard.origin.clone(), index.clone());

        // The index has an offset and a length for each chunk, in C order.
        let number = (0..counts.len())
            .fold(0, |number, axis| number * counts[axis] + (origin[axis] - shard.origin[axis]) / self.inner[axis]);
        let word = |at: u64| u64::from_le_bytes(index.as_chunks().0[at as usize]);
        let offset = word(2 * number);
        let length = word(2 * number + 1);
        if offset == u64::MAX { Ok(None) } else { blob.part(offset, length).map(Some) }
    }

    fn read_index(&self, blob: &Blob, count: u64) -> Result<Bytes> {
        let len = count.saturating_mul(16).saturating_add(if self.index_has_checksum { 4 } else { 0 });
        let index = blob.read(if self.index_is_first { 0 } else { blob.len.saturating_sub(len) }, len)?;
        Ok(if self.index_has_checksum { Filter::Crc32c.undo(&index, index.len())?.into() } else { index })
    }
}

impl Layout {
    /// Reads the layout from unmodified metadata of either version. `None` if the array cannot be linked.
    pub fn of(metadata: &Value, dtype: DType) -> Option<Self> {
        let regular = Some(&metadata["chunk_grid"]).filter(|grid| grid["name"] == "regular");
        let chunks = lengths(regular.map_or(&metadata["chunks"], |grid| &grid["configuration"]["chunk_shape"]))?;
        let mut order = Vec::from_iter(0..chunks.len());
        if metadata["order"] == "F" {
            order.reverse();
        }
        let big_endian = metadata["dtype"].as_str().is_some_and(|code| code.starts_with('>'));
        let (coding, sharding) = match &codecs(metadata)[..] {
            [only] if codec_name(only) == "sharding_indexed" => {
                let settings = &only["configuration"];
                (Coding::of(&codecs(settings), dtype, order, false)?, Some(Sharding::of(settings, &chunks)?))
            }
            all => (Coding::of(all, dtype, order, big_endian)?, None),
        };
        let is_permutation =
            (0..chunks.len()).all(|axis| coding.order.contains(&axis)) && coding.order.len() == chunks.len();
        is_permutation.then_some(Layout { chunks, coding, sharding })
    }

    /// A piece for each chunk that overlaps `region`, or `None` if one of the files cannot be linked. `find` gives the
    /// file of the chunk or shard at some indices of the grid.
    pub fn pieces(
        &self,
        region: &Region,
        fill: &[u8],
        find: impl Fn(&[u64]) -> Result<Option<Blob>>,
    ) -> Result<Option<Vec<Piece>>> {
        let Coding { order, big_endian, filters } = &self.coding;
        let mut pieces = Vec::new();
        let inner = self.sharding.as_ref().map_or(&self.chunks, |sharding| &sharding.inner);
        let inverse_order =
            Vec::from_iter((0..order.len()).filter_map(|axis| order.iter().position(|&own| own == axis)));
        for origin in Selection::of_region(region).grid(inner) {
            let indices = Vec::from_iter(origin.iter().zip(&self.chunks).map(|(at, len)| at / len));
            let mut blob = find(&indices)?;
            if let (Some(sharding), Some(file)) = (&self.sharding, &blob) {
                let corner = indices.iter().zip(&self.chunks).map(|(index, len)| index * len).collect();
                blob = sharding.find(file, &Region { origin: corner, extent: self.chunks.clone() }, &origin)?;
            }
            let chunk = Region { origin, extent: inner.clone() };
            let Some(blob) = blob else {
                pieces.push(Piece::constant(chunk, fill.to_vec()));
                continue;
            };

            let Some((file, offset)) = blob.link() else { return Ok(None) };
            let mut piece =
                Piece::bare(file, offset, chunk.before_permuting(&inverse_order), fill.len()).permuted(&inverse_order);
            if filters.is_empty() && blob.len != piece.size {
                fail!(BadFile, "the chunk {chunk} has {} bytes instead of {}", blob.len, piece.size);
            }
            piece.length = blob.len;
            piece.filters = filters.clone();
            piece.big_endian = *big_endian;
            pieces.push(piece);
        }
        Ok(Some(pieces))
    }
}
