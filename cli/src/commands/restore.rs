use ndlake_core::Result;

use crate::args::{Target, When, report_version};
use crate::context::Context;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ndlake restore ./lake --version 3\n  ndlake restore ./lake era --as-of '2025-01-31 12:00'"
)]
#[command(group = clap::ArgGroup::new("which").args(["version", "as_of"]).required(true).multiple(true))]
pub struct Args {
    lake: String,
    /// Only this tensor or group
    name: Option<String>,
    #[command(flatten)]
    when: When,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let at = self.when.at_on(&self.target.branch)?;
        report_version(
            context,
            &context.open(&self.lake)?.restore_only(
                self.name.as_deref().unwrap_or_default(),
                at.clone(),
                &self.target.branch,
                &self.target.message(format!("restore {at}")),
            )?,
        )
    }
}
