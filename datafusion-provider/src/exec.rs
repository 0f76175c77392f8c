//! The one plan node. It runs a scan, reads a user's file, or carries out a statement.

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

use crate::error::{LakeResult, external, invalid};
use crate::memory::context_in;

/// A statement that changes something. Planning it does nothing.
#[async_trait]
pub(crate) trait Statement: fmt::Display + Send + Sync {
    /// Carries it out, and gives the number of rows concerned if it has one.
    async fn run(&self) -> LakeResult<Option<u64>>;
}

#[derive(Clone)]
pub(crate) enum Work {
    Scan(Arc<Scan>),
    /// A table of the user's, with its name.
    File(String, Arc<TableFile>),
    Statement(Arc<dyn Statement>),
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Work::Scan(scan) => write!(f, "{scan}"),
            Work::File(name, _) => write!(f, "table {name:?}"),
            Work::Statement(statement) => write!(f, "{statement}"),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TensorExec {
    /// Whether an operator above keeps its batches, and is charged for their memory.
    pub is_held: bool,
    work: Work,
    /// Those of the work's columns that it gives.
    columns: Arc<[usize]>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

/// Some rows in buffers of their own. An operator that holds a mere slice is charged for the whole batch.
fn copied(batch: &RecordBatch) -> Result<RecordBatch> {
    let copy =
        |column: &ArrayRef| arrow::array::make_array(datafusion::common::scalar::copy_array_data(&column.to_data()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), batch.columns().iter().map(copy).collect(), &options)?)
}

impl TensorExec {
    /// `schema` is that of the work. It has one partition, since a scan shares its work out among the cores itself.
    pub fn new(work: Work, schema: &SchemaRef, columns: &[usize]) -> Result<Self> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema.project(columns)?)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let metrics = ExecutionPlanMetricsSet::new();
        Ok(TensorExec { is_held: false, work, columns: columns.into(), properties: Arc::new(properties), metrics })
    }

    fn record(&self, counts: Counts) {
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

    /// The batches that `read` gives on a blocking thread. It is interrupted once nobody wants any more.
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
            let node = node;
            let mut send = |batch: RecordBatch| {
                let batch = batch.project(&node.columns).map_err(invalid)?;
                output_rows.add(batch.num_rows());
                for start in (0..batch.num_rows()).step_by(batch_rows) {
                    let rows = batch.slice(start, batch_rows.min(batch.num_rows() - start));
                    sender
                        .blocking_send(if node.is_held { copied(&rows) } else { Ok(rows) })
                        .map_err(|_| Error::Interrupted)?;
                }
                Ok(())
            };
            let ended = ndlake_core::with_interrupt(move || watched.is_closed(), || read(&context, &mut send));
            node.record(context.counts());
            match ended {
                Ok(()) | Err(Error::Interrupted) => Ok(()),
                Err(error) => Err(external(error)),
            }
        });
        stream.build()
    }

    fn carry_out(&self, statement: Arc<dyn Statement>) -> SendableRecordBatchStream {
        let schema = self.schema();
        let has_count = !self.columns.is_empty();
        let result = async move {
            let Some(count) = statement.run().await.map_err(external)? else { return Ok(None) };
            let columns = Vec::from_iter(has_count.then(|| Arc::new(UInt64Array::from(vec![count])) as ArrayRef));
            Ok(Some(RecordBatch::try_new_with_options(
                schema,
                columns,
                &RecordBatchOptions::new().with_row_count(Some(1)),
            )?))
        };
        let batches = futures::stream::once(result).try_filter_map(|batch| std::future::ready(Ok(batch)));
        Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches))
    }
}

impl DisplayAs for TensorExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorExec: {:?}", self.work)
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
        Ok(match self.work.clone() {
            Work::Scan(scan) => self.stream(&task, move |context, sink| scan.run(context, sink)),
            Work::File(_, file) => self.stream(&task, move |_, sink| file.read(&mut |batch| sink(batch))),
            Work::Statement(statement) => self.carry_out(statement),
        })
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let rows = match &self.work {
            Work::Scan(scan) => scan.rows(),
            Work::File(_, file) => file.rows(),
            Work::Statement(_) => 1,
        };
        Ok(Arc::new(
            Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Inexact(rows.min(1 << 40) as usize)),
        ))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
