//! The dtypes and codecs of Zarr that zarrs lacks. It is shown such an array as plain bytes, and the
//! store undoes the codecs as it reads a chunk.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ndlake_core::{DType, Filter, Result, TypedAttribute, fail};
use serde_json::{Value, json};

use crate::source::record::{Member, Stored};

/// What an array's items are.
pub(crate) enum Items {
    Numbers(DType),
    Texts(DType),
    /// Padded text or records, of this size.
    Fixed(u64, Vec<Member>),
}

pub(crate) fn codec_name(codec: &Value) -> &str {
    codec["id"]
        .as_str()
        .or(codec["name"].as_str())
        .or(codec.as_str())
        .unwrap_or_default()
        .trim_start_matches("numcodecs.")
}

/// Those of either version, in the order of writing.
pub(crate) fn codecs(metadata: &Value) -> Vec<Value> {
    let listed = ["codecs", "filters"].into_iter().filter_map(|key| metadata[key].as_array()).flatten();
    listed.chain(metadata.get("compressor")).filter(|codec| !codec.is_null()).cloned().collect()
}

/// NumPy's `descr` for a data type of version 3.
fn descr(kind: &Value, order: char) -> Option<Value> {
    let name = kind.as_str().or(kind["name"].as_str())?;
    let settings = &kind["configuration"];
    let len = settings["length_bytes"].as_u64();
    Some(match name {
        "fixed_length_utf32" => format!("{order}U{}", len? / 4).into(),
        "null_terminated_bytes" => format!("|S{}", len?).into(),
        "raw_bytes" => format!("|V{}", len?).into(),
        "struct" | "structured" => {
            let field = |field: &Value| {
                Some(json!([
                    field.get(0).unwrap_or(&field["name"]),
                    descr(field.get(1).unwrap_or(&field["data_type"]), order)?
                ]))
            };
            settings["fields"].as_array()?.iter().map(field).collect::<Option<_>>()?
        }
        _ => format!("{order}{}", crate::common::type_code::type_code(number(kind)?)?).into(),
    })
}

fn number(kind: &Value) -> Option<DType> {
    let name = kind.as_str().or(kind["name"].as_str())?;
    let time = &kind["configuration"];
    match name.strip_prefix("numpy.") {
        Some(name) => {
            format!("{name}[{}{}]", time["scale_factor"], time["unit"].as_str()?.replace('μ', "u")).parse().ok()
        }
        None => name.trim_start_matches("variable_length_").parse().ok(),
    }
}

impl Items {
    pub fn of(metadata: &Value) -> Option<Items> {
        let codecs = codecs(metadata);
        let plain = number(&metadata["data_type"]);
        let order = if metadata["codecs"].to_string().contains("\"big\"") { '>' } else { '<' };
        match plain.or_else(|| crate::common::type_code::parse_descr(metadata["dtype"].as_str()?)) {
            Some(dtype) => Some(if dtype.is_text() { Items::Texts(dtype) } else { Items::Numbers(dtype) }),
            None if metadata["dtype"] == "|O" => match codec_name(codecs.first()?) {
                "vlen-utf8" => Some(Items::Texts(DType::String)),
                "vlen-bytes" => Some(Items::Texts(DType::Bytes)),
                _ => None,
            },
            None => {
                let (size, members) =
                    Member::parse(&metadata.get("dtype").cloned().or_else(|| descr(&metadata["data_type"], order))?)?;
                (size > 0).then_some(Items::Fixed(size, members))
            }
        }
    }

