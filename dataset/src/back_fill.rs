//! Changing cells that a dataset has: by their labels, by their place, or by adding to them.

use ndlake_core::{Region, Result, Source, Transaction, fail};

use crate::append::ragged_dimension;
use crate::groups::split;
use crate::joining::{Join, Joined, about};
use crate::variable::Variable;

/// The first of the stored steps that have the labels of `coordinate`, and their number.
fn find_steps(join: &mut Join<'_>, coordinate: &Variable<'_>) -> Result<(u64, u64)> {
    let pair = join.pair(coordinate)?;
    let (stored, shape) = (join.whole(&pair.stored.shape)?, pair.shape().unwrap_or_default());
    let (known, labels) = (pair.stored_values(join.tx, &stored)?, pair.new_values(&join.whole(&shape)?)?);
    let starts: Vec<usize> = (0..known.len()).filter(|&start| known[start..].starts_with(&labels)).collect();
    match starts[..] {
        [start] => Ok((start as u64, labels.len() as u64)),
        _ => fail!(
            Invalid,
            "the new labels must be one run of the stored ones, and occur {} times; a new step is appended",
            starts.len()
        ),
    }
}

fn check_stored(tx: &Transaction, variables: &[Variable<'_>]) -> Result<()> {
    for Variable { name, .. } in variables {
        if tx.find(name)?.is_none() {
            fail!(Invalid, "the lake has no variable {name:?} to overwrite");
        }
    }
    Ok(())
}

/// Overwrites the steps of `dim` that have the labels of the coordinate among `variables`.
///
/// The rules of [`append`](crate::append()) apply, but no variable is created, and any may be left out.
pub fn back_fill(tx: &mut Transaction, variables: &[Variable<'_>], dim: &str) -> Result<Joined> {
    let is_coordinate = |new: &&Variable<'_>| split(&new.name).1 == dim && new.source.rank() == 1;
    if !variables.iter().any(|new| is_coordinate(&new)) {
        fail!(Invalid, "the new data has no coordinate {dim:?}, to say where it belongs");
    }
    check_stored(tx, variables)?;
    tx.as_one(|tx| {
        let (mut join, mut steps) = (Join::new(tx, variables)?, Vec::new());
        for coordinate in variables.iter().filter(is_coordinate) {
            steps.push((
                coordinate.name.trim_end_matches(dim),
                find_steps(&mut join, coordinate).map_err(about(&coordinate.name))?,
            ));
        }
        for new in variables.iter().filter(|new| !is_coordinate(new)) {
            // The coordinate of the nearest group around it, or else any.
            let nearest =
                steps.iter().filter(|(group, _)| new.name.starts_with(group)).max_by_key(|(group, _)| group.len());
            let (_, (start, count)) = *nearest.unwrap_or(&steps[0]);
            join.pair(new)
                .and_then(|pair| match pair.stored.dims.iter().position(|own| own == dim) {
                    Some(axis) => join.put(&pair, axis, start, count),
                    None if pair.stored.dims.first() == Some(&ragged_dimension(dim)) => {
                        fail!(Invalid, "ragged rows cannot be overwritten; drop their steps, and insert them")
                    }
                    None => join.check_repeated(&pair),
                })
                .map_err(about(&new.name))?;
        }
        Ok(join.outcome)
    })
}

fn overwrite_one(join: &mut Join<'_>, new: &Variable<'_>, starts: &[(String, u64)]) -> Result<()> {
    let pair = join.pair(new)?;
    let (shape, dims) = (&pair.stored.shape, pair.stored.dim_names());
    let starts_here =
        Vec::from_iter(dims.iter().map(|dim| starts.iter().find(|start| start.0 == *dim).map(|start| start.1)));
    if !starts.is_empty() && starts_here.iter().all(Option::is_none) {
        return join.check_repeated(&pair);
    }
    let origin = starts_here.iter().map(|start| start.unwrap_or(0)).collect();
    let region = Region { origin, extent: pair.shape().unwrap_or_else(|| shape.clone()) };
    let fits =
        |axis: usize| region.end(axis) == shape[axis] || starts_here[axis].is_some() && region.end(axis) < shape[axis];
    if region.extent.len() != shape.len() || !(0..shape.len()).all(fits) {
        fail!(Invalid, "cells of shape {:?} at {:?} do not fit its shape {shape:?}", region.extent, region.origin);
    }
    join.put_box(&pair, &region, false)
}

/// Overwrites the box that begins at `starts` in their dimensions, and is whole in all others.
///
/// The rules of [`back_fill`] apply.
pub fn overwrite(tx: &mut Transaction, variables: &[Variable<'_>], starts: &[(String, u64)]) -> Result<Joined> {
    check_stored(tx, variables)?;
    tx.as_one(|tx| {
        let mut join = Join::new(tx, variables)?;
        variables.iter().try_for_each(|new| overwrite_one(&mut join, new, starts).map_err(about(&new.name)))?;
        Ok(join.outcome)
    })
}

/// Adds the sparse variables to the stored ones, and creates the new ones. The others, such as their labels,
/// must equal the stored ones.
pub fn add(tx: &mut Transaction, variables: &[Variable<'_>]) -> Result<()> {
    tx.as_one(|tx| {
        let mut join = Join::new(tx, variables)?;
        for new in variables {
            if join.tx.find(&new.name)?.is_none() {
                join.tx.write(&new.name, new.source, &new.options)?;
                continue;
            }
            let pair = join.pair(new).map_err(about(&new.name))?;
            if matches!(new.source, Source::Sparse(_)) || pair.stored.layout.is_sparse() {
                join.add(&pair)?;
            } else {
                join.check_repeated(&pair).map_err(about(&new.name))?;
            }
        }
        Ok(())
    })
}
