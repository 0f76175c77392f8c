//! Which cells of its inputs each cell of an operator's result uses.
//!
//! The *outer* steps (indices) are those of the result, and the *inner* steps are those of an input. The inner cells that
//! an outer cell uses are all combinations of some steps on each inner axis.

use std::ops::Range;
use std::sync::Arc;

use super::along::Along;
use crate::boxes::{Ranges, tidy};

/// Which step stands in for one beyond the ends of an axis.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Beyond {
    Nothing,
    Nearest,
    Wrap,
}

/// The outer step `s` uses `width` inner steps from `s * stride + first` on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SlidingWindow {
    pub stride: u64,
    pub first: i128,
    pub width: u64,
    pub beyond: Beyond,
}

/// The steps of one inner axis that an outer cell uses. `axis` is the outer axis that decides which they are.
#[derive(Debug, Clone)]
pub(crate) enum Uses {
    /// Every outer cell uses these steps.
    Fixed(Ranges),
    Sliding {
        axis: usize,
        window: SlidingWindow,
    },
    /// Each outer step uses the inner steps up to and including its own.
    Running {
        axis: usize,
    },
    /// The inner steps of each outer step, in the order in which they are used.
    Listed {
        axis: usize,
        steps: Arc<[Vec<Range<u64>>]>,
    },
}

/// A part of what one outer step uses.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Used {
    Steps(Range<u64>),
    /// So many places at which the input has no step.
    Gap(u64),
}

fn clipped(range: Range<i128>, len: u64) -> Range<u64> {
    let inside = |at: i128| at.clamp(0, len.into()) as u64;
    inside(range.start)..inside(range.end)
}

impl SlidingWindow {
    /// What the outer `steps` use together, whether or not the input has it.
    pub fn span(&self, steps: &Range<u64>) -> Range<i128> {
        let start = |step: u64| i128::from(step) * i128::from(self.stride) + self.first;
        start(steps.start)..start(steps.end - 1) + i128::from(self.width)
    }

    /// The places of an inner axis of length `len` that stand for `span`, in order.
    fn used(&self, span: Range<i128>, len: u64) -> Vec<Used> {
        let inside = clipped(span.clone(), len);
        let count = (span.end - span.start) as u64;
        if inside.end - inside.start == count {
            return vec![Used::Steps(inside)];
        }

        let single = |at: i128| Used::Steps(at as u64..at as u64 + 1);
        match self.beyond {
            Beyond::Nearest if len > 0 => span.map(|at| single(at.clamp(0, i128::from(len) - 1))).collect(),
            Beyond::Wrap if len > 0 => span.map(|at| single(at.rem_euclid(len.into()))).collect(),
            _ => {
                let before = (-span.start).clamp(0, count.into()) as u64;
                let after = count - before - (inside.end - inside.start);
                vec![Used::Gap(before), Used::Steps(inside), Used::Gap(after)]
            }
        }
    }

    /// The places, inside and beyond the inner axis, for which the inner `steps` stand. `whole` has all that are used.
    fn places_of(&self, steps: &Range<u64>, len: u64, whole: &Range<i128>) -> Vec<Range<i128>> {
        let (start, end) = (i128::from(steps.start), i128::from(steps.end));
        match self.beyond {
            Beyond::Nothing => vec![start..end; 1],
            Beyond::Nearest => {
                let start = if steps.start == 0 { whole.start.min(0) } else { start };
                vec![start..if steps.end == len { whole.end.max(end) } else { end }; 1]
            }
            Beyond::Wrap => {
                let len = i128::from(len);
                let turns = whole.start.div_euclid(len)..=whole.end.div_euclid(len);
                turns.map(|turn| start + turn * len..end + turn * len).collect()
            }
        }
    }

    /// The outer steps whose windows have any of these places.
    fn reaching(&self, places: Range<i128>, outer_len: u64) -> Range<u64> {
        let stride = i128::from(self.stride);
        let first = (places.start - self.first - i128::from(self.width)).div_euclid(stride) + 1;
        let last = (places.end - 1 - self.first).div_euclid(stride);
        clipped(first..last + 1, outer_len)
    }
}

