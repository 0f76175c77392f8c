//! `ndlake diff`: lists the tensors that differ between two versions, or between two groups.

use ndlake_core::{At, Result, Tensor, TensorDiff};

use crate::context::Context;
use crate::print::{columns, count};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake diff ./lake 3 5
  ndlake diff ./lake main experiment bert/weight")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The version to compare from: a number, tag or branch; main~1 is the version before main's latest.
    /// To compare two groups of the latest version instead, give their names as OLD and NEW
    old: String,
    /// The version to compare to, written like OLD; or the second group
    #[arg(default_value = "main")]
    new: String,
    /// Compare only this tensor or group
    name: Option<String>,
}

fn dtype_and_shape(tensor: &Tensor) -> String {
    format!("{} {:?}", tensor.dtype(), tensor.shape())
}

/// Describes how a tensor that exists on both sides differs.
fn details(diff: &TensorDiff, old: &Tensor, new: &Tensor) -> String {
    let mut notes = Vec::new();
    if dtype_and_shape(old) != dtype_and_shape(new) {
        notes.push(format!("{} -> {}", dtype_and_shape(old), dtype_and_shape(new)));
    }
    if let Some(cells) = diff.cells_changed {
        notes.push(format!("{} changed", count(cells, "cell")));
    }
    if let Some(largest) = diff.largest_difference {
        let unit = if ndlake_dataset::Coding::of(new.spec()).is_scaled() { " in packed units" } else { "" };
        notes.push(format!("by at most {largest:?}{unit}"));
    }

    let old = old.spec();
    let new = new.spec();
    if old.layout != new.layout || old.codec != new.codec {
        notes.push("stored differently".to_owned());
    }
    // Fill values are bytes, which can be compared only within one dtype.
    let fill_differs = old.dtype == new.dtype && old.fill != new.fill;
    if old.attributes != new.attributes || old.dims != new.dims || fill_differs {
        notes.push("described differently".to_owned());
    }
    notes.join(", ")
}

/// One line of the report: the kind of change, the tensor's name, and the details.
fn row(diff: &TensorDiff) -> [String; 3] {
    let (change, details) = match (&diff.old, &diff.new) {
        (Some(old), Some(new)) if old.shape() == new.shape() => ("changed", details(diff, old, new)),
        (Some(old), Some(new)) => ("reshaped", details(diff, old, new)),
        (Some(old), None) => ("removed", dtype_and_shape(old)),
        (None, new) => ("added", new.as_ref().map(dtype_and_shape).unwrap_or_default()),
    };
    [change.to_owned(), diff.name.clone(), details]
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let compare = || match lake.at(At::parse(&self.old)) {
            Ok(old) => old.diff(&lake.at(At::parse(&self.new))?, self.name.as_deref()),
            // OLD is no version, so OLD and NEW may be groups.
            Err(error) if self.name.is_none() => lake.head()?.diff_groups(&self.old, &self.new)?.ok_or(error),
            Err(error) => Err(error),
        };
        let diffs = context.progress("comparing", None, compare)?;
        context.report(&diffs, || {
            if diffs.is_empty() { "no differences".to_owned() } else { columns(diffs.iter().map(row)) }
        })
    }
}
