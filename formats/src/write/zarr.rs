//! A Zarr v3 store: a group with an array for each slice.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ndlake_core::{Attributes, DType, DenseSource, Error, Region, Result, Selection, Slice, fail, slabs};
use serde_json::{Value, json};
use zarrs::array::{Array, ArrayBytes, ArraySubset};
use zarrs::filesystem::FilesystemStore;

use super::output::safe_path;
use crate::input::invalid;

fn put_metadata(root: &Path, node: &str, metadata: &Value) -> Result<()> {
    let folder = root.join(safe_path(node));
    std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(folder.join("zarr.json"), format!("{metadata:#}")))
        .map_err(|error| Error::io(folder, &error))
}

/// Floats that JSON has no number for are given by their bits.
fn fill_value(dtype: DType, cell: &[u8]) -> Value {
    match crate::input::numbers_to_json(dtype, cell) {
        _ if dtype != dtype.component() => {
            cell.chunks(cell.len() / 2).map(|part| fill_value(dtype.component(), part)).collect()
        }
        Value::String(_) => cell.iter().rev().fold("0x".to_owned(), |text, byte| format!("{text}{byte:02x}")).into(),
        number => number,
    }
}

fn write_array(name: &str, slice: &Slice, root: &Path) -> Result<()> {
    let (spec, shape, axes) = (slice.tensor().spec(), slice.shape(), slice.selection().result_axes());
    let data_type = match spec.dtype {
        DType::DateTime64(unit) | DType::TimeDelta64(unit) => {
            json!({"name": format!("numpy.{}", spec.dtype).split('[').next(), "configuration": {"unit": unit.base(), "scale_factor": unit.multiple()}})
        }
        DType::Float8E4M3Fn => fail!(Invalid, "Zarr has no {} for {name:?}; write .safetensors instead", spec.dtype),
        dtype => dtype.to_string().into(),
    };
    let lengths: Vec<u64> = shape.iter().map(|&len| len.max(1)).collect();
    let chunks: Vec<u64> = match spec.layout.chunks().filter(|_| !spec.layout.is_sparse()) {
        Some(chunks) => {
            axes.iter().zip(&lengths).map(|(axis, &len)| axis.map_or(1, |axis| chunks[axis].min(len))).collect()
        }
        None => slabs(&lengths, 1 << 18).next().unwrap_or_default().extent,
    };
    let mut attributes = spec.attributes.clone();
    crate::zarr_metadata::encode_fill_attribute(&mut attributes, spec.dtype);
    let mut metadata = json!({
        "zarr_format": 3, "node_type": "array", "shape": shape, "data_type": data_type, "fill_value": fill_value(spec.dtype, &spec.fill),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "zstd", "configuration": {"level": 1, "checksum": true}}],
        "attributes": attributes,
    });
    // xarray needs a name for each axis, and takes equal names for one dimension.
    let short = name.rsplit('/').next().unwrap_or(name);
    let dim = |(position, axis): (usize, &Option<usize>)| {
        axis.and_then(|axis| spec.dims.get(axis).cloned()).unwrap_or_else(|| format!("{short}_d{position}"))
    };
    metadata["dimension_names"] = axes.iter().enumerate().map(dim).collect();
    put_metadata(root, name, &metadata)?;
    let store = Arc::new(FilesystemStore::new(root.join(safe_path(name))).map_err(invalid)?);
    let array =
        Array::new_with_metadata(store, "/", serde_json::from_value(metadata).map_err(invalid)?).map_err(invalid)?;
    for slab in Selection::all(shape)
        .slabs(&chunks, (32 << 20) / spec.dtype.size() as u64)
        .map(|slab| Region::of_chunk(&slab.origin, &slab.extent, shape))
    {
        let cells = slice.read(&slab)?.into_bytes()?;
        let subset = ArraySubset::new_with_start_shape(slab.origin, slab.extent).map_err(invalid)?;
        ndlake_core::in_pool(|| {
            array
                .store_array_subset(&subset, ArrayBytes::new_flen(&cells[..]))
                .map_err(|error| Error::io(root, &std::io::Error::other(error.to_string())))
        })?;
    }
    Ok(())
}

pub(super) fn write(slices: &[(String, Slice)], groups: &[(String, Attributes)], root: &Path) -> Result<()> {
    let parents = slices.iter().flat_map(|(name, _)| {
        name.match_indices('/').map(|(end, _)| &name[..end]).chain((!name.is_empty()).then_some(""))
    });
    let mut nodes: BTreeMap<&str, Attributes> = parents.map(|group| (group, Attributes::new())).collect();
    if let Some((name, _)) = slices.iter().find(|(name, _)| nodes.contains_key(name.as_str())) {
        fail!(Invalid, "{name:?} is both a tensor and a group, which Zarr does not allow");
    }
    for (group, attributes) in groups {
        nodes.entry(group).and_modify(|node| node.clone_from(attributes));
    }
    nodes.iter().try_for_each(|(group, attributes)| {
        put_metadata(root, group, &json!({"zarr_format": 3, "node_type": "group", "attributes": attributes}))
    })?;
    slices.iter().try_for_each(|(name, slice)| write_array(name, slice, root))
}
