use std::io::IsTerminal;
use std::path::PathBuf;

use ndlake_core::{Result, fail};

use crate::args::When;
use crate::context::Context;
use crate::print;

/// More cells than this are abridged on a terminal, and more than the next anywhere.
const SCREEN_CELLS: u64 = 1000;
const MAX_PRINTED_CELLS: u64 = 1 << 22;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake slice ./lake temps '0:10,::2,-1'
  ndlake slice ./lake temps 5 --as-of 2025-01-31 -o day5.png
  ndlake slice ./lake era/u 'time=2025-01-02,lat=30:60' -o part.nc
  ndlake slice ./lake trips '3,:,:' -o day3.tns")]
pub struct Args {
    lake: String,
    name: String,
    /// NumPy basic indexing, or labels as in time=2025-01-02,lat=30:60 [default: everything]
    #[arg(allow_hyphen_values = true)]
    selection: Option<String>,
    /// Save as .npy, .npz, .safetensors, .zarr, .nc, .h5, .parquet, .csv, .tsv, .tns, .mtx or .png
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print every cell of a sparse tensor, and not just those that are set
    #[arg(long, conflicts_with = "output")]
    dense: bool,
    #[command(flatten)]
    when: When,
}

impl Args {
    pub fn run(self, context: &Context) -> Result<()> {
        let tensor = self.when.open(context, &self.lake)?.tensor(&self.name)?;
        let selection = ndlake_dataset::select(&tensor, self.selection.as_deref().unwrap_or_default())
            .map_err(|error| error.about(format_args!("tensor {:?}", self.name)))?;
        let cells = selection.volume();
        let is_json = context.is_json();
        let slice = tensor.slice(selection)?;
        let is_screen = std::io::stdout().is_terminal() && !is_json;
        if let Some(path) = &self.output {
            return super::export::save(context, &ndlake_formats::Selected::slice(slice), path);
        }
        if tensor.spec().layout.is_sparse() && !self.dense && !slice.selection().result_axes().is_empty() {
            return print::sparse(&slice, is_screen.then_some(SCREEN_CELLS as usize), is_json);
        }
        if is_json && cells > MAX_PRINTED_CELLS {
            fail!(Limit, "the selection has over {MAX_PRINTED_CELLS} cells, too many to print; save it with -o");
        }
        let is_abridged = cells > if is_screen { SCREEN_CELLS } else { MAX_PRINTED_CELLS };
        if is_abridged {
            context
                .warn("note", &format!("showing the edges of shape {:?}; save all with -o", slice.selection().shape()));
        }
        let text = print::dense(
            &slice,
            is_abridged.then_some(if slice.selection().shape().len() > 6 { 1 } else { 3 }),
            is_json,
        )?;
        print::line(&if is_json {
            format!("{{\"shape\":{:?},\"dtype\":\"{}\",\"values\":{text}}}", slice.selection().shape(), tensor.dtype())
        } else {
            text
        })
    }
}
