//! The compute engine's reducer in the three forms in which DataFusion drives an aggregate.
//!
//! A *state* is a partial aggregate, in one or more columns that are called its *words*. States can be merged, and a
//! result is computed from one.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use ndlake_compute::{Reducer, holds};

use crate::error::external;

/// The accumulator for `GROUP BY`.
pub(super) struct Grouped {
    pub reducer: Reducer,
    /// How many of DataFusion's arguments the reducer takes.
    pub arguments: usize,
    /// Whether the arguments are states, and not values.
    pub merges: bool,
}

impl Grouped {
    fn emitted(&self, emit_to: EmitTo) -> usize {
        if let EmitTo::First(groups) = emit_to { groups } else { self.reducer.groups() }
    }

    /// An accumulator for the same aggregate that has no groups yet.
    fn fresh(&self) -> Grouped {
        Grouped { reducer: self.reducer.fresh(), ..*self }
    }
}

impl GroupsAccumulator for Grouped {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        if self.merges {
            return self.merge_batch(values, groups, count);
        }
        self.reducer.grow(count);
        let mask = filter.map(|filter| holds(&(Arc::new(filter.clone()) as ArrayRef)));
        self.reducer.add(groups, &values[..self.arguments], mask.as_ref()).map_err(external)
    }

    fn merge_batch(&mut self, state: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.reducer.grow(count);
        self.reducer.merge(groups.iter().copied(), state).map_err(external)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        self.reducer.take_results(self.emitted(emit_to)).map_err(external)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(self.reducer.take_state(self.emitted(emit_to)))
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let rows = values[0].len();
        let mut each = self.fresh();
        each.update_batch(values, &Vec::from_iter(0..rows), filter, rows)?;
        each.state(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.reducer.bytes()
    }
}

/// The accumulator for one group, and for a window that only grows.
pub(super) struct Single(Grouped);

impl Single {
    pub fn new(mut totals: Grouped) -> Single {
        totals.reducer.grow(1);
        Single(totals)
    }

    /// Returns the state without resetting it.
    fn peek(&mut self) -> Result<Vec<ArrayRef>> {
        let state = self.0.reducer.take_state(1);
        self.0.merge_batch(&state, &[0], 1)?;
        Ok(state)
    }
}

impl fmt::Debug for Single {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Single")
    }
}

impl Accumulator for Single {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        if self.0.merges {
            return self.merge_batch(values);
        }
        self.0.reducer.add_all(0, &values[..self.0.arguments]).map_err(external)
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        self.0.reducer.merge(std::iter::repeat(0), state).map_err(external)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let state = self.peek()?;
        ScalarValue::try_from_array(&self.0.reducer.results_of(state).map_err(external)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.peek()?.iter().map(|words| ScalarValue::try_from_array(words, 0)).collect()
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

/// The accumulator for a window that also loses rows. Nothing is subtracted, so a NaN or a huge value does not affect
/// the results once it has left the window.
///
/// The window has older and newer rows. Each older row has the state from itself to the last older row. The newer rows
/// share one state, and become the older rows when those are used up.
pub(super) struct Sliding {
    /// A state for each older row.
    older: Vec<ArrayRef>,
    /// How many of the older rows have left the window.
    gone: usize,
    newer: Single,
    /// The arguments of the newer rows, in pieces.
    newer_rows: Vec<Vec<ArrayRef>>,
    /// Whether a state keeps all its values, as for a median. Each older row's state then has only that row's value.
    is_holistic: bool,
}

impl Sliding {
    pub fn new(totals: Grouped, is_holistic: bool) -> Sliding {
        let older = totals.reducer.fresh().take_state(0);
        Sliding { older, gone: 0, newer: Single::new(totals), newer_rows: Vec::new(), is_holistic }
    }

    fn older_rows(&self) -> usize {
        self.older[0].len() - self.gone
    }

    fn make_newer_older(&mut self) -> Result<()> {
        let pieces = std::mem::take(&mut self.newer_rows);
        let column = |index: usize| arrow::compute::concat(&Vec::from_iter(pieces.iter().map(|piece| &*piece[index])));
        let values = (0..pieces[0].len()).map(column).collect::<Result<Vec<_>, _>>()?;
        let rows = values[0].len();
        let mut state = self.newer.0.convert_to_state(&values, None)?;

        // Each round doubles the number of rows that a state covers.
        let mut covered = 1;
        while covered < rows && !self.is_holistic {
            let mut totals = self.newer.0.fresh();
            let later = Vec::from_iter(state.iter().map(|words| words.slice(covered, rows - covered)));
            totals.reducer.grow(rows);
            totals.reducer.merge(0.., &state).map_err(external)?;
            totals.reducer.merge(0.., &later).map_err(external)?;
            state = totals.reducer.take_state(rows);
            covered *= 2;
        }

        self.older = state;
        self.gone = 0;
        self.newer = Single::new(self.newer.0.fresh());
        Ok(())
    }

    /// The total of all rows that are in the window.
    fn whole(&mut self) -> Result<Single> {
        let rows = if self.is_holistic { self.older_rows() } else { self.older_rows().min(1) };
        let mut whole = Single::new(self.newer.0.fresh());
        whole.merge_batch(&Vec::from_iter(self.older.iter().map(|words| words.slice(self.gone, rows))))?;
        whole.merge_batch(&self.newer.peek()?)?;
        Ok(whole)
    }
}

impl fmt::Debug for Sliding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sliding")
    }
}

impl Accumulator for Sliding {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.newer_rows.push(values.to_vec());
        self.newer.update_batch(values)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let mut leaving = values[0].len();
        if leaving > self.older_rows() && !self.newer_rows.is_empty() {
            leaving -= self.older_rows();
            self.make_newer_older()?;
        }
        self.gone += leaving.min(self.older_rows());
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        datafusion::common::internal_err!("the totals of a sliding window are never merged")
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let Single(Grouped { mut reducer, .. }) = self.whole()?;
        ScalarValue::try_from_array(&reducer.take_results(1).map_err(external)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.whole()?.state()
    }

    fn size(&self) -> usize {
        self.newer.size() + self.older.iter().map(|words| words.get_array_memory_size()).sum::<usize>()
    }
}
