//! Cells as values that compare equal whatever their dtype, so that the labels of two variables can be matched.

use ndlake_core::{DType, Kind, Scalar};

/// An integer if the text is one, and else a float.
pub(super) fn parse_number(text: &str) -> Option<Scalar> {
    let text = text.trim();
    text.parse().map(Scalar::Int).or_else(|_| text.parse().map(Scalar::Float)).ok()
}

/// The integer that [`DType::to_i64s`] gives as these bits.
#[inline]
pub(super) fn widened(dtype: DType, bits: i64) -> i128 {
    if dtype.kind() == Kind::Unsigned { (bits as u64).into() } else { bits.into() }
}

/// One number or text. A decoded time is a number of nanoseconds.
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
    /// A number as a value. NaN is missing, and a whole float equals the integer.
    pub fn of(number: Scalar) -> Value {
        match (number, number.to_f64()) {
            (Scalar::Int(whole), _) => Value::Whole(whole),
            (_, real) if real.is_nan() => Value::Missing,
            (_, real) if real.fract() == 0.0 && real.abs() < 1e38 => Value::Whole(real as i128),
            (_, real) => Value::Real(real.to_bits()),
        }
    }

    pub fn text(text: &[u8]) -> Value {
        let hash = blake3::hash(text);
        Value::Text(std::array::from_fn(|index| hash.as_bytes()[index]))
    }

    pub fn texts(texts: &[String]) -> Vec<Value> {
        texts.iter().map(|text| Value::text(text.as_bytes())).collect()
    }

    /// The stored cells of a buffer as values, without decoding them. A complex cell is two values.
    pub fn all(dtype: DType, cells: &[u8]) -> Vec<Value> {
        match dtype.kind() {
            Kind::Float | Kind::Complex => {
                dtype.to_f64s(cells).into_iter().map(|real| Value::of(Scalar::Float(real))).collect()
            }
            Kind::Text => dtype.texts(cells).map(Value::text).collect(),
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

    /// Whether both are numbers, and this one is less.
    pub fn is_below(self, other: Value) -> bool {
        match (self.number(), other.number()) {
            (Some(Scalar::Int(a)), Some(Scalar::Int(b))) => a < b,
            (Some(a), Some(b)) => a.to_f64() < b.to_f64(),
            _ => false,
        }
    }
}
