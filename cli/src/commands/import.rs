use ndlake_core::Result;
use ndlake_formats::{Combine, ImportOptions};

use crate::args::{Commit, Reading, Storing};
use crate::context::Context;
use crate::flags::with_flags;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake import ./lake model.safetensors --prefix bert
  ndlake import ./lake finetuned.safetensors --prefix tuned --like bert
  ndlake import ./lake day-*.nc --prefix era --append time
  ndlake import ./lake today.nc --prefix era --append time --keep-last 30
  ndlake import ./lake 's3://archive/era/*.nc' --prefix era --append time --link
  ndlake import ./lake late.nc --prefix era --insert time
  ndlake import ./lake corrected.nc --prefix era --region time
  ndlake import ./lake last-week.nc --prefix era --upsert time
  ndlake import ./lake frame-*.npy --prefix frames --stack t")]
pub struct Args {
    lake: String,
    /// Paths or URLs of .npy, .npz, safetensors, Zarr, NetCDF, HDF5, Parquet, Arrow, CSV, .tns or .mtx
    #[arg(required = true)]
    files: Vec<String>,
    /// The group to put the tensors in; when files of one nameless tensor are joined, its name
    #[arg(long, value_name = "GROUP")]
    prefix: Option<String>,
    /// Store tensors as deltas against their namesakes in this group, version, tag or branch, or VERSION:GROUP
    #[arg(long, value_name = "BASE")]
    like: Option<String>,
    /// Record where the cells lie in the files, and leave them there; reading them takes --allow-links
    #[arg(long, conflicts_with = "like")]
    link: bool,
    /// Also remove the group's other tensors, and its attributes
    #[arg(long)]
    replace: bool,
    /// Append the files, in the order given, along this dimension
    #[arg(long, value_name = "DIM", group = "way")]
    append: Option<String>,
    /// Make each file one step of a new first dimension
    #[arg(long, value_name = "DIM", group = "way")]
    stack: Option<String>,
    /// Back-fill: overwrite the steps of this dimension whose labels the files have
    #[arg(long, value_name = "DIM", group = "way", conflicts_with = "replace")]
    region: Option<String>,
    /// Put the files' steps among those of this dimension, in the order of their labels
    #[arg(long, value_name = "DIM", group = "way")]
    insert: Option<String>,
    /// Overwrite the steps of this dimension that exist, and insert the others
    #[arg(long, value_name = "DIM", group = "way")]
    upsert: Option<String>,
    /// Add the files' sparse tensors to the stored ones
    #[arg(long, group = "way")]
    add: bool,
    /// A rolling window: afterwards, drop all but the last N steps
    #[arg(long, value_name = "N")]
    keep_last: Option<u64>,
    #[command(flatten)]
    commit: Commit,
    #[command(flatten)]
    storing: Storing,
    #[command(flatten)]
    reading: Reading,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let mut options = ImportOptions::default();
        (options.read, options.write) = (self.reading.options(context), self.reading.write_options(&self.storing));
        (options.prefix, options.replace) = (self.prefix.unwrap_or_default(), self.replace);
        options.combine = Combine::chosen([
            ("append", self.append),
            ("stack", self.stack),
            ("region", self.region),
            ("insert", self.insert),
            ("upsert", self.upsert),
            ("add", self.add.then(String::new)),
        ])?;
        options.read.remember_pipes();
        (options.keep_last, options.link) = (self.keep_last, self.link);
        let message = match &self.files[..] {
            [only] => format!("import {}", only.trim_end_matches('/').rsplit('/').next().unwrap_or_default()),
            files => format!("import {} files", files.len()),
        };
        let takes_turns = options.combine.growing().is_some() && !options.replace;
        self.commit.run_in_turn(context, context.open(&self.lake)?, message, takes_turns, |tx| {
            tx.on_duplicates(self.reading.duplicates.unwrap_or_default());
            tx.write_like(&options.prefix, self.like.as_deref())?;
            let report = context.progress("importing", None, || ndlake_formats::import(tx, &self.files, &options))?;
            Ok(with_flags(report.warnings, &report.settings))
        })
    }
}
