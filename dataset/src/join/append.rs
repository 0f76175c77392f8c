//! Appending variables to the stored ones along a dimension.

use std::collections::HashSet;

use ndlake_core::{Array, Catalog, Conflict, Error, Region, Result, Source, Transaction, WriteOptions, fail};

use super::arrival::{Arrival, OneStep, arrive};
use super::new_variable::{IfStored, Joined, NewVariable};
use super::pair::Pair;
use super::state::{Join, about};
use super::{table, whole};
use crate::along::Along;
use crate::cf::Value;
use crate::group::Group;
use crate::labels::Labels;
use crate::steps::sort_in;
use crate::variable::{Role, Variable};

/// [`Transaction::append`], unless the source lists cells that seem to be numbered for the whole tensor.
fn append_cells(tx: &mut Transaction, name: &str, axis: usize, source: Source<'_>) -> Result<()> {
    if let (Source::Sparse(cells), None) = (source, source.shape())
        && axis < cells.rank()
    {
        let mut lowest = u64::MAX;
        let searched = cells.stream(&mut |cells| {
            lowest = cells.iter().fold(lowest, |lowest, (point, _)| lowest.min(point[axis]));
            if lowest == 0 { Err(Error::Interrupted) } else { Ok(()) }
        });
        if lowest != 0 {
            searched?;
        }
        if !matches!(lowest, 0 | u64::MAX) {
            fail!(
                Invalid,
                "its cells begin at index {lowest}, which an append counts from the tensor's end; to keep their indices, resize the tensor and write with --update, or else give --shape"
            );
        }
    }
    tx.append(name, axis, source)
}

/// Which stored variables must get the new steps too.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Together {
    None,
    /// Those that share a coordinate with the new ones.
    Labelled,
    /// Also those of the same group that merely have a dimension of that name.
    All,
}

/// New variables that have been put in the stored order in all dimensions but the one along which they are joined.
pub(super) struct Growth<'t, 'a> {
    pub join: Join<'t>,
    pub along: Along,
    /// Those that have that dimension.
    pub growing: Vec<Arrival<'a>>,
    pub others: Vec<Arrival<'a>>,
}

