//! A row's payload as finished Parquet pages, one for each column that it uses.
//!
//! Making pages here, and not in a Parquet writer, compresses rows on all cores, tells the exact
//! stored size before a delta is chosen, and lets one row be fetched without the file's footer.

use bytes::Bytes;
use ndlake_array::{MAX_CHUNK_BYTES, MAX_RANK, Result, fail};
use serde::{Deserialize, Serialize};

use super::wire::{Reader, checksum, put_varint};
use super::{delta_packed, zstd};

/// The payload columns, in the order of the schema and of their numbers in a row index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PageColumn {
    Chunk,
    Offsets,
    Fptr,
    Fids,
    Ints,
    Floats,
    Doubles,
    NanBits,
    Deleted,
}

impl PageColumn {
    pub const ALL: [PageColumn; 9] = [
        Self::Chunk,
        Self::Offsets,
        Self::Fptr,
        Self::Fids,
        Self::Ints,
        Self::Floats,
        Self::Doubles,
        Self::NanBits,
        Self::Deleted,
    ];

    pub fn name(self) -> &'static str {
        ["chunk", "offsets", "fptr", "fids", "ints", "floats", "doubles", "nan_bits", "deleted"][self as usize]
    }

    /// How many lists surround a value.
    fn depth(self) -> u8 {
        match self {
            Self::Chunk => 0,
            Self::Fptr | Self::Fids => 2,
            _ => 1,
        }
    }

    pub fn is_delta_packed(self) -> bool {
        !matches!(self, Self::Chunk | Self::Floats | Self::Doubles)
    }
}

/// The list columns of a row. An empty list is stored as null.
#[derive(Debug, Clone, Default)]
pub(crate) struct Lists {
    pub offsets: Vec<i64>,
    pub fptr: Vec<Vec<i64>>,
    pub fids: Vec<Vec<i64>>,
    pub ints: Vec<i64>,
    pub floats: Vec<f32>,
    pub doubles: Vec<f64>,
    pub nan_bits: Vec<i64>,
    /// In a delta, which cells hold the fill value. Plain SQL cannot compare bits to tell.
    pub deleted: Vec<i64>,
}

/// What a row holds, however Parquet encodes it.
#[derive(Debug, Clone)]
pub(crate) enum Payload {
    Bytes(Bytes),
    Lists(Lists),
    /// Those that a read needs. It cannot be stored.
    Parts(Parts),
    /// What a link leads to, in C order. It cannot be stored either.
    Cells(Bytes),
}

/// A dense payload as what all tiles share, and then each tile.
#[derive(Debug, Clone)]
pub(crate) struct Parts {
    /// The shape of a tile.
    pub tile: Vec<u64>,
    pub parts: Vec<Option<Bytes>>,
}

/// Which columns hold a codec's payloads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// `chunk`, as it is.
    Bytes,
    /// `chunk`, compressed by Parquet.
    CompressedByParquet,
    /// The list columns.
    Lists,
}

/// One data page without its header.
#[derive(Debug, Clone)]
pub(crate) struct Page {
    pub column: PageColumn,
    pub values: usize,
    /// The size of the body before zstd; 0 if the body is a bare, uncompressed `chunk` value.
    pub plain_len: usize,
    pub body: Bytes,
}

/// Appends one kind of levels as RLE runs of (count, level).
fn put_levels(out: &mut Vec<u8>, runs: impl IntoIterator<Item = (usize, u8)>) {
    let start = out.len();
    out.extend([0; 4]);
    for (count, level) in runs.into_iter().filter(|run| run.0 > 0) {
        put_varint(out, (count as u64) << 1);
        out.push(level);
    }
    let len = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
}

/// The levels of one row whose innermost lists have these lengths, none of them 0.
fn levels(column: PageColumn, lengths: &[usize]) -> Vec<u8> {
    let mut out = Vec::new();
    let depth = column.depth();
    if depth > 0 {
        put_levels(
            &mut out,
            lengths.iter().enumerate().flat_map(|(index, len)| [(1, u8::from(index > 0)), (len - 1, depth)]),
        );
    }
    put_levels(&mut out, [(lengths.iter().sum(), 2 * depth + 1)]);
    out
}

