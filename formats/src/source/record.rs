//! Items of a fixed size that are no plain numbers: padded text, and records, whose fields become tensors.

use std::sync::Arc;

use ndlake_core::{Array, DType, DenseSource, Region, Result, fail};
use serde_json::Value;

use crate::common::type_code::parse_descr;

/// A source of `uint8` whose last axis is the bytes of an item.
pub(crate) type ItemBytes = Arc<dyn DenseSource + Send>;

/// How one cell is stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stored {
    /// With whether it is big-endian.
    Number(DType, bool),
    /// `string` or `bytes`, padded with zeros to this many bytes.
    Padded(DType, usize),
    /// This many characters, padded with zeros, and whether they are big-endian.
    Utf32(usize, bool),
    /// This many bytes.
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

    /// The cells of `count` items.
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
            return self
                .dtype()
                .join_texts(each.map(|item| &item[..item.iter().rposition(is_content).map_or(0, |last| last + 1)]));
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
    /// The names that lead to it, as the file spells them.
    pub names: Vec<String>,
    /// The same as a tensor's name, in which a slash of a name also begins a group.
    pub path: String,
    pub offset: u64,
    /// Its own shape, if it is an array.
    pub inner: Vec<u64>,
    pub stored: Stored,
}

impl Member {
    pub fn whole(stored: Stored) -> Self {
        Member { names: Vec::new(), path: String::new(), offset: 0, inner: Vec::new(), stored }
    }

    /// The size and the members of a NumPy `descr`: a code, or a list of names, descrs and perhaps shapes.
    pub fn parse(descr: &Value) -> Option<(u64, Vec<Member>)> {
        let Value::Array(fields) = descr else {
            return Stored::parse(descr.as_str()?).map(|stored| (stored.size() as u64, vec![Member::whole(stored)]));
        };
        let mut end = 0u64;
        let mut members = Vec::new();
        for field in fields {
            // A field with a title has that and its name. One without a name is padding.
            let name = field[0].as_str().or(field[0][1].as_str())?;
            let (size, own) = Member::parse(&field[1])?;
            let shape: Vec<u64> =
                field.get(2).map_or(Some(Vec::new()), |shape| serde_json::from_value(shape.clone()).ok())?;
            if !shape.is_empty() && own.len() != 1 {
                return None;
            }
            members.extend(own.into_iter().filter(|_| !name.is_empty()).map(|member| {
                Member {
                    path: name
                        .split('/')
                        .chain([&*member.path])
                        .fold(String::new(), |path, part| super::input::join(&path, part)),
                    names: [&[name.to_owned()], &member.names[..]].concat(),
                    offset: end + member.offset,
                    inner: [&shape[..], &member.inner].concat(),
                    stored: member.stored,
                }
            }));
            end = end.checked_add(size.checked_mul(Region::whole(&shape).volume())?).filter(|&end| end < 1 << 31)?;
        }
        Some((end, members))
    }
}

/// The part `region` of cells that cover its leading axes exactly, and the `inner` ones whole.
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

/// One member of every item.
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
