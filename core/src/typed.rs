//! Attributes that keep their dtype. The value is plain JSON, as any reader expects, and a *note* under the key
//! `_dtype:KEY` names the dtype. A note is ignored if the value does not fit that dtype.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ndlake_array::{DType, Kind, MAX_RANK, Scalar, volume};
use serde_json::Value;

use crate::attributes::{Attributes, NOTE_PREFIX};

const DTYPE_PREFIX: &str = "_dtype:";
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// The value of an attribute as an array with a dtype.
///
/// JSON cannot tell a `float32` from a `float64`, so [`put`](TypedAttribute::put) stores the dtype in a second
/// attribute, `_dtype:KEY`, and [`of`](TypedAttribute::of) reads both back.
#[derive(Debug, Clone, PartialEq)]
pub struct TypedAttribute {
    /// The type of its cells.
    pub dtype: DType,
    /// The length of each axis; empty for a single value.
    pub shape: Vec<u64>,
    /// The bytes of the cells, little-endian and in C order.
    pub cells: Vec<u8>,
}

/// The attributes as users should see them, without ndlake's own notes: the keys under `_dtype:`, which record dtypes,
/// and those under `_ndlake:`, in which adapters keep what only they need.
pub fn without_notes(attributes: &Attributes) -> Attributes {
    attributes
        .clone()
        .into_iter()
        .filter(|(key, _)| !key.starts_with(DTYPE_PREFIX) && !key.starts_with(NOTE_PREFIX))
        .collect()
}

/// The attributes without the dtype notes whose value is gone or no longer fits.
pub(crate) fn without_stale_types(attributes: &Attributes) -> Attributes {
    let is_live =
        |key: &str| key.strip_prefix(DTYPE_PREFIX).is_none_or(|key| TypedAttribute::noted(attributes, key).is_some());
    attributes.clone().into_iter().filter(|(key, _)| is_live(key)).collect()
}

/// Merges two sets of attributes. Where both have a key, `new` wins, and the dtype recorded for the old value is
/// dropped.
pub fn overlaid(mut old: Attributes, new: Attributes) -> Attributes {
    for key in new.keys() {
        old.remove(&format!("{DTYPE_PREFIX}{key}"));
    }
    old.into_iter().chain(new).collect()
}

/// One cell as JSON. JSON has no number for NaN, the infinities and complex numbers, so those become text.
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

/// Appends the cell that `value` stands for to `cells`. Returns `None` unless the dtype holds it exactly.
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
    let is_exact = !value.is_f64() || dtype.decode(&cells[start..]).to_f64() == number.to_f64();
    is_exact.then_some(())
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
    /// Makes a single value if `cells` holds one cell, and otherwise a list.
    pub fn flat(dtype: DType, cells: Vec<u8>) -> Self {
        let count = dtype.count(&cells) as u64;
        let shape = if count == 1 { Vec::new() } else { vec![count] };
        TypedAttribute { dtype, shape, cells }
    }

    /// Reads JSON such as [`TypedAttribute::to_json`] gives. Returns `None` unless `dtype` holds every value exactly.
    pub fn parse(dtype: DType, value: &Value) -> Option<Self> {
        let (shape, items) = flatten(value)?;
        let mut cells = Vec::new();
        for item in items {
            from_json(dtype, item, &mut cells)?;
        }
        Some(TypedAttribute { dtype, shape, cells })
    }

    /// Reads the attribute `key` in its recorded dtype. Returns `None` if it has none, or its value does not fit that
    /// dtype.
    pub fn noted(attributes: &Attributes, key: &str) -> Option<Self> {
        let note = attributes.get(&format!("{DTYPE_PREFIX}{key}"))?;
        let dtype = note.as_str()?.parse().ok()?;
        Self::parse(dtype, attributes.get(key)?)
    }

    /// Reads the attribute `key` in its recorded dtype, or else in the one that its JSON suggests. Returns `None` if it
    /// is missing, or is neither a single value nor a regular array.
    pub fn of(attributes: &Attributes, key: &str) -> Option<Self> {
        let suggested = [DType::Int64, DType::UInt64, DType::Float64, DType::Bool, DType::String];
        Self::noted(attributes, key).or_else(|| {
            let value = attributes.get(key)?;
            let (_, items) = flatten(value)?;
            // A whole number that is written as a float stays a float, so the two integer dtypes are skipped.
            let has_floats = items.iter().any(|item| item.is_f64());
            let candidates = if has_floats { &suggested[2..] } else { &suggested[..] };
            candidates.iter().find_map(|&dtype| Self::parse(dtype, value))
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

    /// Sets the attribute `key` to this value, and records the dtype unless the JSON alone implies it.
    pub fn put(&self, attributes: &mut Attributes, key: &str) {
        let value = self.to_json();
        let note = format!("{DTYPE_PREFIX}{key}");
        let is_plain = match self.dtype {
            // Without a note, text such as "NaN" would be read back as a float.
            DType::String => Self::parse(DType::Float64, &value).is_none(),
            DType::Int64 | DType::Float64 | DType::Bool => !value.is_array() && !value.is_string(),
            _ => false,
        };
        attributes.insert(key.to_owned(), value);
        if is_plain {
            attributes.remove(&note);
        } else {
            attributes.insert(note, self.dtype.to_string().into());
        }
    }
}
