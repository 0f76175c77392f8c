use std::time::Duration;

use ndlake_core::{ExpireOptions, Result, VacuumOptions};

use crate::context::Context;
use crate::print::{count, size};
use crate::units::parse_age;

#[derive(clap::Args)]
#[command(
    after_help = "Tagged versions, branch heads and their merge bases always stay.\n\nExamples:\n  ndlake expire ./lake --keep-last 10\n  ndlake expire ./lake --older-than 30d --dry-run"
)]
#[command(group = clap::ArgGroup::new("rule").required(true).multiple(true))]
pub struct Expire {
    lake: String,
    /// Keep this many versions of each branch
    #[arg(long, value_name = "N", group = "rule", value_parser = clap::value_parser!(u64).range(1..))]
    keep_last: Option<u64>,
    /// Drop only versions older than this, such as 30d or 12h
    #[arg(long, value_name = "AGE", group = "rule", value_parser = parse_age)]
    older_than: Option<Duration>,
    /// Say what would expire
    #[arg(long)]
    dry_run: bool,
}

impl Expire {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let mut options = ExpireOptions::default();
        (options.keep_last, options.older_than, options.dry_run) = (self.keep_last, self.older_than, self.dry_run);
        let report = context.progress("expiring", None, || lake.expire(&options))?;
        if report.rewritten.incomplete {
            context.warn(
                "warning",
                "writers kept building on some expired rows, which are still stored; run expire again",
            );
        }
        let span =
            |run: &[u64]| if let [first, .., last] = run { format!(" {first}-{last}") } else { format!(" {}", run[0]) };
        let spans: String = report.expired.chunk_by(|a, b| a + 1 == *b).map(span).collect();
        context.report(&report, || match (report.expired.len(), self.dry_run) {
            (0, _) => "nothing to expire".to_owned(),
            (number, true) => format!("would expire {}:{spans}", count(number, "version")),
            (number, false) => format!("expired {}:{spans}; vacuum deletes their files", count(number, "version")),
        })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ndlake vacuum ./lake --dry-run\n  ndlake vacuum ./lake --grace 0")]
pub struct Vacuum {
    lake: String,
    /// Keep files that were begun or replaced within this time; it must exceed the longest write
    #[arg(long, value_name = "AGE", default_value = "24h", value_parser = parse_age)]
    grace: Duration,
    /// Say what would be deleted
    #[arg(long)]
    dry_run: bool,
}

impl Vacuum {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut options = VacuumOptions::default();
        (options.grace, options.dry_run) = (self.grace, self.dry_run);
        let report = context.open(&self.lake)?.vacuum(&options)?;
        if report.files_spared > 0 {
            context.warn(
                "note",
                &format!(
                    "spared {} within the grace period; if nobody is writing, --grace 0 deletes them now",
                    count(report.files_spared, "unneeded file")
                ),
            );
        }
        let files = count(report.files_deleted, "file");
        let logs = count(report.log_files_deleted, "log file");
        let uploads = count(report.uploads_aborted, "unfinished upload");
        context.report(&report, || {
            format!(
                "{} {files}, {logs} and {uploads}: {}",
                if self.dry_run { "would delete" } else { "deleted" },
                size(report.bytes_deleted)
            )
        })
    }
}
