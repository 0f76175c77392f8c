//! The cells of one Zarr array. zarrs decodes them, from a store of ours that first undoes the codecs that zarrs lacks.
//!
//! The store's *witness* remembers the first failed read of any of its files, since zarrs keeps only the text of an
//! error.

use std::sync::Arc;

use bytes::Bytes;
use ndlake_core::{Array, DType, DenseSource, Error, Filter, Occupied, Piece, Region, Result, fail};
use ndlake_runtime::parallel::in_pool;
use zarrs::array::{ArrayBytes, ArrayShardedExt, ArraySubset};
use zarrs::plugin::ExtensionName;
use zarrs::storage::byte_range::{ByteRange, ByteRangeIterator};
use zarrs::storage::{MaybeBytesIterator, ReadableStorageTraits, StorageError, StoreKey};

use super::codecs::Step;
use super::keys::Keys;
use super::links::Layout;
use crate::source::blob::Blob;
use crate::source::input::{guarded, join};

/// The store through which zarrs reads the chunks of one array. It undoes `filters` before zarrs sees a chunk.
pub(super) struct Chunks {
    pub store: Arc<Keys>,
    /// The array's path. zarrs is told that the array is the root, since zarrs refuses some names that Zarr's writers
    /// use.
    pub node: String,
    /// The codecs that were taken out of the metadata that zarrs gets, in the order of writing.
    pub filters: Vec<Step>,
    /// The most bytes to which a filter may expand a chunk.
    pub limit: usize,
}

impl Chunks {
    fn blob(&self, key: &StoreKey) -> Result<Option<Blob>> {
        self.store.get(&join(&self.node, key.as_str()))
    }

    fn read(&self, blob: &Blob, ranges: ByteRangeIterator<'_>) -> Result<Vec<Bytes>> {
        if self.filters.is_empty() {
            return blob.read_many(&ranges.map(|range| range.to_range(blob.len)).collect::<Vec<_>>());
        }
        let undo = |bytes: Bytes, filter: &Step| filter.undo(&bytes, self.limit).map(Bytes::from);
        let chunk = self.filters.iter().rev().try_fold(blob.read(0, blob.len)?, undo)?;
        let part =
            |range: ByteRange| chunk.get(range.to_range_usize(chunk.len() as u64)).map(|part| chunk.slice_ref(part));
        ranges.map(part).collect::<Option<_>>().ok_or_else(|| Error::bad_file("a chunk is shorter than its shape says"))
    }
}

impl ReadableStorageTraits for Chunks {
    fn get_partial_many<'a>(
        &'a self,
        key: &StoreKey,
        ranges: ByteRangeIterator<'a>,
    ) -> Result<MaybeBytesIterator<'a>, StorageError> {
        let parts = self.blob(key).and_then(|blob| blob.map(|blob| self.read(&blob, ranges)).transpose());
        let parts = parts.map_err(|error| StorageError::Other(error.to_string()))?;
        Ok(parts.map(|parts| Box::new(parts.into_iter().map(Ok)) as _))
    }

    fn size_key(&self, key: &StoreKey) -> Result<Option<u64>, StorageError> {
        Ok(self.blob(key).map_err(|error| StorageError::Other(error.to_string()))?.map(|blob| blob.len))
    }

    fn supports_get_partial(&self) -> bool {
        self.filters.is_empty()
    }
}

pub(super) struct ZarrArray {
    array: zarrs::array::Array<Chunks>,
    /// For padded text or records this is `uint8`, and `shape` has an extra last axis for the bytes of an item.
    dtype: DType,
    shape: Vec<u64>,
    store: Arc<Keys>,
    /// Where the cells lie in the files of the store, if they are to be linked and can be.
    layout: Option<Layout>,
    /// The shape of what must be read whole: a cell, a chunk, or a chunk of a shard.
    unit: Vec<u64>,
    occupied: Option<Occupied>,
    /// The cell that fills a chunk that is not stored.
    pub fill: Vec<u8>,
    /// The array's chunk shape, if the tensor should keep it.
    pub kept_chunks: Option<Vec<u64>>,
}

