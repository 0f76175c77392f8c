//! The one physical operator: it runs a blocking producer of batches for each partition.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::TableReference;
use datafusion::common::stats::{Precision, Statistics};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::provider_as_source;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::StatisticsArgs;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use ndlake_core::{Error, ReadStats};
use tokio::sync::mpsc::Sender;

pub(crate) type LakeResult<T> = ndlake_core::Result<T>;

pub(crate) fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// The lake's own error if that is why a query failed; otherwise DataFusion's, in the nearest class.
pub fn lake_error(error: DataFusionError) -> Error {
    Error::within(&error).unwrap_or_else(|| match error.find_root() {
        DataFusionError::SQL(cause, _) => invalid(cause),
        DataFusionError::ResourcesExhausted(cause) => Error::Limit(format!(
            "the query needs more than the memory budget, in a step that cannot spill to disk; raise the budget or select less ({})", cause.lines().next().unwrap_or_default())),
        DataFusionError::IoError(cause) => Error::io(std::env::temp_dir(), cause),
        DataFusionError::ArrowError(cause, _) if let arrow::error::ArrowError::IoError(_, cause) = &**cause => Error::io(std::env::temp_dir(), cause),
        _ => invalid(error.strip_backtrace()),
    })
}

/// What a table function gives.
pub(crate) type Provider = Arc<dyn TableProvider>;

/// How many cells a partition turns into rows at a time.
pub(crate) fn cells_at_once(tensor: &ndlake_core::Tensor) -> u64 {
    (tensor.lake().options().memory_budget as u64 / (16 * tensor.spec().cell_bytes().max(16))).clamp(1, 1 << 21)
}

