//! Writes one data file: row groups of finished pages, then the row index, then Parquet's page index and footer.
//!
//! Each row brings its payload as pages of its own, so that a reader can fetch one row alone. This module therefore
//! lays out the payload columns itself, and leaves only the header columns and the footer to the Parquet library. A
//! bare page is one that Parquet does not compress, and has a `plain_len` of 0.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use bytes::Bytes;
use ndlake_array::{Result, damaged};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{ColumnOrder, Compression, Encoding, ZstdLevel};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, OffsetIndexBuilder, ParquetMetaData, RowGroupMetaData,
};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::offset_index::OffsetIndexMetaData;
use parquet::schema::types::{ColumnDescPtr, SchemaDescPtr};

use super::data_file::DataFile;
use super::page_index::PageIndex;
use super::row::{PackedRow, RowHeader};
use super::row_index::{IndexedRow, PageAt, encode_index};
use super::schema::{fields_of, payload_field, writer_options};
use crate::chunk::page::{Page, PageColumn, chunk_prefix};
use crate::chunk::wire::put_signed;
use crate::columnar::column::to_batch;
use crate::delta::cache::Key;
use crate::delta::column_mapping::FieldIds;
use crate::delta::live_file::{FileKind, KeyBounds, LiveFile, Tail};
use crate::delta::table::DeltaTable;
use crate::history::ids::TensorId;
use crate::store::backend::Upload;
use ndlake_runtime::parallel::Pending;

/// The size of a row group. It is small because Spark holds a group's cells in one buffer, and we hold a group before
/// writing it.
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
    const DATA_PAGE: usize = 0;
    const PLAIN: usize = 0;
    const RLE: usize = 3;
    const DELTA_BINARY_PACKED: usize = 5;
    const END_OF_STRUCT: u8 = 0;

    let mut out = Vec::with_capacity(40);
    let put = |out: &mut Vec<u8>, numbers: &[usize]| {
        for &number in numbers {
            out.push(NEXT_I32);
            put_signed(out, number as i64);
        }
    };
    put(&mut out, &[DATA_PAGE, plain_len, stored_len]);
    out.push(DATA_PAGE_HEADER);
    put(&mut out, &[values, if delta_packed { DELTA_BINARY_PACKED } else { PLAIN }, RLE, RLE]);
    out.extend([END_OF_STRUCT; 2]);
    out
}

/// A data file that is being written.
pub(crate) struct DataWriter {
    pub path: String,
    kind: FileKind,
    columns: &'static [PageColumn],
    schema: SchemaDescPtr,
    /// `None` until the first row group is written.
    upload: Option<Upload>,
    /// The rows that are not yet written.
    pub buffered: Vec<PackedRow>,
    /// The size of `buffered` when decompressed.
    buffered_bytes: usize,
    pub written: Vec<IndexedRow>,
    /// The tensors of which a row has been pushed.
    pub tensors: HashSet<TensorId>,
    groups: Vec<RowGroupMetaData>,
    page_index: PageIndex,
}

