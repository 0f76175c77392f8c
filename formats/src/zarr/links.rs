//! Where the cells of a Zarr array lie: in its chunks' files, or within its shards.

use std::sync::Arc;

use bytes::Bytes;
use hashlink::LruCache;
use ndlake_core::{DType, Filter, Piece, Region, Result, Selection, fail};
use parking_lot::Mutex;
use serde_json::Value;

use super::codecs::{Items, codec_name, codecs, filter};
use crate::source::blob::Blob;

/// How the cells of a chunk become bytes.
struct Coding {
    /// For each stored axis, the array's.
    order: Vec<usize>,
    big_endian: bool,
    filters: Arc<[String]>,
}

impl Coding {
    /// `None` unless it is transposing, `bytes` and filters that a link can name.
    fn of(codecs: &[Value], dtype: DType, mut order: Vec<usize>, mut big_endian: bool) -> Option<Self> {
        let mut filters = Vec::new();
        for codec in codecs {
            match codec_name(codec) {
                "transpose" if filters.is_empty() => {
                    let own: Vec<usize> = serde_json::from_value(codec["configuration"]["order"].clone()).ok()?;
                    order = own.into_iter().map(|axis| order.get(axis).copied()).collect::<Option<_>>()?;
                }
                // The filters before it work on little-endian cells.
                "bytes" if codec["configuration"]["endian"] == "big" => {
                    big_endian = filters.is_empty().then_some(true)?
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

struct Sharding {
    /// The shape of a chunk within a shard.
    inner: Vec<u64>,
    index_is_first: bool,
    index_has_checksum: bool,
    /// By the origin of the shard.
    indexes: Mutex<LruCache<Vec<u64>, Bytes>>,
}

pub(crate) struct Layout {
    chunks: Vec<u64>,
    coding: Coding,
    sharding: Option<Sharding>,
}

fn lengths(shape: &Value) -> Option<Vec<u64>> {
    serde_json::from_value(shape.clone()).ok().filter(|shape: &Vec<u64>| !shape.contains(&0))
}

impl Sharding {
    fn of(settings: &Value, shard: &[u64]) -> Option<Self> {
        let inner = lengths(&settings["chunk_shape"])?;
        let index = settings["index_codecs"].as_array()?;
        let index_has_checksum = match Vec::from_iter(index.iter().map(codec_name))[..] {
            _ if settings["index_codecs"].to_string().contains("\"big\"") => return None,
            ["bytes"] => false,
            ["bytes", "crc32c"] => true,
            _ => return None,
        };
        let divides = inner.len() == shard.len() && shard.iter().zip(&inner).all(|(outer, inner)| outer % inner == 0);
        let index_is_first = settings["index_location"] == "start";
        let indexes = Mutex::new(LruCache::new(64));
        divides.then_some(Sharding { inner, index_is_first, index_has_checksum, indexes })
    }

    /// The part of `blob`, which holds `shard`, that has the chunk at `origin`.
    fn find(&self, blob: &Blob, shard: &Region, origin: &[u64]) -> Result<Option<Blob>> {
        let counts = Vec::from_iter(shard.extent.iter().zip(&self.inner).map(|(outer, inner)| outer / inner));
        let known = self.indexes.lock().get(&shard.origin).cloned();
        let index = known.map_or_else(|| self.read_index(blob, Region::whole(&counts).volume()), Ok)?;
        self.indexes.lock().insert(shard.origin.clone(), index.clone());
        let number = (0..counts.len())
            .fold(0, |number, axis| number * counts[axis] + (origin[axis] - shard.origin[axis]) / self.inner[axis]);
        let word = |at: u64| u64::from_le_bytes(index.as_chunks().0[at as usize]);
        let offset = word(2 * number);
        let length = word(2 * number + 1);
        (offset != u64::MAX).then(|| blob.part(offset, length)).transpose()
    }

    fn read_index(&self, blob: &Blob, count: u64) -> Result<Bytes> {
        let len = count.saturating_mul(16).saturating_add(if self.index_has_checksum { 4 } else { 0 });
        let index = blob.read(if self.index_is_first { 0 } else { blob.len.saturating_sub(len) }, len)?;
        Ok(if self.index_has_checksum { Filter::Crc32c.undo(&index, index.len())?.into() } else { index })
    }
}

impl Layout {
    /// From the metadata of either version as it is stored; `None` if the array must be copied.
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
        let is_an_order =
            (0..chunks.len()).all(|axis| coding.order.contains(&axis)) && coding.order.len() == chunks.len();
        is_an_order.then_some(Layout { chunks, coding, sharding })
    }

    /// `find` gives the file of the chunk or shard with some indices.
    pub fn pieces(
        &self,
        region: &Region,
        fill: &[u8],
        find: impl Fn(&[u64]) -> Result<Option<Blob>>,
    ) -> Result<Option<Vec<Piece>>> {
        let Coding { order, big_endian, filters } = &self.coding;
        let mut pieces = Vec::new();
        let inner = self.sharding.as_ref().map_or(&self.chunks, |sharding| &sharding.inner);
        let back = Vec::from_iter((0..order.len()).filter_map(|axis| order.iter().position(|&own| own == axis)));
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
            let mut piece = Piece::bare(file, offset, chunk.before_permuting(&back), fill.len()).permuted(&back);
            if filters.is_empty() && blob.len != piece.size {
                fail!(BadFile, "the chunk {chunk} has {} bytes instead of {}", blob.len, piece.size);
            }
            (piece.length, piece.filters, piece.big_endian) = (blob.len, filters.clone(), *big_endian);
            pieces.push(piece);
        }
        Ok(Some(pieces))
    }
}
