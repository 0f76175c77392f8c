//! Changing cells of stored variables by their indices: writing a box, setting listed cells, and adding cells.
//!
//! An *arrival* is a new variable on its way into the lake. A *pair* is an arrival together with the stored variable
//! that it joins.

use ndlake_core::{Region, Result, Setting, Source, Transaction, fail};

use super::align::Replaced;
use super::arrival::{Arrival, OneStep, arrive};
use super::new_variable::{Joined, NewVariable};
use super::pair::Pair;
use super::state::{Join, about_tensor};
use super::table;
use crate::variable::Role;

impl Join<'_> {
    /// Pairs a new variable with the stored one of its name, which must exist.
    fn pair<'a>(&self, new: &Arrival<'a>) -> Result<Pair<'a>> {
        // Fails with the usual error for an unknown name.
        self.tx.spec(new.name())?;
        match self.stored(new.name())? {
            Some(stored) => Pair::new(new, stored).map_err(about_tensor(new.name())),
            None => fail!(Invalid, "the lake has no variable {:?}", new.name()),
        }
    }

    /// Puts the arrivals in the order of the labels that the stored box at `origin` has, along each dimension whose
    /// new coordinate only [refers](crate::IfStored::Refer) to the stored one.
    fn order_like_box(&mut self, arrivals: &mut [Arrival<'_>], origin: &[u64]) -> Result<()> {
        for index in 0..arrivals.len() {
            let labels = &arrivals[index].variable;
            if labels.role != Role::Coordinate || arrivals[index].is_written() {
                continue;
            }
            let axis_in = |new: &Arrival<'_>| {
                new.variable.dimensions.iter().position(|own| Some(own) == labels.dimensions.first())
            };
            let axis = arrivals.iter().filter(|new| new.is_written()).find_map(axis_in);
            let Some(&start) = axis.and_then(|axis| origin.get(axis)) else { continue };
            let steps = start..start.saturating_add(labels.spec.shape[0]);
            if let Some(stored) = self.stored_coordinate(labels)?.filter(|stored| steps.end <= stored.spec.shape[0]) {
                self.order_like_stored(arrivals, index, &stored, steps)?;
            }
        }
        Ok(())
    }
}

/// Replaces the box that begins at `origin` in each variable. Coordinates that [refer](crate::IfStored::Refer) must
/// have the labels of that box.
pub fn write_at(tx: &mut Transaction, variables: &[NewVariable<'_>], origin: &[u64]) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut arrivals = arrive(tx, variables, OneStep::No)?;
        let mut join = Join::new(tx, &arrivals, false)?;
        join.order_axes(&mut arrivals)?;
        join.order_like_box(&mut arrivals, origin)?;

        for new in arrivals.iter_mut().filter(|new| new.is_written()) {
            let extent = new.variable.spec.shape.clone();
            let steps_of = |axis: usize| origin.get(axis).map(|&start| start..start.saturating_add(extent[axis]));
            table::align(new, &join.tx.spec(new.name())?, steps_of).map_err(about_tensor(new.name()))?;
            let pair = join.pair(new)?;
            let shape = &pair.stored.spec.shape;
            let region = Region { origin: origin.to_vec(), extent };
            let fits = [origin.len(), region.extent.len()] == [shape.len(); 2]
                && (0..shape.len()).all(|axis| region.end(axis) <= shape[axis]);
            if fits && new.is_dense() {
                join.put_box(&pair, &region, false).map_err(about_tensor(new.name()))?;
            } else {
                join.tx.write_at(new.name(), origin, pair.new.cells.source())?;
            }
        }
        join.finish(&arrivals)
    })
}

/// Sets the cells that sparse variables list, and leaves all others.
pub fn set_cells(tx: &mut Transaction, variables: &[NewVariable<'_>]) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut arrivals = arrive(tx, variables, OneStep::No)?;
        let mut join = Join::new(tx, &arrivals, false)?;
        join.order_axes(&mut arrivals)?;
        join.align_coordinates(&mut arrivals, &Replaced::new(), |new| new.is_written())?;
        for new in arrivals.iter().filter(|new| new.is_written()) {
            match join.pair(new)?.new.cells.source() {
                Source::Sparse(cells) => join.tx.set_cells(new.name(), cells)?,
                Source::Dense(_) => fail!(needs Setting::Position, "an update takes a list of cells, and this file is dense; write it at a position"),
            }
        }
        join.finish(&arrivals)
    })
}

/// Adds the cells of sparse variables to the stored ones, and creates the variables that are new. Dense variables, such
/// as labels, must equal the stored ones once they are in the stored order. With `adds_dense`, they are added too.
pub fn add(tx: &mut Transaction, variables: &[NewVariable<'_>], adds_dense: bool) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut arrivals = arrive(tx, variables, OneStep::No)?;
        let mut join = Join::new(tx, &arrivals, false)?;
        join.order_axes(&mut arrivals)?;
        join.unite_categories(&mut arrivals)?;
        join.align_coordinates(&mut arrivals, &Replaced::new(), |new| adds_dense && new.is_written())?;
        for new in arrivals.iter_mut().filter(|new| new.is_written()) {
            let stored = join.stored(new.name())?;
            let Some(stored) = stored.filter(|stored| adds_dense || !new.is_dense() || stored.spec.layout.is_sparse())
            else {
                join.put_whole([&*new])?;
                continue;
            };
            if !stored.coding().can_be_summed() {
                fail!(
                    Invalid,
                    "tensor {:?}: its cells have an offset, so their sum is not that of their values",
                    stored.name
                );
            }
            table::align(new, &stored.spec, |axis| Some(0..stored.spec.shape[axis]))
                .map_err(about_tensor(&stored.name))?;
            let pair = join.pair(new)?;
            join.tx.add_cells(new.name(), pair.new.cells.source())?;
        }
        join.finish(&arrivals)
    })
}
