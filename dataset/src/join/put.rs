//! Writing new cells into a box of a stored variable. Times are converted to the stored units, and if those are too
//! coarse, the stored variable is *refined*: written anew in a finer unit.
//!
//! A *pair* is a new variable together with the stored one that it joins. The cells of a *deferred* variable are not at
//! hand: the join records a *placement*, which tells the caller where to write them.

use ndlake_core::{Array, Attributes, DType, DenseSource, Kind, Region, Result, Selection, WriteOptions, fail};

use super::pair::Pair;
use super::state::Join;
use crate::cf::{self, Coding, Value};
use crate::variable::Variable;

/// A variable of times that is to be stored in a finer unit.
struct Refined {
    variable: Variable,
    /// The stored times, decoded.
    times: Vec<Value>,
    /// The dtypes and attributes to try, the coarsest first.
    forms: Vec<(DType, Attributes)>,
}

fn describe(dtype: DType, attributes: &Attributes) -> String {
    attributes.get("units").map_or(dtype.to_string(), |units| format!("{dtype} in {units}"))
}

impl Join<'_> {
    /// Writes the new cells over a box of their shape. With `grows`, the tensor then ends where the box does.
    pub fn put_box(&mut self, pair: &Pair<'_>, region: &Region, grows: bool) -> Result<()> {
        let Pair { new, stored, .. } = pair;
        let dtype = new.cells.source().dtype();
        let converts = pair.are_times && !new.variable.coding().counts_like(&stored.coding());
        if !converts && dtype != stored.spec.dtype {
            fail!(
                Mismatch,
                "it holds {}, but the new cells are {dtype}; convert them, or replace the whole tensor",
                stored.spec.dtype
            );
        }

        let converted = if converts { Some(self.convert_times(pair, region)?) } else { None };
        self.unite_ranges(pair, converts, grows)?;
        if grows {
            let shape = Vec::from_iter((0..region.extent.len()).map(|axis| region.end(axis)));
            self.tx.resize(&stored.name, &shape)?;
        }

        let selection = Selection::of_region(region);
        match &converted {
            Some(array) => self.tx.assign(&stored.name, &selection, array),
            None if new.is_deferred => {
                self.outcome.placements.push(new.placement(region.origin.clone()));
                Ok(())
            }
            None => self.tx.assign(&stored.name, &selection, new.cells.source()),
        }
    }

    /// The new times as cells of the stored variable, which gets a finer unit if it needs one.
    fn convert_times(&mut self, pair: &Pair<'_>, region: &Region) -> Result<Array<'static>> {
        let times = pair.new.values(&self.budget.whole(&region.extent)?)?;
        let coding = pair.stored.coding();
        let (dtype, cells) = match coding.cells_for(&times) {
            Some(cells) => (coding.dtype(), cells),
            None => self.refine(&pair.stored, &times)?,
        };
        Array::new(dtype, &region.extent, cells)
    }

    /// The names of the coordinate and the bounds that share their units with `variable`, which is one of them. The
    /// coordinate comes first.
    fn sharing_units(&self, variable: &Variable) -> Vec<String> {
        let has_own_unit = variable.spec.dtype.kind() == Kind::Time;
        let inherited = variable.units_from.as_ref().filter(|_| !has_own_unit);
        let coordinate = inherited.map_or(&variable.name, |units| &units.coordinate);
        let inherits = |other: &&Variable| {
            other.units_from.as_ref().is_some_and(|units| units.coordinate == *coordinate)
                && other.spec.dtype.kind() != Kind::Time
        };
        let bounds = self.before.variables().filter(inherits).map(|bounds| bounds.name.clone());
        std::iter::once(coordinate.clone()).chain(bounds).collect()
    }

    /// Stores `target`, and the variables that share its units, in the coarsest unit that also holds the `added` times.
    /// Returns the new dtype of `target`, and `added` as cells of that dtype.
    fn refine(&mut self, target: &Variable, added: &[Value]) -> Result<(DType, Vec<u8>)> {
        let mut members = Vec::new();
        for name in self.sharing_units(target) {
            let Some(variable) = self.stored(&name)?.filter(|variable| variable.coding().is_time()) else { continue };
            let times = self.stored_values(&variable, &self.budget.whole(&variable.spec.shape)?)?;
            let forms = cf::finer_forms(variable.spec.dtype, &variable.attributes());
            members.push(Refined { variable, times, forms });
        }

        for attempt in 0..members.first().map_or(0, |member| member.forms.len()) {
            let cells_of = |member: &Refined, times: &[Value]| {
                let (dtype, attributes) = member.forms.get(attempt)?;
                Some((*dtype, Coding::new(*dtype, attributes).cells_for(times)?))
            };
            let own = members.iter().find(|member| member.variable.name == target.name);
            let Some(result) = own.and_then(|own| cells_of(own, added)) else { continue };
            let recoded: Option<Vec<_>> = members.iter().map(|member| cells_of(member, &member.times)).collect();
            let Some(recoded) = recoded else { continue };
            for (member, (dtype, cells)) in members.iter().zip(recoded) {
                let (_, attributes) = &member.forms[attempt];
                let cells = Array::new(dtype, &member.variable.spec.shape, cells)?;
                self.store_refined(member, attributes.clone(), &cells)?;
            }
            return Ok(result);
        }
        fail!(Mismatch, "no time unit holds both the stored and the new times exactly")
    }

    /// Writes a variable anew in its finer unit, and warns the user of that.
    fn store_refined(&mut self, member: &Refined, mut attributes: Attributes, cells: &Array<'_>) -> Result<()> {
        let variable = &member.variable;
        self.outcome.warnings.push(format!(
            "{:?} is now {}, since {} cannot hold the new times",
            variable.name,
            describe(cells.dtype(), &attributes),
            describe(variable.spec.dtype, &variable.attributes())
        ));

        attributes.retain(|key, _| variable.units_from.is_none() || !cf::UNITS.contains(&key.as_str()));
        let mut options = WriteOptions::default();
        options.attributes = Some(attributes);
        options.keep_kind = true;
        self.tx.write(&variable.name, cells, &options)
    }
}
