//! Floats of eight bits and fewer.

use crate::dtype::DType;

/// What the codes beyond the finite numbers stand for.
#[derive(Clone, Copy, PartialEq)]
enum Special {
    /// Infinity, then NaNs.
    Infinity,
    Nan,
    /// There are none; the code of -0.0 is NaN.
    NanForNegativeZero,
    /// There are none, and larger numbers saturate. A byte with its unused bits set counts as NaN.
    Nothing,
}

#[derive(Clone, Copy)]
pub(crate) struct SmallFloat {
    mantissa_bits: u32,
    bias: i32,
    /// The sign bit; 0 if there is none, and then no zero either.
    sign: u8,
    /// The code of the largest finite number.
    largest: u8,
    special: Special,
}

impl SmallFloat {
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, sign, largest, special) = match dtype {
            DType::Float8E4M3Fn => (3, 7, 0x80, 0x7e, Special::Nan),
            DType::Float8E5M2 => (2, 15, 0x80, 0x7b, Special::Infinity),
            DType::Float8E4M3Fnuz => (3, 8, 0x80, 0x7f, Special::NanForNegativeZero),
            DType::Float8E5M2Fnuz => (2, 16, 0x80, 0x7f, Special::NanForNegativeZero),
            DType::Float8E8M0Fnu => (0, 127, 0, 0xfe, Special::Nan),
            DType::Float4E2M1Fn => (1, 1, 0x08, 0x07, Special::Nothing),
            _ => return None,
        };
        Some(SmallFloat { mantissa_bits, bias, sign, largest, special })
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
