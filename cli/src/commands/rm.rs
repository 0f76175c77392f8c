use ndlake_core::{Attributes, Glob, Result};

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
            for name in &self.names {
                // A tensor's own name is never read as a pattern.
                let glob = tx.find(name)?.is_none().then(|| Glob::new(name)).transpose()?;
                let matches = |other: &String| glob.as_ref().is_some_and(|glob| glob.matches(other));
                let found: Vec<String> = tx.names()?.into_iter().filter(matches).collect();
                if found.is_empty() { tx.remove(name) } else { found.iter().try_for_each(|name| tx.remove(name)) }?;
                let groups = tx.base().map_or(Ok(Vec::new()), |base| base.groups())?;
                groups
                    .iter()
                    .filter(|(group, _)| format!("{group}/").starts_with(&format!("{name}/")) && glob.is_some())
                    .try_for_each(|(group, _)| tx.set_group_attributes(group, &Attributes::new()))?;
            }
            Ok(tx)
        })
    }
}
