//! Converting between the bytes of cells and numbers.

use std::fmt;

use half::{bf16, f16};

use crate::dtype::{DType, Kind};
use crate::error::Result;
use crate::fail;
use crate::small_float::SmallFloat;

/// The value of one cell, wide enough for every dtype. Booleans and times are integers.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Scalar {
    Int(i128),
    Float(f64),
    Complex(f64, f64),
}

impl Scalar {
    /// The nearest real number: the real part of a complex value.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Scalar::Int(value) => value as f64,
            Scalar::Float(value) | Scalar::Complex(value, _) => value,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scalar::Int(value) => write!(f, "{value}"),
            Scalar::Float(value) => write!(f, "{value:?}"),
            Scalar::Complex(re, im) => write!(f, "{re:?}{im:+?}j"),
        }
    }
}

/// Converts each cell of `N` bytes to a value.
fn from_cells<const N: usize, T>(cells: &[u8], convert: impl Fn([u8; N]) -> T) -> Vec<T> {
    cells.as_chunks().0.iter().map(|&cell| convert(cell)).collect()
}

/// Converts each value to a cell of `N` bytes.
fn to_cells<const N: usize, T: Copy>(values: &[T], convert: impl Fn(T) -> [u8; N]) -> Vec<u8> {
    values.iter().map(|&value| convert(value)).collect::<Vec<_>>().into_flattened()
}

impl DType {
    /// Integer, boolean and time cells as `i64`; `uint64` wraps.
    pub fn to_i64s(self, cells: &[u8]) -> Vec<i64> {
        match (self.size(), self.kind() == Kind::Signed) {
            (1, true) => from_cells(cells, |cell| i8::from_le_bytes(cell).into()),
            (1, false) => from_cells(cells, |cell| u8::from_le_bytes(cell).into()),
            (2, true) => from_cells(cells, |cell| i16::from_le_bytes(cell).into()),
            (2, false) => from_cells(cells, |cell| u16::from_le_bytes(cell).into()),
            (4, true) => from_cells(cells, |cell| i32::from_le_bytes(cell).into()),
            (4, false) => from_cells(cells, |cell| u32::from_le_bytes(cell).into()),
            _ => from_cells(cells, i64::from_le_bytes),
        }
    }

    /// The inverse of [`DType::to_i64s`]: keeps the low bytes.
    pub fn narrow_i64s(self, values: &[i64]) -> Vec<u8> {
        match self.size() {
            1 => to_cells(values, |value| [value as u8]),
            2 => to_cells(values, |value| (value as u16).to_le_bytes()),
            4 => to_cells(values, |value| (value as u32).to_le_bytes()),
            _ => to_cells(values, i64::to_le_bytes),
        }
    }

    /// Cells as `f64`, two for each complex cell. Exact for floats; large integers round.
    pub fn to_f64s(self, cells: &[u8]) -> Vec<f64> {
        match self.component() {
            DType::Float64 => from_cells(cells, f64::from_le_bytes),
            DType::Float32 => from_cells(cells, |cell| f32::from_le_bytes(cell).into()),
            DType::Float16 => from_cells(cells, |cell| f16::from_le_bytes(cell).to_f64()),
            DType::BFloat16 => {
                from_cells(cells, |cell| f32::from_bits(u32::from(u16::from_le_bytes(cell)) << 16).into())
            }
            small if let Some(small) = SmallFloat::of(small) => from_cells(cells, |[bits]| small.decode(bits)),
            DType::UInt64 => from_cells(cells, |cell| u64::from_le_bytes(cell) as f64),
            _ => self.to_i64s(cells).into_iter().map(|value| value as f64).collect(),
        }
    }

    /// Rounds to this float type, or to the components of this complex type.
    pub fn narrow_f64s(self, values: &[f64]) -> Vec<u8> {
        match self.component() {
            DType::Float32 => to_cells(values, |value| (value as f32).to_le_bytes()),
            DType::Float16 => to_cells(values, |value| f16::from_f64(value).to_le_bytes()),
            DType::BFloat16 => to_cells(values, |value| bf16::from_f64(value).to_le_bytes()),
            small if let Some(small) = SmallFloat::of(small) => to_cells(values, |value| [small.encode(value)]),
            _ => to_cells(values, f64::to_le_bytes),
        }
    }

