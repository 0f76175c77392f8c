//! Zarr v2 and v3, decoded by zarrs.

use std::sync::Arc;

use ndlake_core::{Array, Attributes, DType, DenseSource, Error, Filter, Occupied, Piece, Region, Result, fail};
use ndlake_runtime::parallel::in_pool;
use serde_json::{Value, json};
use zarrs::array::{ArrayBytes, ArrayShardedExt, ArraySubset};
use zarrs::plugin::ExtensionName;
use zarrs::storage::byte_range::ByteRangeIterator;
use zarrs::storage::{MaybeBytesIterator, ReadableStorageTraits, StorageError, StoreKey};

use zarrs::array::ArrayCreateError;
use zarrs::plugin::PluginCreateError;

use super::codecs::{Items, Step, has_misread_codec, take_filters};
use super::keys::Keys;
use super::links::Layout;
use super::metadata::{NOT_FINITE, decode_fill_attribute, note_non_finite, tidy_version_2};
use crate::common::magic::is_zarr_metadata;
use crate::source::blob::Blob;
use crate::source::input::{Input, InputTensor, guarded, join};
use crate::source::record::{Field, ItemBytes, Member};
use bytes::Bytes;
use ndlake_core::TypedAttribute;
use zarrs::storage::byte_range::ByteRange;

const MAX_METADATA_BYTES: u64 = 64 << 20;

/// Whether a `zarr.json` is that of an array.
pub(crate) fn describes_array(document: &[u8]) -> bool {
    serde_json::from_slice::<Value>(&quote_non_finite(document)).is_ok_and(|document| document["node_type"] == "array")
}

