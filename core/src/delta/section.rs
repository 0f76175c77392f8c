//! Reading the Parquet files of a Delta checkpoint, one *section* at a time.
//!
//! A section is a row group. Its statistics tell which kinds of actions it has, so that a reader decodes only their
//! columns, and can put off the *tombstones*: the `remove` actions of files that were removed lately.

use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use ndlake_array::Result;
use parquet::file::metadata::RowGroupMetaData;

use super::actions::Action;
use super::live_file::Statistics;
use crate::columnar::column::field_values;
use crate::columnar::column::from_batch;
use crate::columnar::parquet_file::ParquetFile;

/// Each action, with a field that it always has. A row group in which that is null lacks the action.
pub(super) const ACTIONS: [[&str; 2]; 7] = [
    ["txn", "appId"],
    ["add", "path"],
    ["remove", "path"],
    ["metaData", "id"],
    ["protocol", "minReaderVersion"],
    ["domainMetadata", "domain"],
    ["sidecar", "path"],
];

/// A row group of a checkpoint. Our own large checkpoints have one for the tombstones, and several for the live files,
/// which threads decode in parallel.
#[derive(Clone)]
pub(crate) struct Section {
    path: String,
    file: ParquetFile,
    group: usize,
    /// The names of the actions that the row group may have.
    actions: Vec<&'static str>,
}

impl Section {
    /// The sections of one file, except those without any action that we know.
    pub fn all(path: String, bytes: Bytes) -> Result<Vec<Section>> {
        let file = ParquetFile::in_memory(bytes).map_err(|error| error.about(&path))?;
        let mut sections = Vec::new();
        for (group, metadata) in file.metadata().row_groups().iter().enumerate() {
            let actions = actions_in(metadata);
            if !actions.is_empty() {
                sections.push(Section { path: path.clone(), file: file.clone(), group, actions });
            }
        }
        Ok(sections)
    }

    pub fn has_only_tombstones(&self) -> bool {
        self.actions == ["remove"]
    }

    pub fn may_have_sidecars(&self) -> bool {
        self.actions.contains(&"sidecar")
    }

    pub fn actions(&self) -> Result<Vec<Action>> {
        let wanted = |path: &[String]| match path {
            [action, field, ..] => self.actions.contains(&action.as_str()) && field != "partitionValues_parsed",
            _ => false,
        };
        let mut actions = Vec::new();
        let read = self.file.read(Some(self.group), None, wanted, 1 << 14, |batch| {
            actions.extend(decode_actions(batch)?);
            Ok(())
        });
        read.map_err(|error| error.about(&self.path))?;
        Ok(actions)
    }
}

/// The names of the actions that a row group may have, going by its counts of nulls.
fn actions_in(group: &RowGroupMetaData) -> Vec<&'static str> {
    let may_have = |field: &&[&str; 2]| {
        let column = group.columns().iter().find(|column| column.column_path().parts() == **field);
        column.is_some_and(|column| {
            let nulls = column.statistics().and_then(|stats| stats.null_count_opt());
            nulls != Some(group.num_rows() as u64)
        })
    };
    ACTIONS.iter().filter(may_have).map(|field| field[0]).collect()
}

/// Decodes the rows of a checkpoint. Spark may keep a file's statistics only as a struct, which this turns into JSON.
fn decode_actions(batch: RecordBatch) -> Result<Vec<Action>> {
    let parsed = batch.column_by_name("add").and_then(|add| field_values::<Statistics>(add, "stats_parsed").ok());
    let mut actions: Vec<Action> = from_batch(batch)?;
    for (action, parsed) in actions.iter_mut().zip(parsed.unwrap_or_default()) {
        if let (Some(add), Some(parsed)) = (action.add.as_mut().filter(|add| add.stats.is_none()), parsed) {
            Arc::make_mut(add).stats = serde_json::to_string(&parsed).ok();
        }
    }
    Ok(actions)
}

impl std::fmt::Debug for Section {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "row group {} of {}", self.group, self.path)
    }
}
