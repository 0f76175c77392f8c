//! Writes one data file: row groups of finished pages, then the row index, then the footer.

use crate::delta::column_mapping::FieldIds;
use std::sync::Arc;

use arrow::datatypes::Schema;
use bytes::Bytes;
use ndlake_array::{Result, damaged};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{ColumnOrder, Compression, Encoding, ZstdLevel};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataWriter, RowGroupMetaData,
};
use parquet::schema::types::SchemaDescPtr;

use super::data_file::DataFile;
use super::row::{PackedRow, RowHeader};
use super::row_index::{IndexedRow, PageAt, encode_index};
use super::schema::{fields_of, payload_field, writer_options};
use crate::chunk::page::{Page, PageColumn, chunk_prefix};
use crate::chunk::wire::put_signed;
use crate::columnar::column::to_batch;
use crate::delta::cache::Key;
use crate::delta::live_file::{FileKind, KeyBounds, LiveFile, Tail};
use crate::delta::table::DeltaTable;
use crate::parallel::Pending;
use crate::store::backend::Upload;

/// Spark holds a row group's cells in one buffer, and we buffer one before it is written.
const GROUP_BYTES: usize = 8 << 20;
const MAGIC: &[u8] = b"PAR1";

fn payload_columns(kind: FileKind, has_lists: bool) -> &'static [PageColumn] {
    use PageColumn::*;
    match kind {
        FileKind::Csf => &[Fptr, Fids, Ints, Floats, Doubles, NanBits, Deleted],
        _ if has_lists => &[Offsets, Ints, Floats, Doubles, NanBits, Deleted],
        _ => &[Chunk],
    }
}

/// The Thrift header of a version 1 data page with RLE levels.
fn page_header(values: usize, plain_len: usize, stored_len: usize, delta_packed: bool) -> Vec<u8> {
    const NEXT_I32: u8 = 0x15;
    const DATA_PAGE_HEADER: u8 = 0x2c;
    let mut out = Vec::with_capacity(40);
    let put = |out: &mut Vec<u8>, numbers: &[usize]| {
        for &number in numbers {
            out.push(NEXT_I32);
            put_signed(out, number as i64);
        }
    };
    put(&mut out, &[0, plain_len, stored_len]);
    out.push(DATA_PAGE_HEADER);
    put(&mut out, &[values, if delta_packed { 5 } else { 0 }, 3, 3]);
    out.extend([0, 0]);
    out
}

pub(crate) struct DataWriter {
    pub path: String,
    kind: FileKind,
    columns: &'static [PageColumn],
    schema: SchemaDescPtr,
    upload: Option<Upload>,
    /// Rows not yet written, and their size when decompressed.
    pub buffered: Vec<PackedRow>,
    buffered_bytes: usize,
    pub written: Vec<IndexedRow>,
    groups: Vec<RowGroupMetaData>,
}

impl DataWriter {
    pub fn new(kind: FileKind, has_lists: bool, vacuum_cutoff: i64, ids: &FieldIds) -> Result<Self> {
        let columns = payload_columns(kind, has_lists);
        let payload = columns.iter().map(|&column| Arc::new(payload_field(column)));
        let schema = Schema::new(fields_of::<RowHeader>().iter().cloned().chain(payload).collect::<Vec<_>>());
        let schema = Arc::new(ids.applied(&ArrowSchemaConverter::new().convert(&schema).map_err(damaged)?)?);
        Ok(DataWriter {
            path: kind.new_path(vacuum_cutoff),
            kind,
            columns,
            schema,
            upload: None,
            buffered: Vec::new(),
            buffered_bytes: 0,
            written: Vec::new(),
            groups: Vec::new(),
        })
    }

    pub fn rows(&self) -> usize {
        self.written.len() + self.buffered.len()
    }

    pub fn bytes_written(&self) -> u64 {
        self.upload.as_ref().map_or(0, |upload| upload.written)
    }

    pub fn push(&mut self, table: &DeltaTable, row: PackedRow) -> Result<()> {
        if self.buffered_bytes >= GROUP_BYTES {
            self.flush(table)?;
        }
        self.buffered_bytes += row.plain_size();
        self.buffered.push(row);
        Ok(())
    }

    /// Forgets the buffered rows that fail `keep`.
    pub fn retain(&mut self, keep: impl Fn(&PackedRow) -> bool) {
        self.buffered.retain(keep);
        self.buffered_bytes = self.buffered.iter().map(PackedRow::plain_size).sum();
    }

    fn flush(&mut self, table: &DeltaTable) -> Result<()> {
        // A row group has one compression for each column, and only some chunks leave theirs to Parquet.
        let is_bare = |row: &PackedRow| row.pages.iter().any(|page| page.plain_len == 0);
        let (bare, compressed) = std::mem::take(&mut self.buffered).into_iter().partition(is_bare);
        self.buffered_bytes = 0;
        self.write_group(table, bare).and_then(|()| self.write_group(table, compressed))
    }

    fn write_group(&mut self, table: &DeltaTable, rows: Vec<PackedRow>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut out = Pieces { offset: self.bytes_written(), pieces: Vec::new() };
        if out.offset == 0 {
            out.push(Bytes::from_static(MAGIC));
        }
        let start = out.offset as i64;
        let mut columns = self.header_columns(&rows, &mut out)?;
        let mut placed = vec![Vec::new(); rows.len()];
        for &column in self.columns {
            columns.push(self.payload_column(columns.len(), column, &rows, &mut placed, &mut out)?);
        }
        let group = RowGroupMetaData::builder(self.schema.clone())
            .set_num_rows(rows.len() as i64)
            .set_total_byte_size(columns.iter().map(ColumnChunkMetaData::uncompressed_size).sum())
            .set_file_offset(start)
            .set_column_metadata(columns);
        self.groups.push(group.build().map_err(damaged)?);
        self.written.extend(rows.into_iter().zip(placed).map(|(row, pages)| IndexedRow {
            header: row.header,
            pages,
            parts: row.parts,
        }));
        match &mut self.upload {
            Some(upload) => upload,
            None => self.upload.insert(table.store.upload(&self.path)?),
        }
        .write(out.pieces)
    }

