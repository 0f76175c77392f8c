//! Sums up spooled rows. Each task tallies its own, and the driver merges the tallies.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_empty_array};
use arrow::compute::{cast, filter, kernels};
use arrow::datatypes::{DataType, Int32Type, Int64Type, Schema};
use ndlake_compute::{KeyTable, batch_from_bytes, batch_to_bytes};
use ndlake_core::{Error, Lake, Result};
use serde::{Deserialize, Serialize};

use super::spool::Sheaf;
use crate::write::{MAX_LABELS, Total};

/// What a pass over the rows should find.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Questions {
    pub totals: Vec<Total>,
    /// The columns whose distinct values are wanted.
    pub labelled: Vec<usize>,
    /// The columns of which some rows are wanted, and the share of those rows.
    pub sampled: Vec<usize>,
    pub share: f64,
}

/// The answers for some of the rows.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub numbers: BTreeMap<Total, i64>,
    /// Values by their column: the distinct ones or the sampled ones, as the bytes of batches of one column.
    values: BTreeMap<usize, Vec<Vec<u8>>>,
}

fn column_of(total: Total) -> Option<usize> {
    use Total::{Bytes, Greatest, Known, Least, Longest, Rows, Sign};
    match total {
        Rows => None,
        Known(column) | Least(column) | Greatest(column) | Sign(column) | Bytes(column) | Longest(column) => {
            Some(column)
        }
    }
}

/// A total of one batch's column.
fn total_of(total: Total, values: &ArrayRef) -> Result<Option<i64>> {
    let numbers = || cast(values, &DataType::Int64).map_err(Error::invalid);
    let lengths = || {
        let lengths = kernels::length::length(values).map_err(Error::invalid)?;
        Ok::<_, Error>(Vec::from_iter(lengths.as_primitive::<Int32Type>().iter().flatten().map(i64::from)))
    };
    Ok(match total {
        Total::Rows => Some(values.len() as i64),
        Total::Known(_) => Some((values.len() - values.logical_null_count()) as i64),
        Total::Least(_) | Total::Sign(_) => arrow::compute::min(numbers()?.as_primitive::<Int64Type>()),
        Total::Greatest(_) => match numbers()? {
            numbers if numbers.null_count() > values.null_count() => Some(i64::MAX),
            numbers => arrow::compute::max(numbers.as_primitive::<Int64Type>()),
        },
        Total::Bytes(_) => Some(lengths()?.iter().sum()),
        Total::Longest(_) => lengths()?.into_iter().max(),
    })
}

/// Whether the row of this number is in a sample of this share. The choice has no period that the keys could have too.
fn is_sampled(row: u64, share: f64) -> bool {
    let mixed = row.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) as f64) < share * u64::MAX as f64
}

impl Tally {
    fn add_number(&mut self, total: Total, number: i64) {
        let merge = |own: &mut i64| match total {
            Total::Rows | Total::Known(_) | Total::Bytes(_) => *own += number,
            Total::Least(_) | Total::Sign(_) => *own = number.min(*own),
            Total::Greatest(_) | Total::Longest(_) => *own = number.max(*own),
        };
        self.numbers.entry(total).and_modify(merge).or_insert(number);
    }

    fn add_values(&mut self, column: usize, values: ArrayRef) -> Result<()> {
        if !values.is_empty() {
            let batch = RecordBatch::try_from_iter([("", values)]).map_err(Error::invalid)?;
            self.values.entry(column).or_default().push(batch_to_bytes(&batch)?);
        }
        Ok(())
    }

    pub fn merge(&mut self, other: Tally) {
        for (total, number) in other.numbers {
            self.add_number(total, number);
        }
        for (column, mut values) in other.values {
            self.values.entry(column).or_default().append(&mut values);
        }
    }

    /// All values that have been found in a column of this type.
    pub fn values(&self, column: usize, data_type: &DataType) -> Result<ArrayRef> {
        let mut all = vec![new_empty_array(data_type)];
        for bytes in self.values.get(&column).into_iter().flatten() {
            all.push(batch_from_bytes(bytes)?.column(0).clone());
        }
        arrow::compute::concat(&Vec::from_iter(all.iter().map(AsRef::as_ref))).map_err(Error::invalid)
    }
}

impl Questions {
    /// The columns that must be read.
    pub fn columns(&self) -> Vec<usize> {
        let totalled = self.totals.iter().copied().filter_map(column_of);
        Vec::from_iter(BTreeSet::from_iter(totalled.chain(self.labelled.iter().chain(&self.sampled).copied())))
    }

    /// Answers the questions for some sheaves, apart from the number of rows.
    pub fn tally(&self, lake: &Lake, schema: &Schema, sheaves: &[Sheaf]) -> Result<Tally> {
        let columns = self.columns();
        let mut tally = Tally::default();
        let mut labels = BTreeMap::from_iter(self.labelled.iter().map(|&column| (column, KeyTable::default())));
        let mut first_row = 0;
        let mut add = |batch: Vec<ArrayRef>| {
            let rows = first_row..first_row + batch[0].len() as u64;
            first_row = rows.end;
            for (&column, values) in columns.iter().zip(&batch) {
                for &total in self.totals.iter().filter(|&&total| column_of(total) == Some(column)) {
                    if let Some(number) = total_of(total, values)? {
                        tally.add_number(total, number);
                    }
                }
                if let Some(labels) = labels.get_mut(&column).filter(|labels| labels.len() as u64 <= MAX_LABELS) {
                    let known = values.logical_nulls();
                    labels.number(
                        std::slice::from_ref(values),
                        values.len(),
                        known.as_ref().map(|known| known.inner()),
                    )?;
                }
                if self.sampled.contains(&column) {
                    let picked = BooleanArray::from_iter(rows.clone().map(|row| Some(is_sampled(row, self.share))));
                    tally.add_values(column, filter(values, &picked).map_err(Error::invalid)?)?;
                }
            }
            Ok(())
        };
        sheaves.iter().try_for_each(|sheaf| sheaf.each_batch(lake, schema, &columns, &mut add))?;

        for (column, labels) in labels {
            labels.keys()?.into_iter().try_for_each(|values| tally.add_values(column, values))?;
        }
        Ok(tally)
    }
}
