//! Reading NumPy's `.npy`. The header is a Python dictionary, which is parsed as text and never evaluated.
//!
//! An *item* is one element of the array. A *member* is one field of an item that is a record, or else the whole item,
//! which then has an empty path.

use std::sync::Arc;

use ndlake_core::{DType, MAX_RANK, Result, fail};

use crate::common::magic;
use crate::common::type_code::parse_descr;
use crate::source::blob::Blob;
use crate::source::input::{Input, InputTensor, join};
use crate::source::raw::{RawArray, Reordered};
use crate::source::record::{Field, ItemBytes, Member, Stored};

const MAX_HEADER_BYTES: u64 = 1 << 20;

/// The Python literal under `key` in the header's dictionary.
fn literal<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    let mut depth = 0;
    let mut quote = None;
    // Where the current key or value begins.
    let mut start = 0;
    let mut current_key = "";
    for (at, c) in header.char_indices() {
        match (quote, c) {
            (Some(open), _) => quote = Some(open).filter(|&open| open != c),
            (_, '\'' | '"') => quote = Some(c),
            (_, ':') if depth == 1 => {
                current_key = header[start..at].trim().trim_matches(['\'', '"']);
                start = at + 1;
            }
            (_, ',' | '}') if depth == 1 && current_key == key => return Some(header[start..at].trim()),
            (_, ',') if depth == 1 => {
                current_key = "";
                start = at + 1;
            }
            (_, '{') if depth == 0 => {
                depth = 1;
                start = at + 1;
            }
            (_, '(' | '[' | '{') => depth += 1,
            (_, ')' | ']' | '}') => depth -= 1,
            _ => {}
        }
    }
    None
}

/// The lengths in a Python tuple such as `(3, 4)`. Python 2 wrote an `L` after each.
fn lengths(tuple: &str) -> Option<Vec<u64>> {
    let inside = tuple.strip_prefix('(')?.strip_suffix(')')?;
    let parts = inside.split(',').map(str::trim).filter(|part| !part.is_empty());
    parts.map(|part| part.trim_end_matches('L').parse().ok()).collect()
}

pub(crate) struct Header {
    /// The dtype, as the Python literal that the header has.
    pub descr: String,
    shape: Vec<u64>,
    fortran_order: bool,
    /// Where the cells begin.
    pub end: u64,
}

impl Header {
    pub fn read(blob: &Blob) -> Result<Header> {
        let start = blob.read(0, 12)?;
        let (len, offset) = match start[6] {
            _ if !start.starts_with(magic::NPY) => fail!(BadFile, "this is not a .npy file"),
            1 => (u64::from(u16::from_le_bytes([start[8], start[9]])), 10),
            2 | 3 => (u64::from(u32::from_le_bytes([start[8], start[9], start[10], start[11]])), 12),
            version => fail!(BadFile, "unknown .npy version {version}"),
        };
        if len > MAX_HEADER_BYTES {
            fail!(Limit, "the .npy header claims {len} bytes; the limit is {MAX_HEADER_BYTES}");
        }

        let bytes = blob.read(offset, len)?;
        // Before version 3 the header is Latin-1.
        let text: String = if start[6] < 3 {
            bytes.iter().map(|&byte| char::from(byte)).collect()
        } else {
            String::from_utf8_lossy(&bytes).into()
        };
        match (literal(&text, "descr"), literal(&text, "shape").and_then(lengths), literal(&text, "fortran_order")) {
            (Some(descr), Some(shape), Some(order @ ("True" | "False"))) if shape.len() <= MAX_RANK => {
                Ok(Header { descr: descr.to_owned(), shape, fortran_order: order == "True", end: offset + len })
            }
            _ => fail!(
                BadFile,
                "the .npy header is malformed, or has over {MAX_RANK} axes: {:?}",
                text.trim().chars().take(120).collect::<String>()
            ),
        }
    }

    /// The array in `blob` as one tensor, or as a tensor for each field if its items are records.
    pub fn tensors(&self, blob: &Blob, name: Option<&str>) -> Result<Input> {
        let mut input = Input::default();
        let Some((size, members)) = as_json(&self.descr).as_ref().and_then(Member::parse) else {
            if self.descr.contains("'|O'") || self.descr == "'O'" {
                fail!(
                    BadFile,
                    "it holds pickled Python objects, which are never loaded; save numbers or fixed-width strings instead"
                );
            }
            input.skip(name.unwrap_or("the array"), self.descr.escape_debug());
            return Ok(input);
        };
        if let [Member { path, stored: Stored::Number(..), .. }] = &members[..]
            && path.is_empty()
        {
            return InputTensor::dense(name.map(str::to_owned), open(blob)?).map(Input::of);
        }

        // Text and records are read as bytes, along an extra last axis, from which each field is cut.
        input.is_records = name.is_none() && members.iter().any(|member| !member.path.is_empty());
        let mut order = Vec::from_iter(0..self.shape.len());
        if self.fortran_order {
            order.reverse();
        }
        let shape = order.iter().map(|&axis| self.shape[axis]).chain([size]).collect();
        let items: ItemBytes = Arc::new(RawArray::new(blob, self.end, DType::UInt8, shape)?);
        for member in members {
            let name = join(name.unwrap_or_default(), &member.path);
            let inner = order.len()..order.len() + member.inner.len();
            let axes = order.iter().copied().chain(inner).collect();
            let field = Reordered::new(Box::new(Field::new(&items, member)), axes)?;
            input.tensors.push(InputTensor::dense(Some(name).filter(|name| !name.is_empty()), field)?);
        }
        Ok(input)
    }
}

/// Translates a Python literal of lists, tuples, whole numbers and quoted text to JSON. Tuples become lists.
fn as_json(literal: &str) -> Option<serde_json::Value> {
    let mut json = String::new();
    let mut rest = literal;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        match c {
            '\'' | '"' => {
                let (text, after) = rest.split_once(c)?;
                rest = after;
                json += &serde_json::Value::from(text).to_string();
            }
            '(' => json.push('['),
            ')' | ']' => json = format!("{}]", json.trim_end_matches(',')),
            ' ' => {}
            _ => json.push(c),
        }
    }
    serde_json::from_str(&json).ok()
}

/// Opens a `.npy` file that must hold plain numbers.
pub(crate) fn open(blob: &Blob) -> Result<RawArray> {
    let header = Header::read(blob)?;
    let descr = header.descr.trim_matches(['\'', '"']);
    let Some(dtype) = parse_descr(descr) else {
        fail!(BadFile, "the dtype {} is not one of numbers", descr.escape_debug())
    };
    let mut array = RawArray::new(blob, header.end, dtype, header.shape.clone())?;
    array.fortran_order = header.fortran_order;
    array.big_endian = descr.starts_with('>');
    Ok(array)
}
