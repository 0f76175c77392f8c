//! Variables that are written whole, beside those that stay.

use std::collections::BTreeSet;

use ndlake_core::{Attributes, Kind, Region, Result, TensorSpec, Transaction, WriteOptions, overlaid};

use super::align::Replaced;
use super::arrival::{Arrival, OneStep, arrive};
use super::new_variable::{IfStored, Joined, NewVariable};
use super::pair::Pair;
use super::state::{Join, about};
use crate::cf;
use crate::dimension::TABLE_LABELS;
use crate::variable::Variable;

/// The names of the arrivals that take the place of all cells of a stored namesake.
pub(super) fn replacing<'a>(arrivals: impl IntoIterator<Item = &'a Arrival<'a>>) -> Replaced {
    let replaces = |new: &&Arrival<'_>| matches!(new.if_stored, IfStored::Update | IfStored::Replace | IfStored::Force);
    arrivals.into_iter().filter(replaces).map(|new| new.name().to_owned()).collect()
}

/// Whether a tensor that is to be replaced is already stored as `options` ask.
fn is_stored_alike(old: &TensorSpec, new: &TensorSpec, options: &WriteOptions) -> bool {
    (old.dtype, &old.dims) == (new.dtype, &new.dims)
        && old.shape.len() == new.shape.len()
        && !old.layout.is_sparse()
        && options.chunks.as_deref().is_none_or(|chunks| Some(chunks) == old.layout.chunks())
        && options.fill.as_ref().is_none_or(|fill| *fill == old.fill)
        && options.codec.is_none_or(|codec| codec == old.codec)
        && options.tolerance.is_none_or(|tolerance| tolerance == old.tolerance.unwrap_or(0.0))
}

impl Join<'_> {
    /// The attributes of a variable that is written whole; `None` to leave them to the lake.
    fn attributes_over(&self, new: &Arrival<'_>, old: Option<&Variable>) -> Option<Attributes> {
        let own = new.options().attributes;
        let conventions = self.tx.lake().options().conventions;
        let mut kept = old
            .map(|old| conventions.inherited(&old.spec, new.variable.spec.dtype, &new.variable.spec.shape))
            .unwrap_or_default();
        match (&own, new.if_stored) {
            (None, _) if new.added_attributes.is_empty() => return None,
            (None, _) => {}
            (Some(labels), _) if new.has_only_labels() => {
                kept.retain(|key, _| !TABLE_LABELS.contains(&key.as_str()));
                kept = overlaid(labels.clone(), kept);
            }
            (_, IfStored::Update) => {
                kept.retain(|key, _| {
                    !cf::PACKING.iter().chain(&cf::RANGES).any(|own| own == key) && !key.starts_with("_ndlake:")
                });
            }
            _ => kept.clear(),
        }
        Some(overlaid(overlaid(kept, own.unwrap_or_default()), new.added_attributes.clone()))
    }

    /// Makes room for cells that the caller writes.
    fn defer(&mut self, new: &Arrival<'_>, old: Option<&Variable>, options: &WriteOptions) -> Result<()> {
        let spec = &new.variable.spec;
        let mut placement = new.placement(vec![0; spec.shape.len()]);
        placement.has_old_cells = old.is_some_and(|old| is_stored_alike(&old.spec, spec, options));
        if placement.has_old_cells {
            self.tx.resize(new.name(), &spec.shape)?;
            if let Some(attributes) = &options.attributes {
                self.tx.set_attributes_and_notes(new.name(), attributes.clone())?;
            }
        } else {
            self.tx.create(new.name(), spec.dtype, &spec.shape, options)?;
        }
        self.outcome.placements.push(placement);
        Ok(())
    }

    /// Deals with a variable whose stored namesake keeps its way of storing. Says false if it is to be written anew.
    fn keep_stored(&mut self, new: &Arrival<'_>, stored: &Variable) -> Result<bool> {
        let are_times = || {
            new.variable.coding().has_times_like(&stored.coding()) && stored.coding().is_date()
                || new.variable.spec.dtype.kind() == Kind::Time && stored.coding().is_time()
        };
        match new.if_stored {
            IfStored::Keep => {}
            IfStored::Agree if new.is_settled => {}
            IfStored::Agree => self.check_repeated(new, stored)?,
            _ if new.is_settled => self.add_description(new)?,
            IfStored::Update if are_times() => {
                self.put_box(&Pair::new(new, stored.clone())?, &Region::whole(&stored.spec.shape), false)?;
                self.add_description(new)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Creates the variables that are new, and does with the others as each says.
    pub fn put_whole<'a>(&mut self, arrivals: impl IntoIterator<Item = &'a Arrival<'a>>) -> Result<()> {
        let mut at_hand = Vec::new();
        for new in arrivals.into_iter().filter(|new| new.is_written()) {
            let old = self.stored(new.name())?;
            if let Some(stored) = &old
                && self.keep_stored(new, stored).map_err(about(new.name()))?
            {
                continue;
            }
            let mut options = new.options();
            options.attributes = self.attributes_over(new, old.as_ref());
            match new.is_deferred {
                true => self.defer(new, old.as_ref(), &options)?,
                false => at_hand.push((new, options)),
            }
        }
        self.tx
            .write_all(&Vec::from_iter(at_hand.iter().map(|(new, options)| (new.name(), new.cells.source(), options))))
    }
}

/// Writes variables whole. Where a variable stays on one of their dimensions, they are put in the order of its labels.
///
/// `leaving` names stored variables that the caller is about to remove or replace.
pub fn write(tx: &mut Transaction, variables: &[NewVariable<'_>], leaving: &BTreeSet<String>) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut arrivals = arrive(tx, variables, OneStep::No)?;
        let is_checked =
            |new: &&Arrival<'_>| new.names_its_axes() && !matches!(new.if_stored, IfStored::Force | IfStored::Refer);
        let mut join = Join::new(tx, &arrivals, arrivals.iter().any(|new| is_checked(&new)))?;
        let mut replaced = replacing(&arrivals);
        replaced.extend(leaving.iter().cloned());
        join.order_axes(&mut arrivals)?;
        let checked = arrivals.iter().filter(is_checked);
        join.check_sizes(checked.clone().filter(|new| new.if_stored == IfStored::Replace), &replaced, false)?;
        join.check_sizes(checked.filter(|new| new.if_stored != IfStored::Replace), leaving, true)?;
        join.align_coordinates(&mut arrivals, &replaced, |_| false)?;
        join.check_descriptions(&mut arrivals, &replaced, |_, stored| Some(Region::whole(&stored.spec.shape)))?;
        join.put_whole(&arrivals)?;
        join.finish(&arrivals)
    })
}
