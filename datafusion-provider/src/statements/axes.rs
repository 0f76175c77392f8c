//! Maps the values of a result's key columns to steps along axes.
//!
//! A *key* column says where along one axis a row goes, by index or by label. A *step* is a position along that axis. A
//! [`Key`] first surveys its column, is then told where its values go, and can then give the step of any row.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, new_empty_array};
use arrow::datatypes::{DataType, Int64Type};
use ndlake_compute::{Dense, KeyTable, Steps, converted};
use ndlake_core::{Region, fail};
use parking_lot::Mutex;

use super::outcome::Outcome;
use crate::error::LakeResult;

const MAX_LABELS: usize = 1 << 24;

/// The values in an integer type, which must hold them exactly.
pub(super) fn exact_integers(values: &ArrayRef, to: &DataType) -> LakeResult<ArrayRef> {
    let integers = converted(values, to)?;
    let may_have_fraction = values.data_type().is_numeric() && !values.data_type().is_integer();
    if may_have_fraction && *converted(&integers, values.data_type())? != *ndlake_compute::canonical(values) {
        fail!(Query, "it takes whole numbers, and one has a fraction");
    }
    Ok(integers)
}

fn indices(keys: &ArrayRef) -> LakeResult<Int64Array> {
    Ok(exact_integers(keys, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// What the values of one key column stand for.
pub(crate) enum Key {
    /// Indices that lie in `span`. The index `first` goes to step 0.
    Indices { span: Range<i64>, first: i64 },
    /// Labels. `steps` has the step of each, in the order of `seen`.
    Labels { seen: Mutex<KeyTable>, steps: Vec<i64> },
}

impl Key {
    pub fn indices() -> Key {
        Key::Indices { span: 0..0, first: 0 }
    }

    pub fn labels() -> Key {
        Key::Labels { seen: Mutex::default(), steps: Vec::new() }
    }

    /// Notes some values of the key's column.
    pub fn add(&mut self, keys: &ArrayRef) -> LakeResult<()> {
        if keys.logical_null_count() > 0 {
            fail!(Query, "a row has NULL there; leave it out with IS NOT NULL");
        }
        match self {
            Key::Indices { span, .. } => {
                let indices = indices(keys)?;
                if let Some((least, most)) = arrow::compute::min(&indices).zip(arrow::compute::max(&indices)) {
                    let end = most.saturating_add(1);
                    *span = if span.is_empty() { least..end } else { span.start.min(least)..span.end.max(end) };
                }
            }
            Key::Labels { seen, .. } => {
                seen.get_mut().number(std::slice::from_ref(keys), keys.len(), None)?;
                if seen.get_mut().len() > MAX_LABELS {
                    fail!(Limit, "it has more than {MAX_LABELS} labels");
                }
            }
        }
        Ok(())
    }

    /// Tells each key which values its column has. `names` are the columns' names, for errors.
    pub fn survey(keys: &mut [Key], outcome: &Outcome, names: &[String]) -> LakeResult<()> {
        let are_labels = Vec::from_iter(keys.iter().map(|key| matches!(key, Key::Labels { .. })));
        let add = |column: usize, values: &ArrayRef| {
            keys[column].add(values).map_err(|error| error.about(format_args!("the dimension {:?}", names[column])))
        };
        outcome.keys(|column| are_labels[column], add)
    }

    /// The distinct labels that the survey has found; `None` for indices.
    pub fn distinct_labels(&self, data_type: &DataType) -> LakeResult<Option<ArrayRef>> {
        let Key::Labels { seen, .. } = self else { return Ok(None) };
        Ok(Some(seen.lock().keys()?.pop().unwrap_or_else(|| new_empty_array(data_type))))
    }

    /// Sets the step of each label, in the order of [`Key::distinct_labels`].
    pub fn set_steps(&mut self, places: impl IntoIterator<Item = i64>) {
        if let Key::Labels { steps, .. } = self {
            *steps = places.into_iter().collect();
        }
    }

    /// The step of each of these values of the column.
    pub fn steps(&self, keys: &ArrayRef) -> LakeResult<Int64Array> {
        match self {
            Key::Indices { first: 0, .. } => indices(keys),
            Key::Indices { first, .. } => Ok(indices(keys)?.unary(|index| index.wrapping_sub(*first))),
            Key::Labels { seen, steps } => {
                let numbers = seen.lock().number(std::slice::from_ref(keys), keys.len(), None)?;
                Ok(numbers.into_iter().map(|number| steps.get(number).copied()).collect())
            }
        }
    }

    /// The step at which an axis of an array starts, if its other steps follow one by one.
    fn first_of_run(&self, given: &Steps, len: u64) -> Option<u64> {
        let keys: ArrayRef = match (given, self) {
            (Steps::From(from), Key::Indices { first, .. }) => return from.checked_sub(*first)?.try_into().ok(),
            (Steps::From(from), _) => Arc::new(Int64Array::from_iter_values(*from..from + len as i64)),
            (Steps::Labels(labels), _) => labels.clone(),
        };
        let steps = self.steps(&keys).ok()?;
        let first = *steps.values().first()?;
        let is_run = steps.iter().eq((first..).take(steps.len()).map(Some));
        if is_run { first.try_into().ok() } else { None }
    }

    /// The box that an array fills, if its steps are in order and without gaps.
    pub fn region_of(keys: &[Key], array: &Dense) -> Option<Region> {
        let firsts =
            keys.iter().zip(&array.dims).zip(array.shape()).map(|((key, dim), &len)| key.first_of_run(&dim.steps, len));
        Some(Region { origin: firsts.collect::<Option<_>>()?, extent: array.shape().to_vec() })
    }
}
