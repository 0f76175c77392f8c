//! Turning the groups and arrays of a Zarr store, of version 2 or 3, into tensors.
//!
//! A *node* is a group or an array, named by its path in the store. A *document* is one of a node's JSON files. Before
//! zarrs gets an array's metadata, that is rewritten into a form that zarrs accepts and reads correctly. The store's
//! *witness* remembers the first failed read of any of its files, since zarrs keeps only the text of an error.

use std::sync::Arc;

use ndlake_core::{Attributes, DType, Error, Filter, Region, Result, TypedAttribute};
use serde_json::{Value, json};
use zarrs::array::ArrayCreateError;
use zarrs::plugin::PluginCreateError;

use super::array::{Chunks, ZarrArray};
use super::codec_list::{codec_name, codecs, with_inner};
use super::codecs::{has_misread_codec, take_filters};
use super::items::Items;
use super::keys::Keys;
use super::links::Layout;
use super::metadata::{decode_fill_attribute, note_non_finite, quote_non_finite, tidy_version_2};
use crate::common::magic::is_zarr_metadata;
use crate::source::input::{Input, InputTensor, guarded, join};
use crate::source::record::{Field, ItemBytes, Member};

const MAX_METADATA_BYTES: u64 = 64 << 20;

/// Whether a `zarr.json` is that of an array.
pub(crate) fn describes_array(document: &[u8]) -> bool {
    serde_json::from_slice::<Value>(&quote_non_finite(document)).is_ok_and(|document| document["node_type"] == "array")
}

/// Parses a document, which is `Null` if it is missing. The flag says whether it had a bare `NaN` or `Infinity`.
fn document(store: &Keys, node: &str, file: &str) -> Result<(Value, bool)> {
    let Some(blob) = store.get(&join(node, file))? else { return Ok((Value::Null, false)) };
    let text = quote_non_finite(&blob.head(MAX_METADATA_BYTES)?);
    let document = serde_json::from_slice(&text)
        .map_err(|error| Error::bad_file(format_args!("{}: {error}", join(node, file).escape_debug())))?;
    Ok((document, text.len() as u64 > blob.len))
}

/// The dimension names that the metadata states, unless all are null. A null among other names becomes `d0`, `d1`, etc.
fn dimension_names(stated: &Value) -> Option<Vec<String>> {
    let names: Vec<Option<String>> = serde_json::from_value(stated.clone()).ok()?;
    if !names.is_empty() && names.iter().all(Option::is_none) {
        return None;
    }
    Some(names.into_iter().enumerate().map(|(axis, name)| name.unwrap_or_else(|| format!("d{axis}"))).collect())
}

/// Whether `dims` are the names that ndlake's exports give to axes without a name.
fn are_placeholders(dims: &[String], node: &str) -> bool {
    let short = node.rsplit('/').next().unwrap_or(node);
    !dims.is_empty() && dims.iter().enumerate().all(|(axis, dim)| *dim == format!("{short}_d{axis}"))
}

/// Whether the array has a checksum, which zarrs skips when it reads a part of a chunk, or a transposition, on which
/// such a read can fail. The other codecs that can decode a part of a chunk have no checksum.
fn needs_whole_chunks(metadata: &Value) -> bool {
    let codecs = with_inner(codecs(metadata));
    let of_indices = codecs.iter().filter_map(|codec| codec["configuration"]["index_codecs"].as_array()).flatten();
    let needs_whole = |codec: &Value| ["crc32c", "fletcher32", "adler32", "transpose"].contains(&codec_name(codec));
    codecs.iter().chain(of_indices).any(needs_whole) || metadata["order"] == "F"
}

/// States the separator of nested chunk keys where version 2 leaves it out, and gives a scalar the C order.
fn repair_layout(metadata: &mut Value, store: &Keys, node: &str) {
    let is_nested = |key: &str| key.split_once('/').is_some_and(|(folder, _)| folder.parse::<u64>().is_ok());
    if metadata["zarr_format"] == 2
        && metadata["dimension_separator"].is_null()
        && store.below(node).any(|(_, key)| is_nested(key))
    {
        metadata["dimension_separator"] = "/".into();
    }
    // zarrs cannot transpose an array that has no axes.
    if metadata["order"] == "F" && metadata["shape"] == json!([]) {
        metadata["order"] = "C".into();
    }
}

/// The most bytes to which a filter may expand one chunk. `item_axis` is the size of padded text or of a record.
fn chunk_byte_limit(metadata: &Value, dtype: DType, item_axis: Option<u64>) -> usize {
    let stated = metadata.get("chunks").unwrap_or(&metadata["chunk_grid"]["configuration"]["chunk_shape"]);
    let count =
        serde_json::from_value::<Vec<u64>>(stated.clone()).map_or(u64::MAX, |chunks| Region::whole(&chunks).volume());
    // A filter may store cells in a wider dtype.
    let widest = if dtype.is_text() { u64::MAX } else { item_axis.unwrap_or(0).max(16) };
    count.saturating_mul(widest).saturating_add(1024).min(Filter::MAX_BYTES as u64) as usize
}

/// An input with no tensors, which says why the array `node` was skipped.
fn skipped(node: &str, reason: impl std::fmt::Display) -> Input {
    let mut input = Input::default();
    input.skip_because(node, reason);
    input
}

