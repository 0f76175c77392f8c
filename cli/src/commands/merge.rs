//! `ndlake merge`: brings one branch's changes into another.

use ndlake_core::{At, Merged, Result};

use crate::commit::{Target, report_version};
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake merge ./lake experiment
  ndlake merge ./lake main --branch experiment")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The branch, tag or version to take changes from; main~1 is the version before main's latest
    #[arg(value_name = "BRANCH")]
    source: String,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let message = self.target.message(format!("merge {}", self.source));
        match lake.merge(At::parse(&self.source), &self.target.branch, &message)? {
            Merged::UpToDate(version) => {
                context.report(&version, || format!("already up to date at version {}", version.number))
            }
            Merged::FastForward(version) => {
                context.report(&version, || format!("fast-forwarded to version {}", version.number))
            }
            merged => report_version(context, merged.version()),
        }
    }
}
