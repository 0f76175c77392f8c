//! Finds out what a write must know of its frame before it begins.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::datatypes::DataType;
use ndlake_core::{Cells, DType, Error, Result, fail};

use super::columns::{Columns, ValueColumn, is_whole};
use super::frame::{Frame, MAX_LABELS, Total, Totals};

/// About the number of rows from which a sparse block shape is chosen.
const SAMPLED_ROWS: u64 = 8192;
/// A frame is stored as dense if it has more than this share of the cells.
const DENSE_ABOVE: f64 = 0.3;

/// Whether so many `rows` fill enough of a box of this `extent` to be stored as dense.
pub(super) fn fills(rows: u64, extent: &[u64]) -> bool {
    rows as f64 > DENSE_ABOVE * extent.iter().map(|&len| len as f64).product::<f64>()
}

/// The totals of a frame.
pub(super) struct Survey<'a> {
    frame: &'a dyn Frame,
    totals: Totals,
    pub rows: u64,
}

impl<'a> Survey<'a> {
    /// One pass over the frame. With `has_labels` it also collects the distinct values of each key.
    pub fn of(frame: &'a dyn Frame, columns: &Columns, has_labels: bool) -> Result<Survey<'a>> {
        let mut wanted = vec![Total::Rows];
        for &(column, ref field) in &columns.keys {
            if is_whole(field.data_type()) || field.data_type().is_numeric() && !has_labels {
                wanted.extend([Total::Least(column), Total::Greatest(column)]);
            }
        }
        for &ValueColumn { column, ref field, .. } in
            columns.values.iter().filter(|value| value.is_new && !value.is_array())
        {
            let data_type = field.data_type();
            if is_whole(data_type) || *data_type == DataType::Boolean {
                wanted.push(Total::Known(column));
            }
            if matches!(data_type, DataType::Decimal128(..)) {
                wanted.push(Total::Sign(column));
            }
            if DType::from_arrow(data_type).is_some_and(DType::is_text) {
                wanted.extend([Total::Known(column), Total::Bytes(column), Total::Longest(column)]);
            }
        }
        let labelled = Vec::from_iter(columns.keys.iter().map(|(column, _)| *column).filter(|_| has_labels));
        let totals = frame.totals(&wanted, &labelled)?;
        Ok(Survey { frame, rows: totals.numbers.get(&Total::Rows).map_or(0, |&rows| rows as u64), totals })
    }

    fn number(&self, total: Total) -> Option<i64> {
        self.totals.numbers.get(&total).copied()
    }

    /// The indices of a key, from the least to one past the greatest.
    pub fn span(&self, column: usize) -> Result<std::ops::Range<u64>> {
        match (self.number(Total::Least(column)), self.number(Total::Greatest(column))) {
            (_, None) => Ok(0..0),
            (Some(least @ 0..), Some(greatest)) if greatest < i64::MAX => Ok(least as u64..greatest as u64 + 1),
            (Some(least @ ..0), _) => fail!(OutOfRange, "the index {least} is negative"),
            _ => fail!(OutOfRange, "an index is too large"),
        }
    }

    /// The distinct values of a key, ascending.
    pub fn labels(&self, column: usize) -> Result<ArrayRef> {
        match self.totals.labels.get(&column) {
            Some(labels) if labels.len() as u64 <= MAX_LABELS => Ok(labels.clone()),
            _ => fail!(Limit, "it has over {MAX_LABELS} labels; number the rows, and write it as a value"),
        }
    }

    /// How many steps a column would have as a key. That takes another pass for one that is not yet a key.
    pub fn steps(&self, column: usize) -> Result<u64> {
        let count = |labels: &ArrayRef| if labels.len() as u64 > MAX_LABELS { u64::MAX } else { labels.len() as u64 };
        Ok(match self.totals.labels.get(&column) {
            Some(labels) => count(labels),
            None if self.number(Total::Greatest(column)).is_some() => {
                self.span(column).map_or(u64::MAX, |span| span.end - span.start)
            }
            None => self.frame.totals(&[], &[column])?.labels.get(&column).map_or(0, count),
        })
    }

    pub fn has_null(&self, column: usize) -> bool {
        self.number(Total::Known(column)).is_some_and(|known| (known as u64) < self.rows)
    }

    pub fn has_negative(&self, column: usize) -> bool {
        self.number(Total::Sign(column)).is_some_and(|sign| sign < 0)
    }

    /// The mean and the greatest length of a column of text.
    pub fn text_lengths(&self, column: usize) -> [u64; 2] {
        let [count, bytes, longest] =
            [Total::Known, Total::Bytes, Total::Longest].map(|total| self.number(total(column)).unwrap_or(0) as u64);
        [bytes / count.max(1), longest]
    }

    /// The indices of some rows that are picked at random.
    pub fn sample(&self, columns: &Columns) -> Result<Cells> {
        let keys = Vec::from_iter(columns.keys.iter().map(|(column, _)| *column));
        let mut sample = Cells::new(DType::Bool, keys.len());
        for indices in self.frame.sample(&keys, SAMPLED_ROWS as f64 / self.rows.max(1) as f64)? {
            let is_set: ArrayRef = Arc::new(BooleanArray::from(vec![true; indices.num_rows()]));
            let all = indices.columns().iter().cloned().chain([is_set]).map(|column| ("", column));
            let cells = Cells::from_batch(DType::Bool, &RecordBatch::try_from_iter(all).map_err(Error::invalid)?, 0)?;
            sample.extend(&cells, 0..cells.len());
        }
        Ok(sample)
    }
}
