//! Aggregates that are grouped by functions of single axes, such as the month of `time`.
//!
//! The groups then form a grid of their own, with an axis for each key. If
//! the totals of all groups do not fit in memory, the groups are cut into slabs, and each slab gets its own pass over
//! the cells.
//!
//! A grid is a table with a row for each cell of a shape, and a field is an array that can be read in parts. A key is
//! an axis that is grouped by, with the group of each of its steps (indices). A call is one aggregate with its
//! arguments.

use std::iter::once;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use ndlake_array::volume;
use ndlake_core::{Region, Result, slabs};
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::drive::Pace;
use super::pass::{Key, Pass};
use super::pipeline::Pipeline;
use super::table::Grid;
use crate::arrays::joined;
use crate::boxes::{Condition, ranges_of, steps_of};
use crate::context::{Context, budget, new_id, threads};
use crate::field::Along;
use crate::reduce::{Aggregate, Reducer};

/// Some aggregates over the rows of a grid, for each combination of the groups of some keys.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Reduction {
    /// Names the results in a [`Context`], so that all calls are computed together and once.
    pub(super) id: u64,
    pub(super) grid: Grid,
    /// The keys, in the order of their axes.
    pub keys: Vec<Key>,
    /// The shape of the grid of groups: the number of groups of each key.
    pub shape: Vec<u64>,
    pub(super) calls: Vec<Call>,
}

impl Reduction {
    /// Returns `None` if the results, or the values of one group, would not fit the memory budget, or if there are far
    /// more groups than rows. With `may_be_large`, the results need not fit.
    pub fn new(grid: Grid, keys: Vec<Key>, calls: &[Call], may_be_large: bool) -> Option<Reduction> {
        let shape = Vec::from_iter(keys.iter().map(|key| key.count));
        let calls = calls.iter().map(|call| call.unwidened(&grid)).collect();
        let reduction = Reduction { id: new_id(), grid, keys, shape, calls };

        let most = budget(&reduction.grid.lake) * 3 / 8;
        let is_mostly_empty = volume(&reduction.shape) / 4 > reduction.grid.rows().max(1 << 14);
        let fits = (may_be_large || reduction.result_bytes() <= most)
            && reduction.group_bytes(&reduction.reducers().ok()?) <= most;
        (fits && !is_mostly_empty).then_some(reduction)
    }

    /// An empty reducer for each call.
    pub fn reducers(&self) -> Result<Vec<Reducer>> {
        self.calls.iter().map(|call| call.reducer(&self.grid)).collect()
    }

    /// Its id, and the memory that its results take.
    pub fn held(&self) -> (u64, u64) {
        (self.id, self.result_bytes())
    }

    pub(super) fn result_bytes(&self) -> u64 {
        volume(&self.shape).saturating_mul(8 * self.calls.len() as u64)
    }

    /// The memory that the totals of all groups take.
    pub fn totals_bytes(&self) -> u64 {
        self.reducers().map_or(u64::MAX, |reducers| self.group_bytes(&reducers).saturating_mul(volume(&self.shape)))
    }

    /// The memory that the totals of one group of average size take.
    fn group_bytes(&self, reducers: &[Reducer]) -> u64 {
        let rows = self.grid.rows().div_ceil(volume(&self.shape).max(1));
        reducers.iter().map(|reducer| reducer.bytes_for(rows)).fold(8, u64::saturating_add)
    }

    /// The number of rows in each group, worked out without reading a cell. Returns `None` unless the grid is dense and
    /// every call only counts rows.
    fn counts_of_a_box(&self) -> Option<Result<ArrayRef>> {
        let is_count = |call: &Call| *call == Call::new(Aggregate::Count, []);
        if !self.grid.is_dense() || !self.calls.iter().all(is_count) {
            return None;
        }
        let selection = self.grid.boxes.only()?;

        let mut counts = vec![1u64];
        for (axis, steps) in selection.axes().iter().enumerate() {
            let mut group_sizes = vec![steps.len()];
            if let Some(key) = self.keys.iter().find(|key| key.axis == axis) {
                group_sizes = vec![0; key.count as usize];
                for group in steps_of(steps).filter_map(|step| key.groups.at(step)) {
                    group_sizes[group as usize] += 1;
                }
            }
            counts =
                counts.iter().flat_map(|count| group_sizes.iter().map(|size| count.saturating_mul(*size))).collect();
        }

        Some(match counts.into_iter().map(i64::try_from).collect::<Result<Vec<_>, _>>() {
            Ok(counts) => Ok(Arc::new(Int64Array::from(counts))),
            Err(_) => Err(ndlake_core::Error::invalid("a count overflows 64 bits")),
        })
    }

