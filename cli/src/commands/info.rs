//! `ndlake info`: describes a lake, a group or a tensor.

use std::collections::BTreeSet;

use ndlake_core::{Layout, Result, Snapshot, Tensor, TensorUsage};
use ndlake_dataset::{MaterializedView, materialized_views};
use serde_json::{Value, json};

use crate::args::When;
use crate::context::Context;
use crate::print::{columns, count, list, size};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake info ./lake
  ndlake info ./lake temps --version 3")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The tensor or group to describe [default: the whole lake]
    name: Option<String>,
    #[command(flatten)]
    when: When,
}

/// Lays out keys and values in two columns, and leaves out the rows whose value is empty.
fn table(rows: Vec<(&str, String)>) -> String {
    columns(rows.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| [key.to_owned(), value]))
}

/// Adds up one field of the tensors' usages.
fn total(usages: &[TensorUsage], field: fn(&TensorUsage) -> u64) -> u64 {
    usages.iter().map(field).fold(0, u64::saturating_add)
}

fn usages(snapshot: &Snapshot, group: &str) -> Result<Vec<TensorUsage>> {
    Ok(snapshot.usages(group)?.into_iter().map(|(_, usage)| usage).collect())
}

/// Compares the stored bytes with the bytes of the cells that they stand for.
fn ratio(stored: u64, logical: u64) -> String {
    format!("{} for {} of cells ({:.1}%)", size(stored), size(logical), 100.0 * stored as f64 / logical.max(1) as f64)
}

/// The materialized views that have the tensor `name`, or tensors in the group `name`.
fn views_within(snapshot: &Snapshot, name: &str) -> Result<Vec<MaterializedView>> {
    if !snapshot.lake().features()?.has_views() {
        return Ok(Vec::new());
    }
    let mut views = materialized_views(snapshot)?;
    views.retain(|view| view.variables.iter().any(|variable| ndlake_core::is_within(variable, name)));
    Ok(views)
}

fn view_reports(views: &[MaterializedView]) -> Value {
    let report = |view: &MaterializedView| json!({"name": view.name, "sql": view.statement(), "stale": view.is_stale, "source_version": view.source_version()});
    views.iter().map(report).collect()
}

fn view_rows(views: &[MaterializedView]) -> Vec<(&'static str, String)> {
    let row = |view: &MaterializedView| {
        let state = if view.is_stale { "stale" } else { "up to date" };
        ("view", format!("{}, {state}, from version {}", view.name, view.source_version()))
    };
    views.iter().map(row).collect()
}

fn describe_tensor(context: &Context, snapshot: &Snapshot, tensor: &Tensor) -> Result<()> {
    let spec = tensor.spec();
    let usage = tensor.usage()?;
    let mut report = json!(tensor);
    report["usage"] = json!(usage);
    let views = if spec.derived.is_some() { views_within(snapshot, tensor.name())? } else { Vec::new() };
    report["views"] = view_reports(&views);

    let grid = match &spec.layout {
        Layout::Csf(order) => format!("axis order {order:?}"),
        layout => format!(
            "{} of {:?}",
            if layout.is_sparse() { "blocks" } else { "chunks" },
            layout.chunks().unwrap_or_default()
        ),
    };
    context.report(&report, || {
        let cells = count(usage.stored_cells, "cell");
        let rows = count(usage.chunks, "row");
        let files = count(usage.files, "file");
        let attributes = if spec.attributes.is_empty() {
            String::new()
        } else {
            json!(ndlake_core::without_notes(&spec.attributes)).to_string()
        };
        let mut lines = vec![
            ("tensor", format!("{} at version {}", tensor.name(), tensor.version())),
            ("dtype", spec.dtype.to_string()),
            ("shape", format!("{:?}", spec.shape)),
            ("dims", list(&spec.dims)),
            ("fill", spec.dtype.format(&spec.fill)),
            ("layout", format!("{}, {grid}, codec {}", spec.layout.name(), spec.codec.name())),
            ("tolerance", spec.tolerance.map(|tolerance| tolerance.to_string()).unwrap_or_default()),
            ("chosen as", spec.layout_reason.clone().unwrap_or_default()),
            ("stored", format!("{cells} in {rows}, in {files}")),
            ("linked", if usage.linked_chunks > 0 { count(usage.linked_chunks, "chunk") } else { String::new() }),
            ("size", ratio(usage.stored_bytes, usage.logical_bytes)),
            ("chains", format!("at most {}, {:.1} on average", count(usage.max_chain, "delta"), usage.mean_chain)),
            ("attributes", attributes),
        ];
        lines.extend(view_rows(&views));
        lines.extend(views.iter().map(|view| ("query", view.statement())));
        table(lines)
    })
}

