//! A tensor of text has no NULL, so a Boolean tensor beside it, its *mask*, marks the cells that were NULL in a file.

use ndlake_core::Attributes;

/// The attribute that marks a tensor as a mask.
const NOTE: &str = "_ndlake:nulls";

/// The name of the mask of the tensor `name`.
pub(crate) fn mask_of(name: &str) -> String {
    format!("{name}_is_null")
}

pub(crate) fn mask_attributes() -> Attributes {
    Attributes::from_iter([(NOTE.to_owned(), true.into())])
}

pub(crate) fn is_mask(attributes: &Attributes) -> bool {
    attributes.contains_key(NOTE)
}
