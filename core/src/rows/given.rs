//! Data rows that another engine gives us as Arrow batches.
//!
//! A row's chain is the rows that it takes to decode it: a whole row, then each delta in turn.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::datatypes::Schema;
use ndlake_array::{Result, damaged, fail};

use super::data_file::payloads_of;
use super::locate::missing_row;
use super::row::{Row, RowHeader};
use super::schema::{fields_of, payload_field};
use crate::chunk::page::PageColumn;
use crate::chunk::spec::TensorSpec;
use crate::columnar::column::from_batch;
use crate::delta::engine::{Engine, Select, among};
use crate::delta::live_file::FileKind;
use crate::history::entry::{ChunkEntry, RowId};
use crate::history::ids::TensorId;

pub(crate) fn header_columns() -> Vec<String> {
    fields_of::<RowHeader>().iter().map(|field| field.name().clone()).collect()
}

/// The columns of a data row.
pub fn data_schema() -> Schema {
    let payload = PageColumn::ALL.map(|column| Arc::new(payload_field(column)));
    Schema::new([&fields_of::<RowHeader>()[..], &payload].concat())
}

pub(crate) fn data_columns() -> Vec<String> {
    data_schema().fields().iter().map(|field| field.name().clone()).collect()
}

/// A condition that holds for the rows of a tensor that have one of these slots and were made by one of these writes.
pub(crate) fn rows_condition(
    tensor_id: TensorId,
    spec: &TensorSpec,
    slots: Option<&[i64]>,
    rows: impl IntoIterator<Item = RowId>,
) -> String {
    let kind = FileKind::of(&spec.layout).name();
    let writes = among("write_id", rows.into_iter().map(|row| row.write_id));
    let slots = slots.map_or("true".to_owned(), |slots| among("slot", slots.iter().copied()));
    format!("kind = '{kind}' AND tensor_id = {} AND {slots} AND {writes}", tensor_id.0)
}

/// The rows of `batches` that are `wanted`, each checked against its checksum.
pub(crate) fn verified_rows(
    batches: &[RecordBatch],
    wanted: impl Fn(RowId) -> bool,
) -> Result<HashMap<RowId, Arc<Row>>> {
    let mut rows = HashMap::new();
    for batch in batches {
        let is_wanted: BooleanArray = from_batch(batch.clone())?.into_iter().map(|id| Some(wanted(id))).collect();
        let batch = arrow::compute::filter_record_batch(batch, &is_wanted).map_err(damaged)?;
        for (header, payload) in from_batch::<RowHeader>(batch.clone())?.iter().zip(payloads_of(batch)?) {
            rows.insert(header.id(), Row::verified(header, payload)?);
        }
    }
    Ok(rows)
}

/// Refuses a link, whose cells no engine has.
pub(crate) fn check_not_linked(header: &RowHeader) -> Result<()> {
    if header.codec.is_link() {
        fail!(
            Unsupported,
            "the chunk at {:?} is linked, so its cells are in a file outside the table; have compaction materialize the links",
            header.origin
        );
    }
    Ok(())
}

/// The chain of the row `id`, from among `rows`.
pub(crate) fn chain_of(id: RowId, rows: &HashMap<RowId, Arc<Row>>) -> Result<Vec<Arc<Row>>> {
    let Some(own) = rows.get(&id) else { return missing_row() };
    check_not_linked(&own.header)?;

    let mut chain: Vec<Arc<Row>> = Vec::new();
    for id in own.header.chain.iter().chain([&id]) {
        let Some(row) = rows.get(id) else {
            fail!(Damaged, "a row of its chain is missing; it was deleted, or compacted after the read was planned")
        };
        // A delta on another base than its own would decode, and give wrong cells.
        if !row.header.chain.iter().copied().eq(chain.iter().map(|base| base.header.id())) {
            fail!(Damaged, "the rows of its chain do not fit together; they may be from before and after a compaction");
        }
        chain.push(row.clone());
    }
    Ok(chain)
}

/// The chain of each of a tensor's `entries`. It takes one query for their own rows, and one for any bases.
pub(crate) fn chains(
    engine: &dyn Engine,
    tensor_id: TensorId,
    spec: &TensorSpec,
    entries: &[&ChunkEntry],
) -> Result<Vec<Vec<Arc<Row>>>> {
    let slots = Vec::from_iter(entries.iter().map(|entry| entry.slot(spec)));
    let fetch = |ids: HashSet<RowId>| {
        let condition = rows_condition(tensor_id, spec, Some(&slots), ids.iter().copied());
        verified_rows(&engine.select(&Select::new(data_columns(), condition))?, |id| ids.contains(&id))
    };

    let mut rows = fetch(entries.iter().map(|entry| entry.row).collect())?;
    let bases: HashSet<RowId> = rows.values().flat_map(|row| row.header.chain.iter().copied()).collect();
    if !bases.is_empty() {
        rows.extend(fetch(bases)?);
    }
    let chain = |entry: &&ChunkEntry| {
        chain_of(entry.row, &rows).map_err(|error| error.about(format_args!("chunk {}", entry.region())))
    };
    entries.iter().map(chain).collect()
}
