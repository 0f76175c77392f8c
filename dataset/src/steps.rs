//! Dropping the steps of a dimension, or sorting them by label, in all variables of that dimension alike.
//!
//! A *step* is one index along an axis, and a *run* is a range of adjacent steps. *Ragged rows* are stored as two
//! variables of one group: `lengths`, with one cell for each row, and `values`, with the values of all rows in a line.
//! A *matrix of pairs*, such as the distances between observations, has one dimension on two axes. A dimension's *home*
//! is the outermost group whose variables can have it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use ndlake_core::{Catalog, Index, Result, Selection, Transaction, fail, is_within};

use crate::along::Along;
use crate::cf::Value;
use crate::dimension::Dimension;
use crate::group::Group;
use crate::labels::{Labels, ValueBudget, runs};
use crate::path;
use crate::variable::Variable;

/// Which steps to drop. A label is a number, a text or a date, as the dimension's coordinate has them once decoded.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Steps {
    /// The steps that any of these indices selects.
    At(Vec<Index>),
    /// The steps at which the mask is true. The mask has one item for each step.
    Masked(Vec<bool>),
    /// The steps that have these labels.
    Labelled(Vec<String>),
    /// The steps whose label is lower than this one.
    Before(String),
    /// All steps but this many at the end.
    AllButLast(u64),
}

/// The variables of one dimension, whose steps move together.
#[derive(Default)]
struct Members<'a> {
    /// Each variable with its axis along the dimension. A matrix of pairs is listed twice.
    axes: Vec<(&'a Variable, usize)>,
    /// The `values` of ragged rows that lie along the dimension.
    ragged: Vec<&'a Variable>,
}

/// The `candidates` that have a dimension called `name`, by dimension: one name may have several coordinates.
fn members<'a>(
    group: &'a Group,
    candidates: impl Iterator<Item = &'a Variable>,
    name: &str,
) -> BTreeMap<Dimension, Members<'a>> {
    let mut found = BTreeMap::<Dimension, Members<'a>>::new();
    for variable in candidates {
        for axis in variable.axes_named(name) {
            found.entry(variable.dimensions[axis].clone()).or_default().axes.push((variable, axis));
        }
        if variable.is_ragged_along(name)
            && let Some(lengths) = group.get(&path::join(variable.group(), "lengths"))
            && let Some(rows) = lengths.dimensions.first()
        {
            found.entry(rows.clone()).or_default().ragged.push(variable);
        }
    }
    found
}

/// The runs of steps that no index selects, on an axis of length `len`. Some runs may be empty.
fn unselected(indices: &[Index], len: u64, budget: ValueBudget) -> Result<Vec<Range<u64>>> {
    let mut dropped = Vec::new();
    for index in indices {
        let selection = Selection::new(std::slice::from_ref(index), &[len])?;
        for (_, run) in selection.axes()[0].within(0..len) {
            if run.step.abs() == 1 {
                let low = run.start.min(run.at(run.count - 1));
                dropped.push(low..low + run.count);
            } else {
                budget.check(run.count)?;
                dropped.extend((0..run.count).map(|nth| run.at(nth)..run.at(nth) + 1));
            }
        }
    }
    dropped.push(len..len);
    dropped.sort_by_key(|run| run.start);

    let mut kept = Vec::with_capacity(dropped.len());
    let mut next = 0u64;
    for run in dropped {
        kept.push(next..run.start.max(next));
        next = run.end.max(next);
    }
    Ok(kept)
}

/// The runs that stay when `steps` are dropped by label. Steps beyond the last label stay.
fn kept_by_label(labels: &Labels, len: u64, steps: &Steps) -> Result<Vec<Range<u64>>> {
    let mut dropped = HashSet::new();
    match steps {
        Steps::Before(_) if labels.are_text() => fail!(Invalid, "its labels are text, which has no order here"),
        Steps::Before(text) => {
            let limit = labels.parse(text)?;
            dropped.extend(labels.values.iter().copied().filter(|label| label.is_below(limit)));
        }
        Steps::Labelled(texts) => {
            let known = HashSet::<&Value>::from_iter(&labels.values);
            for text in texts {
                let label = labels.find(text)?;
                if !known.contains(&label) {
                    fail!(Invalid, "it has no label {text:?}");
                }
                dropped.insert(label);
            }
        }
        _ => {}
    }

    let staying = (0..).zip(&labels.values).filter(|(_, label)| !dropped.contains(label));
    let mut kept = runs(staying.map(|(step, _)| step));
    kept.push(labels.values.len() as u64..len);
    Ok(kept)
}

