//! Dropping steps of a dimension and putting them in order, in all of its variables alike.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use ndlake_core::{Catalog, Index, Result, Selection, Transaction, fail, is_within};

use crate::along::Along;
use crate::cf::Value;
use crate::dimension::Dimension;
use crate::group::Group;
use crate::labels::{Labels, Room, runs};
use crate::path;
use crate::variable::Variable;

/// Which steps to drop. A label is a number, a text or a date, as the dimension's coordinate has them once decoded.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Steps {
    /// Those that any of these indices selects.
    At(Vec<Index>),
    /// Those for which this has `true`. It has one item for each step.
    Masked(Vec<bool>),
    /// Those that have these labels.
    Labelled(Vec<String>),
    /// Those whose label is lower than this.
    Before(String),
    /// All but this many at the end.
    AllButLast(u64),
}

/// The variables that move together.
#[derive(Default)]
struct Members<'a> {
    /// Each with an axis. A matrix of pairs stands here twice.
    axes: Vec<(&'a Variable, usize)>,
    /// The values of ragged rows.
    ragged: Vec<&'a Variable>,
}

/// The variables among `candidates` that have a dimension of this name, by their coordinate.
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

/// The steps of an axis of this length that no index selects.
fn unselected(indices: &[Index], len: u64, room: Room) -> Result<Vec<Range<u64>>> {
    let mut dropped = Vec::new();
    for index in indices {
        let selection = Selection::new(std::slice::from_ref(index), &[len])?;
        for (_, run) in selection.axes()[0].within(0..len) {
            if run.step.abs() == 1 {
                let low = run.start.min(run.at(run.count - 1));
                dropped.push(low..low + run.count);
            } else {
                room.check(run.count)?;
                dropped.extend((0..run.count).map(|nth| run.at(nth)..run.at(nth) + 1));
            }
        }
    }
    dropped.push(len..len);
    dropped.sort_by_key(|run| run.start);
    let mut next = 0;
    let gap = |run: Range<u64>| {
        let start = next;
        next = run.end.max(start);
        start..run.start.max(start)
    };
    Ok(dropped.into_iter().map(gap).collect())
}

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
                match labels.find(text)? {
                    label if known.contains(&label) => dropped.insert(label),
                    _ => fail!(Invalid, "it has no label {text:?}"),
                };
            }
        }
        _ => {}
    }
    let mut kept = runs((0..).zip(&labels.values).filter(|(_, label)| !dropped.contains(label)).map(|(step, _)| step));
    kept.push(labels.values.len() as u64..len);
    Ok(kept)
}

/// The runs of the values of ragged rows that belong to these runs of the rows.
fn values_of(tx: &mut Transaction, values: &Variable, steps: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
    let name = path::join(values.group(), "lengths");
    let spec = tx.spec(&name)?;
    let whole = Room::of(tx.lake()).whole(&spec.shape)?;
    let lengths = spec.dtype.to_i64s(&tx.read(&name, &whole)?);
    let in_a_step = whole.volume() / spec.shape.first().map_or(1, |&rows| rows.max(1));
    let mut starts = vec![0u64];
    for step in lengths.chunks(in_a_step.max(1) as usize) {
        starts.push(step.iter().fold(starts[starts.len() - 1], |end, &len| end.saturating_add(len as u64)));
    }
    let start = |step: u64| starts.get(step as usize).copied().unwrap_or(u64::MAX);
    Ok(steps.iter().map(|run| start(run.start)..start(run.end)).collect())
}

impl<'a> Members<'a> {
    /// The coordinate, or else the first variable, with its axis.
    fn leader(&self) -> Result<(&'a Variable, usize)> {
        let is_coordinate =
            |(variable, axis): &&(&Variable, usize)| variable.dimensions[*axis].coordinate() == Some(variable.name());
        match self.axes.iter().find(is_coordinate).or(self.axes.first()) {
            Some(leader) => Ok(*leader),
            None => fail!(Invalid, "the values of ragged rows cannot move without their lengths; name their group"),
        }
    }

    fn keep(&self, tx: &mut Transaction, steps: &[Range<u64>]) -> Result<()> {
        let (leader, axis) = self.leader()?;
        let len = leader.spec.shape[axis];
        if let Some((other, axis)) = self.axes.iter().find(|(variable, axis)| variable.spec.shape[*axis] != len) {
            fail!(Invalid, "{:?} has {} steps where the others have {len}", other.name, other.spec.shape[*axis]);
        }
        for values in &self.ragged {
            let steps = values_of(tx, values, steps)?;
            tx.keep_steps(&values.name, 0, &steps)?;
        }
        self.axes.iter().try_for_each(|(variable, axis)| tx.keep_steps(&variable.name, *axis, steps))
    }

