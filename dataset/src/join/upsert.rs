//! Upserts: overwriting the steps whose labels the lake has, and inserting the other steps.
//!
//! An *arrival* is a new variable on its way into the lake. A *growth* holds the arrivals, already aligned in all other
//! dimensions, and those in `growing` have the dimension of the upsert. A *run* is a range of adjacent steps.

use ndlake_core::{Conflict, Error, Region, Result, Transaction, fail};

use super::arrival::{Arrival, OneStep};
use super::growth::{Growth, Together};
use super::new_variable::{Joined, NewVariable};
use super::pair::Pair;
use super::state::{Join, about_tensor};
use crate::cf::Value;
use crate::dimension::table_labels;
use crate::labels::{Place, places, runs};

/// Where the steps of one new coordinate go.
struct Plan {
    /// The number of new steps.
    len: u64,
    /// For each run of stored steps that is overwritten: its start, and the new steps that go there.
    overwritten: Vec<(u64, Vec<u64>)>,
    /// The new steps whose labels the lake lacks.
    added: Vec<u64>,
}

impl Plan {
    /// The plan for the labels of a new coordinate.
    fn of(join: &mut Join<'_>, coordinate: &Arrival<'_>) -> Result<Plan> {
        let stored = join.stored_coordinate(&coordinate.variable)?;
        let labels = join.new_labels(coordinate, stored.as_ref().unwrap_or(&coordinate.variable))?;
        let known = match stored {
            Some(stored) => join.stored_labels(&stored, 0..stored.spec.shape[0])?,
            None => Vec::new(),
        };
        Plan::between(join, coordinate.name(), &known, &labels)
    }

    /// The plan for a single table that keeps its labels along the dimension in an attribute; `None` for other data.
    fn of_table(growth: &Growth<'_, '_>) -> Result<Option<Plan>> {
        let [table] = &growth.growing[..] else { return Ok(None) };
        let axis = growth.along.axes(&table.variable)[0];
        let Some(labels) = table_labels(&table.variable.spec, axis) else { return Ok(None) };
        let stored = growth.join.before.get(table.name()).and_then(|stored| table_labels(&stored.spec, axis));
        let known = Value::texts(&stored.unwrap_or_default());
        let labels = Value::texts(&labels);
        Plan::between(&growth.join, table.name(), &known, &labels).map(Some).map_err(about_tensor(table.name()))
    }

    /// Matches the new `labels` with the `known` ones, which the variable `name` has in the lake.
    fn between(join: &Join<'_>, name: &str, known: &[Value], labels: &[Value]) -> Result<Plan> {
        if places(labels, labels).contains(&Place::Ambiguous) {
            fail!(Invalid, "a new label is repeated or missing, so it names no one step");
        }

        let mut found = Vec::new();
        let mut added = Vec::new();
        for (step, place) in (0..).zip(places(known, labels)) {
            match place {
                Place::At(target) => found.push((target, step)),
                Place::Absent => added.push(step),
                Place::Ambiguous => {
                    fail!(Invalid, "it has one of the new labels more than once; drop the repeated steps")
                }
            }
        }
        // A transaction that is retried after another writer's commit must not overwrite steps, since that writer may
        // have set them.
        if join.tx.is_repeat() && !found.is_empty() {
            let reason = "the other side changed the dataset, and this one overwrites some of its steps";
            return Err(Error::Conflict(vec![Conflict::new(name, None, reason)]));
        }

        found.sort_unstable();
        let mut steps = found.iter().map(|(_, step)| *step);
        let mut overwritten = Vec::new();
        for run in runs(found.iter().map(|(target, _)| *target)) {
            let new_steps: Vec<u64> = steps.by_ref().take((run.end - run.start) as usize).collect();
            overwritten.push((run.start, new_steps));
        }
        Ok(Plan { len: labels.len() as u64, overwritten, added })
    }

    /// Writes the steps of `new` whose labels the lake has over the stored steps.
    fn overwrite(&self, join: &mut Join<'_>, new: &Arrival<'_>, axes: &[usize]) -> Result<()> {
        for (start, steps) in &self.overwritten {
            let (Some(stored), &[axis]) = (join.stored(new.name())?, axes) else {
                fail!(Invalid, "only a stored variable that has the dimension once can be overwritten by label");
            };
            let mut part = new.clone();
            part.take(axis, self.len, steps)?;
            let mut region = Region::whole(&stored.spec.shape);
            region.origin[axis] = *start;
            region.extent[axis] = steps.len() as u64;
            if part.cells.stated_shape().is_some_and(|shape| shape != region.extent) {
                fail!(
                    Mismatch,
                    "cells of shape {:?} do not fit its shape {:?}",
                    new.variable.spec.shape,
                    stored.spec.shape
                );
            }
            join.put_box(&Pair::new(&part, stored)?, &region, false)?;
        }
        Ok(())
    }

    /// Overwrites and appends the steps of `growth.growing[index]`. A coordinate is only appended to.
    fn apply(&self, growth: &mut Growth<'_, '_>, index: usize, is_coordinate: bool) -> Result<()> {
        let Growth { join, along, growing, .. } = growth;
        let new = &growing[index];
        let axes = along.axes(&new.variable);
        if along.is_ragged(&new.variable) {
            if !self.overwritten.is_empty() {
                fail!(Invalid, "ragged rows cannot be overwritten; drop their steps, and insert them");
            }
            return join.append_one(new, &axes, false);
        }
        if !is_coordinate {
            self.overwrite(join, new, &axes)?;
        }
        if self.added.is_empty() {
            return Ok(());
        }
        let mut rest = new.clone();
        for &axis in &axes {
            rest.take(axis, self.len, &self.added)?;
        }
        join.append_one(&rest, &axes, false)
    }
}

/// Overwrites the steps of `dim` whose labels the lake has, and inserts the others as [`insert`](crate::insert()) does.
/// Labels of text have no order, so their new steps go to the end.
pub fn upsert(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut growth = Growth::prepare(tx, variables, OneStep::IfScalar(dim), dim, Together::All)?;
        if let Some(plan) = Plan::of_table(&growth)? {
            plan.apply(&mut growth, 0, false)?;
            return growth.finish();
        }

        let mut plans = Vec::new();
        for index in growth.coordinates(dim)? {
            let coordinate = &growth.growing[index];
            let plan = Plan::of(&mut growth.join, coordinate).map_err(about_tensor(coordinate.name()))?;
            plans.push((coordinate.variable.clone(), plan));
        }

        for index in 0..growth.growing.len() {
            let variable = growth.growing[index].variable.clone();
            let own = plans.iter().find(|(coordinate, _)| variable.dimensions.contains(&coordinate.dimensions[0]));
            let (coordinate, plan) = own.unwrap_or(&plans[0]);
            plan.apply(&mut growth, index, coordinate.name == variable.name).map_err(about_tensor(&variable.name))?;
        }
        growth.check_lengths()?;

        for (coordinate, plan) in &plans {
            if !plan.added.is_empty() && !coordinate.spec.dtype.is_text() {
                growth.sort_in(&coordinate.name)?;
            }
        }
        growth.finish()
    })
}
