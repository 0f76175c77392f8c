//! `ndlake maintain` and `ndlake retention`: do whatever maintenance is due, and set the rules by which it expires.

use std::time::Duration;

use ndlake_core::{MaintainOptions, Result, Retention};
use serde_json::json;

use super::{clean_up, compact};
use crate::context::Context;
use crate::print::{count, safe, table};
use crate::units::{age, parse_age};

#[derive(clap::Args)]
#[command(after_help = "It refreshes the materialized views of main.
It expires nothing unless the lake has a retention; see ndlake retention.

Examples:
  ndlake maintain ./lake
  ndlake maintain s3://bucket/lake --dry-run")]
pub struct Maintain {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// Keep files that were created or replaced this recently; it must be longer than any write takes
    #[arg(long, value_name = "AGE", default_value = "24h", value_parser = parse_age)]
    grace: Duration,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Maintain {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let mut options = MaintainOptions::default();
        options.grace = self.grace;
        options.dry_run = self.dry_run;

        let done = context.progress("maintaining", None, || ndlake_datafusion::maintain(lake, "main", &options))?;
        let report = &done.files;
        if report.compacted.incomplete {
            context.warn("note", compact::INCOMPLETE);
        }
        context.report(&done, || {
            let mut lines = vec![clean_up::describe_expiry(None, &report.expired, self.dry_run)];
            if !report.expired_in.is_empty() {
                lines.retain(|_| !report.expired.is_empty());
            }
            for (name, versions) in &report.expired_in {
                lines.push(clean_up::describe_expiry(Some(name), versions, self.dry_run));
            }
            if !done.refreshed.is_empty() {
                let verb = if self.dry_run { "would refresh" } else { "refreshed" };
                lines.insert(0, format!("{verb} {}", count(done.refreshed.len(), "view")));
            }
            lines.push(compact::describe(&report.compacted, self.dry_run));
            lines.push(clean_up::describe_vacuum(&report.vacuumed, self.dry_run));
            lines.join("\n")
        })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Without a rule, it lists the stored ones. Only ndlake maintain applies them.

Examples:
  ndlake retention ./lake --older-than 90d
  ndlake retention ./lake checkpoints --keep-last 3
  ndlake retention ./lake checkpoints --delete")]
pub struct Rules {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The tensor or group that the rule is for [default: whole versions]
    name: Option<String>,
    /// Keep this many of the newest versions of each branch; with a name, of those that changed it
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    keep_last: Option<u64>,
    /// Drop only versions that newer ones replaced at least this long ago, such as 30d or 12h
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    older_than: Option<Duration>,
    /// Remove the rule
    #[arg(short, long, conflicts_with_all = ["keep_last", "older_than"])]
    delete: bool,
}

impl Rules {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let mut rule = Retention::default();
        rule.keep_last = self.keep_last;
        rule.older_than = self.older_than;
        if self.delete || rule != Retention::default() {
            lake.set_retention(self.name.as_deref().unwrap_or_default(), (!self.delete).then_some(rule))?;
        }

        let rules = lake.retention()?;
        context.report(&json!(rules), || {
            if rules.is_empty() {
                return "no retention: every version is kept".to_owned();
            }
            let row = |(name, rule): (&String, &Retention)| {
                let name = if name.is_empty() { "(whole versions)".to_owned() } else { safe(name).to_string() };
                let keep_last = rule.keep_last.map(|count| count.to_string());
                [name, keep_last.unwrap_or_default(), rule.older_than.map(age).unwrap_or_default()]
            };
            table(["NAME", "KEEP LAST", "OLDER THAN"], rules.iter().map(row))
        })
    }
}
