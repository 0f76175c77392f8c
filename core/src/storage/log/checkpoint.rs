//! Classic Delta checkpoints, written from the state in memory.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::actions::Action;
use super::{LogState, POINTER, checkpoint_path};
use crate::error::damaged;
use crate::storage::column::{from_batch, to_batch};
use crate::storage::parquet_file::ParquetFile;
use crate::storage::store::{Put, Store};
use crate::{Fault, Result};

/// How long a removed file stays listed, which keeps other engines' VACUUM off it. Delta's default.
const TOMBSTONE_MILLIS: i64 = 7 * 24 * 3600 * 1000;

/// Whether enough entries have gathered. A checkpoint's cost grows with the files, so a very
/// fragmented lake takes them less often.
pub(crate) fn is_due(state: &LogState) -> bool {
    state.version - state.checkpoint >= (state.files().count() as i64 / 250).clamp(10, 100)
}

pub(crate) fn read(bytes: Bytes) -> Result<Vec<Action>> {
    // Spark adds typed copies of the statistics, which we do not need.
    let wanted = |path: &[String]| {
        ["txn", "add", "remove", "metaData", "protocol"].contains(&&*path[0]) && !path[1].ends_with("_parsed")
    };
    let mut actions = Vec::new();
    ParquetFile::in_memory(bytes)?.read(
        None,
        None,
        |path| path.len() > 1 && wanted(path),
        1 << 14,
        |batch| from_batch(batch).map(|rows| actions.extend(rows)),
    )?;
    Ok(actions)
}

pub(crate) fn write(store: &Store, state: &LogState) -> Result<()> {
    // We do not carry deletion vectors along, and a checkpoint without them would undo a DELETE.
    if state.files().any(|file| file.add.deletion_vector.is_some()) {
        return Ok(());
    }
    let none = Action::default;
    let mut actions = vec![
        Action { protocol: state.protocol.clone(), ..none() },
        Action { meta_data: state.metadata.clone(), ..none() },
    ];
    actions.extend(state.txns.values().map(|txn| Action { txn: Some(txn.clone()), ..none() }));
    actions.extend(state.files().map(|file| Action { add: Some(file.add.clone()), ..none() }));
    let mut listed: HashSet<&str> = state.files().map(|file| file.add.path.as_str()).collect();
    let oldest = chrono::Utc::now().timestamp_millis() - TOMBSTONE_MILLIS;
    let tombstones = state
        .tombstones
        .iter()
        .rev()
        .filter(|remove| remove.deletion_timestamp > Some(oldest) && listed.insert(&remove.path));
    actions.extend(tombstones.map(|remove| Action { remove: Some(remove.clone()), ..none() }));

    let batch = without_deletion_vectors(to_batch(&actions.iter().collect::<Vec<_>>(), |_, _| true)?)?;
    let compression =
        if actions.len() > 100 { Compression::ZSTD(ZstdLevel::default()) } else { Compression::UNCOMPRESSED };
    let properties = WriterProperties::builder()
        .set_compression(compression)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None);
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).map_err(damaged)?;
    let bytes = writer.write(&batch).and_then(|()| writer.into_inner()).map_err(damaged)?;
    match store.put(&checkpoint_path(state.version), bytes.into(), Put::Create).wait() {
        Err(error) if error.is(Fault::AlreadyExists) => return Ok(()),
        result => result?,
    }
    let pointer = serde_json::json!({"version": state.version, "size": actions.len()});
    store.put(POINTER, pointer.to_string().into(), Put::Replace).wait()
}

/// Our `add` has only a stub of that column, which other readers would reject.
fn without_deletion_vectors(batch: arrow::array::RecordBatch) -> Result<arrow::array::RecordBatch> {
    use arrow::array::{ArrayRef, AsArray, RecordBatch, StructArray};
    let trimmed = |(field, column): (&arrow::datatypes::FieldRef, &ArrayRef)| {
        let (fields, columns, nulls) = column.as_struct().clone().into_parts();
        let (fields, columns): (Vec<_>, Vec<_>) =
            fields.iter().cloned().zip(columns).filter(|(field, _)| field.name() != "deletionVector").unzip();
        (field.name().clone(), Arc::new(StructArray::new(fields.into(), columns, nulls)) as ArrayRef, true)
    };
    RecordBatch::try_from_iter_with_nullable(batch.schema_ref().fields().iter().zip(batch.columns()).map(trimmed))
        .map_err(damaged)
}
