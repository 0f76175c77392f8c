//! Partial aggregates: totals by any keys, which are combined after the scan.
//!
//! A batch of them has the keys, and then the state of each aggregate, which is its unfinished totals as arrays.
//!
//! If each key depends on at most one axis and the totals are small, a `Reduction` finds a row's group from its
//! indices. Otherwise the keys are hashed.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::datatypes::{Field, Int64Type, Schema};
use ndlake_array::lanes::Lane;
use ndlake_core::{Error, Result, Selection, fail};
use parking_lot::Mutex;

use super::aggregate::{reduction, without_repeats};
use super::plan::{Partial, Rows, Scan};
use crate::context::{Context, budget, threads};
use crate::expr::Expr;
use crate::grid::{Call, Column, Grid, Pace, Place, Reduction};
use crate::reduce::{Aggregate, Assignment, Groups};

impl Partial {
    /// Empty totals for these keys and calls.
    fn groups(&self, grid: &Grid) -> Result<Groups> {
        let key_types = self.keys.iter().map(|key| grid.type_of(key)).collect::<Result<_>>()?;
        Ok(Groups::new(key_types, self.calls.iter().map(|call| call.reducer(grid)).collect::<Result<_>>()?))
    }

    /// The partial aggregates for keys that each depend on at most one axis. The last call of `reduction` must count
    /// the rows, so that empty groups can be dropped.
    fn on_grid(reduction: &Reduction, keys: &[Column], context: &Context) -> Result<Rows> {
        let mut states = reduction.compute(context, |totals| Ok(totals.take_state(totals.groups())))?;
        let Some(counts) = states.pop() else { fail!(Invalid, "partial aggregates lack their counts") };
        let has_rows = BooleanArray::from_unary(counts.as_primitive::<Int64Type>(), |count| count > 0);
        let all = Place::Box(Selection::all(&reduction.shape));
        let columns = keys.iter().map(|key| key.read(&all, &[])).chain(states.into_iter().map(Ok));
        let kept = |column: Result<ArrayRef>| arrow::compute::filter(&column?, &has_rows).map_err(Error::invalid);
        Ok((has_rows.true_count(), columns.map(kept).collect::<Result<_>>()?))
    }

    /// Sends the partial aggregates for any keys. Each thread has a table of totals, and hands it over when it is full.
    fn by_hashing(&self, grid: &Grid, context: &Context, mut send: impl FnMut(Rows) -> Result<()>) -> Result<()> {
        let most_bytes = (budget(&grid.lake) / 16 / threads() as u64) as usize;
        let calls = Vec::from_iter(self.calls.iter().map(|call| call.unwidened(grid)));
        let (pipeline, calls) = Call::pipeline(grid, &self.keys, &calls, context)?;

        let tables = Mutex::new(Vec::new());
        let work = |block: &_| {
            let table = tables.lock().pop();
            let mut table = table.map_or_else(|| self.groups(grid), Ok)?;
            let mut full = Vec::new();
            pipeline.each_piece(block, |piece| {
                let keys = pipeline.exprs[..self.keys.len()].iter().map(|key| piece.evaluate(key, piece.mask.as_ref()));
                let groups = table.keys.number(&keys.collect::<Result<Vec<_>>>()?, piece.len(), piece.mask.as_ref())?;
                let all_in_one = [Lane::along(1, 0, piece.len() as u64)];
                let groups =
                    if table.keys.len() == 1 { Assignment::Lanes(&all_in_one) } else { Assignment::Each(&groups) };
                for (call, reducer) in calls.iter().zip(&mut table.reducers) {
                    reducer.grow(table.keys.len());
                    call.add(&piece, groups, reducer)?;
                }
                if table.bytes() > most_bytes {
                    full.push(std::mem::replace(&mut table, self.groups(grid)?).into_partial()?);
                }
                Ok(())
            })?;
            tables.lock().push(table);
            Ok(full)
        };

        pipeline.run(context, Pace::Rows, None, work, |full: Vec<Rows>| full.into_iter().try_for_each(&mut send))?;
        for table in tables.into_inner() {
            send(table.into_partial()?)?;
        }
        Ok(())
    }

    /// Whether no call's state changes if some rows are repeated.
    pub(super) fn has_only_extremes(&self) -> bool {
        self.calls.iter().all(|call| matches!(call.function, Aggregate::Min | Aggregate::Max))
    }

    pub(super) fn run(&self, grid: &Grid, context: &Context, mut send: impl FnMut(Rows) -> Result<()>) -> Result<()> {
        let shrunk = self.has_only_extremes().then(|| without_repeats(grid, &self.keys, &self.calls));
        let grid = shrunk.as_ref().unwrap_or(grid);
        let counted = [&self.calls[..], &[Call::new(Aggregate::Count, [])]].concat();
        let is_small = |reduction: &Reduction| reduction.totals_bytes() <= budget(&grid.lake) / 8;
        match reduction(grid, &self.keys, &counted, false).filter(|(reduction, _)| is_small(reduction)) {
            Some((reduction, keys)) => send(Partial::on_grid(&reduction, &keys, context)?),
            None => self.by_hashing(grid, context, send),
        }
    }
}

impl Scan {
    /// Makes the scan give partial aggregates: the keys, and then the state of each call. A key may have several rows.
    pub fn partial(self, keys: &[Expr], calls: &[Call]) -> Result<Scan> {
        self.check_open()?;
        let partial =
            Partial { keys: keys.iter().map(|key| self.inner(key)).collect(), calls: self.inner_calls(calls) };
        let reducers = partial.groups(&self.grids[0])?.reducers;
        let states = Vec::from_iter(reducers.iter().flat_map(|reducer| reducer.state_types()));
        let types = keys.iter().map(|key| self.type_of(key)).chain(states.into_iter().map(Ok));
        let fields =
            types.enumerate().map(|(number, data_type)| Ok(Field::new(format!("c{number}"), data_type?, true)));
        let schema = Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?));
        Ok(Scan { partial: Some(partial), schema, outputs: Vec::new(), ..self })
    }

    /// Empty totals in which the scan's partial aggregates can be combined.
    pub fn groups(&self) -> Result<Groups> {
        match &self.partial {
            Some(partial) => partial.groups(&self.grids[0]),
            None => fail!(Invalid, "the scan gives rows, and no partial aggregates"),
        }
    }
}
