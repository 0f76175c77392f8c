//! What appends, inserts and upserts share: making new variables ready to join along one dimension, and checking that
//! all variables of that dimension grew alike.
//!
//! An *arrival* is a new variable on its way into the lake. It is *settled* once the lake is known to hold the same
//! values. The cells of a *deferred* arrival are not at hand: the caller writes them after the join. A *table*, such as
//! an imported CSV file, keeps its labels in attributes instead of coordinates.

use std::collections::BTreeSet;

use ndlake_core::{Array, Region, Result, Transaction, WriteOptions, fail};

use super::align::Replaced;
use super::arrival::{Arrival, OneStep, arrive};
use super::new_variable::{IfStored, Joined, NewVariable};
use super::state::{Join, about_tensor};
use super::{table, whole};
use crate::along::Along;
use crate::group::Group;
use crate::steps::sort_in;
use crate::variable::{Role, Variable};

/// Which stored variables must get the new steps too.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Together {
    /// No other variable has to grow.
    None,
    /// The variables that share a coordinate with the new ones.
    Labelled,
    /// Also the variables of the same group that merely have a dimension of that name.
    All,
}

/// New variables that have been put in the stored order in all dimensions but the one along which they are joined.
pub(super) struct Growth<'t, 'a> {
    pub join: Join<'t>,
    /// The dimension along which the variables are joined.
    pub along: Along,
    /// The arrivals that have that dimension.
    pub growing: Vec<Arrival<'a>>,
    /// The remaining arrivals, which [`Growth::prepare`] has already dealt with.
    others: Vec<Arrival<'a>>,
    together: Together,
}

