//! Turns the totals of groups into results.
//!
//! The totals come as a state: an array for each word (number) that the aggregate keeps for a group. Aggregates that
//! compare values keep ranks, which are integers in the order of the values. The conversions to and from ranks are here
//! too.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, PrimitiveArray, UInt64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int32Type, Int64Type, UInt64Type};
use ndlake_array::kernels::vectorised;
use ndlake_core::Result;

use super::aggregate::{Aggregate, Pair, is_integral};
use super::folds::shifted;
use super::gathered::{bracket, each_group, mode};
use crate::arrays::{canonical_double, canonical_single, converted, mapped};
use crate::overflow::overflow;

/// Integers that sort as the values do: Int32 for Float32, and Int64 for any other type.
pub(super) fn ranks(values: &ArrayRef) -> Result<ArrayRef> {
    let flip_single = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let flip_double = |bits: i64| bits ^ ((bits >> 63) & i64::MAX);
    Ok(match values.data_type() {
        DataType::Float32 => {
            mapped::<Float32Type, Int32Type>(values, |x| flip_single(canonical_single(x).to_bits() as i32))
        }
        DataType::Float16 => return ranks(&converted(values, &DataType::Float64)?),
        DataType::Float64 => {
            mapped::<Float64Type, Int64Type>(values, |x| flip_double(canonical_double(x).to_bits() as i64))
        }
        DataType::UInt64 => mapped::<UInt64Type, Int64Type>(values, |x| x as i64 ^ i64::MIN),
        _ => converted(values, &DataType::Int64)?,
    })
}

/// The inverse of [`ranks`].
fn of_ranks(ranks: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let values = match to {
        DataType::Float32 => {
            mapped::<Int32Type, Float32Type>(ranks, |rank| f32::from_bits((rank ^ ((rank >> 31) & i32::MAX)) as u32))
        }
        DataType::Float16 | DataType::Float64 => {
            mapped::<Int64Type, Float64Type>(ranks, |rank| f64::from_bits((rank ^ ((rank >> 63) & i64::MAX)) as u64))
        }
        DataType::UInt64 => mapped::<Int64Type, UInt64Type>(ranks, |rank| (rank ^ i64::MIN) as u64),
        _ => ranks.clone(),
    };
    converted(&values, to)
}

/// The validity of `len` results; `None` if none is NULL.
fn known(len: usize, is_known: impl FnMut(usize) -> bool) -> Option<NullBuffer> {
    Some(NullBuffer::new(BooleanBuffer::collect_bool(len, is_known))).filter(|known| known.null_count() > 0)
}

/// A Float64 for each group. `result` takes the `K` words of a group, and returns the value and whether it is valid.
#[inline(always)]
fn float_results<const K: usize>(state: &[ArrayRef], result: impl Fn([f64; K]) -> (f64, bool)) -> ArrayRef {
    let len = state[0].len();
    let columns: [&[f64]; K] = std::array::from_fn(|word| &state[word].as_primitive::<Float64Type>().values()[..len]);
    let mut values = vec![0.0; len];
    let mut are_known = vec![false; len];
    vectorised(
        #[inline(always)]
        || {
            for (group, (value, is_known)) in values.iter_mut().zip(&mut are_known).enumerate() {
                let (found, is_defined) = result(std::array::from_fn(|word| columns[word][group]));
                *value = found;
                *is_known = is_defined;
            }
        },
    );
    let are_known = NullBuffer::new(crate::arrays::bits(&are_known, &are_known, |is_known, _| is_known));
    Arc::new(Float64Array::new(values.into(), Some(are_known).filter(|known| known.null_count() > 0)))
}

/// One Int64 word of each group.
fn integers(state: &[ArrayRef], word: usize) -> &[i64] {
    state[word].as_primitive::<Int64Type>().values()
}

/// The sum of the squared distances from the mean, clamped so that rounding cannot make it negative.
#[inline(always)]
fn spread(n: f64, sum: f64, squares: f64) -> f64 {
    let spread = squares - sum * sum / n;
    if spread < 0.0 { 0.0 } else { spread }
}