/// The chunks of one array, after the filters that zarrs does not see.
struct Chunks {
    store: Arc<Keys>,
    /// The array's path. zarrs is told that it is the root, since it refuses some names that Zarr's writers use.
    node: String,
    filters: Vec<Step>,
    limit: usize,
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

/// A document, and whether it has bare numbers that are not finite.
fn document(store: &Keys, node: &str, file: &str) -> Result<(Value, bool)> {
    let Some(blob) = store.get(&join(node, file))? else { return Ok((Value::Null, false)) };
    let text = quote_non_finite(&blob.head(MAX_METADATA_BYTES)?);
    let document = serde_json::from_slice(&text)
        .map_err(|error| Error::bad_file(format_args!("{}: {error}", join(node, file).escape_debug())))?;
    Ok((document, text.len() as u64 > blob.len))
}

fn quote_non_finite(mut json: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(json.len());
    let mut in_text = false;
    while let Some(&byte) = json.first() {
        let word = NOT_FINITE.into_iter().find(|word| !in_text && json.starts_with(word.as_bytes()));
        let len = word.map_or(if byte == b'\\' { json.len().min(2) } else { 1 }, str::len);
        let quote = if word.is_some() { &b"\""[..] } else { b"" };
        out.extend(quote.iter().chain(&json[..len]).chain(quote));
        (in_text, json) = (in_text != (byte == b'"'), &json[len..]);
    }
    out
}

struct ZarrArray {
    array: zarrs::array::Array<Chunks>,
    /// `uint8` with one more axis than the array, if its items are padded text or records.
    dtype: DType,
    shape: Vec<u64>,
    store: Arc<Keys>,
    /// If its cells are to be linked, and can be.
    layout: Option<Layout>,
    /// The shape of what must be read whole: a cell, a chunk, or a chunk of a shard.
    unit: Vec<u64>,
    occupied: Option<Occupied>,
}

/// The boxes of the stored chunks, if they are few of all.
fn occupied(store: &Keys, node: &str, array: &zarrs::array::Array<Chunks>, chunks: &[u64]) -> Option<Vec<Region>> {
    let keys = store.below(node);
    let grid = array.chunk_grid_shape();
    if array.chunk_grid().name_v3().as_deref() != Some("regular")
        || Region::whole(grid).volume() / 4 <= keys.clone().count() as u64
    {
        return None;
    }
    let region = |(_, own): (&str, &str)| {
        let indices: Vec<u64> = own.split(['/', '.']).filter_map(|part| part.parse().ok()).collect();
        let is_chunk = indices.len() == grid.len()
            && indices.iter().zip(grid).all(|(index, len)| index < len)
            && array.chunk_key(&indices).as_str() == own;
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
        Array::new(
            self.dtype,
            &region.extent,
            all.read(&Region { origin, extent: region.extent.clone() })?.into_bytes()?.into_owned(),
        )
    }

    fn occupied(&self) -> Option<Occupied> {
        self.occupied.clone()
    }

    fn pieces(&self, region: &Region) -> Result<Option<Vec<Piece>>> {
        let find = |indices: &[u64]| self.array.storage().blob(&self.array.chunk_key(indices));
        self.layout
            .as_ref()
            .map_or(Ok(None), |layout| layout.pieces(region, self.array.fill_value().as_ne_bytes(), find))
    }
}

/// An axis without a name beside some that have one gets its default name.
fn dimension_names(stated: &Value) -> Option<Vec<String>> {
    let names: Vec<Option<String>> = serde_json::from_value(stated.clone()).ok()?;
    let has_any = names.is_empty() || names.iter().any(Option::is_some);
    has_any
        .then(|| names.into_iter().enumerate().map(|(axis, name)| name.unwrap_or_else(|| format!("d{axis}"))).collect())
}

fn tensors(
    store: &Arc<Keys>,
    links: bool,
    node: &str,
    mut metadata: Value,
    mut attributes: Attributes,
    items: Items,
) -> Result<Input> {
    let has_fill = !metadata["fill_value"].is_null();
    let names = attributes.remove("_ARRAY_DIMENSIONS");
    let dims = dimension_names(names.as_ref().unwrap_or(&metadata["dimension_names"]));
    // Those that our exports give to axes without a name.
    let short = node.rsplit('/').next().unwrap_or(node);
    let dims = dims.filter(|dims| {
        dims.is_empty() || !dims.iter().enumerate().all(|(axis, dim)| *dim == format!("{short}_d{axis}"))
    });
    metadata.as_object_mut().map(|metadata| metadata.remove("attributes"));
    // The other codecs that can decode a part of a chunk have no checksum.
    let codecs = json!([metadata["codecs"], metadata["filters"], metadata["compressor"]]).to_string();
    let needs_whole_chunks = ["crc32c", "fletcher32", "adler32", "transpose"].iter().any(|name| codecs.contains(name))
        || metadata["order"] == "F";
    let is_nested = |key: &str| key.split_once('/').is_some_and(|(folder, _)| folder.parse::<u64>().is_ok());
    if metadata["zarr_format"] == 2
        && metadata["dimension_separator"].is_null()
        && store.below(node).any(|(_, key)| is_nested(key))
    {
        metadata["dimension_separator"] = "/".into();
    }
    if metadata["order"] == "F" && metadata["shape"] == json!([]) {
        // zarrs cannot transpose no axes.
        metadata["order"] = "C".into();
    }
    let layout = if let (Items::Numbers(dtype), true) = (&items, links) { Layout::of(&metadata, *dtype) } else { None };
    let filters = take_filters(&mut metadata, &items);
    if has_misread_codec(&metadata) {
        let mut input = Input::default();
        input.skip_because(node, "ndlake cannot undo fixedscaleoffset with a big-endian dtype among these codecs");
        return Ok(input);
    }
    items.restate(&mut metadata)?;
    let (dtype, item_axis) = match items {
        Items::Numbers(dtype) | Items::Texts(dtype) => (dtype, None),
        Items::Fixed(size, _) => (DType::UInt8, Some(size)),
    };
    tidy_version_2(&mut metadata, dtype);
    decode_fill_attribute(&mut attributes, dtype);
    let stated = metadata.get("chunks").unwrap_or(&metadata["chunk_grid"]["configuration"]["chunk_shape"]);
    let count =
        serde_json::from_value::<Vec<u64>>(stated.clone()).map_or(u64::MAX, |chunks| Region::whole(&chunks).volume());
    // A filter may store cells in a wider dtype.
    let widest = if dtype.is_text() { u64::MAX } else { item_axis.unwrap_or(0).max(16) };
    let limit = count.saturating_mul(widest).saturating_add(1024).min(Filter::MAX_BYTES as u64) as usize;
    let metadata = serde_json::from_value(metadata).map_err(Error::bad_file)?;
    let chunks = Arc::new(Chunks { store: store.clone(), node: node.to_owned(), filters, limit });
    let array = match zarrs::array::Array::new_with_metadata(chunks, "/", metadata) {
        Err(error @ ArrayCreateError::CodecsCreateError(PluginCreateError::Unsupported(_))) => {
            let mut input = Input::default();
            input.skip_because(node, error);
            return Ok(input);
        }
        array => array.map_err(Error::bad_file)?,
    };
    let chunks: Vec<u64> = array
        .chunk_shape(&vec![0; array.dimensionality()])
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
        _ if !needs_whole_chunks || chunks.len() != array.dimensionality() => vec![1; array.dimensionality()],
        Some(inner) => inner.iter().map(|len| len.get()).collect(),
        None => chunks.clone(),
    };
    let occupied = occupied(store, node, &array, &chunks)
        .filter(|_| item_axis.is_none())
        .map(|regions| Occupied { regions, fill: fill.clone() });
    let source = ZarrArray {
        shape: array.shape().iter().copied().chain(item_axis).collect(),
        occupied,
        array,
        dtype,
        store: store.clone(),
        layout,
        unit,
    };
    if let Items::Fixed(_, members) = items {
        return fields(Arc::new(source), members, node, dims, attributes);
    }
    // In version 2, xarray keeps this attribute as the fill value.
    if names.is_some() && has_fill && !attributes.contains_key("_FillValue") {
        TypedAttribute::flat(dtype, fill.clone()).put(&mut attributes, "_FillValue");
    }
    let mut tensor = InputTensor::dense(Some(node.to_owned()).filter(|node| !node.is_empty()), source)?;
    // Chunks of a sensible size were chosen for the way that the data is read.
    tensor.options.chunks = Some(chunks).filter(|_| !dtype.is_text() && (128 << 10..=16 << 20).contains(&chunk_bytes));
    (tensor.options.dims, tensor.options.attributes, tensor.options.fill) = (dims, Some(attributes), Some(fill));
    Ok(Input::of(tensor))
}

