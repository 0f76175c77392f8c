//! Cells as values that compare equal whatever their dtype.

use ndlake_core::{Attributes, DType, Kind, Scalar};
use serde_json::Value as Json;

/// A number, or a time in nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Value {
    Missing,
    Whole(i128),
    /// The bits of a float that is not whole.
    Real(u64),
    /// A digest of a string or of bytes.
    Text([u8; 16]),
}

impl Value {
    pub fn of(number: Scalar) -> Value {
        match (number, number.to_f64()) {
            (Scalar::Int(whole), _) => Value::Whole(whole),
            (_, real) if real.is_nan() => Value::Missing,
            (_, real) if real.fract() == 0.0 && real.abs() < 1e38 => Value::Whole(real as i128),
            (_, real) => Value::Real(real.to_bits()),
        }
    }

    /// A complex cell is two values.
    pub fn all(dtype: DType, cells: &[u8]) -> Vec<Value> {
        match dtype.kind() {
            Kind::Float | Kind::Complex => {
                dtype.to_f64s(cells).into_iter().map(|real| Value::of(Scalar::Float(real))).collect()
            }
            Kind::Text => dtype
                .texts(cells)
                .map(|text| {
                    Value::Text(std::array::from_fn({
                        let hash = blake3::hash(text);
                        move |index| hash.as_bytes()[index]
                    }))
                })
                .collect(),
            Kind::Unsigned => {
                dtype.to_i64s(cells).into_iter().map(|whole| Value::Whole((whole as u64).into())).collect()
            }
            _ => dtype.to_i64s(cells).into_iter().map(|whole| Value::Whole(whole.into())).collect(),
        }
    }

    pub fn number(self) -> Option<Scalar> {
        match self {
            Value::Missing | Value::Text(_) => None,
            Value::Whole(whole) => Some(Scalar::Int(whole)),
            Value::Real(bits) => Some(Scalar::Float(f64::from_bits(bits))),
        }
    }

    pub fn is_below(self, other: Value) -> bool {
        match (self.number(), other.number()) {
            (Some(Scalar::Int(a)), Some(Scalar::Int(b))) => a < b,
            (Some(a), Some(b)) => a.to_f64() < b.to_f64(),
            _ => false,
        }
    }
}

pub(crate) fn numbers(value: Option<&Json>) -> Vec<Scalar> {
    match value {
        Some(Json::Array(items)) => items.iter().flat_map(|item| numbers(Some(item))).collect(),
        Some(Json::Number(number)) => {
            number.as_i128().map(Scalar::Int).or(number.as_f64().map(Scalar::Float)).into_iter().collect()
        }
        Some(Json::String(text)) => text.parse().map(Scalar::Float).into_iter().collect(),
        _ => Vec::new(),
    }
}

/// The values of `dtype` that mark a missing cell.
pub(crate) fn missing_values(dtype: DType, attributes: &Attributes) -> Vec<Scalar> {
    let as_stored = |value| {
        let mut cell = Vec::new();
        dtype.encode(value, &mut cell).ok().map(|()| dtype.decode(&cell))
    };
    ["_FillValue", "missing_value"].iter().flat_map(|key| numbers(attributes.get(*key))).filter_map(as_stored).collect()
}
