//! Keeps the coordinates that refreshes have made, which all variables of their group share.
//!
//! Such a coordinate has the labels of all its views together. A view that no longer needs a step leaves it blank, and the
//! step goes once no other variable has a value there. A new view must fit the labels that are there.

use std::collections::BTreeSet;

use arrow::array::{Array, ArrayRef, BooleanArray};
use ndlake_compute::{StepMap, converted};
use ndlake_core::{Derived, Region, Transaction, fail, slabs, split_name};
use ndlake_dataset::{Dimension, Group, Variable};

use super::super::axes::Key;
use super::super::coordinates::{self, Coordinate};
use super::super::writer::ResultWriter;
use super::job::Job;
use super::layout::{keys_of, move_steps};
use crate::error::{LakeResult, wrong_query};

/// Whether the view decides the labels of the coordinate `name`: it is new, or was made by a refresh and is no source.
pub(super) fn is_own(tx: &Transaction, job: &Job, name: &str) -> LakeResult<bool> {
    Ok(tx.find(name)?.is_none_or(|spec| spec.derived.is_some() && job.sources.iter().all(|source| source != name)))
}

/// Whether a variable has no value at one step of an axis.
fn is_blank(tx: &mut Transaction, variable: &Variable, axis: usize, step: u64) -> LakeResult<bool> {
    let spec = variable.spec();
    let coding = variable.coding().with_nan_missing();
    let mut shape = spec.shape.clone();
    shape[axis] = 1;
    for mut slab in slabs(&shape, 1 << 20) {
        slab.origin[axis] = step;
        let cells = tx.read(variable.name(), &slab)?;
        let is_unset = spec.derived.is_some() && spec.dtype.split(&cells).all(|cell| cell == spec.fill);
        if !is_unset && coding.to_arrow(cells)?.null_count() as u64 != Region::volume(&slab) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// One coordinate of a view, with the other variables that have it.
struct Shared<'a> {
    job: &'a Job,
    axis: usize,
    name: String,
    old: Coordinate,
    /// Each with its axis along the dimension.
    others: Vec<(Variable, usize)>,
}

impl Shared<'_> {
    /// The variables whose values keep a step alive. A view that reads the coordinate only follows it.
    fn holders(&self) -> impl Iterator<Item = &(Variable, usize)> {
        self.others.iter().filter(|(variable, _)| match &variable.spec().derived {
            Some(derived) => derived.derivation().is_some_and(|own| !own.sources.names.contains(&self.name)),
            None => true,
        })
    }

    /// The old labels that must stay for the other variables.
    fn kept(&self, tx: &mut Transaction, wanted: &ArrayRef) -> LakeResult<ArrayRef> {
        let steps_in = |labels: &ArrayRef| StepMap::by_labels(&self.old.labels, &self.old.normalized(labels)?);
        let earlier = self.job.earlier.as_ref().map(|earlier| steps_in(&keys_of(&earlier.cube.values[0], self.axis)));
        let earlier = earlier.transpose()?;

        let mut stays = vec![true; self.old.labels.len()];
        for step in steps_in(wanted)?.unmapped(self.old.step_count()).into_iter().flatten() {
            let mut is_free = earlier.as_ref().is_none_or(|earlier| earlier.at(step).is_some());
            for (variable, axis) in self.holders() {
                is_free = is_free && is_blank(tx, variable, *axis, step)?;
            }
            stays[step as usize] = !is_free;
        }
        let kept = arrow::compute::filter(&self.old.labels, &BooleanArray::from(stays)).map_err(wrong_query)?;
        converted(&kept, wanted.data_type())
    }

    /// Moves the steps of the other variables to where the new coordinate has their labels.
    fn move_others(&self, tx: &mut Transaction) -> LakeResult<()> {
        let new = Coordinate::read(tx, &self.name)?;
        let steps = StepMap::by_labels(&new.labels, &new.normalized(&self.old.labels)?)?;
        let name = &self.name;
        for (variable, axis) in &self.others {
            let spec = variable.spec();
            let has_blank = spec.derived.is_some()
                || spec.dtype.is_text()
                || variable.coding().with_nan_missing().to_arrow(spec.fill.clone())?.is_null(0);
            if steps.count() < new.step_count() && !has_blank {
                fail!(
                    Mismatch,
                    "the coordinate {name:?} gets new steps, which {:?} cannot mark as missing; move that to another group",
                    variable.name()
                );
            }
            move_steps(tx, variable.name(), *axis, &steps, new.step_count())?;
        }
        Ok(())
    }
}