/// The tensor for the array `node`, or a group of tensors if its items are records. `links` says that the cells are to
/// be linked where they can be.
fn tensors(
    store: &Arc<Keys>,
    links: bool,
    node: &str,
    mut metadata: Value,
    mut attributes: Attributes,
    items: Items,
) -> Result<Input> {
    let has_fill = !metadata["fill_value"].is_null();
    let xarray_dims = attributes.remove("_ARRAY_DIMENSIONS");
    let dims = dimension_names(xarray_dims.as_ref().unwrap_or(&metadata["dimension_names"]))
        .filter(|dims| !are_placeholders(dims, node));
    if let Some(entries) = metadata.as_object_mut() {
        entries.remove("attributes");
    }

    let needs_whole_chunks = needs_whole_chunks(&metadata);
    repair_layout(&mut metadata, store, node);
    let layout = match items {
        Items::Numbers(dtype) if links => Layout::of(&metadata, dtype),
        _ => None,
    };
    let filters = take_filters(&mut metadata, &items);
    if has_misread_codec(&metadata) {
        return Ok(skipped(node, "ndlake cannot undo fixedscaleoffset with a big-endian dtype among these codecs"));
    }
    items.restate(&mut metadata)?;
    let (dtype, item_axis) = match items {
        Items::Numbers(dtype) | Items::Texts(dtype) => (dtype, None),
        Items::Fixed(size, _) => (DType::UInt8, Some(size)),
    };
    tidy_version_2(&mut metadata, dtype);
    decode_fill_attribute(&mut attributes, dtype);

    let limit = chunk_byte_limit(&metadata, dtype, item_axis);
    let leaves_codecs_to_zarrs = !codecs(&metadata).is_empty();
    let metadata = serde_json::from_value(metadata).map_err(Error::bad_file)?;
    let chunks = Arc::new(Chunks { store: store.clone(), node: node.to_owned(), filters, limit });
    let array = match zarrs::array::Array::new_with_metadata(chunks, "/", metadata) {
        Err(error @ ArrayCreateError::CodecsCreateError(PluginCreateError::Unsupported(_))) => {
            return Ok(skipped(node, error));
        }
        // For version 2, zarrs has one variant for all that it lacks.
        Err(error @ ArrayCreateError::UnsupportedZarrV2Array(_)) if leaves_codecs_to_zarrs => {
            return Ok(skipped(node, error));
        }
        array => array.map_err(Error::bad_file)?,
    };
    let source = ZarrArray::new(array, dtype, item_axis, layout, needs_whole_chunks)?;

    if let Items::Fixed(_, members) = items {
        return fields(Arc::new(source), members, node, dims, attributes);
    }
    // In version 2, xarray stores `_FillValue` as the array's fill value instead of as an attribute.
    if xarray_dims.is_some() && has_fill && !attributes.contains_key("_FillValue") {
        TypedAttribute::flat(dtype, source.fill.clone()).put(&mut attributes, "_FillValue");
    }
    plain_tensor(source, node, dims, attributes)
}

/// The one tensor for an array of numbers or of strings.
fn plain_tensor(source: ZarrArray, node: &str, dims: Option<Vec<String>>, attributes: Attributes) -> Result<Input> {
    let chunks = source.kept_chunks.clone();
    let fill = source.fill.clone();
    let mut tensor = InputTensor::dense(Some(node.to_owned()).filter(|node| !node.is_empty()), source)?;
    tensor.options.chunks = chunks;
    tensor.options.dims = dims;
    tensor.options.attributes = Some(attributes);
    tensor.options.fill = Some(fill);
    Ok(Input::of(tensor))
}

/// One tensor for an array of padded text, or a group with a tensor for each field of an array of records.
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
        tensor.options.dims = dims;
        tensor.options.attributes = Some(attributes.clone());
        input.tensors.push(tensor);
    }
    Ok(input)
}

/// The folder `NAME.zarr/` that holds all metadata, if there is one. A zip file often has such a folder at its top.
fn top_folder(keys: &Keys) -> Option<String> {
    let mut folders = Vec::new();
    for (key, _) in keys.below("") {
        if is_zarr_metadata(key) {
            folders.push(key.rfind('/').map_or("", |end| &key[..=end]));
        }
    }
    let top = *folders.iter().min_by_key(|folder| folder.len())?;
    let holds_all = folders.iter().all(|folder| folder.starts_with(top));
    (top.ends_with(".zarr/") && holds_all).then(|| top.to_owned())
}

/// Opens every group and array of a store. A node that has metadata of both versions is read as version 3.
pub(crate) fn open(mut keys: Keys) -> Result<Input> {
    if let Some(top) = top_folder(&keys) {
        keys.enter(&top);
    }
    let store = Arc::new(keys);
    let mut input = Input::default();
    for key in store.below("").map(|(key, _)| key).filter(|key| is_zarr_metadata(key)) {
        let links = store.get(key)?.is_some_and(|blob| blob.link().is_some());
        let (node, file) = key.rsplit_once('/').unwrap_or(("", key));
        if file != "zarr.json" && store.has(&join(node, "zarr.json")) {
            continue;
        }

        let (metadata, has_non_finite) = document(&store, node, file)?;
        let (attributes, has_non_finite) = if file == "zarr.json" {
            (metadata["attributes"].clone(), has_non_finite)
        } else {
            document(&store, node, ".zattrs")?
        };
        let mut attributes = attributes.as_object().cloned().unwrap_or_default();
        if has_non_finite {
            note_non_finite(&mut attributes);
        }

        match Items::of(&metadata) {
            _ if file == ".zgroup" || metadata["node_type"] == "group" => {
                input.groups.push((node.to_owned(), attributes))
            }
            Some(items) => {
                let opened = guarded(&store.witness, |_| tensors(&store, links, node, metadata, attributes, items));
                input.extend(opened.map_err(|error| error.about(key.escape_debug()))?);
            }
            None => input.skip(node, metadata.get("dtype").unwrap_or(&metadata["data_type"])),
        }
    }
    Ok(input)
}
