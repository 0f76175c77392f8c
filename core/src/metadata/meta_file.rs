//! Writing and reading metadata files: ordinary Parquet, in row groups small enough to fetch and decode whole.
//!
//! A *record* is one metadata row. Its `ordinal` tells its kind: negative for a commit, 0 for a version, and positive
//! for a page of a tree. The *weight* of a record is roughly the number of entries in it, and sizes row groups and
//! files.

use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use ndlake_array::{Result, damaged, fail};
use parking_lot::Mutex;
use parquet::arrow::arrow_writer::ArrowWriter;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;

use crate::chunk::wire::checksum;
use crate::columnar::column::{Column, from_batch, to_batch};
use crate::columnar::parquet_file::{ParquetFile, Prefetch, SMALL_FILE_BYTES};
use crate::delta::cache::Key;
use crate::delta::column_mapping::FieldIds;
use crate::delta::deleted_rows::deleted_rows;
use crate::delta::head_hint::PAGES;
use crate::delta::live_file::{FileKind, KEY_COLUMNS, KeyBounds, LiveFile, Tail};
use crate::delta::table::DeltaTable;
use crate::history::record::Record;
use crate::rows::open::open_files;
use crate::rows::schema::writer_options;
use crate::stream::batches;
use ndlake_runtime::parallel;

/// The weight at which a row group ends.
pub(crate) const GROUP_WEIGHT: usize = 2048;

/// The bytes that a decoded entry takes in memory.
pub(crate) const BYTES_PER_WEIGHT: usize = 400;

/// The weight at which a file ends: small enough to hold the file in memory, and to keep its footer small.
pub(crate) fn file_weight(table: &DeltaTable) -> usize {
    (2 * table.batch_bytes() as usize / BYTES_PER_WEIGHT).clamp(8 * GROUP_WEIGHT, 32 * GROUP_WEIGHT)
}

pub(crate) fn key_of(record: &Record) -> [i64; 4] {
    [record.tensor_id.0, record.slot.to_slot(), record.write_id, record.ordinal]
}

fn checksum_of(record: &Record) -> i64 {
    let mut bytes = Vec::new();
    Record { checksum: 0, ..record.clone() }.digest(&mut bytes);
    checksum(&bytes) as i64
}

/// The record with its checksum filled in.
pub(crate) fn sealed(mut record: Record) -> Arc<Record> {
    record.checksum = checksum_of(&record);
    Arc::new(record)
}

/// Cuts `records` into runs of about `weight`. A run is cut only after a page, so a version stays with the root of its
/// catalog, which is the next record in key order.
pub(crate) fn runs(records: &[Arc<Record>], weight: usize) -> Vec<&[Arc<Record>]> {
    let mut sum = 0;
    let same_run = |last: &Arc<Record>, _: &Arc<Record>| {
        sum += last.weight();
        let ends_run = sum >= weight && last.ordinal > 0;
        if ends_run {
            sum = 0;
        }
        !ends_run
    };
    records.chunk_by(same_run).collect()
}

/// Encodes `records`, which are sorted by key, as one file. Returns its description for the log, and its bytes.
pub(crate) fn encode(records: &[Arc<Record>], vacuum_cutoff: i64, ids: &FieldIds) -> Result<(Arc<LiveFile>, Bytes)> {
    let rows: Vec<&Record> = records.iter().map(Arc::as_ref).collect();
    let batch = to_batch(&rows, |_, column| column.null_count() < column.len())?;
    let weight = records.iter().map(|record| record.weight()).sum();
    let options = writer_options(&batch, weight, ids, |settings, _| settings)?;
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).map_err(damaged)?;

    let mut row = 0;
    for group in runs(records, GROUP_WEIGHT) {
        writer.write(&batch.slice(row, group.len())).map_err(damaged)?;
        writer.flush().map_err(damaged)?;
        row += group.len();
    }
    let groups_end = writer.bytes_written();
    let bytes = Bytes::from(writer.into_inner().map_err(damaged)?);

    // A reader first fetches the tail: a small file whole, or the footer of a large one.
    let tail_start = if bytes.len() as u64 <= SMALL_FILE_BYTES { 0 } else { groups_end };
    let tail = Tail::new(tail_start as u64, &bytes[tail_start..]);
    let path = FileKind::Meta.new_path(vacuum_cutoff);
    let bounds = KeyBounds::around(records.iter().map(|record| key_of(record)));
    let file = LiveFile::new(&path, FileKind::Meta, bytes.len() as u64, records.len(), bounds, &tail)?;
    Ok((file, bytes))
}