/// A statistic of two variables, and whether it is defined. The words are the count, the first `y` and `x`, and the
/// sums of the distances from those, of their squares, and of their products.
fn of_pair(statistic: Pair, [n, y0, x0, sy, sx, syy, sxx, sxy]: [f64; 8]) -> (f64, bool) {
    let yy = spread(n, sy, syy);
    let xx = spread(n, sx, sxx);
    let xy = sxy - sx * sy / n;
    let mean_y = y0 + sy / n;
    let mean_x = x0 + sx / n;
    let has_line = n > 1.0 && xx != 0.0;
    match statistic {
        Pair::Covariance => (xy / (n - 1.0), n > 1.0),
        Pair::PopulationCovariance => (xy / n, n > 0.0),
        Pair::Correlation => ((xy / (xx.sqrt() * yy.sqrt())).clamp(-1.0, 1.0), has_line && yy != 0.0),
        Pair::Slope => (xy / xx, has_line),
        Pair::Intercept => (mean_y - xy / xx * mean_x, has_line),
        Pair::RSquared => (if yy == 0.0 { 1.0 } else { xy * xy / (xx * yy) }, has_line),
        Pair::MeanX => (mean_x, n > 0.0),
        Pair::MeanY => (mean_y, n > 0.0),
        Pair::SquaresX => (xx, n > 0.0),
        Pair::SquaresY => (yy, n > 0.0),
        Pair::Products => (xy, n > 0.0),
    }
}

/// The skewness or the kurtosis, and whether it is defined. The words are the count, the first value, and the sums of
/// the powers 1 to 4 of the distances from that value.
fn of_shape(function: Aggregate, [n, _, s1, s2, s3, s4]: [f64; 6]) -> (f64, bool) {
    let [_, _, m2, m3, m4] = shifted([n, s1, s2, s3, s4], -s1 / n).map(|sum| sum / n);
    match function {
        Aggregate::Skewness => ((n * (n - 1.0)).sqrt() / (n - 2.0) * m3 / m2.powf(1.5), n > 2.0 && m2 != 0.0),
        _ => {
            ((n - 1.0) / ((n - 2.0) * (n - 3.0)) * ((n + 1.0) * m4 / (m2 * m2) - 3.0 * (n - 1.0)), n > 3.0 && m2 != 0.0)
        }
    }
}

/// Sums from the words `[low half, high half, count]`, and which of them have any row.
pub(super) fn exact_sums(state: &[ArrayRef], input: &DataType) -> (impl Iterator<Item = i128>, Option<NullBuffer>) {
    let counts = integers(state, 2);
    // UInt64 is summed as ranks, each of which is lower than its value by this much.
    let lowered = if *input == DataType::UInt64 { 1 << 63 } else { 0 };
    let halves = integers(state, 0).iter().zip(integers(state, 1));
    let sums = halves.zip(counts).map(move |((&low, &high), &count)| {
        (i128::from(high) << 64 | i128::from(low as u64)) + lowered * i128::from(count)
    });
    (sums, known(counts.len(), |group| counts[group] > 0))
}

/// [`exact_sums`] in 64 bits. It fails if one does not fit.
fn integer_sums(state: &[ArrayRef], input: &DataType) -> Result<ArrayRef> {
    let (sums, nulls) = exact_sums(state, input);
    if input.is_unsigned_integer() {
        let Ok(sums) = sums.map(u64::try_from).collect::<Result<Vec<_>, _>>() else { return overflow("sum") };
        Ok(Arc::new(UInt64Array::new(sums.into(), nulls)))
    } else {
        let Ok(sums) = sums.map(i64::try_from).collect::<Result<Vec<_>, _>>() else { return overflow("sum") };
        Ok(Arc::new(Int64Array::new(sums.into(), nulls)))
    }
}

