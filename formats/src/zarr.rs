//! Zarr v2 and v3, decoded by zarrs.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndlake_core::{Array, Attributes, DType, DenseSource, Occupied, Region, Result, fail, in_pool};
use serde_json::{Value, json};
use zarrs::array::{ArrayBytes, ArrayShardedExt, ArraySubset};
use zarrs::plugin::ExtensionName;
use zarrs::storage::byte_range::ByteRangeIterator;
use zarrs::storage::{MaybeBytesIterator, ReadableStorageTraits, StorageError, StoreKey};

use crate::blob::Blob;
use crate::input::{Input, InputTensor, guarded, invalid, join, numbers_to_json};
use crate::zarr_metadata::{decode_fill_attribute, tidy_version_2};

const MAX_METADATA_BYTES: u64 = 64 << 20;
const MAX_CHUNK_BYTES: u64 = 4 << 30;

pub(crate) fn is_metadata(key: &str) -> bool {
    matches!(key.rsplit('/').next(), Some("zarr.json" | ".zarray" | ".zgroup"))
}

/// The keys of a folder, a bucket prefix or a zip file.
struct Store(BTreeMap<String, Blob>);

impl ReadableStorageTraits for Store {
    fn get_partial_many<'a>(
        &'a self,
        key: &StoreKey,
        ranges: ByteRangeIterator<'a>,
    ) -> Result<MaybeBytesIterator<'a>, StorageError> {
        let Some(blob) = self.0.get(key.as_str()) else { return Ok(None) };
        let parts = blob.read_many(&ranges.map(|range| range.to_range(blob.len)).collect::<Vec<_>>());
        Ok(Some(Box::new(parts.map_err(|error| StorageError::Other(error.to_string()))?.into_iter().map(Ok))))
    }

    fn size_key(&self, key: &StoreKey) -> Result<Option<u64>, StorageError> {
        Ok(self.0.get(key.as_str()).map(|blob| blob.len))
    }

    fn supports_get_partial(&self) -> bool {
        true
    }
}

impl Store {
    /// Each key of a node, whole and without the node's path.
    fn keys_below(&self, node: &str) -> impl Iterator<Item = (&str, &str)> + Clone {
        let prefix = if node.is_empty() { String::new() } else { format!("{node}/") };
        self.0.range(prefix.clone()..).map_while(move |(key, _)| Some((&key[..], key.strip_prefix(&prefix)?)))
    }
    fn json(&self, node: &str, file: &str) -> Result<Value> {
        let Some(blob) = self.0.get(&join(node, file)) else { return Ok(Value::Null) };
        serde_json::from_slice(&quote_non_finite(&blob.head(MAX_METADATA_BYTES)?))
            .map_err(|error| invalid(format_args!("{}: {error}", join(node, file).escape_debug())))
    }
}

/// Python writes NaN and the infinities into JSON bare.
fn quote_non_finite(mut json: &[u8]) -> Vec<u8> {
    let (mut out, mut in_text) = (Vec::with_capacity(json.len()), false);
    while let Some(&byte) = json.first() {
        let word =
            ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_text && json.starts_with(word.as_bytes()));
        let len = word.map_or(if byte == b'\\' { json.len().min(2) } else { 1 }, str::len);
        let quote = if word.is_some() { &b"\""[..] } else { b"" };
        out.extend(quote.iter().chain(&json[..len]).chain(quote));
        (in_text, json) = (in_text != (byte == b'"'), &json[len..]);
    }
    out
}

struct ZarrArray {
    array: zarrs::array::Array<Store>,
    dtype: DType,
    /// Any file of the store.
    blob: Blob,
    /// The shape of what a checksum covers: a chunk, or a chunk of a shard.
    unit: Vec<u64>,
    occupied: Option<Occupied>,
}

