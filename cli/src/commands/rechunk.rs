//! `ndlake rechunk`: stores a tensor again with other chunks, another layout or another codec.

use ndlake_core::{LayoutChoice, Result, Selection, TensorSpec, chunks_for_slices, fail};

use crate::args::Storing;
use crate::commit::Commit;
use crate::context::Context;
use crate::units::parse_size;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake rechunk ./lake temps --chunks 365,16,16
  ndlake rechunk ./lake temps --for '3=:,10,10' --for '1=0,:,:'
  ndlake rechunk ./lake trips --layout csf --axis-order 2,0,1")]
pub struct Args {
    /// The lake: a folder, or an s3://, gs:// or az:// URL
    lake: String,
    /// The tensor to store differently
    name: String,
    /// Choose the chunks that make slices like this one cheapest to read; can be repeated, and WEIGHT says how often
    /// each is read
    #[arg(
        long = "for",
        value_name = "[WEIGHT=]SLICE",
        allow_hyphen_values = true,
        conflicts_with_all = ["chunks", "axis_order", "layout"]
    )]
    examples: Vec<String>,
    /// The size of the chunks that --for chooses
    #[arg(long, value_name = "SIZE", default_value = "1MiB", requires = "examples", value_parser = parse_size)]
    chunk_size: u64,
    #[command(flatten)]
    commit: Commit,
    #[command(flatten)]
    storing: Storing,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        self.commit.run(context, context.open(&self.lake)?, format!("rechunk {}", self.name), |mut tx| {
            let spec = tx.spec(&self.name)?;
            let mut options = self.storing.options();
            if !self.examples.is_empty() {
                let chunks = self.chunks_for_examples(&spec)?;
                context.warn("note", &format!("chose chunks of {chunks:?}"));
                options.layout = LayoutChoice::Ftsf;
                options.chunks = Some(chunks);
            }
            context.progress("rechunking", None, || tx.rechunk(&self.name, &options))?;
            Ok(tx)
        })
    }

    /// The chunk shape that suits the slices given with `--for`.
    fn chunks_for_examples(&self, spec: &TensorSpec) -> Result<Vec<u64>> {
        if spec.dtype.is_text() {
            fail!(Invalid, "--for needs cells of one size, and {:?} holds text; give --chunks", self.name);
        }
        if spec.layout.is_sparse() {
            fail!(Invalid, "--for chooses dense chunks, and {:?} is sparse; give --chunks or --axis-order", self.name);
        }

        let mut weighted_extents = Vec::new();
        for text in &self.examples {
            let (weight, slice) = text.split_once('=').unwrap_or(("1", text));
            let Ok(weight) = weight.trim().parse::<f64>() else {
                fail!(Invalid, "the weight in {text:?} is not a number; give the slice by indices, as in 3=:,0,0")
            };
            weighted_extents.push((weight, Selection::parse(slice, &spec.shape)?.bounds().extent));
        }
        chunks_for_slices(&spec.shape, spec.dtype, self.chunk_size, &weighted_extents)
    }
}
