//! `ndlake mv` and `ndlake cp`: rename or copy a tensor or a group.

use ndlake_core::Result;

use crate::args::When;
use crate::commit::Commit;
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake mv ./lake temps era/t2m
  ndlake cp ./lake bert bert-baseline --version 3")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The name of an existing tensor or group
    from: String,
    /// The new name
    to: String,
    /// Replace tensors that exist, and the attributes of groups that exist
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    commit: Commit,
}

/// The arguments of `cp`: those of `mv`, and the version to copy from.
#[derive(clap::Args)]
pub struct FromVersion {
    #[command(flatten)]
    args: Args,
    #[command(flatten)]
    when: When,
}

impl Args {
    /// Copies from the version that `when` chooses, or renames if `when` is `None`.
    fn run(&self, context: &Context, verb: &str, when: Option<&When>) -> Result<()> {
        let lake = context.open(&self.lake)?;
        self.commit.run(context, lake, format!("{verb} {} to {}", self.from, self.to), |mut tx| {
            let source = match (when.filter(|when| when.is_given()), tx.base()) {
                (Some(when), _) => lake.at(when.at_on(&self.commit.target.branch)?)?,
                (None, Some(base)) => base.clone(),
                (None, None) => lake.head()?,
            };
            let request = ndlake_dataset::Transfer {
                from: &self.from,
                to: &self.to,
                removes: when.is_none(),
                replaces: self.force,
            };
            ndlake_dataset::transfer(&mut tx, &source, request)?;
            Ok(tx)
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
