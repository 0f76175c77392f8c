//! One join under way.

use ndlake_core::{Attributes, Error, Region, Result, Transaction, overlaid};

use super::arrival::Arrival;
use super::new_variable::Joined;
use crate::cf::{self, Value};
use crate::dimension::Dimension;
use crate::group::Group;
use crate::labels::Room;
use crate::variable::{Role, Variable};

pub(super) fn about(name: &str) -> impl Fn(Error) -> Error + use<> {
    let name = name.to_owned();
    move |error| error.about(format_args!("tensor {name:?}"))
}

pub(super) struct Join<'t> {
    pub tx: &'t mut Transaction,
    /// The variables concerned, as they were before the join.
    pub before: Group,
    pub room: Room,
    pub outcome: Joined,
}

impl<'t> Join<'t> {
    /// It reads the whole group only if the arrivals bring labels, or if it is asked to.
    pub fn new(tx: &'t mut Transaction, arrivals: &[Arrival<'_>], needs_neighbours: bool) -> Result<Self> {
        let before = if needs_neighbours || arrivals.iter().any(|new| new.variable.role != Role::Data) {
            Group::around(tx, arrivals.iter().map(|new| (new.name(), &new.variable.spec.dims[..])))?
        } else {
            Group::named(tx, arrivals.iter().map(Arrival::name))?
        };
        Ok(Join { before, room: Room::of(tx.lake()), outcome: Joined::default(), tx })
    }

    /// A variable that was there before the join, as it is by now.
    pub fn stored(&self, name: &str) -> Result<Option<Variable>> {
        let Some(mut variable) = self.before.get(name).cloned() else { return Ok(None) };
        variable.spec = self.tx.spec(name)?;
        if let Some((axis, units)) = &mut variable.units_from {
            *units = self.tx.spec(axis)?.attributes;
            units.retain(|key, _| cf::UNITS.contains(&key.as_str()));
        }
        Ok(Some(variable))
    }

    /// The stored coordinate under which the variables of a new coordinate stand so far. It may be further up.
    pub fn stored_coordinate(&self, new: &Variable) -> Result<Option<Variable>> {
        let dimension = Dimension::find(self.tx, new.group(), new.dimensions[0].name())?;
        dimension.coordinate().map_or(Ok(None), |name| self.stored(name))
    }

    pub fn stored_values(&mut self, variable: &Variable, region: &Region) -> Result<Vec<Value>> {
        variable.coding().values(&self.tx.read(&variable.name, region)?)
    }

    /// Puts the axes of those that do not replace a stored variable in its order.
    pub fn order_axes(&self, arrivals: &mut [Arrival<'_>]) -> Result<()> {
        for new in arrivals.iter_mut().filter(|new| !new.if_stored.starts_afresh()) {
            if let Some(stored) = self.before.get(new.name()) {
                new.order_axes_like(&stored.spec.dims).map_err(about(&stored.name))?;
            }
        }
        Ok(())
    }

    /// Adds attributes to those of a stored variable.
    pub fn add_attributes(&mut self, name: &str, added: Attributes) -> Result<()> {
        let old = self.tx.spec(name)?.attributes;
        let new = overlaid(old.clone(), added);
        if new == old { Ok(()) } else { self.tx.set_attributes(name, new) }
    }

    /// Gives a stored variable, whose cells stay, the attributes of the new one that say nothing about decoding.
    pub fn add_description(&mut self, new: &Arrival<'_>) -> Result<()> {
        let mut attributes = new.variable.spec.attributes.clone();
        attributes.retain(|key, _| !cf::says_how_to_decode(key));
        self.add_attributes(new.name(), attributes)
    }

    /// Sets the attributes that the user has asked for on the variables that were there before.
    pub fn finish(mut self, arrivals: &[Arrival<'_>]) -> Result<Joined> {
        for new in arrivals.iter().filter(|new| new.is_written() && !new.added_attributes.is_empty()) {
            if self.before.get(new.name()).is_some() {
                self.add_attributes(new.name(), new.added_attributes.clone())?;
            }
        }
        Ok(self.outcome)
    }
}
