//! The names of the attributes that the decoder reads, and readers for their values.

use ndlake_core::{Attributes, Scalar};
use serde_json::Value as Json;

/// The attributes that say how numbers are packed into a dtype.
pub(crate) const PACKING: [&str; 5] = ["scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"];

/// The attributes that say what the unpacked numbers measure.
pub(crate) const UNITS: [&str; 2] = ["units", "calendar"];

/// The attributes that say which stored numbers are valid.
pub(crate) const VALIDITY: [&str; 3] = ["valid_range", "valid_min", "valid_max"];

/// The attributes that give the least and the greatest number, and so hold only in one unit.
pub(crate) const RANGES: [&str; 4] = ["valid_range", "valid_min", "valid_max", "actual_range"];

/// The attributes that give names to numbers.
pub(super) const FLAGS: [&str; 3] = ["flag_meanings", "flag_values", "flag_masks"];

/// The attribute that has the names and numbers of an enum.
pub(super) const ENUM: &str = "_enum";

/// Whether an attribute belongs with the cells that it came with, and must not be put on others.
pub(crate) fn says_how_to_decode(key: &str) -> bool {
    // `_dtype:KEY` holds the dtype of the attribute `KEY`, and goes with it. Keys that begin with `_ndlake:` are
    // ndlake's hidden attributes, and those with `_char_` describe NetCDF's characters.
    let key = key.strip_prefix("_dtype:").unwrap_or(key);
    let mut keys = PACKING.iter().chain(&UNITS).chain(&RANGES).chain(&[ENUM, "dtype"]);
    keys.any(|known| *known == key) || key.starts_with("_ndlake:") || key.starts_with("_char_")
}

/// The attributes that name no other variable, and so stay true of a copy in another group.
pub fn without_references(attributes: &Attributes) -> Attributes {
    const NAMING: [&str; 7] =
        ["coordinates", "bounds", "climatology", "edges", "grid_mapping", "formula_terms", "ancillary_variables"];
    let mut kept = attributes.clone();
    kept.retain(|key, _| !NAMING.contains(&key.as_str()));
    kept
}

/// The attributes that name no other variable, and also stay true of the decoded values.
pub fn descriptions(attributes: &Attributes) -> Attributes {
    let has_dates = text(attributes, "units").is_some_and(|units| units.contains(" since "));
    let mut kept = without_references(attributes);
    kept.retain(|key, _| !says_how_to_decode(key) || key == "units" && !has_dates);
    kept
}

/// The value of an attribute, if it is a string.
pub(crate) fn text<'a>(attributes: &'a Attributes, key: &str) -> Option<&'a str> {
    attributes.get(key)?.as_str()
}

/// The numbers of an attribute that has one or a list of them.
pub(crate) fn numbers(attributes: &Attributes, key: &str) -> Vec<Scalar> {
    fn of(value: &Json) -> Vec<Scalar> {
        match value {
            Json::Array(items) => items.iter().flat_map(of).collect(),
            Json::Number(number) => {
                Vec::from_iter(number.as_i128().map(Scalar::Int).or(number.as_f64().map(Scalar::Float)))
            }
            Json::String(text) => Vec::from_iter(text.trim().parse().map(Scalar::Float)),
            _ => Vec::new(),
        }
    }
    attributes.get(key).map(of).unwrap_or_default()
}
