//! Sets of cells as unions of boxes, and the conditions on indices that narrow them.
//!
//! A step is an index along one axis. A box is a [`Selection`]: all combinations of some steps on each axis.

use std::ops::Range;

use ndlake_core::{Axis, Index, Region, Result, Run, Selection, fail};
use serde::{Deserialize, Serialize};

/// The most products (ANDs) in a [`Condition`]. A filter that needs more is tested cell by cell.
const MAX_PRODUCTS: usize = 256;
/// The most runs of steps that a hyperslab may need.
const MAX_RUNS: u64 = 1 << 20;

/// Sorted, disjoint ranges of steps.
pub(crate) type Ranges = Vec<Range<u64>>;

/// Sorts ranges, drops the empty ones, and merges those that touch.
pub(crate) fn tidy(mut ranges: Ranges) -> Ranges {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, merged| {
        let touches = next.start <= merged.end;
        if touches {
            merged.end = merged.end.max(next.end);
        }
        touches
    });
    ranges
}

pub(crate) fn complement(ranges: &Ranges) -> Ranges {
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.end));
    let ends = ranges.iter().map(|range| range.start).chain([u64::MAX]);
    tidy(starts.zip(ends).map(|(start, end)| start..end).collect())
}

/// The parts of `ranges` inside `bounds`.
pub(crate) fn within(ranges: &Ranges, bounds: Range<u64>) -> Ranges {
    tidy(ranges.iter().map(|range| range.start.max(bounds.start)..range.end.min(bounds.end)).collect())
}

/// The steps that both have.
pub(crate) fn shared(own: &Ranges, other: &Ranges) -> Ranges {
    complement(&tidy([complement(own), complement(other)].concat()))
}

/// The steps of an axis, sorted.
pub(crate) fn ranges_in(axis: &Axis) -> Ranges {
    let ranges = |run: Run| match run.step {
        1 => vec![Range { start: run.start, end: run.start + run.count }],
        _ => ranges_of((0..run.count).map(|index| run.at(index))),
    };
    tidy(axis.runs().flat_map(ranges).collect())
}

pub(crate) fn ranges_of(steps: impl Iterator<Item = u64>) -> Ranges {
    tidy(steps.map(|step| step..step + 1).collect())
}

/// An axis's steps, run after run.
pub fn steps_of(axis: &Axis) -> impl Iterator<Item = u64> + '_ {
    axis.runs().flat_map(|run| (0..run.count).map(move |index| run.at(index)))
}

/// The axis that takes each of these steps once, in ascending order.
pub(crate) fn axis_of(steps: impl Iterator<Item = u64>) -> Axis {
    Axis::new(ranges_of(steps).into_iter().map(Into::into))
}

/// The steps of an axis in ascending runs. No step may come twice.
pub fn ascending(axis: &Axis) -> Axis {
    let forwards = |run: Run| {
        if run.step > 0 { run } else { Run { start: run.at(run.count - 1), count: run.count, step: -run.step } }
    };
    Axis::new(axis.runs().map(forwards))
}

/// The steps of an axis as a range, if they are consecutive.
pub(crate) fn as_range(axis: &Axis) -> Option<Range<u64>> {
    axis.as_run().filter(|run| run.step == 1 || run.count == 1).map(|run| run.start..run.start + run.count)
}

/// An OR of products. Each product is an AND of tests that the step of an axis is in some ranges.
#[derive(Debug, Clone)]
pub(crate) struct Condition(pub Vec<Vec<(usize, Ranges)>>);

impl Condition {
    pub fn on(axis: usize, ranges: Ranges) -> Self {
        Condition(vec![vec![(axis, ranges)]])
    }

    /// The axis and the ranges, if the condition is a single test.
    fn single(&self) -> Option<&(usize, Ranges)> {
        let [product] = &self.0[..] else { return None };
        if let [only] = &product[..] { Some(only) } else { None }
    }

