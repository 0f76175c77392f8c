//! Statistics of some cells: their count, range, sum and NaNs. A tensor's chunk map keeps them for each chunk.

use crate::dtype::{DType, Kind};
use crate::kernels::{Word, vectorised};
use crate::number::Scalar;

/// A summary of some cells. Floats are ordered totally, so -0.0 is below 0.0. Text counts as its length.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of cells, NaNs included.
    pub count: u64,
    /// The least and greatest value that is not NaN. `None` if there is no such value, and for complex cells.
    pub range: Option<(Scalar, Scalar)>,
    /// The sum of the values that are not NaN: exact for integers, 0 for complex cells.
    pub sum: Scalar,
    /// NaNs with the sign bit clear.
    pub nans: u64,
    /// NaNs with the sign bit set.
    pub negative_nans: u64,
}

/// How many partial sums are kept side by side.
const LANES: usize = 16;

/// The least and the greatest sort key of some cells, and their sum.
struct Totals<K, S> {
    low: K,
    high: K,
    sum: S,
}

/// The least and greatest key of some cells, and their sum; `None` if there are no cells. `read` gives a cell's sort
/// key and its term of the sum. There are always `LANES` partial sums, so every processor adds in the same order.
#[inline(always)]
fn fold<const N: usize, K: Ord + Copy, S: Copy + Default + std::ops::AddAssign>(
    cells: &[u8],
    read: impl Fn([u8; N]) -> (K, S),
) -> Option<Totals<K, S>> {
    let cells = cells.as_chunks::<N>().0;
    let first = read(*cells.first()?).0;
    let (groups, rest) = cells.as_chunks::<LANES>();
    let (low, high) = vectorised(
        #[inline(always)]
        || {
            cells
                .iter()
                .map(|&cell| read(cell).0)
                .fold((first, first), |(low, high), key| (low.min(key), high.max(key)))
        },
    );
    let sums = vectorised(
        #[inline(always)]
        || {
            let mut sums = [S::default(); LANES];
            for group in groups {
                for lane in 0..LANES {
                    sums[lane] += read(group[lane]).1;
                }
            }
            sums
        },
    );

    let mut sum = S::default();
    for part in sums.into_iter().chain(rest.iter().map(|&cell| read(cell).1)) {
        sum += part;
    }
    Some(Totals { low, high, sum })
}

macro_rules! integers {
    ($cells:expr, $type:ty, $sum:ty) => {
        fold($cells, |cell| (<$type>::from_le_bytes(cell), <$sum>::from(<$type>::from_le_bytes(cell))))
            .map(|Totals { low, high, sum }| [i128::from(low), i128::from(high), i128::from(sum)].map(Scalar::Int))
    };
}

macro_rules! floats {
    ($cells:expr, $float:ty, $bits:ty, $key:ty) => {{
        let value = |key: $key| f64::from(<$float>::from_bits((key as $bits).ordered(true)));
        fold($cells, |cell| {
            (<$bits>::from_le_bytes(cell).ordered(true) as $key, f64::from(<$float>::from_le_bytes(cell)))
        })
        .map(|Totals { low, high, sum }| [value(low), value(high), sum].map(Scalar::Float))
    }};
}

fn min_max_sum_of_f64s(values: &[f64]) -> Option<[Scalar; 3]> {
    floats!(bytemuck::cast_slice(values), f64, u64, i64)
}

/// The least value, the greatest value and the sum of cells that are not text, with NaNs counted as values.
/// `None` if there are no cells, or if they are complex.
fn min_max_sum(dtype: DType, cells: &[u8]) -> Option<[Scalar; 3]> {
    match dtype {
        DType::Complex64 | DType::Complex128 => None,
        DType::Bool => fold(cells, |[cell]| (cell.min(1), u64::from(cell.min(1))))
            .map(|Totals { low, high, sum }| [low.into(), high.into(), sum.into()].map(Scalar::Int)),
        DType::Int8 => integers!(cells, i8, i64),
        DType::Int16 => integers!(cells, i16, i64),
        DType::Int32 => integers!(cells, i32, i64),
        DType::UInt8 => integers!(cells, u8, u64),
        DType::UInt16 => integers!(cells, u16, u64),
        DType::UInt32 => integers!(cells, u32, u64),
        DType::UInt64 => integers!(cells, u64, i128),
        DType::Int64 | DType::DateTime64(_) | DType::TimeDelta64(_) => integers!(cells, i64, i128),
        DType::Float32 => floats!(cells, f32, u32, i32),
        DType::Float64 => floats!(cells, f64, u64, i64),
        DType::BFloat16 => {
            let value = |bits: u16| f64::from(f32::from_bits(u32::from(bits) << 16));
            let keyed =
                fold(cells, |cell| (u16::from_le_bytes(cell).ordered(true) as i16, value(u16::from_le_bytes(cell))));
            keyed.map(|Totals { low, high, sum }| {
                [value((low as u16).ordered(true)), value((high as u16).ordered(true)), sum].map(Scalar::Float)
            })
        }
        _ => min_max_sum_of_f64s(&dtype.to_f64s(cells)),
    }
}

