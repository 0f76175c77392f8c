//! Appending the steps of one new variable to the stored one, and checking the labels that those steps bring.
//!
//! An *arrival* is a new variable on its way into the lake. A *pair* is an arrival together with the stored variable
//! that it joins. A *table*, such as an imported CSV file, keeps its labels in attributes instead of coordinates.

use std::collections::HashSet;

use ndlake_core::{Conflict, Error, Region, Result, Setting, Source, Transaction, fail};

use super::arrival::Arrival;
use super::pair::Pair;
use super::state::Join;
use crate::cf::Value;
use crate::dimension::table_labels;
use crate::group::Group;
use crate::labels::Labels;
use crate::variable::{Role, Variable};

/// [`Transaction::append`], but it refuses a sparse source without a shape whose indices on `axis` do not begin at 0.
/// Such cells seem to be numbered for the whole tensor.
fn append_cells(tx: &mut Transaction, name: &str, axis: usize, source: Source<'_>) -> Result<()> {
    if let (Source::Sparse(cells), None) = (source, source.shape())
        && axis < cells.rank()
    {
        let mut lowest = u64::MAX;
        let searched = cells.stream(&mut |cells| {
            lowest = cells.iter().fold(lowest, |lowest, (point, _)| lowest.min(point[axis]));
            // The error only ends the search early.
            if lowest == 0 { Err(Error::Interrupted) } else { Ok(()) }
        });
        if lowest != 0 {
            searched?;
        }
        if !matches!(lowest, 0 | u64::MAX) {
            fail!(needs Setting::Shape,
                "its cells begin at index {lowest}, which an append counts from the tensor's end; to keep their indices, resize the tensor and update its cells, or else state their shape"
            );
        }
    }
    tx.append(name, axis, source)
}

/// What to warn of when the `added` labels follow the `known` ones: a repeated label, or a broken order.
fn label_warning(stored: &Variable, known: &[Value], added: &[Value]) -> Option<&'static str> {
    let may_descend = known.len() > 1 || !stored.coding().is_date();
    let is_ordered = |labels: &[Value]| {
        labels.is_sorted_by(|a, b| a.is_below(*b)) || may_descend && labels.is_sorted_by(|a, b| b.is_below(*a))
    };
    let mut seen = HashSet::<Value>::from_iter(known.iter().copied());
    if !added.iter().all(|label| seen.insert(*label)) {
        return Some("repeats a label that it already has; an upsert or a region overwrites the steps that exist");
    }
    let have_order = added.iter().all(|label| !matches!(label, Value::Text(_)));
    let breaks_order = have_order && is_ordered(known) && !is_ordered(&[known, added].concat());
    breaks_order.then_some("is out of order now, since the new labels do not follow its last")
}

impl Join<'_> {
    /// The labels that a variable held, or a table had along `axis`, before the transaction's first attempt.
    fn labels_at_first(&self, name: &str, axis: usize) -> Result<Vec<Value>> {
        let Some(mut base) = self.tx.first_base().cloned() else { return Ok(Vec::new()) };
        let group = Group::named(&base, [name])?;
        Ok(match group.get(name) {
            Some(variable) if variable.dimensions.len() == 1 => {
                Labels::held_by(&mut base, variable, self.budget)?.values
            }
            Some(table) => Value::texts(&table_labels(&table.spec, axis).unwrap_or_default()),
            None => Vec::new(),
        })
    }

    /// The stored and the new labels along an axis, if the variable holds labels itself and they fit the memory budget.
    fn own_labels(&mut self, pair: &Pair<'_>, axis: usize) -> Result<Option<[Vec<Value>; 2]>> {
        let Pair { new, stored, .. } = pair;
        if let (Some(known), Some(added)) = (table_labels(&stored.spec, axis), table_labels(&new.variable.spec, axis)) {
            // pandas numbers the rows of every table from 0.
            let are_numbered = added.iter().zip(0..).all(|(label, number)| label.parse() == Ok(number));
            return Ok((!are_numbered).then(|| [&known, &added].map(|texts| Value::texts(texts))));
        }
        let is_bare_time = stored.spec.dims.is_empty() && stored.dimensions.len() == 1 && stored.coding().is_date();
        let len = stored.spec.shape[axis];
        let fits = self.budget.check(len + new.variable.spec.shape[axis]).is_ok();
        if !(stored.role == Role::Coordinate || is_bare_time) || new.is_deferred || !fits {
            return Ok(None);
        }
        Ok(Some([self.stored_labels(stored, 0..len)?, self.new_labels(new, stored)?]))
    }

    /// With `warns`, warns of labels that are repeated or out of order. In a transaction that repeats its work after a
    /// lost race, a label that the winner has added is a conflict.
    fn review_labels(&mut self, pair: &Pair<'_>, axis: usize, warns: bool) -> Result<()> {
        if !warns && !self.tx.is_repeat() {
            return Ok(());
        }
        let Some([known, added]) = self.own_labels(pair, axis)? else { return Ok(()) };
        let name = &pair.stored.name;
        if self.tx.is_repeat() {
            let at_first = HashSet::<Value>::from_iter(self.labels_at_first(name, axis)?);
            let added_by_winner = HashSet::<&Value>::from_iter(known.iter().filter(|label| !at_first.contains(*label)));
            if added.iter().any(|label| added_by_winner.contains(label)) {
                return Err(Error::Conflict(vec![Conflict::new(name, None, "both sides appended the same label")]));
            }
        }
        if warns && let Some(warning) = label_warning(&pair.stored, &known, &added) {
            self.outcome.warnings.push(format!("{name:?} {warning}"));
        }
        Ok(())
    }

    /// Appends `new` along `axes`, or creates it if the lake lacks it. `warns` asks for warnings about labels that are
    /// repeated or out of order.
    pub fn append_one(&mut self, new: &Arrival<'_>, axes: &[usize], warns: bool) -> Result<()> {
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
                        Mismatch,
                        "cells of shape {shape:?} cannot be appended along axis {} of shape {old:?}",
                        axes[0]
                    );
                }
                self.review_labels(&pair, axes[0], warns)?;
                self.put_box(&pair, &region, true)?;
            }
            None => append_cells(self.tx, new.name(), axes[0], new.cells.source())?,
        }
        self.append_table_labels(new, axes[0], old[axes[0]])
    }
}
