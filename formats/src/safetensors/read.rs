//! Reading safetensors, as one file or as shards with an index.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Array, DType, DenseSource, Error, Region, Result, fail};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::source::blob::Blob;
use crate::source::input::{Input, InputTensor};
use crate::source::raw::RawArray;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The format's dtypes that a tensor can hold, each with ndlake's dtype for it.
pub(crate) const DTYPES: [(Dtype, DType); 20] = [
    (Dtype::F4, DType::Float4E2M1Fn),
    (Dtype::F8_E8M0, DType::Float8E8M0Fnu),
    (Dtype::F8_E4M3FNUZ, DType::Float8E4M3Fnuz),
    (Dtype::F8_E5M2FNUZ, DType::Float8E5M2Fnuz),
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::Int8),
    (Dtype::I16, DType::Int16),
    (Dtype::I32, DType::Int32),
    (Dtype::I64, DType::Int64),
    (Dtype::U8, DType::UInt8),
    (Dtype::U16, DType::UInt16),
    (Dtype::U32, DType::UInt32),
    (Dtype::U64, DType::UInt64),
    (Dtype::F8_E4M3, DType::Float8E4M3Fn),
    (Dtype::F8_E5M2, DType::Float8E5M2),
    (Dtype::F16, DType::Float16),
    (Dtype::BF16, DType::BFloat16),
    (Dtype::F32, DType::Float32),
    (Dtype::F64, DType::Float64),
    (Dtype::C64, DType::Complex64),
];

/// Floats of four bits, two to a byte with the first in the low half.
struct Nibbles {
    bytes: RawArray,
    shape: Vec<u64>,
}

impl DenseSource for Nibbles {
    fn dtype(&self) -> DType {
        DType::Float4E2M1Fn
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let last = self.shape.len() - 1;
        let mut pairs = region.clone();
        pairs.origin[last] = region.origin[last] / 2;
        pairs.extent[last] = region.end(last).div_ceil(2) - pairs.origin[last];
        let cells = self.bytes.read(&pairs)?.into_bytes()?.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect();

        // A region that begins or ends in the middle of a byte has been read with a cell too many there.
        let mut part = region.clone();
        part.origin[last] %= 2;
        crate::source::record::cut_inner(self.dtype(), cells, &part, &[2 * pairs.extent[last]])
    }
}

/// The tensor whose cells begin at byte `start` of `data`.
fn open_tensor(name: String, data: &Blob, start: u64, dtype: DType, shape: Vec<u64>) -> Result<InputTensor> {
    if dtype != DType::Float4E2M1Fn {
        return InputTensor::dense(Some(name), RawArray::new(data, start, dtype, shape)?);
    }

    let mut byte_shape = shape.clone();
    match byte_shape.last_mut() {
        Some(len) if len.is_multiple_of(2) => *len /= 2,
        _ => fail!(BadFile, "{name:?} holds float4, which needs an even last axis"),
    }
    let bytes = RawArray::new(data, start, DType::UInt8, byte_shape)?;
    InputTensor::dense(Some(name), Nibbles { bytes, shape })
}

/// Opens one file. The `__metadata__` of its header becomes the attributes of the root group.
pub(crate) fn open(blob: &Blob) -> Result<Input> {
    let len = blob.read(0, 8)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    if len > MAX_HEADER_BYTES {
        fail!(Limit, "the safetensors header claims {len} bytes; the limit is {MAX_HEADER_BYTES}");
    }
    let metadata: Metadata = serde_json::from_slice(&blob.read(8, len)?)
        .map_err(|error| Error::bad_file(format_args!("the safetensors header is malformed: {error}")))?;
    let data = blob.part(8 + len, metadata.data_len() as u64)?;

    let mut input = Input::default();
    for name in metadata.offset_keys() {
        let Some(info) = metadata.info(&name) else { continue };
        match DTYPES.iter().find(|(stored, _)| *stored == info.dtype) {
            Some(&(_, dtype)) => {
                let start = info.data_offsets.0 as u64;
                let shape = Vec::from_iter(info.shape.iter().map(|&len| len as u64));
                input.tensors.push(open_tensor(name, &data, start, dtype, shape)?);
            }
            None => input.skip(&name, info.dtype),
        }
    }

    let entries = metadata.metadata().iter().flatten();
    let attributes = entries.map(|(key, value)| (key.clone(), value.clone().into())).collect();
    input.groups.push((String::new(), attributes));
    Ok(input)
}

#[derive(serde::Deserialize)]
struct Index {
    /// The file name of the shard that holds each tensor.
    weight_map: BTreeMap<String, String>,
}

/// Reads the shards that an index such as `model.safetensors.index.json` names. `beside` opens a shard by its
/// file name.
pub(crate) fn open_index(blob: &Blob, mut beside: impl FnMut(&str) -> Result<Blob>) -> Result<Input> {
    let index: Index = serde_json::from_slice(&blob.head(MAX_HEADER_BYTES)?)
        .map_err(|error| Error::bad_file(format_args!("this JSON is not a safetensors index: {error}")))?;
    let mut all = Input::default();
    for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
        crate::common::model::check_shard(shard)?;
        let input = open(&beside(shard)?).map_err(|error| error.about(shard.escape_debug()))?;

        // A shard with warnings may have skipped a tensor that it does have.
        let mut listed = index.weight_map.iter().filter(|(_, file)| *file == shard).map(|(name, _)| name);
        let is_in_shard = |name: &String| input.tensors.iter().any(|tensor| tensor.name.as_ref() == Some(name));
        if input.warnings.is_empty()
            && let Some(name) = listed.find(|&name| !is_in_shard(name))
        {
            fail!(BadFile, "the index puts {name:?} in {shard:?}, which does not have it");
        }
        all.extend(input);
    }
    Ok(all)
}
