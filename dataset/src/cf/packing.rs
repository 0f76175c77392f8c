//! Packing: encoding numbers as stored cells, which applies `scale_factor` and `add_offset`, rounds to the stored
//! precision, and writes a marker for NaN.
//!
//! A *marker* is a stored number that marks a cell as missing, such as the `_FillValue`. The dtype `read_as` is the
//! stored one, with the sign that `_Unsigned` gives it.

use ndlake_core::{Attributes, DType, Kind, Result, Scalar, fail};

use super::coding::Coding;
use super::keys::VALIDITY;
use super::value::{Value, widened};

/// How many numbers are converted at once.
const BLOCK: usize = 4096;

impl Coding {
    /// Whether the coding has a `scale_factor` or an `add_offset`.
    pub fn is_scaled(&self) -> bool {
        self.scaling.is_some()
    }

    /// Whether numbers of `dtype` are their own cells, so that [`Coding::pack`] would change none.
    pub fn takes_as_they_are(&self, dtype: DType) -> bool {
        let marks_nan = dtype.kind() == Kind::Float && self.markers.first().is_some_and(|mark| !mark.to_f64().is_nan());
        [self.dtype, self.read_as] == [dtype; 2] && self.scaling.is_none() && !marks_nan
    }

    /// The cells that stand for numbers of `dtype`, of which NaN is missing. Unscaled integer cells take a fraction
    /// only if `rounds` is true.
    ///
    /// Fails for a number that would be read back as a very different one, or as missing.
    pub fn pack(&self, dtype: DType, numbers: &[u8], rounds: bool) -> Result<Vec<u8>> {
        let is_number = |dtype: DType| matches!(dtype.kind(), Kind::Float | Kind::Signed | Kind::Unsigned);
        if !is_number(dtype) || !is_number(self.dtype) {
            fail!(Invalid, "{dtype} cannot be packed as {}", self.dtype);
        }
        let mut cells = Vec::with_capacity(dtype.count(numbers) * self.dtype.size());
        for block in numbers.chunks(BLOCK * dtype.size()) {
            if dtype.kind() != Kind::Float && self.dtype.kind() != Kind::Float && self.scaling.is_none() {
                cells.extend(self.pack_integers(dtype, block)?);
            } else {
                cells.extend(self.pack_reals(dtype.to_f64s(block), rounds)?);
            }
        }
        Ok(cells)
    }

    /// Converts the valid range of `other` to this coding's stored numbers, and writes it to `attributes` as
    /// `valid_min` and `valid_max`.
    pub(super) fn restate_valid_range(&self, other: &Coding, attributes: &mut Attributes) {
        if other.valid == [None; 2] || (self.read_as, self.scaling) == (other.read_as, other.scaling) || other.is_date()
        {
            return;
        }

        let [low, high] = other.valid;
        let repacked = |limit: f64| {
            let value = other.scaling.map_or(limit, |scaling| scaling.unpack(limit));
            self.scaling.map_or(value, |scaling| scaling.pack(value))
        };
        let mut limits =
            [low.map_or(f64::NEG_INFINITY, Scalar::to_f64), high.map_or(f64::INFINITY, Scalar::to_f64)].map(repacked);
        limits.sort_by(f64::total_cmp);

        attributes.retain(|key, _| !VALIDITY.contains(&key.as_str()));
        for (key, limit) in ["valid_min", "valid_max"].into_iter().zip(limits) {
            let limit = if self.dtype.kind() == Kind::Float { limit } else { limit.round_ties_even() };
            // A limit beyond the dtype's range excludes no cell.
            if let Ok(typed) = self.attribute_of(&[Value::of(Scalar::Float(limit))])
                && limit.is_finite()
            {
                typed.put(attributes, key);
            }
        }
    }

    /// The least integer that a cell holds, and one more than the greatest.
    fn integer_range(&self) -> std::ops::Range<i128> {
        let count = 1i128 << (8 * self.read_as.size());
        if self.read_as.kind() == Kind::Unsigned { 0..count } else { -count / 2..count / 2 }
    }

    fn refuse_range<T>(&self) -> Result<T> {
        fail!(
            Invalid,
            "it has values beyond the range of its encoding as {}; store it without that encoding",
            self.dtype
        )
    }

    fn pack_integers(&self, dtype: DType, numbers: &[u8]) -> Result<Vec<u8>> {
        let range = self.integer_range();
        let integers = dtype.to_i64s(numbers);
        if !integers.iter().all(|&bits| range.contains(&widened(dtype, bits))) {
            return self.refuse_range();
        }
        Ok(self.read_as.narrow_i64s(&integers))
    }

    fn pack_reals(&self, mut reals: Vec<f64>, rounds: bool) -> Result<Vec<u8>> {
        let marker = self.markers.first();
        if let Some(scaling) = self.scaling {
            for real in &mut reals {
                *real = scaling.pack(*real);
            }
        }
        if self.dtype.kind() == Kind::Float {
            let missing = marker.map_or(f64::NAN, |marker| marker.to_f64());
            for real in reals.iter_mut().filter(|real| real.is_nan()) {
                *real = missing;
            }
            return Ok(self.dtype.narrow_f64s(&reals));
        }

        let range = self.integer_range();
        let range = range.start as f64..range.end as f64;
        let marked = Vec::from_iter(self.markers.iter().map(|marker| marker.to_f64()).filter(|_| self.is_scaled()));
        let missing = if let Some(&Scalar::Int(marker)) = marker { Some(marker as i64) } else { None };

        let mut integers = Vec::with_capacity(reals.len());
        for real in reals {
            let rounded = real.round_ties_even();
            integers.push(match missing {
                Some(missing) if real.is_nan() => missing,
                None if real.is_nan() => fail!(
                    Invalid,
                    "it has NaN, and its encoding as {} no _FillValue; add one, or store it without that encoding",
                    self.dtype
                ),
                _ if !range.contains(&rounded) => return self.refuse_range(),
                _ if rounded != real && !rounds && !self.is_scaled() => {
                    fail!(Invalid, "it holds {}, and the new values have fractions; round them first", self.dtype)
                }
                _ if marked.contains(&rounded) => fail!(
                    Invalid,
                    "it has a value that its encoding packs as {rounded}, which marks a missing cell; store it without that encoding"
                ),
                _ if rounded < 0.0 => rounded as i64,
                _ => rounded as u64 as i64,
            });
        }
        Ok(self.read_as.narrow_i64s(&integers))
    }
}
