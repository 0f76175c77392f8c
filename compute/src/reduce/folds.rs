//! A fold keeps the totals of one group as a few numbers, called words, and says how to add a row to them and how to
//! merge two of them. The steps avoid branches, so that loops over many rows or groups vectorise.

use arrow::datatypes::{ArrowPrimitiveType, Float32Type, Float64Type, Int32Type, Int64Type};

/// A number in which totals are kept.
pub(super) trait Word:
    arrow::datatypes::ArrowNativeType + From<<Self::Narrow as ArrowPrimitiveType>::Native>
{
    type Type: ArrowPrimitiveType<Native = Self>;
    /// The smaller type whose arrays are read without a cast, and widened cell by cell.
    type Narrow: ArrowPrimitiveType;
}

impl Word for f64 {
    type Type = Float64Type;
    type Narrow = Float32Type;
}

impl Word for i64 {
    type Type = Int64Type;
    type Narrow = Int32Type;
}

/// Totals of `K` words over rows of `A` arguments.
pub(super) trait Fold<const K: usize, const A: usize>: Send + Sync + 'static {
    type Word: Word;
    /// The totals of no rows.
    const EMPTY: [Self::Word; K];
    /// Whether the last word is just the number of rows.
    const ENDS_WITH_COUNT: bool = false;

    fn add(totals: [Self::Word; K], row: [Self::Word; A]) -> [Self::Word; K];

    fn merge(left: [Self::Word; K], right: [Self::Word; K]) -> [Self::Word; K];
}

