//! Reading the Parquet files of a Delta checkpoint.

use crate::columnar::column::field_values;
use crate::delta::live_file::Statistics;
use arrow::array::RecordBatch;
use bytes::Bytes;
use ndlake_array::Result;
use parquet::file::metadata::RowGroupMetaData;
use std::sync::Arc;

use super::actions::Action;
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

/// A row group of a checkpoint. Ours keep tombstones apart, and share the files out among threads.
#[derive(Clone)]
pub(crate) struct Section {
    path: String,
    file: ParquetFile,
    group: usize,
    actions: Vec<&'static str>,
}

impl Section {
    pub fn all(path: String, bytes: Bytes) -> Result<Vec<Section>> {
        let file = ParquetFile::in_memory(bytes).map_err(|error| error.about(&path))?;
        let section = |(group, metadata): (usize, &RowGroupMetaData)| {
            let may_have = |field: &&[&str; 2]| {
                let column = metadata.columns().iter().find(|column| column.column_path().parts() == **field);
                column.is_some_and(|column| {
                    column.statistics().and_then(|stats| stats.null_count_opt()) != Some(metadata.num_rows() as u64)
                })
            };
            Section {
                path: path.clone(),
                file: file.clone(),
                group,
                actions: ACTIONS.iter().filter(may_have).map(|field| field[0]).collect(),
            }
        };
        Ok(file
            .metadata()
            .row_groups()
            .iter()
            .enumerate()
            .map(section)
            .filter(|section| !section.actions.is_empty())
            .collect())
    }

    pub fn has_only_tombstones(&self) -> bool {
        self.actions == ["remove"]
    }

    pub fn may_have_sidecars(&self) -> bool {
        self.actions.contains(&"sidecar")
    }

    pub fn actions(&self) -> Result<Vec<Action>> {
        let wanted = |path: &[String]| matches!(path, [action, field, ..] if self.actions.contains(&action.as_str()) && field != "partitionValues_parsed");
        let mut actions = Vec::new();
        let read = self.file.read(Some(self.group), None, wanted, 1 << 14, |batch| {
            with_statistics(batch).map(|rows| actions.extend(rows))
        });
        read.map(|()| actions).map_err(|error| error.about(&self.path))
    }
}

/// Spark may keep a file's statistics only as a struct.
fn with_statistics(batch: RecordBatch) -> Result<Vec<Action>> {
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
