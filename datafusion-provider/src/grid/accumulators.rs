//! The running totals of all groups, updated run by run.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Float32Type, Float64Type, Int64Type, UInt64Type};
use ndlake_array::kernels::vectorised;
use ndlake_array::lanes::Lane;

use super::kernels::rank;
use crate::exec::{LakeResult, invalid};

/// Partial sums let additions run side by side.
const LANES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Total {
    Count,
    Sum,
    /// It wraps, as DataFusion's does.
    WholeSum,
    /// Of one or two arguments.
    Moments(usize),
    /// The greatest value, or the least. NULLs come before it or after it, or else are skipped.
    Extreme {
        is_least: bool,
        nulls_first: Option<bool>,
    },
}

/// Sums of two variables' distances from their first values, and of the products. That keeps a small variance
/// beside a large mean.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    origin: [f64; 2],
    sums: [f64; 2],
    products: f64,
}

impl Moments {
    fn merge(&mut self, other: &Moments) {
        if self.count == 0.0 {
            *self = *other;
        } else if other.count > 0.0 {
            let [dx, dy] = [0, 1].map(|side| other.origin[side] - self.origin[side]);
            self.products += other.products + dx * other.sums[1] + dy * other.sums[0] + other.count * dx * dy;
            self.sums =
                [self.sums[0] + other.sums[0] + other.count * dx, self.sums[1] + other.sums[1] + other.count * dy];
            self.count += other.count;
        }
    }
}

/// The moments of all groups, column by column. Of a variance, the second variable's are the first's.
pub(crate) struct AllMoments {
    pub counts: Vec<f64>,
    origins: Vec<Vec<f64>>,
    sums: Vec<Vec<f64>>,
    products: Vec<f64>,
}

impl AllMoments {
    fn new(groups: usize, variables: usize) -> Self {
        let columns = || Vec::from_iter((0..variables).map(|_| vec![0.0; groups]));
        AllMoments { counts: vec![0.0; groups], origins: columns(), sums: columns(), products: vec![0.0; groups] }
    }

    #[inline(always)]
    fn get(&self, group: usize) -> Moments {
        let pair = |columns: &[Vec<f64>]| [columns[0][group], columns[columns.len() - 1][group]];
        Moments {
            count: self.counts[group],
            origin: pair(&self.origins),
            sums: pair(&self.sums),
            products: self.products[group],
        }
    }

    /// For each group, the sum of the products of the distances from the means, over its count less `less`.
    pub fn covariances(&self, less: f64, is_root: bool) -> Vec<f64> {
        let (mut all, sums) = (self.products.clone(), self.sums[0].iter().zip(&self.sums[self.sums.len() - 1]));
        vectorised(
            #[inline(always)]
            || {
                for (own, ((x, y), count)) in all.iter_mut().zip(sums.zip(&self.counts)) {
                    let value = (*own - x * y / count) / (count - less);
                    *own = if is_root { if value < 0.0 { 0.0 } else { value }.sqrt() } else { value };
                }
            },
        );
        all
    }

    #[inline(always)]
    fn merge(&mut self, group: usize, other: &Moments) {
        let mut own = self.get(group);
        own.merge(other);
        (self.counts[group], self.products[group]) = (own.count, own.products);
        for side in 0..self.sums.len() {
            (self.origins[side][group], self.sums[side][group]) = (own.origin[side], own.sums[side]);
        }
    }

