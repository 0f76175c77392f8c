//! What writers of Zarr metadata mean by what they write.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ndlake_core::{Attributes, DType, Kind, TypedAttribute};
use serde_json::{Value, json};

use crate::source::input::numbers_to_json;

const FILL: &str = "_FillValue";

/// In version 3, xarray writes a float's `_FillValue` as the Base64 of a double, and reads nothing else.
pub(crate) fn decode_fill_attribute(attributes: &mut Attributes, dtype: DType) {
    let decoded = attributes.get(FILL).and_then(Value::as_str).and_then(|text| BASE64_STANDARD.decode(text).ok());
    if let Some(double) = decoded.filter(|bytes| bytes.len() == 8 && dtype.kind() == Kind::Float) {
        TypedAttribute::flat(DType::Float64, double).put(attributes, FILL);
    }
}

pub(crate) fn encode_fill_attribute(attributes: &mut Attributes, dtype: DType) {
    let number = attributes.get(FILL).and_then(|value| value.as_f64().or_else(|| value.as_str()?.parse().ok()));
    if let Some(number) = number.filter(|_| dtype.kind() == Kind::Float) {
        attributes.insert(FILL.to_owned(), BASE64_STANDARD.encode(f64::to_le_bytes(number)).into());
    }
}

/// Puts the metadata of version 2 in the strict form that zarrs takes. Only the bytes of cells matter to it.
pub(crate) fn tidy_version_2(metadata: &mut Value, dtype: DType) {
    let Some(descr) = metadata["dtype"].as_str().map(str::to_owned) else { return };

    let fill = &metadata["fill_value"];
    let number = fill.as_f64().or_else(|| fill.as_str()?.parse().ok()).filter(|number: &f64| number.is_finite());
    metadata["fill_value"] = match (dtype.kind(), number) {
        (Kind::Complex, _) if fill.is_null() => json!([0.0, 0.0]),
        (Kind::Time, _) if fill == "NaT" => i64::MIN.into(),
        (Kind::Signed | Kind::Unsigned, Some(number)) if !fill.is_i64() && !fill.is_u64() && number.fract() == 0.0 => {
            (number as i64).into()
        }
        (Kind::Float, Some(number)) => number.into(),
        _ => fill.clone(),
    };
    let order = if descr.starts_with('>') { '>' } else { '<' };
    if dtype.kind() == Kind::Time {
        metadata["dtype"] = format!("{order}i8").into();
    } else if dtype == DType::BFloat16 {
        let fill = number.or_else(|| metadata["fill_value"].as_str()?.parse().ok()).unwrap_or(0.0);
        (metadata["dtype"], metadata["fill_value"]) =
            ("<u2".into(), numbers_to_json(DType::UInt16, &dtype.narrow_f64s(&[fill])));
    }
}

/// Python writes NaN and the infinities into JSON bare.
pub(crate) const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Says of each attribute that was such a bare word, or a list with one, that it is numbers.
pub(crate) fn note_non_finite(attributes: &mut Attributes) {
    for (key, value) in attributes.clone() {
        let numbers = TypedAttribute::parse(DType::Float64, &value).filter(|_| value.to_string().contains('"'));
        numbers.into_iter().for_each(|numbers| numbers.put(attributes, &key));
    }
}

/// A document with the attributes of a node. Their numbers that are not finite are bare, as xarray expects.
pub(crate) fn with_attributes(metadata: &Value, attributes: &Attributes) -> String {
    let text = |(key, value): (&String, &Value)| {
        let is_number = TypedAttribute::noted(attributes, key).is_some_and(|typed| typed.dtype.kind() == Kind::Float);
        format!("{}: {}", json!(key), if is_number { value.to_string().replace('"', "") } else { value.to_string() })
    };
    let entries = Vec::from_iter(ndlake_core::without_notes(attributes).iter().map(text));
    format!("{{\n  \"attributes\": {{{}}},{}", entries.join(", "), &format!("{metadata:#}")[1..])
}