    /// Lets the Parquet library encode the header columns as a file, and takes its column chunks.
    fn header_columns(&self, rows: &[PackedRow], out: &mut Pieces) -> Result<Vec<ColumnChunkMetaData>> {
        let batch = to_batch(&rows.iter().map(|row| &row.header).collect::<Vec<_>>(), |_, _| true)?;
        let mut bytes = Vec::new();
        let mut writer = ArrowWriter::try_new_with_options(
            &mut bytes,
            batch.schema(),
            writer_options(&batch, rows.len(), &FieldIds::default())?,
        )
        .map_err(damaged)?;
        writer.write(&batch).and_then(|()| writer.flush()).map_err(damaged)?;
        let end = writer.bytes_written();
        let shift = out.offset as i64 - MAGIC.len() as i64;
        let metadata = writer.close().map_err(damaged)?;
        out.push(Bytes::from(bytes).slice(MAGIC.len()..end));
        let moved = |column: &ColumnChunkMetaData| {
            column.clone().into_builder().set_data_page_offset(column.data_page_offset() + shift).build()
        };
        metadata.row_group(0).columns().iter().map(moved).collect::<Result<_, _>>().map_err(damaged)
    }

    fn payload_column(
        &self,
        leaf: usize,
        column: PageColumn,
        rows: &[PackedRow],
        placed: &mut [Vec<PageAt>],
        out: &mut Pieces,
    ) -> Result<ColumnChunkMetaData> {
        let start = out.offset;
        let mut values = 0;
        let mut plain = 0;
        let mut is_compressed = false;
        let mut write = |page: &Page, delta_packed| {
            let prefix = if page.plain_len == 0 { chunk_prefix(page.body.len()) } else { Vec::new() };
            let stored_len = prefix.len() + page.body.len();
            let plain_len = if page.plain_len == 0 { stored_len } else { page.plain_len };
            let header = page_header(page.values, plain_len, stored_len, delta_packed);
            (values, plain, is_compressed) =
                (values + page.values, plain + header.len() + plain_len, page.plain_len > 0);
            out.push([header, prefix].concat().into());
            let at = PageAt {
                column,
                offset: out.offset,
                len: page.body.len() as u64,
                values: page.values,
                plain_len: page.plain_len,
            };
            out.push(page.body.clone());
            at
        };
        let mut nulls = 0;
        for (row, placed) in rows.iter().zip(placed) {
            match row.pages.iter().find(|page| page.column == column) {
                None => nulls += 1,
                Some(page) => {
                    if nulls > 0 {
                        write(&Page::nulls(column, std::mem::take(&mut nulls))?, false);
                    }
                    placed.push(write(page, column.is_delta_packed()));
                }
            }
        }
        if nulls > 0 {
            write(&Page::nulls(column, nulls)?, false);
        }
        let encodings = [Encoding::PLAIN, Encoding::RLE]
            .into_iter()
            .chain(column.is_delta_packed().then_some(Encoding::DELTA_BINARY_PACKED));
        ColumnChunkMetaData::builder(self.schema.column(leaf))
            .set_encodings(encodings.collect())
            .set_compression(if is_compressed {
                Compression::ZSTD(ZstdLevel::default())
            } else {
                Compression::UNCOMPRESSED
            })
            .set_num_values(values as i64)
            .set_total_uncompressed_size(plain as i64)
            .set_total_compressed_size((out.offset - start) as i64)
            .set_data_page_offset(start as i64)
            .build()
            .map_err(damaged)
    }

    /// Ends the file, unless it has no rows. It is durable once the second part is done.
    pub fn finish(mut self, table: &DeltaTable) -> Result<Option<(Arc<LiveFile>, Pending<()>)>> {
        self.flush(table)?;
        let Some(mut upload) = self.upload else { return Ok(None) };
        let index = encode_index(&self.written)?;
        let tail = Tail::new(upload.written, &index);
        let order = |leaf: &parquet::schema::types::ColumnDescPtr| ColumnOrder::TYPE_DEFINED_ORDER(leaf.sort_order());
        let created_by = concat!("ndlake version ", env!("CARGO_PKG_VERSION")).to_owned();
        let orders = self.schema.columns().iter().map(order).collect();
        let file = FileMetaData::new(1, self.written.len() as i64, Some(created_by), None, self.schema, Some(orders));
        let mut footer = Vec::new();
        ParquetMetaDataWriter::new(&mut footer, &ParquetMetaData::new(file, self.groups)).finish().map_err(damaged)?;
        upload.write(vec![index.into(), footer.into()])?;
        let keys = self
            .written
            .iter()
            .map(|row| [row.header.tensor_id, row.header.slot, row.header.write_id, row.header.ordinal]);
        let live =
            LiveFile::new(&self.path, self.kind, upload.written, self.written.len(), KeyBounds::around(keys), &tail)?;
        let (size, opened) = DataFile::new(&live, self.written, None, &[]);
        table.cache.put(Key::File(live.path.clone()), Arc::new(opened), size);
        Ok(Some((live, upload.finish())))
    }
}

/// The bytes of a row group, without copying the pages together.
struct Pieces {
    offset: u64,
    pieces: Vec<Bytes>,
}

impl Pieces {
    fn push(&mut self, piece: Bytes) {
        self.offset += piece.len() as u64;
        self.pieces.push(piece);
    }
}