/// The runs of the ragged `values` that belong to the runs of rows in `steps`.
fn values_of(tx: &mut Transaction, values: &Variable, steps: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
    let name = path::join(values.group(), "lengths");
    let spec = tx.spec(&name)?;
    let whole = ValueBudget::of(tx.lake()).whole(&spec.shape)?;
    let lengths = spec.dtype.to_i64s(&tx.read(&name, &whole)?);

    let rows_per_step = whole.volume() / spec.shape.first().map_or(1, |&rows| rows.max(1));
    let mut starts = vec![0u64];
    for step in lengths.chunks(rows_per_step.max(1) as usize) {
        starts.push(step.iter().fold(starts[starts.len() - 1], |end, &len| end.saturating_add(len as u64)));
    }
    let start = |step: u64| starts.get(step as usize).copied().unwrap_or(u64::MAX);
    Ok(steps.iter().map(|run| start(run.start)..start(run.end)).collect())
}

impl<'a> Members<'a> {
    /// The coordinate, or else the first variable, with its axis along the dimension.
    fn leader(&self) -> Result<(&'a Variable, usize)> {
        let is_coordinate =
            |(variable, axis): &&(&Variable, usize)| variable.dimensions[*axis].coordinate() == Some(variable.name());
        let ordinary = self.axes.iter().find(|(variable, _)| variable.spec.derived.is_none());
        match self.axes.iter().find(is_coordinate).or(ordinary).or(self.axes.first()) {
            Some(leader) => Ok(*leader),
            None => fail!(Invalid, "the values of ragged rows cannot move without their lengths; name their group"),
        }
    }

    /// Makes the dimension consist of these runs of its steps, in this order.
    fn keep(&self, tx: &mut Transaction, steps: &[Range<u64>]) -> Result<()> {
        let (leader, axis) = self.leader()?;
        let len = leader.spec.shape[axis];
        // A materialized view follows the others, if it is in step with them. Its next refresh mends one that is not.
        let follows =
            |(variable, _): &(&Variable, usize)| variable.spec.derived.is_some() && leader.spec.derived.is_none();
        let (views, others): (Vec<_>, Vec<_>) = self.axes.iter().copied().partition(follows);
        if let Some((other, axis)) = others.iter().find(|(variable, axis)| variable.spec.shape[*axis] != len) {
            fail!(Invalid, "{:?} has {} steps where the others have {len}", other.name, other.spec.shape[*axis]);
        }

        for values in &self.ragged {
            let steps = values_of(tx, values, steps)?;
            tx.keep_steps(&values.name, 0, &steps)?;
        }
        for (variable, axis) in others {
            tx.keep_steps(&variable.name, axis, steps)?;
        }
        for (view, axis) in views.into_iter().filter(|(view, axis)| view.spec.shape[*axis] == len) {
            tx.deriving(|tx| tx.keep_steps(&view.name, axis, steps))?;
        }
        Ok(())
    }

    fn drop(&self, tx: &mut Transaction, group: &Group, steps: &Steps) -> Result<()> {
        let (leader, axis) = self.leader()?;
        let len = leader.spec.shape[axis];
        let budget = ValueBudget::of(tx.lake());
        let kept = match steps {
            Steps::AllButLast(count) => Vec::from_iter(std::iter::once(len.saturating_sub(*count)..len)),
            Steps::At(indices) => unselected(indices, len, budget)?,
            Steps::Masked(mask) if mask.len() as u64 != len => {
                fail!(Invalid, "a mask of {} items does not fit the {len} steps of {:?}", mask.len(), leader.name)
            }
            Steps::Masked(mask) => runs((0..len).filter(|&step| !mask[step as usize])),
            _ => {
                let about = |error: ndlake_core::Error| error.about(format_args!("tensor {:?}", leader.name));
                let Some(labels) = Labels::of_axis(tx, group, leader, axis, budget).map_err(about)? else {
                    let name = leader.dimensions[axis].name();
                    fail!(Invalid, "{:?} has no coordinate {name:?}, so its steps have no labels", leader.name)
                };
                kept_by_label(&labels, len, steps).map_err(about)?
            }
        };
        self.keep(tx, &kept)
    }
}

/// The dimension name that a user means by `dim` in one variable: `dim` itself, or the name of the axis with that
/// number.
fn meant_in<'a>(variable: &'a Variable, dim: &'a str) -> &'a str {
    let numbered = dim.trim_start_matches('d').parse().ok().and_then(|axis: usize| variable.dimensions.get(axis));
    numbered.filter(|_| variable.axes_named(dim).is_empty()).map_or(dim, Dimension::name)
}

