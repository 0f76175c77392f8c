//! Attributes that keep their dtype. The value is plain JSON, as any reader expects, and the dtype stands
//! beside it under `_dtype:KEY`. A note that its value does not fit is ignored.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ndlake_array::{DType, Kind, MAX_RANK, Scalar, volume};
use serde_json::Value;

use crate::attributes::{Attributes, NOTE_PREFIX};

const PREFIX: &str = "_dtype:";
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// An attribute as an array of any rank.
#[derive(Debug, Clone, PartialEq)]
pub struct TypedAttribute {
    /// The type of its cells.
    pub dtype: DType,
    /// Empty for a single value.
    pub shape: Vec<u64>,
    /// Little-endian, and in C order.
    pub cells: Vec<u8>,
}

/// The attributes as they are shown and exported: without the notes of their dtypes, and without those
/// under `_ndlake:`, in which adapters keep what only they need.
pub fn without_notes(attributes: &Attributes) -> Attributes {
    attributes
        .clone()
        .into_iter()
        .filter(|(key, _)| !key.starts_with(PREFIX) && !key.starts_with(NOTE_PREFIX))
        .collect()
}

pub(crate) fn without_stale_types(attributes: &Attributes) -> Attributes {
    let is_live =
        |key: &str| key.strip_prefix(PREFIX).is_none_or(|key| TypedAttribute::noted(attributes, key).is_some());
    attributes.clone().into_iter().filter(|(key, _)| is_live(key)).collect()
}

/// `new` on top of `old`. A value that is replaced does not pass its dtype on.
pub fn overlaid(mut old: Attributes, new: Attributes) -> Attributes {
    new.keys().for_each(|key| drop(old.remove(&format!("{PREFIX}{key}"))));
    old.into_iter().chain(new).collect()
}

/// JSON has no number for NaN, the infinities and complex numbers, so those are text.
fn to_json(dtype: DType, cell: &[u8]) -> Value {
    match (dtype, dtype.decode(cell)) {
        (DType::String, _) => dtype.format(cell).into(),
        (DType::Bytes, _) => BASE64_STANDARD.encode(dtype.texts(cell).next().unwrap_or_default()).into(),
        (DType::Bool, value) => (value != Scalar::Int(0)).into(),
        (_, Scalar::Int(value)) => i64::try_from(value).map_or(Value::from(value as u64), Value::from),
        (_, Scalar::Float(value)) if value.is_finite() => value.into(),
        (_, other) => other.to_string().replace("inf", "Infinity").replace("NaNj", "+NaNj").into(),
    }
}

fn from_json(dtype: DType, value: &Value, cells: &mut Vec<u8>) -> Option<()> {
    let number = match (dtype.kind(), value) {
        (Kind::Text, Value::String(text)) if dtype == DType::String => {
            return dtype.push_text(text.as_bytes(), cells).ok();
        }
        (Kind::Text, Value::String(text)) => return dtype.push_text(&BASE64_STANDARD.decode(text).ok()?, cells).ok(),
        (Kind::Bool, _) => Scalar::Int(value.as_bool()?.into()),
        (Kind::Float, Value::String(text)) if NOT_FINITE.contains(&&**text) => Scalar::Float(text.parse().ok()?),
        (Kind::Complex, Value::String(text)) => {
            let text = text.strip_suffix('j')?;
            let parts = |(at, _)| Some(Scalar::Complex(text[..at].parse().ok()?, text[at..].parse().ok()?));
            text.rmatch_indices(['+', '-']).find_map(parts)?
        }
        (_, Value::Number(number)) => number.as_i128().map(Scalar::Int).or(number.as_f64().map(Scalar::Float))?,
        _ => return None,
    };
    let start = cells.len();
    dtype.encode(number, cells).ok()?;
    (!value.is_f64() || dtype.decode(&cells[start..]).to_f64() == number.to_f64()).then_some(())
}

/// The shape of nested lists and their items, if they are regular.
fn flatten(value: &Value) -> Option<(Vec<u64>, Vec<&Value>)> {
    let mut shape = Vec::new();
    let mut items = vec![value];
    while let Some(len) = items.first().and_then(|first| first.as_array()).map(Vec::len) {
        let lists = items.iter().map(|item| item.as_array().filter(|list| list.len() == len));
        items = lists.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect();
        shape.push(len as u64);
    }
    (shape.len() <= MAX_RANK).then_some((shape, items))
}

impl TypedAttribute {
    /// A single value if there is one cell, and otherwise a list.
    pub fn flat(dtype: DType, cells: Vec<u8>) -> Self {
        let count = dtype.count(&cells) as u64;
        TypedAttribute { dtype, shape: Vec::from_iter((count != 1).then_some(count)), cells }
    }

    /// Reads what [`TypedAttribute::to_json`] gave; `None` unless the dtype holds it exactly.
    pub fn parse(dtype: DType, value: &Value) -> Option<Self> {
        let (shape, items) = flatten(value)?;
        let mut cells = Vec::new();
        items.into_iter().try_for_each(|item| from_json(dtype, item, &mut cells))?;
        Some(TypedAttribute { dtype, shape, cells })
    }

    /// An attribute whose dtype has been noted.
    pub fn noted(attributes: &Attributes, key: &str) -> Option<Self> {
        Self::parse(attributes.get(&format!("{PREFIX}{key}"))?.as_str()?.parse().ok()?, attributes.get(key)?)
    }

    /// An attribute in its noted dtype, or else in the one that its JSON suggests. `None` if it is no array.
    pub fn of(attributes: &Attributes, key: &str) -> Option<Self> {
        let suggested = [DType::Int64, DType::UInt64, DType::Float64, DType::Bool, DType::String];
        Self::noted(attributes, key).or_else(|| {
            let value = attributes.get(key)?;
            let has_floats = flatten(value)?.1.iter().any(|item| item.is_f64());
            suggested[if has_floats { 2 } else { 0 }..].iter().find_map(|&dtype| Self::parse(dtype, value))
        })
    }

    /// The value as JSON: nested lists, with text for what JSON lacks, and bytes in Base64.
    pub fn to_json(&self) -> Value {
        let mut items: Vec<Value> = self.dtype.split(&self.cells).map(|cell| to_json(self.dtype, cell)).collect();
        if volume(&self.shape) == 0 {
            return Value::Array(Vec::new());
        }
        for &len in self.shape.iter().rev() {
            items = items.chunks(len as usize).map(|list| list.to_vec().into()).collect();
        }
        items.pop().unwrap_or_default()
    }

    /// Sets an attribute, with a note of its dtype unless JSON says as much.
    pub fn put(&self, attributes: &mut Attributes, key: &str) {
        let value = self.to_json();
        let note = format!("{PREFIX}{key}");
        let is_plain = match self.dtype {
            DType::String => Self::parse(DType::Float64, &value).is_none(),
            DType::Int64 | DType::Float64 | DType::Bool => !value.is_array() && !value.is_string(),
            _ => false,
        };
        attributes.insert(key.to_owned(), value);
        if is_plain {
            attributes.remove(&note)
        } else {
            attributes.insert(note, self.dtype.to_string().into())
        };
    }
}