    /// One cell for each group from `first` on.
    #[inline(always)]
    fn add_each<T: Copy + Into<f64>>(&mut self, first: usize, variables: [&[T]; 2]) {
        let groups = first..first + variables[0].len();
        if let ([origins], [sums]) = (&mut self.origins[..], &mut self.sums[..]) {
            let [counts, origins, sums, products] =
                [&mut self.counts, origins, sums, &mut self.products].map(|column| &mut column[groups.clone()]);
            return add_to_variances(variables[0], counts, origins, sums, products);
        }
        for ((origins, sums), values) in self.origins.iter_mut().zip(&mut self.sums).zip(variables) {
            let own = origins[groups.clone()].iter_mut().zip(&mut sums[groups.clone()]);
            for ((origin, sum), (&value, &count)) in own.zip(values.iter().zip(&self.counts[groups.clone()])) {
                *origin = if count == 0.0 { value.into() } else { *origin };
                *sum += value.into() - *origin;
            }
        }
        let [xs, ys] = [0, self.origins.len() - 1].map(|side| variables[side].iter().zip(&self.origins[side][first..]));
        for (product, ((&x, x0), (&y, y0))) in self.products[groups.clone()].iter_mut().zip(xs.zip(ys)) {
            *product += (x.into() - x0) * (y.into() - y0);
        }
        self.counts[groups].iter_mut().for_each(|count| *count += 1.0);
    }
}

/// In one pass over the columns.
#[inline(always)]
fn add_to_variances<T: Copy + Into<f64>>(
    values: &[T],
    counts: &mut [f64],
    origins: &mut [f64],
    sums: &mut [f64],
    squares: &mut [f64],
) {
    for ((&value, count), ((origin, sum), square)) in
        values.iter().zip(counts).zip(origins.iter_mut().zip(sums).zip(squares))
    {
        *origin = if *count == 0.0 { value.into() } else { *origin };
        let distance = value.into() - *origin;
        (*count, *sum, *square) = (*count + 1.0, *sum + distance, *square + distance * distance);
    }
}

pub(crate) enum Totals {
    Wholes(Vec<i64>),
    Reals(Vec<f64>),
    Moments(AllMoments),
    /// The best rank, and one more than the number of the first cell that has it; 0 if there is none.
    Best(Vec<(i64, u64)>),
}

/// Cells of a piece and their groups: lanes lead from the former to the latter.
pub(crate) struct Runs<'a> {
    pub lanes: &'a [Lane],
    pub mask: Option<BooleanBuffer>,
    /// The number of a cell among all, if it is asked for.
    pub number: Option<&'a dyn Fn(usize) -> u64>,
}

impl Runs<'_> {
    /// Calls `run` with cells of one group, or `each` with cells that have a group each.
    #[inline(always)]
    fn fold<S>(&self, states: &mut [S], run: impl Fn(&mut S, Range<usize>), each: impl Fn(&mut [S], Range<usize>)) {
        self.visit(
            #[inline(always)]
            |group, is_one, cells| match is_one {
                true => run(&mut states[group], cells),
                false => each(&mut states[group..group + cells.len()], cells),
            },
        )
    }

    /// Gives `visit` a group, whether it has all of the cells or only the first, and the cells.
    #[inline(always)]
    fn visit(&self, mut visit: impl FnMut(usize, bool, Range<usize>)) {
        vectorised(
            #[inline(always)]
            || {
                for lane in self.lanes {
                    let (from, to, count) = (lane.from as usize, lane.to as usize, lane.count as usize);
                    let part = self.mask.as_ref().map(|mask| mask.slice(from, count));
                    for (start, end) in
                        part.iter().flat_map(BooleanBuffer::set_slices).chain(part.is_none().then_some((0, count)))
                    {
                        visit(to + start * lane.to_step as usize, lane.to_step == 0, from + start..from + end);
                    }
                }
            },
        )
    }
}

#[inline(always)]
pub(crate) fn sum<T, U>(values: &[T], others: &[U], term: impl Fn(&T, &U) -> f64) -> f64 {
    let ((blocks, rest), (others, other_rest), mut parts) =
        (values.as_chunks::<LANES>(), others.as_chunks::<LANES>(), [0.0; LANES]);
    for (block, other) in blocks.iter().zip(others) {
        (0..LANES).for_each(|lane| parts[lane] += term(&block[lane], &other[lane]));
    }
    let rest = rest.iter().zip(other_rest).fold(0.0, |sum, (a, b)| sum + term(a, b));
    if blocks.is_empty() { rest } else { parts.iter().sum::<f64>() + rest }
}