    /// The bytes of an item that is in no chunk.
    fn fill(&self, stated: &Value) -> Result<Vec<u8>> {
        let mut bytes = match (self, stated) {
            (Items::Texts(DType::String), Value::String(text)) => text.clone().into_bytes(),
            (Items::Fixed(_, members), Value::String(text))
                if let [Member { path, stored: Stored::Utf32(_, big), .. }] = &members[..]
                    && path.is_empty() =>
            {
                text.chars()
                    .flat_map(|c| if *big { u32::to_be_bytes(c.into()) } else { u32::to_le_bytes(c.into()) })
                    .collect()
            }
            (_, Value::String(text)) => BASE64_STANDARD.decode(text).map_err(ndlake_core::Error::bad_file)?,
            (_, Value::Array(_)) => serde_json::from_value(stated.clone()).map_err(ndlake_core::Error::bad_file)?,
            (Items::Fixed(size, members), Value::Object(_)) => {
                let mut bytes = vec![0; *size as usize];
                for Member { names, offset, stored, .. } in members {
                    let value = names.iter().fold(stated, |record, name| &record[name]);
                    let own = match *stored {
                        Stored::Number(dtype, big_endian) => {
                            let Some(typed) = TypedAttribute::parse(dtype, value).or_else(|| {
                                TypedAttribute::parse(dtype, &format!("{}+{}j", value[0], value[1]).into())
                            }) else {
                                fail!(BadFile, "the fill value {value} is no {dtype}")
                            };
                            Stored::Number(dtype, big_endian).cells(typed.cells, 1)?
                        }
                        text => Items::Fixed(text.size() as u64, vec![Member::whole(text)]).fill(value)?,
                    };
                    bytes[*offset as usize..].iter_mut().zip(own).for_each(|(byte, own)| *byte = own);
                }
                bytes
            }
            _ => Vec::new(),
        };
        if let Items::Fixed(size, _) = self {
            bytes.resize(*size as usize, 0);
        }
        Ok(bytes)
    }

    /// Describes an array of text or records in version 3, with a data type that zarrs has.
    pub fn restate(&self, metadata: &mut Value) -> Result<()> {
        let (data_type, serializer) = match self {
            Items::Numbers(_) => return Ok(()),
            Items::Texts(DType::String) => ("string".to_owned(), "vlen-utf8"),
            Items::Texts(_) => ("bytes".to_owned(), "vlen-bytes"),
            Items::Fixed(size, _) => (format!("r{}", 8 * size), "bytes"),
        };
        let fill = self.fill(&metadata["fill_value"])?;
        if let Some(rank) = metadata["chunks"].as_array().map(Vec::len) {
            if let Some(codec) = codecs(metadata).iter().find(|codec| codec_name(codec) != serializer) {
                fail!(BadFile, "ndlake cannot undo the codec {:?} of an array of text or records", codec_name(codec));
            }
            let transpose = json!({"name": "transpose", "configuration": {"order": Vec::from_iter((0..rank).rev())}});
            *metadata = json!({
                "zarr_format": 3, "node_type": "array", "shape": metadata["shape"],
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": metadata["chunks"]}},
                "chunk_key_encoding": {"name": "v2", "configuration": {"separator": metadata["dimension_separator"].as_str().unwrap_or(".")}},
                "codecs": Vec::from_iter((metadata["order"] == "F").then_some(transpose).into_iter().chain([json!({"name": serializer, "configuration": {}})])),
            });
        }
        // The order of bytes is in the members.
        fn order_nothing(value: &mut Value) {
            match value {
                Value::Object(codec) if codec.get("name").is_some_and(|name| name == "bytes") => {
                    drop(codec.insert("configuration".to_owned(), json!({"endian": "little"})))
                }
                Value::Object(fields) => fields
                    .iter_mut()
                    .filter(|(key, _)| *key != "index_codecs")
                    .for_each(|(_, field)| order_nothing(field)),
                Value::Array(items) => items.iter_mut().for_each(order_nothing),
                _ => {}
            }
        }
        order_nothing(&mut metadata["codecs"]);
        metadata["fill_value"] =
            if data_type == "string" { String::from_utf8_lossy(&fill).into() } else { fill.into() };
        metadata["data_type"] = data_type.into();
        Ok(())
    }
}

