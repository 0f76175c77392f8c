use std::path::{Path, PathBuf};

use ndlake_core::{Result, Slice};

use ndlake_formats::Selected;

use crate::args::When;
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake export ./lake bert -o model.safetensors --version 3
  ndlake export ./lake 'bert/**/bias' -o biases.npz
  ndlake export ./lake era -o era.nc")]
pub struct Args {
    lake: String,
    /// A tensor, a pattern, or a group, whose name is then left out in the file [default: all]
    glob: Option<String>,
    /// .safetensors, .npz, .zarr, .nc or .h5; for one tensor also .npy, .parquet, .csv, .tsv, .tns or .mtx
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    when: When,
}

pub fn save(context: &Context, Selected { slices, groups, .. }: &Selected, path: &Path) -> Result<()> {
    let bytes = |(_, slice): &(String, Slice)| {
        (!slice.tensor().spec().layout.is_sparse() && !slice.tensor().dtype().is_text())
            .then(|| slice.selection().volume().checked_mul(slice.tensor().dtype().size() as u64))
            .flatten()
    };
    let total = slices.iter().try_fold(0u64, |sum, slice| sum.checked_add(bytes(slice)?));
    context.progress("saving", total, || ndlake_formats::export(slices, groups, path))?;
    let names: Vec<&String> = slices.iter().map(|slice| &slice.0).collect();
    if context.is_json() {
        context.report(&serde_json::json!({"output": path.to_string_lossy(), "tensors": names}), String::new)
    } else {
        Ok(())
    }
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let selected = Selected::matching(&self.when.open(context, &self.lake)?, self.glob.as_deref().unwrap_or("**"))?;
        save(context, &selected, &self.output)
    }
}
