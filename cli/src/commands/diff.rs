use ndlake_core::{At, Result, TensorDiff};

use crate::context::Context;
use crate::print::{columns, count};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ndlake diff ./lake 3 5\n  ndlake diff ./lake main experiment bert/weight")]
pub struct Args {
    lake: String,
    /// A version number, tag or branch; or a group, to compare with the group NEW
    old: String,
    #[arg(default_value = "main")]
    new: String,
    /// Only this tensor or group
    name: Option<String>,
}

fn row(diff: &TensorDiff) -> [String; 3] {
    let kind = |tensor: &ndlake_core::Tensor| format!("{} {:?}", tensor.dtype(), tensor.shape());
    let (change, details) = match (&diff.old, &diff.new) {
        (Some(old), Some(new)) => {
            let a = old.spec();
            let b = new.spec();
            let notes = [
                (kind(old) != kind(new)).then(|| format!("{} -> {}", kind(old), kind(new))),
                diff.cells_changed.map(|cells| format!("{} changed", count(cells, "cell"))),
                diff.largest_difference.map(|largest| format!("by at most {largest:?}")),
                (a.layout != b.layout || a.codec != b.codec).then(|| "stored differently".to_owned()),
                (a.attributes != b.attributes || a.dims != b.dims || a.fill != b.fill && a.dtype == b.dtype)
                    .then(|| "described differently".to_owned()),
            ];
            (
                if a.shape == b.shape { "changed" } else { "reshaped" },
                notes.into_iter().flatten().collect::<Vec<_>>().join(", "),
            )
        }
        (old, new) => (if old.is_some() { "removed" } else { "added" }, old.iter().chain(new).map(kind).collect()),
    };
    [change.to_owned(), diff.name.clone(), details]
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let compare = || match lake.at(At::parse(&self.old)) {
            Ok(old) => old.diff(&lake.at(At::parse(&self.new))?, self.name.as_deref()),
            Err(error) if self.name.is_none() => lake.head()?.diff_groups(&self.old, &self.new)?.ok_or(error),
            Err(error) => Err(error),
        };
        let diffs = context.progress("comparing", None, compare)?;
        context.report(&diffs, || {
            if diffs.is_empty() { "no differences".to_owned() } else { columns(diffs.iter().map(row)) }
        })
    }
}
