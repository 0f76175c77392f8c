//! The types of cells, with their NumPy names.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::fail;

/// The type of a tensor's cells. Cells are little-endian everywhere in this library.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Float16,
    BFloat16,
    Float32,
    Float64,
    Float8E4M3Fn,
    Float8E5M2,
    Complex64,
    Complex128,
    DateTime64(TimeUnit),
    TimeDelta64(TimeUnit),
    Float8E4M3Fnuz,
    Float8E5M2Fnuz,
    Float8E8M0Fnu,
    /// One number in the low half of each byte.
    Float4E2M1Fn,
    /// UTF-8 of any length; see [`DType::is_text`].
    String,
    Bytes,
}

/// Families of dtypes whose values behave alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Kind {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
    /// Counts of a time unit; `i64::MIN` is "not a time".
    Time,
    /// Strings and bytes.
    Text,
}

/// A NumPy time unit with its multiplier, such as `ns` or `6h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TimeUnit {
    base: &'static str,
    multiple: u32,
}

impl TimeUnit {
    /// The NumPy code: one of `Y M W D h m s ms us ns ps fs as`.
    pub fn base(self) -> &'static str {
        self.base
    }

    /// How many base units make one tick.
    pub fn multiple(self) -> u32 {
        self.multiple
    }
}

impl FromStr for TimeUnit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const BASES: [&str; 13] = ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"];
        let code = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &text[..text.len() - code.len()];
        let multiple = if digits.is_empty() { Some(1) } else { digits.parse().ok().filter(|&m| m > 0) };
        match (BASES.into_iter().find(|&base| base == code), multiple) {
            (Some(base), Some(multiple)) => Ok(TimeUnit { base, multiple }),
            _ => fail!(Invalid, "unknown time unit {text:?}; use one of {}", BASES.join(", ")),
        }
    }
}

impl fmt::Display for TimeUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.multiple {
            1 => f.write_str(self.base),
            multiple => write!(f, "{multiple}{}", self.base),
        }
    }
}

/// What is fixed for a dtype.
struct Facts {
    /// NumPy's name, without a time unit.
    name: &'static str,
    kind: Kind,
    size: usize,
}

impl DType {
    /// Every dtype of booleans and numbers.
    pub const PLAIN: &'static [DType] = {
        use DType::*;
        &[
            Bool,
            Int8,
            Int16,
            Int32,
            Int64,
            UInt8,
            UInt16,
            UInt32,
            UInt64,
            Float16,
            BFloat16,
            Float32,
            Float64,
            Float8E4M3Fn,
            Float8E5M2,
            Complex64,
            Complex128,
            Float8E4M3Fnuz,
            Float8E5M2Fnuz,
            Float8E8M0Fnu,
            Float4E2M1Fn,
        ]
    };

    #[inline]
    fn facts(self) -> Facts {
        match self {
            DType::Bool => Facts { name: "bool", kind: Kind::Bool, size: 1 },
            DType::Int8 => Facts { name: "int8", kind: Kind::Signed, size: 1 },
            DType::Int16 => Facts { name: "int16", kind: Kind::Signed, size: 2 },
            DType::Int32 => Facts { name: "int32", kind: Kind::Signed, size: 4 },
            DType::Int64 => Facts { name: "int64", kind: Kind::Signed, size: 8 },
            DType::UInt8 => Facts { name: "uint8", kind: Kind::Unsigned, size: 1 },
            DType::UInt16 => Facts { name: "uint16", kind: Kind::Unsigned, size: 2 },
            DType::UInt32 => Facts { name: "uint32", kind: Kind::Unsigned, size: 4 },
            DType::UInt64 => Facts { name: "uint64", kind: Kind::Unsigned, size: 8 },
            DType::Float16 => Facts { name: "float16", kind: Kind::Float, size: 2 },
            DType::BFloat16 => Facts { name: "bfloat16", kind: Kind::Float, size: 2 },
            DType::Float32 => Facts { name: "float32", kind: Kind::Float, size: 4 },
            DType::Float64 => Facts { name: "float64", kind: Kind::Float, size: 8 },
            DType::Float8E4M3Fn => Facts { name: "float8_e4m3fn", kind: Kind::Float, size: 1 },
            DType::Float8E5M2 => Facts { name: "float8_e5m2", kind: Kind::Float, size: 1 },
            DType::Float8E4M3Fnuz => Facts { name: "float8_e4m3fnuz", kind: Kind::Float, size: 1 },
            DType::Float8E5M2Fnuz => Facts { name: "float8_e5m2fnuz", kind: Kind::Float, size: 1 },
            DType::Float8E8M0Fnu => Facts { name: "float8_e8m0fnu", kind: Kind::Float, size: 1 },
            DType::Float4E2M1Fn => Facts { name: "float4_e2m1fn", kind: Kind::Float, size: 1 },
            DType::String => Facts { name: "string", kind: Kind::Text, size: 4 },
            DType::Bytes => Facts { name: "bytes", kind: Kind::Text, size: 4 },
            DType::Complex64 => Facts { name: "complex64", kind: Kind::Complex, size: 8 },
            DType::Complex128 => Facts { name: "complex128", kind: Kind::Complex, size: 16 },
            DType::DateTime64(_) => Facts { name: "datetime64", kind: Kind::Time, size: 8 },
            DType::TimeDelta64(_) => Facts { name: "timedelta64", kind: Kind::Time, size: 8 },
        }
    }

    /// The family of this dtype.
    #[inline]
    pub fn kind(self) -> Kind {
        self.facts().kind
    }

    /// Bytes per cell. A text cell is a four-byte length and then its content, and only the length counts here.
    #[inline]
    pub fn size(self) -> usize {
        self.facts().size
    }

    /// The type of each half of a complex cell; any other dtype is its own component.
    #[inline]
    pub fn component(self) -> DType {
        match self {
            DType::Complex64 => DType::Float32,
            DType::Complex128 => DType::Float64,
            other => other,
        }
    }

    /// Turns big-endian cells into little-endian ones, or back.
    pub fn swap_bytes(self, cells: &mut [u8]) {
        match self.component().size() {
            2 => cells.as_chunks_mut().0.iter_mut().for_each(|word| *word = u16::from_be_bytes(*word).to_le_bytes()),
            4 => cells.as_chunks_mut().0.iter_mut().for_each(|word| *word = u32::from_be_bytes(*word).to_le_bytes()),
            8 => cells.as_chunks_mut().0.iter_mut().for_each(|word| *word = u64::from_be_bytes(*word).to_le_bytes()),
            _ => {}
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DType::DateTime64(unit) | DType::TimeDelta64(unit) => write!(f, "{}[{unit}]", self.facts().name),
            _ => f.write_str(self.facts().name),
        }
    }
}

impl serde::Serialize for DType {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for DType {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Parses the NumPy name, such as `float32` or `datetime64[ns]`.
    fn from_str(text: &str) -> Result<Self> {
        match text.strip_suffix(']').and_then(|rest| rest.split_once('[')) {
            Some(("datetime64", unit)) => return Ok(DType::DateTime64(unit.parse()?)),
            Some(("timedelta64", unit)) => return Ok(DType::TimeDelta64(unit.parse()?)),
            _ => {}
        }
        match DType::PLAIN.iter().chain(&[DType::String, DType::Bytes]).find(|dtype| dtype.facts().name == text) {
            Some(&dtype) => Ok(dtype),
            None => fail!(
                Invalid,
                "unsupported dtype {text:?}; tensors hold booleans, numbers, times and text, such as int16, float32, datetime64[s] or string"
            ),
        }
    }
}
