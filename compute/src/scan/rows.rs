//! Runs a scan, and hands its rows or its partial aggregates to a sink as Arrow batches.

use arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions};
use ndlake_core::{Error, Result};

use super::plan::{Rows, Scan};
use crate::context::Context;
use crate::grid::{Grid, Pace, Pipeline};

impl Scan {
    /// Sends the rows of one of the scan's grids (tables) that pass its filters, one small batch at a time.
    fn rows_of(&self, grid: &Grid, context: &Context, mut send: impl FnMut(Rows) -> Result<()>) -> Result<()> {
        let pipeline = Pipeline::new(grid, &self.outputs, context)?;
        let work = |block: &_| {
            let mut all = Vec::new();
            pipeline.each_piece(block, |piece| {
                let passing = piece.mask.clone().map(BooleanArray::from);
                let filter = passing.as_ref().map(|passing| arrow::compute::FilterBuilder::new(passing).build());
                let column = |expr| {
                    let values = piece.evaluate(expr, piece.mask.as_ref())?;
                    match &filter {
                        Some(filter) => filter.filter(&values).map_err(Error::invalid),
                        None => Ok(values),
                    }
                };
                let len = filter.as_ref().map_or(piece.len(), |filter| filter.count());
                all.push((len, pipeline.exprs.iter().map(column).collect::<Result<_>>()?));
                Ok(())
            })?;
            Ok(all)
        };
        pipeline.run(context, Pace::Rows, None, work, |all: Vec<Rows>| all.into_iter().try_for_each(&mut send))
    }

    /// Gives the scan's batches to `sink`, chunk after chunk. It works on all cores, just ahead of the sink.
    pub fn run(&self, context: &Context, sink: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut remaining = self.limit.unwrap_or(usize::MAX);
        for grid in self.grids.iter().filter(|grid| !grid.boxes.list.is_empty()) {
            if remaining == 0 {
                break;
            }
            let send = |(len, columns): Rows| {
                let options = RecordBatchOptions::new().with_row_count(Some(len));
                let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)
                    .map_err(Error::invalid)?;
                sink(batch.slice(0, len.min(remaining)))?;
                remaining -= len.min(remaining);
                // The error only stops the work once the limit is reached. It is ignored below.
                if remaining == 0 { Err(Error::Interrupted) } else { Ok(()) }
            };
            let ended = context.counting(&grid.lake, || match &self.partial {
                Some(partial) => partial.run(grid, context, send),
                None => self.rows_of(grid, context, send),
            });
            if remaining > 0 {
                ended?;
            }
        }
        Ok(())
    }
}
