//! Writing rows as a new Delta table of one file and one commit.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use delta_kernel::actions::Metadata;
use delta_kernel::engine::arrow_conversion::TryIntoKernel;
use delta_kernel::schema::StructType;
use ndlake_core::chrono::Utc;
use ndlake_core::{Error, Result};
use serde_json::json;

use crate::parquet::write::Rows;
use crate::sink::rows::{RowSink, write_failure};

const DATA_FILE: &str = "part-0.parquet";
/// Without column mapping, a Delta table allows none of these characters in a column's name.
const NOT_IN_NAMES: &str = " ,;{}()\n\t=";

/// The nearest type that a Delta table of reader version 1 has.
fn delta_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::UInt8 => DataType::Int16,
        DataType::UInt16 => DataType::Int32,
        DataType::UInt32 | DataType::Duration(_) => DataType::Int64,
        DataType::UInt64 => DataType::Decimal128(20, 0),
        DataType::Utf8View | DataType::LargeUtf8 => DataType::Utf8,
        DataType::Timestamp(..) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        DataType::List(item) => DataType::new_list(delta_type(item.data_type()), true),
        other => other.clone(),
    }
}

fn delta_field(field: &Field) -> Field {
    let name = field.name().replace(|character| NOT_IN_NAMES.contains(character), "_");
    Field::new(name, delta_type(field.data_type()), true)
}

/// A Delta table that is being written. Its one commit is made when the rows are finished.
pub(crate) struct NewTable {
    folder: PathBuf,
    metadata: Metadata,
    rows: Rows,
}

impl NewTable {
    pub fn create(schema: &Schema, folder: &Path) -> Result<Self> {
        let schema = Schema::new(Vec::from_iter(schema.fields().iter().map(|field| delta_field(field))));
        let columns: StructType = (&schema).try_into_kernel().map_err(write_failure)?;
        let now = Utc::now().timestamp_millis();
        let metadata =
            Metadata::try_new(None, None, Arc::new(columns), Vec::new(), now, HashMap::new()).map_err(write_failure)?;
        std::fs::create_dir_all(folder.join("_delta_log")).map_err(|error| Error::io(folder, &error))?;
        let rows = Rows::create(Arc::new(schema), &folder.join(DATA_FILE))?;
        Ok(NewTable { folder: folder.to_owned(), metadata, rows })
    }
}

impl RowSink for NewTable {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.rows.write(batch)
    }

    fn finish(&mut self) -> Result<()> {
        self.rows.finish()?;
        let failed = |error| Error::io(&self.folder, &error);
        let size = self.folder.join(DATA_FILE).metadata().map_err(failed)?.len();
        let now = Utc::now().timestamp_millis();
        let actions = [
            json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}),
            json!({"metaData": self.metadata}),
            json!({"add": {"path": DATA_FILE, "partitionValues": {}, "size": size, "modificationTime": now, "dataChange": true}}),
        ];
        let first_commit = self.folder.join(format!("_delta_log/{:020}.json", 0));
        std::fs::write(first_commit, actions.map(|action| format!("{action}\n")).concat()).map_err(failed)
    }
}
