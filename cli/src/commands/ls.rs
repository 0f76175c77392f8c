//! `ndlake ls`: lists tensors.

use ndlake_core::{Glob, Result, Tensor};

use crate::args::When;
use crate::context::Context;
use crate::print::{list, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake ls ./lake
  ndlake ls ./lake 'bert/**/bias' --version 3")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// List only this group, or the names that match this pattern; * matches within one part of a name, and ** across
    /// parts
    glob: Option<String>,
    #[command(flatten)]
    when: When,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let glob = Glob::new(self.glob.as_deref().unwrap_or("**"))?;
        let snapshot = self.when.open(context, &self.lake)?;
        let tensors = snapshot.tensors_matching(&glob)?;
        if let Some(pattern) = self.glob.as_deref().filter(|_| tensors.is_empty()) {
            let hint = snapshot.hint_for(pattern);
            let advice = hint.as_deref().unwrap_or("* stays within one part of a name, and ** crosses parts");
            context.warn("note", &format!("no tensor matches {pattern:?}; {advice}"));
        }

        let row = |tensor: &Tensor| {
            [
                tensor.name().to_owned(),
                tensor.dtype().to_string(),
                format!("{:?}", tensor.shape()),
                tensor.spec().layout.name().to_owned(),
                list(&tensor.spec().dims),
            ]
        };
        context.report(&tensors, || table(["NAME", "DTYPE", "SHAPE", "LAYOUT", "DIMS"], tensors.iter().map(row)))
    }
}
