//! `ndlake log`: lists versions, newest first.

use ndlake_core::{Result, Version};

use crate::args::When;
use crate::context::Context;
use crate::print::{size, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake log ./lake -n 10
  ndlake log ./lake temps --version experiment")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// List only the versions that changed this tensor or group
    name: Option<String>,
    /// List only this many of the newest versions
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    when: When,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let count = self.limit.unwrap_or(usize::MAX);
        let versions = match &self.name {
            Some(name) => lake.recent_of(name, self.when.at()?, count)?,
            None => lake.recent(self.when.at()?, count)?,
        };

        let refs = lake.refs()?;
        let row = |version: &Version| {
            let names = refs.iter().filter(|found| found.version == version.number).map(|found| &found.name[..]);
            let notes: String =
                names.chain(version.expired.then_some("expired")).map(|note| format!("({note}) ")).collect();
            let time = version.time.to_rfc3339_opts(chrono::SecondsFormat::Micros, true);
            [
                version.number.to_string(),
                time,
                version.author.clone(),
                size(version.bytes_added),
                notes + &version.message,
            ]
        };
        let headings = ["VERSION", "TIME", "AUTHOR", "ADDED", "MESSAGE"];
        context.report(&versions, || table(headings, versions.iter().map(row)))
    }
}
