//! What a model's folder is stored as. Its configuration, tokenizer and index of shards are kept beside the weights,
//! as vectors of bytes, and each folder with weights becomes a group.

use ndlake_core::{Attributes, Result, fail};

pub(crate) const WEIGHTS: &str = "model.safetensors";
/// What follows the name of a file of weights in that of its index.
pub(crate) const INDEX_ENDING: &str = ".index.json";
/// Marks a tensor that is a file's bytes.
pub(crate) const FILE_NOTE: &str = "_ndlake:file";
/// Of a group: the name of the file in which its folder had the weights, or that of their index.
pub(crate) const WEIGHTS_NOTE: &str = "_ndlake:weights";

pub(crate) fn is_file(attributes: &Attributes) -> bool {
    attributes.contains_key(FILE_NOTE)
}

/// Refuses what would lie outside the folder.
pub(crate) fn check_shard(name: &str) -> Result<()> {
    if name.contains(['/', '\\']) || name.starts_with('.') || name.is_empty() {
        fail!(BadFile, "the index names the shard {name:?}, which is not a file beside it");
    }
    Ok(())
}
