//! Finds the steps that have any row, for a result whose rows pass a filter on values.
//!
//! Only those steps get labels, as in `CREATE TABLE`. A step that had rows at the last refresh still has, unless some of its
//! cells have changed or gone. So it is mostly enough to look at the changed cells.

use arrow::array::BooleanArray;
use ndlake_compute::{Dense, Patch, StepMap, apart};

use super::job::Job;
use super::layout::{Stored, keys_of};
use crate::error::LakeResult;

/// The search for rows in an array of booleans.
pub(super) struct Presence<'a> {
    job: &'a Job,
    has_row: &'a Dense,
    /// For each axis that is asked about, whether each step is known to have a row.
    found: Vec<Option<Vec<bool>>>,
}

/// What is known from the last refresh.
struct Changes {
    /// The cells that may have gained or lost a row.
    patches: Vec<Patch>,
    /// For each axis, whether it has lost steps.
    has_lost: Vec<bool>,
}

impl<'a> Presence<'a> {
    /// `asked` says for each axis whether its steps matter.
    pub fn new(job: &'a Job, has_row: &'a Dense, asked: &[bool]) -> Presence<'a> {
        let found =
            asked.iter().zip(has_row.shape()).map(|(is_asked, &len)| is_asked.then(|| vec![false; len as usize]));
        Presence { job, has_row, found: found.collect() }
    }

    /// Looks at `patch`, until `is_done` holds of what has been found.
    fn search(&mut self, patch: &Patch, is_done: impl Fn(&[Option<Vec<bool>>]) -> bool) -> LakeResult<()> {
        let note = |found: &mut Vec<Option<Vec<bool>>>, axis: usize, step: u64| {
            if let Some(steps) = &mut found[axis] {
                steps[step as usize] = true;
            }
        };
        self.has_row.find_true(patch, || self.job.context(), &mut self.found, note, |found| is_done(found))
    }

    /// Looks at `patch`, until each of its steps has a row.
    fn search_all(&mut self, patch: &Patch) -> LakeResult<()> {
        let is_done = |found: &[Option<Vec<bool>>]| {
            let has_all = |(axis, own): (usize, &Option<Vec<bool>>)| {
                own.as_ref()
                    .is_none_or(|own| patch.steps(axis).iter().cloned().flatten().all(|step| own[step as usize]))
            };
            found.iter().enumerate().all(has_all)
        };
        self.search(patch, is_done)
    }

    /// Looks for a row in each of some steps of one axis.
    fn search_steps(&mut self, axis: usize, steps: &[u64]) -> LakeResult<()> {
        let patch = Patch::whole(self.has_row.shape()).with(axis, steps.iter().map(|&step| step..step + 1).collect());
        self.search(&patch, |found| found[axis].as_ref().is_none_or(|own| steps.iter().all(|&step| own[step as usize])))
    }

    fn changes(&self) -> LakeResult<Option<Changes>> {
        let Some(old) = self.job.earlier.as_ref().and_then(|earlier| earlier.cube.has_row.as_ref()) else {
            return Ok(None);
        };
        let axes = 0..self.found.len();
        let maps = axes.clone().map(|axis| StepMap::by_labels(&keys_of(self.has_row, axis), &keys_of(old, axis)));
        let maps = maps.collect::<LakeResult<Vec<_>>>()?;
        let has_lost = axes.map(|axis| maps[axis].count() < old.shape()[axis]).collect();
        Ok(Some(Changes { patches: apart(self.has_row.changes(old, &maps)?, self.has_row.shape()), has_lost }))
    }

    /// Settles the steps of a labelled axis outside the changed cells. `stored` has the steps that had rows.
    fn settle(&mut self, axis: usize, stored: &Stored, changes: &Changes) -> LakeResult<()> {
        let len = self.has_row.shape()[axis] as usize;
        let has_lost_cells = changes.has_lost.iter().enumerate().any(|(other, has_lost)| other != axis && *has_lost);
        let mut is_touched = vec![has_lost_cells; len];
        for steps in changes.patches.iter().flat_map(|patch| patch.steps(axis)) {
            is_touched[steps.start as usize..steps.end as usize].fill(true);
        }

        let Some(found) = &mut self.found[axis] else { return Ok(()) };
        let mut doubtful = Vec::new();
        for (steps, by) in stored.steps_in(self.has_row, axis, 0)?.runs() {
            for step in steps.map(|step| step.wrapping_add_signed(by)) {
                found[step as usize] |= !is_touched[step as usize];
                doubtful.extend((!found[step as usize]).then_some(step));
            }
        }
        self.search_steps(axis, &doubtful)
    }

    /// Finds the last step of an axis of ascending indices that has a row. Those before it do not matter.
    fn settle_last(&mut self, axis: usize) -> LakeResult<()> {
        for step in (0..self.has_row.shape()[axis]).rev() {
            self.search_steps(axis, &[step])?;
            if self.found[axis].as_ref().is_none_or(|found| found[step as usize]) {
                break;
            }
        }
        Ok(())
    }

    /// For each axis that is asked about, the steps that have rows. `stored` are the axes after the last refresh.
    pub fn find(mut self, stored: Option<&[Stored]>) -> LakeResult<Vec<Option<BooleanArray>>> {
        match self.changes()?.zip(stored) {
            Some((changes, stored)) => {
                for patch in &changes.patches {
                    self.search_all(patch)?;
                }
                for (axis, stored) in stored.iter().enumerate() {
                    match stored {
                        Stored::Labelled(_) => self.settle(axis, stored, &changes)?,
                        Stored::Indices { .. } => self.settle_last(axis)?,
                    }
                }
            }
            None => self.search_all(&Patch::whole(self.has_row.shape()))?,
        }
        Ok(self.found.into_iter().map(|found| found.map(BooleanArray::from)).collect())
    }
}