pub(crate) fn filter(codec: &Value, items: &Items) -> Option<Filter> {
    let settings = codec.get("configuration").unwrap_or(codec);
    let dtype = |key: &str| {
        let code = settings[key].as_str().filter(|code| !code.starts_with('>'))?;
        crate::common::type_code::parse_descr(code)
            .or(code.parse().ok())
            .filter(|dtype| !dtype.is_text() && *dtype == dtype.component())
    };
    let own = if let Items::Numbers(dtype) = items { Some(*dtype) } else { None };
    let dtypes = || {
        let read = if settings["dtype"].is_null() { own? } else { dtype("dtype")? };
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
        "shuffle" => Filter::of_hdf5(2, &[settings["elementsize"].as_u64().unwrap_or(4) as u32])?,
        "bitround" => Filter::Nothing,
        "packbits" => Filter::PackedBits,
        "astype" => Filter::Cast(dtype("encode_dtype")?, dtype("decode_dtype").or(own)?),
        "quantize" => dtypes().map(|(stored, read)| Filter::Cast(stored, read))?,
        "delta" => dtypes().map(|(stored, read)| Filter::Delta(stored, read))?,
        "fixedscaleoffset" => dtypes().and_then(|(stored, read)| {
            Some(Filter::Scaled(stored, read, settings["scale"].as_f64()?, settings["offset"].as_f64()?))
        })?,
        _ => return None,
    })
}

/// One thing that was done to a chunk's bytes.
pub(crate) enum Step {
    Filter(Filter),
    /// Between little-endian cells, on which filters work, and big-endian ones.
    SwapBytes(DType),
}

impl Step {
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

/// The steps of a codec of version 2, in the order of writing. Its dtypes may be big-endian.
fn steps_of_version_2(codec: &Value, items: &Items) -> Option<Vec<Step>> {
    let [read, stored] = match codec_name(codec) {
        "astype" => ["decode_dtype", "encode_dtype"],
        _ if codec["astype"].is_null() => ["dtype", "dtype"],
        _ => ["dtype", "astype"],
    };
    let mut little = codec.clone();
    let [before, after] = [read, stored].map(|key| {
        let code = format!("<{}", codec[key].as_str()?.strip_prefix('>')?);
        let dtype = crate::common::type_code::parse_descr(&code)?;
        little[key] = code.into();
        Some(Step::SwapBytes(dtype))
    });
    Some([before, Some(Step::Filter(filter(&little, items)?)), after].into_iter().flatten().collect())
}

/// Whether a codec is left, at any depth, that zarrs would undo wrongly: it ignores the byte order in its dtypes.
pub(crate) fn has_misread_codec(metadata: &Value) -> bool {
    codecs(metadata).iter().any(|codec| {
        let settings = codec.get("configuration").unwrap_or(codec);
        let is_big = |key: &&str| settings[*key].as_str().is_some_and(|code| code.starts_with('>'));
        codec_name(codec) == "fixedscaleoffset" && ["dtype", "astype"].iter().any(is_big) || has_misread_codec(settings)
    })
}

/// Takes the last codecs out of `metadata`, as far back as we can undo them, in the order of writing.
/// Version 3 without numcodecs stays as it is, since zarrs reads parts of its chunks.
pub(crate) fn take_filters(metadata: &mut Value, items: &Items) -> Vec<Step> {
    let mut rest = codecs(metadata);
    let mut filters = Vec::new();
    let is_version_3 = metadata["codecs"].is_array();
    if is_version_3 && !metadata["codecs"].to_string().contains("numcodecs.") {
        return filters;
    }
    let mut take = |rest: &mut Vec<Value>| {
        let steps_of = |codec: &Value| match is_version_3 {
            true => filter(codec, items).map(|filter| vec![Step::Filter(filter)]),
            false => steps_of_version_2(codec, items),
        };
        while let Some(steps) = rest.last().and_then(steps_of) {
            filters.splice(..0, steps);
            rest.pop();
        }
    };
    take(&mut rest);
    // Little-endian cells are their bytes, so the filters before this codec apply to those too.
    if let Some(bytes) = rest.pop_if(|codec| codec_name(codec) == "bytes" && codec["configuration"]["endian"] != "big")
    {
        take(&mut rest);
        rest.push(json!({"name": bytes["name"], "configuration": {"endian": "little"}}));
    }
    if is_version_3 {
        metadata["codecs"] = rest.into();
    } else if rest.len() < codecs(metadata).len() {
        (metadata["compressor"], metadata["filters"]) =
            (Value::Null, if rest.is_empty() { Value::Null } else { rest.into() });
    }
    filters
}