/// The word `word` of each group. It is NULL unless `is_known` accepts the group's word `other`.
fn word_where(state: &[ArrayRef], [word, other]: [usize; 2], is_known: impl Fn(i64) -> bool) -> ArrayRef {
    let others = integers(state, other);
    let values = state[word].as_primitive::<Int64Type>().values().clone();
    Arc::new(Int64Array::new(values, known(others.len(), |group| is_known(others[group]))))
}

/// The quantile or the mode of each group, from the lists of their ranks.
fn holistic<T: ArrowPrimitiveType<Native: Ord>>(
    function: Aggregate,
    state: ArrayRef,
    input: &DataType,
) -> Result<ArrayRef> {
    let values = |ranks: &mut dyn Iterator<Item = Option<T::Native>>| {
        let ranks: ArrayRef = Arc::new(PrimitiveArray::<T>::from_iter(ranks));
        of_ranks(&ranks, input)
    };
    let Aggregate::Quantile { share, interpolates } = function else {
        return values(&mut each_group::<T, _>(state, mode).into_iter());
    };
    let brackets = each_group::<T, _>(state, |ranks| bracket(ranks, share, interpolates));
    let low = values(&mut brackets.iter().map(|found| Some(found.as_ref()?.low)))?;
    if !interpolates {
        return Ok(low);
    }

    let low = converted(&low, &DataType::Float64)?;
    let high = values(&mut brackets.iter().map(|found| Some(found.as_ref()?.high)))?;
    let high = converted(&high, &DataType::Float64)?;
    let sides = low.as_primitive::<Float64Type>().values().iter().zip(high.as_primitive::<Float64Type>().values());
    let between = |low: f64, high: f64, fraction: f64| {
        if low == high || fraction == 0.0 { low } else { low * (1.0 - fraction) + high * fraction }
    };
    let results = sides.zip(&brackets).map(|((&low, &high), found)| Some(between(low, high, found.as_ref()?.fraction)));
    Ok(Arc::new(Float64Array::from_iter(results)))
}

/// The result of each group, in a type that the caller casts to the function's result type.
pub(super) fn results(function: Aggregate, input: &DataType, mut state: Vec<ArrayRef>) -> Result<ArrayRef> {
    Ok(match function {
        Aggregate::Count => state.remove(0),
        Aggregate::Sum if is_integral(input) => integer_sums(&state, input)?,
        Aggregate::Product if is_integral(input) => {
            if integers(&state, 1).contains(&1) {
                return overflow("product");
            }
            word_where(&state, [0, 2], |has_row| has_row != 0)
        }
        Aggregate::Min | Aggregate::Max if !input.is_floating() => {
            of_ranks(&word_where(&state, [0, 1], |has_row| has_row != 0), input)?
        }
        Aggregate::Min | Aggregate::Max => {
            float_results(&state, |[x, n]| (if x.is_nan() { f64::NAN } else { x }, n > 0.0))
        }
        Aggregate::Sum | Aggregate::Product => float_results(&state, |[total, n]| (total, n > 0.0)),
        Aggregate::Mean => float_results(&state, |[sum, n]| (sum / n, n > 0.0)),
        Aggregate::Variance { is_sample } => {
            let lost = f64::from(is_sample);
            float_results(&state, |[n, _, sum, squares]| (spread(n, sum, squares) / (n - lost), n > lost))
        }
        Aggregate::Deviation { is_sample } => {
            let lost = f64::from(is_sample);
            float_results(&state, |[n, _, sum, squares]| ((spread(n, sum, squares) / (n - lost)).sqrt(), n > lost))
        }
        Aggregate::Skewness | Aggregate::Kurtosis => float_results(&state, |words| of_shape(function, words)),
        Aggregate::Pair(statistic) => float_results(&state, |words| of_pair(statistic, words)),
        Aggregate::Position { .. } => word_where(&state, [1, 1], |position| position != i64::MAX),
        Aggregate::Quantile { .. } | Aggregate::Mode => match input {
            DataType::Float32 => holistic::<Int32Type>(function, state.remove(0), input)?,
            _ => holistic::<Int64Type>(function, state.remove(0), input)?,
        },
    })
}
