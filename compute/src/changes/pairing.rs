//! Passes a comparison from one axis of two results down to one axis of their inputs.
//!
//! If an outer step (of the result) uses as many inner steps (of the input) as its old counterpart did, those are compared
//! with each other in order. An outer step for which that is impossible is *unpaired*, and counts as changed.

use std::ops::Range;

use super::step_map::StepMap;
use crate::boxes::{Ranges, tidy};
use crate::field::{Used, Uses};

/// How one side uses an inner axis, and the length of that axis.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub uses: &'a Uses,
    pub len: u64,
}

/// Runs of new inner steps, each with the distance to the old ones.
type Pairs = Vec<(Range<u64>, i64)>;

fn length(used: &Used) -> u64 {
    match used {
        Used::Steps(steps) => steps.end - steps.start,
        Used::Gap(count) => *count,
    }
}

/// Pairs two lists of used steps in order; `None` unless they have steps and gaps in the same places.
fn zipped(mut new: Vec<Used>, mut old: Vec<Used>) -> Option<Pairs> {
    let mut pairs = Vec::new();
    loop {
        for side in [&mut new, &mut old] {
            while side.pop_if(|last| length(last) == 0).is_some() {}
        }
        let (Some(own), Some(other)) = (new.last_mut(), old.last_mut()) else {
            return (new.is_empty() && old.is_empty()).then_some(pairs);
        };

        let count = length(own).min(length(other));
        match (own, other) {
            (Used::Steps(own), Used::Steps(other)) => {
                pairs.push((own.end - count..own.end, other.end as i64 - own.end as i64));
                own.end -= count;
                other.end -= count;
            }
            (Used::Gap(own), Used::Gap(other)) => {
                *own -= count;
                *other -= count;
            }
            _ => return None,
        }
    }
}

/// The comparison of one inner axis.
#[derive(Default)]
pub(super) struct Pairing {
    pub inner: StepMap,
    pub unpaired: Ranges,
}

impl Pairing {
    /// `outer` maps the steps of the outer axis that decides what is used. Without one, all outer cells use the same
    /// steps, and count as the single step 0.
    pub fn of(new: Side<'_>, old: Side<'_>, outer: Option<&StepMap>) -> Pairing {
        let mut pairing = Pairing::default();
        for (steps, by) in outer.unwrap_or(&StepMap::shifted(0..1, 0)).runs() {
            pairing.add(new, old, steps, by);
        }
        pairing.unpaired = tidy(pairing.unpaired);
        pairing
    }

    /// Pairs what the outer `steps` use with what the old steps `by` further on use.
    fn add(&mut self, new: Side<'_>, old: Side<'_>, steps: Range<u64>, by: i64) {
        let old_steps = steps.start.wrapping_add_signed(by)..steps.end.wrapping_add_signed(by);
        let is_single = steps.end - steps.start == 1;
        let pairs = match (new.uses, old.uses) {
            _ if is_single => zipped(new.uses.used(steps.start, new.len), old.uses.used(old_steps.start, old.len)),
            (Uses::Running { .. }, Uses::Running { .. }) if by != 0 => return self.unpaired.push(steps),
            (Uses::Running { .. }, Uses::Running { .. }) => Some(vec![(0..steps.end, 0)]),
            (Uses::Sliding { window: own, .. }, Uses::Sliding { window: other, .. })
                if (own.stride, own.width) == (other.stride, other.width) =>
            {
                let (own, other) = (own.span(&steps), other.span(&old_steps));
                let is_inside = |span: &Range<i128>, len: u64| span.start >= 0 && span.end <= len.into();
                let pair = (own.start as u64..own.end as u64, (other.start - own.start) as i64);
                (is_inside(&own, new.len) && is_inside(&other, old.len)).then(|| vec![pair])
            }
            _ => None,
        };

        if pairs.is_some_and(|pairs| pairs.into_iter().all(|(inner, by)| self.inner.claim(inner, by))) {
            return;
        }
        if is_single {
            return self.unpaired.push(steps);
        }
        // The steps near the ends of an axis, and those of a list, are reached by halving.
        let middle = steps.start.midpoint(steps.end);
        self.add(new, old, steps.start..middle, by);
        self.add(new, old, middle..steps.end, by);
    }
}
