//! NumPy's `.npy`. The header is parsed as text and never evaluated.

use ndlake_core::{DType, MAX_RANK, Result, fail};
use std::sync::Arc;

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
    let mut start = 0;
    let mut current = "";
    for (at, c) in header.char_indices() {
        match (quote, c) {
            (Some(open), _) => quote = Some(open).filter(|&open| open != c),
            (_, '\'' | '"') => quote = Some(c),
            (_, ':') if depth == 1 => (current, start) = (header[start..at].trim().trim_matches(['\'', '"']), at + 1),
            (_, ',' | '}') if depth == 1 && current == key => return Some(header[start..at].trim()),
            (_, ',') if depth == 1 => (current, start) = ("", at + 1),
            (_, '{') if depth == 0 => (depth, start) = (1, at + 1),
            (_, '(' | '[' | '{') => depth += 1,
            (_, ')' | ']' | '}') => depth -= 1,
            _ => {}
        }
    }
    None
}

pub(crate) struct Header {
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
        let lengths = |tuple: &str| {
            tuple
                .strip_prefix('(')?
                .strip_suffix(')')?
                .split(',')
                .map(str::trim)
                .filter(|part| !part.is_empty())
                .map(|part| part.trim_end_matches('L').parse().ok())
                .collect::<Option<Vec<u64>>>()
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

    /// One tensor, or a group of them if its items are records.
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
            let field =
                Reordered::new(Box::new(Field::new(&items, member)), order.iter().copied().chain(inner).collect())?;
            input.tensors.push(InputTensor::dense(Some(name).filter(|name| !name.is_empty()), field)?);
        }
        Ok(input)
    }
}

/// A Python literal of lists, tuples, whole numbers and quoted text.
fn as_json(literal: &str) -> Option<serde_json::Value> {
    let mut json = String::new();
    let mut rest = literal;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        match c {
            '\'' | '"' => {
                let text;
                (text, rest) = rest.split_once(c)?;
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

/// An array of numbers.
pub(crate) fn open(blob: &Blob) -> Result<RawArray> {
    let header = Header::read(blob)?;
    let descr = header.descr.trim_matches(['\'', '"']);
    let Some(dtype) = parse_descr(descr) else {
        fail!(BadFile, "the dtype {} is not one of numbers", descr.escape_debug())
    };
    let mut array = RawArray::new(blob, header.end, dtype, header.shape.clone())?;
    (array.fortran_order, array.big_endian) = (header.fortran_order, descr.starts_with('>'));
    Ok(array)
}
