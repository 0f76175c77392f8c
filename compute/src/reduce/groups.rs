//! The totals of aggregates for groups whose keys are arbitrary values, found by hashing.
//!
//! The state of an aggregate is its unfinished totals, as a few arrays with a row for each group.

use arrow::array::{ArrayRef, RecordBatch, new_empty_array};
use arrow::datatypes::DataType;
use ndlake_core::Result;

use super::reducer::Reducer;
use crate::keys::KeyTable;

/// The totals of some aggregates for each distinct key. It combines the partial aggregates that the parts of a scan
/// give.
pub struct Groups {
    key_types: Vec<DataType>,
    pub(crate) keys: KeyTable,
    pub(crate) reducers: Vec<Reducer>,
}

impl Groups {
    pub(crate) fn new(key_types: Vec<DataType>, reducers: Vec<Reducer>) -> Self {
        Groups { key_types, keys: KeyTable::default(), reducers }
    }

    /// The reducer of each aggregate.
    pub fn reducers(&self) -> &[Reducer] {
        &self.reducers
    }

    pub(crate) fn bytes(&self) -> usize {
        self.keys.bytes() + self.reducers.iter().map(Reducer::bytes).sum::<usize>()
    }

    /// Adds partial aggregates: the keys, and then the state of each aggregate.
    pub fn merge(&mut self, partial: &RecordBatch) -> Result<()> {
        let (keys, mut states) = partial.columns().split_at(self.key_types.len());
        let groups = self.keys.number(keys, partial.num_rows(), None)?;
        for reducer in &mut self.reducers {
            let (state, rest) = states.split_at(reducer.state_types().len());
            reducer.grow(self.keys.len());
            reducer.merge(groups.iter().copied(), state)?;
            states = rest;
        }
        Ok(())
    }

    fn key_columns(&self) -> Result<Vec<ArrayRef>> {
        if self.keys.is_empty() { Ok(self.key_types.iter().map(new_empty_array).collect()) } else { self.keys.keys() }
    }

    /// The number of groups, and the columns that [`Groups::merge`] takes.
    pub(crate) fn into_partial(mut self) -> Result<(usize, Vec<ArrayRef>)> {
        let mut columns = self.key_columns()?;
        columns.extend(self.reducers.iter_mut().flat_map(|reducer| reducer.take_state(self.keys.len())));
        Ok((self.keys.len(), columns))
    }

    /// The keys, and then the result of each aggregate. Without keys there is always one row.
    pub fn finish(mut self) -> Result<Vec<ArrayRef>> {
        let groups = if self.key_types.is_empty() { 1 } else { self.keys.len() };
        let mut columns = self.key_columns()?;
        for reducer in &mut self.reducers {
            reducer.grow(groups);
            columns.push(reducer.take_results(groups)?);
        }
        Ok(columns)
    }
}
