//! Whether new cells mean what the stored ones do.

use ndlake_core::{Attributes, MeaningChange, Result, TensorSpec, WriteOptions, fail};

/// Refuses cells whose dimensions, packing, units or missing values differ from the stored ones.
/// What `own` leaves unsaid is taken to be the same.
pub fn check_meaning(stored: &TensorSpec, own: &WriteOptions) -> Result<()> {
    check_dims(&stored.dims, own.dims.as_deref())?;
    own.attributes.as_ref().map_or(Ok(()), |attributes| check_attributes(&stored.attributes, attributes))
}

pub(crate) fn check_dims(stored: &[String], own: Option<&[String]>) -> Result<()> {
    match own {
        Some(dims) if !stored.is_empty() && dims != stored => {
            fail!(Invalid, "the new cells have the dimensions {dims:?}, and the stored ones {stored:?}")
        }
        _ => Ok(()),
    }
}

pub(crate) fn check_attributes(stored: &Attributes, own: &Attributes) -> Result<()> {
    let describe = |MeaningChange { key, old, new, .. }| {
        format!("the attribute {key} is {new} for the new cells but {old} in the lake")
    };
    let changes: Vec<String> = MeaningChange::between(stored, own).map(describe).collect();
    if !changes.is_empty() {
        fail!(Invalid, "{}, so the same values would mean something else", changes.join(", and "));
    }
    Ok(())
}
