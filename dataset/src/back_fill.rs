//! Back-filling: new steps replace the stored ones that have their labels.

use ndlake_core::{Result, Transaction, fail};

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

/// Overwrites the steps of `dim` that have the labels of the coordinate among `variables`.
///
/// The rules of [`append`](crate::append()) apply, but no variable is created, and any may be left out.
pub fn back_fill(tx: &mut Transaction, variables: &[Variable<'_>], dim: &str) -> Result<Joined> {
    let is_coordinate = |new: &&Variable<'_>| split(&new.name).1 == dim && new.source.rank() == 1;
    if !variables.iter().any(|new| is_coordinate(&new)) {
        fail!(Invalid, "the new data has no coordinate {dim:?}, to say where it belongs");
    }
    for Variable { name, .. } in variables {
        if tx.find(name)?.is_none() {
            fail!(Invalid, "the lake has no variable {name:?} to overwrite");
        }
    }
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
                    None => join.check_repeated(&pair),
                })
                .map_err(about(&new.name))?;
        }
        Ok(join.outcome)
    })
}
