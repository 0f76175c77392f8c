//! `ndlake expire` and `ndlake vacuum`: drop old versions, and delete the files that no version needs.

use std::time::Duration;

use ndlake_core::{ExpireOptions, Result, VacuumOptions, VacuumReport};

use crate::context::Context;
use crate::print::{count, safe, size};
use crate::units::parse_age;

#[derive(clap::Args)]
#[command(after_help = "Tagged versions, branch heads and their merge bases always stay.

Examples:
  ndlake expire ./lake --keep-last 10
  ndlake expire ./lake checkpoints --keep-last 3
  ndlake expire ./lake --older-than 30d --dry-run")]
#[command(group = clap::ArgGroup::new("rule").required(true).multiple(true))]
pub struct Expire {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// Expire only this tensor or group, and keep the rest of those versions
    name: Option<String>,
    /// Keep this many of the newest versions of each branch; with a name, of those that changed it
    #[arg(long, value_name = "N", group = "rule", value_parser = clap::value_parser!(u64).range(1..))]
    keep_last: Option<u64>,
    /// Drop only versions that newer ones replaced at least this long ago, such as 30d or 12h
    #[arg(long, value_name = "AGE", group = "rule", value_parser = parse_age)]
    older_than: Option<Duration>,
    /// Say what would expire, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// Lists ascending version numbers as ranges, each after a space, as in " 1-3 7".
fn ranges(versions: &[u64]) -> String {
    let range = |run: &[u64]| match run {
        [first, .., last] => format!(" {first}-{last}"),
        _ => format!(" {}", run[0]),
    };
    versions.chunk_by(|previous, next| previous + 1 == *next).map(range).collect()
}

impl Expire {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let mut options = ExpireOptions::default();
        options.name = self.name.clone();
        options.keep_last = self.keep_last;
        options.older_than = self.older_than;
        options.dry_run = self.dry_run;

        let report = context.progress("expiring", None, || lake.expire(&options))?;
        if report.rewritten.incomplete {
            context.warn(
                "warning",
                "writers kept building on some expired rows, which are still stored; run expire again",
            );
        }

        context.report(&report, || {
            let advice = if report.expired.is_empty() || self.dry_run { "" } else { "; vacuum deletes their files" };
            describe_expiry(self.name.as_deref(), &report.expired, self.dry_run) + advice
        })
    }
}

/// Says in which versions the tensor or group `name` has expired, or else which whole versions have.
pub(super) fn describe_expiry(name: Option<&str>, versions: &[u64], is_dry_run: bool) -> String {
    if versions.is_empty() {
        return "nothing to expire".to_owned();
    }
    let verb = if is_dry_run { "would expire" } else { "expired" };
    let what = name.map(|name| format!("{} in ", safe(name))).unwrap_or_default();
    format!("{verb} {what}{}:{}", count(versions.len(), "version"), ranges(versions))
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake vacuum ./lake --dry-run
  ndlake vacuum ./lake --grace 0")]
pub struct Vacuum {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// Keep files that were created or replaced this recently; it must be longer than any write takes
    #[arg(long, value_name = "AGE", default_value = "24h", value_parser = parse_age)]
    grace: Duration,
    /// Say what would be deleted, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Vacuum {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut options = VacuumOptions::default();
        options.grace = self.grace;
        options.dry_run = self.dry_run;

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

        context.report(&report, || describe_vacuum(&report, self.dry_run))
    }
}

pub(super) fn describe_vacuum(report: &VacuumReport, is_dry_run: bool) -> String {
    let files = count(report.files_deleted, "file");
    let logs = count(report.log_files_deleted, "log file");
    let uploads = count(report.uploads_aborted, "unfinished upload");
    let verb = if is_dry_run { "would delete" } else { "deleted" };
    format!("{verb} {files}, {logs} and {uploads}: {}", size(report.bytes_deleted))
}
