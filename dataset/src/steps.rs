//! Dropping steps of a dimension and putting them in order, in all variables of a group alike.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use ndlake_core::{
    Attributes, DType, Index, Kind, Region, Result, Scalar, Selection, TensorSpec, Transaction, fail, is_within,
};

use crate::append::{append_with, axis_of, ragged_dimension};
use crate::groups::split;
use crate::joining::{Joined, about, check_room};
use crate::times::TimeCoding;
use crate::values::Value;
use crate::variable::Variable;

/// Which steps to drop. A label is a number, a text or a date, as the dimension's coordinate has them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Steps {
    /// Those that any of these indices selects.
    At(Vec<Index>),
    /// Those that have these labels.
    Labelled(Vec<String>),
    /// Those whose label is lower than this.
    Before(String),
    /// All but this many at the end.
    AllButLast(u64),
}

/// The variables that have a dimension, each with its axis, by the coordinate of the nearest group around them.
type Members = BTreeMap<Option<String>, Vec<(String, usize)>>;

/// The axis of a tensor that is `dim`, and the coordinate of the nearest group around it. `dim` may be a number
/// only if `is_named`, which says that the user has pointed at this very tensor.
fn member(tx: &Transaction, name: &str, dim: &str, is_named: bool) -> Result<Option<(usize, Option<String>)>> {
    let dims = tx.spec(name)?.dim_names();
    let is_ragged = dims.first() == Some(&ragged_dimension(dim));
    let axis =
        if is_named || is_ragged { axis_of(&dims, dims.len(), dim) } else { dims.iter().position(|own| own == dim) };
    let Some(axis) = axis else { return Ok(None) };
    let (mut around, mut coordinate, dim) = (name, None, if is_ragged { dim } else { &dims[axis] });
    while coordinate.is_none() && !around.is_empty() {
        around = split(around).0;
        let candidate = if around.is_empty() { dim.to_owned() } else { format!("{around}/{dim}") };
        coordinate = tx.find(&candidate)?.filter(|spec| spec.shape.len() == 1).map(|_| candidate);
    }
    Ok(Some((axis, coordinate)))
}

fn members(tx: &Transaction, group: &str, dim: &str) -> Result<Members> {
    let (group, mut found) = (group.trim_matches('/'), Members::new());
    for name in tx.names()?.into_iter().filter(|name| is_within(name, group)) {
        let Some((axis, coordinate)) = member(tx, &name, dim, name == group)? else { continue };
        if let Some(outside) = coordinate.as_ref().filter(|coordinate| !is_within(coordinate, group)) {
            fail!(
                Invalid,
                "{name:?} would be out of step with its coordinate {outside:?}; name the group that has both"
            );
        }
        found.entry(coordinate).or_default().push((name, axis));
    }
    if found.is_empty() {
        fail!(Invalid, "no tensor of {group:?} has the dimension {dim:?}");
    }
    Ok(found)
}

fn labels(tx: &mut Transaction, coordinate: &str) -> Result<(TensorSpec, Vec<Value>)> {
    let spec = tx.spec(coordinate)?;
    check_room(tx, spec.shape[0])?;
    let cells = tx.read(coordinate, &Region::whole(&spec.shape))?;
    let times = TimeCoding::of(spec.dtype, &spec.attributes).filter(TimeCoding::is_instant);
    let values = times.map_or_else(|| Ok(Value::all(spec.dtype, &cells)), |times| times.decode(&cells))?;
    Ok((spec, values))
}

