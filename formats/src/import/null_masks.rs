//! Keeping the mask of a text tensor in the shape of the text.
//!
//! A *mask* is the Boolean tensor `NAME_is_null`, which marks the cells that were NULL in a file. A file brings a mask
//! only if it has NULLs, so either the file or the lake may lack one.

use ndlake_core::{DType, Result, Transaction, WriteOptions};

use crate::common::null_masks::{is_mask, mask_attributes, mask_of};
use crate::source::input::InputTensor;

/// Readies the stored masks before a file's tensors are written. If the file `joins` the stored tensors, a mask that
/// only the file has is created for the stored text. If it replaces them, a mask that only the lake has is removed.
///
/// Returns the text tensors that will grow without their masks, for [`extend`].
pub(crate) fn prepare(tx: &mut Transaction, tensors: &[(String, &InputTensor)], joins: bool) -> Result<Vec<String>> {
    let mut unmarked = Vec::new();
    for (name, _) in tensors.iter().filter(|(_, tensor)| tensor.source().dtype().is_text()) {
        let mask = mask_of(name);
        let file_has_mask =
            tensors.iter().any(|(own, tensor)| *own == mask && tensor.options.attributes.as_ref().is_some_and(is_mask));
        match (tx.find(name)?, tx.find(&mask)?, file_has_mask) {
            (Some(text), None, true) if joins => {
                let mut options = WriteOptions::default();
                options.dims = Some(text.dims);
                options.attributes = Some(mask_attributes());
                tx.create(&mask, DType::Bool, &text.shape, &options)?;
            }
            (_, Some(stored), false) if is_mask(&stored.attributes) && joins => unmarked.push(name.clone()),
            (_, Some(stored), false) if is_mask(&stored.attributes) => tx.remove(&mask)?,
            _ => {}
        }
    }
    Ok(unmarked)
}

/// Resizes the masks of the tensors `unmarked` to fit their text, after the file is written.
pub(crate) fn extend(tx: &mut Transaction, unmarked: &[String]) -> Result<()> {
    for name in unmarked {
        if tx.find(&mask_of(name))?.is_some() {
            tx.resize(&mask_of(name), &tx.spec(name)?.shape)?;
        }
    }
    Ok(())
}
