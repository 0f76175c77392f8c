//! Reading data files: through the row index that we write, or the general way without it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::datatypes::{Float32Type, Float64Type};
use bytes::Bytes;

use super::column::{field_values, from_batch};
use super::file::LiveFile;
use super::parquet_file::ParquetFile;
use super::row::{MAX_CHAIN, RowHeader};
use super::schema::fields_of;
use super::table::Table;
use crate::codec::page::{Lists, PageColumn, Payload};
use crate::codec::wire::{Reader, put_signed, put_varint};
use crate::codec::{RowCodec, zstd};
use crate::history::RowId;
use crate::{MAX_RANK, Result, fail};

/// The most rows that we put in one file.
pub(crate) const MAX_FILE_ROWS: usize = 1 << 15;
const MAX_INDEX_BYTES: usize = MAX_FILE_ROWS * 1024;
/// What an index entry takes in memory.
const BYTES_PER_ROW: usize = 320;

/// Where the body of one of a row's pages lies.
#[derive(Debug, Clone)]
pub(crate) struct PageAt {
    pub column: PageColumn,
    pub offset: u64,
    pub len: u64,
    pub values: usize,
    pub plain_len: usize,
}

#[derive(Debug, Clone)]
pub(crate) struct IndexedRow {
    pub header: RowHeader,
    pub pages: Vec<PageAt>,
}

pub(crate) struct DataFile {
    pub live: Arc<LiveFile>,
    pub rows: Vec<IndexedRow>,
    by_id: HashMap<RowId, usize>,
    /// Set if the file has no row index, because another engine wrote it.
    pub foreign: Option<ParquetFile>,
}

/// The row index: each header, with keys relative to the row before, and its pages.
pub(crate) fn encode_index(rows: &[IndexedRow]) -> Result<Vec<u8>> {
    let (mut plain, mut previous, mut end) = (Vec::new(), [0i64; 4], 0);
    put_varint(&mut plain, rows.len() as u64);
    for IndexedRow { header, pages } in rows {
        let key = [header.tensor_id, header.slot, header.write_id, header.ordinal];
        key.iter().zip(previous).for_each(|(part, before)| put_signed(&mut plain, part.wrapping_sub(before)));
        previous = key;
        plain.extend(header.checksum.to_le_bytes());
        plain.extend([header.codec as u8, u8::from(header.settled)]);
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
    }
    let mut index = Vec::new();
    put_varint(&mut index, plain.len() as u64);
    zstd::compress_into(&plain, &mut index).map(|()| index)
}