/// What precedes a `chunk` value of `len` bytes in its page.
pub(crate) fn chunk_prefix(len: usize) -> Vec<u8> {
    let mut out = levels(PageColumn::Chunk, &[1]);
    out.extend((len as u32).to_le_bytes());
    out
}

impl Page {
    fn compressed(column: PageColumn, values: usize, plain: &[u8]) -> Result<Page> {
        Ok(Page { column, values, plain_len: plain.len(), body: zstd::compress(plain)?.into() })
    }

    /// A page of `rows` null lists.
    pub fn nulls(column: PageColumn, rows: usize) -> Result<Page> {
        let mut plain = Vec::new();
        (0..2).for_each(|_| put_levels(&mut plain, [(rows, 0)]));
        Page::compressed(column, rows, &plain)
    }

    fn of_integers(column: PageColumn, lists: &[&[i64]]) -> Result<Page> {
        const SAMPLE: usize = 2048;
        let encoded = |lists: &[&[i64]], whole_bytes| {
            let lengths: Vec<usize> = lists.iter().map(|list| list.len()).collect();
            let mut plain = levels(column, &lengths);
            delta_packed::encode(lists, whole_bytes, &mut plain);
            Page::compressed(column, lengths.iter().sum(), &plain)
        };
        let sample = match lists {
            [list] if list.len() > 3 * SAMPLE => &[&list[list.len() / 2..][..SAMPLE]],
            _ => lists,
        };
        let tight = encoded(sample, false)?;
        let whole = encoded(sample, true)?;
        let is_whole = whole.body.len() < tight.body.len();
        if sample[0].len() < lists[0].len() {
            encoded(lists, is_whole)
        } else {
            Ok(if is_whole { whole } else { tight })
        }
    }

    fn of_floats<const N: usize>(column: PageColumn, values: impl ExactSizeIterator<Item = [u8; N]>) -> Result<Page> {
        let count = values.len();
        let mut plain = levels(column, &[values.len()]);
        plain.extend(values.flatten());
        Page::compressed(column, count, &plain)
    }

    fn unpack_into(&self, lists: &mut Lists) -> Result<()> {
        let plain = self.plain()?;
        let mut input = Reader(&plain);
        let mut repetitions = Reader(input.sized()?);
        let _definitions = input.sized()?;
        if !self.column.is_delta_packed() {
            match self.column {
                PageColumn::Floats => {
                    lists.floats = input.0.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
                }
                _ => lists.doubles = input.0.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect(),
            }
            return Ok(());
        }
        let values = delta_packed::decode(&mut input, self.values)?;
        let mut nested = || {
            let mut rest = &values[..];
            let mut lists = Vec::<Vec<i64>>::new();
            while !repetitions.0.is_empty() && lists.len() <= MAX_RANK {
                let (run, remainder) = rest.split_at(repetitions.count(2 * rest.len())? / 2);
                rest = remainder;
                match (repetitions.byte()?, lists.last_mut()) {
                    (2, Some(list)) => list.extend_from_slice(run),
                    _ => lists.push(run.to_vec()),
                }
            }
            Result::<_>::Ok(lists)
        };
        match self.column {
            PageColumn::Fptr => lists.fptr = nested()?,
            PageColumn::Fids => lists.fids = nested()?,
            PageColumn::Offsets => lists.offsets = values,
            PageColumn::Ints => lists.ints = values,
            PageColumn::NanBits => lists.nan_bits = values,
            _ => lists.deleted = values,
        }
        Ok(())
    }

    fn plain(&self) -> Result<Vec<u8>> {
        if self.plain_len > 2 * MAX_CHUNK_BYTES || self.values > MAX_CHUNK_BYTES / 4 {
            fail!(Damaged, "a page claims {} values in {} bytes", self.values, self.plain_len);
        }
        zstd::decompress(&self.body, self.plain_len)
    }
}

