use ndlake_core::Result;

use crate::args::Commit;
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ndlake rm ./lake temps\n  ndlake rm ./lake 'bert/**/bias' old-model")]
pub struct Args {
    lake: String,
    /// Tensors, groups or patterns
    #[arg(required = true)]
    names: Vec<String>,
    #[command(flatten)]
    commit: Commit,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        self.commit.run(context, context.open(&self.lake)?, format!("remove {}", self.names.join(", ")), |mut tx| {
            self.names.iter().try_for_each(|name| ndlake_dataset::remove_matching(&mut tx, name)).map(|()| tx)
        })
    }
}
