//! Totals for every group of a regular grouping, updated straight from decoded chunks.

use ndlake_core::{Cells, DType, Kind, Region, Run, Scalar, Selection, Stats};

use crate::gather::each_run;

#[derive(Clone, Copy)]
struct Key {
    divisor: u64,
    /// The lowest quotient, the number of quotients, and the stride among the groups.
    first: u64,
    count: u64,
    stride: u64,
}

/// Numbers the groups of a selection in C order of their quotients.
pub(super) struct Grouping(Vec<Key>);

impl Grouping {
    /// An axis without a divisor is one group.
    pub fn new(selection: &Selection, divisors: &[Option<u64>]) -> Self {
        let (mut keys, mut stride) = (Vec::new(), 1u64);
        for (axis, divisor) in selection.axes().iter().zip(divisors).rev() {
            let (span, divisor) = (axis.span(), divisor.unwrap_or(u64::MAX));
            let (first, count) =
                (span.start / divisor, span.end.saturating_sub(1) / divisor - span.start / divisor + 1);
            keys.insert(0, Key { divisor, first, count, stride });
            stride = stride.saturating_mul(count);
        }
        Grouping(keys)
    }

    pub fn size(&self) -> u64 {
        self.0.first().map_or(1, |key| key.stride.saturating_mul(key.count))
    }

    fn group(&self, point: &[u64]) -> usize {
        self.0
            .iter()
            .zip(point)
            .filter(|(key, _)| key.count > 1)
            .map(|(key, at)| (at / key.divisor - key.first) * key.stride)
            .sum::<u64>() as usize
    }

    pub fn only_group(&self, region: &Region) -> Option<usize> {
        let is_one = |(axis, key): (usize, &Key)| {
            region.origin[axis] / key.divisor == (region.end(axis) - 1) / key.divisor
                && region.origin[axis] / key.divisor >= key.first
        };
        self.0.iter().enumerate().all(is_one).then(|| self.group(&region.origin))
    }

    pub fn quotient(&self, group: usize, axis: usize) -> u64 {
        self.0[axis].first + group as u64 / self.0[axis].stride % self.0[axis].count
    }