fn add_reals<T: Copy + Default + Into<f64>>(sums: &mut [f64], mut runs: Runs<'_>, values: &[T]) {
    // With scattered gaps, zeros are quicker than many short runs.
    let masked = runs.mask.take().map(|mask| {
        let mut masked = values.to_vec();
        (!&mask).set_indices().for_each(|gap| masked[gap] = T::default());
        masked
    });
    let values = masked.as_deref().unwrap_or(values);
    runs.fold(
        sums,
        #[inline(always)]
        |total, cells| *total += sum(&values[cells.clone()], &values[cells], |&value, _| value.into()),
        #[inline(always)]
        |totals, cells| totals.iter_mut().zip(&values[cells]).for_each(|(total, &value)| *total += value.into()),
    )
}

fn add_moments<T: Copy + Into<f64>>(all: &mut AllMoments, runs: Runs<'_>, xs: &[T], ys: &[T]) {
    runs.visit(
        #[inline(always)]
        |group, is_one, cells| {
            let (xs, ys) = (&xs[cells.clone()], &ys[cells]);
            if !is_one {
                return all.add_each(group, [xs, ys]);
            }
            let [x0, y0]: [f64; 2] = [xs[0].into(), ys[0].into()];
            let x = sum(xs, xs, |&x, _| x.into() - x0);
            let y = if std::ptr::eq(xs, ys) { x } else { sum(ys, ys, |&y, _| y.into() - y0) };
            let products = sum(xs, ys, |&x, &y| (x.into() - x0) * (y.into() - y0));
            all.merge(group, &Moments { count: xs.len() as f64, origin: [x0, y0], sums: [x, y], products });
        },
    )
}

fn improve(best: &mut (i64, u64), other: (i64, u64)) {
    if best.1 == 0 || other.1 > 0 && (other.0 > best.0 || other.0 == best.0 && other.1 < best.1) {
        *best = other;
    }
}

fn ranks(values: &ArrayRef, flip: i64) -> LakeResult<Vec<i64>> {
    #[inline(always)]
    fn each<T: Copy>(values: &[T], rank: impl Fn(T) -> i64) -> Vec<i64> {
        let mut ranks = vec![0; values.len()];
        vectorised(
            #[inline(always)]
            || ranks.iter_mut().zip(values).for_each(|(out, &value)| *out = rank(value)),
        );
        ranks
    }
    Ok(match values.data_type() {
        DataType::Float32 => each(values.as_primitive::<Float32Type>().values(), |value| rank(value.into()) ^ flip),
        DataType::Float64 => each(values.as_primitive::<Float64Type>().values(), |value| rank(value) ^ flip),
        DataType::UInt64 => each(values.as_primitive::<UInt64Type>().values(), |value| value as i64 ^ i64::MIN ^ flip),
        _ => each(
            arrow::compute::cast(values, &DataType::Int64).map_err(invalid)?.as_primitive::<Int64Type>().values(),
            |value| value ^ flip,
        ),
    })
}

impl Totals {
    pub fn new(total: Total, groups: usize) -> Self {
        match total {
            Total::Count | Total::WholeSum => Totals::Wholes(vec![0; groups]),
            Total::Sum => Totals::Reals(vec![0.0; groups]),
            Total::Moments(variables) => Totals::Moments(AllMoments::new(groups, variables)),
            Total::Extreme { .. } => Totals::Best(vec![(i64::MIN, 0); groups]),
        }
    }