impl Join<'_> {
    /// A scalar label that differs from one step to the next, such as a forecast's `valid_time`, gets the dimension.
    fn spread_scalars(&mut self, arrivals: &mut [Arrival<'_>], dim: &str) -> Result<()> {
        let is_step = |new: &&Arrival<'_>| new.variable.short_name() == dim && new.cells.has_added_axis();
        let labels = Vec::from_iter(arrivals.iter().filter(is_step).map(|new| new.variable.clone()));
        for new in
            arrivals.iter_mut().filter(|new| new.variable.role == Role::Auxiliary && new.variable.dimensions.is_empty())
        {
            let Some(label) = labels.iter().find(|label| label.group() == new.variable.group()) else { continue };
            let (Some(stored), Some(coordinate)) = (self.stored(new.name())?, self.stored(&label.name)?) else {
                continue;
            };
            let scalar = Region::whole(&[]);
            let can_spread = stored.dimensions.is_empty() && coordinate.role == Role::Coordinate;
            if !can_spread || self.agrees(new, &stored, &scalar, false).map_err(about(&stored.name))? {
                continue;
            }
            let cell = self.tx.read(&stored.name, &scalar)?;
            let repeated = Array::new(stored.spec.dtype, &[], cell)?.broadcast(&coordinate.spec.shape)?;
            let mut options = WriteOptions::default();
            options.dims = Some(vec![dim.to_owned()]);
            options.keep_kind = true;
            self.tx.write(&stored.name, &repeated, &options)?;
            new.add_axis(label.dimensions[0].clone(), None);
            self.before.add_axis(&stored.name, coordinate.dimensions[0].clone(), self.tx.spec(&stored.name)?);
        }
        Ok(())
    }

    /// A transaction that does its work again must not add a label that the winner of its race has added.
    fn check_not_taken(
        &mut self,
        new: &Arrival<'_>,
        stored: &Variable,
        known: &[Value],
        added: &[Value],
    ) -> Result<()> {
        if !self.tx.is_repeat() {
            return Ok(());
        }
        let mut at_first = HashSet::new();
        if let Some(mut base) = self.tx.first_base().cloned() {
            let group =
                Group::of(&base, Vec::from_iter(base.find(new.name())?.map(|spec| (stored.name.clone(), spec))))?;
            if let Some(coordinate) = group.get(new.name()) {
                at_first.extend(Labels::held_by(&mut base, coordinate, self.room)?.values);
            }
        }
        let won = HashSet::<&Value>::from_iter(known.iter().filter(|label| !at_first.contains(*label)));
        match added.iter().any(|label| won.contains(label)) {
            true => Err(Error::Conflict(vec![Conflict::new(new.name(), None, "both sides appended the same label")])),
            false => Ok(()),
        }
    }

    fn review_labels(&mut self, pair: &Pair<'_>, warns: bool) -> Result<()> {
        let Pair { new, stored, .. } = pair;
        // Beyond the budget there is no warning, since the append is sound without one.
        if !(warns || self.tx.is_repeat())
            || self.room.check(stored.spec.shape[0] + new.variable.spec.shape[0]).is_err()
        {
            return Ok(());
        }
        let known = self.stored_labels(stored, 0..stored.spec.shape[0])?;
        let added = self.new_labels(new, stored)?;
        self.check_not_taken(new, stored, &known, &added)?;
        let may_descend = known.len() > 1 || !stored.coding().is_date();
        let is_ordered = |labels: &[Value]| {
            labels.is_sorted_by(|a, b| a.is_below(*b)) || may_descend && labels.is_sorted_by(|a, b| b.is_below(*a))
        };
        let mut seen = HashSet::<Value>::from_iter(known.iter().copied());
        let is_text = stored.spec.dtype.is_text();
        let warning = if !added.iter().all(|label| seen.insert(*label)) {
            "repeats a label that it already has; an upsert or a region overwrites the steps that exist"
        } else if !is_text && is_ordered(&known) && !is_ordered(&[&known[..], &added].concat()) {
            "is out of order now, since the new labels do not follow its last"
        } else {
            return Ok(());
        };
        self.outcome.warnings.extend(warns.then(|| format!("{:?} {warning}", stored.name)));
        Ok(())
    }

    /// `warns` is about labels that are repeated or out of order.
    pub(super) fn append_one(&mut self, new: &Arrival<'_>, axes: &[usize], warns: bool) -> Result<()> {
        let Some(stored) = self.stored(new.name())? else { return self.put_whole([new]) };
        let pair = Pair::new(new, stored)?;
        let old = pair.stored.spec.shape.clone();
        let shape = new.cells.stated_shape().filter(|shape| shape.len() == old.len());
        match shape.filter(|_| new.is_dense() || axes.len() > 1) {
            Some(shape) => {
                let mut region = Region::whole(&old);
                for &axis in axes {
                    region.origin[axis] = old[axis];
                    region.extent[axis] = shape[axis];
                }
                if region.extent != shape {
                    fail!(
                        Invalid,
                        "cells of shape {shape:?} cannot be appended along axis {} of shape {old:?}",
                        axes[0]
                    );
                }
                let is_bare_time = pair.stored.spec.dims.is_empty() && old.len() == 1 && pair.stored.coding().is_date();
                if (pair.stored.role == Role::Coordinate || is_bare_time) && !new.is_deferred {
                    self.review_labels(&pair, warns)?;
                }
                self.put_box(&pair, &region, true)?;
            }
            None => append_cells(self.tx, new.name(), axes[0], new.cells.source())?,
        }
        self.append_table_labels(new, axes[0], old[axes[0]])
    }
}