pub(crate) fn threads() -> usize {
    static COUNT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *COUNT.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// Whether a read costs no round trip.
pub(crate) fn is_near(lake: &ndlake_core::Lake) -> bool {
    ndlake_core::local_path(lake.location()).is_ok_and(|path| path.is_some())
}

/// Some rows in buffers of their own. An operator that holds a mere slice is charged for the whole batch.
fn copy_rows(batch: &RecordBatch, start: usize, len: usize) -> Result<RecordBatch> {
    if len == batch.num_rows() {
        return Ok(batch.clone());
    }
    let copy = |column: &ArrayRef| {
        arrow::array::make_array(datafusion::common::scalar::copy_array_data(&column.slice(start, len).to_data()))
    };
    let options = RecordBatchOptions::new().with_row_count(Some(len));
    Ok(RecordBatch::try_new_with_options(batch.schema(), batch.columns().iter().map(copy).collect(), &options)?)
}

pub(crate) fn invalid(cause: impl fmt::Display) -> Error {
    Error::Invalid(cause.to_string())
}

/// Where one partition's rows go.
pub(crate) struct Sink {
    pub partition: usize,
    pub partitions: usize,
    /// The table's columns that are wanted, in order.
    pub columns: Arc<[usize]>,
    schema: SchemaRef,
    sender: Sender<Result<RecordBatch>>,
    batch_rows: usize,
    is_held: bool,
    /// How many more rows a limit leaves room for.
    room: usize,
    counters: [Count; 5],
}

impl Sink {
    /// Sends `rows` rows of the wanted columns. [`Error::Interrupted`] says that no more are wanted.
    pub fn send(&mut self, rows: usize, mut column: impl FnMut(usize) -> LakeResult<ArrayRef>) -> LakeResult<()> {
        let columns = self.columns.iter().map(|&index| column(index)).collect::<LakeResult<_>>()?;
        let batch = RecordBatch::try_new_with_options(
            self.schema.clone(),
            columns,
            &RecordBatchOptions::new().with_row_count(Some(rows)),
        )
        .map_err(invalid)?;
        let rows = rows.min(self.room);
        self.room -= rows;
        self.counters[0].add(rows);
        let mut starts = (0..rows).step_by(self.batch_rows);
        let sent = starts.try_for_each(|start| {
            let len = self.batch_rows.min(rows - start);
            self.sender
                .blocking_send(if self.is_held { copy_rows(&batch, start, len) } else { Ok(batch.slice(start, len)) })
                .map_err(drop)
        });
        if sent.is_err() || self.room == 0 { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn wants(&self, column: usize) -> bool {
        self.columns.contains(&column)
    }

    /// Whether the `number`-th piece of work is this partition's.
    pub fn owns(&self, number: usize) -> bool {
        number % self.partitions == self.partition
    }

    pub fn count_read(&self, stats: ReadStats) {
        self.counters[1].add(stats.chunks as usize);
        self.counters[2].add(stats.payload_bytes as usize);
    }

    pub fn count_skipped(&self, chunks: u64) {
        self.counters[3].add(chunks as usize);
    }

    pub fn count_summarised(&self, chunks: u64) {
        self.counters[4].add(chunks as usize);
    }

    /// Counts what `work` reads from `lake`, for calls that do not say. Reads that run beside it
    /// on the same handle are counted too.
    pub fn counting<T>(&mut self, lake: &ndlake_core::Lake, work: impl FnOnce(&mut Sink) -> T) -> T {
        let (before, result, after) = (lake.stats(), work(self), lake.stats());
        self.counters[1].add((after.chunks_read - before.chunks_read) as usize);
        self.counters[2].add((after.payload_bytes - before.payload_bytes) as usize);
        result
    }
}

type Produce = Arc<dyn Fn(&mut Sink) -> LakeResult<()> + Send + Sync>;

/// Rows from a function, as a table that takes a projection and a limit.
#[derive(Clone)]
pub(crate) struct Produced {
    description: String,
    schema: SchemaRef,
    /// Whether the function divides its work by [`Sink::owns`].
    is_parallel: bool,
    /// About the most rows that it gives, for the choice of a join.
    pub rows: Option<u64>,
    /// Whether it is a table that the user has named.
    pub is_a_file: bool,
    produce: Produce,
}

impl Produced {
    pub fn new(
        description: String,
        schema: SchemaRef,
        is_parallel: bool,
        produce: impl Fn(&mut Sink) -> LakeResult<()> + Send + Sync + 'static,
    ) -> Self {
        Produced { description, schema, is_parallel, rows: None, is_a_file: false, produce: Arc::new(produce) }
    }

    pub fn of_a_file(self) -> Self {
        Produced { is_a_file: true, ..self }
    }

    pub fn with_rows(self, rows: u64) -> Self {
        Produced { rows: Some(rows), ..self }
    }
}

impl fmt::Debug for Produced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

#[async_trait]
impl TableProvider for Produced {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns: Arc<[usize]> =
            projection.map_or_else(|| (0..self.schema.fields().len()).collect(), |columns| columns[..].into());
        let partitions = if self.is_parallel && limit.is_none() { state.config().target_partitions() } else { 1 };
        let equivalences = EquivalenceProperties::new(Arc::new(self.schema.project(&columns)?));
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Arc::new(TensorExec {
            is_held: false,
            source: self.clone(),
            columns,
            limit,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TensorExec {
    /// Whether an operator above keeps its batches, and is charged for their memory.
    pub is_held: bool,
    source: Produced,
    columns: Arc<[usize]>,
    limit: Option<usize>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl DisplayAs for TensorExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorExec: {}", self.source.description)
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

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut stream = RecordBatchReceiverStream::builder(self.schema(), 2);
        let metric = || MetricBuilder::new(&self.metrics);
        let [read, bytes, skipped, summarised] =
            ["chunks_read", "bytes_fetched", "chunks_skipped", "chunks_from_statistics"]
                .map(|name| metric().counter(name, partition));
        let mut sink = Sink {
            partition,
            partitions: self.properties.partitioning.partition_count(),
            columns: self.columns.clone(),
            schema: self.schema(),
            sender: stream.tx(),
            batch_rows: context.session_config().batch_size(),
            is_held: self.is_held,
            room: self.limit.unwrap_or(usize::MAX),
            counters: [metric().output_rows(partition), read, bytes, skipped, summarised],
        };
        let (produce, sender) = (self.source.produce.clone(), stream.tx());
        stream.spawn_blocking(move || {
            match ndlake_core::with_interrupt(move || sender.is_closed(), || produce(&mut sink)) {
                Ok(()) | Err(Error::Interrupted) => Ok(()),
                Err(error) => Err(external(error)),
            }
        });
        Ok(stream.build())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let rows = self.source.rows.map(|rows| rows.min(1 << 40) as usize);
        let rows = rows.map_or(Precision::Absent, |rows| Precision::Inexact(rows.min(self.limit.unwrap_or(rows))));
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

pub(crate) fn scan_of(name: &str, table: Provider) -> LakeResult<LogicalPlan> {
    let scan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table), None);
    scan.and_then(LogicalPlanBuilder::build).map_err(lake_error)
}
