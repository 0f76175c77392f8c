//! A query's result in a form that can be read several times: first for its labels, and then once for each variable.
//!
//! The result's first columns are its *keys*, which say where a row goes. The others are its *value columns*, which are
//! numbered from 0.

use std::io::{Seek, SeekFrom};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::Schema;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::dataframe::DataFrame;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execute_stream;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::TryStreamExt;
use ndlake_compute::{Context, Dense, Scan, Steps};
use ndlake_core::{Error, check_interrupt};
use parking_lot::Mutex;
use tempfile::SpooledTempFile;

use crate::error::{LakeResult, lake_error};
use crate::memory::context_in;
use crate::rules::{as_scan, prepared};

/// Rows beyond this many bytes go to a temporary file.
const HELD_BYTES: usize = 4 << 20;

/// Takes the key columns and one value column of some rows.
pub(crate) type RowSink<'a> = &'a mut dyn FnMut(&[ArrayRef], &ArrayRef) -> LakeResult<()>;

enum Form {
    /// An array for each value column. They are computed as they are read.
    Arrays(Vec<Dense>, Context),
    /// The rows, in Arrow's stream format.
    Rows {
        file: Mutex<SpooledTempFile>,
        /// For each column, whether it has a NULL.
        have_nulls: Vec<bool>,
    },
}

/// Rows of `rank` key columns, and then of values.
pub(crate) struct Outcome {
    pub rank: usize,
    /// The number of rows.
    pub count: u64,
    form: Form,
}

fn spool_failure(error: impl Into<datafusion::error::DataFusionError>) -> Error {
    lake_error(error.into())
}

/// Rows on their way into an [`Outcome`].
struct Spool {
    writer: StreamWriter<SpooledTempFile>,
    have_nulls: Vec<bool>,
    count: u64,
}

impl Spool {
    fn new(schema: &Schema) -> LakeResult<Spool> {
        let writer = StreamWriter::try_new(SpooledTempFile::new(HELD_BYTES), schema).map_err(spool_failure)?;
        Ok(Spool { writer, have_nulls: vec![false; schema.fields().len()], count: 0 })
    }

    fn add(&mut self, batch: &RecordBatch) -> LakeResult<()> {
        for (has_null, column) in self.have_nulls.iter_mut().zip(batch.columns()) {
            *has_null |= column.logical_null_count() > 0;
        }
        self.count += batch.num_rows() as u64;
        self.writer.write(batch).map_err(spool_failure)
    }

    fn finish(self, rank: usize) -> LakeResult<Outcome> {
        let file = Mutex::new(self.writer.into_inner().map_err(spool_failure)?);
        Ok(Outcome { rank, count: self.count, form: Form::Rows { file, have_nulls: self.have_nulls } })
    }
}

impl Outcome {
    /// Runs a query, unless its rows are all cells of a box that the engine can compute piece by piece.
    pub async fn of(query: DataFrame, rank: usize) -> LakeResult<Outcome> {
        let (mut state, plan) = query.into_parts();
        let plan = prepared(&plan, &mut state).await.map_err(lake_error)?;
        Outcome::of_prepared(&plan, &state, rank).await
    }

    /// A result that is an array for each value column.
    pub fn of_arrays(arrays: Vec<Dense>, context: Context) -> Outcome {
        let shape = arrays[0].shape();
        Outcome { rank: shape.len(), count: ndlake_array::volume(shape), form: Form::Arrays(arrays, context) }
    }

    /// Runs a scan.
    pub fn of_scan(scan: &Scan, rank: usize, context: &Context) -> LakeResult<Outcome> {
        let mut spool = Spool::new(scan.schema())?;
        scan.run(context, &mut |batch| spool.add(&batch))?;
        spool.finish(rank)
    }

    /// [`Outcome::of`] for a plan that has been [`prepared`].
    pub async fn of_prepared(plan: &LogicalPlan, state: &SessionState, rank: usize) -> LakeResult<Outcome> {
        let columns = rank..plan.schema().fields().len();
        let arrays = as_scan(plan)
            .and_then(|scan| columns.map(|column| scan.as_dense(rank, column)).collect::<Option<Vec<_>>>());
        if let Some(arrays) = arrays {
            return Ok(Outcome::of_arrays(arrays, context_in(&state.runtime_env().memory_pool)));
        }

        let plan = DefaultPhysicalPlanner::default().create_physical_plan(plan, state).await.map_err(lake_error)?;
        Outcome::of_stream(execute_stream(plan, state.task_ctx()).map_err(lake_error)?, rank).await
    }

    pub async fn of_stream(mut batches: SendableRecordBatchStream, rank: usize) -> LakeResult<Outcome> {
        let mut spool = Spool::new(&batches.schema())?;
        while let Some(batch) = batches.try_next().await.map_err(lake_error)? {
            spool.add(&batch)?;
        }
        spool.finish(rank)
    }

    /// A value column as an array over the keys, if it is one, with the context in which it is to be computed.
    pub fn array(&self, value: usize) -> Option<(&Dense, &Context)> {
        match &self.form {
            Form::Arrays(arrays, context) => Some((&arrays[value], context)),
            Form::Rows { .. } => None,
        }
    }

    /// Whether a value column is known to have a NULL.
    pub fn has_null(&self, value: usize) -> bool {
        matches!(&self.form, Form::Rows { have_nulls, .. } if have_nulls[self.rank + value])
    }

    /// Gives `sink` the keys and one value column, batch by batch.
    pub fn rows(&self, value: usize, sink: RowSink<'_>) -> LakeResult<()> {
        match &self.form {
            Form::Arrays(arrays, context) => arrays[value]
                .scan()
                .run(context, &mut |batch| sink(&batch.columns()[..self.rank], batch.column(self.rank))),
            Form::Rows { file, .. } => {
                let mut file = file.lock();
                file.seek(SeekFrom::Start(0)).map_err(spool_failure)?;
                for batch in StreamReader::try_new(&mut *file, None).map_err(spool_failure)? {
                    check_interrupt()?;
                    let batch = batch.map_err(spool_failure)?;
                    sink(&batch.columns()[..self.rank], batch.column(self.rank + value))?;
                }
                Ok(())
            }
        }
    }

    /// Gives `sink` each value of each key column at least once, with the number of the column. Of an array's indices
    /// it gives only the first and the last, unless `needs_all` is true for the column.
    pub fn keys(
        &self,
        needs_all: impl Fn(usize) -> bool,
        mut sink: impl FnMut(usize, &ArrayRef) -> LakeResult<()>,
    ) -> LakeResult<()> {
        let Some((array, _)) = self.array(0) else {
            return self.rows(0, &mut |keys, _| {
                for (column, values) in keys.iter().enumerate() {
                    sink(column, values)?;
                }
                Ok(())
            });
        };
        if self.count == 0 {
            return Ok(());
        }

        for (column, dim) in array.dims.iter().enumerate() {
            let len = array.shape()[column] as i64;
            let keys = match dim.steps {
                Steps::Labels(ref labels) => labels.clone(),
                Steps::From(first) if needs_all(column) => Arc::new(Int64Array::from_iter_values(first..first + len)),
                Steps::From(first) => Arc::new(Int64Array::from(vec![first, first + len - 1])),
            };
            sink(column, &keys)?;
        }
        Ok(())
    }
}
