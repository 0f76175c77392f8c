//! `ndlake rm`: removes tensors.

use ndlake_core::Result;

use crate::commit::Commit;
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake rm ./lake temps
  ndlake rm ./lake 'bert/**/bias' old-model")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// What to remove: tensors, groups, or patterns such as 'bert/**/bias'
    #[arg(required = true)]
    names: Vec<String>,
    #[command(flatten)]
    commit: Commit,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        self.commit.run(context, context.open(&self.lake)?, format!("remove {}", self.names.join(", ")), |mut tx| {
            for name in &self.names {
                ndlake_dataset::remove_matching(&mut tx, name)?;
            }
            Ok(tx)
        })
    }
}
