//! Refreshes a view that has a row for some of the set cells of a sparse tensor, by listing the changed boxes anew.

use ndlake_compute::apart;
use ndlake_core::{Selection, Transaction};

use super::super::axes::Key;
use super::super::cells::{Packing, RowCells};
use super::super::outcome::Outcome;
use super::job::{Computable, Job};
use super::layout::{Stored, move_steps};
use crate::error::LakeResult;

/// Returns the number of rows that were written; `None`, having changed nothing, if the view must be written whole.
/// `stored` are the axes of its tensors, which have the cells of the last refresh.
pub(super) fn patch(tx: &mut Transaction, job: &Job, new: &Computable, stored: &[Stored]) -> LakeResult<Option<u64>> {
    let result = &job.result;
    let rank = result.rank();
    let Some(old) = job.earlier.as_ref().map(|earlier| &earlier.cube).filter(|old| old.is_sparse) else {
        return Ok(None);
    };
    let shape = new.cube.values[0].shape();
    let mut dtypes = Vec::new();
    for (name, field) in job.tensors.iter().zip(&result.fields[rank..]) {
        // The dtype of a whole write depends on whether any value is NULL.
        let dtype = tx.spec(name)?.dtype;
        if dtype.arrow_type() != *field.data_type() || field.is_nullable() && !field.data_type().is_floating() {
            return Ok(None);
        }
        dtypes.push(dtype);
    }

    let steps_of =
        |axis: usize| Stored::Indices { len: shape[axis] }.steps_among(&stored[axis], job.steps_dropped(axis));
    let maps = (0..rank).map(steps_of).collect::<LakeResult<Vec<_>>>()?;
    let mut patches = Vec::new();
    for ((name, values), old_values) in job.tensors.iter().zip(&new.cube.values).zip(&old.values) {
        for (axis, steps) in maps.iter().enumerate() {
            move_steps(tx, name, axis, steps, shape[axis])?;
        }
        patches.extend(values.changes(old_values, &maps)?);
    }

    let keys = Vec::from_iter((0..rank).map(|_| Key::indices()));
    let axes = Vec::from_iter(0..rank);
    let mut count = 0;
    for patch in apart(patches, shape) {
        let outcome = Outcome::of_scan(&new.scan.clone().within(&patch.selection()), rank, &job.context())?;
        for (value, (name, &dtype)) in job.tensors.iter().zip(&dtypes).enumerate() {
            for region in patch.regions() {
                tx.clear(name, &Selection::of_region(&region))?;
            }
            let rows = RowCells { outcome: &outcome, keys: &keys, axes: &axes, value, packing: Packing::Plain(dtype) };
            let cells = rows.cell_list(tx);
            tx.set_cells(name, &cells)?;
            count += outcome.count;
        }
    }
    Ok(Some(count))
}
