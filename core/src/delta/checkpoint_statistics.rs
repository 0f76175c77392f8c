//! Statistics and partition values as structs in a checkpoint, for a table that asks for them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use ndlake_array::{Result, damaged};
use serde::Deserialize;

use super::actions::Action;
use super::live_file::{KeyValues, PARTITION_COLUMN};
use super::state::LogState;
use crate::columnar::column::{Column, columns, struct_of};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ParsedStatistics {
    num_records: Option<i64>,
    min_values: Option<KeyValues>,
    max_values: Option<KeyValues>,
    null_count: Option<KeyValues>,
    tight_bounds: Option<bool>,
}

struct ParsedPartition {
    kind: Option<String>,
}

columns! { struct ParsedStatistics {
    num_records: "numRecords", min_values: "minValues", max_values: "maxValues", null_count: "nullCount",
    tight_bounds: "tightBounds"
} }
columns! { struct ParsedPartition { kind } }

fn column_of<T: Column>(items: impl Iterator<Item = Option<T>>) -> Result<ArrayRef> {
    let items = Vec::from_iter(items);
    T::to_array(&Vec::from_iter(items.iter().map(Option::as_ref)))
}

/// `batch`, which holds `actions`, with the columns that `delta.checkpoint.writeStatsAsStruct` demands.
pub(super) fn with_parsed_columns(state: &LogState, actions: &[Action], batch: RecordBatch) -> Result<RecordBatch> {
    if !state.is_on("delta.checkpoint.writeStatsAsStruct") {
        return Ok(batch);
    }
    let Some(adds) = batch.column_by_name("add") else { return Ok(batch) };

    let statistics =
        |action: &Action| serde_json::from_str::<ParsedStatistics>(action.add.as_ref()?.stats.as_ref()?).ok();
    let partition = |action: &Action| {
        Some(ParsedPartition { kind: action.add.as_ref()?.partition_values.get(PARTITION_COLUMN).map(str::to_owned) })
    };
    let adds = adds.as_struct();
    let mut fields = Vec::from_iter(adds.column_names().into_iter().zip(adds.columns().iter().cloned()));
    if state.is_off("delta.checkpoint.writeStatsAsJson") {
        fields.retain(|(name, _)| *name != "stats");
    }
    fields.push(("partitionValues_parsed", column_of(actions.iter().map(partition))?));
    fields.push(("stats_parsed", column_of(actions.iter().map(statistics))?));
    let adds = struct_of(fields, adds.nulls().cloned())?;

    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, column)| {
        let column = if field.name() == "add" { &adds } else { column };
        (field.name(), Arc::clone(column), true)
    });
    RecordBatch::try_from_iter_with_nullable(columns).map_err(damaged)
}