impl<'t, 'a> Growth<'t, 'a> {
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
        join.spread_scalars(&mut arrivals, dim)?;
        join.order_axes(&mut arrivals)?;
        join.unite_categories(&mut arrivals)?;
        let written = arrivals.iter().filter(|new| new.if_stored != IfStored::Refer);
        let is_dataset = written.clone().any(Arrival::names_its_axes);
        let along = Along::resolve(&Vec::from_iter(written.map(|new| &new.variable)), dim, is_dataset);
        let grows = |new: &Arrival<'_>| !new.is_settled && !along.axes(&new.variable).is_empty();
        if !arrivals.iter().any(|new| grows(new) && new.if_stored != IfStored::Refer) {
            fail!(Invalid, "no variable has the dimension {dim:?}; to join files along a new one, stack them");
        }
        let replaced = whole::replacing(arrivals.iter().filter(|new| !grows(new)));
        for new in arrivals.iter().filter(|new| !grows(new) && !new.is_settled && new.if_stored != IfStored::Refer) {
            if new.if_stored != IfStored::Agree || join.before.get(new.name()).is_none() {
                join.check_sizes(new, &Default::default(), together == Together::All, &[])?;
            }
        }
        join.align_coordinates(&mut arrivals, &replaced, grows)?;
        join.check_descriptions(&mut arrivals, &replaced, |new, stored| {
            (!grows(new)).then(|| Region::whole(&stored.spec.shape))
        })?;
        arrivals.retain(|new| new.if_stored != IfStored::Refer);
        for new in arrivals.iter_mut() {
            if let Some(stored) = join.before.get(new.name()).filter(|_| !replaced.contains(new.name())) {
                let axes = along.axes(&new.variable);
                let steps_of = |axis: usize| (!axes.contains(&axis)).then(|| 0..stored.spec.shape[axis]);
                table::align(new, &stored.spec, steps_of).map_err(about(&stored.name))?;
            }
        }
        let (growing, others) = arrivals.into_iter().partition(grows);
        let mut growth = Growth { join, along, growing, others };
        growth.join.put_whole(&growth.others)?;
        Ok(growth)
    }

    /// Refuses an append after which a variable of a dimension has other steps than the rest.
    pub fn check_lengths(&self, together: Together) -> Result<()> {
        let named = self.growing.iter().filter(|new| together != Together::None && !new.variable.spec.dims.is_empty());
        let tx = &*self.join.tx;
        let now = Group::around(tx, named.clone().map(|new| (new.name(), &new.variable.spec.dims[..])))?;
        let length_before = |name: &str, axis: usize| self.join.before.get(name)?.spec.shape.get(axis).copied();
        for grown in named.filter_map(|new| now.get(new.name())).filter(|grown| !grown.spec.dims.is_empty()) {
            let Some(&axis) = self.along.axes(grown).first().filter(|_| !self.along.is_ragged(grown)) else { continue };
            let dimension = &grown.dimensions[axis];
            let is_labelled = dimension.coordinate().is_some();
            let len = grown.spec.shape[axis];
            for other in now.members(dimension).filter(|other| !other.spec.dims.is_empty()) {
                let other_axis = other.axes_named(dimension.name())[0];
                let was_in_step = length_before(&other.name, other_axis)
                    .is_some_and(|before| Some(before) == length_before(&grown.name, axis))
                    || length_before(&grown.name, axis).is_none() && other.role == Role::Coordinate;
                let must_follow = match other.group() == grown.group() {
                    true => is_labelled || together == Together::All && self.along.name().is_some(),
                    false => is_labelled && was_in_step,
                };
                if must_follow && other.spec.shape[other_axis] != len {
                    fail!(
                        Invalid,
                        "{:?} would have {} steps of {:?} and {:?} {len}; what is appended must have the same variables along it as the lake",
                        other.name,
                        other.spec.shape[other_axis],
                        dimension.name(),
                        grown.name
                    );
                }
            }
        }
        Ok(())
    }

    fn append_all(&mut self, together: Together, warns: bool) -> Result<()> {
        for new in &self.growing {
            self.join.append_one(new, &self.along.axes(&new.variable), warns).map_err(about(new.name()))?;
        }
        self.check_lengths(together)
    }

    /// The places in `growing` of the coordinates by whose labels steps are placed.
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
        sort_in(self.join.tx, coordinate, stored).map_err(about(coordinate))
    }

    pub fn finish(mut self) -> Result<Joined> {
        self.growing.append(&mut self.others);
        self.join.finish(&self.growing)
    }
}

fn append_with(
    tx: &mut Transaction,
    variables: &[NewVariable<'_>],
    step: OneStep<'_>,
    dim: &str,
    together: Together,
) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut growth = Growth::prepare(tx, variables, step, dim, together)?;
        growth.append_all(together, true)?;
        growth.finish()
    })
}

/// Appends the variables that have the dimension `dim`, given by name or number, and creates the new ones.
/// If `dim` is a scalar among them, they are one step.
///
/// Axes and the labels of the other dimensions are put in the stored order, times in the stored units, and categories
/// are united. With `is_dataset`, all variables of a group must end up equally long.
pub fn append(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str, is_dataset: bool) -> Result<Joined> {
    append_with(tx, variables, OneStep::IfScalar(dim), dim, if is_dataset { Together::All } else { Together::None })
}

/// [`append`] for tensors that need not be a dataset. Only those that share a coordinate must grow together.
pub fn extend(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str) -> Result<Joined> {
    append_with(tx, variables, OneStep::No, dim, Together::Labelled)
}

/// [`append`] in which each variable, apart from the coordinates of its dimensions, is one step of `dim`.
pub fn stack(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str, is_dataset: bool) -> Result<Joined> {
    append_with(tx, variables, OneStep::Stacked(dim), dim, if is_dataset { Together::All } else { Together::None })
}

/// [`append`], but each new step goes to the place that its label has among the stored ones.
pub fn insert(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut growth = Growth::prepare(tx, variables, OneStep::IfScalar(dim), dim, Together::All)?;
        let coordinates = growth.coordinates(dim)?;
        growth.append_all(Together::All, false)?;
        for index in coordinates {
            growth.sort_in(&growth.growing[index].name().to_owned())?;
        }
        growth.finish()
    })
}
