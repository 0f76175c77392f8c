//! The Zarr codecs that ndlake undoes itself. They are taken out of the metadata that zarrs gets, and undone as each
//! chunk is read.

use ndlake_core::{DType, Filter, Result, fail};
use serde_json::{Value, json};

use super::codec_list::{codec_name, codecs, is_big_endian, with_inner};
use super::items::Items;

/// The filter that stands for a codec, if ndlake has one.
pub(crate) fn filter(codec: &Value, items: &Items) -> Option<Filter> {
    let settings = codec.get("configuration").unwrap_or(codec);
    let dtype = |key: &str| {
        let code = settings[key].as_str().filter(|code| !code.starts_with('>'))?;
        crate::common::type_code::parse_descr(code)
            .or(code.parse().ok())
            .filter(|dtype| !dtype.is_text() && *dtype == dtype.component())
    };
    let array_dtype = if let Items::Numbers(dtype) = items { Some(*dtype) } else { None };
    // The dtype that the codec stores, and the one that it decodes to.
    let dtypes = || {
        let read = if settings["dtype"].is_null() { array_dtype? } else { dtype("dtype")? };
        Some((if settings["astype"].is_null() { read } else { dtype("astype")? }, read))
    };

    Some(match codec_name(codec) {
        "zlib" => Filter::Zlib,
        "gzip" => Filter::Gzip,
        "zstd" => Filter::Zstd,
        "bz2" => Filter::Bzip2,
        "lzma" if settings["format"].as_u64().is_none_or(|format| format == 1) => Filter::Lzma,
        "lz4" => Filter::Lz4,
        "crc32" if settings["location"] != "end" => Filter::Crc32,
        "blosc" => Filter::Blosc,
        // HDF5's filter number 2 is the same shuffle.
        "shuffle" => Filter::of_hdf5(2, &[settings["elementsize"].as_u64().unwrap_or(4) as u32])?,
        // Rounding cannot be undone, and leaves the cells in their dtype.
        "bitround" => Filter::Nothing,
        "packbits" => Filter::PackedBits,
        "astype" => Filter::Cast(dtype("encode_dtype")?, dtype("decode_dtype").or(array_dtype)?),
        "quantize" => dtypes().map(|(stored, read)| Filter::Cast(stored, read))?,
        "delta" => dtypes().map(|(stored, read)| Filter::Delta(stored, read))?,
        "fixedscaleoffset" => dtypes().and_then(|(stored, read)| {
            Some(Filter::Scaled(stored, read, settings["scale"].as_f64()?, settings["offset"].as_f64()?))
        })?,
        _ => return None,
    })
}

/// One transformation that the writer applied to a chunk's bytes.
pub(crate) enum Step {
    Filter(Filter),
    /// A conversion between little-endian cells, on which filters work, and big-endian ones.
    SwapBytes(DType),
}

impl Step {
    /// Reverses the step. `limit` is the most bytes to which a filter may expand `bytes`.
    pub fn undo(&self, bytes: &[u8], limit: usize) -> Result<Vec<u8>> {
        match self {
            Step::Filter(filter) => filter.undo(bytes, limit),
            Step::SwapBytes(dtype) if bytes.len().is_multiple_of(dtype.size()) => {
                let mut cells = bytes.to_vec();
                dtype.swap_bytes(&mut cells);
                Ok(cells)
            }
            Step::SwapBytes(dtype) => fail!(BadFile, "a chunk of {} bytes cannot hold cells of {dtype}", bytes.len()),
        }
    }
}

/// The steps of a codec of version 2, in the order of writing. Where one of its dtypes is big-endian, the
/// filter gets the little-endian dtype, and a step that swaps bytes goes beside it.
fn steps_of_version_2(codec: &Value, items: &Items) -> Option<Vec<Step>> {
    let [read, stored] = match codec_name(codec) {
        "astype" => ["decode_dtype", "encode_dtype"],
        _ if codec["astype"].is_null() => ["dtype", "dtype"],
        _ => ["dtype", "astype"],
    };
    let mut little = codec.clone();
    let mut make_little_endian = |key: &str| {
        let code = format!("<{}", codec[key].as_str()?.strip_prefix('>')?);
        let dtype = crate::common::type_code::parse_descr(&code)?;
        little[key] = code.into();
        Some(Step::SwapBytes(dtype))
    };
    let before = make_little_endian(read);
    let after = make_little_endian(stored);

    let step = Step::Filter(filter(&little, items)?);
    Some([before, Some(step), after].into_iter().flatten().collect())
}

/// Whether `metadata` has, at any depth, a `fixedscaleoffset` codec with a big-endian dtype. zarrs would undo that
/// wrongly, because it ignores the byte order.
pub(crate) fn has_misread_codec(metadata: &Value) -> bool {
    codecs(metadata).iter().any(|codec| {
        let settings = codec.get("configuration").unwrap_or(codec);
        let is_big = |key: &&str| settings[*key].as_str().is_some_and(|code| code.starts_with('>'));
        codec_name(codec) == "fixedscaleoffset" && ["dtype", "astype"].iter().any(is_big) || has_misread_codec(settings)
    })
}

/// Takes the last codecs out of `metadata`, as far back as ndlake can undo them. Returns them in the order of writing.
/// Version 3 without numcodecs stays as it is, since zarrs reads parts of its chunks.
pub(crate) fn take_filters(metadata: &mut Value, items: &Items) -> Vec<Step> {
    let mut rest = codecs(metadata);
    let mut filters = Vec::new();
    let is_version_3 = metadata["codecs"].is_array();
    let is_of_numcodecs = |codec: &Value| codec["name"].as_str().is_some_and(|name| name.starts_with("numcodecs."));
    if is_version_3 && !with_inner(rest.clone()).iter().any(is_of_numcodecs) {
        return filters;
    }

    let mut take = |rest: &mut Vec<Value>| {
        let steps_of = |codec: &Value| {
            if is_version_3 {
                filter(codec, items).map(|filter| vec![Step::Filter(filter)])
            } else {
                steps_of_version_2(codec, items)
            }
        };
        while let Some(steps) = rest.last().and_then(steps_of) {
            filters.splice(..0, steps);
            rest.pop();
        }
    };
    take(&mut rest);
    // A little-endian `bytes` codec changes no byte, so the filters before it can be undone here too.
    if let Some(bytes) = rest.pop_if(|codec| codec_name(codec) == "bytes" && !is_big_endian(codec)) {
        take(&mut rest);
        rest.push(json!({"name": bytes["name"], "configuration": {"endian": "little"}}));
    }

    if is_version_3 {
        metadata["codecs"] = rest.into();
    } else if rest.len() < codecs(metadata).len() {
        metadata["compressor"] = Value::Null;
        metadata["filters"] = if rest.is_empty() { Value::Null } else { rest.into() };
    }
    filters
}
