//! The coordinates that a selection takes along one axis.
//!
//! A *coordinate* is an index into the tensor, and a *position* is an index into the output of the selection.

use std::ops::Range;

/// `count` coordinates: `start`, `start + step`, and so on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub struct Run {
    pub start: u64,
    pub count: u64,
    pub step: i64,
}

impl Run {
    /// The coordinate at position `index`.
    #[inline]
    pub fn at(&self, index: u64) -> u64 {
        self.start.wrapping_add(index.wrapping_mul(self.step as u64))
    }

    #[inline]
    fn low(&self) -> u64 {
        self.start.min(self.at(self.count - 1))
    }

    #[inline]
    fn high(&self) -> u64 {
        self.start.max(self.at(self.count - 1))
    }

    /// The positions within the run whose coordinates lie in `low..end`.
    #[inline]
    fn positions(&self, low: u64, end: u64) -> Range<u64> {
        let stride = self.step.unsigned_abs();
        let (near, far) = if self.step > 0 {
            (low.saturating_sub(self.start), end.saturating_sub(self.start))
        } else {
            ((self.start + 1).saturating_sub(end), (self.start + 1).saturating_sub(low))
        };
        if stride == 1 {
            near..far.min(self.count)
        } else {
            near.div_ceil(stride)..far.div_ceil(stride).min(self.count)
        }
    }
}

impl From<Range<u64>> for Run {
    fn from(range: Range<u64>) -> Self {
        Run { start: range.start, count: range.end.saturating_sub(range.start), step: 1 }
    }
}

/// A sequence of coordinates, in any order and with repeats, as a list of runs.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Axis {
    /// Sorted by lowest coordinate, so that the runs near a chunk are found by bisection.
    runs: Vec<PlacedRun>,
    len: u64,
}

/// A run with its place in an [`Axis`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
struct PlacedRun {
    run: Run,
    /// Where the run begins in the output.
    position: u64,
    /// The highest coordinate of this run and all before it.
    reach: u64,
}

impl Axis {
    /// The coordinates of the runs, one run after another.
    pub fn new(runs: impl IntoIterator<Item = Run>) -> Self {
        let mut len = 0u64;
        let mut placed = Vec::new();
        for mut run in runs.into_iter().filter(|run| run.count > 0) {
            if run.count == 1 {
                run.step = 1;
            }
            placed.push(PlacedRun { run, position: len, reach: 0 });
            len = len.saturating_add(run.count);
        }

        placed.sort_by_key(|item| item.run.low());
        let mut reach = 0;
        for item in &mut placed {
            reach = item.run.high().max(reach);
            item.reach = reach;
        }
        Axis { runs: placed, len }
    }

    /// The coordinates in `range`, ascending.
    pub fn range(range: Range<u64>) -> Self {
        Axis::new([range.into()])
    }

    /// How many coordinates are selected.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether no coordinate is selected.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether every run advances and stays inside an axis of this length.
    pub(crate) fn fits(&self, extent: u64) -> bool {
        self.runs.iter().all(|PlacedRun { run, .. }| {
            let last = i128::from(run.start) + i128::from(run.count - 1) * i128::from(run.step);
            run.step != 0 && run.start < extent && (0..i128::from(extent)).contains(&last)
        })
    }

    /// From the lowest coordinate to one past the highest.
    pub fn span(&self) -> Range<u64> {
        match (self.runs.first(), self.runs.last()) {
            (Some(first), Some(last)) => first.run.low()..last.reach + 1,
            _ => 0..0,
        }
    }

    /// The coordinates as one run; `None` if the axis has several.
    pub fn as_run(&self) -> Option<Run> {
        match self.runs[..] {
            [] => Some((0..0).into()),
            [only] => Some(only.run),
            _ => None,
        }
    }

    /// The runs from the first one that reaches `low`.
    #[inline]
    fn near(&self, low: u64) -> &[PlacedRun] {
        &self.runs[self.runs.partition_point(|item| item.reach < low)..]
    }

    /// The parts of the selection inside `range`, each with its position in the output.
    #[inline]
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Run)> + '_ {
        let Range { start: low, end } = range;
        self.near(low).iter().take_while(move |item| item.run.low() < end).filter_map(move |item| {
            let inside = item.run.positions(low, end);
            let part =
                || Run { start: item.run.at(inside.start), count: inside.end - inside.start, step: item.run.step };
            (inside.start < inside.end).then(|| (item.position + inside.start, part()))
        })
    }

    /// The runs, sorted by their lowest coordinates.
    pub fn runs(&self) -> impl Iterator<Item = Run> + '_ {
        self.runs.iter().map(|item| item.run)
    }

    /// Whether `coordinate` is selected.
    #[inline]
    pub fn contains(&self, coordinate: u64) -> bool {
        self.within(coordinate..coordinate.saturating_add(1)).next().is_some()
    }

    /// Whether one run takes every coordinate in `range`.
    pub fn covers(&self, range: Range<u64>) -> bool {
        let len = range.end - range.start;
        self.within(range).any(|(_, run)| run.count == len)
    }

    /// The lowest selected coordinate that is at least `low`.
    pub(crate) fn first_from(&self, low: u64) -> Option<u64> {
        let first_later = self.runs.partition_point(|item| item.run.low() < low);
        let later = self.runs.get(first_later).map(|item| item.run.low());
        self.within(low..later.unwrap_or(u64::MAX)).map(|(_, run)| run.low()).min().or(later)
    }

    /// The coordinates at output positions `positions`.
    pub(crate) fn cut(&self, positions: Range<u64>) -> Axis {
        let mut parts: Vec<(u64, Run)> = Vec::new();
        for PlacedRun { run, position, .. } in &self.runs {
            let from = positions.start.max(*position);
            let to = positions.end.min(position + run.count);
            if from < to {
                parts.push((from, Run { start: run.at(from - position), count: to - from, step: run.step }));
            }
        }
        parts.sort_by_key(|(position, _)| *position);
        Axis::new(parts.into_iter().map(|(_, run)| run))
    }
}