    /// Cuts the groups along the first key into slabs that share no chunk. Each slab can then have one thread, whose
    /// totals stay in the cache and need no merging.
    ///
    /// Returns `None` if there are too few slabs for all cores, or if a slab has more than `most_groups` groups.
    fn independent_slabs(&self, pipeline: &Pipeline, most_groups: u64) -> Option<Vec<Region>> {
        const LEAST_GROUPS: u64 = 1 << 15;
        let key = self.keys.first().filter(|_| self.grid.listing.is_every())?;
        let Along::Shift { by, .. } = key.groups else { return None };
        let chunk = pipeline.grid.chunks(&pipeline.used)[key.axis];

        let mut slab = Region::whole(&self.shape);
        let mut slabs = Vec::new();
        while slab.origin[0] < key.count {
            let first_step = slab.origin[0].checked_add_signed(-by)?;
            let wanted = LEAST_GROUPS.div_ceil(volume(&self.shape[1..]).max(1));
            let end_step = (first_step + wanted).next_multiple_of(chunk);
            slab.extent[0] = (end_step - first_step).min(key.count - slab.origin[0]);
            slabs.push(slab.clone());
            slab.origin[0] += slab.extent[0];
        }

        let fits = |slab: &Region| (1..=most_groups).contains(&slab.volume());
        (slabs.len() >= 2 * threads() && slabs.iter().all(fits)).then_some(slabs)
    }

    /// A copy of `pipeline` that reads only the cells of a slab of the groups.
    fn restricted(&self, pipeline: &Pipeline, groups: &Region) -> Pipeline {
        let mut pipeline = pipeline.clone();
        for (number, key) in self.keys.iter().enumerate().filter(|(number, key)| groups.extent[*number] < key.count) {
            let wanted = groups.origin[number]..groups.end(number);
            let steps = match &key.groups {
                Along::Shift { by, .. } => {
                    once(wanted.start.wrapping_add_signed(-by)..wanted.end.wrapping_add_signed(-by)).collect()
                }
                groups => ranges_of(
                    (0..self.grid.shape[key.axis])
                        .filter(|&step| groups.at(step).is_some_and(|group| wanted.contains(&group))),
                ),
            };
            pipeline.grid.boxes = pipeline.grid.boxes.restricted(&Condition::on(key.axis, steps));
        }
        pipeline
    }

    /// Returns the arrays that `finish` makes of the totals of each call in turn, with a row for each group.
    ///
    /// If the totals of all groups exceed the memory at hand, each slab of the groups gets its own pass.
    pub fn compute(
        &self,
        context: &Context,
        finish: impl Fn(&mut Reducer) -> Result<Vec<ArrayRef>> + Sync,
    ) -> Result<Vec<ArrayRef>> {
        if let Some(counts) = self.counts_of_a_box() {
            return Ok(vec![counts?; self.calls.len()]);
        }

        let reducers = self.reducers()?;
        let (pipeline, calls) = Call::pipeline(&self.grid, &[], &self.calls, context)?;
        let run_pass = |groups: &Region, pace: Pace| {
            let pass = Pass::new(&self.keys, &calls, groups);
            let mut totals = pass.run(&self.restricted(&pipeline, groups), &reducers, pace, context)?;
            Ok(totals.iter_mut().map(&finish).collect::<Result<Vec<_>>>()?.concat())
        };

        // A holistic aggregate, such as a quantile, keeps all values, and those are divided among the threads. For any
        // other aggregate, each thread has its own copy of all totals.
        let copies = if calls.iter().any(|call| call.function.is_holistic()) { 1 } else { threads() as u64 };
        let group_bytes = self.group_bytes(&reducers).saturating_mul(copies);
        let wanted = group_bytes.saturating_mul(volume(&self.shape)).min(budget(&self.grid.lake) * 3 / 8);
        let passes: Vec<Vec<ArrayRef>> = context.borrowing(wanted, |granted| {
            let most_groups = (granted.max(wanted / 64) / group_bytes).max(1);
            match self.independent_slabs(&pipeline, most_groups * copies / threads() as u64) {
                Some(slabs) => {
                    pipeline.count_chunks_outside(context);
                    ndlake_runtime::parallel::map(slabs.len(), |index| run_pass(&slabs[index], Pace::Alone))
                }
                None => slabs(&self.shape, most_groups).map(|groups| run_pass(&groups, Pace::Totals)).collect(),
            }
        })?;

        let Some(first) = passes.first() else {
            let empty = reducers.iter().map(|reducer| finish(&mut reducer.fresh())).collect::<Result<Vec<_>>>()?;
            return Ok(empty.concat());
        };
        let join_passes = |index: usize| {
            joined(&Vec::from_iter(passes.iter().map(|pass| pass[index].clone())), first[index].data_type())
        };
        (0..first.len()).map(join_passes).collect()
    }
}
