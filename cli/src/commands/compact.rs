use ndlake_core::{At, CompactOptions, Result};

use crate::context::Context;
use crate::print::{count, size};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ndlake compact ./lake --dry-run\n  ndlake compact ./lake --link 3 --link baseline"
)]
pub struct Args {
    lake: String,
    /// Give this version a direct link to the head; repeat it [default: the tagged ones]
    #[arg(long, value_name = "VERSION")]
    link: Vec<String>,
    /// Copy the cells of linked files into the lake; it takes --allow-links
    #[arg(long)]
    materialize: bool,
    /// Say what would be rewritten
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let mut options = CompactOptions::default();
        (options.dry_run, options.link) =
            (self.dry_run, (!self.link.is_empty()).then(|| self.link.iter().map(|text| At::parse(text)).collect()));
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
