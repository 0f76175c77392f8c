//! Gives the labels of a key their steps: in a stored coordinate, which gains those that it lacks, or in a new one.

use std::sync::Arc;

use arrow::array::{Array as _, ArrayRef, BooleanArray, Int64Array, RecordBatch};
use ndlake_compute::as_written;
use ndlake_core::{Array, Error, Kind, Result, Selection, TensorSpec, Transaction, WriteOptions, fail, split_name};
use ndlake_dataset::Coding;
use ndlake_dataset::internal::{add_steps, find_steps};

use super::cells::{dtype_for, exactly, in_utc};

/// Where the labels of a key are.
pub(super) struct Placed {
    /// The columns `label`, in the frame's own type, and `step`.
    pub steps: RecordBatch,
    /// The steps that the coordinate has gained, ascending.
    pub new_steps: Vec<u64>,
    /// The variables that have grown with it, and in which nothing marks a cell as missing.
    pub unmarked: Vec<String>,
}

fn table_of(labels: &ArrayRef, steps: impl IntoIterator<Item = u64>) -> Result<RecordBatch> {
    let steps: ArrayRef = Arc::new(Int64Array::from_iter_values(steps.into_iter().map(|step| step as i64)));
    RecordBatch::try_from_iter_with_nullable([("label", labels.clone(), true), ("step", steps, true)])
        .map_err(Error::invalid)
}

/// Labels as the cells of a coordinate that is like `old`, if that holds them all exactly.
fn stored_like(old: &TensorSpec, labels: &ArrayRef) -> Option<Vec<u8>> {
    let coding = Coding::of(old);
    let cells = coding.cells_from_arrow(labels).ok()?;
    let read = as_written(&coding.to_arrow(cells.clone()).ok()?);
    (*exactly(&read, labels.data_type()).ok()? == **labels).then_some(cells)
}

/// Writes the coordinate `name` with these labels. It has the dtype and the attributes of `old` if those suit them.
pub(super) fn write_coordinate(
    tx: &mut Transaction,
    name: &str,
    labels: &ArrayRef,
    old: Option<&TensorSpec>,
) -> Result<Placed> {
    if tx.find(name)?.is_some() {
        fail!(
            Exists,
            "the tensor {name:?} stands where the labels would; rename the column, or write to another group"
        );
    }
    let values = in_utc(labels)?;
    let mut options = WriteOptions::default();
    let (dtype, cells) = match old.and_then(|old| Some((old, stored_like(old, &values)?))) {
        Some((old, cells)) => {
            options.attributes = Some(old.attributes.clone());
            (old.dtype, cells)
        }
        None => {
            let dtype = dtype_for(labels.data_type(), true)?;
            (dtype, dtype.cells_from_arrow(&values)?)
        }
    };
    options.dims = Some(vec![split_name(name).1.to_owned()]);
    let count = labels.len() as u64;
    tx.write(name, &Array::new(dtype, &[count], cells)?, &options)?;
    Ok(Placed { steps: table_of(labels, 0..count)?, new_steps: Vec::new(), unmarked: Vec::new() })
}

/// Labels in a type that the coordinate can be searched for.
fn comparable(name: &str, coding: &Coding, labels: &ArrayRef) -> Result<ArrayRef> {
    let own = coding.arrow_type();
    let given = labels.data_type();
    let is_alike = match given {
        _ if coding.is_date() => given.is_temporal() || own.is_string() && given.is_string(),
        _ => given.is_numeric() == own.is_numeric() && given.is_temporal() == own.is_temporal(),
    };
    if !is_alike {
        fail!(Mismatch, "the labels in {name:?} are {own}, and not {given}");
    }
    if own.is_integer() { exactly(labels, &own) } else { in_utc(labels) }
}

/// Whether the stored coordinate `name` has all of these labels.
pub(super) fn has_all(tx: &mut Transaction, name: &str, labels: &ArrayRef) -> Result<bool> {
    let Ok(wanted) = comparable(name, &Coding::of(&tx.spec(name)?), labels) else { return Ok(false) };
    Ok(find_steps(tx, name, &wanted)?.iter().all(Option::is_some))
}

/// Finds labels in the stored coordinate `name`, and first adds a step for each that it lacks.
pub(super) fn place(tx: &mut Transaction, name: &str, labels: &ArrayRef) -> Result<Placed> {
    let wanted = comparable(name, &Coding::of(&tx.spec(name)?), labels)?;
    let before = find_steps(tx, name, &wanted)?;
    let is_new = BooleanArray::from_iter(before.iter().map(|step| Some(step.is_none())));
    let mut unmarked = Vec::new();
    if is_new.true_count() > 0 {
        unmarked = add_steps(tx, name, 0, &arrow::compute::filter(&wanted, &is_new).map_err(Error::invalid)?)?;
    }

    let Some(steps) = find_steps(tx, name, &wanted)?.into_iter().collect::<Option<Vec<u64>>>() else {
        fail!(Mismatch, "the coordinate {name:?} cannot hold the new labels")
    };
    let mut new_steps = Vec::from_iter(is_new.values().set_indices().map(|label| steps[label]));
    new_steps.sort_unstable();
    Ok(Placed { steps: table_of(labels, steps)?, new_steps, unmarked })
}

/// Whether a coordinate has integer labels that are not its own indices, so that integers could mean either.
pub(super) fn is_ambiguous(tx: &mut Transaction, name: &str) -> Result<bool> {
    let spec = tx.spec(name)?;
    if !Coding::of(&spec).arrow_type().is_integer() || spec.dtype.kind() == Kind::Time {
        return Ok(false);
    }
    let labels = spec.dtype.to_i64s(&tx.read_selection(name, &Selection::all(&spec.shape))?);
    Ok(!labels.iter().copied().eq(0..labels.len() as i64))
}
