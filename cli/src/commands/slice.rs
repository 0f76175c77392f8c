use std::path::PathBuf;

use ndlake_core::{Result, fail};

use crate::args::When;
use crate::context::Context;
use crate::print;

/// As in NumPy, a selection of more cells than this is abridged.
const UNABRIDGED_CELLS: u64 = 1000;
/// A dense selection is held in memory to be printed, so it can have no more cells than this.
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
    /// Print a large selection in full, and not just its edges
    #[arg(long, conflicts_with = "output")]
    all: bool,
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
        let is_in_full = self.all || is_json;
        if let Some(path) = &self.output {
            return super::export::save(context, &ndlake_formats::Selected::slice(slice), path);
        }
        if tensor.spec().layout.is_sparse() && !self.dense && !slice.selection().result_axes().is_empty() {
            return print::sparse(&slice, (!is_in_full).then_some(UNABRIDGED_CELLS as usize), is_json);
        }
        if is_in_full && cells > MAX_PRINTED_CELLS {
            fail!(Limit, "the selection has over {MAX_PRINTED_CELLS} cells, too many to print; save it with -o");
        }
        let is_abridged = !is_in_full && cells > UNABRIDGED_CELLS;
        if is_abridged {
            context.warn(
                "note",
                &format!(
                    "showing the edges of shape {:?}; --all prints every cell, and -o saves them",
                    slice.selection().shape()
                ),
            );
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