impl Join<'_> {
    /// Stores a variable anew, repeated for each step of a coordinate.
    fn spread(&mut self, stored: &Variable, coordinate: &Variable) -> Result<()> {
        let spec = &stored.spec;
        let cells = self.tx.read(&stored.name, &self.budget.whole(&spec.shape)?)?;
        let shape = [&coordinate.spec.shape[..], &spec.shape].concat();
        let mut options = WriteOptions::default();
        options.dims = Some([&coordinate.spec.dims[..], &spec.dims].concat());
        options.keep_kind = true;
        let repeated = Array::new(spec.dtype, &spec.shape, cells)?.broadcast(&shape)?;
        self.tx.write(&stored.name, &repeated, &options)?;
        self.before.add_axis(&stored.name, coordinate.dimensions[0].clone(), self.tx.spec(&stored.name)?);
        Ok(())
    }

    /// Where one step comes with a scalar label, other scalars and dates that differ from the stored ones, such as a
    /// forecast's `valid_time`, get the dimension too.
    fn spread_differing(&mut self, arrivals: &mut [Arrival<'_>], dim: &str) -> Result<()> {
        let is_step = |new: &&Arrival<'_>| new.variable.short_name() == dim && new.cells.has_added_axis();
        let labels = Vec::from_iter(arrivals.iter().filter(is_step).map(|new| new.variable.clone()));
        let may_vary = |variable: &Variable| {
            variable.role == Role::Auxiliary
                && variable.axes_named(dim).is_empty()
                && (variable.dimensions.is_empty() || variable.coding().is_date())
        };
        for new in arrivals.iter_mut().filter(|new| may_vary(&new.variable)) {
            let Some(label) = labels.iter().find(|label| label.group() == new.variable.group()) else { continue };
            let (Some(stored), Some(coordinate)) = (self.stored(new.name())?, self.stored(&label.name)?) else {
                continue;
            };
            let whole = Region::whole(&stored.spec.shape);
            let can_spread = coordinate.role == Role::Coordinate && stored.spec.dims == new.variable.spec.dims;
            if can_spread && !self.agrees(new, &stored, &whole, false).map_err(about_tensor(&stored.name))? {
                self.spread(&stored, &coordinate)?;
                new.add_axis(label.dimensions[0].clone(), None);
            }
        }
        Ok(())
    }

    /// Handles a new coordinate along the growing dimension that only [refers](IfStored::Refer) to the stored one.
    ///
    /// If the stored coordinate already has the steps that the variables gain, the labels must match those. Otherwise
    /// the coordinate is marked to be appended too, and the result is true.
    fn follow_reference(&mut self, arrivals: &mut [Arrival<'_>], along: &Along) -> Result<bool> {
        let is_reference = |new: &Arrival<'_>| !new.is_written() && !along.axes(&new.variable).is_empty();
        let Some(index) = arrivals.iter().position(is_reference) else { return Ok(false) };
        let labels = &arrivals[index].variable;
        let Some(coordinate) = self.stored_coordinate(labels)? else { return Ok(false) };
        let written = arrivals.iter().filter(|new| new.is_written());
        let length = |stored: &Variable| Some(stored.spec.shape[*along.axes(stored).first()?]);
        let Some(start) = written.filter_map(|new| self.before.get(new.name())).find_map(length) else {
            return Ok(false);
        };

        let steps = start..start + labels.spec.shape[0];
        if steps.end <= coordinate.spec.shape[0] {
            self.order_like_stored(arrivals, index, &coordinate, steps)?;
            return Ok(false);
        }
        arrivals[index].variable.name = coordinate.name;
        arrivals[index].if_stored = IfStored::Agree;
        Ok(true)
    }

    /// Puts the rows and columns of new tables in the stored order, on the axes along which they do not grow.
    fn align_tables(&self, arrivals: &mut [Arrival<'_>], along: &Along, replaced: &Replaced) -> Result<()> {
        for new in arrivals.iter_mut() {
            if let Some(stored) = self.before.get(new.name()).filter(|_| !replaced.contains(new.name())) {
                let axes = along.axes(&new.variable);
                let steps_of = |axis: usize| (!axes.contains(&axis)).then(|| 0..stored.spec.shape[axis]);
                table::align(new, &stored.spec, steps_of).map_err(about_tensor(&stored.name))?;
            }
        }
        Ok(())
    }

    /// Fails with the reason why no arrival has the dimension `dim`.
    fn refuse_dimension<T>(&self, arrivals: &[Arrival<'_>], dim: &str) -> Result<T> {
        let is_scalar = |stored: &Variable| stored.short_name() == dim && stored.dimensions.is_empty();
        if arrivals.iter().filter_map(|new| self.before.get(new.name())).any(is_scalar) {
            fail!(
                Mismatch,
                "the stored {dim:?} is a scalar, and no dimension; write the first step along {dim:?} too, to a new group"
            );
        }
        let mut known = arrivals.iter().flat_map(|new| &new.variable.spec.dims);
        if let Some(alike) = known.find(|known| known.to_lowercase() == dim.to_lowercase()) {
            fail!(Invalid, "no variable has the dimension {dim:?}; did you mean {alike:?}?");
        }
        fail!(Invalid, "no variable has the dimension {dim:?}; to join files along a new one, stack them")
    }
}

impl<'t, 'a> Growth<'t, 'a> {
    /// Aligns the variables with the stored ones in all dimensions but `dim`, and writes those that lack `dim`.
    pub fn prepare(
        tx: &'t mut Transaction,
        variables: &[NewVariable<'a>],
        step: OneStep<'_>,
        dim: &str,
        together: Together,
    ) -> Result<Self> {
        let mut arrivals = arrive(tx, variables, step)?;
        let has_names = arrivals.iter().any(|new| !new.variable.spec.dims.is_empty());
        let mut join = Join::new(tx, &arrivals, has_names && together != Together::None)?;
        join.spread_differing(&mut arrivals, dim)?;
        join.order_axes(&mut arrivals)?;
        join.unite_categories(&mut arrivals)?;

        let written = arrivals.iter().filter(|new| new.is_written());
        let is_dataset = written.clone().any(Arrival::names_its_axes);
        let along = Along::resolve(&Vec::from_iter(written.map(|new| &new.variable)), dim, is_dataset);
        let grows = |new: &Arrival<'_>| !new.is_settled && !along.axes(&new.variable).is_empty();
        if !arrivals.iter().any(|new| grows(new) && new.is_written()) {
            return join.refuse_dimension(&arrivals, dim);
        }
        let together = if join.follow_reference(&mut arrivals, &along)? { Together::Labelled } else { together };

        let replaced = whole::replacing(arrivals.iter().filter(|new| !grows(new)));
        let is_written_whole = |new: &&Arrival<'_>| match new.if_stored {
            _ if grows(new) || new.is_settled => false,
            IfStored::Refer => false,
            IfStored::Agree => join.before.get(new.name()).is_none(),
            _ => true,
        };
        join.check_sizes(arrivals.iter().filter(is_written_whole), &Replaced::new(), together == Together::All)?;
        join.align_coordinates(&mut arrivals, &replaced, grows)?;
        join.check_descriptions(&mut arrivals, &replaced, |new, stored| {
            (!grows(new)).then(|| Region::whole(&stored.spec.shape))
        })?;
        arrivals.retain(|new| new.is_written());
        join.align_tables(&mut arrivals, &along, &replaced)?;

        let (growing, others) = arrivals.into_iter().partition(grows);
        let mut growth = Growth { join, along, growing, others, together };
        growth.join.put_whole(&growth.others)?;
        Ok(growth)
    }

    /// Refuses an append after which a variable of a dimension has other steps than the rest. A materialized view gets the
    /// new steps too, which stay blank until it is refreshed.
    pub fn check_lengths(&mut self) -> Result<()> {
        let together = self.together;
        let named = self.growing.iter().filter(|new| together != Together::None && !new.variable.spec.dims.is_empty());
        let tx = &*self.join.tx;
        let now = Group::around(tx, named.clone().map(|new| (new.name(), &new.variable.spec.dims[..])))?;
        let length_before = |name: &str, axis: usize| self.join.before.get(name)?.spec.shape.get(axis).copied();

        let mut checked = BTreeSet::new();
        let mut views = Vec::new();
        for grown in named.filter_map(|new| now.get(new.name())).filter(|grown| !grown.spec.dims.is_empty()) {
            let Some(&axis) = self.along.axes(grown).first().filter(|_| !self.along.is_ragged(grown)) else { continue };
            let dimension = &grown.dimensions[axis];
            let is_labelled = dimension.coordinate().is_some();
            let len = grown.spec.shape[axis];
            let old_len = length_before(&grown.name, axis);
            // Variables that grew alike need only one check.
            if !checked.insert((dimension, grown.group(), len, old_len)) {
                continue;
            }

            for other in now.members(dimension).filter(|other| !other.spec.dims.is_empty()) {
                let other_axis = other.axes_named(dimension.name())[0];
                let was_in_step = match old_len {
                    Some(_) => length_before(&other.name, other_axis) == old_len,
                    None => other.role == Role::Coordinate,
                };
                let must_follow = if other.group() == grown.group() {
                    is_labelled || together == Together::All && self.along.name().is_some()
                } else {
                    is_labelled && was_in_step
                };
                if other.spec.derived.is_some() {
                    if must_follow && Some(other.spec.shape[other_axis]) == old_len {
                        views.push((&other.name, other_axis, len));
                    }
                } else if must_follow && other.spec.shape[other_axis] != len {
                    fail!(
                        Mismatch,
                        "{:?} would have {} steps of {:?} and {:?} {len}; what is appended must have the same variables along it as the lake",
                        other.name,
                        other.spec.shape[other_axis],
                        dimension.name(),
                        grown.name
                    );
                }
            }
        }

        for (name, axis, len) in views {
            let mut shape = self.join.tx.spec(name)?.shape;
            shape[axis] = len;
            self.join.tx.deriving(|tx| tx.resize(name, &shape))?;
        }
        Ok(())
    }

    /// Appends all growing variables. `warns` asks for warnings about labels that are repeated or out of order.
    pub fn append_all(&mut self, warns: bool) -> Result<()> {
        for new in &self.growing {
            self.join.append_one(new, &self.along.axes(&new.variable), warns).map_err(about_tensor(new.name()))?;
        }
        self.check_lengths()
    }

    /// The indices in `growing` of the coordinates by whose labels steps are placed.
    pub fn coordinates(&self, dim: &str) -> Result<Vec<usize>> {
        let is_coordinate = |index: &usize| self.growing[*index].variable.role == Role::Coordinate;
        let found = Vec::from_iter((0..self.growing.len()).filter(is_coordinate));
        if found.is_empty() {
            fail!(Invalid, "the new data has no coordinate {dim:?}, to say where it belongs");
        }
        if self.growing.iter().any(|new| new.is_deferred) {
            fail!(Invalid, "cells that are placed by their labels cannot be deferred; load them first");
        }
        Ok(found)
    }

    /// Moves the steps that a coordinate has gained to the places of their labels.
    pub fn sort_in(&mut self, coordinate: &str) -> Result<()> {
        let stored = self.join.before.get(coordinate).map_or(0, |stored| stored.spec.shape[0]);
        sort_in(self.join.tx, coordinate, stored).map_err(about_tensor(coordinate))
    }

    pub fn finish(mut self) -> Result<Joined> {
        self.growing.append(&mut self.others);
        self.join.finish(&self.growing)
    }
}
