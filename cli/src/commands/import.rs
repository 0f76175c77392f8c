//! `ndlake import`: writes all tensors of some files as one version.

use ndlake_core::Result;
use ndlake_formats::{Combine, ImportOptions};

use crate::args::{Reading, Storing};
use crate::commit::Commit;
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
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The files to import: paths or URLs of .npy, .npz, safetensors, Zarr, NetCDF, HDF5, Parquet, Arrow, CSV, .tns or
    /// .mtx
    #[arg(required = true)]
    files: Vec<String>,
    /// The group to put the tensors in; when joining files that hold one unnamed tensor, such as .npy, the tensor's
    /// name
    #[arg(long, value_name = "GROUP")]
    prefix: Option<String>,
    /// Save space by storing each tensor as its differences from the tensor of the same name in BASE: a group, a
    /// version, tag or branch, or VERSION:GROUP; main~1 is the version before main's latest
    #[arg(long, value_name = "BASE")]
    like: Option<String>,
    /// Store links to the cells in the files instead of copying them; reading them later needs --allow-links
    #[arg(long, conflicts_with = "like")]
    link: bool,
    /// Also remove the group's other tensors, and its attributes
    #[arg(long)]
    replace: bool,
    /// Append the files, in the order given, along this dimension
    #[arg(long, value_name = "DIM", group = "way")]
    append: Option<String>,
    /// Stack the files along a new first dimension of this name, with one step (index) for each file
    #[arg(long, value_name = "DIM", group = "way")]
    stack: Option<String>,
    /// Overwrite the stored steps of this dimension that have the same labels, such as dates, as those in the files
    #[arg(long, value_name = "DIM", group = "way", conflicts_with = "replace")]
    region: Option<String>,
    /// Insert the files' steps among the stored steps of this dimension, in the order of their labels
    #[arg(long, value_name = "DIM", group = "way")]
    insert: Option<String>,
    /// Overwrite the steps of this dimension that exist, and insert the others
    #[arg(long, value_name = "DIM", group = "way")]
    upsert: Option<String>,
    /// Add the values of the files' sparse tensors to the stored values, cell by cell
    #[arg(long, group = "way")]
    add: bool,
    /// Keep a rolling window: after the import, drop all but the last N steps of the dimension that grew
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
        options.read = self.reading.options(context);
        options.write = self.reading.write_options(&self.storing);
        options.prefix = self.prefix.unwrap_or_default();
        options.replace = self.replace;
        options.combine = Combine::chosen([
            ("append", self.append),
            ("stack", self.stack),
            ("region", self.region),
            ("insert", self.insert),
            ("upsert", self.upsert),
            ("add", self.add.then(String::new)),
        ])?;
        // A pipe can be read only once, so its content is kept for a second attempt.
        options.read.remember_pipes();
        options.keep_last = self.keep_last;
        options.link = self.link;

        let message = match &self.files[..] {
            [only] => format!("import {}", only.trim_end_matches('/').rsplit('/').next().unwrap_or_default()),
            files => format!("import {} files", files.len()),
        };
        // An import that only adds steps can be done again on top of another writer's version.
        let retries_conflicts = options.combine.growing().is_some() && !options.replace;
        self.commit.run_repeatable(context, context.open(&self.lake)?, message, retries_conflicts, |tx| {
            tx.on_duplicates(self.reading.duplicates.unwrap_or_default());
            tx.write_like(&options.prefix, self.like.as_deref())?;
            let report = context.progress("importing", None, || ndlake_formats::import(tx, &self.files, &options))?;
            Ok(with_flags(report.warnings, &report.settings))
        })
    }
}