impl DataWriter {
    /// `has_lists` says that the payloads go in the list columns instead of `chunk`. The file's name holds the time at
    /// which it was begun, or `vacuum_cutoff` if that is later.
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
            tensors: HashSet::new(),
            groups: Vec::new(),
            page_index: PageIndex::default(),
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
        self.tensors.insert(row.header.tensor_id);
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
        // A row group has one compression for each column, so rows with bare pages get a group of their own.
        let is_bare = |row: &PackedRow| row.pages.iter().any(|page| page.plain_len == 0);
        let (bare, compressed) = std::mem::take(&mut self.buffered).into_iter().partition(is_bare);
        self.buffered_bytes = 0;
        self.write_group(table, bare)?;
        self.write_group(table, compressed)
    }

    fn write_group(&mut self, table: &DeltaTable, rows: Vec<PackedRow>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut out = GroupBuffers { offset: self.bytes_written(), buffers: Vec::new() };
        if out.offset == 0 {
            out.push(Bytes::from_static(MAGIC));
        }
        let start = out.offset as i64;
        let (mut columns, mut places, mut bounds) = self.header_columns(&rows, &mut out)?;
        let mut placed = vec![Vec::new(); rows.len()];
        for &column in self.columns {
            let (metadata, pages) = self.payload_column(columns.len(), column, &rows, &mut placed, &mut out)?;
            columns.push(metadata);
            places.push(pages);
        }
        bounds.resize(columns.len(), ColumnIndexMetaData::NONE);
        self.page_index.places.push(places);
        self.page_index.bounds.push(bounds);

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

        let upload = match &mut self.upload {
            Some(upload) => upload,
            None => self.upload.insert(table.store.upload(&self.path)?),
        };
        upload.write(out.buffers)
    }

    /// Appends the header columns to `out`. The Parquet library encodes them as a file of their own, from which the
    /// column chunks are taken, with their entries in the page index.
    fn header_columns(
        &mut self,
        rows: &[PackedRow],
        out: &mut GroupBuffers,
    ) -> Result<(Vec<ColumnChunkMetaData>, Vec<OffsetIndexMetaData>, Vec<ColumnIndexMetaData>)> {
        let batch = to_batch(&rows.iter().map(|row| &row.header).collect::<Vec<_>>(), |_, _| true)?;
        let mut bytes = Vec::new();
        let options = writer_options(&batch, rows.len(), &FieldIds::default(), |settings, leaves| {
            self.page_index.prepare(rows, settings, leaves)
        })?;
        let mut writer = ArrowWriter::try_new_with_options(&mut bytes, batch.schema(), options).map_err(damaged)?;
        writer.write(&batch).map_err(damaged)?;
        writer.flush().map_err(damaged)?;
        let end = writer.bytes_written();
        let metadata = writer.close().map_err(damaged)?;

        let shift = out.offset as i64 - MAGIC.len() as i64;
        out.push(Bytes::from(bytes).slice(MAGIC.len()..end));
        let moved = |column: &ColumnChunkMetaData| {
            let moved = column.clone().into_builder().set_data_page_offset(column.data_page_offset() + shift);
            let moved = moved.set_offset_index_offset(None).set_offset_index_length(None);
            moved.set_column_index_offset(None).set_column_index_length(None).build()
        };
        let columns = metadata.row_group(0).columns().iter().map(moved).collect::<Result<_, _>>().map_err(damaged)?;
        let mut places = metadata.offset_index().map_or(Vec::new(), |groups| groups.concat());
        for page in places.iter_mut().flat_map(|column| &mut column.page_locations) {
            page.offset += shift;
        }
        Ok((columns, places, metadata.column_index().map_or(Vec::new(), |groups| groups.concat())))
    }

    /// Appends one payload column, which is leaf number `leaf` of the schema, to `out`. Adds the place of each row's
    /// page to that row's list in `placed`.
    fn payload_column(
        &self,
        leaf: usize,
        column: PageColumn,
        rows: &[PackedRow],
        placed: &mut [Vec<PageAt>],
        out: &mut GroupBuffers,
    ) -> Result<(ColumnChunkMetaData, OffsetIndexMetaData)> {
        let start = out.offset;
        let mut totals = ColumnTotals::default();
        // Neighbouring rows that lack this column share one page of nulls.
        let mut nulls = 0;
        for (row, placed) in rows.iter().zip(placed) {
            let Some(page) = row.pages.iter().find(|page| page.column == column) else {
                nulls += 1;
                continue;
            };
            if nulls > 0 {
                out.push_page(&Page::nulls(column, nulls)?, nulls, false, &mut totals);
                nulls = 0;
            }
            let offset = out.push_page(page, 1, column.is_delta_packed(), &mut totals);
            let len = page.body.len() as u64;
            placed.push(PageAt { column, offset, len, values: page.values, plain_len: page.plain_len });
        }
        if nulls > 0 {
            out.push_page(&Page::nulls(column, nulls)?, nulls, false, &mut totals);
        }

        let mut encodings = vec![Encoding::PLAIN, Encoding::RLE];
        if column.is_delta_packed() {
            encodings.push(Encoding::DELTA_BINARY_PACKED);
        }
        let compression =
            if totals.is_compressed { Compression::ZSTD(ZstdLevel::default()) } else { Compression::UNCOMPRESSED };
        let metadata = ColumnChunkMetaData::builder(self.schema.column(leaf))
            .set_encodings(encodings)
            .set_compression(compression)
            .set_num_values(totals.values as i64)
            .set_total_uncompressed_size(totals.plain_bytes as i64)
            .set_total_compressed_size((out.offset - start) as i64)
            .set_data_page_offset(start as i64);
        Ok((metadata.build().map_err(damaged)?, totals.places.build()))
    }

    /// Ends the file, and returns it with the rest of its upload. The file is durable once that has been waited for.
    /// `None` if there are no rows.
    pub fn finish(mut self, table: &DeltaTable) -> Result<Option<(Arc<LiveFile>, Pending<()>)>> {
        self.flush(table)?;
        let Some(mut upload) = self.upload else { return Ok(None) };
        let index = encode_index(&self.written)?;
        let tail = Tail::new(upload.written, &index);

        let order = |leaf: &ColumnDescPtr| ColumnOrder::TYPE_DEFINED_ORDER(leaf.sort_order());
        let created_by = concat!("ndlake version ", env!("CARGO_PKG_VERSION")).to_owned();
        let orders = self.schema.columns().iter().map(order).collect();
        let file = FileMetaData::new(1, self.written.len() as i64, Some(created_by), None, self.schema, Some(orders));
        let metadata = ParquetMetaData::new(file, self.groups);
        let footer = self.page_index.with_footer(metadata, upload.written + index.len() as u64)?;
        upload.write(vec![index.into(), footer.into()])?;

        let bounds = KeyBounds::around(self.written.iter().map(|row| row.header.key_columns()));
        let live = LiveFile::new(&self.path, self.kind, upload.written, self.written.len(), bounds, &tail)?;
        let (size, opened) = DataFile::new(&live, self.written, None, &[]);
        table.cache.put(Key::File(live.path.clone()), Arc::new(opened), size);
        Ok(Some((live, upload.finish())))
    }
}

