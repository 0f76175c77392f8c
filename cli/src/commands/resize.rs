//! `ndlake resize`: changes a tensor's shape.

use ndlake_core::Result;

use crate::args::List;
use crate::commit::Commit;
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Example:
  ndlake resize ./lake temps 365,720,1440")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The tensor to resize
    name: String,
    /// The new length of each axis, such as 365,720,1440; new cells hold the fill value
    shape: List<u64>,
    #[command(flatten)]
    commit: Commit,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let List(shape) = &self.shape;
        let message = format!("resize {} to {shape:?}", self.name);
        self.commit.run(context, context.open(&self.lake)?, message, |mut tx| {
            context.progress("resizing", None, || tx.resize(&self.name, shape))?;
            Ok(tx)
        })
    }
}
