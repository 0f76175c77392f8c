//! Checking new labels against the stored ones. New labels agree, or are put in the stored order, or are refused.
//!
//! An *arrival* is a new variable on its way into the lake. An arrival is *settled* once the lake is known to hold the
//! same values, so that its cells need not be written. An arrival that only *refers* is never written: it says which
//! labels the other arrivals have.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use ndlake_core::{DType, Region, Result, Scalar, fail, is_within};

use super::arrival::Arrival;
use super::new_variable::IfStored;
use super::pair::comparable;
use super::state::{Join, about_tensor};
use crate::cf::Value;
use crate::dimension::Dimension;
use crate::labels::order_like;
use crate::variable::{Role, Variable};

/// The names of the stored variables that will keep none of their cells.
pub(super) type Replaced = BTreeSet<String>;

/// Takes these steps of a dimension of length `len`, in all arrivals that have that dimension.
pub(super) fn take_all(arrivals: &mut [Arrival<'_>], dimension: &Dimension, len: u64, steps: &[u64]) -> Result<()> {
    arrivals.iter_mut().try_for_each(|new| new.take_along(dimension, len, steps).map_err(about_tensor(new.name())))
}

/// Each number rounded to float32.
fn rounded_to_f32(labels: &[Value]) -> Vec<Value> {
    let single = |number: Scalar| Value::of(Scalar::Float((number.to_f64() as f32).into()));
    labels.iter().map(|&label| label.number().map_or(label, single)).collect()
}

impl Join<'_> {
    /// The decoded labels of a new coordinate, in a form that can be compared with those of `stored`.
    pub fn new_labels(&self, new: &Arrival<'_>, stored: &Variable) -> Result<Vec<Value>> {
        comparable(new, stored)?.values(&self.budget.whole(&new.variable.spec.shape)?)
    }

    /// The decoded labels of some steps of a stored coordinate.
    pub fn stored_labels(&mut self, stored: &Variable, steps: Range<u64>) -> Result<Vec<Value>> {
        let region = self.budget.whole(&[steps.end - steps.start])?.shifted(&[steps.start]);
        self.stored_values(stored, &region)
    }

    /// Reorders the arrivals that have the coordinate `arrivals[index]`, so that their labels are those of these
    /// `steps` of the stored coordinate. Fails if no order achieves that.
    pub fn order_like_stored(
        &mut self,
        arrivals: &mut [Arrival<'_>],
        index: usize,
        stored: &Variable,
        steps: Range<u64>,
    ) -> Result<()> {
        let labels = self.new_labels(&arrivals[index], stored).map_err(about_tensor(&stored.name))?;
        let known = self.stored_labels(stored, steps)?;

        // One grid may have been saved in both precisions.
        let has_f32 = [stored, &arrivals[index].variable].iter().any(|side| side.spec.dtype == DType::Float32);
        let order_as_f32 = || {
            order_like(&rounded_to_f32(&known), &rounded_to_f32(&labels))
                .filter(|_| has_f32 && !stored.coding().is_time())
        };
        let Some(order) = order_like(&known, &labels).or_else(order_as_f32) else {
            fail!(
                Mismatch,
                "the labels of the coordinate {:?} differ from the stored ones, so the new cells would be misaligned; regrid them, or write them to another group",
                stored.name
            );
        };
        let dimension = arrivals[index].variable.dimensions[0].clone();
        take_all(arrivals, &dimension, labels.len() as u64, &order)
    }

    /// Whether the labels of the `stored` coordinate must hold for the `new` one too: because `new` only refers to
    /// them, or because a variable keeps its cells and would come under the new labels.
    fn is_relied_on(&self, new: &Arrival<'_>, stored: &Variable, replaced: &Replaced) -> bool {
        let group = new.variable.dimensions[0].home().unwrap_or_default();
        let stays = |member: &&Variable| {
            let is_own = member.name == stored.name && member.name != new.name();
            is_within(&member.name, group) && !replaced.contains(&member.name) && !is_own
        };
        !new.is_written() && !replaced.contains(&stored.name)
            || self.before.members(&stored.dimensions[0]).any(|member| stays(&member))
    }

    /// Puts the arrivals in the order of each stored coordinate that is relied on. New coordinates for which
    /// `is_exempt` holds are skipped.
    pub fn align_coordinates(
        &mut self,
        arrivals: &mut [Arrival<'_>],
        replaced: &Replaced,
        is_exempt: impl Fn(&Arrival<'_>) -> bool,
    ) -> Result<()> {
        for index in 0..arrivals.len() {
            let new = &arrivals[index];
            if new.variable.role != Role::Coordinate || new.if_stored == IfStored::Force || is_exempt(new) {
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

    /// Refuses new auxiliary labels, such as a grid's latitudes, that differ from stored ones which still describe a
    /// variable. `box_of` gives the stored cells that an arrival stands for, or `None` if the arrival adds cells.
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
            new.is_settled = agrees.map_err(about_tensor(&stored.name))?;
            // Labels that were created empty may be filled in later, part by part.
            let is_part = region.extent != stored.spec.shape;
            let is_accepted = new.is_settled || is_part && self.agrees(&ordered, &stored, &region, true)?;
            if !is_accepted {
                fail!(
                    Mismatch,
                    "the values of {:?} differ from the stored ones, so the variables that it describes would be misaligned; regrid the new ones, or write them to another group",
                    stored.name
                );
            }
        }
        Ok(())
    }

    /// Refuses arrivals that have another number of steps than the stored variables that stay in their group. Without a
    /// coordinate, a dimension name may stand for several lengths, unless `is_strict`.
    pub fn check_sizes<'a>(
        &self,
        arrivals: impl Iterator<Item = &'a Arrival<'a>>,
        replaced: &Replaced,
        is_strict: bool,
    ) -> Result<()> {
        // By group and dimension name, one variable of each length. A coordinate is preferred.
        let mut known = BTreeMap::<(&str, &str), BTreeMap<u64, &Variable>>::new();
        let staying = self.before.variables().filter(|stored| !replaced.contains(&stored.name));
        for stored in staying.filter(|stored| !stored.spec.dims.is_empty()) {
            for (dimension, &len) in stored.dimensions.iter().zip(&stored.spec.shape) {
                let by_length = known.entry((stored.group(), dimension.name())).or_default();
                let example = by_length.entry(len).or_insert(stored);
                if stored.role == Role::Coordinate {
                    *example = stored;
                }
            }
        }

        for new in arrivals.filter(|new| !new.variable.spec.dims.is_empty() && new.cells.stated_shape().is_some()) {
            let variable = &new.variable;
            for (dimension, &len) in variable.dimensions.iter().zip(&variable.spec.shape) {
                let clashes = |(other, stored): &(&u64, &&Variable)| {
                    **other != len && (is_strict || [stored.role, variable.role].contains(&Role::Coordinate))
                };
                let Some(by_length) = known.get(&(variable.group(), dimension.name())) else { continue };
                if let Some((other, stored)) = by_length.iter().find(clashes) {
                    fail!(
                        Mismatch,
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