/// Drops steps of `dim` from a tensor, or from all tensors at or below a group that have that dimension.
pub fn drop_steps(tx: &mut Transaction, group: &str, dim: &str, steps: &Steps) -> Result<()> {
    let target = group.trim_matches('/');
    let mut tensors = tx.tensors_within(target)?;
    if let Some(spec) = tx.find(target)? {
        tensors.push((target.to_owned(), spec));
    }
    let inside = Group::of(tx, tensors)?;
    let dim = inside.get(target).map_or(dim, |variable| meant_in(variable, dim));
    let found = members(&inside, inside.variables().filter(|variable| is_within(&variable.name, target)), dim);
    if found.is_empty() {
        fail!(Invalid, "no tensor of {target:?} has the dimension {dim:?}");
    }

    // A coordinate from further up may also label variables outside the target, which would keep their steps.
    for (dimension, members) in &found {
        let (Some(home), Some(coordinate)) = (dimension.home(), dimension.coordinate()) else { continue };
        if is_within(home, target) {
            continue;
        }
        let around = Group::open(tx, home)?;
        if let Some(outside) = around.members(dimension).find(|variable| !is_within(&variable.name, target)) {
            let name = if is_within(coordinate, target) { &outside.name } else { &members.leader()?.0.name };
            fail!(
                Invalid,
                "{name:?} would be out of step with its coordinate {coordinate:?}; name the group that has both"
            );
        }
    }
    tx.as_one(|tx| found.values().try_for_each(|members| members.drop(tx, &inside, steps)))
}

/// A rolling window: keeps only the last `count` steps of `dim` in the named tensors, and in all tensors that share
/// their coordinate.
pub fn keep_last(tx: &mut Transaction, names: &[String], dim: &str, count: u64) -> Result<()> {
    let names = BTreeSet::from_iter(names);
    let mut specs = Vec::new();
    for &name in &names {
        if let Some(spec) = tx.find(name)? {
            specs.push((name, spec));
        }
    }
    let group = Group::around(tx, specs.iter().map(|(name, spec)| (&name[..], &spec.dims[..])))?;
    let named = Vec::from_iter(names.iter().filter_map(|name| group.get(name)));
    let along = Along::resolve(&named, dim, true);

    let mut found = BTreeMap::new();
    for variable in &named {
        for axis in along.axes(variable) {
            let dimension = &variable.dimensions[axis];
            if found.contains_key(dimension) {
                continue;
            }
            let is_concerned = |other: &&Variable| match dimension.coordinate() {
                Some(_) => true,
                None => {
                    names.contains(&other.name)
                        && (!along.axes(other).is_empty() || other.is_ragged_along(dimension.name()))
                }
            };
            let mut by_dimension = members(&group, group.variables().filter(is_concerned), dimension.name());
            found.extend(by_dimension.remove_entry(dimension));
        }
    }

    // The values of ragged rows move with their lengths.
    found.retain(|_, members| members.axes.iter().all(|(variable, _)| !along.is_ragged(variable)));
    tx.as_one(|tx| found.values().try_for_each(|members| members.drop(tx, &group, &Steps::AllButLast(count))))
}

/// The runs that put the steps in the order of their labels. The first `stored` labels say whether that order ascends
/// or descends.
fn in_order(labels: &[Value], stored: usize) -> Result<Vec<Range<u64>>> {
    if labels.iter().any(|label| label.number().is_none()) {
        fail!(Invalid, "only numbers and times, none of them missing, say where a step belongs");
    }
    let descends = stored > 1 && labels[1].is_below(labels[0]);
    let precedes = |a: &Value, b: &Value| if descends { b.is_below(*a) } else { a.is_below(*b) };
    if !labels[..stored].is_sorted_by(precedes) {
        fail!(
            Invalid,
            "its stored labels are not in order, so a new step has no place among them; drop the steps that repeat or are out of order"
        );
    }

    let mut order = Vec::from_iter(0..labels.len());
    order.sort_by(|&a, &b| precedes(&labels[b], &labels[a]).cmp(&precedes(&labels[a], &labels[b])));
    if !order.is_sorted_by(|&a, &b| precedes(&labels[a], &labels[b])) {
        fail!(Exists, "a new label is there already; an upsert or a region overwrites the steps that exist");
    }
    Ok(runs(order.into_iter().map(|step| step as u64)))
}

/// Moves the steps that were appended after the first `stored` ones to the places of their labels.
pub(crate) fn sort_in(tx: &mut Transaction, coordinate: &str, stored: u64) -> Result<()> {
    let spec = tx.spec(coordinate)?;
    let group = Group::around(tx, [(coordinate, &spec.dims[..])])?;
    let Some(variable) = group.get(coordinate) else { return Ok(()) };
    let budget = ValueBudget::of(tx.lake());
    let order = in_order(&Labels::held_by(tx, variable, budget)?.values, stored as usize)?;

    let dimension = &variable.dimensions[0];
    let by_dimension = members(&group, group.variables(), dimension.name());
    let Some(members) = by_dimension.get(dimension) else { return Ok(()) };
    members.keep(tx, &order)
}