impl Lists {
    fn integer_columns(&self) -> [(PageColumn, Vec<&[i64]>); 6] {
        fn flat(list: &[i64]) -> Vec<&[i64]> {
            if list.is_empty() { Vec::new() } else { vec![list] }
        }
        [
            (PageColumn::Offsets, flat(&self.offsets)),
            (PageColumn::Fptr, self.fptr.iter().map(Vec::as_slice).collect()),
            (PageColumn::Fids, self.fids.iter().map(Vec::as_slice).collect()),
            (PageColumn::Ints, flat(&self.ints)),
            (PageColumn::NanBits, flat(&self.nan_bits)),
            (PageColumn::Deleted, flat(&self.deleted)),
        ]
    }
}

impl Payload {
    pub fn bytes(&self) -> Result<&Bytes> {
        match self {
            Payload::Bytes(bytes) => Ok(bytes),
            _ => fail!(Damaged, "a dense row has no chunk"),
        }
    }

    pub fn lists(&self) -> Result<&Lists> {
        match self {
            Payload::Lists(lists) => Ok(lists),
            _ => fail!(Damaged, "a row has a chunk in place of lists"),
        }
    }

    pub fn pack(&self, form: Form) -> Result<Vec<Page>> {
        let lists = match self {
            Payload::Bytes(cells) if form == Form::CompressedByParquet => {
                return Ok(vec![Page::compressed(
                    PageColumn::Chunk,
                    1,
                    &[&chunk_prefix(cells.len()), &cells[..]].concat(),
                )?]);
            }
            Payload::Bytes(bytes) => {
                return Ok(vec![Page { column: PageColumn::Chunk, values: 1, plain_len: 0, body: bytes.clone() }]);
            }
            other => other.lists()?,
        };
        let mut pages = Vec::new();
        for (column, lists) in lists.integer_columns().iter().filter(|(_, lists)| !lists.is_empty()) {
            pages.push(Page::of_integers(*column, lists)?);
        }
        if !lists.floats.is_empty() {
            pages.push(Page::of_floats(PageColumn::Floats, lists.floats.iter().map(|value| value.to_le_bytes()))?);
        }
        if !lists.doubles.is_empty() {
            pages.push(Page::of_floats(PageColumn::Doubles, lists.doubles.iter().map(|value| value.to_le_bytes()))?);
        }
        Ok(pages)
    }

    pub fn unpack(form: Form, pages: &[Page]) -> Result<Payload> {
        match pages {
            _ if form == Form::Lists => {
                let mut lists = Lists::default();
                pages.iter().try_for_each(|page| page.unpack_into(&mut lists))?;
                Ok(Payload::Lists(lists))
            }
            [page] if page.plain_len == 0 => Ok(Payload::Bytes(page.body.clone())),
            [page] => {
                let plain = Bytes::from(page.plain()?);
                let mut input = Reader(&plain);
                input.sized()?;
                Ok(Payload::Bytes(plain.slice_ref(input.sized()?)))
            }
            _ => fail!(Damaged, "a dense row has {} pages", pages.len()),
        }
    }

    /// A digest of the content that survives any engine's rewrite. Those may change the bits of a
    /// NaN in a float list, so all count as one; `nan_bits` has the real ones.
    pub fn digest(&self) -> u64 {
        let lists = match self {
            Payload::Bytes(bytes) => return checksum(bytes),
            Payload::Lists(lists) => lists,
            Payload::Parts(_) | Payload::Cells(_) => return 0,
        };
        let bits = |value: f64| if value.is_nan() { -1 } else { value.to_bits() as i64 };
        let floats: Vec<i64> = lists.floats.iter().map(|&value| bits(value.into())).collect();
        let doubles: Vec<i64> = lists.doubles.iter().map(|&value| bits(value)).collect();
        let mut digests = Vec::new();
        for (column, lists) in lists
            .integer_columns()
            .into_iter()
            .chain([(PageColumn::Floats, vec![&floats[..]]), (PageColumn::Doubles, vec![&doubles[..]])])
        {
            for list in lists.into_iter().filter(|list| !list.is_empty()) {
                digests.push(column as u8);
                digests.extend(checksum(bytemuck::cast_slice(list)).to_le_bytes());
            }
        }
        checksum(&digests)
    }
}