/// An opened metadata file.
struct MetaFile {
    parquet: ParquetFile,
    /// The bounds of the keys in each row group.
    groups: Vec<KeyBounds>,
    /// The numbers of the rows that a deletion vector hides, ascending.
    deleted: Vec<u64>,
}

impl MetaFile {
    fn new(parquet: ParquetFile, deleted: Vec<u64>) -> Self {
        let groups = parquet.metadata().row_groups().iter().map(key_bounds).collect();
        MetaFile { parquet, groups, deleted }
    }

    /// The rows of a group that no deletion vector hides; `None` for all.
    fn rows_left(&self, group: usize) -> Option<Vec<usize>> {
        if self.deleted.is_empty() {
            return None;
        }
        let groups = self.parquet.metadata().row_groups();
        let count = groups.get(group)?.num_rows() as usize;
        let first: usize = groups[..group].iter().map(|earlier| earlier.num_rows() as usize).sum();
        let is_left = |row: &usize| self.deleted.binary_search(&((first + row) as u64)).is_err();
        Some((0..count).filter(is_left).collect())
    }
}

/// The bounds of a row group's keys. A column without statistics may hold any value.
fn key_bounds(group: &RowGroupMetaData) -> KeyBounds {
    KeyBounds(KEY_COLUMNS.map(|name| {
        let column = group.columns().iter().find(|column| column.column_path().parts() == [name]);
        match column.and_then(|column| column.statistics()) {
            Some(Statistics::Int64(stats)) => {
                (stats.min_opt().copied().unwrap_or(i64::MIN), stats.max_opt().copied().unwrap_or(i64::MAX))
            }
            _ => KeyBounds::ANY.0[0],
        }
    }))
}

/// The records of one row group, as the cache holds them.
type DecodedGroup = Arc<Vec<Arc<Record>>>;

/// Which rows to read. Only their columns are decoded, since the column of commits is large if there are many branches.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RowKinds {
    All,
    Versions,
    Pages,
}

impl RowKinds {
    /// Whether rows of these kinds need the Parquet column at `path`.
    fn need_column(self, path: &[String]) -> bool {
        match self {
            RowKinds::All => true,
            RowKinds::Versions => KEY_COLUMNS.contains(&&*path[0]) || ["checksum", "version"].contains(&&*path[0]),
            RowKinds::Pages => !["commit", "version"].contains(&&*path[0]),
        }
    }
}

/// One row group of an opened file.
struct RowGroup<'file, 'opened> {
    file: &'file Arc<LiveFile>,
    opened: &'opened MetaFile,
    index: usize,
}

/// A row group that is being read.
enum GroupRead {
    Cached(DecodedGroup),
    /// The thread that decodes the group takes the request out.
    Fetching(Mutex<Option<Prefetch>>),
}

impl RowGroup<'_, '_> {
    fn cache_key(&self, kinds: RowKinds) -> Key {
        Key::Group(self.file.identity(), self.index, kinds as u8)
    }

    /// An estimate of the memory that the group takes once it is decoded.
    fn decoded_bytes(&self) -> u64 {
        /// Decoded rows take up to this many times their stored size.
        const INFLATION: u64 = 50;
        let stored = self.opened.parquet.metadata().row_group(self.index).compressed_size() as u64;
        stored.saturating_mul(INFLATION).min((GROUP_WEIGHT * BYTES_PER_WEIGHT) as u64).max(stored)
    }

    /// Starts to fetch the group, unless it is cached.
    fn start(&self, table: &DeltaTable, kinds: RowKinds) -> Result<GroupRead> {
        let cached = |kinds| table.cache.get(&self.cache_key(kinds));
        if let Some(records) = cached(kinds).or_else(|| cached(RowKinds::All)) {
            return Ok(GroupRead::Cached(records));
        }
        let prefetch = self.opened.parquet.prefetch(self.index, |path| kinds.need_column(path))?;
        Ok(GroupRead::Fetching(Mutex::new(Some(prefetch))))
    }

    /// Waits for a read from `start`, and decodes and caches the group.
    fn finish(&self, table: &DeltaTable, kinds: RowKinds, read: &GroupRead) -> Result<DecodedGroup> {
        let prefetch = match read {
            GroupRead::Cached(records) => return Ok(records.clone()),
            GroupRead::Fetching(prefetch) => prefetch.lock().take(),
        };

        let mut records = Vec::new();
        if let Some(prefetch) = prefetch {
            let parquet = prefetch.wait()?;
            let rows = self.opened.rows_left(self.index);
            let is_needed = |path: &[String]| kinds.need_column(path);
            parquet
                .read(Some(self.index), rows.as_deref(), is_needed, 1024, |batch| decode(batch, kinds, &mut records))
                .map_err(|error| error.about(&self.file.path))?;
        }
        Ok(cache_group(table, self.cache_key(kinds), records))
    }
}

