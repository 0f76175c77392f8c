//! What another Delta engine sees of a lake, and does to it. Nothing here uses ndlake's own code.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use delta_kernel::Snapshot;
use delta_kernel::scan::state::ScanFile;
use delta_kernel_engine::DefaultEngineBuilder;
use object_store::PutPayload;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::json;

use crate::store::TestStore;

/// The version of the Delta log, and the paths of its live files.
fn live_files(store: &TestStore) -> (u64, Vec<String>) {
    let engine = DefaultEngineBuilder::new(store.inner.clone()).build();
    let snapshot = Snapshot::builder_for("memory:///").build(&engine).unwrap();
    let version = snapshot.version();
    let scan = snapshot.scan_builder().build().unwrap();
    let mut paths = Vec::new();
    for files in scan.scan_metadata(&engine).unwrap() {
        let add = |paths: &mut Vec<String>, file: ScanFile| paths.push(file.path);
        paths = files.unwrap().visit_scan_files(paths, add).unwrap();
    }
    paths.sort();
    (version, paths)
}

fn rows_of(store: &TestStore, path: &str) -> Vec<RecordBatch> {
    let file = PutPayload::from(store.get(path)).as_ref()[0].clone();
    ParquetRecordBatchReaderBuilder::try_new(file).unwrap().build().unwrap().map(Result::unwrap).collect()
}

fn kind_of(path: &str) -> &str {
    path.split(['=', '/']).nth(1).unwrap()
}

/// The keys of the stored chunks, and those of the pages of catalogs and chunk maps.
pub fn stored_parts(store: &TestStore) -> BTreeSet<[i64; 4]> {
    let mut keys = BTreeSet::new();
    for path in live_files(store).1 {
        for rows in rows_of(store, &path) {
            let has = |column: &str, row: usize| rows.column_by_name(column).is_some_and(|found| found.is_valid(row));
            let is_part = |&row: &usize| kind_of(&path) != "meta" || has("catalog", row) || has("chunk_map", row);
            let columns =
                ["tensor_id", "slot", "write_id", "ordinal"].map(|name| rows[name].as_primitive::<Int64Type>());
            keys.extend((0..rows.num_rows()).filter(is_part).map(|row| columns.map(|column| column.value(row))));
        }
    }
    keys
}

/// Merges the live files that pass `is_chosen`, as `OPTIMIZE` does. The new files have no index and no bounds.
pub fn optimize(store: &TestStore, mut is_chosen: impl FnMut() -> bool) {
    let (version, paths) = live_files(store);
    let now = chrono::Utc::now().timestamp_millis();
    let mut actions = vec![json!({"commitInfo": {"timestamp": now, "operation": "OPTIMIZE"}})];
    let mut bins = BTreeMap::<_, Vec<RecordBatch>>::new();
    for path in paths.iter().filter(|_| is_chosen()) {
        actions.push(json!({"remove": {"path": path, "deletionTimestamp": now, "dataChange": false}}));
        for rows in rows_of(store, path) {
            bins.entry((kind_of(path), rows.schema().fields().clone())).or_default().push(rows);
        }
    }

    for (index, ((kind, _), batches)) in bins.into_iter().enumerate() {
        let mut writer = ArrowWriter::try_new(Vec::new(), batches[0].schema(), None).unwrap();
        batches.iter().for_each(|rows| writer.write(rows).unwrap());
        let file = writer.into_inner().unwrap();
        let path = format!("kind={kind}/part-{version}-{index}.parquet");
        store.put(&path, &file);

        let stats = json!({"numRecords": batches.iter().map(RecordBatch::num_rows).sum::<usize>()});
        actions.push(json!({"add": {
            "path": path, "partitionValues": {"kind": kind}, "size": file.len(), "modificationTime": now,
            "dataChange": false, "stats": stats.to_string(),
        }}));
    }
    let entry = Vec::from_iter(actions.iter().map(ToString::to_string)).join("\n");
    store.put(&format!("_delta_log/{:020}.json", version + 1), entry.as_bytes());
}
