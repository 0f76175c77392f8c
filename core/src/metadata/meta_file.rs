//! Metadata files: ordinary Parquet, in row groups small enough to fetch and decode whole.

use crate::delta::column_mapping::FieldIds;
use crate::delta::deleted_rows::deleted_rows;
use crate::delta::head_hint::PAGES;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use ndlake_array::{Result, damaged, fail};
use parking_lot::Mutex;
use parquet::arrow::arrow_writer::ArrowWriter;
use parquet::file::statistics::Statistics;

use crate::chunk::wire::checksum;
use crate::columnar::column::{Column, from_batch, to_batch};
use crate::columnar::parquet_file::{ParquetFile, Prefetch, SMALL_FILE_BYTES};
use crate::delta::cache::Key;
use crate::delta::live_file::{FileKind, KEY_COLUMNS, KeyBounds, LiveFile, Tail};
use crate::delta::table::DeltaTable;
use crate::history::record::Record;
use crate::parallel;
use crate::rows::open::open_files;
use crate::rows::schema::writer_options;
use crate::stream::batches;

const GROUP_WEIGHT: usize = 2048;

/// What a decoded entry takes in memory.
pub(crate) const BYTES_PER_WEIGHT: usize = 400;

/// The entries that a file takes: few enough to hold in memory, and to keep its footer small.
pub(crate) fn file_weight(table: &DeltaTable) -> usize {
    (2 * table.batch_bytes() as usize / BYTES_PER_WEIGHT).clamp(8 * GROUP_WEIGHT, 64 * GROUP_WEIGHT)
}

pub(crate) fn key_of(record: &Record) -> [i64; 4] {
    [record.tensor_id, record.slot as i64, record.write_id, record.ordinal]
}

fn checksum_of(record: &Record) -> i64 {
    let mut bytes = Vec::new();
    Record { checksum: 0, ..record.clone() }.digest(&mut bytes);
    checksum(&bytes) as i64
}

pub(crate) fn sealed(mut record: Record) -> Arc<Record> {
    record.checksum = checksum_of(&record);
    Arc::new(record)
}

/// Cuts `records` into runs of about `weight`. A version stays with its catalog root.
pub(crate) fn runs(records: &[Arc<Record>], weight: usize) -> Vec<&[Arc<Record>]> {
    let mut sum = 0;
    let same_run = |last: &Arc<Record>, _: &Arc<Record>| {
        sum += last.weight();
        sum < weight || last.ordinal <= 0 || std::mem::take(&mut sum) == 0
    };
    records.chunk_by(same_run).collect()
}

/// One file of records, which are sorted by key.
pub(crate) fn encode(records: &[Arc<Record>], vacuum_cutoff: i64, ids: &FieldIds) -> Result<(Arc<LiveFile>, Bytes)> {
    let batch =
        to_batch(&records.iter().map(Arc::as_ref).collect::<Vec<_>>(), |_, column| column.null_count() < column.len())?;
    let weight = records.iter().map(|record| record.weight()).sum();
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), writer_options(&batch, weight, ids)?)
            .map_err(damaged)?;
    let mut row = 0;
    for group in runs(records, GROUP_WEIGHT) {
        writer.write(&batch.slice(row, group.len())).and_then(|()| writer.flush()).map_err(damaged)?;
        row += group.len();
    }
    let groups_end = writer.bytes_written();
    let bytes = Bytes::from(writer.into_inner().map_err(damaged)?);
    let start = if bytes.len() as u64 <= SMALL_FILE_BYTES { 0 } else { groups_end };
    let path = FileKind::Meta.new_path(vacuum_cutoff);
    let bounds = KeyBounds::around(records.iter().map(|record| key_of(record)));
    Ok((
        LiveFile::new(
            &path,
            FileKind::Meta,
            bytes.len() as u64,
            records.len(),
            bounds,
            &Tail::new(start as u64, &bytes[start..]),
        )?,
        bytes,
    ))
}

/// An opened metadata file.
struct MetaFile {
    parquet: ParquetFile,
    groups: Vec<KeyBounds>,
    deleted: Vec<u64>,
}

impl MetaFile {
    /// The rows of a group that no deletion vector hides; `None` for all.
    fn rows_left(&self, group: usize) -> Option<Vec<usize>> {
        let counts = self.parquet.metadata().row_groups().iter().map(|group| group.num_rows() as usize);
        let first: usize = counts.clone().take(group).sum();
        let is_left = |row: &usize| self.deleted.binary_search(&((first + row) as u64)).is_err();
        counts.clone().nth(group).filter(|_| !self.deleted.is_empty()).map(|count| (0..count).filter(is_left).collect())
    }

    fn new(parquet: ParquetFile, deleted: Vec<u64>) -> Self {
        let bounds = |group: &parquet::file::metadata::RowGroupMetaData| {
            KeyBounds(KEY_COLUMNS.map(|name| {
                match group
                    .columns()
                    .iter()
                    .find(|column| column.column_path().parts() == [name])
                    .and_then(|column| column.statistics())
                {
                    Some(Statistics::Int64(stats)) => {
                        (stats.min_opt().copied().unwrap_or(i64::MIN), stats.max_opt().copied().unwrap_or(i64::MAX))
                    }
                    _ => KeyBounds::ANY.0[0],
                }
            }))
        };
        MetaFile { groups: parquet.metadata().row_groups().iter().map(bounds).collect(), parquet, deleted }
    }
}

