//! The system tables: `ndlake.tensors`, `ndlake.versions`, `ndlake.refs` and `ndlake.views`.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Int64Array, ListArray, ListBuilder, RecordBatch, StringArray, StringBuilder,
    TimestampMicrosecondArray,
};
use arrow::datatypes::Int64Type;
use datafusion::catalog::{MemTable, TableProvider};
use ndlake_core::{RefKind, Snapshot, Tensor};

use crate::error::{LakeResult, wrong_query};

pub(crate) const NAMES: [&str; 4] = ["tensors", "versions", "refs", "views"];

type NamedColumns = Vec<(&'static str, ArrayRef)>;

fn texts<T>(rows: &[T], text: impl Fn(&T) -> String) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(rows.iter().map(text)))
}

fn numbers<T>(rows: &[T], number: impl Fn(&T) -> u64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| number(row) as i64)))
}

fn lists<'a, T>(rows: &'a [T], list: impl Fn(&'a T) -> Option<&'a [u64]>) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(
        rows.iter().map(|row| list(row).map(|list| list.iter().map(|&number| Some(number as i64)))),
    ))
}

fn tensors(snapshot: &Snapshot) -> LakeResult<NamedColumns> {
    let rows = snapshot.tensors()?;
    let mut dims = ListBuilder::new(StringBuilder::new());
    dims.extend(rows.iter().map(|tensor| Some(tensor.spec().dim_names().into_iter().map(Some))));
    Ok(vec![
        ("name", texts(&rows, |tensor| tensor.name().to_owned())),
        ("dtype", texts(&rows, |tensor| tensor.dtype().to_string())),
        ("shape", lists(&rows, |tensor| Some(tensor.shape()))),
        ("dims", Arc::new(dims.finish())),
        ("layout", texts(&rows, |tensor| tensor.spec().layout.name().to_owned())),
        ("chunks", lists(&rows, |tensor| tensor.spec().layout.chunks())),
        ("stored_chunks", numbers(&rows, |tensor| tensor.chunk_count())),
        ("fill", texts(&rows, |tensor| tensor.dtype().format(&tensor.spec().fill))),
        ("attributes", texts(&rows, attributes_of)),
    ])
}

fn versions(snapshot: &Snapshot) -> LakeResult<NamedColumns> {
    let rows = snapshot.lake().versions()?;
    let times = TimestampMicrosecondArray::from_iter_values(rows.iter().map(|version| version.time.timestamp_micros()));
    Ok(vec![
        ("version", numbers(&rows, |version| version.number)),
        ("parents", lists(&rows, |version| Some(&version.parents[..]))),
        ("time", Arc::new(times.with_timezone_utc())),
        ("author", texts(&rows, |version| version.author.clone())),
        ("message", texts(&rows, |version| version.message.clone())),
        ("tensors_changed", numbers(&rows, |version| version.tensors_changed)),
        ("bytes_added", numbers(&rows, |version| version.bytes_added)),
        ("expired", Arc::new(rows.iter().map(|version| Some(version.expired)).collect::<BooleanArray>())),
    ])
}

fn refs(snapshot: &Snapshot) -> LakeResult<NamedColumns> {
    let rows = snapshot.lake().refs()?;
    let kind = |found: &ndlake_core::Ref| if found.kind == RefKind::Tag { "tag" } else { "branch" }.to_owned();
    Ok(vec![
        ("name", texts(&rows, |found| found.name.clone())),
        ("kind", texts(&rows, kind)),
        ("version", numbers(&rows, |found| found.version)),
        ("message", Arc::new(rows.iter().map(|found| found.message.clone()).collect::<StringArray>())),
    ])
}

fn views(snapshot: &Snapshot) -> LakeResult<NamedColumns> {
    let plain = ndlake_dataset::internal::views(snapshot)?.into_iter().map(|(name, statement)| (name, statement, None));
    let stored = ndlake_dataset::materialized_views(snapshot)?
        .into_iter()
        .map(|view| (view.name.clone(), view.statement(), Some(view)));
    let mut rows = Vec::from_iter(plain.chain(stored));
    rows.sort_by(|a, b| a.0.cmp(&b.0));

    let materialized = || rows.iter().map(|(.., view)| view.as_ref());
    Ok(vec![
        ("name", texts(&rows, |(name, ..)| name.clone())),
        ("statement", texts(&rows, |(_, statement, _)| statement.clone())),
        ("materialized", Arc::new(BooleanArray::from_iter(materialized().map(|view| Some(view.is_some()))))),
        (
            "stale",
            Arc::new(BooleanArray::from_iter(materialized().map(|view| Some(view.is_some_and(|view| view.is_stale))))),
        ),
        (
            "source_version",
            Arc::new(Int64Array::from_iter(materialized().map(|view| Some(view?.source_version() as i64)))),
        ),
    ])
}

/// The system table that has this name, if there is one.
pub(crate) fn table(snapshot: &Snapshot, name: &str) -> LakeResult<Option<Arc<dyn TableProvider>>> {
    let columns = match name {
        "tensors" => tensors(snapshot)?,
        "versions" => versions(snapshot)?,
        "refs" => refs(snapshot)?,
        "views" => views(snapshot)?,
        _ => return Ok(None),
    };
    let batch = RecordBatch::try_from_iter(columns).map_err(wrong_query)?;
    Ok(Some(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]]).map_err(wrong_query)?)))
}

/// A tensor's attributes as JSON, without those that ndlake and its adapters keep for themselves.
pub(crate) fn attributes_of(tensor: &Tensor) -> String {
    serde_json::Value::from(ndlake_core::without_notes(&tensor.spec().attributes)).to_string()
}
