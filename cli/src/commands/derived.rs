//! `ndlake refresh` and `ndlake pyramid`: bring materialized views up to date, and make those of a pyramid.

use ndlake_core::Result;
use ndlake_datafusion::{PyramidOptions, Refreshed};

use crate::commit::Commit;
use crate::context::Context;
use crate::print::{count, safe};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake refresh ./lake
  ndlake refresh ./lake monthly/t")]
pub struct Refresh {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The view, or a group of views; those that it reads are refreshed too [default: all that are stale]
    name: Option<String>,
    /// The branch to commit to
    #[arg(long, default_value = "main")]
    branch: String,
}

fn describe(view: &Refreshed) -> String {
    let method = if view.incremental { "" } else { ", whole" };
    format!("{}: {} computed{method}", safe(&view.name), count(view.cells, "cell"))
}

impl Refresh {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let refresh = || ndlake_datafusion::refresh(lake, &self.branch, self.name.as_deref());
        let report = context.progress("refreshing", None, refresh)?;
        context.report(&report, || {
            let Some(version) = &report.version else { return "no view is stale".to_owned() };
            let mut lines = Vec::from_iter(report.views.iter().map(describe));
            lines.push(format!("version {}: {} refreshed", version.number, count(report.views.len(), "view")));
            lines.join("\n")
        })
    }
}

#[derive(clap::Args)]
#[command(after_help = "The levels are materialized views, which ndlake refresh keeps up to date.

Examples:
  ndlake pyramid ./lake era/t2m
  ndlake pyramid ./lake scan --to overviews --levels 3 --dims z,y,x")]
pub struct Pyramid {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The tensor or group to make overviews of
    name: String,
    /// The group that gets the levels [default: pyramids/NAME]
    #[arg(long, value_name = "GROUP")]
    to: Option<String>,
    /// How many overviews to make [default: until one is at most 256 steps wide]
    #[arg(long, value_name = "N")]
    levels: Option<u32>,
    /// The dimensions to halve [default: latitude and longitude, or else the last two that are longer than 4]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    dims: Option<Vec<String>>,
    #[command(flatten)]
    commit: Commit,
}

impl Pyramid {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut options = PyramidOptions::default();
        options.to = self.to;
        options.levels = self.levels;
        options.dims = self.dims;
        self.commit.run(context, context.open(&self.lake)?, format!("pyramid of {}", self.name), |tx| {
            context.progress("computing", None, || ndlake_datafusion::pyramid(tx, &self.name, &options))
        })
    }
}
