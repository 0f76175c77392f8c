//! A filter for the greatest or least values of a tensor, found from the statistics of its chunks.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array};
use ndlake_core::Scalar;

use super::plan::Scan;
use crate::arrays::converted;
use crate::expr::{Comparison, Expr, Function};
use crate::grid::{Listing, Pipeline};

/// The most chunks whose statistics are looked at.
const MOST_CHUNKS: u64 = 1 << 20;

impl Scan {
    /// A condition that the `count` greatest values of a stored column meet, or the least ones if `is_least`.
    ///
    /// Each chunk has a cell with its own maximum. So there are at least `count` values as large as the `count`-th
    /// largest of these maxima, and no smaller value is needed. Returns `None` if the statistics give no such bound.
    pub fn bound_of_top(&self, column: &Expr, count: usize, is_least: bool) -> Option<Expr> {
        let grid = self.grid().filter(|grid| grid.filters.is_empty())?;
        let number = self.inner(column).as_column()?;
        // The pipeline never runs. It only finds the tensor whose chunks hold the column, which it calls its leader.
        let pipeline = Pipeline { grid: grid.clone(), exprs: Vec::new(), used: vec![number] };
        let stored = pipeline.leader().filter(|leader| leader.column == Some(number))?.stored;
        // The statistics of a sparse chunk leave out the cells with the fill value, so the rows must do the same.
        let statistics_cover_rows =
            matches!(grid.listing, Listing::Set(_)) == stored.tensor().spec().layout.is_sparse();
        if !statistics_cover_rows || stored.tensor().grid_size() > MOST_CHUNKS {
            return None;
        }
        let selection = grid.boxes.only()?;

        let mut extremes = Vec::new();
        for chunks in stored.tensor().plan(selection).ok()? {
            let covered = chunks.ok()?.into_iter().filter(|chunk| selection.covers(chunk.region()));
            let ranges =
                covered.filter_map(|chunk| stored.summary(&chunk).filter(|summary| summary.count.is_some())?.range);
            extremes.extend(ranges.map(|(low, high)| if is_least { low } else { high }));
        }
        extremes.sort_by(|a, b| match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) => a.cmp(b),
            _ => a.to_f64().total_cmp(&b.to_f64()),
        });

        let index = if is_least { count.checked_sub(1)? } else { extremes.len().checked_sub(count)? };
        let bound: ArrayRef = match *extremes.get(index)? {
            Scalar::Int(integer) => Arc::new(Int64Array::from(vec![i64::try_from(integer).ok()?])),
            float => Arc::new(Float64Array::from(vec![float.to_f64()])),
        };
        let bound = Expr::Literal(converted(&bound, stored.value_type()).ok()?);
        let comparison = if is_least { Comparison::AtMost } else { Comparison::AtLeast };
        Some(Function::Compare(comparison).of([column.clone(), bound]))
    }
}
