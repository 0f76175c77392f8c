//! [`TensorExec`], the crate's only physical plan node. It runs a scan, reads a user's file, or executes a statement.
//!
//! A *scan* is the compute engine's description of some rows, with any filters and aggregates that were moved into it.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::stats::{Precision, Statistics};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs,
};
use futures::TryStreamExt;
use ndlake_compute::{Context, Counts, Scan};
use ndlake_core::Error;
use ndlake_formats::TableFile;

use crate::error::{LakeResult, external, wrong_query};
use crate::memory::context_in;

/// A statement that changes something. Planning it does nothing.
#[async_trait]
pub(crate) trait Statement: fmt::Display + Send + Sync {
    /// Executes the statement, and returns the number of rows affected if the statement reports one.
    async fn run(&self) -> LakeResult<Option<u64>>;
}

/// Where the rows of a [`TensorExec`] come from.
#[derive(Clone)]
pub(crate) enum RowSource {
    Scan(Arc<Scan>),
    /// A file that the user has added as a table, with the table's name.
    File(String, Arc<TableFile>),
    Statement(Arc<dyn Statement>),
}

impl fmt::Debug for RowSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            RowSource::Scan(scan) => write!(f, "{scan}"),
            RowSource::File(name, _) => write!(f, "table {name:?}"),
            RowSource::Statement(statement) => write!(f, "{statement}"),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TensorExec {
    /// Whether an operator above keeps the node's batches, and is charged for their memory.
    pub is_held: bool,
    source: RowSource,
    /// The columns of the source that the node returns.
    columns: Arc<[usize]>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

/// Copies a batch into buffers of its own. An operator that holds a mere slice is charged for the whole buffer.
fn copied(batch: &RecordBatch) -> Result<RecordBatch> {
    let copy =
        |column: &ArrayRef| arrow::array::make_array(datafusion::common::scalar::copy_array_data(&column.to_data()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), batch.columns().iter().map(copy).collect(), &options)?)
}

impl TensorExec {
    /// `schema` is that of the source. The node has one partition, since a scan spreads over the cores by itself.
    pub fn new(source: RowSource, schema: &SchemaRef, columns: &[usize]) -> Result<Self> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema.project(columns)?)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let metrics = ExecutionPlanMetricsSet::new();
        Ok(TensorExec { is_held: false, source, columns: columns.into(), properties: Arc::new(properties), metrics })
    }

    fn record_metrics(&self, counts: Counts) {
        let all = [
            ("chunks_read", counts.chunks_read),
            ("bytes_fetched", counts.bytes_fetched),
            ("chunks_skipped", counts.chunks_skipped),
            ("chunks_from_statistics", counts.chunks_from_statistics),
        ];
        for (name, count) in all {
            MetricBuilder::new(&self.metrics).counter(name, 0).add(count as usize);
        }
    }

    /// The batches that `read` produces on a blocking thread. Dropping the stream interrupts `read`.
    fn stream(
        &self,
        task: &TaskContext,
        read: impl FnOnce(&Context, &mut dyn FnMut(RecordBatch) -> LakeResult<()>) -> LakeResult<()> + Send + 'static,
    ) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStream::builder(self.schema(), 8);
        let sender = stream.tx();
        let watched = stream.tx();
        let batch_rows = task.session_config().batch_size();
        let context = context_in(task.memory_pool());
        let output_rows = MetricBuilder::new(&self.metrics).output_rows(0);
        let node = self.clone();
        let busy = crate::runtime::busy();

        stream.spawn_blocking(move || {
            let _busy = busy;
            // Locals are dropped in reverse order, so the thread counts as busy until the node is freed.
            let node = node;
            let mut send = |batch: RecordBatch| {
                let batch = batch.project(&node.columns).map_err(wrong_query)?;
                output_rows.add(batch.num_rows());
                for start in (0..batch.num_rows()).step_by(batch_rows) {
                    let rows = batch.slice(start, batch_rows.min(batch.num_rows() - start));
                    let rows = if node.is_held { copied(&rows) } else { Ok(rows) };
                    sender.blocking_send(rows).map_err(|_| Error::Interrupted)?;
                }
                Ok(())
            };

            let ended = ndlake_core::with_interrupt(move || watched.is_closed(), || read(&context, &mut send));
            node.record_metrics(context.counts());
            match ended {
                Ok(()) | Err(Error::Interrupted) => Ok(()),
                Err(error) => Err(external(error)),
            }
        });
        stream.build()
    }

    fn execute_statement(&self, statement: Arc<dyn Statement>) -> SendableRecordBatchStream {
        let schema = self.schema();
        let has_count = !self.columns.is_empty();
        let result = async move {
            let Some(count) = statement.run().await.map_err(external)? else { return Ok(None) };
            let columns =
                if has_count { vec![Arc::new(UInt64Array::from(vec![count])) as ArrayRef] } else { Vec::new() };
            let one_row = RecordBatchOptions::new().with_row_count(Some(1));
            Ok(Some(RecordBatch::try_new_with_options(schema, columns, &one_row)?))
        };
        let batches = futures::stream::once(result).try_filter_map(|batch| std::future::ready(Ok(batch)));
        Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches))
    }
}

impl DisplayAs for TensorExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorExec: {:?}", self.source)
    }
}

impl ExecutionPlan for TensorExec {
    fn name(&self) -> &str {
        "TensorExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, _: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        Ok(match self.source.clone() {
            RowSource::Scan(scan) => self.stream(&task, move |context, sink| scan.run(context, sink)),
            RowSource::File(_, file) => self.stream(&task, move |_, sink| file.read(&mut |batch| sink(batch))),
            RowSource::Statement(statement) => self.execute_statement(statement),
        })
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let rows = match &self.source {
            RowSource::Scan(scan) => scan.rows(),
            RowSource::File(_, file) => file.rows(),
            RowSource::Statement(_) => 1,
        };
        let estimate = Precision::Inexact(rows.min(1 << 40) as usize);
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(estimate)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
