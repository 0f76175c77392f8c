use ndlake_core::{Glob, Result, Tensor};

use crate::args::When;
use crate::context::Context;
use crate::print::{columns, list};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ndlake ls ./lake\n  ndlake ls ./lake 'bert/**/bias' --version 3")]
pub struct Args {
    lake: String,
    /// A group or a pattern
    glob: Option<String>,
    #[command(flatten)]
    when: When,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let glob = Glob::new(self.glob.as_deref().unwrap_or("**"))?;
        let tensors = self.when.open(context, &self.lake)?.tensors_named(|name| glob.matches(name))?;
        let row = |tensor: &Tensor| {
            [
                tensor.name().to_owned(),
                tensor.dtype().to_string(),
                format!("{:?}", tensor.shape()),
                tensor.spec().layout.name().to_owned(),
                list(&tensor.spec().dims),
            ]
        };
        context.report(&tensors, || {
            columns(
                [["NAME", "DTYPE", "SHAPE", "LAYOUT", "DIMS"].map(str::to_owned)]
                    .into_iter()
                    .chain(tensors.iter().map(row)),
            )
        })
    }
}
