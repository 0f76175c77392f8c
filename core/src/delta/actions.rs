//! The Delta actions that we read and write, as JSON lines and as checkpoint rows. Their names and fields are those of
//! the Delta protocol. A log *entry* is the JSON file of one Delta version, with one action on each line.

use std::sync::Arc;

use ndlake_array::{Result, damaged, fail};
use serde::{Deserialize, Serialize};

use super::text_map::TextMap;
use crate::columnar::column::columns;
use crate::random::random_uuid;

/// Each commit of ndlake writes a *commit row* to the table, with the lake's branches and a sequence number. This Delta
/// `txn` id holds the sequence number of the newest such row, so that losing that row is noticed.
pub(crate) const SEQUENCE_TXN: &str = "ndlake.sequence";
/// The Delta `txn` id that holds the highest version number, which is the other part of that row's key.
pub(crate) const LATEST_TXN: &str = "ndlake.latest";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Add {
    pub path: String,
    pub partition_values: TextMap,
    pub size: i64,
    pub modification_time: i64,
    pub data_change: bool,
    pub stats: Option<String>,
    pub tags: Option<TextMap>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_row_id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_row_commit_version: Option<i64>,
}

/// Where to find the set of a file's rows that another engine has deleted.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DeletionVector {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i32>,
    pub size_in_bytes: i32,
    pub cardinality: i64,
}

/// A `domainMetadata` action.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Domain {
    pub domain: String,
    pub configuration: String,
    pub removed: bool,
}

/// A file that holds more actions of a v2 checkpoint.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Sidecar {
    pub path: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Remove {
    pub path: String,
    pub deletion_timestamp: Option<i64>,
    pub data_change: bool,
    /// Whether `partition_values` and `size` are set. Without them Spark cannot give the change data feed.
    pub extended_file_metadata: Option<bool>,
    pub partition_values: Option<TextMap>,
    pub size: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_row_id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_row_commit_version: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Txn {
    pub app_id: String,
    pub version: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_updated: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Protocol {
    pub min_reader_version: i32,
    pub min_writer_version: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader_features: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer_features: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Format {
    pub provider: String,
    #[serde(default)]
    pub options: TextMap,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub id: String,
    pub name: Option<String>,
    pub description: Option<String>,
    pub format: Format,
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    #[serde(default)]
    pub configuration: TextMap,
    pub created_time: Option<i64>,
}

/// One line of a log entry, or one row of a checkpoint.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Action {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub txn: Option<Txn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub add: Option<Arc<Add>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remove: Option<Arc<Remove>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta_data: Option<Arc<Metadata>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain_metadata: Option<Domain>,
    #[serde(skip_serializing)]
    pub sidecar: Option<Sidecar>,
}

columns! { struct Add {
    path, partition_values: "partitionValues", size, modification_time: "modificationTime", data_change: "dataChange",
    stats, tags, deletion_vector: "deletionVector", base_row_id: "baseRowId",
    default_row_commit_version: "defaultRowCommitVersion"
} }
columns! { struct DeletionVector {
    storage_type: "storageType", path_or_inline_dv: "pathOrInlineDv", offset, size_in_bytes: "sizeInBytes", cardinality
} }
columns! { struct Domain { domain, configuration, removed } }
columns! { struct Sidecar { path } }
columns! { struct Remove {
    path, deletion_timestamp: "deletionTimestamp", data_change: "dataChange",
    extended_file_metadata: "extendedFileMetadata", partition_values: "partitionValues", size,
    deletion_vector: "deletionVector", base_row_id: "baseRowId", default_row_commit_version: "defaultRowCommitVersion"
} }
columns! { struct Txn { app_id: "appId", version, last_updated: "lastUpdated" } }
columns! { struct Protocol {
    min_reader_version: "minReaderVersion", min_writer_version: "minWriterVersion", reader_features: "readerFeatures",
    writer_features: "writerFeatures"
} }
columns! { struct Format { provider, options } }
columns! { struct Metadata {
    id, name, description, format, schema_string: "schemaString", partition_columns: "partitionColumns", configuration,
    created_time: "createdTime"
} }
columns! { struct Action {
    txn, add, remove, meta_data: "metaData", protocol, domain_metadata: "domainMetadata", sidecar
} }

/// What an entry's `commitInfo` says.
pub(crate) struct CommitFacts<'a> {
    pub operation: &'a str,
    /// Milliseconds; `None` unless the table has in-commit timestamps.
    pub in_commit_time: Option<i64>,
    /// Whether every row keeps its row id; `None` without row tracking.
    pub keeps_row_ids: Option<bool>,
}

/// Encodes a log entry. Its `commitInfo` carries a random id, so no two entries are ever equal.
pub(crate) fn to_entry(facts: &CommitFacts<'_>, actions: &[Action]) -> Result<Vec<u8>> {
    let mut info = serde_json::json!({"commitInfo": {
        "timestamp": chrono::Utc::now().timestamp_millis(),
        "operation": facts.operation,
        "operationParameters": {},
        "engineInfo": concat!("ndlake/", env!("CARGO_PKG_VERSION")),
        "ndlakeActions": actions.len(),
        "txnId": random_uuid(),
    }});
    if let Some(time) = facts.in_commit_time {
        info["commitInfo"]["inCommitTimestamp"] = time.into();
    }
    if let Some(keeps) = facts.keeps_row_ids {
        info["commitInfo"]["tags"] = serde_json::json!({"delta.rowTracking.preserved": keeps.to_string()});
    }

    let mut entry = format!("{info}\n").into_bytes();
    for action in actions {
        serde_json::to_writer(&mut entry, action).map_err(damaged)?;
        entry.push(b'\n');
    }
    Ok(entry)
}

/// The first line of an entry of ours.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FirstLine {
    commit_info: CommitInfo,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CommitInfo {
    engine_info: String,
    /// The number of lines that follow this one.
    ndlake_actions: Option<usize>,
}

/// Decodes a log entry, and refuses one of ours that is cut short. A line of an unknown kind gives an empty action.
pub(crate) fn from_entry(entry: &[u8]) -> Result<Vec<Action>> {
    let actions: Vec<Action> =
        serde_json::Deserializer::from_slice(entry).into_iter().collect::<Result<_, _>>().map_err(damaged)?;
    let Some(last) = actions.last() else { fail!(Damaged, "the log entry is empty") };
    let is_whole = match serde_json::Deserializer::from_slice(entry).into_iter().next() {
        Some(Ok(FirstLine { commit_info: CommitInfo { ndlake_actions: Some(count), .. } })) => actions.len() > count,
        // An entry of ours without the count ends in a `remove`, or in the `txn` of the highest version.
        Some(Ok(FirstLine { commit_info })) if commit_info.engine_info.starts_with("ndlake/") => {
            last.remove.is_some() || last.txn.as_ref().is_some_and(|txn| txn.app_id == LATEST_TXN)
        }
        _ => true,
    };
    if !is_whole {
        fail!(Damaged, "the log entry has lost its last lines");
    }
    Ok(actions)
}

/// The in-commit timestamp of an entry, which stands in its first line.
pub(crate) fn commit_time(entry: &[u8]) -> Option<i64> {
    let first: serde_json::Value = serde_json::Deserializer::from_slice(entry).into_iter().next()?.ok()?;
    first["commitInfo"]["inCommitTimestamp"].as_i64()
}