    /// The axis and the ranges of both conditions, if each is a single test of the same axis.
    fn on_one_axis<'a>(&'a self, other: &'a Condition) -> Option<(usize, [&'a Ranges; 2])> {
        let (axis, ranges) = self.single()?;
        let (other_axis, other_ranges) = other.single()?;
        (axis == other_axis).then_some((*axis, [ranges, other_ranges]))
    }

    /// Both conditions; `None` if that needs too many products.
    pub fn and(self, other: Condition) -> Option<Self> {
        if let Some((axis, [own, other])) = self.on_one_axis(&other) {
            return Some(Condition::on(axis, shared(own, other)));
        }
        let products = self.0.iter().flat_map(|own| other.0.iter().map(move |other| [&own[..], other].concat()));
        (self.0.len() * other.0.len() <= MAX_PRODUCTS).then(|| Condition(products.collect()))
    }

    /// Either condition; `None` if that needs too many products.
    pub fn or(self, other: Condition) -> Option<Self> {
        if let Some((axis, [own, other])) = self.on_one_axis(&other) {
            return Some(Condition::on(axis, tidy([&own[..], other].concat())));
        }
        Some(Condition([self.0, other.0].concat())).filter(|both| both.0.len() <= MAX_PRODUCTS)
    }

    /// The opposite condition; `None` unless this is a single test.
    pub fn negated(self) -> Option<Self> {
        self.single().map(|(axis, ranges)| Condition::on(*axis, complement(ranges)))
    }
}

/// A union of selections. No selection is empty, and each takes a step at most once, in ascending runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Boxes {
    pub(crate) list: Vec<Selection>,
    /// True only if no two selections have a cell in common.
    pub(crate) are_apart: bool,
}

impl Boxes {
    /// Every cell of a shape.
    pub fn all(shape: &[u64]) -> Self {
        Boxes::of([Selection::all(shape)], true)
    }

    /// The cells of a selection that takes no step twice.
    pub fn of_selection(selection: &Selection) -> Self {
        Boxes::of([Selection::from_axes(selection.axes().iter().map(ascending).collect())], true)
    }

    pub(crate) fn none() -> Self {
        Boxes::of([], true)
    }

    pub(crate) fn of(selections: impl IntoIterator<Item = Selection>, are_apart: bool) -> Self {
        let list =
            Vec::from_iter(selections.into_iter().filter(|selection| !selection.axes().iter().any(Axis::is_empty)));
        Boxes { are_apart: are_apart || list.len() < 2, list }
    }

    /// Parses terms joined by `|`. Each is NumPy basic indexing in which an axis may also be a hyperslab,
    /// `start:stride:count:block`.
    pub fn parse(text: &str, shape: &[u64]) -> Result<Self> {
        Ok(Boxes::of(text.split('|').map(|term| parse_term(term, shape)).collect::<Result<Vec<_>>>()?, false))
    }

    /// The selection, if there is exactly one.
    pub fn only(&self) -> Option<&Selection> {
        if let [only] = &self.list[..] { Some(only) } else { None }
    }

    /// The boxes as a single selection, if together they are all combinations of their steps.
    pub(crate) fn as_one(&self) -> Option<Selection> {
        let rank = self.list.first()?.axes().len();
        let hull = Selection::from_axes((0..rank).map(|axis| self.steps(axis)).collect());
        (self.are_apart && hull.volume() == self.volume()).then_some(hull)
    }

    /// The boxes before the one at `index` that may have some of its cells in `region`.
    pub(crate) fn before(&self, index: usize, region: &Region) -> Vec<Selection> {
        let earlier = &self.list[..if self.are_apart { 0 } else { index }];
        earlier.iter().filter(|other| other.touches(region)).cloned().collect()
    }

