//! From the labels in a result's leading columns to steps, and to the coordinates that are stored beside a tensor.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array as _, ArrayRef, Int64Array, RecordBatch, new_empty_array};
use arrow::datatypes::DataType;
use arrow::row::OwnedRow;
use ndlake_core::{Array, DType, Tensor, Transaction, WriteOptions, fail};

use super::source::{dtype_of, without_nulls};
use crate::exec::{LakeResult, invalid};
use crate::grid::field::labels_of;
use crate::grid::keys::rows_of;

const MAX_LABELS: usize = 1 << 24;

fn rows(labels: &ArrayRef) -> LakeResult<arrow::row::Rows> {
    rows_of(std::slice::from_ref(labels))
        .map_or_else(|| fail!(Invalid, "{} cannot label an axis", labels.data_type()), Ok)
}

/// The distinct labels of a column, sorted.
#[derive(Default)]
pub(super) struct Seen(BTreeMap<Box<[u8]>, ArrayRef>);

impl Seen {
    pub fn add(&mut self, labels: &ArrayRef) -> LakeResult<()> {
        for (index, row) in rows(labels)?.iter().enumerate() {
            if !self.0.contains_key(row.data()) {
                self.0.insert(
                    row.data().into(),
                    arrow::compute::take(labels, &Int64Array::from(vec![index as i64]), None).map_err(invalid)?,
                );
            }
        }
        if self.0.len() > MAX_LABELS {
            fail!(Limit, "a column has more than {MAX_LABELS} labels");
        }
        Ok(())
    }

    pub fn labels(&self, data_type: &DataType) -> LakeResult<ArrayRef> {
        let none = new_empty_array(data_type);
        arrow::compute::concat(&Vec::from_iter(self.0.values().chain([&none]).map(AsRef::as_ref))).map_err(invalid)
    }
}

/// The step of each label of an axis.
pub(super) struct Steps(HashMap<OwnedRow, i64>);

impl Steps {
    pub fn of(labels: &ArrayRef) -> LakeResult<Self> {
        Ok(Steps(rows(labels)?.iter().map(|row| row.owned()).zip(0..).collect()))
    }

    /// NULL for a label that the axis lacks.
    pub fn find(&self, labels: &ArrayRef) -> LakeResult<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter(rows(labels)?.iter().map(|row| self.0.get(&row.owned()).copied()))))
    }
}

/// With steps in place of labels, and NaN in place of a float's NULL.
pub(super) fn placed(batch: RecordBatch, axes: &[Option<Steps>]) -> LakeResult<RecordBatch> {
    let column = |(index, column): (usize, &ArrayRef)| {
        let values = match axes.get(index) {
            Some(Some(steps)) => steps.find(column)?,
            Some(None) => column.clone(),
            None => without_nulls(column),
        };
        Ok((batch.schema_ref().field(index).name(), values))
    };
    RecordBatch::try_from_iter(batch.columns().iter().enumerate().map(column).collect::<LakeResult<Vec<_>>>()?)
        .map_err(invalid)
}

/// The labels of the coordinate at `path`, if there is one, as `data_type`.
pub(super) fn stored(tx: &Transaction, path: &str, data_type: &DataType) -> LakeResult<Option<ArrayRef>> {
    let Some(base) = tx.base().filter(|_| tx.find(path).is_ok_and(|found| found.is_some())) else { return Ok(None) };
    let coordinate = base.tensor(path)?;
    if coordinate.shape().len() != 1 {
        fail!(
            Invalid,
            "the tensor {path:?} stands where a coordinate of the result would; name another group, or rename the column"
        );
    }
    arrow::compute::cast(&labels_of(&coordinate)?, data_type).map(Some).map_err(invalid)
}

pub(super) fn write(
    tx: &mut Transaction,
    path: &str,
    dim: &str,
    labels: &ArrayRef,
    source: Option<&Tensor>,
) -> LakeResult<()> {
    if let Some(source) = source.filter(|source| source.spec().dims == [dim]) {
        return tx.copy_from(source, path);
    }
    let (dtype, mut options) = (dtype_of(labels.data_type())?, WriteOptions::default());
    options.dims = Some(vec![dim.to_owned()]);
    tx.write(
        path,
        &Array::new(dtype, &[labels.len() as u64], dtype.cells_from_arrow(&without_nulls(labels))?)?,
        &options,
    )
}

pub(super) fn integers(column: &ArrayRef) -> LakeResult<Vec<i64>> {
    Ok(bytemuck::pod_collect_to_vec(&DType::Int64.cells_from_arrow(column)?))
}

/// From the least of some integers to one past the greatest.
pub(super) fn span(column: &ArrayRef) -> LakeResult<Range<i64>> {
    let numbers = integers(column)?;
    Ok(numbers.iter().min().zip(numbers.iter().max()).map_or(0..0, |(&least, most)| least..most.saturating_add(1)))
}
