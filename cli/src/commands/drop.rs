//! `ndlake drop`: removes steps of a dimension. A *step* is one index along it, and its *label* is the value that the
//! dimension's coordinate has there, such as a date.

use ndlake_core::{Index, Result};
use ndlake_dataset::{Steps, drop_steps};

use crate::commit::Commit;
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake drop ./lake era time --labels 2025-01-03,2025-01-04
  ndlake drop ./lake era time --before 2025-01-01
  ndlake drop ./lake frames t --steps 0:10,-1
  ndlake drop ./lake / time --keep-last 30")]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The group or tensor to drop steps from; / is the root group
    name: String,
    /// The name of the dimension, such as time; a step is one index along it
    dim: String,
    /// Drop the steps at these indices and ranges, written as in NumPy
    #[arg(long, value_name = "0:10,-1", group = "which", allow_hyphen_values = true)]
    steps: Option<String>,
    /// Drop the steps with these labels, which are values of the dimension's coordinate, such as dates
    #[arg(long, value_name = "A,B", group = "which", value_delimiter = ',', allow_hyphen_values = true)]
    labels: Vec<String>,
    /// Drop the steps whose label is less than this one
    #[arg(long, value_name = "LABEL", group = "which", allow_hyphen_values = true)]
    before: Option<String>,
    /// Drop all but the last N steps
    #[arg(long, value_name = "N", group = "which")]
    keep_last: Option<u64>,
    #[command(flatten)]
    commit: Commit,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let steps = match (self.steps, self.before, self.keep_last) {
            (Some(text), ..) => Steps::At(Index::parse_all(&text)?),
            (_, Some(label), _) => Steps::Before(label),
            (.., Some(count)) => Steps::AllButLast(count),
            _ => Steps::Labelled(self.labels),
        };
        self.commit.run(context, context.open(&self.lake)?, format!("drop steps of {}", self.dim), |mut tx| {
            context.progress("dropping", None, || drop_steps(&mut tx, &self.name, &self.dim, &steps))?;
            Ok(tx)
        })
    }
}
