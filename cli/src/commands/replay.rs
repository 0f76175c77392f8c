//! `ndlake revert` and `ndlake cherry-pick`: apply the changes of one version to a branch, backwards or forwards.

use ndlake_core::{At, Result};

use crate::commit::{Target, report_version};
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake revert ./lake 12
  ndlake cherry-pick ./lake experiment~1 --branch main")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The version whose changes are meant: a number, tag or branch; main~1 is the version before main's latest
    #[arg(value_name = "VERSION")]
    source: String,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub fn revert(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let message = self.target.message(format!("revert {}", self.source));
        report_version(context, &lake.revert(At::parse(&self.source), &self.target.branch, &message)?)
    }

    pub fn cherry_pick(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let message = self.target.message(format!("cherry-pick {}", self.source));
        report_version(context, &lake.cherry_pick(At::parse(&self.source), &self.target.branch, &message)?)
    }
}
