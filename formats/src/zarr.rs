//! Zarr v2 and v3, decoded by zarrs.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndlake_core::{Array, Attributes, DType, DenseSource, Region, Result, fail};
use serde_json::Value;
use zarrs::array::{ArrayBytes, ArraySubset};
use zarrs::storage::byte_range::ByteRangeIterator;
use zarrs::storage::{MaybeBytesIterator, ReadableStorageTraits, StorageError, StoreKey};

use crate::blob::Blob;
use crate::input::{Input, InputTensor, guarded, invalid, join, numbers_to_json};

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
}

impl DenseSource for ZarrArray {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[u64] {
        self.array.shape()
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let subset =
            ArraySubset::new_with_start_shape(region.origin.clone(), region.extent.clone()).map_err(invalid)?;
        let bytes: ArrayBytes<'static> = guarded(|| self.array.retrieve_array_subset(&subset).map_err(invalid))?;
        Array::new(self.dtype, &region.extent, bytes.into_fixed().map_err(invalid)?)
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
    node: &str,
    mut metadata: Value,
    mut attributes: Attributes,
    dtype: DType,
) -> Result<InputTensor> {
    let (has_fill, names) = (!metadata["fill_value"].is_null(), attributes.remove("_ARRAY_DIMENSIONS"));
    let dims =
        serde_json::from_value::<Vec<String>>(names.clone().unwrap_or_else(|| metadata["dimension_names"].clone()))
            .ok();
    metadata.as_object_mut().map(|metadata| metadata.remove("attributes"));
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
    let mut tensor =
        InputTensor::dense(Some(node.to_owned()).filter(|node| !node.is_empty()), ZarrArray { array, dtype })?;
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
    let (store, mut input) = (Arc::new(Store(keys.into_iter().collect())), Input::default());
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
                guarded(|| tensor(&store, node, metadata, attributes, dtype))
                    .map_err(|error| error.about(key.escape_debug()))?,
            ),
            None => input.skip(node, metadata.get("dtype").unwrap_or(&metadata["data_type"])),
        }
    }
    Ok(input)
}
