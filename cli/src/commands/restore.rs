//! `ndlake restore`: makes a new version with the contents of an old one.

use ndlake_core::Result;

use crate::args::When;
use crate::commit::{Target, report_version};
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake restore ./lake --version 3
  ndlake restore ./lake era --as-of '2025-01-31 12:00'")]
#[command(group = clap::ArgGroup::new("which").args(["version", "as_of"]).required(true).multiple(true))]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// Restore only this tensor or group
    name: Option<String>,
    #[command(flatten)]
    when: When,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let at = self.when.at_on(&self.target.branch)?;
        let name = self.name.as_deref().unwrap_or_default();
        let message = self.target.message(format!("restore {at}"));
        let version = context.open(&self.lake)?.restore_only(name, at, &self.target.branch, &message)?;
        report_version(context, &version)
    }
}