fn describe_group(context: &Context, snapshot: &Snapshot, group: &str, tensors: &[Tensor]) -> Result<()> {
    let usages = usages(snapshot, group)?;
    let stored = total(&usages, |usage| usage.stored_bytes);
    let logical = total(&usages, |usage| usage.logical_bytes);
    let dims = tensors.iter().flat_map(|tensor| tensor.spec().dims.iter().zip(tensor.shape()));
    let dims = Vec::from_iter(BTreeSet::from_iter(dims));
    let version = snapshot.version().number;
    let attributes = json!(ndlake_core::without_notes(&snapshot.group_attributes(group)?));
    let views = views_within(snapshot, group)?;

    let report = json!({
        "group": group, "version": version, "dims": dims, "tensors": tensors, "attributes": attributes,
        "stored_bytes": stored, "logical_bytes": logical, "views": view_reports(&views),
    });
    context.report(&report, || {
        let mut rows = vec![
            ("group", format!("{group} at version {version}")),
            ("dims", Vec::from_iter(dims.iter().map(|(dim, len)| format!("{dim} {len}"))).join(", ")),
            ("size", ratio(stored, logical)),
            ("attributes", if attributes == json!({}) { String::new() } else { attributes.to_string() }),
        ];
        for tensor in tensors {
            rows.push(("tensor", format!("{} {} {:?}", tensor.name(), tensor.dtype(), tensor.shape())));
        }
        rows.extend(view_rows(&views));
        table(rows)
    })
}

fn describe_lake(context: &Context, snapshot: &Snapshot) -> Result<()> {
    let lake = snapshot.lake();
    let tensors = usages(snapshot, "")?;
    let usage = lake.usage()?;
    let versions = lake.count_versions()?;
    let refs = lake.refs()?;
    let stored = total(&tensors, |tensor| tensor.stored_bytes);
    let logical = total(&tensors, |tensor| tensor.logical_bytes);
    let expired = versions.expired;
    let max_chain = tensors.iter().map(|tensor| tensor.max_chain).max().unwrap_or(0);
    let advice = usage.advice(&tensors);
    let features = lake.features()?;
    let views = views_within(snapshot, "")?;

    let report = json!({
        "features": features,
        "location": lake.location(),
        "version": snapshot.version().number,
        "versions": versions.all,
        "expired": expired,
        "refs": refs,
        "tensors": tensors.len(),
        "stored_bytes": stored,
        "logical_bytes": logical,
        "max_chain": max_chain,
        "usage": usage,
        "advice": advice,
        "views": view_reports(&views),
    });
    context.report(&report, || {
        let history = format!("{}, {expired} expired; {}", count(versions.all, "version"), count(refs.len(), "ref"));
        let data_files = count(usage.data_files, "file");
        let used_features = if features.used.is_empty() { "none".to_owned() } else { features.used.join(", ") };
        let mut rows = vec![
            ("lake", lake.location().to_owned()),
            ("history", history),
            ("data", format!("{} in {data_files}, {} of them small", size(usage.data_bytes), usage.fragments)),
            ("metadata", format!("{} in {}", size(usage.metadata_bytes), count(usage.metadata_files, "file"))),
            ("version", format!("{}, with {}", snapshot.version().number, count(tensors.len(), "tensor"))),
            ("size", ratio(stored, logical)),
            ("chains", format!("at most {}", count(max_chain, "delta"))),
            ("features", used_features),
            ("upgrade adds", features.available.join(", ")),
            ("Delta features", features.delta.join(", ")),
            ("compaction", advice.map_or("not needed".to_owned(), |reason| format!("would pay: {reason}"))),
        ];
        rows.extend(view_rows(&views));
        table(rows)
    })
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let snapshot = self.when.open(context, &self.lake)?;
        let Some(name) = &self.name else { return describe_lake(context, &snapshot) };
        let tensor_error = match snapshot.tensor(name) {
            Ok(tensor) => return describe_tensor(context, &snapshot, &tensor),
            Err(error) => error,
        };

        // No tensor has this name, so it may be a group.
        let group = name.trim_matches('/');
        let tensors = snapshot.tensors_of(group)?;
        if tensors.is_empty() && snapshot.group_attributes(group)?.is_empty() {
            return Err(tensor_error);
        }
        describe_group(context, &snapshot, group, &tensors)
    }
}
