//! `ndlake compact`: rewrites small files and long chains of deltas, so that reads are quick again.

use ndlake_core::{At, CompactOptions, Result};

use crate::context::Context;
use crate::print::{count, size};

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

        let report = context.progress("compacting", None, || lake.compact(&options))?;
        if report.incomplete {
            context.warn("note", "writers kept changing some chunks, which are left for the next run");
        }

        let old = format!("{} ({})", count(report.files_removed, "file"), size(report.bytes_removed));
        let chunks = count(report.chunks_recoded, "chunk");
        context.report(&report, || match report.files_removed {
            0 => "nothing to compact".to_owned(),
            _ if self.dry_run => {
                format!("would rewrite {old} as about {} and re-encode {chunks}", size(report.bytes_added))
            }
            _ => format!(
                "rewrote {old} as {} ({}) and re-encoded {chunks}; vacuum deletes the old files",
                report.files_added,
                size(report.bytes_added)
            ),
        })
    }
}