/// Refuses a new view whose labels are not those of the coordinate that it would share. It may lack some only if it selects
/// stored labels, since a month, say, can have the label of a day.
fn check_fits(tx: &mut Transaction, name: &str, wanted: &ArrayRef, selects: bool) -> LakeResult<()> {
    let coordinate = Coordinate::read(tx, name)?;
    let has_all = coordinate.find(wanted).is_ok_and(|steps| steps.null_count() == 0);
    if !has_all || !selects && wanted.len() != coordinate.labels.len() {
        fail!(
            Mismatch,
            "its labels are not those of the coordinate {name:?}, which it would share; store it in another group, or refresh the stale views of this one"
        );
    }
    Ok(())
}

/// Makes the coordinate of `axis` have the labels that `key` has seen, if the view decides its labels. The view's own tensors
/// stay as they are. The names of all tensors that it changes go into `moved`.
pub(super) fn settle(
    tx: &mut Transaction,
    job: &Job,
    writer: &ResultWriter<'_>,
    axis: usize,
    key: &Key,
    moved: &mut BTreeSet<String>,
) -> LakeResult<()> {
    let name = writer.coordinate_name(tx, axis)?;
    let Some(wanted) = key.distinct_labels(job.result.fields[axis].data_type())? else { return Ok(()) };
    if job.tensors.contains(&name) {
        return Ok(());
    }
    let is_new = job.old_tensors.is_empty();
    let selects = job.result.origins[axis].is_bare;
    if !is_own(tx, job, &name)? {
        return if is_new { check_fits(tx, &name, &wanted, selects) } else { Ok(()) };
    }

    let mut all = Key::labels();
    all.add(&wanted)?;
    let mut shared = None;
    if tx.find(&name)?.is_some() {
        let (home, dim) = split_name(&name);
        let dimension = Dimension::find(tx, home, dim)?;
        let old = Coordinate::read(tx, &name)?;
        let other = |variable: &Variable| {
            let axis = variable.dimensions().iter().position(|own| *own == dimension)?;
            let is_other = variable.name() != name && job.tensors.iter().all(|own| own != variable.name());
            (is_other && variable.spec().shape[axis] == old.step_count()).then(|| (variable.clone(), axis))
        };
        let others = Group::open(tx, home)?.variables().filter_map(other).collect();
        let shared = shared.insert(Shared { job, axis, name: name.clone(), old, others });
        if shared.holders().next().is_some() {
            if is_new {
                return check_fits(tx, &name, &wanted, selects);
            }
            let about = |error: ndlake_core::Error| {
                error.about(format_args!("the coordinate {name:?}, which other variables share"))
            };
            all.add(&shared.kept(tx, &wanted).map_err(about)?)?;
        }
    }

    let Some(ordered) = job.result.order(axis, &mut all)? else { return Ok(()) };
    if shared.as_ref().is_some_and(|shared| shared.old.has_exactly(&ordered.labels)) {
        return Ok(());
    }
    coordinates::write(tx, &name, &ordered, &job.result.origins[axis])?;
    tx.set_derived(&name, Some(Derived::Coordinate))?;
    if let Some(shared) = &shared {
        shared.move_others(tx)?;
        moved.extend(shared.others.iter().map(|(variable, _)| variable.name().to_owned()));
    }
    moved.insert(name);
    Ok(())
}