    fn drop(&self, tx: &mut Transaction, group: &Group, steps: &Steps) -> Result<()> {
        let (leader, axis) = self.leader()?;
        let len = leader.spec.shape[axis];
        let room = Room::of(tx.lake());
        let kept = match steps {
            Steps::AllButLast(count) => Vec::from_iter(std::iter::once(len.saturating_sub(*count)..len)),
            Steps::At(indices) => unselected(indices, len, room)?,
            Steps::Masked(mask) if mask.len() as u64 != len => {
                fail!(Invalid, "a mask of {} items does not fit the {len} steps of {:?}", mask.len(), leader.name)
            }
            Steps::Masked(mask) => runs((0..len).filter(|&step| !mask[step as usize])),
            _ => {
                let about = |error: ndlake_core::Error| error.about(format_args!("tensor {:?}", leader.name));
                let Some(labels) = Labels::of_axis(tx, group, (leader, axis), room).map_err(about)? else {
                    let name = leader.dimensions[axis].name();
                    fail!(Invalid, "{:?} has no coordinate {name:?}, so its steps have no labels", leader.name)
                };
                kept_by_label(&labels, len, steps).map_err(about)?
            }
        };
        self.keep(tx, &kept)
    }
}

/// The name of the dimension that a user means by `dim` in one variable: `dim` itself, or that of the axis with this number.
fn meant_in<'a>(variable: &'a Variable, dim: &'a str) -> &'a str {
    let numbered = dim.trim_start_matches('d').parse().ok().and_then(|axis: usize| variable.dimensions.get(axis));
    numbered.filter(|_| variable.axes_named(dim).is_empty()).map_or(dim, Dimension::name)
}

/// Drops steps of `dim` from a tensor, or from all tensors at or below a group that have that dimension.
pub fn drop_steps(tx: &mut Transaction, group: &str, dim: &str, steps: &Steps) -> Result<()> {
    let target = group.trim_matches('/');
    let mut tensors = tx.tensors_within(target)?;
    tensors.extend(tx.find(target)?.map(|spec| (target.to_owned(), spec)));
    let inside = Group::of(tx, tensors)?;
    let dim = inside.get(target).map_or(dim, |variable| meant_in(variable, dim));
    let found = members(&inside, inside.variables().filter(|variable| is_within(&variable.name, target)), dim);
    if found.is_empty() {
        fail!(Invalid, "no tensor of {target:?} has the dimension {dim:?}");
    }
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

/// A rolling window: drops all but the last steps of those of these tensors that have `dim`, and of all that
/// share their coordinate.
pub fn keep_last(tx: &mut Transaction, names: &[String], dim: &str, count: u64) -> Result<()> {
    let names = BTreeSet::from_iter(names);
    let mut specs = Vec::new();
    for &name in &names {
        specs.extend(tx.find(name)?.map(|spec| (name, spec)));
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
            found.extend(
                members(&group, group.variables().filter(is_concerned), dimension.name()).remove_entry(dimension),
            );
        }
    }
    // The values of ragged rows move with their lengths.
    found.retain(|_, members| members.axes.iter().all(|(variable, _)| !along.is_ragged(variable)));
    tx.as_one(|tx| found.values().try_for_each(|members| members.drop(tx, &group, &Steps::AllButLast(count))))
}

/// The steps in the order of their labels, of which the first `stored` say which way that goes.
fn in_order(labels: &[Value], stored: usize) -> Result<Vec<Range<u64>>> {
    if labels.iter().any(|label| label.number().is_none()) {
        fail!(Invalid, "only numbers and times, none of them missing, say where a step belongs");
    }
    let descends = stored > 1 && labels[1].is_below(labels[0]);
    let precedes = |a: &Value, b: &Value| if descends { b.is_below(*a) } else { a.is_below(*b) };
    if !labels[..stored].is_sorted_by(precedes) {
        fail!(Invalid, "its stored labels are not in order, so a new step has no place among them");
    }
    let mut order = Vec::from_iter(0..labels.len());
    order.sort_by(|&a, &b| precedes(&labels[b], &labels[a]).cmp(&precedes(&labels[a], &labels[b])));
    if !order.is_sorted_by(|&a, &b| precedes(&labels[a], &labels[b])) {
        fail!(Invalid, "a new label is there already; an upsert or a region overwrites the steps that exist");
    }
    Ok(runs(order.into_iter().map(|step| step as u64)))
}

/// Moves the steps that were appended after the first `stored` ones to the places of their labels.
pub(crate) fn sort_in(tx: &mut Transaction, coordinate: &str, stored: u64) -> Result<()> {
    let spec = tx.spec(coordinate)?;
    let group = Group::around(tx, [(coordinate, &spec.dims[..])])?;
    let Some(variable) = group.get(coordinate) else { return Ok(()) };
    let room = Room::of(tx.lake());
    let order = in_order(&Labels::held_by(tx, variable, room)?.values, stored as usize)?;
    let dimension = &variable.dimensions[0];
    members(&group, group.variables(), dimension.name())
        .get(dimension)
        .map_or(Ok(()), |members| members.keep(tx, &order))
}
