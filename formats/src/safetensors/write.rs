//! Writing slices as one safetensors file: the length of a JSON header, the header, and the cells of each tensor.

use std::cmp::Reverse;

use ndlake_core::{Attributes, DType, DenseSource, Error, Result, Slice, fail, slabs};
use safetensors::Dtype;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::read::DTYPES;
use crate::sink::output::{Output, slab_cells};

/// The key in the header that holds the file's metadata instead of a tensor.
const METADATA_KEY: &str = "__metadata__";

/// A slice, with the name and the dtype that it has in the file.
struct FileTensor<'a> {
    name: &'a str,
    dtype: Dtype,
    slice: &'a Slice,
}

/// The value under one key of the header.
#[derive(Serialize)]
#[serde(untagged)]
enum HeaderEntry<'a> {
    Metadata(Attributes),
    Tensor { dtype: Dtype, shape: &'a [u64], data_offsets: [u64; 2] },
}

/// Checks that the format can hold each slice, and orders them as the safetensors library does: widest dtype first,
/// then by name.
fn file_tensors(slices: &[(String, Slice)]) -> Result<Vec<FileTensor<'_>>> {
    let mut tensors = Vec::new();
    for (name, slice) in slices {
        let dtype = slice.tensor().dtype();
        let Some(&(stored, _)) = DTYPES.iter().find(|(_, known)| *known == dtype) else {
            fail!(Invalid, "safetensors has no {dtype} for {name:?}; write .npz or .zarr instead")
        };
        if name == METADATA_KEY {
            fail!(Invalid, "safetensors reserves the name {name:?}");
        }
        if dtype == DType::Float4E2M1Fn && DenseSource::shape(slice).last().is_none_or(|len| len % 2 == 1) {
            fail!(Invalid, "safetensors packs float4 in pairs, so {name:?} needs an even last axis");
        }
        tensors.push(FileTensor { name, dtype: stored, slice });
    }
    tensors.sort_by_key(|tensor| (Reverse(tensor.dtype), tensor.name));
    Ok(tensors)
}

/// The attributes of the root group. The format allows only strings, so any other value becomes its JSON text.
fn metadata(groups: &[(String, Attributes)]) -> Attributes {
    let as_text = |(key, value): (String, Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        (key, Value::from(text))
    };
    groups
        .iter()
        .filter(|(group, _)| group.is_empty())
        .flat_map(|(_, attributes)| ndlake_core::without_notes(attributes))
        .map(as_text)
        .collect()
}

/// The JSON header, padded with spaces to a multiple of eight bytes.
fn header(tensors: &[FileTensor<'_>], metadata: Attributes) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    if !metadata.is_empty() {
        entries.push((METADATA_KEY, HeaderEntry::Metadata(metadata)));
    }
    let mut start = 0;
    for &FileTensor { name, dtype, slice } in tensors {
        let end = start + slice.selection().volume() * dtype.bitsize() as u64 / 8;
        let shape = DenseSource::shape(slice);
        entries.push((name, HeaderEntry::Tensor { dtype, shape, data_offsets: [start, end] }));
        start = end;
    }

    let mut serializer = serde_json::Serializer::new(Vec::<u8>::new());
    Serializer::collect_map(&mut serializer, entries).map_err(Error::invalid)?;
    let mut header = serializer.into_inner();
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}

/// Writes floats of four bits, two to a byte with the first in the low half.
fn put_nibbles(slice: &Slice, out: &mut Output<'_>) -> Result<()> {
    // A slab has an even number of cells, so that no pair is cut.
    for slab in slabs(DenseSource::shape(slice), slab_cells(slice).next_multiple_of(2)) {
        let cells = slice.read(&slab)?.into_bytes()?;
        out.put(Vec::from_iter(cells.as_chunks().0.iter().map(|[low, high]| low & 15 | high << 4)))?;
    }
    Ok(())
}

pub(crate) fn write(slices: &[(String, Slice)], groups: &[(String, Attributes)], out: &mut Output<'_>) -> Result<()> {
    let tensors = file_tensors(slices)?;
    let header = header(&tensors, metadata(groups))?;
    out.put((header.len() as u64).to_le_bytes())?;
    out.put(header)?;

    for tensor in tensors {
        if tensor.dtype.bitsize() >= 8 {
            out.put_dense(tensor.slice)?;
        } else {
            put_nibbles(tensor.slice, out)?;
        }
    }
    Ok(())
}
