//! What a model's folder is stored as. Its configuration, tokenizer and index of shards are kept beside the weights,
//! as vectors of bytes, and each folder with weights becomes a group.

use ndlake_core::{Attributes, Result, fail};

/// The usual name of a model's file of weights.
pub(crate) const WEIGHTS: &str = "model.safetensors";
/// The index of a model's shards is named like a file of weights, with this ending added.
pub(crate) const INDEX_ENDING: &str = ".index.json";
/// The attribute that marks a tensor as the bytes of a file.
pub(crate) const FILE_NOTE: &str = "_ndlake:file";
/// The attribute of a group that names the file in which its folder had the weights, or their index.
pub(crate) const WEIGHTS_NOTE: &str = "_ndlake:weights";

/// Whether the tensor with these attributes is the bytes of one of a model's files.
pub(crate) fn is_file(attributes: &Attributes) -> bool {
    attributes.contains_key(FILE_NOTE)
}

/// Refuses the name of a shard unless it is that of a plain file beside the index.
pub(crate) fn check_shard(name: &str) -> Result<()> {
    if name.contains(['/', '\\']) || name.starts_with('.') || name.is_empty() {
        fail!(BadFile, "the index names the shard {name:?}, which is not a file beside it");
    }
    Ok(())
}
