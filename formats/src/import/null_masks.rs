//! The tensors that mark the NULLs of text. A file has one only if it has NULLs, and the lake's must stay as
//! long as its text.

use ndlake_core::{Attributes, DType, Result, Transaction, WriteOptions};

use crate::source::input::InputTensor;

const NOTE: &str = "_ndlake:nulls";

pub(crate) fn mask_of(name: &str) -> String {
    format!("{name}_is_null")
}

pub(crate) fn mask_attributes() -> Attributes {
    Attributes::from_iter([(NOTE.to_owned(), true.into())])
}

/// Before a file is written. Returns the tensors whose stored masks the file will not add to.
pub(crate) fn prepare(tx: &mut Transaction, tensors: &[(String, &InputTensor)], joins: bool) -> Result<Vec<String>> {
    let is_mask = |attributes: &Attributes| attributes.contains_key(NOTE);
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
