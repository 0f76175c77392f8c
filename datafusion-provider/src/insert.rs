//! Writing rows as cells: `INSERT INTO`, and a query's result as a tensor.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::runtime::{note_commit, wait, write_apart};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use datafusion::prelude::DataFrame;
use futures::StreamExt;
use ndlake_core::{
    Cells, DType, Duplicates, LayoutChoice, Source, SparseSource, Tensor, Transaction, WriteOptions, fail,
};
use parking_lot::Mutex;

use crate::exec::{LakeResult, external, lake_error};

/// Rows of coordinates and a value, pulled from a query on a blocking thread.
struct QueryCells {
    batches: Mutex<SendableRecordBatchStream>,
    dtype: DType,
    rank: usize,
    rows: AtomicU64,
}

impl QueryCells {
    fn new(mut batches: SendableRecordBatchStream, dtype: DType) -> Self {
        // The query runs in a task, so that the thread that waits for it can be interrupted.
        let (rank, mut apart) =
            (batches.schema().fields().len() - 1, RecordBatchReceiverStream::builder(batches.schema(), 2));
        let sender = apart.tx();
        apart.spawn(async move {
            while let Some(batch) = batches.next().await
                && sender.send(batch).await.is_ok()
            {}
            Ok(())
        });
        QueryCells { rank, batches: Mutex::new(apart.build()), dtype, rows: AtomicU64::new(0) }
    }
}

impl SparseSource for QueryCells {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn shape(&self) -> Option<Vec<u64>> {
        None
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> LakeResult<()>) -> LakeResult<()> {
        let mut batches = self.batches.lock();
        while let Some(batch) = wait(batches.next(), ndlake_core::check_interrupt)? {
            let cells = Cells::from_batch(self.dtype, &batch.map_err(lake_error)?, 0)?;
            self.rows.fetch_add(cells.len() as u64, Relaxed);
            sink(&cells)?;
        }
        Ok(())
    }
}

/// Creates or replaces a tensor with a query's result: integer columns for the coordinates, then
/// one for the value. A replacement of the same rank keeps the shape and fill value, and stays
/// dense or sparse, unless `options` says otherwise. The attributes of `options` are added to those
/// that it has. It gives the transaction back, for the caller to commit.
pub async fn store(
    query: DataFrame,
    mut tx: Transaction,
    name: &str,
    options: &WriteOptions,
) -> LakeResult<Transaction> {
    let (fields, mut options, name) = (query.schema().fields().clone(), options.clone(), name.to_owned());
    let dtype = fields
        .split_last()
        .filter(|(_, dims)| dims.iter().all(|dim| dim.data_type().is_integer()))
        .and_then(|(value, _)| DType::from_arrow(value.data_type()));
    let Some(dtype) = dtype else {
        fail!(
            Invalid,
            "the query must give integer coordinates and then one column of numbers, booleans, times or text"
        )
    };
    let old = tx.find(&name)?;
    if let (Some(old), Some(given)) = (&old, &mut options.attributes) {
        *given = ndlake_core::overlaid(old.attributes_for(dtype), std::mem::take(given));
    }
    if let Some(old) = old.filter(|old| old.shape.len() + 1 == fields.len()) {
        if options.layout == LayoutChoice::Auto && options.axis_order.is_none() && !old.layout.is_sparse() {
            options.layout = LayoutChoice::Ftsf;
        }
        options.fill = options.fill.or((old.dtype == dtype).then_some(old.fill));
        options.shape.get_or_insert(old.shape);
    }
    let is_name = |name: &String| name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let dims = fields[..fields.len() - 1]
        .iter()
        .enumerate()
        .map(|(axis, dim)| Some(dim.name().clone()).filter(is_name).unwrap_or_else(|| format!("d{axis}")));
    options.dims.get_or_insert_with(|| dims.collect());
    let cells = QueryCells::new(query.execute_stream().await.map_err(lake_error)?, dtype);
    write_apart(move || tx.write(&name, Source::Sparse(&cells), &options).map(|()| tx)).await
}

#[derive(Debug)]
struct Insert {
    tensor: Tensor,
    branch: String,
    schema: SchemaRef,
}

pub(crate) fn plan(tensor: &Tensor, branch: &str, input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    let sink = Insert { tensor: tensor.clone(), branch: branch.to_owned(), schema: input.schema() };
    Arc::new(DataSinkExec::new(input, Arc::new(sink), None))
}

impl DisplayAs for Insert {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor {:?}", self.tensor.name())
    }
}

#[async_trait]
impl DataSink for Insert {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(&self, batches: SendableRecordBatchStream, _: &Arc<TaskContext>) -> Result<u64> {
        let (cells, tensor, branch) =
            (QueryCells::new(batches, self.tensor.dtype()), self.tensor.clone(), self.branch.clone());
        let write = move || {
            // From the version that the query reads, so that a change since then is a conflict.
            let mut tx = tensor.lake().begin_from(&branch, tensor.version())?;
            // Rows come in no order, so there is no last one to prefer.
            tx.on_duplicates(Duplicates::Error);
            tx.set_cells(tensor.name(), &cells)?;
            tx.commit(&format!("INSERT INTO {}", tensor.name()))?;
            note_commit();
            Ok(cells.rows.into_inner())
        };
        write_apart(write).await.map_err(external)
    }
}
