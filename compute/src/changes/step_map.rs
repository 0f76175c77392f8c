//! A mapping from the steps (indices) of one axis to those of another.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use arrow::array::ArrayRef;
use ndlake_core::Result;

use crate::boxes::{Ranges, complement, tidy, within};
use crate::field::Along;
use crate::keys::KeyTable;

/// For some steps of an axis, a step of another axis. It is kept as runs of steps that move by the same distance.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StepMap {
    /// By its first step, the end and the distance of each run. Runs that touch have different distances.
    runs: BTreeMap<u64, (u64, i64)>,
}

impl StepMap {
    /// Maps each of `steps` to the step `by` further on.
    pub fn shifted(steps: Range<u64>, by: i64) -> StepMap {
        let mut map = StepMap::default();
        map.claim(steps, by);
        map
    }

    /// Maps the steps from 0 on to these.
    pub fn listed(targets: impl IntoIterator<Item = Option<u64>>) -> StepMap {
        let mut map = StepMap::default();
        for (step, target) in (0..).zip(targets) {
            if let Some(target) = target {
                map.claim(step..step + 1, target as i64 - step as i64);
            }
        }
        map
    }

    /// Maps each step of `from` to the step of `to` that has the same label. Labels of different types never match.
    pub fn by_labels(from: &ArrayRef, to: &ArrayRef) -> Result<StepMap> {
        if from.data_type() != to.data_type() {
            return Ok(StepMap::default());
        }
        let mut table = KeyTable::default();
        let mut number = |labels: &ArrayRef| table.number(std::slice::from_ref(labels), labels.len(), None);
        let steps: HashMap<usize, u64> = number(to)?.into_iter().zip(0..).collect();
        Ok(StepMap::listed(number(from)?.iter().map(|label| steps.get(label).copied())))
    }

    /// Maps `steps` to those `by` further on. Returns false, and changes nothing, if one of them goes elsewhere already.
    pub(super) fn claim(&mut self, mut steps: Range<u64>, by: i64) -> bool {
        if steps.is_empty() {
            return true;
        }
        let near = self.runs.range(..=steps.end).rev().take_while(|(_, (end, _))| *end >= steps.start);
        let near = Vec::from_iter(near.map(|(&start, &(end, own))| (start..end, own)));
        if near.iter().any(|(run, own)| *own != by && run.start < steps.end && steps.start < run.end) {
            return false;
        }

        for (run, _) in near.into_iter().filter(|(_, own)| *own == by) {
            self.runs.remove(&run.start);
            steps = steps.start.min(run.start)..steps.end.max(run.end);
        }
        self.runs.insert(steps.start, (steps.end, by));
        true
    }

    /// Each run of mapped steps with the distance by which it moves, in ascending order.
    pub fn runs(&self) -> impl Iterator<Item = (Range<u64>, i64)> + '_ {
        self.runs.iter().map(|(&start, &(end, by))| (start..end, by))
    }

    /// The step that `step` goes to.
    pub fn at(&self, step: u64) -> Option<u64> {
        let (_, &(_, by)) = self.runs.range(..=step).next_back().filter(|(_, (end, _))| step < *end)?;
        step.checked_add_signed(by)
    }

    /// The map that takes each of these steps to itself.
    pub fn in_place(&self) -> StepMap {
        StepMap { runs: self.mapped().into_iter().map(|steps| (steps.start, (steps.end, 0))).collect() }
    }

    /// How many steps are mapped.
    pub fn count(&self) -> u64 {
        self.runs().map(|(steps, _)| steps.end - steps.start).sum()
    }

    /// The steps below `len` that go nowhere.
    pub fn unmapped(&self, len: u64) -> Vec<Range<u64>> {
        within(&complement(&self.mapped()), 0..len)
    }

    pub(crate) fn mapped(&self) -> Ranges {
        tidy(self.runs().map(|(steps, _)| steps).collect())
    }

    /// The map as the way in which an axis of a field follows the outer `axis`, which has `len` steps.
    pub(crate) fn along(&self, axis: usize, len: u64) -> Along {
        match self.runs().next() {
            Some((steps, by)) if steps == (0..len) => Along::Shift { axis, by },
            _ => Along::Lookup { axis, steps: (0..len).map(|step| self.at(step)).collect() },
        }
    }
}