/// Whether `range` has a step of the sorted `ranges`.
fn overlaps(ranges: &[Range<u64>], range: &Range<u64>) -> bool {
    let next = ranges.partition_point(|other| other.end <= range.start);
    !range.is_empty() && ranges.get(next).is_some_and(|other| other.start < range.end)
}

impl Uses {
    /// Each outer step uses the inner step of the same number.
    pub fn same(axis: usize) -> Uses {
        Uses::of(&Along::same(axis))
    }

    pub fn of(along: &Along) -> Uses {
        match along {
            &Along::Fixed(step) => Uses::Fixed(vec![step..step + 1; 1]),
            &Along::Shift { axis, by } => Uses::Sliding {
                axis,
                window: SlidingWindow { stride: 1, first: by.into(), width: 1, beyond: Beyond::Nothing },
            },
            Along::Lookup { axis, steps } => {
                let single = |step: &Option<u64>| Vec::from_iter(step.map(|step| step..step + 1));
                Uses::Listed { axis: *axis, steps: steps.iter().map(single).collect() }
            }
        }
    }

    /// The outer axis that decides, if any.
    pub fn axis(&self) -> Option<usize> {
        match *self {
            Uses::Fixed(_) => None,
            Uses::Sliding { axis, .. } | Uses::Running { axis } | Uses::Listed { axis, .. } => Some(axis),
        }
    }

    /// What one outer step uses of an inner axis of length `len`, in order.
    pub fn used(&self, step: u64, len: u64) -> Vec<Used> {
        let listed = |ranges: &[Range<u64>]| ranges.iter().cloned().map(Used::Steps).collect();
        match self {
            Uses::Fixed(steps) => listed(steps),
            Uses::Sliding { window, .. } => window.used(window.span(&(step..step + 1)), len),
            Uses::Running { .. } => vec![Used::Steps(0..step + 1)],
            Uses::Listed { steps, .. } => match steps.get(step as usize) {
                Some(ranges) if !ranges.is_empty() => listed(ranges),
                _ => vec![Used::Gap(1)],
            },
        }
    }

    /// The inner steps that the `outer` steps use.
    pub fn needed(&self, outer: &[Range<u64>], len: u64) -> Ranges {
        let steps_among = |used: Vec<Used>| {
            used.into_iter().filter_map(|part| if let Used::Steps(steps) = part { Some(steps) } else { None })
        };
        tidy(match self {
            Uses::Fixed(steps) => steps.clone(),
            Uses::Sliding { window, .. } => {
                let of_range = |steps: &Range<u64>| {
                    let span = window.span(steps);
                    let before = window.used(span.start..span.end.min(0).max(span.start), len);
                    let after = window.used(span.start.max(len.into()).min(span.end)..span.end, len);
                    steps_among(before).chain(steps_among(after)).chain([clipped(span, len)])
                };
                outer.iter().flat_map(of_range).collect()
            }
            Uses::Running { .. } => Vec::from_iter(outer.last().map(|last| 0..last.end)),
            Uses::Listed { .. } => {
                outer.iter().cloned().flatten().flat_map(|step| steps_among(self.used(step, len))).collect()
            }
        })
    }

    /// The outer steps that use any of the `inner` steps. For [`Uses::Fixed`] they are all, or none.
    pub fn reaching(&self, inner: &[Range<u64>], len: u64, outer_len: u64) -> Ranges {
        if outer_len == 0 {
            return Vec::new();
        }
        tidy(match self {
            Uses::Fixed(steps) => {
                Vec::from_iter(steps.iter().any(|steps| overlaps(inner, steps)).then_some(0..outer_len))
            }
            Uses::Sliding { window, .. } => {
                let whole = window.span(&(0..outer_len));
                let places = inner.iter().flat_map(|steps| window.places_of(steps, len, &whole));
                places.map(|places| window.reaching(places, outer_len)).collect()
            }
            Uses::Running { .. } => Vec::from_iter(inner.first().map(|first| first.start..outer_len)),
            Uses::Listed { steps, .. } => {
                let reached = (0..outer_len)
                    .zip(steps.iter())
                    .filter(|(_, used)| used.iter().any(|steps| overlaps(inner, steps)));
                reached.map(|(step, _)| step..step + 1).collect()
            }
        })
    }
}
