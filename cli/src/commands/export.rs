use std::path::{Path, PathBuf};

use ndlake_core::{Attributes, Glob, Result, Selection, Slice, fail};

use crate::args::When;
use crate::context::Context;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ndlake export ./lake bert -o model.safetensors --version 3
  ndlake export ./lake 'bert/**/bias' -o biases.npz
  ndlake export ./lake era -o era.zarr")]
pub struct Args {
    lake: String,
    /// A tensor, a pattern, or a group, whose name is then left out in the file [default: all]
    glob: Option<String>,
    /// .safetensors, .npz or .zarr; for one tensor also .npy, .parquet, .csv, .tsv, .tns or .mtx
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    when: When,
}

pub fn save(context: &Context, slices: &[(String, Slice)], groups: &[(String, Attributes)], path: &Path) -> Result<()> {
    let bytes = |(_, slice): &(String, Slice)| {
        (!slice.tensor().spec().layout.is_sparse())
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
        let (snapshot, pattern) = (self.when.open(context, &self.lake)?, self.glob.as_deref().unwrap_or("**"));
        let glob = Glob::new(pattern)?;
        let tensors = snapshot.tensors_named(|name| glob.matches(name))?;
        if tensors.is_empty() {
            fail!(Invalid, "no tensor matches {pattern:?} at version {}", snapshot.version().number);
        }
        // Exporting a group undoes `import --prefix`.
        let group = format!("{}/", pattern.trim_end_matches('/'));
        let prefix = if tensors.iter().all(|tensor| tensor.name().starts_with(&group)) { &group[..] } else { "" };
        let slices = tensors.iter().map(|tensor| {
            Ok((tensor.name()[prefix.len()..].to_owned(), tensor.slice(Selection::all(tensor.shape()))?))
        });
        let inside = |(name, attributes): (String, Attributes)| {
            Some((format!("{name}/").strip_prefix(prefix)?.trim_end_matches('/').to_owned(), attributes))
        };
        save(
            context,
            &slices.collect::<Result<Vec<_>>>()?,
            &snapshot.groups()?.into_iter().filter_map(inside).collect::<Vec<_>>(),
            &self.output,
        )
    }
}