    /// `runs` leaves out the NULLs of the arguments, unless they have a place in an order.
    pub fn add(&mut self, total: Total, mut runs: Runs<'_>, arguments: &[&ArrayRef]) -> LakeResult<()> {
        let singles =
            |side: usize| arguments[side].as_primitive_opt::<Float32Type>().map(|values| &values.values()[..]);
        let doubles = |side: usize| {
            arrow::compute::cast(arguments[side], &DataType::Float64)
                .map(|values| values.as_primitive::<Float64Type>().values().clone())
                .map_err(invalid)
        };
        match (self, total) {
            (Totals::Wholes(counts), Total::Count) => {
                match runs.mask.take_if(|_| runs.lanes.iter().all(|lane| lane.to_step == 0)) {
                    Some(mask) => runs.fold(
                        counts,
                        |count, cells| *count += mask.slice(cells.start, cells.len()).count_set_bits() as i64,
                        |_, _| (),
                    ),
                    None => runs.fold(
                        counts,
                        |count, cells| *count += cells.len() as i64,
                        #[inline(always)]
                        |counts, _| counts.iter_mut().for_each(|count| *count += 1),
                    ),
                }
            }
            (Totals::Wholes(sums), _) => {
                let data = arguments[0].to_data();
                let values = data.buffer::<i64>(0);
                runs.fold(
                    sums,
                    #[inline(always)]
                    |sum, cells| *sum = values[cells].iter().fold(*sum, |sum, &value| sum.wrapping_add(value)),
                    #[inline(always)]
                    |sums, cells| {
                        sums.iter_mut().zip(&values[cells]).for_each(|(sum, &value)| *sum = sum.wrapping_add(value))
                    },
                )
            }
            (Totals::Reals(sums), _) => match singles(0) {
                Some(values) => add_reals(sums, runs, values),
                None => add_reals(sums, runs, &doubles(0)?),
            },
            (Totals::Moments(all), _) => match singles(0).zip(singles(arguments.len() - 1)) {
                Some((xs, ys)) => add_moments(all, runs, xs, ys),
                None => add_moments(all, runs, &doubles(0)?, &doubles(arguments.len() - 1)?),
            },
            (Totals::Best(all), _) => {
                let mut ranks =
                    ranks(arguments[0], -i64::from(matches!(total, Total::Extreme { is_least: true, .. })))?;
                if let (Total::Extreme { nulls_first: Some(first), .. }, Some(known)) = (total, arguments[0].nulls()) {
                    (!known.inner()).set_indices().for_each(|gap| ranks[gap] = if first { i64::MAX } else { i64::MIN });
                }
                let found = |cell: usize| (ranks[cell], runs.number.map_or(0, |number| number(cell)) + 1);
                runs.fold(
                    all,
                    #[inline(always)]
                    |best, mut cells| {
                        let most = ranks[cells.clone()].iter().fold(i64::MIN, |most, &rank| most.max(rank));
                        if let Some(cell) = (most >= best.0).then(|| cells.find(|&cell| ranks[cell] == most)).flatten()
                        {
                            improve(best, found(cell));
                        }
                    },
                    |all, cells| {
                        all.iter_mut()
                            .zip(cells)
                            .filter(|(best, cell)| ranks[*cell] >= best.0)
                            .for_each(|(best, cell)| improve(best, found(cell)))
                    },
                )
            }
        }
        Ok(())
    }

    pub fn merge(&mut self, other: &Totals) {
        match (self, other) {
            (Totals::Wholes(all), Totals::Wholes(other)) => {
                all.iter_mut().zip(other).for_each(|(a, b)| *a = a.wrapping_add(*b))
            }
            (Totals::Reals(all), Totals::Reals(other)) => all.iter_mut().zip(other).for_each(|(a, b)| *a += b),
            (Totals::Moments(all), Totals::Moments(other)) => {
                (0..other.counts.len()).for_each(|group| all.merge(group, &other.get(group)))
            }
            (Totals::Best(all), Totals::Best(other)) => all.iter_mut().zip(other).for_each(|(a, b)| improve(a, *b)),
            _ => {}
        }
    }
}