    /// The number of selected cells in each group, which needs no cell to be read.
    pub fn dense_counts(&self, selection: &Selection) -> Vec<u64> {
        self.0.iter().zip(selection.axes()).fold(vec![1], |counts: Vec<u64>, (key, axis)| {
            let span = |quotient: u64| quotient.saturating_mul(key.divisor)..(quotient + 1).saturating_mul(key.divisor);
            let own: Vec<u64> = (key.first..key.first + key.count)
                .map(|quotient| axis.within(span(quotient)).map(|(_, run)| run.count).sum())
                .collect();
            counts.iter().flat_map(|count| own.iter().map(move |own| count.wrapping_mul(*own))).collect()
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub sum: bool,
    pub range: bool,
}

impl Needs {
    pub fn bytes_per_group(self, kind: Kind) -> u64 {
        8 + u64::from(self.sum) * if kind == Kind::Float { 8 } else { 16 } + u64::from(self.range) * 16
    }
}

/// A cell's value in the widest type of its kind.
trait Value: Copy {
    type Sum: Copy + Default + std::ops::AddAssign;
    fn term(self) -> Self::Sum;
    /// An integer that orders like the value; for floats, totally.
    fn rank(self) -> i64;
    fn sums(totals: &mut Totals) -> &mut [Self::Sum];
}

fn flip(bits: i64) -> i64 {
    bits ^ ((bits >> 63) & i64::MAX)
}

macro_rules! value {
    ($($type:ty => $sums:ident: $sum:ty, $rank:expr;)*) => {$(
        impl Value for $type {
            type Sum = $sum;
            fn term(self) -> $sum {
                self.into()
            }
            fn rank(self) -> i64 {
                $rank(self)
            }
            fn sums(totals: &mut Totals) -> &mut [$sum] {
                &mut totals.$sums
            }
        }
    )*};
}

value! {
    f32 => reals: f64, |value: f32| flip(f64::from(value).to_bits() as i64);
    f64 => reals: f64, |value: f64| flip(value.to_bits() as i64);
    i64 => wholes: i128, std::convert::identity;
    u64 => wholes: i128, |value: u64| value as i64 ^ i64::MIN;
}

/// Runs `$body` with `$values` bound to the cells as a slice of their [`Value`] type.
macro_rules! with_values {
    ($dtype:expr, $cells:expr, |$values:ident| $body:expr) => {
        match ($dtype, $dtype.kind(), bytemuck::try_cast_slice::<u8, f32>($cells)) {
            (DType::Float32, _, Ok($values)) => $body,
            (_, Kind::Float, _) => (|$values: &[f64]| $body)(&$dtype.to_f64s($cells)),
            (_, Kind::Unsigned, _) => (|$values: &[u64]| $body)(bytemuck::cast_slice(&$dtype.to_i64s($cells))),
            _ => (|$values: &[i64]| $body)(&$dtype.to_i64s($cells)),
        }
    };
}

/// What is not needed is empty.
pub(super) struct Totals {
    kind: Kind,
    pub counts: Vec<u64>,
    reals: Vec<f64>,
    wholes: Vec<i128>,
    /// The least and the greatest rank.
    ranges: Vec<[i64; 2]>,
}

impl Totals {
    pub fn new(groups: usize, kind: Kind, needs: Needs) -> Self {
        let len = |is_needed| if is_needed { groups } else { 0 };
        let (reals, wholes) =
            (vec![0.0; len(needs.sum && kind == Kind::Float)], vec![0; len(needs.sum && kind != Kind::Float)]);
        Totals { kind, counts: vec![0; groups], reals, wholes, ranges: vec![[i64::MAX, i64::MIN]; len(needs.range)] }
    }

    pub fn merge(&mut self, other: &Totals) {
        self.counts.iter_mut().zip(&other.counts).for_each(|(count, other)| *count = count.wrapping_add(*other));
        self.reals.iter_mut().zip(&other.reals).for_each(|(sum, other)| *sum += other);
        self.wholes.iter_mut().zip(&other.wholes).for_each(|(sum, other)| *sum += other);
        self.ranges
            .iter_mut()
            .zip(&other.ranges)
            .for_each(|(range, other)| *range = [range[0].min(other[0]), range[1].max(other[1])]);
    }

    pub fn sum(&self, group: usize) -> Scalar {
        if self.kind == Kind::Float { Scalar::Float(self.reals[group]) } else { Scalar::Int(self.wholes[group]) }
    }

    /// The minimum for `end` 0, the maximum for 1.
    pub fn bound(&self, group: usize, end: usize) -> Scalar {
        match (self.kind, self.ranges[group][end]) {
            (Kind::Float, rank) => Scalar::Float(f64::from_bits(flip(rank) as u64)),
            (Kind::Unsigned, rank) => Scalar::Int(((rank ^ i64::MIN) as u64).into()),
            (_, rank) => Scalar::Int(rank.into()),
        }
    }

    fn widen(&mut self, group: usize, ranks: impl Iterator<Item = i64>) {
        if let Some(range) = self.ranges.get_mut(group) {
            *range = ranks.fold(*range, |[low, high], rank| [low.min(rank), high.max(rank)]);
        }
    }

    pub fn add_stats(&mut self, group: usize, stats: &Stats) {
        self.counts[group] = self.counts[group].wrapping_add(stats.count);
        let nans = [(stats.nans, f64::NAN), (stats.negative_nans, -f64::NAN)]
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(_, nan)| nan);
        match stats.sum {
            Scalar::Int(sum) => self.wholes.get_mut(group).into_iter().for_each(|total| *total += sum),
            sum => self
                .reals
                .get_mut(group)
                .into_iter()
                .for_each(|total| *total += nans.clone().fold(sum.to_f64(), |sum, nan| sum + nan)),
        }
        let kind = self.kind;
        let rank = |bound| match bound {
            Scalar::Int(whole) if kind == Kind::Unsigned => (whole as u64).rank(),
            Scalar::Int(whole) => whole as i64,
            real => real.to_f64().rank(),
        };
        self.widen(
            group,
            stats.range.into_iter().flat_map(|(low, high)| [low, high]).map(rank).chain(nans.map(Value::rank)),
        );
    }

    /// Adds values to one group.
    fn add<V: Value>(&mut self, group: usize, values: &[V]) {
        if let Some(sum) = V::sums(self).get_mut(group) {
            // Separate partial sums let the additions run side by side.
            let ((blocks, rest), mut parts) = (values.as_chunks::<8>(), [V::Sum::default(); 8]);
            blocks.iter().for_each(|block| (0..8).for_each(|lane| parts[lane] += block[lane].term()));
            parts[..if blocks.is_empty() { 0 } else { 8 }]
                .iter()
                .copied()
                .chain(rest.iter().map(|value| value.term()))
                .for_each(|part| *sum += part);
        }
        self.widen(group, values.iter().map(|value| value.rank()));
    }

    /// Adds a run along the last axis, whose first cell is in `group` and is `values[0]`.
    fn add_run<V: Value>(&mut self, group: usize, run: Run, divisor: u64, values: &[V]) {
        if run.step != 1 {
            let cells = (0..run.count).zip(values.chunks(run.step as usize));
            return cells.for_each(|(index, cell)| {
                self.add(group + (run.at(index) / divisor - run.start / divisor) as usize, &cell[..1])
            });
        }
        let values = &values[..run.count as usize];
        if divisor == 1 {
            V::sums(self).iter_mut().skip(group).zip(values).for_each(|(sum, value)| *sum += value.term());
            return self
                .ranges
                .iter_mut()
                .skip(group)
                .zip(values)
                .for_each(|(range, value)| *range = [range[0].min(value.rank()), range[1].max(value.rank())]);
        }
        let (head, rest) = values.split_at((divisor - run.start % divisor).min(run.count) as usize);
        [head]
            .into_iter()
            .chain(rest.chunks(divisor as usize))
            .enumerate()
            .for_each(|(offset, values)| self.add(group + offset, values));
    }

    /// Leaves the counts alone; see [`Grouping::dense_counts`].
    pub fn add_dense(
        &mut self,
        dtype: DType,
        cells: &[u8],
        region: &Region,
        selection: &Selection,
        grouping: &Grouping,
    ) {
        let (part, divisor) = (selection.within(region), grouping.0.last().map_or(u64::MAX, |key| key.divisor));
        with_values!(dtype, cells, |values| each_run(&part, region, &mut |point, first, run| self.add_run(
            grouping.group(point),
            run,
            divisor,
            &values[first..]
        )));
    }

    pub fn add_sparse(&mut self, dtype: DType, cells: &Cells, selection: &Selection, grouping: &Grouping) {
        with_values!(dtype, cells.values(), |values| {
            for index in (0..cells.len()).filter(|&index| selection.contains(cells.point(index))) {
                let group = grouping.group(cells.point(index));
                self.counts[group] += 1;
                self.add(group, &values[index..=index]);
            }
        });
    }
}
