//! What the planning of a write may ask of its frame, and how an engine's SQL answers that.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Int64Type};
use ndlake_core::Result;
use ndlake_core::internal::{Engine, Select};
use serde::{Deserialize, Serialize};

/// The most distinct labels in a column, all of which the driver holds.
pub(crate) const MAX_LABELS: u64 = 1 << 22;

/// A number that sums up a frame, or the column at some position in it. NULL does not count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Total {
    /// The number of rows.
    Rows,
    /// The number of values.
    Known(usize),
    /// The least number.
    Least(usize),
    /// The greatest number. One that is too large for 64 bits gives `i64::MAX`.
    Greatest(usize),
    /// A number with the sign of the least.
    Sign(usize),
    /// The bytes of all texts.
    Bytes(usize),
    /// The bytes of the longest text.
    Longest(usize),
}

/// What one pass over a frame has found.
#[derive(Default)]
pub struct Totals {
    /// The totals that are not NULL.
    pub numbers: BTreeMap<Total, i64>,
    /// For some columns, their distinct values, ascending. It may stop once there are more than the most labels.
    pub labels: BTreeMap<usize, ArrayRef>,
}

/// The rows that a write is about to store.
pub trait Frame {
    /// Finds some totals, and the labels of the columns `labelled`.
    fn totals(&self, wanted: &[Total], labelled: &[usize]) -> Result<Totals>;

    /// Some columns of about this share of the rows, picked at random.
    fn sample(&self, columns: &[usize], share: f64) -> Result<Vec<RecordBatch>>;

    /// The length of each of the `depth` levels of lists in the first value of a column, or that of its bytes if `depth`
    /// is 0. `None` if all values are NULL.
    fn first_lengths(&self, column: usize, depth: usize) -> Result<Option<Vec<u64>>>;
}

/// A frame that an engine queries. Its columns are called `c0`, `c1` and so on.
pub struct Queried<'a>(pub &'a dyn Engine);

fn number_in(value: &ArrayRef) -> Option<i64> {
    let number = arrow::compute::cast(value, &DataType::Int64).ok();
    let number = number.and_then(|number| number.as_primitive::<Int64Type>().iter().next()?);
    value.is_valid(0).then_some(number.unwrap_or(i64::MAX))
}

impl Queried<'_> {
    /// The columns of the first row of a query's result, if it has one.
    fn first_row(&self, query: &Select) -> Result<Option<Vec<ArrayRef>>> {
        let batches = self.0.select(query)?;
        Ok(batches.iter().find(|batch| batch.num_rows() > 0).map(|batch| batch.columns().to_vec()))
    }
}

impl Frame for Queried<'_> {
    fn totals(&self, wanted: &[Total], labelled: &[usize]) -> Result<Totals> {
        let of_total = |total: &Total| match total {
            Total::Rows => "count(*)".to_owned(),
            Total::Known(column) => format!("count(c{column})"),
            Total::Least(column) => format!("min(c{column})"),
            Total::Greatest(column) => format!("max(c{column})"),
            Total::Sign(column) => format!("signum(min(c{column}))"),
            Total::Bytes(column) => format!("sum(octet_length(c{column}))"),
            Total::Longest(column) => format!("max(octet_length(c{column}))"),
        };
        let of_labels = |column| format!("slice(sort_array(collect_set(c{column})), 1, {})", MAX_LABELS + 1);
        let query = Select::new(wanted.iter().map(of_total).chain(labelled.iter().map(of_labels)), "true");
        let row = self.first_row(&query)?.unwrap_or_default();

        let numbers = wanted.iter().zip(&row).filter_map(|(total, value)| Some((*total, number_in(value)?)));
        let lists = labelled.iter().zip(row.iter().skip(wanted.len()));
        let labels = lists.filter_map(|(column, list)| Some((*column, list.as_list_opt::<i32>()?.value(0))));
        Ok(Totals { numbers: numbers.collect(), labels: labels.collect() })
    }

    fn sample(&self, columns: &[usize], share: f64) -> Result<Vec<RecordBatch>> {
        self.0.select(&Select::new(columns.iter().map(|column| format!("c{column}")), format!("rand(0) < {share:e}")))
    }

    fn first_lengths(&self, column: usize, depth: usize) -> Result<Option<Vec<u64>>> {
        let own = format!("c{column}");
        let lists = std::iter::successors(Some(own.clone()), |outer| Some(format!("get({outer}, 0)")));
        let lengths = match depth {
            0 => vec![format!("octet_length({own})")],
            _ => lists.take(depth).map(|list| format!("size({list})")).collect(),
        };
        let first = Select { limit: Some(1), ..Select::new(lengths, format!("{own} IS NOT NULL")) };
        let length = |value: &ArrayRef| number_in(value).unwrap_or(0).max(0) as u64;
        Ok(self.first_row(&first)?.map(|row| row.iter().map(length).collect()))
    }
}
