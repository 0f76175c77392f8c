//! Floats of eight bits and fewer. A *code* is the bits of such a float without its sign bit.

use crate::dtype::DType;

/// What the codes beyond the finite numbers stand for.
#[derive(Clone, Copy, PartialEq)]
enum Special {
    /// The first such code is infinity, and the rest are NaN.
    Infinity,
    /// All such codes are NaN.
    Nan,
    /// There are no such codes, and the bits of -0.0 stand for NaN.
    NanForNegativeZero,
    /// There are no such codes, and larger numbers saturate. A byte with its unused bits set counts as NaN.
    Nothing,
}

/// The layout of one small float type.
#[derive(Clone, Copy)]
pub(crate) struct SmallFloat {
    mantissa_bits: u32,
    bias: i32,
    /// The mask of the sign bit; 0 for a type without a sign, which has no zero either.
    sign: u8,
    /// The code of the largest finite number.
    largest: u8,
    special: Special,
}

impl SmallFloat {
    pub fn of(dtype: DType) -> Option<Self> {
        Some(match dtype {
            DType::Float8E4M3Fn => {
                SmallFloat { mantissa_bits: 3, bias: 7, sign: 0x80, largest: 0x7e, special: Special::Nan }
            }
            DType::Float8E5M2 => {
                SmallFloat { mantissa_bits: 2, bias: 15, sign: 0x80, largest: 0x7b, special: Special::Infinity }
            }
            DType::Float8E4M3Fnuz => SmallFloat {
                mantissa_bits: 3,
                bias: 8,
                sign: 0x80,
                largest: 0x7f,
                special: Special::NanForNegativeZero,
            },
            DType::Float8E5M2Fnuz => SmallFloat {
                mantissa_bits: 2,
                bias: 16,
                sign: 0x80,
                largest: 0x7f,
                special: Special::NanForNegativeZero,
            },
            DType::Float8E8M0Fnu => {
                SmallFloat { mantissa_bits: 0, bias: 127, sign: 0, largest: 0xfe, special: Special::Nan }
            }
            DType::Float4E2M1Fn => {
                SmallFloat { mantissa_bits: 1, bias: 1, sign: 0x08, largest: 0x07, special: Special::Nothing }
            }
            _ => return None,
        })
    }

    /// The value that a code without its sign would have if it were finite.
    fn magnitude(self, code: u32) -> f64 {
        let exponent = (code >> self.mantissa_bits) as i32;
        let one = 1 << self.mantissa_bits;
        let (exponent, lead) = if exponent == 0 && self.sign != 0 { (1, 0) } else { (exponent, one) };
        let scale = f64::from_bits(((1023 + exponent - self.bias - self.mantissa_bits as i32) as u64) << 52);
        f64::from(lead + code % one) * scale
    }

    pub fn decode(self, bits: u8) -> f64 {
        let code = bits & !self.sign;
        let magnitude = match self.special {
            Special::NanForNegativeZero if bits == self.sign => return f64::NAN,
            _ if code <= self.largest => self.magnitude(code.into()),
            Special::Infinity if code == self.largest + 1 => f64::INFINITY,
            _ => f64::NAN,
        };
        magnitude.copysign(if bits & self.sign == 0 { 1.0 } else { -1.0 })
    }

    /// Rounds to nearest, ties to even.
    pub fn encode(self, value: f64) -> u8 {
        // A binary search for the largest finite code that does not exceed the magnitude.
        let below = (0..8).rev().fold(0u32, |code, bit| {
            let higher = code | 1 << bit;
            if higher <= self.largest.into() && self.magnitude(higher) <= value.abs() { higher } else { code }
        });
        let middle = (self.magnitude(below) + self.magnitude(below + 1)) / 2.0;
        let code = below + u32::from(value.abs() > middle || value.abs() == middle && below % 2 == 1);

        let is_finite = code <= self.largest.into();
        let sign = if value.is_sign_negative() { self.sign } else { 0 };
        match self.special {
            Special::NanForNegativeZero if value.is_nan() || !is_finite => self.sign,
            Special::NanForNegativeZero if code == 0 => 0,
            Special::Nothing => sign | code.min(self.largest.into()) as u8,
            _ if self.sign == 0 && value <= 0.0 => 0xff,
            _ if value.is_nan() => sign | !self.sign,
            _ => sign | code as u8,
        }
    }
}
