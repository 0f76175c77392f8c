//! The index that lets one request find a row of a data file. Lakes hold it, so another encoding
//! needs another tag than `ndlake.tail`.

use crate::rows::row::PartSums;
use ndlake_array::{MAX_RANK, Result, fail};
use serde::{Deserialize, Serialize};
use std::ops::Range;

use super::row::{MAX_CHAIN, RowHeader};
use crate::chunk::codec::table::RowCodec;
use crate::chunk::page::PageColumn;
use crate::chunk::wire::{Reader, put_signed, put_varint};
use crate::chunk::zstd;
use crate::history::entry::RowId;

use crate::chunk::codec::tiles::grid;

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
    pub plain_len: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IndexedRow {
    pub header: RowHeader,
    pub pages: Vec<PageAt>,
    pub parts: PartSums,
}

impl IndexedRow {
    /// Where each part lies in the file.
    pub fn part_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let total: u64 = self.parts.parts.iter().map(|part| u64::from(part.0)).sum();
        let start = self.pages.first().map_or(0, |page| page.offset + page.len - total);
        self.parts.parts.iter().scan(start, |end, part| Some(std::mem::replace(end, *end + u64::from(part.0))..*end))
    }
}

fn decode_parts(input: &mut Reader<'_>, extent: &[u64], pages: &[PageAt]) -> Result<PartSums> {
    let count = input.count(input.0.len())?;
    if count == 0 {
        return Ok(PartSums::default());
    }
    let tile = extent.iter().map(|_| input.varint()).collect::<Result<Vec<_>>>()?;
    let part = |_| Ok((input.count(u32::MAX as usize)? as u32, u32::from_le_bytes(input.array()?)));
    let parts = (0..count).map(part).collect::<Result<Vec<_>>>()?;
    let total: u64 = parts.iter().map(|part| u64::from(part.0)).sum();
    if !grid::fits(extent, &tile, count - 1) || !matches!(pages, [page] if total <= page.len) {
        fail!(Damaged, "the row index has parts that do not fit their row");
    }
    Ok(PartSums { tile, parts })
}

/// The row index: each header, with keys relative to the row before, and its pages.
pub(crate) fn encode_index(rows: &[IndexedRow]) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    let mut previous = [0i64; 4];
    let mut end = 0;
    put_varint(&mut plain, rows.len() as u64);
    for IndexedRow { header, pages, parts } in rows {
        let key = [header.tensor_id, header.slot, header.write_id, header.ordinal];
        key.iter().zip(previous).for_each(|(part, before)| put_signed(&mut plain, part.wrapping_sub(before)));
        previous = key;
        plain.extend(header.checksum.to_le_bytes());
        plain.extend([header.codec.number(), u8::from(header.settled)]);
        let counts =
            [header.origin.len(), header.extent.len(), header.chain.len(), pages.len()].map(|count| count as u64);
        [&[header.step, header.size][..], &counts, &header.origin, &header.extent]
            .concat()
            .into_iter()
            .for_each(|number| put_varint(&mut plain, number));
        header.chain.iter().for_each(|id| plain.extend([id.write_id, id.ordinal].map(i64::to_le_bytes).as_flattened()));
        for page in pages {
            put_signed(&mut plain, page.offset.wrapping_sub(end) as i64);
            [page.column as u64, page.len, page.values as u64, page.plain_len as u64]
                .into_iter()
                .for_each(|number| put_varint(&mut plain, number));
            end = page.offset + page.len;
        }
        if header.codec.has_parts() {
            put_varint(&mut plain, parts.parts.len() as u64);
            parts.tile.iter().for_each(|&len| put_varint(&mut plain, len));
            for &(len, sum) in &parts.parts {
                put_varint(&mut plain, len.into());
                plain.extend(sum.to_le_bytes());
            }
        }
    }
    let mut index = Vec::new();
    put_varint(&mut index, plain.len() as u64);
    zstd::compress_into(&plain, &mut index).map(|()| index)
}

pub(crate) fn decode_index(index: &[u8], file_size: u64) -> Result<Vec<IndexedRow>> {
    let mut input = Reader(index);
    let len = input.count(MAX_INDEX_BYTES)?;
    let plain = zstd::decompress(input.0, len)?;
    let mut input = Reader(&plain);
    let mut key = [0i64; 4];
    let mut end = 0u64;
    let count = input.count((len / 16).min(MAX_FILE_ROWS))?;
    let mut rows = Vec::with_capacity(count);
    for _ in 0..count {
        for part in &mut key {
            *part = part.wrapping_add(input.signed()?);
        }
        let checksum = i64::from_le_bytes(input.array()?);
        let codec = RowCodec::numbered(input.byte()?)?;
        let settled = input.byte()? != 0;
        let step = input.varint()?;
        let size = input.varint()?;
        let counts = [
            input.count(MAX_RANK)?,
            input.count(MAX_RANK)?,
            input.count(MAX_CHAIN)?,
            input.count(PageColumn::ALL.len())?,
        ];
        let origin = (0..counts[0]).map(|_| input.varint()).collect::<Result<_>>()?;
        let extent = (0..counts[1]).map(|_| input.varint()).collect::<Result<Vec<_>>>()?;
        let id =
            |_| Ok(RowId { write_id: i64::from_le_bytes(input.array()?), ordinal: i64::from_le_bytes(input.array()?) });
        let chain = (0..counts[2]).map(id).collect::<Result<_>>()?;
        let mut pages = Vec::with_capacity(counts[3]);
        for _ in 0..counts[3] {
            let offset = end.wrapping_add_signed(input.signed()?);
            let column = PageColumn::ALL[input.count(PageColumn::ALL.len() - 1)?];
            let len = input.varint()?;
            end = offset.saturating_add(len);
            if end > file_size || len == 0 {
                fail!(Damaged, "the row index points outside the file");
            }
            pages.push(PageAt {
                column,
                offset,
                len,
                values: input.varint()? as usize,
                plain_len: input.varint()? as usize,
            });
        }
        let [tensor_id, slot, write_id, ordinal] = key;
        let parts = if codec.has_parts() { decode_parts(&mut input, &extent, &pages)? } else { PartSums::default() };
        rows.push(IndexedRow {
            parts,
            header: RowHeader {
                tensor_id,
                slot,
                write_id,
                ordinal,
                checksum,
                origin,
                extent,
                codec,
                chain,
                step,
                settled,
                size,
            },
            pages,
        });
    }
    input.finish().map(|()| rows)
}
