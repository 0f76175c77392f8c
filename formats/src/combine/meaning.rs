//! Whether new cells mean what the stored ones do.

use ndlake_core::{Attributes, CF_PACKING, CF_UNITS, Result, TensorSpec, WriteOptions, fail};

/// Refuses cells whose dimensions, packing, units or missing values differ from the stored ones.
pub(crate) fn check_meaning(stored: &TensorSpec, own: &WriteOptions, except: &[&str]) -> Result<()> {
    if let Some(dims) = own.dims.as_ref().filter(|dims| !stored.dims.is_empty() && **dims != stored.dims) {
        fail!(Invalid, "its dimensions are {dims:?} in the file but {:?} in the lake", stored.dims);
    }
    let Some(attributes) = &own.attributes else { return Ok(()) };
    // NaN stands for a missing value whether or not an attribute says so.
    let show = |attributes: &Attributes, key| {
        attributes.get(key).filter(|value| *value != "NaN").map_or("absent".to_owned(), |value| {
            value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string())
        })
    };
    match CF_PACKING
        .into_iter()
        .chain(CF_UNITS)
        .find(|key| !except.contains(key) && show(attributes, *key) != show(&stored.attributes, *key))
    {
        Some(key) => fail!(
            Invalid,
            "the attribute {key} is {} in the file but {} in the lake, so the same values would mean something else",
            show(attributes, key),
            show(&stored.attributes, key)
        ),
        None => Ok(()),
    }
}
