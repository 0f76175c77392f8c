//! The quirks of Zarr metadata as xarray and zarr-python write it: fill values, and numbers that JSON cannot spell.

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

/// The inverse of [`decode_fill_attribute`].
pub(crate) fn encode_fill_attribute(attributes: &mut Attributes, dtype: DType) {
    let number = attributes.get(FILL).and_then(|value| value.as_f64().or_else(|| value.as_str()?.parse().ok()));
    if let Some(number) = number.filter(|_| dtype.kind() == Kind::Float) {
        attributes.insert(FILL.to_owned(), BASE64_STANDARD.encode(f64::to_le_bytes(number)).into());
    }
}

/// Puts the metadata of version 2 in the strict form that zarrs takes. zarrs only has to deliver the bytes
/// of the cells, so times and `bfloat16` are described to it as integers of the same size.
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
        metadata["dtype"] = "<u2".into();
        metadata["fill_value"] = numbers_to_json(DType::UInt16, &dtype.narrow_f64s(&[fill]));
    }
}

/// The words that Python writes into JSON without quotes, although JSON has no such numbers.
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Puts quotes around each bare word of [`NOT_FINITE`], so that the text parses as JSON.
pub(crate) fn quote_non_finite(mut json: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(json.len());
    let mut in_string = false;
    while let Some(&byte) = json.first() {
        let word = NOT_FINITE.into_iter().find(|word| !in_string && json.starts_with(word.as_bytes()));
        // An escape is copied whole, so that an escaped quote does not end its string.
        let len = word.map_or(if byte == b'\\' { json.len().min(2) } else { 1 }, str::len);
        let quote = if word.is_some() { &b"\""[..] } else { b"" };
        out.extend(quote.iter().chain(&json[..len]).chain(quote));

        if byte == b'"' {
            in_string = !in_string;
        }
        json = &json[len..];
    }
    out
}

/// Marks as `float64` each attribute that holds strings, and parses as floats. Those strings are taken to be the words
/// that [`quote_non_finite`] has quoted.
pub(crate) fn note_non_finite(attributes: &mut Attributes) {
    for (key, value) in attributes.clone() {
        let numbers = TypedAttribute::parse(DType::Float64, &value).filter(|_| value.to_string().contains('"'));
        if let Some(numbers) = numbers {
            numbers.put(attributes, &key);
        }
    }
}

/// The text of a `zarr.json`: the attributes, and then the entries of `metadata`. It is joined as text because xarray
/// expects a bare `NaN` or `Infinity` among the attributes, which serde_json cannot write.
pub(crate) fn with_attributes(metadata: &Value, attributes: &Attributes) -> String {
    let text = |(key, value): (&String, &Value)| {
        let is_number = TypedAttribute::noted(attributes, key).is_some_and(|typed| typed.dtype.kind() == Kind::Float);
        let value = if is_number { value.to_string().replace('"', "") } else { value.to_string() };
        format!("{}: {value}", json!(key))
    };
    let entries = Vec::from_iter(ndlake_core::without_notes(attributes).iter().map(text));
    let metadata = format!("{metadata:#}");
    let after_brace = &metadata[1..];
    format!("{{\n  \"attributes\": {{{}}},{after_brace}", entries.join(", "))
}