impl Stats {
    /// Summarises at most 2^31 little-endian cells.
    pub fn of(dtype: DType, cells: &[u8]) -> Stats {
        if dtype.is_text() {
            let lengths: Vec<u32> = dtype.texts(cells).map(|text| text.len() as u32).collect();
            return Stats::of(DType::UInt32, bytemuck::cast_slice(&lengths));
        }

        let mut summary = min_max_sum(dtype, cells);
        let mut nans = 0;
        let mut negative_nans = 0;
        // In the total order NaNs lie beyond both ends, so the ends tell whether there are any.
        if summary.is_some_and(|[low, high, _]| low.to_f64().is_nan() || high.to_f64().is_nan()) {
            let mut values = dtype.to_f64s(cells);
            values.retain(|value| {
                nans += u64::from(value.is_nan() && value.is_sign_positive());
                negative_nans += u64::from(value.is_nan() && value.is_sign_negative());
                !value.is_nan()
            });
            summary = min_max_sum_of_f64s(&values);
        }

        let zero = if dtype.kind() == Kind::Float { Scalar::Float(0.0) } else { Scalar::Int(0) };
        let count = (cells.len() / dtype.size()) as u64;
        Stats {
            count,
            range: summary.map(|[low, high, _]| (low, high)),
            sum: summary.map_or(zero, |[.., sum]| sum),
            nans,
            negative_nans,
        }
    }

    /// The summary of `count` copies of one cell.
    pub fn repeated(dtype: DType, cell: &[u8], count: u64) -> Stats {
        let one = Stats::of(dtype, if count == 0 { &[] } else { cell });
        let sum = match one.sum {
            Scalar::Int(value) => Scalar::Int(value * i128::from(count)),
            value => Scalar::Float(value.to_f64() * count as f64),
        };
        Stats { count, sum, nans: one.nans * count, negative_nans: one.negative_nans * count, ..one }
    }

    /// The summary of the cells of both summaries, which must be of one dtype.
    pub fn merged(self, other: Stats) -> Stats {
        let order = |a: &Scalar, b: &Scalar| match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) => a.cmp(b),
            _ => a.to_f64().total_cmp(&b.to_f64()),
        };
        let range = self
            .range
            .into_iter()
            .chain(other.range)
            .reduce(|a, b| (std::cmp::min_by(a.0, b.0, order), std::cmp::max_by(a.1, b.1, order)));
        let sum = match (self.sum, other.sum) {
            (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(a.wrapping_add(b)),
            (a, b) => Scalar::Float(a.to_f64() + b.to_f64()),
        };
        Stats {
            count: self.count + other.count,
            range,
            sum,
            nans: self.nans + other.nans,
            negative_nans: self.negative_nans + other.negative_nans,
        }
    }

    /// Whether two summaries can describe the same cells. A sum of floats may have been rounded in any order.
    pub fn agrees_with(self, other: Stats) -> bool {
        let (Scalar::Float(ours), Scalar::Float(theirs), Some((low, high))) = (self.sum, other.sum, self.range) else {
            return self.to_list() == other.to_list();
        };
        let total = self.count as f64 * low.to_f64().abs().max(high.to_f64().abs());
        Stats { sum: other.sum, ..self }.to_list() == other.to_list()
            && (!total.is_finite() || (ours - theirs).abs() <= self.count as f64 * f64::EPSILON * total)
    }

    /// The form stored in the `stats` column: count, NaNs, negative NaNs and, if there is a range, min, max and the low
    /// and high 64 bits of the sum. A float is stored as the bits of its `f64`.
    pub fn to_list(self) -> Vec<i64> {
        let wide = |value| match value {
            Scalar::Int(whole) => whole,
            _ if value.to_f64().is_nan() => f64::NAN.to_bits().into(),
            _ => value.to_f64().to_bits().into(),
        };
        let mut list = vec![self.count as i64, self.nans as i64, self.negative_nans as i64];
        if let Some((low, high)) = self.range {
            list.extend([wide(low), wide(high), wide(self.sum), wide(self.sum) >> 64].map(|value| value as i64));
        }
        list
    }

    /// Reads what [`Stats::to_list`] gave.
    pub fn from_list(dtype: DType, list: &[i64]) -> Option<Stats> {
        let value = |low: i64, high: i64| match dtype.kind() {
            Kind::Float => Scalar::Float(f64::from_bits(low as u64)),
            _ => Scalar::Int(i128::from(high) << 64 | i128::from(low as u64)),
        };
        let bound = |bits: i64| value(bits, if dtype.kind() == Kind::Unsigned { 0 } else { bits >> 63 });
        let (&[count, nans, negative_nans], rest) = list.split_first_chunk()?;
        let (range, sum) = match *rest {
            [low, high, sum, sum_high, ..] => (Some((bound(low), bound(high))), value(sum, sum_high)),
            _ => (None, value(0, 0)),
        };
        Some(Stats { count: count as u64, range, sum, nans: nans as u64, negative_nans: negative_nans as u64 })
    }
}
