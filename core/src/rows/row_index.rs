//! The row index of a data file, which gives each row's header and the place of its pages, so that one request finds a
//! row.
//!
//! The index is its uncompressed length, then zstd of the number of rows and each row in turn. It is stored in lakes,
//! and the log points to it with the file's tag `ndlake.tail`. A change of this encoding therefore needs a new tag.
//!
//! A payload that is cut into tiles has parts, which can be fetched alone: what all tiles share, and then each tile.

use std::ops::Range;

use ndlake_array::{MAX_RANK, Result, fail};
use serde::{Deserialize, Serialize};

use super::row::{MAX_CHAIN, PartSums, RowHeader};
use crate::chunk::codec::table::RowCodec;
use crate::chunk::codec::tiles::grid;
use crate::chunk::page::PageColumn;
use crate::chunk::wire::{Reader, put_signed, put_varint};
use crate::chunk::zstd;
use crate::history::entry::RowId;
use crate::history::ids::TensorId;

/// The most rows that we put in one file.
pub(crate) const MAX_FILE_ROWS: usize = 1 << 15;
const MAX_INDEX_BYTES: usize = MAX_FILE_ROWS * 1024;

/// Where the body of one of a row's pages lies.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PageAt {
    pub column: PageColumn,
    pub offset: u64,
    pub len: u64,
    pub values: usize,
    /// The size of the body before zstd; 0 if Parquet does not compress it.
    pub plain_len: usize,
}

/// The index entry of one row. A row of a file without an index has only its header.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IndexedRow {
    pub header: RowHeader,
    pub pages: Vec<PageAt>,
    pub parts: PartSums,
}

impl IndexedRow {
    /// Where each part of a tiled payload lies in the file. The parts end the row's only page.
    pub fn part_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let start = self.pages.first().map_or(0, |page| page.offset + page.len - self.parts.total_len());
        self.parts.parts.iter().scan(start, |offset, &(len, _)| {
            let start = *offset;
            *offset += u64::from(len);
            Some(start..*offset)
        })
    }
}

/// The last values that were encoded or decoded. Keys and offsets are stored as differences from them.
#[derive(Default)]
struct Previous {
    key: [i64; 4],
    page_end: u64,
}

pub(crate) fn encode_index(rows: &[IndexedRow]) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    let mut previous = Previous::default();
    put_varint(&mut plain, rows.len() as u64);
    for row in rows {
        encode_row(&mut plain, row, &mut previous);
    }

    let mut index = Vec::new();
    put_varint(&mut index, plain.len() as u64);
    zstd::compress_into(&plain, &mut index)?;
    Ok(index)
}

fn encode_row(out: &mut Vec<u8>, row: &IndexedRow, previous: &mut Previous) {
    let IndexedRow { header, pages, parts } = row;
    let key = header.key_columns();
    for (value, before) in key.iter().zip(previous.key) {
        put_signed(out, value.wrapping_sub(before));
    }
    previous.key = key;
    out.extend(header.checksum.to_le_bytes());
    out.extend([header.codec.number(), u8::from(header.settled)]);
    put_varint(out, header.step);
    put_varint(out, header.size);

    for count in [header.origin.len(), header.extent.len(), header.chain.len(), pages.len()] {
        put_varint(out, count as u64);
    }
    for &number in header.origin.iter().chain(&header.extent) {
        put_varint(out, number);
    }
    for id in &header.chain {
        out.extend(id.write_id.to_le_bytes());
        out.extend(id.ordinal.to_le_bytes());
    }
    for page in pages {
        put_signed(out, page.offset.wrapping_sub(previous.page_end) as i64);
        for number in [page.column as u64, page.len, page.values as u64, page.plain_len as u64] {
            put_varint(out, number);
        }
        previous.page_end = page.offset + page.len;
    }

    if header.codec.has_parts() {
        put_varint(out, parts.parts.len() as u64);
        for &len in &parts.tile {
            put_varint(out, len);
        }
        for &(len, sum) in &parts.parts {
            put_varint(out, len.into());
            out.extend(sum.to_le_bytes());
        }
    }
}