impl ZarrArray {
    /// `item_axis` is the size of an item of padded text or of a record. `needs_whole_chunks` says that zarrs must not
    /// be asked for a part of a chunk.
    pub fn new(
        array: zarrs::array::Array<Chunks>,
        dtype: DType,
        item_axis: Option<u64>,
        layout: Option<Layout>,
        needs_whole_chunks: bool,
    ) -> Result<Self> {
        let rank = array.dimensionality();
        let chunks: Vec<u64> = array
            .chunk_shape(&vec![0; rank])
            .map(|shape| shape.iter().map(|len| len.get()).collect())
            .unwrap_or_default();
        let chunk_bytes = Region::whole(&chunks).volume().saturating_mul(item_axis.unwrap_or(dtype.size() as u64));
        if chunk_bytes > Filter::MAX_BYTES as u64 {
            fail!(Limit, "chunks of shape {chunks:?} exceed the import limit of 4 GiB");
        }

        let fill = array.fill_value().as_ne_bytes();
        let fill = if dtype.is_text() { dtype.join_texts([fill])? } else { fill.to_vec() };
        let inner = array.effective_subchunk_shape().filter(|_| array.is_exclusively_sharded());
        let unit = match inner {
            _ if !needs_whole_chunks || chunks.len() != rank => vec![1; rank],
            Some(inner) => inner.iter().map(|len| len.get()).collect(),
            None => chunks.clone(),
        };
        let store = array.storage().store.clone();
        let node = array.storage().node.clone();
        let occupied = occupied(&store, &node, &array, &chunks)
            .filter(|_| item_axis.is_none())
            .map(|regions| Occupied { regions, fill: fill.clone() });

        // Chunks of a sensible size were chosen for the way that the data is read.
        let keeps_chunks = !dtype.is_text() && (128 << 10..=16 << 20).contains(&chunk_bytes);
        let kept_chunks = keeps_chunks.then_some(chunks);
        let shape = array.shape().iter().copied().chain(item_axis).collect();
        Ok(ZarrArray { array, dtype, shape, store, layout, unit, occupied, fill, kept_chunks })
    }
}

/// The regions of the stored chunks, if the grid is regular and fewer than a quarter of its chunks are stored.
fn occupied(store: &Keys, node: &str, array: &zarrs::array::Array<Chunks>, chunks: &[u64]) -> Option<Vec<Region>> {
    let keys = store.below(node);
    let grid = array.chunk_grid_shape();
    if array.chunk_grid().name_v3().as_deref() != Some("regular")
        || Region::whole(grid).volume() / 4 <= keys.clone().count() as u64
    {
        return None;
    }

    let region = |(_, key): (&str, &str)| {
        let indices: Vec<u64> = key.split(['/', '.']).filter_map(|part| part.parse().ok()).collect();
        let is_chunk = indices.len() == grid.len()
            && indices.iter().zip(grid).all(|(index, len)| index < len)
            && array.chunk_key(&indices).as_str() == key;
        let origin = || Vec::from_iter(indices.iter().zip(chunks).map(|(index, len)| index * len));
        is_chunk.then(|| Region::of_chunk(&origin(), chunks, array.shape()))
    };
    Some(keys.filter_map(region).collect())
}

impl DenseSource for ZarrArray {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        // zarrs skips the checksum of a chunk of which it reads a part, and fails on some parts of a transposed one.
        // So the region is widened to whole units, and cut back afterwards.
        let unit = |axis: usize| self.unit.get(axis).copied().unwrap_or(self.shape[axis]);
        let (origin, extent) = (0..self.shape.len())
            .map(|axis| {
                let low = region.origin[axis] - region.origin[axis] % unit(axis);
                (low, region.end(axis).next_multiple_of(unit(axis)) - low)
            })
            .unzip();
        let around = Region { origin, extent };

        let rank = self.unit.len();
        let subset = ArraySubset::new_with_start_shape(around.origin[..rank].to_vec(), around.extent[..rank].to_vec())
            .map_err(Error::bad_file)?;
        let bytes: ArrayBytes<'static> = in_pool(|| {
            guarded(&self.store.witness, |_| self.array.retrieve_array_subset(&subset).map_err(Error::bad_file))
        })?;
        let cells = if self.dtype.is_text() {
            let texts = bytes.into_variable().map_err(Error::bad_file)?;
            self.dtype.join_texts(texts.offsets().windows(2).map(|ends| &texts.bytes()[ends[0]..ends[1]]))?.into()
        } else {
            bytes.into_fixed().map_err(Error::bad_file)?
        };
        let all = Array::new(self.dtype, &around.extent, cells)?;
        if around == *region {
            return Ok(all);
        }

        let origin = region.origin.iter().zip(&around.origin).map(|(at, low)| at - low).collect();
        let wanted = Region { origin, extent: region.extent.clone() };
        let cells = all.read(&wanted)?.into_bytes()?.into_owned();
        Array::new(self.dtype, &region.extent, cells)
    }

    fn occupied(&self) -> Option<Occupied> {
        self.occupied.clone()
    }

    fn pieces(&self, region: &Region) -> Result<Option<Vec<Piece>>> {
        let Some(layout) = &self.layout else { return Ok(None) };
        let find = |indices: &[u64]| self.array.storage().blob(&self.array.chunk_key(indices));
        layout.pieces(region, self.array.fill_value().as_ne_bytes(), find)
    }
}
