//! One pass of a reduction: adds the cells that belong to a slab of the groups to the totals of those groups.
//!
//! The groups form a grid with an axis for each [`Key`], and a slab is a box of that grid. Within a pass the groups are
//! numbered in C order over the slab. A step is an index along one axis of the cells. A lane is a run of evenly spaced
//! rows that go to evenly spaced groups.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use ndlake_array::c_strides;
use ndlake_array::lanes::{self, Lane};
use ndlake_core::{ChunkInfo, Region, Result, Selection};
use ndlake_dataset::Summary;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::block::{Block, Place};
use super::call::Call;
use super::drive::Pace;
use super::pipeline::{Piece, Pipeline};
use crate::arrays::lanes_of;
use crate::boxes::{as_range, steps_of};
use crate::context::Context;
use crate::field::Along;
use crate::reduce::{Assignment, Reducer};

/// An axis that is grouped by.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Key {
    pub axis: usize,
    /// The group of each step that has rows.
    pub groups: Along,
    /// The number of groups.
    pub count: u64,
}

/// One pass over the cells of a slab of the groups.
pub(super) struct Pass<'a> {
    keys: &'a [Key],
    calls: &'a [Call],
    /// The slab, as a region of the grid of groups.
    groups: &'a Region,
    /// The strides of the slab in C order.
    strides: Vec<i64>,
}

impl<'a> Pass<'a> {
    pub fn new(keys: &'a [Key], calls: &'a [Call], groups: &'a Region) -> Self {
        Pass { keys, calls, groups, strides: c_strides(&groups.extent, 1) }
    }

    /// What `step` of a key's axis adds to the number of the group.
    #[inline]
    fn offset(&self, key: usize, step: u64) -> i64 {
        (self.keys[key].groups.at(step).unwrap_or(0) as i64 - self.groups.origin[key] as i64) * self.strides[key]
    }

    /// Lanes from the cells of a box to their groups.
    fn lanes(&self, cells: &Selection) -> Vec<Lane> {
        let counts = cells.counts();
        let strides = c_strides(&counts, 1);
        let along = |axis: usize| {
            let Some(key) = self.keys.iter().position(|key| key.axis == axis) else {
                return vec![Lane::along(strides[axis], 0, counts[axis])];
            };
            if let (Along::Shift { .. }, Some(steps)) = (&self.keys[key].groups, as_range(&cells.axes()[axis])) {
                let lane = Lane::along(strides[axis], self.strides[key], counts[axis]);
                return vec![Lane { to: self.offset(key, steps.start), ..lane }];
            }
            let offsets = steps_of(&cells.axes()[axis]).map(|step| Some(self.offset(key, step)));
            lanes_of(offsets, strides[axis]).into_iter().map(Lane::reversed).collect()
        };

        // A reducer takes consecutive rows to one group or to consecutive groups. Other lanes go row by row.
        let single_row = |(from, to): (usize, usize)| Lane { from: from as i64, to: to as i64, ..Lane::along(1, 0, 1) };
        let mut all = Vec::new();
        lanes::walk((0..counts.len()).map(along).collect(), 0, 0, &mut |lane| match (lane.from_step, lane.to_step) {
            (1, 0 | 1) => all.push(lane),
            _ => all.extend(lane.steps().map(single_row)),
        });
        all
    }

    fn group_of(&self, point: &[u64]) -> usize {
        (0..self.keys.len()).map(|key| self.offset(key, point[self.keys[key].axis])).sum::<i64>() as usize
    }

