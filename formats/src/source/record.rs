//! Items of a fixed size that are no plain numbers: padded text, and records, whose fields become tensors.
//!
//! An *item* is one element of a file's array. A *member* describes where one field lies in each item, and how it is
//! stored.

use std::sync::Arc;

use ndlake_core::{Array, DType, DenseSource, Region, Result, fail};
use serde_json::Value;

use crate::common::type_code::parse_descr;

/// A source of `uint8` whose last axis is the bytes of an item.
pub(crate) type ItemBytes = Arc<dyn DenseSource + Send>;

/// How one cell is stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stored {
    /// A number, and whether it is big-endian.
    Number(DType, bool),
    /// `string` or `bytes`, padded with zeros to this many bytes.
    Padded(DType, usize),
    /// Text of this many UTF-32 characters, padded with zeros, and whether they are big-endian.
    Utf32(usize, bool),
    /// This many bytes, of which none is padding.
    Opaque(usize),
}

impl Stored {
    pub fn dtype(self) -> DType {
        match self {
            Stored::Number(dtype, _) | Stored::Padded(dtype, _) => dtype,
            Stored::Utf32(..) => DType::String,
            Stored::Opaque(_) => DType::Bytes,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Stored::Number(dtype, _) => dtype.size(),
            Stored::Padded(_, len) | Stored::Opaque(len) => len,
            Stored::Utf32(len, _) => 4 * len,
        }
    }

    /// From NumPy's code, such as `<f4` or `|S8`.
    fn parse(code: &str) -> Option<Stored> {
        let big_endian = code.starts_with('>');
        let bare = code.trim_start_matches(['<', '>', '|', '=']);
        let len = bare.get(1..).and_then(|digits| digits.parse::<u32>().ok()).map(|len| len as usize);
        match (bare.chars().next()?, len) {
            ('S' | 'a', Some(len)) => Some(Stored::Padded(DType::Bytes, len)),
            ('U', Some(len)) => Some(Stored::Utf32(len, big_endian)),
            ('V', Some(len)) => Some(Stored::Opaque(len)),
            _ => parse_descr(code).map(|dtype| Stored::Number(dtype, big_endian)),
        }
    }

    /// Converts `count` stored `items` to the lake's cells.
    pub fn cells(self, mut items: Vec<u8>, count: usize) -> Result<Vec<u8>> {
        if let Stored::Number(dtype, big_endian) = self {
            if big_endian {
                dtype.swap_bytes(&mut items);
            }
            return Ok(items);
        }

        let each = (0..count).map(|index| &items[index * self.size()..][..self.size()]);
        let Stored::Utf32(_, big_endian) = self else {
            let is_content = |byte: &u8| *byte != 0 || matches!(self, Stored::Opaque(_));
            let unpadded = each.map(|item| &item[..item.iter().rposition(is_content).map_or(0, |last| last + 1)]);
            return self.dtype().join_texts(unpadded);
        };

        let code = if big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        let mut cells = Vec::new();
        for item in each {
            let Some(text) =
                item.as_chunks().0.iter().map(|&bytes| char::from_u32(code(bytes))).collect::<Option<String>>()
            else {
                fail!(BadFile, "a string has a character that Unicode lacks; save it as bytes")
            };
            DType::String.push_text(text.trim_end_matches('\0').as_bytes(), &mut cells)?;
        }
        Ok(cells)
    }
}

/// One field of a record, or all of an item that is no record.
#[derive(Debug, Clone)]
pub(crate) struct Member {
    /// The names of the nested fields that lead to the member, as the file spells them.
    pub names: Vec<String>,
    /// `names` as the name of a tensor. A slash inside a field's name also begins a group.
    pub path: String,
    /// Where the member begins in an item, in bytes.
    pub offset: u64,
    /// The member's own shape, if it is an array.
    pub inner: Vec<u64>,
    pub stored: Stored,
}

impl Member {
    pub fn whole(stored: Stored) -> Self {
        Member { names: Vec::new(), path: String::new(), offset: 0, inner: Vec::new(), stored }
    }

    /// This member as seen from the record around it, whose field `name` at `offset` holds an array of `shape`.
    fn within(&self, name: &str, offset: u64, shape: &[u64]) -> Member {
        let parts = name.split('/').chain([&*self.path]);
        Member {
            names: [&[name.to_owned()], &self.names[..]].concat(),
            path: parts.fold(String::new(), |path, part| super::input::join(&path, part)),
            offset: offset + self.offset,
            inner: [shape, &self.inner[..]].concat(),
            stored: self.stored,
        }
    }

    /// The size and the members of a NumPy `descr`: a code, or a list of names, descrs and perhaps shapes.
    pub fn parse(descr: &Value) -> Option<(u64, Vec<Member>)> {
        let Value::Array(fields) = descr else {
            return Stored::parse(descr.as_str()?).map(|stored| (stored.size() as u64, vec![Member::whole(stored)]));
        };
        let mut end = 0u64;
        let mut members = Vec::new();
        for field in fields {
            // A field with a title has the pair of title and name here. A field without a name is padding.
            let name = field[0].as_str().or(field[0][1].as_str())?;
            let (size, own) = Member::parse(&field[1])?;
            let shape: Vec<u64> =
                field.get(2).map_or(Some(Vec::new()), |shape| serde_json::from_value(shape.clone()).ok())?;
            if !shape.is_empty() && own.len() != 1 {
                return None;
            }
            if !name.is_empty() {
                members.extend(own.iter().map(|member| member.within(name, end, &shape)));
            }
            end = end.checked_add(size.checked_mul(Region::whole(&shape).volume())?).filter(|&end| end < 1 << 31)?;
        }
        Some((end, members))
    }
}

/// Cuts `region` out of `cells`. They cover the region exactly on its leading axes, and are whole on the last axes,
/// whose lengths are `inner`.
pub(crate) fn cut_inner(dtype: DType, cells: Vec<u8>, region: &Region, inner: &[u64]) -> Result<Array<'static>> {
    let rank = region.origin.len() - inner.len();
    let all = Array::new(dtype, &[&region.extent[..rank], inner].concat(), cells)?;
    if region.extent[rank..] == *inner {
        return Ok(all);
    }
    let mut part = region.clone();
    part.origin[..rank].fill(0);
    Array::new(dtype, &region.extent, all.read(&part)?.into_bytes()?.into_owned())
}

/// One member of every item, as an array whose last axes are those of the member.
pub(crate) struct Field {
    items: ItemBytes,
    member: Member,
    shape: Vec<u64>,
}

impl Field {
    pub fn new(items: &ItemBytes, member: Member) -> Self {
        let outer = &items.shape()[..items.shape().len() - 1];
        Field { shape: [outer, &member.inner].concat(), items: items.clone(), member }
    }
}

impl DenseSource for Field {
    fn dtype(&self) -> DType {
        self.member.stored.dtype()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let Member { offset, inner, stored, .. } = &self.member;
        let rank = self.shape.len() - inner.len();
        let each = Region::whole(inner).volume();
        let bytes = Region {
            origin: [&region.origin[..rank], &[*offset]].concat(),
            extent: [&region.extent[..rank], &[each * stored.size() as u64]].concat(),
        };
        let count = Region::whole(&region.extent[..rank]).volume() * each;
        let cells = stored.cells(self.items.read(&bytes)?.into_bytes()?.into_owned(), count as usize)?;
        cut_inner(self.dtype(), cells, region, inner)
    }
}
