//! The data types of Zarr. An *item* is one element of an array: a number, a string, padded text or a record.
//!
//! zarrs lacks some of these types, so an array of padded text or of records is described to it as one of raw bytes. A
//! *member* is one field of a record, or else the whole item, which then has an empty path.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ndlake_core::{DType, Result, TypedAttribute, fail};
use serde_json::{Value, json};

use super::codec_list::{codec_name, codecs, is_big_endian, with_inner};
use crate::source::record::{Member, Stored};

/// What an array's items are.
pub(crate) enum Items {
    Numbers(DType),
    /// Strings or bytes of variable length.
    Texts(DType),
    /// Padded text or records: the bytes that an item takes, and its fields.
    Fixed(u64, Vec<Member>),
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
                let name = field.get(0).unwrap_or(&field["name"]);
                let kind = field.get(1).unwrap_or(&field["data_type"]);
                Some(json!([name, descr(kind, order)?]))
            };
            settings["fields"].as_array()?.iter().map(field).collect::<Option<_>>()?
        }
        _ => format!("{order}{}", crate::common::type_code::type_code(plain_dtype(kind)?)?).into(),
    })
}

/// The dtype for a data type of version 3, if a tensor holds such cells as they are.
fn plain_dtype(kind: &Value) -> Option<DType> {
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
    /// The items that an array's metadata of either version describes. `None` for an unsupported data type.
    pub fn of(metadata: &Value) -> Option<Items> {
        let codecs = codecs(metadata);
        let plain = plain_dtype(&metadata["data_type"]);
        let order = if with_inner(codecs.clone()).iter().any(is_big_endian) { '>' } else { '<' };
        match plain.or_else(|| crate::common::type_code::parse_descr(metadata["dtype"].as_str()?)) {
            Some(dtype) => Some(if dtype.is_text() { Items::Texts(dtype) } else { Items::Numbers(dtype) }),
            None if metadata["dtype"] == "|O" => match codec_name(codecs.first()?) {
                "vlen-utf8" => Some(Items::Texts(DType::String)),
                "vlen-bytes" => Some(Items::Texts(DType::Bytes)),
                _ => None,
            },
            None => {
                let described = metadata.get("dtype").cloned().or_else(|| descr(&metadata["data_type"], order))?;
                let (size, members) = Member::parse(&described)?;
                (size > 0).then_some(Items::Fixed(size, members))
            }
        }
    }

    /// The bytes of the item that the `fill_value` of the metadata states.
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
            (Items::Fixed(size, members), Value::Object(_)) => record_fill(*size, members, stated)?,
            _ => Vec::new(),
        };
        if let Items::Fixed(size, _) = self {
            bytes.resize(*size as usize, 0);
        }
        Ok(bytes)
    }

    /// Rewrites the metadata of an array of text or records as version 3, with a data type that zarrs has. The metadata
    /// of an array of numbers stays as it is.
    pub fn restate(&self, metadata: &mut Value) -> Result<()> {
        let (data_type, serializer) = match self {
            Items::Numbers(_) => return Ok(()),
            Items::Texts(DType::String) => ("string".to_owned(), "vlen-utf8"),
            Items::Texts(_) => ("bytes".to_owned(), "vlen-bytes"),
            Items::Fixed(size, _) => (format!("r{}", 8 * size), "bytes"),
        };
        let fill = self.fill(&metadata["fill_value"])?;
        if let Some(rank) = metadata["chunks"].as_array().map(Vec::len) {
            *metadata = as_version_3(metadata, rank, serializer)?;
        }

        disable_byte_swaps(&mut metadata["codecs"]);
        metadata["fill_value"] =
            if data_type == "string" { String::from_utf8_lossy(&fill).into() } else { fill.into() };
        metadata["data_type"] = data_type.into();
        Ok(())
    }
}

/// The bytes of a record of `size` bytes whose fill value is stated as an object, with an entry for each field.
fn record_fill(size: u64, members: &[Member], stated: &Value) -> Result<Vec<u8>> {
    let mut bytes = vec![0; size as usize];
    for Member { names, offset, stored, .. } in members {
        let value = names.iter().fold(stated, |record, name| &record[name]);
        let field = match *stored {
            Stored::Number(dtype, big_endian) => {
                // A complex number is stated as a list of its two parts.
                let as_complex = || TypedAttribute::parse(dtype, &format!("{}+{}j", value[0], value[1]).into());
                let Some(typed) = TypedAttribute::parse(dtype, value).or_else(as_complex) else {
                    fail!(BadFile, "the fill value {value} is no {dtype}")
                };
                Stored::Number(dtype, big_endian).cells(typed.cells, 1)?
            }
            text => Items::Fixed(text.size() as u64, vec![Member::whole(text)]).fill(value)?,
        };
        for (target, byte) in bytes[*offset as usize..].iter_mut().zip(field) {
            *target = byte;
        }
    }
    Ok(bytes)
}

/// Translates metadata of version 2 to version 3, without its data type and fill value. It may have no codec left but
/// `serializer`, the one that turns items into bytes.
fn as_version_3(metadata: &Value, rank: usize, serializer: &str) -> Result<Value> {
    if let Some(codec) = codecs(metadata).iter().find(|codec| codec_name(codec) != serializer) {
        fail!(BadFile, "ndlake cannot undo the codec {:?} of an array of text or records", codec_name(codec));
    }

    let mut chain = Vec::new();
    if metadata["order"] == "F" {
        chain.push(json!({"name": "transpose", "configuration": {"order": Vec::from_iter((0..rank).rev())}}));
    }
    chain.push(json!({"name": serializer, "configuration": {}}));
    let separator = metadata["dimension_separator"].as_str().unwrap_or(".");
    Ok(json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": metadata["shape"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": metadata["chunks"]}},
        "chunk_key_encoding": {"name": "v2", "configuration": {"separator": separator}},
        "codecs": chain,
    }))
}

/// Makes every `bytes` codec little-endian, except those of a shard's index, so that zarrs leaves the bytes of an item
/// alone. Each [`Member`] knows its own byte order.
fn disable_byte_swaps(value: &mut Value) {
    match value {
        Value::Object(codec) if codec.get("name").is_some_and(|name| name == "bytes") => {
            codec.insert("configuration".to_owned(), json!({"endian": "little"}));
        }
        Value::Object(fields) => {
            for (key, field) in fields.iter_mut() {
                if key != "index_codecs" {
                    disable_byte_swaps(field);
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(disable_byte_swaps),
        _ => {}
    }
}
