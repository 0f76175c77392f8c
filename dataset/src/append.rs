//! Appending variables to the stored ones along a dimension.

use std::collections::{HashMap, HashSet};

use ndlake_core::{Error, Result, Source, Transaction, fail};

use crate::groups::split;
use crate::joining::{Join, Joined, Pair, Placement, about};
use crate::values::Value;
use crate::variable::Variable;

/// [`Transaction::append`], unless the source lists cells that seem to be numbered for the whole tensor.
pub fn append_cells(tx: &mut Transaction, name: &str, axis: usize, source: Source<'_>) -> Result<()> {
    if let (Source::Sparse(cells), None) = (source, source.shape())
        && axis < cells.rank()
    {
        let mut lowest = u64::MAX;
        let searched = cells.stream(&mut |cells| {
            lowest = cells.iter().fold(lowest, |lowest, (point, _)| lowest.min(point[axis]));
            if lowest == 0 { Err(Error::Interrupted) } else { Ok(()) }
        });
        if lowest != 0 {
            searched?;
        }
        if !matches!(lowest, 0 | u64::MAX) {
            fail!(
                Invalid,
                "its cells begin at index {lowest}, which an append counts from the tensor's end; to keep their indices, resize the tensor and write with --update, or else give --shape"
            );
        }
    }
    tx.append(name, axis, source)
}

/// The dimension along which the values of ragged rows follow each other. It grows with that of the rows.
pub fn ragged_dimension(rows: &str) -> String {
    format!("{rows}_values")
}

/// The axis that has this name, or else this number.
pub(crate) fn axis_of(dims: &[String], rank: usize, dim: &str) -> Option<usize> {
    let rows = if dim == "0" { "d0" } else { dim };
    if dims.first() == Some(&ragged_dimension(rows)) {
        return Some(0);
    }
    dims.iter().position(|name| name == dim).or(dim.trim_start_matches('d').parse().ok().filter(|&axis| axis < rank))
}

fn warn_of_labels(join: &mut Join<'_>, pair: &Pair<'_>, added: &[u64]) -> Result<()> {
    // Beyond the budget there is no warning, since the append is sound without one.
    let (Ok(old), Ok(new)) = (join.whole(&pair.stored.shape), join.whole(added)) else { return Ok(()) };
    let (old, new, name) = (pair.stored_values(join.tx, &old)?, pair.new_values(&new)?, &pair.new.name);
    let (mut known, all) = (HashSet::<Value>::from_iter(old.iter().copied()), [&old[..], &new].concat());
    let is_ordered = |labels: &[Value]| {
        labels.is_sorted_by(|a, b| a.is_below(*b))
            || (old.len() > 1 || !pair.is_time()) && labels.is_sorted_by(|a, b| b.is_below(*a))
    };
    if !new.iter().all(|label| known.insert(*label)) {
        join.outcome
            .warnings
            .push(format!("{name:?} repeats a label that it already has; a region overwrites the steps that exist"));
    } else if is_ordered(&old) && !is_ordered(&all) {
        join.outcome
            .warnings
            .push(format!("{name:?} is out of order now, since the new labels do not follow its last"));
    }
    Ok(())
}

fn append_one(join: &mut Join<'_>, new: &Variable<'_>, dim: &str, warns: bool) -> Result<()> {
    let name = &new.name;
    if join.tx.find(name)?.is_none() {
        let (Some(shape), true) = (new.source.shape(), new.is_deferred) else {
            return join.tx.write(name, new.source, &new.options);
        };
        join.outcome.placements.push(Placement {
            name: name.clone(),
            order: (0..shape.len()).collect(),
            origin: vec![0; shape.len()],
        });
        return join.tx.create(name, new.source.dtype(), &shape, &new.options);
    }
    let pair = join.pair(new)?;
    let dims =
        if pair.stored.dims.is_empty() { new.options.dims.as_deref().unwrap_or_default() } else { &pair.stored.dims };
    match (axis_of(dims, new.source.rank(), dim), new.source, pair.shape()) {
        (None, ..) => join.check_repeated(&pair),
        (Some(axis), Source::Dense(_), Some(shape)) if shape.len() == pair.stored.shape.len() => {
            if warns
                && shape.len() == 1
                && !new.is_deferred
                && (dims == [split(name).1] || dims.is_empty() && pair.is_time())
            {
                warn_of_labels(join, &pair, &shape)?;
            }
            join.put(&pair, axis, pair.stored.shape[axis], shape[axis])
        }
        (Some(axis), source, _) => append_cells(join.tx, name, axis, source),
    }
}

/// Every variable of a group must have got the same steps. `lengths` has one variable and its length for each group.
fn check_lengths(tx: &Transaction, dim: &str, lengths: &HashMap<&str, (&str, u64)>) -> Result<()> {
    for name in tx.names()? {
        let Some((other, len)) = lengths.get(split(&name).0) else { continue };
        let spec = tx.spec(&name)?;
        if let Some(axis) = spec.dims.iter().position(|own| own == dim).filter(|&axis| spec.shape[axis] != *len) {
            fail!(
                Invalid,
                "{name:?} would have {} steps of {dim:?} and {other:?} {len}; what is appended must have the same variables along it as the lake",
                spec.shape[axis]
            );
        }
    }
    Ok(())
}

/// Appends the variables that have the dimension `dim`, given by name or number, and creates the new ones.
///
/// Axes are put in the stored order, and times in the stored units. The variables that lack `dim` must
/// equal the stored ones. With `is_dataset`, all variables of a group must end up equally long.
pub fn append(tx: &mut Transaction, variables: &[Variable<'_>], dim: &str, is_dataset: bool) -> Result<Joined> {
    append_with(tx, variables, dim, is_dataset, true)
}

/// `warns` is about labels that are repeated or out of order.
pub(crate) fn append_with(
    tx: &mut Transaction,
    variables: &[Variable<'_>],
    dim: &str,
    is_dataset: bool,
    warns: bool,
) -> Result<Joined> {
    let mut growing = Vec::new();
    for new in variables {
        let dims = new.options.dims.clone().or(tx.find(&new.name)?.map(|stored| stored.dims)).unwrap_or_default();
        growing.extend(axis_of(&dims, new.source.rank(), dim).map(|_| &new.name));
    }
    if growing.is_empty() {
        fail!(Invalid, "no variable has the dimension {dim:?}; to join files along a new one, stack them");
    }
    tx.as_one(|tx| {
        let mut join = Join::new(tx, variables)?;
        variables.iter().try_for_each(|new| append_one(&mut join, new, dim, warns).map_err(about(&new.name)))?;
        let mut lengths = HashMap::new();
        for name in growing.into_iter().filter(|_| is_dataset) {
            let spec = join.tx.spec(name)?;
            if let Some(axis) = spec.dims.iter().position(|own| own == dim) {
                lengths.entry(split(name).0).or_insert((&name[..], spec.shape[axis]));
            }
        }
        check_lengths(join.tx, dim, &lengths).map(|()| join.outcome)
    })
}
