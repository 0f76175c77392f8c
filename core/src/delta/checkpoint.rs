//! Classic Delta checkpoints, written from the state in memory.

use std::collections::HashSet;

use bytes::Bytes;
use ndlake_array::{Fault, Result, damaged};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::actions::Action;
use super::checkpoint_statistics::with_parsed_columns;
use super::last_entry::LastEntry;
use super::lineage;
use super::paths::{POINTER, checkpoint_path};
use super::properties::{TOMBSTONE_RETENTION, file_retention};
use super::section::ACTIONS;
use super::state::LogState;
use super::table::DeltaTable;
use crate::columnar::column::to_batch;
use crate::columnar::compression::compress_large;
use crate::store::object::Put;

/// Whether enough entries have gathered. A checkpoint's cost grows with the files, so a very
/// fragmented lake takes them less often.
pub(crate) fn is_due(state: &LogState) -> bool {
    state.version - state.checkpoint >= (state.file_count() as i64 / 250).clamp(10, 100)
}

/// The checkpoint's file, and the number of its actions.
fn encode(state: &LogState) -> Result<(Bytes, usize)> {
    let none = Action::default;
    let mut actions = vec![
        Action { protocol: state.protocol.clone(), ..none() },
        Action { meta_data: state.metadata.clone(), ..none() },
    ];
    actions.extend(state.txns.values().map(|txn| Action { txn: Some(txn.clone()), ..none() }));
    actions.extend(state.domains.values().map(|domain| Action { domain_metadata: Some(domain.clone()), ..none() }));
    let settings = actions.len();
    actions.extend(state.files().map(|file| Action { add: Some(file.add.clone()), ..none() }));
    let mut listed: HashSet<_> = state.files().map(|file| (&file.add.path, &file.add.deletion_vector)).collect();
    // A removed file stays listed for a while, which keeps other engines' VACUUM off it.
    let oldest = chrono::Utc::now().timestamp_millis() - file_retention(state)?.unwrap_or(TOMBSTONE_RETENTION) / 1000;
    let live = actions.len();
    let tombstones = state.tombstones()?;
    let tombstones = tombstones.iter().rev().filter(|remove| {
        remove.deletion_timestamp > Some(oldest) && listed.insert((&remove.path, &remove.deletion_vector))
    });
    actions.extend(tombstones.map(|remove| Action { remove: Some(remove.clone()), ..none() }));

    let batch = to_batch(&actions.iter().collect::<Vec<_>>(), |name, _| match name {
        "domainMetadata" => !state.domains.is_empty(),
        name => name != "sidecar",
    })?;
    let batch = with_parsed_columns(state, &actions, batch)?;
    let leaves = ArrowSchemaConverter::new().convert(batch.schema_ref()).map_err(damaged)?;
    let properties = compress_large(WriterProperties::builder(), &batch, &leaves)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None);
    let counted = ACTIONS.map(|field| ColumnPath::new(field.map(String::from).to_vec()));
    let properties = counted.into_iter().fold(properties, |properties, field| {
        properties.set_column_statistics_enabled(field, EnabledStatistics::Chunk)
    });
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).map_err(damaged)?;
    let mut cuts = vec![0, actions.len()];
    if actions.len() > 100 {
        cuts.splice(1..1, (settings..live).step_by((live / 8).max(256)).chain([live]));
    }
    for cut in cuts.windows(2) {
        writer.write(&batch.slice(cut[0], cut[1] - cut[0])).and_then(|()| writer.flush()).map_err(damaged)?;
    }
    Ok((writer.into_inner().map_err(damaged)?.into(), actions.len()))
}

/// Checkpoints `state`, unless the log has been cleaned up behind a later one.
pub(crate) fn write(table: &DeltaTable, state: &LogState) -> Result<()> {
    let store = &*table.store;
    let path = checkpoint_path(state.version);
    let (bytes, size) = encode(state)?;
    if !lineage::may_extend(table, state, LastEntry::read(store, state))? {
        return Ok(());
    }
    match store.put(&path, bytes.clone(), Put::Create).wait() {
        Err(error) if error.is(Fault::AlreadyExists) => return Ok(()),
        result => result?,
    }
    // Hadoop keeps a checksum beside each file on a disk, and would call ours corrupt.
    if !store.is_remote() {
        store.delete(vec![POINTER.replace("/_last", "/._last") + ".crc"]).wait()?;
    }
    let pointer = Bytes::from(serde_json::json!({"version": state.version, "size": size}).to_string());
    let pointed = store.put(POINTER, pointer.clone(), Put::Hint).wait();
    if lineage::is_foreign(store, state, LastEntry::read(store, state))? {
        lineage::withdraw(store, POINTER, &pointer)?;
        lineage::withdraw(store, &path, &bytes)?;
        return Err(store.replaced());
    }
    pointed
}