/// The boxes of the stored chunks, if they are few of all.
fn occupied(store: &Store, node: &str, array: &zarrs::array::Array<Store>, chunks: &[u64]) -> Option<Occupied> {
    let keys = store.keys_below(node);
    let grid = array.chunk_grid_shape();
    if array.chunk_grid().name_v3().as_deref() != Some("regular")
        || Region::whole(grid).volume() / 4 <= keys.clone().count() as u64
    {
        return None;
    }
    let region = |(key, own): (&str, &str)| {
        let indices: Vec<u64> = own.split(['/', '.']).filter_map(|part| part.parse().ok()).collect();
        let is_chunk = indices.len() == grid.len()
            && indices.iter().zip(grid).all(|(index, len)| index < len)
            && array.chunk_key(&indices).as_str() == key;
        let origin = || Vec::from_iter(indices.iter().zip(chunks).map(|(index, len)| index * len));
        is_chunk.then(|| Region::of_chunk(&origin(), chunks, array.shape()))
    };
    Some(Occupied { regions: keys.filter_map(region).collect(), fill: array.fill_value().as_ne_bytes().to_vec() })
}

impl DenseSource for ZarrArray {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        self.array.shape()
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        // zarrs skips the checksum of a chunk of which it reads a part.
        let origin: Vec<u64> = region.origin.iter().zip(&self.unit).map(|(at, unit)| at - at % unit).collect();
        let extent: Vec<u64> =
            (0..origin.len()).map(|axis| region.end(axis).next_multiple_of(self.unit[axis]) - origin[axis]).collect();
        let (mut strides, mut offset) = (vec![0; origin.len()], 0);
        let mut stride = self.dtype.size() as u64;
        for axis in (0..origin.len()).rev() {
            (strides[axis], offset) = (stride as i64, offset + (region.origin[axis] - origin[axis]) * stride);
            stride *= extent[axis];
        }
        let subset = ArraySubset::new_with_start_shape(origin, extent).map_err(invalid)?;
        let bytes: ArrayBytes<'static> =
            in_pool(|| guarded(&self.blob, |_| self.array.retrieve_array_subset(&subset).map_err(invalid)))?;
        Array::strided(self.dtype, &region.extent, &strides, offset as usize, bytes.into_fixed().map_err(invalid)?)
    }

    fn occupied(&self) -> Option<Occupied> {
        self.occupied.clone()
    }
}

fn dtype_of(metadata: &Value) -> Option<DType> {
    if let Some(descr) = metadata["dtype"].as_str() {
        return crate::npy::parse_descr(descr);
    }
    let (kind, time) = (&metadata["data_type"], &metadata["data_type"]["configuration"]);
    let name = kind.as_str().or(kind["name"].as_str())?;
    match name.strip_prefix("numpy.") {
        Some(name) => {
            format!("{name}[{}{}]", time["scale_factor"], time["unit"].as_str()?.replace('μ', "u")).parse().ok()
        }
        None => name.parse().ok(),
    }
}