fn parse_label(text: &str, coordinate: &TensorSpec) -> Result<Value> {
    let dtype = coordinate.dtype;
    let values = if TimeCoding::of(dtype, &coordinate.attributes).is_some_and(|times| times.is_instant()) {
        let mut attributes = Attributes::new();
        attributes.insert("units".into(), format!("seconds since {text}").into());
        attributes.extend(coordinate.attributes.get("calendar").map(|name| ("calendar".into(), name.clone())));
        TimeCoding::of(DType::Int32, &attributes).map(|since| since.decode(&[0; 4])).transpose()?
    } else if dtype.is_text() {
        Some(Value::all(dtype, &dtype.join_texts([text])?))
    } else {
        let number = text.trim().parse().map(Scalar::Int).or_else(|_| text.trim().parse().map(Scalar::Float)).ok();
        // The label 0.1 of a float32 coordinate is the float32 next to it.
        let mut cell = Vec::new();
        number.map(|number| match dtype.kind() == Kind::Float && dtype.encode(number, &mut cell).is_ok() {
            true => Value::all(dtype, &cell),
            false => vec![Value::of(number)],
        })
    };
    values
        .and_then(|values| values.first().copied())
        .map_or_else(|| fail!(Invalid, "cannot read {text:?} as one of its labels"), Ok)
}

fn runs(steps: impl Iterator<Item = usize>) -> Vec<Range<u64>> {
    let mut runs = Vec::<Range<u64>>::new();
    for step in steps.map(|step| step as u64) {
        match runs.last_mut().filter(|run| run.end == step) {
            Some(run) => run.end += 1,
            None => runs.push(step..step + 1),
        }
    }
    runs
}

