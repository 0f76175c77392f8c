//! CF meaning: how stored values become the ones that they stand for.

use arrow::buffer::BooleanBuffer;
use ndlake_array::kernels::vectorised;
use std::sync::Arc;

use crate::characters::Characters;
use crate::times::TimeCoding;
use crate::values::{missing_values, numbers};
use arrow::array::{ArrayRef, BooleanArray, Float32Array, Float64Array, StringArray, TimestampMicrosecondArray};
use ndlake_core::{CfTime, DType, Error, Kind, Result, Scalar, Tensor, TypedAttribute};

/// How stored values become meaningful ones. The default leaves them as they are.
#[derive(Debug, Clone, Default)]
pub struct Decoding {
    /// Stored values that stand for NULL.
    missing: Vec<Scalar>,
    /// `scale_factor` and `add_offset`.
    packing: Option<(f64, f64)>,
    time: Option<CfTime>,
    /// `_Unsigned`: how to read integers that classic NetCDF could only store as signed.
    unsigned: Option<DType>,
    /// Whether the packing is undone in float32, as the dtype of its attributes asks.
    is_single: bool,
    /// Whether bytes are the characters of a NetCDF file, and so text.
    are_characters: bool,
}

/// Which cells equal a marker, where NaN equals NaN.
fn marked(dtype: DType, cells: &[u8], marker: Scalar) -> BooleanBuffer {
    #[inline(always)]
    fn matching<T>(values: &[T], is_marked: impl Fn(&T) -> bool) -> BooleanBuffer {
        let mut words = vec![0u64; values.len().div_ceil(64)];
        vectorised(
            #[inline(always)]
            || {
                for (word, block) in words.iter_mut().zip(values.chunks(64)) {
                    *word = block
                        .iter()
                        .enumerate()
                        .fold(0, |word, (bit, value)| word | u64::from(is_marked(value)) << bit);
                }
            },
        );
        BooleanBuffer::new(words.into(), 0, values.len())
    }
    let real = marker.to_f64();
    let is_marked = |value: f64| (value == real) | (value.is_nan() & real.is_nan());
    match (dtype, dtype.kind(), marker) {
        (DType::Float32, ..) => matching(cells.as_chunks().0, |&cell| is_marked(f32::from_le_bytes(cell).into())),
        (_, Kind::Float, _) => matching(&dtype.to_f64s(cells), |&value| is_marked(value)),
        (.., Scalar::Int(whole)) => matching(&dtype.to_i64s(cells), |&value| value == whole as i64),
        _ => BooleanBuffer::new_unset(cells.len() / dtype.size()),
    }
}

impl Decoding {
    /// What a tensor's attributes say.
    pub fn of(tensor: &Tensor) -> Self {
        let (attributes, dtype) = (&tensor.spec().attributes, tensor.dtype());
        if !matches!(dtype.kind(), Kind::Float | Kind::Signed | Kind::Unsigned) {
            return Decoding { are_characters: Characters::of(tensor.spec()).is_some(), ..Decoding::default() };
        }
        let [scale, offset] = ["scale_factor", "add_offset"]
            .map(|key| numbers(attributes.get(key)).first().map(|number| number.to_f64()));

        let is_single = |key: &str| {
            !attributes.contains_key(key)
                || TypedAttribute::noted(attributes, key).is_some_and(|typed| typed.dtype == DType::Float32)
        };
        Decoding {
            are_characters: false,
            is_single: is_single("scale_factor")
                && is_single("add_offset")
                && (dtype.size() < 4 || dtype == DType::Float32),
            missing: missing_values(dtype, attributes)
                .into_iter()
                .chain(TimeCoding::of(dtype, attributes).iter().flat_map(TimeCoding::markers))
                .collect(),
            packing: scale.or(offset).map(|_| (scale.unwrap_or(1.0), offset.unwrap_or(0.0))),
            time: CfTime::of(attributes),
            unsigned: format!("u{dtype}")
                .parse()
                .ok()
                .filter(|_| attributes.get("_Unsigned").is_some_and(|flag| flag == "true")),
        }
    }

    /// Whether it leaves every value as it is.
    pub fn is_identity(&self) -> bool {
        self.missing.is_empty()
            && self.packing.is_none()
            && self.time.is_none()
            && self.unsigned.is_none()
            && !self.are_characters
    }

    /// What `cells` stand for, with NULL for the missing ones.
    pub fn apply(&self, stored: DType, cells: Vec<u8>) -> Result<ArrayRef> {
        if self.are_characters {
            return Ok(Arc::new(StringArray::from_iter_values(stored.texts(&cells).map(String::from_utf8_lossy))));
        }
        let mask = self.missing.iter().map(|&marker| marked(stored, &cells, marker)).reduce(|a, b| &a | &b);
        let mask = mask.filter(|mask| mask.count_set_bits() > 0).map(BooleanArray::from);
        let dtype = self.unsigned.unwrap_or(stored);
        let unpacked = self
            .packing
            .map(|(scale, offset)| dtype.to_f64s(&cells).into_iter().map(move |value| value * scale + offset));
        let values: ArrayRef = match (&self.time, unpacked) {
            (Some(time), unpacked) => {
                let values: Vec<Scalar> = unpacked.map_or_else(
                    || cells.chunks_exact(dtype.size()).map(|cell| dtype.decode(cell)).collect(),
                    |values| values.map(Scalar::Float).collect(),
                );
                Arc::new(
                    values
                        .into_iter()
                        .map(|value| i64::try_from(time.instant(value)?.div_euclid(1000)).ok())
                        .collect::<TimestampMicrosecondArray>(),
                )
            }
            (None, Some(_)) if let Some((scale, offset)) = self.packing.filter(|_| self.is_single) => {
                Arc::new(Float32Array::from_iter_values(
                    dtype.to_f64s(&cells).into_iter().map(|value| value as f32 * scale as f32 + offset as f32),
                ))
            }
            (None, Some(values)) => Arc::new(Float64Array::from_iter_values(values)),
            (None, None) => dtype.to_arrow(cells)?,
        };
        mask.map_or(Ok(values.clone()), |mask| {
            arrow::compute::nullif(&values, &mask).map_err(|error| Error::Invalid(error.to_string()))
        })
    }
}
