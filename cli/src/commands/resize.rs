use ndlake_core::Result;

use crate::args::{Commit, List};
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ndlake resize ./lake temps 365,720,1440")]
pub struct Args {
    lake: String,
    name: String,
    /// The new length of each axis; new cells hold the fill value
    shape: List<u64>,
    #[command(flatten)]
    commit: Commit,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let message = format!("resize {} to {:?}", self.name, self.shape.0);
        self.commit.run(context, context.open(&self.lake)?, message, |mut tx| {
            context.progress("resizing", None, || tx.resize(&self.name, &self.shape.0)).map(|()| tx)
        })
    }
}
