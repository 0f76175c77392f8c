//! `ndlake compact`: rewrites small files and long chains of deltas, so that reads are quick again.

use ndlake_core::{At, CompactOptions, CompactReport, Result};

use crate::context::Context;
use crate::print::{count, size};

pub(super) const INCOMPLETE: &str = "writers kept changing some chunks, which are left for the next run";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake compact ./lake --dry-run
  ndlake compact ./lake --link 3 --link baseline")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// Give this version a skip link to the newest one, so that reading it takes at most one delta; can be repeated.
    /// It is a number, tag or branch; main~1 is the version before main's latest [default: the tagged versions]
    #[arg(long, value_name = "VERSION")]
    link: Vec<String>,
    /// Copy the cells of linked files into the lake; needs --allow-links
    #[arg(long)]
    materialize: bool,
    /// Look at the whole lake, and rewrite every file that could be improved, however large
    #[arg(long)]
    full: bool,
    /// Say what would be rewritten, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let mut options = CompactOptions::default();
        options.dry_run = self.dry_run;
        if !self.link.is_empty() {
            options.link = Some(self.link.iter().map(|text| At::parse(text)).collect());
        }
        options.materialize = self.materialize;
        options.full = self.full;

        let report = context.progress("compacting", None, || lake.compact(&options))?;
        if report.incomplete {
            context.warn("note", INCOMPLETE);
        }
        context.report(&report, || {
            let advice = if report.files_added > 0 { "; vacuum deletes the old files" } else { "" };
            describe(&report, self.dry_run) + advice
        })
    }
}

pub(super) fn describe(report: &CompactReport, is_dry_run: bool) -> String {
    let old = format!("{} ({})", count(report.files_removed, "file"), size(report.bytes_removed));
    let chunks = count(report.chunks_recoded, "chunk");
    let new_size = size(report.bytes_added);
    match report.files_removed {
        0 => "nothing to compact".to_owned(),
        _ if is_dry_run => format!("would rewrite {old} as about {new_size} and re-encode {chunks}"),
        _ => format!("rewrote {old} as {} ({new_size}) and re-encoded {chunks}", report.files_added),
    }
}
