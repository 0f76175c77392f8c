//! The labels that a write brings either agree with the stored ones, are put in their order, or are refused.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use ndlake_core::{DType, Region, Result, Scalar, fail, is_within};

use super::arrival::Arrival;
use super::new_variable::IfStored;
use super::pair::comparable;
use super::state::{Join, about};
use crate::cf::Value;
use crate::dimension::Dimension;
use crate::labels::order_like;
use crate::variable::{Role, Variable};

/// The names of the stored variables that will keep none of their cells.
pub(super) type Replaced = BTreeSet<String>;

/// Takes these steps of a dimension in all new variables that have it.
pub(super) fn take_all(arrivals: &mut [Arrival<'_>], dimension: &Dimension, len: u64, steps: &[u64]) -> Result<()> {
    arrivals.iter_mut().try_for_each(|new| new.take_along(dimension, len, steps).map_err(about(new.name())))
}

/// Each number rounded to float32.
fn singles(labels: &[Value]) -> Vec<Value> {
    let single = |number: Scalar| Value::of(Scalar::Float((number.to_f64() as f32).into()));
    labels.iter().map(|&label| label.number().map_or(label, single)).collect()
}

impl Join<'_> {
    /// The decoded labels of a new coordinate, in the terms of the stored one.
    pub fn new_labels(&self, new: &Arrival<'_>, stored: &Variable) -> Result<Vec<Value>> {
        comparable(new, stored)?.values(&self.room.whole(&new.variable.spec.shape)?)
    }

    /// The decoded labels of some steps of a stored coordinate.
    pub fn stored_labels(&mut self, stored: &Variable, steps: Range<u64>) -> Result<Vec<Value>> {
        let region = self.room.whole(&[steps.end - steps.start])?.shifted(&[steps.start]);
        self.stored_values(stored, &region)
    }

    /// Puts the new variables that have the coordinate `arrivals[index]` in the order of these stored steps.
    pub fn order_like_stored(
        &mut self,
        arrivals: &mut [Arrival<'_>],
        index: usize,
        stored: &Variable,
        steps: Range<u64>,
    ) -> Result<()> {
        let labels = self.new_labels(&arrivals[index], stored).map_err(about(&stored.name))?;
        let known = self.stored_labels(stored, steps)?;
        // One grid may have been saved in both precisions.
        let has_singles = [stored, &arrivals[index].variable].iter().any(|side| side.spec.dtype == DType::Float32);
        let as_singles =
            || order_like(&singles(&known), &singles(&labels)).filter(|_| has_singles && !stored.coding().is_time());
        let Some(order) = order_like(&known, &labels).or_else(as_singles) else {
            fail!(
                Invalid,
                "the labels of the coordinate {:?} differ from the stored ones, so the new cells would be misaligned; regrid them, or write them to another group",
                stored.name
            );
        };
        let dimension = arrivals[index].variable.dimensions[0].clone();
        take_all(arrivals, &dimension, labels.len() as u64, &order)
    }

    /// Whether a stored variable would come under the labels of a new coordinate, and keep cells that have others.
    fn is_relied_on(&self, new: &Arrival<'_>, stored: &Variable, replaced: &Replaced) -> bool {
        let group = new.variable.dimensions[0].home().unwrap_or_default();
        let stays = |member: &&Variable| {
            let is_own = member.name == stored.name && member.name != new.name();
            is_within(&member.name, group) && !replaced.contains(&member.name) && !is_own
        };
        !new.is_written() && !replaced.contains(&stored.name)
            || self.before.members(&stored.dimensions[0]).any(|member| stays(&member))
    }

    /// Aligns each dimension that `is_free` does not except.
    pub fn align_coordinates(
        &mut self,
        arrivals: &mut [Arrival<'_>],
        replaced: &Replaced,
        is_free: impl Fn(&Arrival<'_>) -> bool,
    ) -> Result<()> {
        for index in 0..arrivals.len() {
            let new = &arrivals[index];
            if new.variable.role != Role::Coordinate || new.if_stored == IfStored::Force || is_free(new) {
                continue;
            }
            let Some(stored) = self.stored_coordinate(&new.variable)? else { continue };
            if self.is_relied_on(new, &stored, replaced) {
                let is_namesake = stored.name == new.name();
                self.order_like_stored(arrivals, index, &stored, 0..stored.spec.shape[0])?;
                arrivals[index].is_settled = true;
                if !is_namesake {
                    // The group goes on with the coordinate further up, and gets no copy of it.
                    arrivals[index].if_stored = IfStored::Refer;
                }
            }
        }
        Ok(())
    }

    /// Refuses new labels other than coordinates, such as a grid's latitudes, that differ from those by which a stored
    /// variable stays described. `box_of` gives the stored cells that a new variable stands for, or `None` if it adds cells.
    pub fn check_descriptions(
        &mut self,
        arrivals: &mut [Arrival<'_>],
        replaced: &Replaced,
        box_of: impl Fn(&Arrival<'_>, &Variable) -> Option<Region>,
    ) -> Result<()> {
        let staying =
            self.before.variables().filter(|stored| stored.role == Role::Data && !replaced.contains(&stored.name));
        let needed = BTreeSet::from_iter(self.before.describing(staying).into_iter().map(|stored| stored.name.clone()));
        for new in arrivals.iter_mut().filter(|new| needed.contains(new.name()) && !new.is_settled) {
            let Some(stored) = self.stored(new.name())? else { continue };
            let Some(region) = box_of(new, &stored) else { continue };
            if matches!(new.if_stored, IfStored::Force | IfStored::Refer) {
                continue;
            }
            let mut ordered = new.clone();
            let agrees = ordered
                .order_axes_like(&stored.spec.dims)
                .and_then(|()| self.agrees(&ordered, &stored, &region, false));
            new.is_settled = agrees.map_err(about(&stored.name))?;
            // A template's labels may be written later, part by part.
            let is_part = region.extent != stored.spec.shape;
            let is_taken = new.is_settled || is_part && self.agrees(&ordered, &stored, &region, true)?;
            if !is_taken {
                fail!(
                    Invalid,
                    "the values of {:?} differ from the stored ones, so the variables that it describes would be misaligned; regrid the new ones, or write them to another group",
                    stored.name
                );
            }
        }
        Ok(())
    }

    /// Refuses variables that have another number of steps than those that stay beside them. Without a coordinate, a
    /// name may stand for several lengths, unless `is_strict`.
    pub fn check_sizes<'a>(
        &self,
        arrivals: impl Iterator<Item = &'a Arrival<'a>>,
        replaced: &Replaced,
        is_strict: bool,
    ) -> Result<()> {
        // By group and dimension, a variable of each length. A coordinate goes before the others.
        let mut known = BTreeMap::<(&str, &str), BTreeMap<u64, &Variable>>::new();
        for stored in
            self.before.variables().filter(|stored| !stored.spec.dims.is_empty() && !replaced.contains(&stored.name))
        {
            for (dimension, &len) in stored.dimensions.iter().zip(&stored.spec.shape) {
                let first = known.entry((stored.group(), dimension.name())).or_default().entry(len).or_insert(stored);
                if stored.role == Role::Coordinate {
                    *first = stored;
                }
            }
        }
        for new in arrivals.filter(|new| !new.variable.spec.dims.is_empty() && new.cells.stated_shape().is_some()) {
            let variable = &new.variable;
            for (dimension, &len) in variable.dimensions.iter().zip(&variable.spec.shape) {
                let clashes = |(other, stored): &(&u64, &&Variable)| {
                    **other != len && (is_strict || [stored.role, variable.role].contains(&Role::Coordinate))
                };
                if let Some((other, stored)) =
                    known.get(&(variable.group(), dimension.name())).into_iter().flatten().find(clashes)
                {
                    fail!(
                        Invalid,
                        "{:?} has {len} steps of {:?}, and the stored {:?} {other}; write it to another group, or replace this one",
                        variable.name,
                        dimension.name(),
                        stored.name
                    );
                }
            }
        }
        Ok(())
    }
}
