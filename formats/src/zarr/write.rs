//! Writing a Zarr v3 store: a group with an array for each slice.

use std::path::Path;
use std::sync::Arc;

use ndlake_core::{Attributes, DType, DenseSource, Error, Result, Slice, fail};
use ndlake_dataset::Characters;
use serde_json::{Value, json};
use zarrs::array::{Array, ArrayBytes, ArrayBytesOffsets, ArraySubset};
use zarrs::filesystem::FilesystemStore;

use super::items::Items;
use super::metadata::{encode_fill_attribute, with_attributes};
use crate::sink::labelled::attributes_among;
use crate::sink::output::{chunk_shape, chunk_slabs, dimension_names, nodes, zarr_path};
use crate::sink::padding::padded;
use crate::source::input::numbers_to_json;

fn put_metadata(root: &Path, node: &str, metadata: &Value, attributes: &Attributes) -> Result<()> {
    let folder = root.join(zarr_path(node));
    std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(folder.join("zarr.json"), with_attributes(metadata, attributes)))
        .map_err(|error| Error::io(folder, &error))
}

/// A cell as the `fill_value` of the metadata. A float that JSON has no number for is given by its bits, in
/// hexadecimal.
fn fill_value(dtype: DType, cell: &[u8]) -> Value {
    match numbers_to_json(dtype, cell) {
        _ if dtype != dtype.component() => {
            cell.chunks(cell.len() / 2).map(|part| fill_value(dtype.component(), part)).collect()
        }
        Value::String(_) if !dtype.is_text() => {
            cell.iter().rev().fold("0x".to_owned(), |text, byte| format!("{text}{byte:02x}")).into()
        }
        value => value,
    }
}

/// Cells of text in the form that zarrs takes for items of variable length.
fn variable_bytes(dtype: DType, cells: &[u8]) -> Result<ArrayBytes<'static>> {
    let mut bytes = Vec::new();
    let mut offsets = vec![0];
    for text in dtype.texts(cells) {
        bytes.extend_from_slice(text);
        offsets.push(bytes.len());
    }
    ArrayBytes::new_vlen(bytes, ArrayBytesOffsets::new(offsets).map_err(Error::invalid)?).map_err(Error::invalid)
}

/// The `zarr.json` of the array for a slice, without its attributes. Text is padded to `width` bytes if that is given.
fn array_metadata(name: &str, slice: &Slice, chunks: &[u64], width: Option<u64>) -> Result<Value> {
    let spec = slice.tensor().spec();
    let plain = json!({"name": "bytes", "configuration": {"endian": "little"}});
    let (data_type, serializer) = match (spec.dtype, width) {
        (_, Some(width)) => (json!({"name": "null_terminated_bytes", "configuration": {"length_bytes": width}}), plain),
        (DType::String, _) => ("string".into(), json!({"name": "vlen-utf8", "configuration": {}})),
        (DType::Bytes, _) => ("variable_length_bytes".into(), json!({"name": "vlen-bytes", "configuration": {}})),
        (DType::DateTime64(unit) | DType::TimeDelta64(unit), _) => {
            let with_unit = format!("numpy.{}", spec.dtype);
            let configuration = json!({"unit": unit.base(), "scale_factor": unit.multiple()});
            (json!({"name": with_unit.split('[').next(), "configuration": configuration}), plain)
        }
        (DType::Float8E4M3Fn, _) => {
            fail!(Invalid, "Zarr has no {} for {name:?}; write .safetensors instead", spec.dtype)
        }
        (dtype, _) => (dtype.to_string().into(), plain),
    };
    Ok(json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": slice.shape(),
        "data_type": data_type,
        "fill_value": fill_value(spec.dtype, &spec.fill),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": [serializer, {"name": "zstd", "configuration": {"level": 1, "checksum": true}}],
        "dimension_names": dimension_names(name, slice),
    }))
}

fn write_array(name: &str, slice: &Slice, mut attributes: Attributes, root: &Path) -> Result<()> {
    let tensor = slice.tensor();
    let spec = tensor.spec();
    let chunks = chunk_shape(slice);
    // NetCDF's characters keep their width, as they do when xarray converts a file.
    let stated = Characters::of(spec).map(|characters| characters.dimension.map_or(1, |(_, len)| len.max(1)));
    let width = stated.map(|len| tensor.longest_text().map(|longest| longest.max(len))).transpose()?;

    let mut metadata = array_metadata(name, slice, &chunks, width)?;
    if width.is_some() {
        attributes.retain(|key, _| !Characters::KEYS.contains(&key.as_str()));
    }
    encode_fill_attribute(&mut attributes, spec.dtype);
    put_metadata(root, name, &metadata, &attributes)?;

    // zarrs writes only the chunks, so it can be given metadata with a data type that it has.
    if let Some(items) = Items::of(&metadata) {
        items.restate(&mut metadata)?;
    }
    let store = Arc::new(FilesystemStore::new(root.join(zarr_path(name))).map_err(Error::invalid)?);
    let array = Array::new_with_metadata(store, "/", serde_json::from_value(metadata).map_err(Error::invalid)?)
        .map_err(Error::invalid)?;
    for slab in chunk_slabs(slice, &chunks, width.unwrap_or(1)) {
        let cells = slice.read(&slab)?.into_bytes()?;
        let subset = ArraySubset::new_with_start_shape(slab.origin, slab.extent).map_err(Error::invalid)?;
        ndlake_runtime::parallel::in_pool(|| {
            let bytes = match width {
                Some(width) => ArrayBytes::new_flen(padded(spec.dtype, &cells, width as usize)?),
                None if spec.dtype.is_text() => variable_bytes(spec.dtype, &cells)?,
                None => ArrayBytes::new_flen(&cells[..]),
            };
            array
                .store_array_subset(&subset, bytes)
                .map_err(|error| Error::io(root, &std::io::Error::other(error.to_string())))
        })?;
    }
    Ok(())
}

pub(crate) fn write(slices: &[(String, Slice)], groups: &[(String, Attributes)], root: &Path) -> Result<()> {
    for (group, attributes) in nodes(slices, groups, "Zarr")? {
        put_metadata(root, group, &json!({"zarr_format": 3, "node_type": "group"}), &attributes)?;
    }
    for (name, slice) in slices {
        write_array(name, slice, attributes_among(slice, slices), root)?;
    }
    Ok(())
}