/// Decodes the index of a file of `file_size` bytes, and checks that every page lies within the file.
pub(crate) fn decode_index(index: &[u8], file_size: u64) -> Result<Vec<IndexedRow>> {
    let mut input = Reader(index);
    let len = input.count(MAX_INDEX_BYTES)?;
    let plain = zstd::decompress(input.0, len)?;

    let mut input = Reader(&plain);
    let mut previous = Previous::default();
    let count = input.count((len / 16).min(MAX_FILE_ROWS))?;
    let mut rows = Vec::with_capacity(count);
    for _ in 0..count {
        rows.push(decode_row(&mut input, &mut previous, file_size)?);
    }
    input.finish()?;
    Ok(rows)
}

fn decode_row(input: &mut Reader<'_>, previous: &mut Previous, file_size: u64) -> Result<IndexedRow> {
    for value in &mut previous.key {
        *value = value.wrapping_add(input.signed()?);
    }
    let [tensor_id, slot, write_id, ordinal] = previous.key;
    let tensor_id = TensorId(tensor_id);
    let checksum = i64::from_le_bytes(input.array()?);
    let codec = RowCodec::numbered(input.byte()?)?;
    let settled = input.byte()? != 0;
    let step = input.varint()?;
    let size = input.varint()?;

    let origin_len = input.count(MAX_RANK)?;
    let extent_len = input.count(MAX_RANK)?;
    let chain_len = input.count(MAX_CHAIN)?;
    let page_count = input.count(PageColumn::ALL.len())?;
    let origin = (0..origin_len).map(|_| input.varint()).collect::<Result<Vec<_>>>()?;
    let extent = (0..extent_len).map(|_| input.varint()).collect::<Result<Vec<_>>>()?;
    let chain = (0..chain_len).map(|_| decode_id(input)).collect::<Result<Vec<_>>>()?;
    let mut pages = Vec::with_capacity(page_count);
    for _ in 0..page_count {
        pages.push(decode_page(input, previous, file_size)?);
    }
    let parts = if codec.has_parts() { decode_parts(input, &extent, &pages)? } else { PartSums::default() };

    let header =
        RowHeader { tensor_id, slot, write_id, ordinal, checksum, origin, extent, codec, chain, step, settled, size };
    Ok(IndexedRow { header, pages, parts })
}

fn decode_id(input: &mut Reader<'_>) -> Result<RowId> {
    let write_id = i64::from_le_bytes(input.array()?);
    let ordinal = i64::from_le_bytes(input.array()?);
    Ok(RowId { write_id, ordinal })
}

fn decode_page(input: &mut Reader<'_>, previous: &mut Previous, file_size: u64) -> Result<PageAt> {
    let offset = previous.page_end.wrapping_add_signed(input.signed()?);
    let column = PageColumn::ALL[input.count(PageColumn::ALL.len() - 1)?];
    let len = input.varint()?;
    previous.page_end = offset.saturating_add(len);
    if previous.page_end > file_size || len == 0 {
        fail!(Damaged, "the row index points outside the file");
    }
    let values = input.varint()? as usize;
    let plain_len = input.varint()? as usize;
    Ok(PageAt { column, offset, len, values, plain_len })
}

fn decode_parts(input: &mut Reader<'_>, extent: &[u64], pages: &[PageAt]) -> Result<PartSums> {
    let count = input.count(input.0.len())?;
    if count == 0 {
        return Ok(PartSums::default());
    }
    let tile = extent.iter().map(|_| input.varint()).collect::<Result<Vec<_>>>()?;
    let mut sums = PartSums { tile, parts: Vec::new() };
    for _ in 0..count {
        let len = input.count(u32::MAX as usize)? as u32;
        let sum = u32::from_le_bytes(input.array()?);
        sums.parts.push((len, sum));
    }
    if !grid::fits(extent, &sums.tile, count - 1) || !matches!(pages, [page] if sums.total_len() <= page.len) {
        fail!(Damaged, "the row index has parts that do not fit their row");
    }
    Ok(sums)
}
