//! The spooled rows as the frame that the planning of a write asks about.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::Schema;
use ndlake_compute::{KeyTable, sorted_rows};
use ndlake_core::{Error, Lake, Result};

use super::job::{Job, Jobs};
use super::tally::{Questions, Tally};
use crate::wire::from_bytes;
use crate::write::{Frame, Total, Totals};

/// The rows of all tasks.
pub(super) struct Spooled<'a> {
    pub lake: &'a Lake,
    pub schema: &'a Schema,
    pub jobs: &'a Jobs<'a>,
}

/// The distinct ones of some values, ascending.
fn sorted_distinct(values: ArrayRef) -> Result<ArrayRef> {
    let mut table = KeyTable::default();
    table.number(std::slice::from_ref(&values), values.len(), None)?;
    let distinct = table.keys()?.pop().unwrap_or(values);
    let (order, _) = sorted_rows(&[(distinct.clone(), Default::default())])?;
    let order = UInt64Array::from_iter_values(order.into_iter().map(|row| row as u64));
    arrow::compute::take(&distinct, &order, None).map_err(Error::invalid)
}

/// The length of each level of lists in a value, or that of its bytes.
fn lengths_of(mut value: ArrayRef) -> Vec<u64> {
    if let Some(bytes) = value.as_binary_opt::<i32>() {
        return vec![bytes.value_length(0) as u64];
    }
    let mut lengths = Vec::new();
    while let Some(lists) = value.as_list_opt::<i32>() {
        value = if lists.is_empty() { lists.values().slice(0, 0) } else { lists.value(0) };
        lengths.push(value.len() as u64);
    }
    lengths
}

impl Spooled<'_> {
    fn tally(&self, questions: Questions) -> Result<Tally> {
        let mut all = Tally::default();
        if !questions.columns().is_empty() {
            for tally in self.jobs.map(Job::Tally(questions))? {
                all.merge(from_bytes(&tally)?);
            }
        }
        Ok(all)
    }
}

impl Frame for Spooled<'_> {
    fn totals(&self, wanted: &[Total], labelled: &[usize]) -> Result<Totals> {
        let tally =
            self.tally(Questions { totals: wanted.to_vec(), labelled: labelled.to_vec(), ..Default::default() })?;
        let labels_of = |&column: &usize| {
            Ok((column, sorted_distinct(tally.values(column, self.schema.field(column).data_type())?)?))
        };
        let mut totals =
            Totals { labels: labelled.iter().map(labels_of).collect::<Result<_>>()?, numbers: tally.numbers };
        totals.numbers.insert(Total::Rows, self.jobs.rows() as i64);
        Ok(totals)
    }

    fn sample(&self, columns: &[usize], share: f64) -> Result<Vec<RecordBatch>> {
        let tally = self.tally(Questions { sampled: columns.to_vec(), share, ..Default::default() })?;
        let sampled = |&column: &usize| Ok(("", tally.values(column, self.schema.field(column).data_type())?));
        let columns = columns.iter().map(sampled).collect::<Result<Vec<_>>>()?;
        Ok(vec![RecordBatch::try_from_iter(columns).map_err(Error::invalid)?])
    }

    fn first_lengths(&self, column: usize, _: usize) -> Result<Option<Vec<u64>>> {
        let mut found = None;
        for sheaf in self.jobs.sheaves {
            sheaf.each_batch(self.lake, self.schema, &[column], &mut |batch| {
                if found.is_none() {
                    let first = (0..batch[0].len()).find(|&row| batch[0].is_valid(row));
                    found = first.map(|row| lengths_of(batch[0].slice(row, 1)));
                }
                Ok(())
            })?;
            if found.is_some() {
                break;
            }
        }
        Ok(found)
    }
}