/// The steps of an axis of this length that no index selects.
fn unselected(tx: &Transaction, indices: &[Index], len: u64) -> Result<Vec<Range<u64>>> {
    let mut dropped = Vec::new();
    for index in indices {
        let selection = Selection::new(std::slice::from_ref(index), &[len])?;
        for (_, run) in selection.axes()[0].within(0..len) {
            if run.step.abs() == 1 {
                let low = run.start.min(run.at(run.count - 1));
                dropped.push(low..low + run.count);
            } else {
                check_room(tx, run.count)?;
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

fn kept_by_label(tx: &mut Transaction, coordinate: &str, steps: &Steps) -> Result<Vec<Range<u64>>> {
    let ((spec, known), mut dropped) = (labels(tx, coordinate)?, HashSet::new());
    match steps {
        Steps::Before(_) if spec.dtype.is_text() => fail!(Invalid, "its labels are text, which has no order here"),
        Steps::Before(text) => {
            let limit = parse_label(text, &spec)?;
            dropped.extend(known.iter().copied().filter(|label| label.is_below(limit)));
        }
        Steps::Labelled(texts) => {
            let all = HashSet::<&Value>::from_iter(&known);
            for text in texts {
                match parse_label(text, &spec)? {
                    label if all.contains(&label) => dropped.insert(label),
                    _ => fail!(Invalid, "it has no label {text:?}"),
                };
            }
        }
        _ => {}
    }
    Ok(runs((0..known.len()).filter(|&step| !dropped.contains(&known[step]))))
}

/// The runs of the values of ragged rows that belong to these runs of the rows.
fn values_of(tx: &mut Transaction, name: &str, steps: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
    let lengths = format!("{}/lengths", split(name).0);
    let spec = tx.spec(&lengths)?;
    let whole = Region::whole(&spec.shape);
    check_room(tx, whole.volume())?;
    let (lengths, mut starts) = (spec.dtype.to_i64s(&tx.read(&lengths, &whole)?), vec![0u64]);
    for row in lengths.chunks((whole.volume() / spec.shape.first().map_or(1, |&rows| rows.max(1))).max(1) as usize) {
        starts.push(row.iter().fold(starts[starts.len() - 1], |end, &len| end.saturating_add(len as u64)));
    }
    let start = |step: u64| starts.get(step as usize).copied().unwrap_or(u64::MAX);
    Ok(steps.iter().map(|run| start(run.start)..start(run.end)).collect())
}

fn keep(tx: &mut Transaction, variables: &[(String, usize)], dim: &str, len: u64, steps: &[Range<u64>]) -> Result<()> {
    let mut moves = Vec::new();
    for (name, axis) in variables {
        let spec = tx.spec(name)?;
        if spec.dims.first() == Some(&ragged_dimension(dim)) {
            moves.push((name, *axis, values_of(tx, name, steps)?));
        } else if spec.shape[*axis] == len {
            moves.push((name, *axis, steps.to_vec()));
        } else {
            fail!(Invalid, "{name:?} has {} steps where the others have {len}", spec.shape[*axis]);
        }
    }
    moves.iter().try_for_each(|(name, axis, steps)| tx.keep_steps(name, *axis, steps))
}

fn drop_from(tx: &mut Transaction, members: Members, dim: &str, steps: &Steps) -> Result<()> {
    for (coordinate, variables) in members {
        let (name, axis) = coordinate.as_ref().map_or((&variables[0].0, variables[0].1), |name| (name, 0));
        let len = tx.spec(name)?.shape[axis];
        let kept = match (steps, &coordinate) {
            (Steps::AllButLast(count), _) => Vec::from_iter(std::iter::once(len.saturating_sub(*count)..len)),
            (Steps::At(indices), _) => unselected(tx, indices, len)?,
            (_, Some(coordinate)) => kept_by_label(tx, coordinate, steps).map_err(about(coordinate))?,
            (_, None) => fail!(Invalid, "{name:?} has no coordinate {dim:?}, so its steps have no labels"),
        };
        keep(tx, &variables, dim, len, &kept)?;
    }
    Ok(())
}

/// Drops steps of `dim` from a tensor, or from all tensors at or below a group that have that dimension.
pub fn drop_steps(tx: &mut Transaction, group: &str, dim: &str, steps: &Steps) -> Result<()> {
    tx.as_one(|tx| drop_from(tx, members(tx, group, dim)?, dim, steps))
}

/// A rolling window: drops all but the last steps of those of these tensors that have `dim`, and of all that
/// share their coordinate.
pub fn keep_last(tx: &mut Transaction, names: &[String], dim: &str, count: u64) -> Result<()> {
    let mut found = Members::new();
    for name in names {
        match member(tx, name, dim, dim.trim_start_matches('d').parse::<usize>().is_ok())? {
            Some((axis, None)) => found.entry(None).or_default().push((name.clone(), axis)),
            Some((_, Some(coordinate))) if !found.contains_key(&Some(coordinate.clone())) => {
                let (group, own) = split(&coordinate);
                found.extend(members(tx, group, own)?.remove_entry(&Some(coordinate.clone())));
            }
            _ => {}
        }
    }
    tx.as_one(|tx| drop_from(tx, found, dim, &Steps::AllButLast(count)))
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
        fail!(Invalid, "a new label is there already; a region overwrites the steps that exist");
    }
    Ok(runs(order.into_iter()))
}

/// [`append`](crate::append()), but each new step goes to the place that its label has among the stored ones.
pub fn insert(tx: &mut Transaction, variables: &[Variable<'_>], dim: &str) -> Result<Joined> {
    let mut coordinates = Vec::new();
    for new in variables.iter().filter(|new| split(&new.name).1 == dim && new.source.rank() == 1) {
        coordinates.push((&new.name, tx.find(&new.name)?.and_then(|spec| spec.shape.first().copied()).unwrap_or(0)));
    }
    if coordinates.is_empty() {
        fail!(Invalid, "the new data has no coordinate {dim:?}, to say where it belongs");
    }
    if variables.iter().any(|new| new.is_deferred) {
        fail!(Invalid, "inserted cells cannot be deferred; load them first");
    }
    tx.as_one(|tx| {
        let joined = append_with(tx, variables, dim, true, false)?;
        for (coordinate, stored) in coordinates {
            let (_, labels) = labels(tx, coordinate)?;
            let order = in_order(&labels, stored as usize).map_err(about(coordinate))?;
            let variables = members(tx, split(coordinate).0, dim)?.remove(&Some(coordinate.clone()));
            keep(tx, &variables.unwrap_or_default(), dim, labels.len() as u64, &order)?;
        }
        Ok(joined)
    })
}
