//! A model's folder. Its configuration, tokenizer and index of shards are kept beside the weights, as vectors of bytes.

use ndlake_core::{Attributes, DType, LayoutChoice, Result, fail};

use crate::blob::Blob;
use crate::input::{Input, InputTensor};
use crate::raw::RawArray;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
const NOTE: &str = "_ndlake:file";
/// Other files are mostly the same weights for other libraries.
const ENDINGS: [&str; 9] = ["json", "txt", "md", "model", "spm", "tiktoken", "jinja", "py", "yaml"];

pub(crate) fn is_file(attributes: &Attributes) -> bool {
    attributes.contains_key(NOTE)
}

/// Refuses what would lie outside the folder.
pub(crate) fn check_shard(name: &str) -> Result<()> {
    if name.contains(['/', '\\']) || name.starts_with('.') || name.is_empty() {
        fail!(Invalid, "the index names the shard {name:?}, which is not a file beside it");
    }
    Ok(())
}

pub(crate) fn with_files(mut weights: Input, files: &[(String, Blob)]) -> Result<Input> {
    for (name, blob) in files.iter().filter(|(name, _)| !name.split('/').any(|part| part.starts_with('.'))) {
        if name.rsplit_once('.').map_or(name == "LICENSE", |(_, ending)| ENDINGS.contains(&ending)) {
            let mut file =
                InputTensor::dense(Some(name.clone()), RawArray::new(blob, 0, DType::UInt8, vec![blob.len])?)?;
            file.options.layout = LayoutChoice::Ftsf;
            file.options.attributes = Some(Attributes::from_iter([(NOTE.to_owned(), true.into())]));
            weights.tensors.push(file);
        }
    }
    Ok(weights)
}
