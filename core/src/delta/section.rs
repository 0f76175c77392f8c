//! Reading a classic Delta checkpoint.

use bytes::Bytes;
use ndlake_array::Result;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;

use super::actions::Action;
use crate::columnar::column::from_batch;
use crate::columnar::parquet_file::ParquetFile;

/// Each action, with a field that it always has. A row group in which that is null lacks the action.
pub(super) const ACTIONS: [[&str; 2]; 5] =
    [["txn", "appId"], ["add", "path"], ["remove", "path"], ["metaData", "id"], ["protocol", "minReaderVersion"]];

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
                    column.statistics().and_then(Statistics::null_count_opt) != Some(metadata.num_rows() as u64)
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

    pub fn actions(&self) -> Result<Vec<Action>> {
        // Spark adds typed copies of the statistics, which we do not need.
        let wanted = |path: &[String]| matches!(path, [action, field, ..] if self.actions.contains(&action.as_str()) && !field.ends_with("_parsed"));
        let mut actions = Vec::new();
        let read = self
            .file
            .read(Some(self.group), None, wanted, 1 << 14, |batch| from_batch(batch).map(|rows| actions.extend(rows)));
        read.map(|()| actions).map_err(|error| error.about(&self.path))
    }
}

impl std::fmt::Debug for Section {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "row group {} of {}", self.group, self.path)
    }
}