pub(crate) fn decode_index(index: &[u8], file_size: u64) -> Result<Vec<IndexedRow>> {
    let mut input = Reader(index);
    let len = input.count(MAX_INDEX_BYTES)?;
    let plain = zstd::decompress(input.0, len)?;
    let (mut input, mut key, mut end) = (Reader(&plain), [0i64; 4], 0u64);
    let count = input.count(len / 16)?;
    let mut rows = Vec::with_capacity(count);
    for _ in 0..count {
        for part in &mut key {
            *part = part.wrapping_add(input.signed()?);
        }
        let checksum = i64::from_le_bytes(input.array()?);
        let (codec, settled) = (RowCodec::ALL[input.count(RowCodec::ALL.len() - 1)?], input.byte()? != 0);
        let (step, size) = (input.varint()?, input.varint()?);
        let counts = [
            input.count(MAX_RANK)?,
            input.count(MAX_RANK)?,
            input.count(MAX_CHAIN)?,
            input.count(PageColumn::ALL.len())?,
        ];
        let origin = (0..counts[0]).map(|_| input.varint()).collect::<Result<_>>()?;
        let extent = (0..counts[1]).map(|_| input.varint()).collect::<Result<_>>()?;
        let id =
            |_| Ok(RowId { write_id: i64::from_le_bytes(input.array()?), ordinal: i64::from_le_bytes(input.array()?) });
        let chain = (0..counts[2]).map(id).collect::<Result<_>>()?;
        let mut pages = Vec::with_capacity(counts[3]);
        for _ in 0..counts[3] {
            let (offset, column) =
                (end.wrapping_add_signed(input.signed()?), PageColumn::ALL[input.count(PageColumn::ALL.len() - 1)?]);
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
        rows.push(IndexedRow {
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

impl DataFile {
    /// With its size in memory.
    pub fn new(live: &Arc<LiveFile>, rows: Vec<IndexedRow>, foreign: Option<ParquetFile>) -> (usize, Self) {
        let by_id = rows.iter().enumerate().map(|(index, row)| (row.header.id(), index)).collect();
        (
            (rows.len() + 2) * BYTES_PER_ROW + foreign.as_ref().map_or(0, ParquetFile::memory_size),
            DataFile { live: live.clone(), rows, by_id, foreign },
        )
    }

    pub fn open_all(table: &Table, files: &[&Arc<LiveFile>]) -> Result<Vec<Result<Arc<DataFile>>>> {
        table.open_files(files, |live, tail| match live.tail() {
            Some(_) => Ok(DataFile::new(live, decode_index(&tail, live.size())?, None)),
            None => DataFile::through_footer(table, live, tail),
        })
    }

    /// Opens a file as any engine would. `end` is its last part.
    pub fn through_footer(table: &Table, live: &Arc<LiveFile>, end: Bytes) -> Result<(usize, Self)> {
        let (parquet, fields) = (ParquetFile::open(&table.store, live, end)?, fields_of::<RowHeader>());
        let mut rows = Vec::new();
        let collect = |batch| {
            from_batch(batch)
                .map(|headers| rows.extend(headers.into_iter().map(|header| IndexedRow { header, pages: Vec::new() })))
        };
        parquet.read(None, None, |path| fields.find(&path[0]).is_some(), 4096, collect)?;
        Ok(DataFile::new(live, rows, Some(parquet)))
    }

    pub fn find(&self, id: RowId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }
}

/// The payloads of ascending `rows`, in one pass over a file that has no row index.
pub(crate) fn read_payloads(file: &ParquetFile, rows: &[usize]) -> Result<Vec<Payload>> {
    let mut payloads = Vec::with_capacity(rows.len());
    let is_payload = |path: &[String]| PageColumn::ALL.iter().any(|column| column.name() == path[0]);
    file.read(None, Some(rows), is_payload, 8, |batch| payloads_of(batch).map(|batch| payloads.extend(batch)))?;
    if payloads.len() != rows.len() {
        fail!(Damaged, "the file has fewer rows than its footer says");
    }
    Ok(payloads)
}

fn payloads_of(batch: RecordBatch) -> Result<Vec<Payload>> {
    let rows = StructArray::from(batch);
    let mut chunks = field_values::<Vec<u8>>(&rows, PageColumn::Chunk.name())?;
    let [offsets, ints, nan_bits, deleted] =
        [PageColumn::Offsets, PageColumn::Ints, PageColumn::NanBits, PageColumn::Deleted]
            .map(|column| field_values::<Vec<i64>>(&rows, column.name()));
    let [fptr, fids] =
        [PageColumn::Fptr, PageColumn::Fids].map(|column| field_values::<Vec<Vec<i64>>>(&rows, column.name()));
    let (mut offsets, mut ints, mut nan_bits, mut deleted, mut fptr, mut fids) =
        (offsets?, ints?, nan_bits?, deleted?, fptr?, fids?);
    let list = |column: PageColumn, row| {
        Some(rows.column_by_name(column.name())?.as_list_opt::<i32>().filter(|list| list.is_valid(row))?.value(row))
    };
    let payload = |row| {
        let lists = Lists {
            offsets: offsets.next().flatten().unwrap_or_default(),
            fptr: fptr.next().flatten().unwrap_or_default(),
            fids: fids.next().flatten().unwrap_or_default(),
            ints: ints.next().flatten().unwrap_or_default(),
            floats: list(PageColumn::Floats, row)
                .and_then(|list| Some(list.as_primitive_opt::<Float32Type>()?.values().to_vec()))
                .unwrap_or_default(),
            doubles: list(PageColumn::Doubles, row)
                .and_then(|list| Some(list.as_primitive_opt::<Float64Type>()?.values().to_vec()))
                .unwrap_or_default(),
            nan_bits: nan_bits.next().flatten().unwrap_or_default(),
            deleted: deleted.next().flatten().unwrap_or_default(),
        };
        chunks.next().flatten().map_or(Payload::Sparse(lists), |chunk| Payload::Dense(chunk.into()))
    };
    Ok((0..rows.len()).map(payload).collect())
}