    /// The cells for which `condition` holds.
    pub(crate) fn restricted(&self, condition: &Condition) -> Self {
        let restrict = |selection: &Selection, product: &[(usize, Ranges)]| {
            let mut axes = selection.axes().to_vec();
            for (axis, ranges) in product {
                let runs = ranges.iter().flat_map(|range| axes[*axis].within(range.clone()));
                axes[*axis] = Axis::new(Vec::from_iter(runs.map(|(_, run)| run)));
            }
            Selection::from_axes(axes)
        };
        let all = self.list.iter().flat_map(|selection| condition.0.iter().map(|product| restrict(selection, product)));
        Boxes::of(all, self.are_apart && condition.0.len() < 2)
    }

    pub(crate) fn within(&self, region: &Region) -> Self {
        Boxes::of(self.list.iter().map(|selection| selection.within(region)), self.are_apart)
    }

    /// The number of cells. A cell that is in several boxes counts for each of them.
    pub(crate) fn volume(&self) -> u64 {
        self.list.iter().map(Selection::volume).fold(0, u64::saturating_add)
    }

    pub(crate) fn bounds(&self) -> Option<Region> {
        self.list.iter().map(Selection::bounds).reduce(|hull, next| hull.hull(&next))
    }

    /// The steps of an axis that any box has.
    pub(crate) fn steps(&self, axis: usize) -> Axis {
        match self.only() {
            Some(only) => only.axes()[axis].clone(),
            None => {
                let ranges = self.list.iter().flat_map(|selection| ranges_in(&selection.axes()[axis]));
                Axis::new(tidy(ranges.collect()).into_iter().map(Into::into))
            }
        }
    }
}

/// Parses one term of [`Boxes::parse`]. Hyperslabs are first read as `:`, and their axes are replaced afterwards.
fn parse_term(term: &str, shape: &[u64]) -> Result<Selection> {
    let bare = term.trim().trim_start_matches(['(', '[']).trim_end_matches([')', ']']);
    let parts = Vec::from_iter(bare.split_terminator(','));
    let is_hyperslab = |part: &str| part.matches(':').count() == 3;
    let plain = Vec::from_iter(parts.iter().map(|&part| if is_hyperslab(part) { ":" } else { part }));
    let indices = Index::parse_all(&plain.join(","))?;

    let selection = Selection::new(&indices, shape)?;
    let mut axes = Vec::from_iter(selection.axes().iter().map(ascending));

    for (position, part) in parts.iter().enumerate().filter(|(_, part)| is_hyperslab(part)) {
        let count = |indices: &[Index]| indices.iter().filter(|index| **index != Index::NewAxis).count();
        let axis = if indices[..position].contains(&Index::Ellipsis) {
            shape.len() - count(&indices[position..])
        } else {
            count(&indices[..position])
        };
        axes[axis] = hyperslab(part, shape[axis])?;
    }
    Ok(Selection::from_axes(axes))
}

/// Parses `start:stride:count:block` for an axis of length `len`.
fn hyperslab(text: &str, len: u64) -> Result<Axis> {
    let numbers: Option<Vec<u64>> =
        text.split(':').map(|part| part.trim().parse().ok().filter(|&number| number <= i64::MAX as u64)).collect();
    let Some(&[start, stride @ (1..), count @ (1..), block @ (1..)]) = numbers.as_deref() else {
        fail!(Invalid, "cannot read the hyperslab {text:?}; write start:stride:count:block, all but the start positive")
    };
    if count > 1 && block > stride || count.min(block) > MAX_RUNS {
        fail!(
            Invalid,
            "the blocks of the hyperslab {text:?} overlap, or both its count and its block exceed {MAX_RUNS}"
        );
    }
    if (count - 1).saturating_mul(stride).saturating_add(start).saturating_add(block) > len {
        fail!(OutOfRange, "the hyperslab {text:?} is out of range for an axis of length {len}");
    }

    Ok(if count <= MAX_RUNS {
        Axis::new((0..count).map(|index| Run { start: start + index * stride, count: block, step: 1 }))
    } else {
        Axis::new((0..block).map(|offset| Run { start: start + offset, count, step: stride as i64 }))
    })
}
