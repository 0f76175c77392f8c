//! Keeping the mask of a text tensor's NULLs as long as the text. A file brings a mask only if it has NULLs.

use ndlake_core::{DType, Result, Transaction, WriteOptions};

use crate::common::null_masks::{is_mask, mask_attributes, mask_of};
use crate::source::input::InputTensor;

/// Before a file is written. Returns the tensors whose stored masks the file will not add to.
pub(crate) fn prepare(tx: &mut Transaction, tensors: &[(String, &InputTensor)], joins: bool) -> Result<Vec<String>> {
    let mut unmarked = Vec::new();
    for (name, _) in tensors.iter().filter(|(_, tensor)| tensor.source().dtype().is_text()) {
        let mask = mask_of(name);
        let comes =
            tensors.iter().any(|(own, tensor)| *own == mask && tensor.options.attributes.as_ref().is_some_and(is_mask));
        match (tx.find(name)?, tx.find(&mask)?, comes) {
            (Some(text), None, true) if joins => {
                let mut options = WriteOptions::default();
                (options.dims, options.attributes) = (Some(text.dims), Some(mask_attributes()));
                tx.create(&mask, DType::Bool, &text.shape, &options)?;
            }
            (_, Some(stored), false) if is_mask(&stored.attributes) && joins => unmarked.push(name.clone()),
            (_, Some(stored), false) if is_mask(&stored.attributes) => tx.remove(&mask)?,
            _ => {}
        }
    }
    Ok(unmarked)
}

/// After it is written.
pub(crate) fn extend(tx: &mut Transaction, unmarked: &[String]) -> Result<()> {
    for name in unmarked {
        if tx.find(&mask_of(name))?.is_some() {
            tx.resize(&mask_of(name), &tx.spec(name)?.shape)?;
        }
    }
    Ok(())
}
