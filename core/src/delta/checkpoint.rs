//! Writing classic Delta checkpoints from the state in memory.
//!
//! A checkpoint is one Parquet file. It lists the table's settings, its live files, and its *tombstones*: the `remove`
//! actions of files that were removed lately. The *pointer* is `_last_checkpoint`, which names the newest checkpoint.

use std::collections::HashSet;
use std::ops::Range;

use arrow::array::RecordBatch;
use bytes::Bytes;
use ndlake_array::{Fault, Result, damaged};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::actions::{Action, Remove};
use super::checkpoint_statistics::with_parsed_columns;
use super::lineage;
use super::live_file::begun_at;
use super::paths::{POINTER, checkpoint_path};
use super::properties::{TOMBSTONE_RETENTION, file_retention};
use super::section::ACTIONS;
use super::state::LogState;
use super::table::DeltaTable;
use crate::columnar::column::to_batch;
use crate::columnar::compression::compress_large;
use crate::store::object::Put;

/// Whether enough log entries, or enough bytes of them, have gathered since the last checkpoint. A checkpoint's cost
/// grows with the files, so a very fragmented lake takes them less often.
pub(crate) fn is_due(state: &LogState) -> bool {
    const BYTES_PER_FILE: u64 = 100;
    const LEAST_BYTES: u64 = 64 << 10;
    let files = state.file_count() as u64;
    let is_long = state.version - state.checkpoint >= (files as i64 / 250).clamp(10, 100);
    is_long || state.bytes_since_checkpoint() >= LEAST_BYTES.max(files * BYTES_PER_FILE)
}

/// The actions of a checkpoint: the settings, then the live files, and then the tombstones.
struct Rows {
    actions: Vec<Action>,
    /// The positions of the live files among `actions`.
    live: Range<usize>,
}

impl Rows {
    fn of(state: &LogState, vacuum_cutoff: i64) -> Result<Self> {
        let none = Action::default;
        let mut actions = vec![
            Action { protocol: state.protocol.clone(), ..none() },
            Action { meta_data: state.metadata.clone(), ..none() },
        ];
        actions.extend(state.txns.values().map(|txn| Action { txn: Some(txn.clone()), ..none() }));
        actions.extend(state.domains.values().map(|domain| Action { domain_metadata: Some(domain.clone()), ..none() }));

        let first_live = actions.len();
        actions.extend(state.files().map(|file| Action { add: Some(file.add.clone()), ..none() }));
        let live = first_live..actions.len();

        // A removed file stays listed for a while, which keeps other engines' VACUUM off it.
        let retention = file_retention(state)?;
        let oldest = chrono::Utc::now().timestamp_millis() - retention.unwrap_or(TOMBSTONE_RETENTION) / 1000;
        // A vacuum has deleted the files that were removed before its cut-off, or the next one will by their names.
        let is_vacuumed = |remove: &Remove| {
            let is_ours =
                begun_at(&remove.path).is_some_and(|begun| begun < vacuum_cutoff) && remove.deletion_vector.is_none();
            retention.is_none() && is_ours && remove.deletion_timestamp < Some(vacuum_cutoff / 1000)
        };
        let tombstones = state.tombstones()?;
        let mut listed: HashSet<_> = state.files().map(|file| (&file.add.path, &file.add.deletion_vector)).collect();
        for remove in tombstones.iter().rev().filter(|remove| remove.deletion_timestamp > Some(oldest)) {
            let is_new = listed.insert((&remove.path, &remove.deletion_vector));
            if is_new && !is_vacuumed(remove) {
                actions.push(Action { remove: Some(remove.clone()), ..none() });
            }
        }
        Ok(Rows { actions, live })
    }

    /// The positions at which row groups begin, and then the end. A large checkpoint has several groups of live files,
    /// which a reader decodes in parallel, and one of tombstones, which most readers skip.
    fn group_boundaries(&self) -> Vec<usize> {
        let mut boundaries = vec![0];
        if self.actions.len() > 100 {
            let group_rows = (self.live.end / 8).max(256);
            boundaries.extend(self.live.clone().step_by(group_rows));
            boundaries.push(self.live.end);
        }
        boundaries.push(self.actions.len());
        boundaries
    }
}

/// Only one column of each action gets statistics, from which a reader tells which actions a row group has.
fn writer_options(batch: &RecordBatch) -> Result<ArrowWriterOptions> {
    let leaves = ArrowSchemaConverter::new().convert(batch.schema_ref()).map_err(damaged)?;
    let mut properties = compress_large(WriterProperties::builder(), batch, &leaves)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None);
    for field in ACTIONS {
        let column = ColumnPath::new(field.map(String::from).to_vec());
        properties = properties.set_column_statistics_enabled(column, EnabledStatistics::Chunk);
    }
    Ok(ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true))
}

/// The checkpoint's file, and the number of its actions.
fn encode(state: &LogState, vacuum_cutoff: i64) -> Result<(Bytes, usize)> {
    let rows = Rows::of(state, vacuum_cutoff)?;
    let batch = to_batch(&rows.actions.iter().collect::<Vec<_>>(), |name, _| match name {
        "domainMetadata" => !state.domains.is_empty(),
        name => name != "sidecar",
    })?;
    let batch = with_parsed_columns(state, &rows.actions, batch)?;

    let options = writer_options(&batch)?;
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).map_err(damaged)?;
    for group in rows.group_boundaries().windows(2) {
        writer.write(&batch.slice(group[0], group[1] - group[0])).map_err(damaged)?;
        writer.flush().map_err(damaged)?;
    }
    let bytes = writer.into_inner().map_err(damaged)?;
    Ok((bytes.into(), rows.actions.len()))
}

/// Checkpoints `state`, unless the log has been cleaned up behind a later one. `vacuum_cutoff` is that of the
/// state's newest commit.
pub(crate) fn write(table: &DeltaTable, state: &LogState, vacuum_cutoff: i64) -> Result<()> {
    let store = &*table.store;
    let path = checkpoint_path(state.version);
    let (bytes, size) = encode(state, vacuum_cutoff)?;
    if !lineage::may_extend(table, state, state.read_last_entry(store))? {
        return Ok(());
    }
    match store.put(&path, bytes.clone(), Put::Create).wait() {
        Err(error) if error.is(Fault::AlreadyExists) => return Ok(()),
        result => result?,
    }

    // Hadoop keeps a checksum beside each file on a disk. One of an older pointer would make it call ours corrupt.
    if !store.is_remote() {
        store.delete(vec![POINTER.replace("/_last", "/._last") + ".crc"]).wait()?;
    }
    let pointer = Bytes::from(serde_json::json!({"version": state.version, "size": size}).to_string());
    let pointer_written = store.put(POINTER, pointer.clone(), Put::Hint).wait();

    // If the lake has been replaced meanwhile, both files have gone into the wrong log.
    if lineage::is_foreign(store, state, state.read_last_entry(store))? {
        lineage::withdraw(store, POINTER, &pointer)?;
        lineage::withdraw(store, &path, &bytes)?;
        return Err(store.replaced());
    }
    pointer_written
}