    /// The value of one cell; for text, its length.
    pub fn decode(self, cell: &[u8]) -> Scalar {
        let float = |index| self.to_f64s(cell).get(index).copied().unwrap_or_default();
        let int = || self.to_i64s(cell).first().copied().unwrap_or_default();
        match self.kind() {
            Kind::Float => Scalar::Float(float(0)),
            Kind::Complex => Scalar::Complex(float(0), float(1)),
            Kind::Unsigned => Scalar::Int((int() as u64).into()),
            Kind::Bool => Scalar::Int((int() != 0).into()),
            Kind::Signed | Kind::Time | Kind::Text => Scalar::Int(int().into()),
        }
    }

    /// Appends the cell for `value`. Floats round; an integer type takes only what it holds exactly.
    pub fn encode(self, value: Scalar, out: &mut Vec<u8>) -> Result<()> {
        let bits = 8 * self.size() as u32;
        let range = match (self.kind(), value) {
            (Kind::Text, _) => fail!(Invalid, "the number {value} does not fit {self}"),
            (Kind::Complex, Scalar::Complex(re, im)) => return self.encode_floats(&[re, im], out),
            (Kind::Complex, _) => return self.encode_floats(&[value.to_f64(), 0.0], out),
            (_, Scalar::Complex(_, im)) if im != 0.0 => fail!(Invalid, "{value} does not fit {self}"),
            (Kind::Float, _) => return self.encode_floats(&[value.to_f64()], out),
            (Kind::Bool, _) => 0..2,
            (Kind::Unsigned, _) => 0..1i128 << bits,
            (Kind::Signed | Kind::Time, _) => -(1i128 << (bits - 1))..1i128 << (bits - 1),
        };
        let whole = match value {
            Scalar::Int(whole) => Some(whole),
            _ => Some(value.to_f64()).filter(|real| real.fract() == 0.0).map(|real| real as i128),
        };
        match whole.filter(|whole| range.contains(whole)) {
            Some(whole) => out.extend_from_slice(&whole.to_le_bytes()[..self.size()]),
            None => fail!(Invalid, "{value} does not fit {self}"),
        }
        Ok(())
    }

    fn encode_floats(self, values: &[f64], out: &mut Vec<u8>) -> Result<()> {
        match self.component() {
            DType::Float64 => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
            _ => out.extend(self.narrow_f64s(values)),
        }
        Ok(())
    }

    /// One cell as text. A number reads back to the same value, and bytes beyond ASCII are escaped.
    pub fn format(self, cell: &[u8]) -> String {
        match (self, self.decode(cell)) {
            (DType::String, _) => String::from_utf8_lossy(self.texts(cell).next().unwrap_or_default()).into_owned(),
            (DType::Bytes, _) => self.texts(cell).next().unwrap_or_default().escape_ascii().to_string(),
            (DType::Bool, value) => (value != Scalar::Int(0)).to_string(),
            (DType::Float64 | DType::Complex128, value) | (_, value @ Scalar::Int(_)) => value.to_string(),
            (_, Scalar::Float(value)) => format!("{:?}", value as f32),
            (_, Scalar::Complex(re, im)) => format!("{:?}{:+?}j", re as f32, im as f32),
        }
    }

    /// Adds `cell` to `sum`. Integer overflow is an error; booleans are or-ed.
    pub fn add(self, sum: &mut [u8], cell: &[u8]) -> Result<()> {
        let total = match (self.decode(sum), self.decode(cell)) {
            (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(if self == DType::Bool { a | b } else { a + b }),
            (Scalar::Complex(a, b), Scalar::Complex(c, d)) => Scalar::Complex(a + c, b + d),
            (a, b) => Scalar::Float(a.to_f64() + b.to_f64()),
        };
        let mut bytes = Vec::with_capacity(sum.len());
        self.encode(total, &mut bytes)?;
        sum.copy_from_slice(&bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_floats_survive_widening() {
        for &dtype in DType::PLAIN.iter().filter(|dtype| dtype.kind() == Kind::Float && dtype.size() < 4) {
            for bits in 0..1u32 << (8 * dtype.size()) {
                let cell = &bits.to_le_bytes()[..dtype.size()];
                let wide = dtype.to_f64s(cell);
                assert!(wide[0].is_nan() || dtype.narrow_f64s(&wide) == cell, "{dtype} {bits:#x}");
            }
        }
    }

    #[test]
    fn float8_matches_its_definition() {
        assert_eq!(DType::Float8E4M3Fn.to_f64s(&[0x7e, 0x01, 0x38, 0xb8]), [448.0, 1.0 / 512.0, 1.0, -1.0]);
        assert_eq!(DType::Float8E4M3Fn.narrow_f64s(&[1.0625, 1.1875, 500.0]), [0x38, 0x3a, 0x7f]);
        assert_eq!(DType::Float8E5M2.narrow_f64s(&[57344.0, 1e9]), [0x7b, 0x7c]);
    }
}