fn tensor(
    store: &Arc<Store>,
    blob: &Blob,
    node: &str,
    mut metadata: Value,
    mut attributes: Attributes,
    dtype: DType,
) -> Result<InputTensor> {
    let (has_fill, names) = (!metadata["fill_value"].is_null(), attributes.remove("_ARRAY_DIMENSIONS"));
    let dims =
        serde_json::from_value::<Vec<String>>(names.clone().unwrap_or_else(|| metadata["dimension_names"].clone()))
            .ok();
    // Those that our exports give to axes without a name.
    let short = node.rsplit('/').next().unwrap_or(node);
    let dims = dims.filter(|dims| {
        dims.is_empty() || !dims.iter().enumerate().all(|(axis, dim)| *dim == format!("{short}_d{axis}"))
    });
    metadata.as_object_mut().map(|metadata| metadata.remove("attributes"));
    // The other codecs that can decode a part of a chunk have no checksum.
    let codecs = json!([metadata["codecs"], metadata["filters"], metadata["compressor"]]).to_string();
    let has_crc = ["crc32c", "fletcher32", "adler32"].iter().any(|name| codecs.contains(name));
    let is_nested = |key: &str| key.split_once('/').is_some_and(|(folder, _)| folder.parse::<u64>().is_ok());
    tidy_version_2(&mut metadata, dtype, store.keys_below(node).any(|(_, key)| is_nested(key)));
    decode_fill_attribute(&mut attributes, dtype);
    let array = zarrs::array::Array::new_with_metadata(
        store.clone(),
        &format!("/{node}"),
        serde_json::from_value(metadata).map_err(invalid)?,
    )
    .map_err(invalid)?;
    let chunks: Vec<u64> = array
        .chunk_shape(&vec![0; array.dimensionality()])
        .map(|shape| shape.iter().map(|len| len.get()).collect())
        .unwrap_or_default();
    let (chunk_bytes, fill) = (
        Region::whole(&chunks).volume().saturating_mul(dtype.size() as u64),
        array.fill_value().as_ne_bytes().to_vec(),
    );
    if chunk_bytes > MAX_CHUNK_BYTES {
        fail!(Limit, "chunks of shape {chunks:?} exceed the import limit of 4 GiB");
    }
    // In version 2, xarray keeps this attribute as the fill value.
    if names.is_some() && has_fill {
        attributes.entry("_FillValue").or_insert_with(|| numbers_to_json(dtype, &fill));
    }
    let inner = array.effective_subchunk_shape().filter(|_| array.is_exclusively_sharded());
    let unit = match inner {
        _ if !has_crc || chunks.len() != array.dimensionality() => vec![1; array.dimensionality()],
        Some(inner) => inner.iter().map(|len| len.get()).collect(),
        None => chunks.clone(),
    };
    let source = ZarrArray { occupied: occupied(store, node, &array, &chunks), array, dtype, blob: blob.clone(), unit };
    let mut tensor = InputTensor::dense(Some(node.to_owned()).filter(|node| !node.is_empty()), source)?;
    // Chunks of a sensible size were chosen for the way that the data is read.
    tensor.options.chunks = Some(chunks).filter(|_| (128 << 10..=16 << 20).contains(&chunk_bytes));
    (tensor.options.dims, tensor.options.attributes, tensor.options.fill) = (dims, Some(attributes), Some(fill));
    Ok(tensor)
}

pub(crate) fn open(mut keys: Vec<(String, Blob)>) -> Result<Input> {
    // A zip file often has the store's own folder at its top.
    let tops: Vec<String> = keys
        .iter()
        .map(|(key, _)| key)
        .filter(|key| is_metadata(key))
        .map(|key| key.rfind('/').map_or("", |end| &key[..=end]).to_owned())
        .collect();
    if let Some(top) = tops
        .iter()
        .min_by_key(|top| top.len())
        .filter(|top| top.ends_with(".zarr/") && tops.iter().all(|other| other.starts_with(*top)))
    {
        keys = keys.into_iter().filter_map(|(key, blob)| Some((key.strip_prefix(top)?.to_owned(), blob))).collect();
    }
    let Some((_, first)) = keys.first().cloned() else { return Ok(Input::default()) };
    let keys = keys.into_iter().map(|(key, blob)| (key, blob.beside(&first)));
    let (store, mut input) = (Arc::new(Store(keys.collect())), Input::default());
    for key in store.0.keys().filter(|key| is_metadata(key)) {
        let (node, file) = key.rsplit_once('/').unwrap_or(("", key));
        if file != "zarr.json" && store.0.contains_key(&join(node, "zarr.json")) {
            continue;
        }
        let metadata = store.json(node, file)?;
        let attributes =
            if file == "zarr.json" { metadata["attributes"].clone() } else { store.json(node, ".zattrs")? };
        let attributes = attributes.as_object().cloned().unwrap_or_default();
        match dtype_of(&metadata) {
            _ if file == ".zgroup" || metadata["node_type"] == "group" => {
                input.groups.push((node.to_owned(), attributes))
            }
            Some(dtype) => input.tensors.push(
                guarded(&first, |blob| tensor(&store, blob, node, metadata, attributes, dtype))
                    .map_err(|error| error.about(key.escape_debug()))?,
            ),
            None => input.skip(node, metadata.get("dtype").unwrap_or(&metadata["data_type"])),
        }
    }
    Ok(input)
}