    /// Adds the rows of a piece to `totals`, which has a reducer for each call.
    fn add(&self, piece: &Piece<'_>, totals: &mut [Reducer]) -> Result<()> {
        let mut add = |groups: Assignment<'_>| -> Result<()> {
            for (call, reducer) in self.calls.iter().zip(&mut *totals) {
                call.add(piece, groups, reducer)?;
            }
            Ok(())
        };
        match piece.place {
            Place::Box(cells) => add(Assignment::Lanes(&self.lanes(cells))),
            Place::Points(points) if self.keys.is_empty() => {
                add(Assignment::Lanes(&[Lane::along(1, 0, points.len as u64)]))
            }
            Place::Points(points) => {
                add(Assignment::Each(&Vec::from_iter(points.iter().map(|point| self.group_of(point)))))
            }
        }
    }

    /// Adds a chunk by its summary. Returns false, and adds nothing, if the chunk spans several groups or the summary
    /// is not enough for some call.
    fn add_summary(&self, chunk: &ChunkInfo, summary: &Summary, totals: &mut [Reducer]) -> Result<bool> {
        let region = chunk.region();
        let has_one_group = |Key { axis, groups, .. }: &Key| {
            (region.origin[*axis]..region.end(*axis)).all(|step| groups.at(step) == groups.at(region.origin[*axis]))
        };
        if !self.keys.iter().all(has_one_group) {
            return Ok(false);
        }

        let state = |(call, reducer): (&Call, &Reducer)| match call.arguments[..] {
            [] => Some(vec![Arc::new(Int64Array::from(vec![i64::try_from(chunk.cell_count()).ok()?])) as ArrayRef]),
            _ => reducer.state_of(summary),
        };
        let states: Option<Vec<_>> = self.calls.iter().zip(&*totals).map(state).collect();
        let Some(states) = states else { return Ok(false) };

        for (reducer, state) in totals.iter_mut().zip(&states) {
            reducer.merge([self.group_of(&region.origin)], state)?;
        }
        Ok(true)
    }

    /// Whether chunk summaries may replace cells: nothing is filtered, and each call counts rows or takes the
    /// unchanged values of the leader, which is the tensor that the pipeline reads chunk by chunk.
    fn can_summarise(&self, pipeline: &Pipeline) -> bool {
        let Some(leader) = pipeline.leader() else { return false };
        let is_plain = |call: &Call| {
            call.filter.is_none()
                && call
                    .arguments
                    .iter()
                    .all(|argument| leader.column.is_some() && argument.as_column() == leader.column)
        };
        pipeline.grid.filters.is_empty() && self.calls.iter().all(is_plain)
    }

    /// Returns the totals of the slab for each call. `templates` has an empty reducer for each call. `pipeline` must
    /// give only rows whose groups lie in the slab.
    pub fn run(
        &self,
        pipeline: &Pipeline,
        templates: &[Reducer],
        pace: Pace,
        context: &Context,
    ) -> Result<Vec<Reducer>> {
        let len = self.groups.volume() as usize;
        let fresh = || {
            let mut totals = Vec::from_iter(templates.iter().map(Reducer::fresh));
            for reducer in &mut totals {
                reducer.grow(len);
            }
            totals
        };

        // Each thread borrows a set of totals, and the sets are merged at the end.
        let sets = Mutex::new(Vec::new());
        let with_totals = |work: &mut dyn FnMut(&mut [Reducer]) -> Result<bool>| -> Result<bool> {
            let set = sets.lock().pop();
            let mut set = set.unwrap_or_else(fresh);
            let is_added = work(&mut set)?;
            sets.lock().push(set);
            Ok(is_added)
        };
        let mut summarise =
            |chunk: &ChunkInfo, summary: &Summary| with_totals(&mut |totals| self.add_summary(chunk, summary, totals));
        let add_block = |block: &Block| {
            with_totals(&mut |totals| {
                pipeline.each_piece(block, |piece| self.add(&piece, totals))?;
                Ok(true)
            })
        };
        pipeline.run(context, pace, self.can_summarise(pipeline).then_some(&mut summarise), add_block, |_| Ok(()))?;

        let mut sets = sets.into_inner();
        let mut merged = sets.pop().unwrap_or_else(fresh);
        for set in sets {
            for (reducer, mut other) in merged.iter_mut().zip(set) {
                reducer.merge(0..len, &other.take_state(len))?;
            }
        }
        Ok(merged)
    }
}
