//! The state of one join while it is under way. The other modules of `join` add the methods for their stages.
//!
//! An *arrival* is a new variable on its way into the lake.

use ndlake_core::{Attributes, Error, Region, Result, Transaction, overlaid};

use super::arrival::Arrival;
use super::new_variable::Joined;
use crate::cf::{self, Value};
use crate::dimension::Dimension;
use crate::group::Group;
use crate::labels::ValueBudget;
use crate::variable::{Role, Variable};

/// A function that adds the tensor's name to an error.
pub(super) fn about_tensor(name: &str) -> impl Fn(Error) -> Error + use<> {
    let name = name.to_owned();
    move |error| error.about(format_args!("tensor {name:?}"))
}

/// One join of new variables to the stored ones, within a transaction.
pub(super) struct Join<'t> {
    pub tx: &'t mut Transaction,
    /// The variables concerned, as they were before the join.
    pub before: Group,
    pub budget: ValueBudget,
    /// What the caller gets back.
    pub outcome: Joined,
}

impl<'t> Join<'t> {
    /// Begins a join. The whole stored group is read only if `needs_neighbours`, or if an arrival describes others.
    pub fn new(tx: &'t mut Transaction, arrivals: &[Arrival<'_>], needs_neighbours: bool) -> Result<Self> {
        let before = if needs_neighbours || arrivals.iter().any(|new| new.variable.role != Role::Data) {
            Group::around(tx, arrivals.iter().map(|new| (new.name(), &new.variable.spec.dims[..])))?
        } else {
            Group::named(tx, arrivals.iter().map(Arrival::name))?
        };
        Ok(Join { before, budget: ValueBudget::of(tx.lake()), outcome: Joined::default(), tx })
    }

    /// A variable that existed before the join, with its current description.
    pub fn stored(&self, name: &str) -> Result<Option<Variable>> {
        let Some(mut variable) = self.before.get(name).cloned() else { return Ok(None) };
        variable.spec = self.tx.spec(name)?;
        if let Some(units) = &mut variable.units_from {
            units.attributes = self.tx.spec(&units.coordinate)?.attributes;
            units.attributes.retain(|key, _| cf::UNITS.contains(&key.as_str()));
        }
        Ok(Some(variable))
    }

    /// The stored coordinate of the dimension that the `new` coordinate labels. It may be in a group further up.
    pub fn stored_coordinate(&self, new: &Variable) -> Result<Option<Variable>> {
        let dimension = Dimension::find(self.tx, new.group(), new.dimensions[0].name())?;
        dimension.coordinate().map_or(Ok(None), |name| self.stored(name))
    }

    /// The decoded values of a box of a stored variable.
    pub fn stored_values(&mut self, variable: &Variable, region: &Region) -> Result<Vec<Value>> {
        variable.coding().values(&self.tx.read(&variable.name, region)?)
    }

    /// Puts each arrival's axes in the order of the stored variable's, unless the arrival replaces that variable.
    pub fn order_axes(&self, arrivals: &mut [Arrival<'_>]) -> Result<()> {
        for new in arrivals.iter_mut().filter(|new| !new.if_stored.starts_afresh()) {
            if let Some(stored) = self.before.get(new.name()) {
                new.order_axes_like(&stored.spec.dims).map_err(about_tensor(&stored.name))?;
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

    /// Adds an arrival's attributes to the stored variable, except those that say how to decode cells.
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
