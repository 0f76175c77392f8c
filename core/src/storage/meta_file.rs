//! Metadata files: ordinary Parquet, in row groups small enough to fetch and decode whole.

use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::basic::{Encoding, Type};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::statistics::Statistics;

use super::cache::Key;
use super::column::{Column, from_batch, to_batch};
use super::compression::compress_large;
use super::file::{FileKind, KeyBounds, LiveFile, Tail};
use super::parquet_file::{ParquetFile, SMALL_FILE_BYTES};
use super::schema::KEY_COLUMNS;
use super::table::Table;
use crate::codec::checksum;
use crate::error::damaged;
use crate::history::Record;
use crate::{Result, fail, parallel};

const GROUP_WEIGHT: usize = 2048;
/// A file takes this many entries at most, which keeps its footer small.
pub(crate) const FILE_WEIGHT: usize = 64 * GROUP_WEIGHT;
/// What a decoded entry takes in memory.
pub(crate) const BYTES_PER_WEIGHT: usize = 400;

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

/// Writer settings for `entries` entries of keys and lists of small integers.
pub(crate) fn writer_options(batch: &RecordBatch, entries: usize) -> Result<ArrowWriterOptions> {
    let leaves = ArrowSchemaConverter::new().convert(batch.schema_ref()).map_err(damaged)?;
    let mut properties = compress_large(WriterProperties::builder(), batch, &leaves)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true);
    for leaf in leaves.columns() {
        if KEY_COLUMNS.contains(&leaf.path().parts()[0].as_str()) {
            properties = properties.set_column_statistics_enabled(leaf.path().clone(), EnabledStatistics::Chunk);
        }
        if entries > 8
            && leaf.physical_type() == Type::INT64
            && !["stats", "checksum"].iter().any(|noise| leaf.path().parts().iter().any(|part| part == noise))
        {
            properties = properties.set_column_encoding(leaf.path().clone(), Encoding::DELTA_BINARY_PACKED);
        }
    }
    Ok(ArrowWriterOptions::new()
        .with_properties(properties.build())
        .with_skip_arrow_metadata(true)
        .with_parquet_schema(leaves))
}

/// One file of records, which are sorted by key.
pub(crate) fn encode(records: &[Arc<Record>], vacuum_cutoff: i64) -> Result<(Arc<LiveFile>, Bytes)> {
    let batch =
        to_batch(&records.iter().map(Arc::as_ref).collect::<Vec<_>>(), |_, column| column.null_count() < column.len())?;
    let weight = records.iter().map(|record| record.weight()).sum();
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), writer_options(&batch, weight)?)
        .map_err(damaged)?;
    let mut row = 0;
    for group in runs(records, GROUP_WEIGHT) {
        writer.write(&batch.slice(row, group.len())).and_then(|()| writer.flush()).map_err(damaged)?;
        row += group.len();
    }
    let groups_end = writer.bytes_written();
    let bytes = Bytes::from(writer.into_inner().map_err(damaged)?);
    let start = if bytes.len() as u64 <= SMALL_FILE_BYTES { 0 } else { groups_end };
    let (path, bounds) =
        (FileKind::Meta.new_path(vacuum_cutoff), KeyBounds::around(records.iter().map(|record| key_of(record))));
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
}

impl MetaFile {
    fn new(parquet: ParquetFile) -> Self {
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
        MetaFile { groups: parquet.metadata().row_groups().iter().map(bounds).collect(), parquet }
    }
}

type Group = Arc<Vec<Arc<Record>>>;

/// The records of the row groups that pass `wanted`, in two round trips at most.
/// With `versions_only`, it fetches just the columns of version rows, and returns just those.
pub(crate) fn read(
    table: &Table,
    files: &[&Arc<LiveFile>],
    versions_only: bool,
    wanted: impl Fn(&KeyBounds) -> bool,
) -> Result<Vec<Group>> {
    let open = |file: &Arc<LiveFile>, end| {
        let opened = MetaFile::new(ParquetFile::open(&table.store, file, end)?);
        Ok((opened.parquet.memory_size(), opened))
    };
    let opened: Vec<Arc<MetaFile>> = table.open_files(files, open)?.into_iter().collect::<Result<_>>()?;
    let column = |path: &[String]| {
        !versions_only || KEY_COLUMNS.contains(&&*path[0]) || ["checksum", "version"].contains(&&*path[0])
    };
    let (mut groups, mut missing) = (Vec::new(), Vec::new());
    for (file, opened) in files.iter().zip(&opened) {
        for group in (0..opened.groups.len()).filter(|&group| wanted(&opened.groups[group])) {
            match table.cache.get(&Key::Group(file.path.clone(), group, versions_only)) {
                Some(records) => groups.push(records),
                None => {
                    missing.push((file, group, parking_lot::Mutex::new(Some(opened.parquet.prefetch(group, column)?))))
                }
            }
        }
    }
    groups.extend(parallel::map(missing.len(), |index| {
        let (file, group, prefetch) = &missing[index];
        let mut records = Vec::new();
        let visit = |batch| {
            for record in
                from_batch::<Record>(batch)?.into_iter().filter(|record| !versions_only || record.ordinal == 0)
            {
                if checksum_of(&record) != record.checksum {
                    fail!(Damaged, "checksum mismatch in a metadata row of version {}", record.slot);
                }
                records.push(Arc::new(record));
            }
            Ok(())
        };
        if let Some(prefetch) = prefetch.lock().take() {
            prefetch.wait()?.read(Some(*group), None, column, 1024, visit).map_err(|error| error.about(&file.path))?;
        }
        let bytes = records.iter().map(|record| record.weight() * BYTES_PER_WEIGHT).sum();
        let records = Arc::new(records);
        table.cache.put(Key::Group(file.path.clone(), *group, versions_only), records.clone(), bytes);
        Ok(records)
    })?);
    Ok(groups)
}
