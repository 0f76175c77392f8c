use ndlake_core::{At, Merged, Result};

use crate::args::{Target, report_version};
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ndlake merge ./lake experiment\n  ndlake merge ./lake main --branch experiment")]
pub struct Args {
    lake: String,
    /// The branch, tag or version to take changes from
    #[arg(value_name = "BRANCH")]
    source: String,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        match context.open(&self.lake)?.merge(
            At::parse(&self.source),
            &self.target.branch,
            &self.target.message(format!("merge {}", self.source)),
        )? {
            Merged::UpToDate(version) => {
                context.report(&version, || format!("already up to date at version {}", version.number))
            }
            Merged::FastForward(version) => {
                context.report(&version, || format!("fast-forwarded to version {}", version.number))
            }
            joined => report_version(context, joined.version()),
        }
    }
}
