use ndlake_core::Result;

use crate::args::{Commit, When};
use crate::context::Context;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ndlake mv ./lake temps era/t2m\n  ndlake cp ./lake bert bert-baseline --version 3"
)]
pub struct Args {
    lake: String,
    /// A tensor or a group
    from: String,
    to: String,
    /// Replace tensors that exist, and the attributes of groups that exist
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    commit: Commit,
}

#[derive(clap::Args)]
pub struct FromVersion {
    #[command(flatten)]
    args: Args,
    #[command(flatten)]
    when: When,
}

impl Args {
    fn run(&self, context: &Context, verb: &str, when: Option<&When>) -> Result<()> {
        let lake = context.open(&self.lake)?;
        self.commit.run(context, lake, format!("{verb} {} to {}", self.from, self.to), |mut tx| {
            let source = match (when.filter(|when| when.is_given()), tx.base()) {
                (Some(when), _) => lake.at(when.at_on(&self.commit.target.branch)?)?,
                (None, base) => base.cloned().map_or_else(|| lake.head(), Ok)?,
            };
            let request = ndlake_dataset::Transfer {
                from: &self.from,
                to: &self.to,
                removes: when.is_none(),
                replaces: self.force,
            };
            ndlake_dataset::transfer(&mut tx, &source, request).map(|()| tx)
        })
    }

    pub fn rename(self, context: &Context) -> Result<()> {
        self.run(context, "rename", None)
    }
}

impl FromVersion {
    pub fn run(self, context: &Context) -> Result<()> {
        self.args.run(context, "copy", Some(&self.when))
    }
}