/// What the metadata of a column chunk says about its pages.
#[derive(Default)]
struct ColumnTotals {
    values: usize,
    /// The size of the pages when decompressed, headers included.
    plain_bytes: usize,
    is_compressed: bool,
    places: OffsetIndexBuilder,
}

/// The bytes of a row group, as a list of buffers so that pages are not copied.
struct GroupBuffers {
    /// The offset in the file of the next byte.
    offset: u64,
    buffers: Vec<Bytes>,
}

impl GroupBuffers {
    fn push(&mut self, buffer: Bytes) {
        self.offset += buffer.len() as u64;
        self.buffers.push(buffer);
    }

    /// Appends a page of `rows` rows after its header, adds it to `totals`, and returns the offset of its body in the file.
    fn push_page(&mut self, page: &Page, rows: usize, delta_packed: bool, totals: &mut ColumnTotals) -> u64 {
        let is_bare = page.plain_len == 0;
        // A bare body is only the value, so the levels and the length that Parquet expects go before it.
        let prefix = if is_bare { chunk_prefix(page.body.len()) } else { Vec::new() };
        let stored_len = prefix.len() + page.body.len();
        let plain_len = if is_bare { stored_len } else { page.plain_len };
        let header = page_header(page.values, plain_len, stored_len, delta_packed);
        totals.values += page.values;
        totals.plain_bytes += header.len() + plain_len;
        totals.is_compressed = !is_bare;
        totals.places.append_row_count(rows as i64);
        totals.places.append_offset_and_size(self.offset as i64, (header.len() + stored_len) as i32);

        self.push([header, prefix].concat().into());
        let body_offset = self.offset;
        self.push(page.body.clone());
        body_offset
    }
}
