//! Reading data files: through the row index that we write, or the general way without it.

use crate::chunk::page::Form;
use crate::delta::deleted_rows::deleted_rows;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::datatypes::{Float32Type, Float64Type};
use bytes::Bytes;
use ndlake_array::{Result, fail};

use super::open::open_files;
use super::row::RowHeader;
use super::row_index::{IndexedRow, decode_index};
use super::schema::fields_of;
use crate::chunk::page::{Lists, PageColumn, Payload};
use crate::columnar::column::{field_values, from_batch};
use crate::columnar::parquet_file::ParquetFile;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::stream::batches;

/// What an index entry takes in memory.
pub(crate) const BYTES_PER_ROW: usize = 440;

/// A live file, as much of it as its rows need.
pub(crate) struct RowFile {
    pub live: Arc<LiveFile>,
    /// Set if the file has no row index, because another engine wrote it.
    pub foreign: Option<ParquetFile>,
    /// Whether its payloads are lists. We give those files of their own.
    pub has_lists: bool,
}

pub(crate) struct DataFile {
    pub file: Arc<RowFile>,
    /// Those that no deletion vector hides, each with its number in the file.
    pub rows: Vec<(usize, Arc<IndexedRow>)>,
    by_id: HashMap<RowId, usize>,
}

impl DataFile {
    /// With its size in memory.
    pub fn new(
        live: &Arc<LiveFile>,
        rows: Vec<IndexedRow>,
        foreign: Option<ParquetFile>,
        deleted: &[u64],
    ) -> (usize, Self) {
        let has_lists = rows.first().is_some_and(|row| row.header.codec.form() == Form::Lists);
        let numbered = rows.into_iter().map(Arc::new).enumerate();
        let rows = Vec::from_iter(numbered.filter(|(number, _)| deleted.binary_search(&(*number as u64)).is_err()));
        let by_id = rows.iter().enumerate().map(|(index, row)| (row.1.header.id(), index)).collect();
        (
            (rows.len() + 2) * BYTES_PER_ROW + foreign.as_ref().map_or(0, ParquetFile::memory_size),
            DataFile { file: Arc::new(RowFile { live: live.clone(), foreign, has_lists }), rows, by_id },
        )
    }

    pub fn headers(&self) -> impl Iterator<Item = &RowHeader> {
        self.rows.iter().map(|row| &row.1.header)
    }

    pub fn open_all(table: &DeltaTable, files: &[&Arc<LiveFile>]) -> Result<Vec<Result<Arc<DataFile>>>> {
        open_files(table, files, |live, tail| match live.tail() {
            Some(_) => {
                Ok(DataFile::new(live, decode_index(&tail, live.size())?, None, &deleted_rows(&table.store, live)?))
            }
            None => DataFile::through_footer(table, live, tail),
        })
    }

    /// Roughly what opening it takes.
    pub fn memory_for(live: &LiveFile) -> u64 {
        live.rows.max(1).saturating_mul(BYTES_PER_ROW as u64)
    }

    /// [`DataFile::open_all`] a few files at a time.
    pub fn open_each(
        table: &DeltaTable,
        files: &[&Arc<LiveFile>],
        mut visit: impl FnMut(&Arc<LiveFile>, Result<Arc<DataFile>>) -> Result<()>,
    ) -> Result<()> {
        for batch in batches(files, table.batch_bytes(), |file| DataFile::memory_for(file)) {
            batch.iter().zip(DataFile::open_all(table, batch)?).try_for_each(|(live, opened)| visit(live, opened))?;
        }
        Ok(())
    }

    /// Opens a file as any engine would. `end` is its last part.
    pub fn through_footer(table: &DeltaTable, live: &Arc<LiveFile>, end: Bytes) -> Result<(usize, Self)> {
        let parquet = ParquetFile::open(&table.store, &live.path, live.size(), end)?;
        let fields = fields_of::<RowHeader>();
        let mut rows = Vec::new();
        let collect = |batch| {
            from_batch(batch).map(|headers| {
                rows.extend(headers.into_iter().map(|header| IndexedRow {
                    header,
                    pages: Vec::new(),
                    parts: Default::default(),
                }))
            })
        };
        parquet.read(None, None, |path| fields.find(&path[0]).is_some(), 4096, collect)?;
        Ok(DataFile::new(live, rows, Some(parquet), &deleted_rows(&table.store, live)?))
    }

    pub fn find(&self, id: RowId) -> Option<&(usize, Arc<IndexedRow>)> {
        self.by_id.get(&id).map(|&index| &self.rows[index])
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
    let mut offsets = offsets?;
    let mut ints = ints?;
    let mut nan_bits = nan_bits?;
    let mut deleted = deleted?;
    let mut fptr = fptr?;
    let mut fids = fids?;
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
        chunks.next().flatten().map_or(Payload::Lists(lists), |chunk| Payload::Bytes(chunk.into()))
    };
    Ok((0..rows.len()).map(payload).collect())
}
