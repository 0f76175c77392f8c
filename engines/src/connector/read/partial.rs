//! Aggregates. Each task gives its own counts, sums and extremes for each group, and Spark combines those.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, RecordBatch, UInt64Array, new_null_array};
use arrow::datatypes::DataType;
use ndlake_compute::{Aggregate, Call, Reducer, Scan};
use ndlake_core::{Error, Result};

use super::translate::{Term, Translator, refused};
use crate::types::{for_spark, spark_type};

impl Translator<'_> {
    /// An aggregate, and the type that it has in Spark. Spark turns a mean into a sum and a count.
    pub(super) fn aggregate(&mut self, term: &Term) -> Result<(Call, DataType)> {
        let Term::Call(name, arguments) = term else { return refused() };
        let argument = match &arguments[..] {
            [] if name == "COUNT" => return Ok((Call::new(Aggregate::Count, []), DataType::Int64)),
            // Only a bare column lets statistics take the place of a chunk.
            [Term::Column(name)] => self.own_column(name)?,
            [other] => self.expr(other)?,
            _ => return refused(),
        };
        let input = spark_type(&self.scan.type_of(&argument)?);
        let bits = 8 * input.primitive_width().unwrap_or(0) as u32;
        let (function, result) = match &name[..] {
            "COUNT" => (Aggregate::Count, DataType::Int64),
            "MIN" => (Aggregate::Min, input),
            "MAX" => (Aggregate::Max, input),
            "SUM" | "AVG" if input.is_floating() => (Aggregate::Sum, DataType::Float64),
            "SUM" if input.is_integer() => (Aggregate::Sum, DataType::Int64),
            // Spark's own mean never overflows, so neither may the sum that takes its place.
            "AVG" if input.is_integer() && self.scan.rows().leading_zeros() > bits => (Aggregate::Sum, DataType::Int64),
            _ => return refused(),
        };
        Ok((Call::new(function, [argument]), result))
    }
}

/// One aggregate's results. A sum of integers is wrapped to 64 bits, and comes with the rows in which that changed it.
fn results_of(reducer: &Reducer, state: &[ArrayRef]) -> Result<(ArrayRef, Vec<u64>)> {
    let Some(sums) = reducer.wide_sums_of(state) else {
        return Ok((for_spark(&reducer.results_of(state.to_vec())?)?, Vec::new()));
    };
    let overflows = (0..).zip(&sums).filter(|(_, sum)| sum.is_some_and(|sum| i64::try_from(sum).is_err()));
    let wrapped: Int64Array = sums.unary(|sum| sum as i64);
    Ok((Arc::new(wrapped), overflows.map(|(row, _)| row).collect()))
}

/// Turns a scan's partial aggregates into the rows that Spark combines.
pub(super) struct Partials {
    groups: ndlake_compute::Groups,
    keys: usize,
}

impl Partials {
    pub fn of(scan: &Scan) -> Result<Partials> {
        let groups = scan.groups()?;
        let states: usize = groups.reducers().iter().map(|reducer| reducer.state_types().len()).sum();
        Ok(Partials { keys: scan.schema().fields().len() - states, groups })
    }

    /// The batches of columns for one batch of states.
    ///
    /// Whether a sum that overflows wraps, fails or is NULL depends on Spark's mode, which it does not tell. So such a
    /// sum gets further rows that add up to 0 when they wrap, and that make Spark's own sum overflow.
    pub fn rows(&self, states: &RecordBatch) -> Result<Vec<Vec<ArrayRef>>> {
        const OVERFLOWING: [i64; 5] = [i64::MAX, i64::MAX, i64::MAX, i64::MAX, 4];

        let (keys, mut rest) = states.columns().split_at(self.keys);
        let mut columns = keys.iter().map(for_spark).collect::<Result<Vec<_>>>()?;
        let mut overflows = Vec::new();
        for reducer in self.groups.reducers() {
            let (state, later) = rest.split_at(reducer.state_types().len());
            let (results, rows) = results_of(reducer, state)?;
            overflows.extend((!rows.is_empty()).then_some((columns.len(), rows)));
            columns.push(results);
            rest = later;
        }

        let mut batches = vec![columns];
        for (sum, rows) in overflows {
            let repeated = UInt64Array::from_iter_values(rows.iter().flat_map(|&row| [row; OVERFLOWING.len()]));
            let column = |(number, column): (usize, &ArrayRef)| match number {
                _ if number < self.keys => arrow::compute::take(column, &repeated, None).map_err(Error::invalid),
                _ if number == sum => Ok(Arc::new(Int64Array::from(OVERFLOWING.repeat(rows.len()))) as ArrayRef),
                _ => Ok(new_null_array(column.data_type(), repeated.len())),
            };
            batches.push(batches[0].iter().enumerate().map(column).collect::<Result<_>>()?);
        }
        Ok(batches)
    }

    /// The row that aggregates without keys have even for no input: 0 for a count, and otherwise NULL.
    pub fn row_for_nothing(&self) -> Result<Option<Vec<ArrayRef>>> {
        let of_nothing = |reducer: &Reducer| {
            let mut empty = reducer.fresh();
            empty.grow(1);
            Ok(results_of(reducer, &empty.take_state(1))?.0)
        };
        (self.keys == 0).then(|| self.groups.reducers().iter().map(of_nothing).collect()).transpose()
    }
}
