//! `ndlake relink`: updates the links to outside files that have moved.

use ndlake_core::Result;
use serde_json::json;

use crate::context::Context;
use crate::print::count;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake relink ./lake /data/era /archive/era
  ndlake relink ./lake /archive/era s3://archive/era --copied")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The folder or URL prefix where the linked files were
    old: String,
    /// The folder or URL prefix where the files are now
    new: String,
    /// The files are exact copies with new modification times or ETags, so check only their sizes
    #[arg(long)]
    copied: bool,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let lake = context.open(&self.lake)?;
        let chunks = context.progress("relinking", None, || lake.relink(&self.old, &self.new, self.copied))?;
        context.report(&json!({"chunks": chunks}), || format!("relinked {}", count(chunks, "chunk")))
    }
}
