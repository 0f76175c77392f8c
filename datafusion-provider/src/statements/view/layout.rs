//! The steps of an axis of stored tensors, how they correspond to those of a result, and moving them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::datatypes::{DataType, Int64Type};
use ndlake_compute::{Dense, StepMap, Steps};
use ndlake_core::{Catalog, TensorSpec, Transaction, split_name};
use ndlake_dataset::Dimension;

use super::super::axes::exact_integers;
use super::super::coordinates::Coordinate;
use crate::error::LakeResult;

/// The steps that an axis has in the lake.
pub(super) enum Stored {
    Labelled(Box<Coordinate>),
    Indices { len: u64 },
}

/// The value of an array's key at each step of one axis.
pub(super) fn keys_of(array: &Dense, axis: usize) -> ArrayRef {
    match array.dims[axis].steps {
        Steps::Labels(ref labels) => labels.clone(),
        Steps::From(first) => Arc::new(Int64Array::from_iter_values(first..first + array.shape()[axis] as i64)),
    }
}

/// Maps the steps below `len` to those `by` further on, as far as those are below `other_len`.
fn shifted(len: u64, by: i64, other_len: u64) -> StepMap {
    let end = (i128::from(other_len) - i128::from(by)).clamp(0, len.into()) as u64;
    StepMap::shifted(by.min(0).unsigned_abs().min(end)..end, by)
}

impl Stored {
    /// One axis of the tensor `name`; `None` if it should be labelled, and no coordinate fits it.
    pub fn of(
        catalog: &mut dyn Catalog,
        name: &str,
        spec: &TensorSpec,
        axis: usize,
        is_labelled: bool,
    ) -> LakeResult<Option<Stored>> {
        let len = spec.shape[axis];
        if !is_labelled {
            return Ok(Some(Stored::Indices { len }));
        }
        let dimension = Dimension::find(catalog, split_name(name).0, &spec.dims[axis])?;
        let coordinate = dimension.coordinate().map(|name| Coordinate::read(catalog, name)).transpose()?;
        Ok(coordinate.filter(|coordinate| coordinate.step_count() == len).map(Box::new).map(Stored::Labelled))
    }

    pub fn len(&self) -> u64 {
        match self {
            Stored::Labelled(coordinate) => coordinate.step_count(),
            Stored::Indices { len } => *len,
        }
    }

    /// For each of these steps, the one of an array's axis that has the same label, or an index that is higher by `dropped`.
    pub fn steps_in(&self, array: &Dense, axis: usize, dropped: i64) -> LakeResult<StepMap> {
        match (self, &array.dims[axis].steps) {
            (Stored::Labelled(coordinate), _) => {
                StepMap::by_labels(&coordinate.labels, &coordinate.normalized(&keys_of(array, axis))?)
            }
            (&Stored::Indices { len }, Steps::From(first)) => Ok(shifted(len, dropped - first, array.shape()[axis])),
            (&Stored::Indices { len }, Steps::Labels(indices)) => {
                let indices = exact_integers(indices, &DataType::Int64)?;
                let steps: HashMap<i64, u64> =
                    indices.as_primitive::<Int64Type>().values().iter().copied().zip(0..).collect();
                Ok(StepMap::listed((0..len as i64).map(|index| steps.get(&(index + dropped)).copied())))
            }
        }
    }

    /// Like [`Stored::steps_in`], for the steps that the axis had before.
    pub fn steps_among(&self, old: &Stored, dropped: i64) -> LakeResult<StepMap> {
        match (self, old) {
            (Stored::Labelled(own), Stored::Labelled(old)) => match own.normalized(&old.labels) {
                Ok(labels) => StepMap::by_labels(&own.labels, &labels),
                Err(_) => Ok(StepMap::default()),
            },
            (&Stored::Indices { len }, &Stored::Indices { len: old_len }) => Ok(shifted(len, dropped, old_len)),
            _ => Ok(StepMap::default()),
        }
    }
}

/// Gives an axis of a tensor `len` steps. Each has the cells of the present step that `steps` maps it to, or is blank.
pub(super) fn move_steps(tx: &mut Transaction, name: &str, axis: usize, steps: &StepMap, len: u64) -> LakeResult<()> {
    let mut shape = tx.spec(name)?.shape;
    let old_len = shape[axis];
    let mut blank = old_len;
    let mut new_blanks = |count: u64| {
        blank += count;
        blank - count..blank
    };

    let mut order = Vec::<Range<u64>>::new();
    let mut next = 0;
    for (run, by) in steps.runs() {
        order.push(new_blanks(run.start - next));
        order.push(run.start.wrapping_add_signed(by)..run.end.wrapping_add_signed(by));
        next = run.end;
    }
    order.push(new_blanks(len - next));

    if blank > old_len {
        shape[axis] = blank;
        tx.resize(name, &shape)?;
    }
    tx.keep_steps(name, axis, &order)
}