/// Defines a fold that adds a row by merging. It takes the name, the type of a word, `[K, A]`, the empty totals, the
/// totals of one row, and the merge of two totals.
macro_rules! fold {
    ($(#[$doc:meta])* $name:ident: $word:ty, [$k:literal, $a:literal], $empty:expr, |$row:pat_param| $one:expr, |$left:pat_param, $right:pat_param| $merged:expr) => {
        $(#[$doc])*
        pub(super) struct $name;

        impl Fold<$k, $a> for $name {
            type Word = $word;
            const EMPTY: [$word; $k] = $empty;

            #[inline(always)]
            fn add(totals: [$word; $k], $row: [$word; $a]) -> [$word; $k] {
                Self::merge(totals, $one)
            }

            #[inline(always)]
            fn merge($left: [$word; $k], $right: [$word; $k]) -> [$word; $k] {
                $merged
            }
        }
    };
}

fold!(Count: i64, [1, 0], [0], |_| [1], |[n], [m]| [n.wrapping_add(m)]);

// The second word of these is the number of rows. NaN is above every number, so `Least` starts from NaN.
fold!(Product: f64, [2, 1], [1.0, 0.0], |[x]| [x, 1.0], |[a, n], [b, m]| [a * b, n + m]);
fold!(Least: f64, [2, 1], [f64::NAN, 0.0], |[x]| [x, 1.0], |[a, n], [b, m]| [if (b < a) | a.is_nan() { b } else { a }, n + m]);
fold!(
    Greatest: f64, [2, 1], [f64::NEG_INFINITY, 0.0], |[x]| [x, 1.0],
    |[a, n], [b, m]| [if (b > a) | b.is_nan() { b } else { a }, n + m]
);

// The second word of these is 1 if there is a row.
fold!(IntegerLeast: i64, [2, 1], [i64::MAX, 0], |[x]| [x, 1], |[a, n], [b, m]| [a.min(b), n | m]);
fold!(IntegerGreatest: i64, [2, 1], [i64::MIN, 0], |[x]| [x, 1], |[a, n], [b, m]| [a.max(b), n | m]);

fold!(
    /// The low and the high half of a sum of 128 bits, and the count.
    IntegerSum: i64, [3, 1], [0; 3], |[x]| [x, x >> 63, 1],
    |[low, high, n], [other_low, other_high, m]| {
        let sum = low.wrapping_add(other_low);
        let carry = i64::from((sum as u64) < (low as u64));
        [sum, high.wrapping_add(other_high).wrapping_add(carry), n.wrapping_add(m)]
    }
);
fold!(
    /// The product, whether it has overflowed, and whether there is a row.
    IntegerProduct: i64, [3, 1], [1, 0, 0], |[x]| [x, 0, 1],
    |[a, has_a_overflowed, n], [b, has_b_overflowed, m]| match a.checked_mul(b) {
        Some(0) => [0, 0, n | m],
        Some(product) => [product, has_a_overflowed | has_b_overflowed, n | m],
        None => [1, 1, n | m],
    }
);
fold!(
    /// The greatest rank, and the least position that has it. A row is a rank, which is an integer that sorts as its
    /// value does, and a position. Without a row the position is `i64::MAX`.
    Best: i64, [2, 2], [i64::MIN, i64::MAX], |row| row,
    |[rank, at], [other, other_at]| {
        let is_better = (other > rank) | (other == rank) & (other_at < at);
        [if is_better { other } else { rank }, if is_better { other_at } else { at }]
    }
);

/// The sum and the count.
pub(super) struct Sum;

impl Fold<2, 1> for Sum {
    type Word = f64;
    const EMPTY: [f64; 2] = [0.0; 2];
    const ENDS_WITH_COUNT: bool = true;

    #[inline(always)]
    fn add([sum, n]: [f64; 2], [x]: [f64; 1]) -> [f64; 2] {
        [sum + x, n + 1.0]
    }

    #[inline(always)]
    fn merge([a, n]: [f64; 2], [b, m]: [f64; 2]) -> [f64; 2] {
        [a + b, n + m]
    }
}

/// The count, the first value, and the sums of the powers 1 to `K - 2` of each value's distance from the first value.
/// Summing distances keeps a small variance accurate beside a large mean.
pub(super) struct Moments;

/// Takes the sums of the powers 0 to 4 of distances from some origin. Returns those for an origin that is `shift`
/// lower.
#[inline(always)]
pub(super) fn shifted([n, s1, s2, s3, s4]: [f64; 5], shift: f64) -> [f64; 5] {
    let d = shift;
    [
        n,
        s1 + n * d,
        s2 + d * (2.0 * s1 + n * d),
        s3 + d * (3.0 * s2 + d * (3.0 * s1 + n * d)),
        s4 + d * (4.0 * s3 + d * (6.0 * s2 + d * (4.0 * s1 + n * d))),
    ]
}

impl<const K: usize> Fold<K, 1> for Moments {
    type Word = f64;
    const EMPTY: [f64; K] = [0.0; K];

    #[inline(always)]
    fn add(mut totals: [f64; K], [x]: [f64; 1]) -> [f64; K] {
        totals[1] = if totals[0] == 0.0 { x } else { totals[1] };
        totals[0] += 1.0;
        let distance = x - totals[1];
        let mut power = distance;
        for sum in &mut totals[2..] {
            *sum += power;
            power *= distance;
        }
        totals
    }

    #[inline(always)]
    fn merge(mut left: [f64; K], right: [f64; K]) -> [f64; K] {
        if left[0] == 0.0 || right[0] == 0.0 {
            return if left[0] == 0.0 { right } else { left };
        }
        let mut sums = [right[0], 0.0, 0.0, 0.0, 0.0];
        sums[1..K - 1].copy_from_slice(&right[2..]);
        let sums = shifted(sums, right[1] - left[1]);
        left[0] += right[0];
        left[2..].iter_mut().zip(&sums[1..]).for_each(|(sum, other)| *sum += other);
        left
    }
}

/// The count, the first `y` and `x`, and the sums of `dy`, `dx`, `dy * dy`, `dx * dx` and `dx * dy`, where `dy` and
/// `dx` are the distances from those first values.
pub(super) struct CoMoments;

impl Fold<8, 2> for CoMoments {
    type Word = f64;
    const EMPTY: [f64; 8] = [0.0; 8];

    #[inline(always)]
    fn add([n, y0, x0, sy, sx, syy, sxx, sxy]: [f64; 8], [y, x]: [f64; 2]) -> [f64; 8] {
        let y0 = if n == 0.0 { y } else { y0 };
        let x0 = if n == 0.0 { x } else { x0 };
        let dy = y - y0;
        let dx = x - x0;
        [n + 1.0, y0, x0, sy + dy, sx + dx, syy + dy * dy, sxx + dx * dx, sxy + dx * dy]
    }

    #[inline(always)]
    fn merge(left: [f64; 8], right: [f64; 8]) -> [f64; 8] {
        if left[0] == 0.0 || right[0] == 0.0 {
            return if left[0] == 0.0 { right } else { left };
        }
        let [n, y0, x0, sy, sx, syy, sxx, sxy] = right;
        let dy = y0 - left[1];
        let dx = x0 - left[2];
        let moved = [
            n,
            0.0,
            0.0,
            sy + n * dy,
            sx + n * dx,
            syy + dy * (2.0 * sy + n * dy),
            sxx + dx * (2.0 * sx + n * dx),
            sxy + dx * sy + dy * sx + n * dx * dy,
        ];
        std::array::from_fn(|word| left[word] + moved[word])
    }
}