fn cache_group(table: &DeltaTable, key: Key, records: Vec<Arc<Record>>) -> DecodedGroup {
    let bytes = records.iter().map(|record| record.weight() * BYTES_PER_WEIGHT).sum();
    let records = Arc::new(records);
    table.cache.put(key, records.clone(), bytes);
    records
}

/// Calls `visit` with the records of each row group whose bounds pass `wanted`, file by file. They include those of the
/// `kinds`.
/// This takes two round trips, unless the files exceed the memory budget.
pub(crate) fn read<'a>(
    table: &DeltaTable,
    files: &[&'a Arc<LiveFile>],
    kinds: RowKinds,
    wanted: impl Fn(&KeyBounds) -> bool,
    mut visit: impl FnMut(&'a Arc<LiveFile>, &[Arc<Record>]) -> Result<()>,
) -> Result<()> {
    let open = |file: &Arc<LiveFile>, tail: Bytes| {
        let parquet = ParquetFile::open(&table.store, &file.path, file.size(), tail)?;
        let opened = MetaFile::new(parquet, deleted_rows(&table.store, file)?);
        Ok((opened.parquet.memory_size(), opened))
    };
    let room = table.batch_bytes().max(4 << 20);
    for files in batches(files, room, |file| file.size().min(SMALL_FILE_BYTES) + (32 << 10)) {
        let opened: Vec<Arc<MetaFile>> = open_files(table, files, open)?.into_iter().collect::<Result<_>>()?;
        let mut groups = Vec::new();
        for (&file, opened) in files.iter().zip(&opened) {
            for (index, bounds) in opened.groups.iter().enumerate() {
                if wanted(bounds) {
                    groups.push(RowGroup { file, opened, index });
                }
            }
        }

        for groups in batches(&groups, room, |group| group.decoded_bytes()) {
            let reads = groups.iter().map(|group| group.start(table, kinds)).collect::<Result<Vec<_>>>()?;
            let decoded = parallel::map(groups.len(), |index| groups[index].finish(table, kinds, &reads[index]))?;
            for (group, records) in groups.iter().zip(decoded) {
                visit(group.file, &records)?;
            }
        }
    }
    Ok(())
}

/// Reads pages from the file of copied pages that is fetched with the log on an object store. Returns those of the row
/// groups whose bounds pass `wanted`. The file is only a hint, so what cannot be read is left out.
pub(crate) fn copied_pages(table: &DeltaTable, wanted: impl Fn(&KeyBounds) -> bool) -> Vec<Arc<Record>> {
    let key = Key::File(PAGES.into());
    if let Some(Ok(parquet)) = table.store.early.take(PAGES, None).map(ParquetFile::in_memory) {
        let bytes = parquet.memory_size();
        table.cache.put(key.clone(), Arc::new(MetaFile::new(parquet, Vec::new())), bytes);
    }

    let mut all = Vec::new();
    let Some(file) = table.cache.get::<MetaFile>(&key) else { return all };
    for group in (0..file.groups.len()).filter(|&group| wanted(&file.groups[group])) {
        let key = Key::Group(PAGES.into(), group, RowKinds::Pages as u8);
        let records: DecodedGroup = table.cache.get(&key).unwrap_or_else(|| {
            let mut records = Vec::new();
            let _ = file.parquet.read(
                Some(group),
                None,
                |_| true,
                1024,
                |batch| decode(batch, RowKinds::Pages, &mut records),
            );
            cache_group(table, key, records)
        });
        all.extend(records.iter().cloned());
    }
    all
}

/// Appends the rows of `batch` that are of these `kinds` to `records`, and verifies their checksums.
pub(super) fn decode(batch: RecordBatch, kinds: RowKinds, records: &mut Vec<Arc<Record>>) -> Result<()> {
    let is_wanted = |record: &Record| match kinds {
        RowKinds::All => true,
        RowKinds::Versions => record.ordinal == 0,
        RowKinds::Pages => record.ordinal > 0,
    };
    for record in from_batch::<Record>(batch)?.into_iter().filter(is_wanted) {
        if checksum_of(&record) != record.checksum {
            fail!(Damaged, "checksum mismatch in a metadata row of version {}", record.slot);
        }
        records.push(Arc::new(record));
    }
    Ok(())
}
