//! What writers of Zarr metadata mean by what they write.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ndlake_core::{Attributes, DType, Kind};
use serde_json::{Value, json};

use crate::input::numbers_to_json;

const FILL: &str = "_FillValue";

/// In version 3, xarray writes a float's `_FillValue` as the Base64 of a double, and reads nothing else.
pub(crate) fn decode_fill_attribute(attributes: &mut Attributes, dtype: DType) {
    let decoded = attributes.get(FILL).and_then(Value::as_str).and_then(|text| BASE64_STANDARD.decode(text).ok());
    if let Some(double) = decoded.filter(|bytes| bytes.len() == 8 && dtype.kind() == Kind::Float) {
        attributes.insert(FILL.to_owned(), numbers_to_json(DType::Float64, &double));
    }
}

pub(crate) fn encode_fill_attribute(attributes: &mut Attributes, dtype: DType) {
    let number = attributes.get(FILL).and_then(|value| value.as_f64().or_else(|| value.as_str()?.parse().ok()));
    if let Some(number) = number.filter(|_| dtype.kind() == Kind::Float) {
        attributes.insert(FILL.to_owned(), BASE64_STANDARD.encode(f64::to_le_bytes(number)).into());
    }
}

/// Puts the metadata of version 2 in the strict form that zarrs takes. Only the bytes of cells matter to it.
pub(crate) fn tidy_version_2(metadata: &mut Value, dtype: DType, has_nested_chunks: bool) {
    let Some(descr) = metadata["dtype"].as_str().map(str::to_owned) else { return };
    if metadata["dimension_separator"].is_null() && has_nested_chunks {
        metadata["dimension_separator"] = "/".into();
    }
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