/// Padded text as a tensor, or records as a group of them.
fn fields(
    items: ItemBytes,
    members: Vec<Member>,
    node: &str,
    dims: Option<Vec<String>>,
    mut attributes: Attributes,
) -> Result<Input> {
    let mut input = Input::default();
    if members.iter().any(|member| !member.path.is_empty()) {
        input.groups.push((node.to_owned(), std::mem::take(&mut attributes)));
        input.is_records = node.is_empty();
    }
    for member in members {
        let name = join(node, &member.path);
        let dims = dims.clone().filter(|_| member.inner.is_empty());
        let mut tensor = InputTensor::dense(Some(name).filter(|name| !name.is_empty()), Field::new(&items, member))?;
        (tensor.options.dims, tensor.options.attributes) = (dims, Some(attributes.clone()));
        input.tensors.push(tensor);
    }
    Ok(input)
}

pub(crate) fn open(mut keys: Keys) -> Result<Input> {
    // A zip file often has the store's own folder at its top.
    let tops: Vec<String> = keys
        .below("")
        .map(|(key, _)| key)
        .filter(|key| is_zarr_metadata(key))
        .map(|key| key.rfind('/').map_or("", |end| &key[..=end]).to_owned())
        .collect();
    if let Some(top) = tops
        .iter()
        .min_by_key(|top| top.len())
        .filter(|top| top.ends_with(".zarr/") && tops.iter().all(|other| other.starts_with(*top)))
    {
        keys.enter(top);
    }
    let store = Arc::new(keys);
    let mut input = Input::default();
    for key in store.below("").map(|(key, _)| key).filter(|key| is_zarr_metadata(key)) {
        let links = store.get(key)?.is_some_and(|blob| blob.link().is_some());
        let (node, file) = key.rsplit_once('/').unwrap_or(("", key));
        if file != "zarr.json" && store.has(&join(node, "zarr.json")) {
            continue;
        }
        let (metadata, has_bare) = document(&store, node, file)?;
        let (attributes, has_bare) = if file == "zarr.json" {
            (metadata["attributes"].clone(), has_bare)
        } else {
            document(&store, node, ".zattrs")?
        };
        let mut attributes = attributes.as_object().cloned().unwrap_or_default();
        if has_bare {
            note_non_finite(&mut attributes);
        }
        match Items::of(&metadata) {
            _ if file == ".zgroup" || metadata["node_type"] == "group" => {
                input.groups.push((node.to_owned(), attributes))
            }
            Some(items) => input.extend(
                guarded(&store.witness, |_| tensors(&store, links, node, metadata, attributes, items))
                    .map_err(|error| error.about(key.escape_debug()))?,
            ),
            None => input.skip(node, metadata.get("dtype").unwrap_or(&metadata["data_type"])),
        }
    }
    Ok(input)
}
