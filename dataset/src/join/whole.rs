//! Writing variables whole, beside stored variables that stay.
//!
//! An *arrival* is a new variable on its way into the lake. An arrival is *settled* once the lake is known to hold the
//! same values. The cells of a *deferred* arrival are not at hand: the caller writes them after the join.

use std::collections::BTreeSet;

use ndlake_core::{Attributes, Kind, Region, Result, TensorSpec, Transaction, WriteOptions, overlaid};

use super::align::Replaced;
use super::arrival::{Arrival, OneStep, arrive};
use super::new_variable::{IfStored, Joined, NewVariable};
use super::pair::Pair;
use super::state::{Join, about_tensor};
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
    let same_kind = old.dtype == new.dtype && old.dims == new.dims && old.shape.len() == new.shape.len();
    let same_chunks = options.chunks.as_deref().is_none_or(|chunks| Some(chunks) == old.layout.chunks());
    let same_fill = options.fill.as_ref().is_none_or(|fill| *fill == old.fill);
    let same_codec = options.codec.is_none_or(|codec| codec == old.codec);
    let same_tolerance = options.tolerance.is_none_or(|tolerance| tolerance == old.tolerance.unwrap_or(0.0));
    same_kind && !old.layout.is_sparse() && same_chunks && same_fill && same_codec && same_tolerance
}

impl Join<'_> {
    /// The attributes with which `new` is written over `old`; `None` to leave the choice to the lake.
    fn attributes_over(&self, new: &Arrival<'_>, old: Option<&Variable>) -> Option<Attributes> {
        let own = new.options().attributes;
        let conventions = self.tx.lake().options().conventions;
        // The stored attributes that still hold for the new dtype and shape.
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

    /// Creates or resizes the tensor of a deferred arrival, and records where the caller must write its cells.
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

    /// Joins an arrival to its stored namesake where that tensor can stay. Returns false, having done nothing, if the
    /// tensor must be written anew.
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

    /// Creates the variables that the lake lacks, and treats the others as their [`IfStored`] says.
    pub fn put_whole<'a>(&mut self, arrivals: impl IntoIterator<Item = &'a Arrival<'a>>) -> Result<()> {
        let mut to_write = Vec::new();
        for new in arrivals.into_iter().filter(|new| new.is_written()) {
            let old = self.stored(new.name())?;
            if let Some(stored) = &old
                && self.keep_stored(new, stored).map_err(about_tensor(new.name()))?
            {
                continue;
            }
            let mut options = new.options();
            options.attributes = self.attributes_over(new, old.as_ref());
            if new.is_deferred {
                self.defer(new, old.as_ref(), &options)?;
            } else {
                to_write.push((new, options));
            }
        }

        let writes = Vec::from_iter(to_write.iter().map(|(new, options)| (new.name(), new.cells.source(), options)));
        self.tx.write_all(&writes)
    }
}

/// Writes variables whole. Where a stored variable stays on one of their dimensions, they are put in the order of its
/// labels.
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