type Group = Arc<Vec<Arc<Record>>>;

/// Which rows to read. Only their columns are decoded; that of commits is large if there are many branches.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RowKinds {
    All,
    Versions,
    Pages,
}

/// A row group: decoded, or on its way.
enum Wanted {
    Cached(Group),
    Fetching(Mutex<Option<Prefetch>>),
}

/// Visits the row groups that pass `wanted`, file by file, in two round trips unless they exceed the budget.
pub(crate) fn read<'a>(
    table: &DeltaTable,
    files: &[&'a Arc<LiveFile>],
    kinds: RowKinds,
    wanted: impl Fn(&KeyBounds) -> bool,
    mut visit: impl FnMut(&'a Arc<LiveFile>, &[Arc<Record>]) -> Result<()>,
) -> Result<()> {
    /// Decoded rows take up to this many times their stored size.
    const INFLATION: u64 = 50;
    let open = |file: &Arc<LiveFile>, end| {
        let opened = MetaFile::new(
            ParquetFile::open(&table.store, &file.path, file.size(), end)?,
            deleted_rows(&table.store, file)?,
        );
        Ok((opened.parquet.memory_size(), opened))
    };
    let column = |path: &[String]| match kinds {
        RowKinds::All => true,
        RowKinds::Versions => KEY_COLUMNS.contains(&&*path[0]) || ["checksum", "version"].contains(&&*path[0]),
        RowKinds::Pages => !["commit", "version"].contains(&&*path[0]),
    };
    let room = table.batch_bytes().max(4 << 20);
    for files in batches(files, room, |file| file.size().min(SMALL_FILE_BYTES) + (32 << 10)) {
        let opened: Vec<Arc<MetaFile>> = open_files(table, files, open)?.into_iter().collect::<Result<_>>()?;
        let groups = files
            .iter()
            .zip(&opened)
            .flat_map(|(&file, opened)| (0..opened.groups.len()).map(move |group| (file, opened, group)));
        let groups: Vec<_> = groups.filter(|(_, opened, group)| wanted(&opened.groups[*group])).collect();
        let size = |(_, opened, group): &(_, &Arc<MetaFile>, usize)| {
            let stored = opened.parquet.metadata().row_group(*group).compressed_size() as u64;
            stored.saturating_mul(INFLATION).min((GROUP_WEIGHT * BYTES_PER_WEIGHT) as u64).max(stored)
        };
        for groups in batches(&groups, room, size) {
            let key = |index: usize| Key::Group(groups[index].0.identity(), groups[index].2, kinds as u8);
            let start = |index: usize| match table.cache.get(&key(index)) {
                Some(records) => Ok(Wanted::Cached(records)),
                None => Ok(Wanted::Fetching(Some(groups[index].1.parquet.prefetch(groups[index].2, column)?).into())),
            };
            let started = (0..groups.len()).map(start).collect::<Result<Vec<_>>>()?;
            let decoded = parallel::map(groups.len(), |index| match &started[index] {
                Wanted::Cached(records) => Ok(records.clone()),
                Wanted::Fetching(prefetch) => {
                    let mut records = Vec::new();
                    let (file, opened, group) = groups[index];
                    if let Some(prefetch) = prefetch.lock().take() {
                        let read = prefetch.wait()?.read(
                            Some(group),
                            opened.rows_left(group).as_deref(),
                            column,
                            1024,
                            |batch| decode(batch, kinds, &mut records),
                        );
                        read.map_err(|error| error.about(&file.path))?;
                    }
                    let bytes = records.iter().map(|record| record.weight() * BYTES_PER_WEIGHT).sum();
                    let records = Arc::new(records);
                    table.cache.put(key(index), records.clone(), bytes);
                    Ok(records)
                }
            })?;
            groups.iter().zip(decoded).try_for_each(|(group, records)| visit(group.0, &records))?;
        }
    }
    Ok(())
}

/// The pages of the row groups that pass `wanted` in the copy that was fetched with the log. It is a hint, so
/// what cannot be read is left out.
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
        let records: Group = table.cache.get(&key).unwrap_or_else(|| {
            let mut records = Vec::new();
            file.parquet
                .read(Some(group), None, |_| true, 1024, |batch| decode(batch, RowKinds::Pages, &mut records))
                .ok();
            let bytes = records.iter().map(|record| record.weight() * BYTES_PER_WEIGHT).sum();
            let records = Arc::new(records);
            table.cache.put(key, records.clone(), bytes);
            records
        });
        all.extend(records.iter().cloned());
    }
    all
}

fn decode(batch: RecordBatch, kinds: RowKinds, records: &mut Vec<Arc<Record>>) -> Result<()> {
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
