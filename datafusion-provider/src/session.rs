//! A ready session on one lake, within its memory budget.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{Analyzer, AnalyzerRule};
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use ndlake_core::{At, Lake, Options};
use ndlake_formats::TableFile;

use crate::catalog::LakeCatalog;
use crate::dispatch::{CATALOG, Dispatch};
use crate::error::{LakeResult, external, lake_error};
use crate::exec::RowSource;
use crate::memory::shared_pool;
use crate::planner::TENSOR_SCHEMA;
use crate::statements::SharedTransaction;
use crate::table::{Content, LakeTable};
use crate::text::{Parameters, Tokens, calls_files};
use crate::views::Views;
use crate::{dialect, rules, udfs};

/// With less memory than this, a partition cannot merge what it has spilled.
const PARTITION_BYTES: usize = 16 << 20;

/// A context with ndlake's dialect, rules and functions, but no catalog yet.
fn context_within(options: &Options) -> Result<SessionContext> {
    // DataFusion's operators get half of the budget. The other half is for the lake's cache and for the chunks
    // that are being read.
    let pool = (options.memory_budget / 2).max(PARTITION_BYTES / 4);
    let config = SessionConfig::new()
        .with_default_catalog_and_schema(CATALOG, TENSOR_SCHEMA)
        .with_information_schema(true)
        .set_str("datafusion.sql_parser.default_null_ordering", "nulls_last");
    let partitions = config.target_partitions().min(pool.div_ceil(PARTITION_BYTES));
    let config = config
        .with_target_partitions(partitions)
        .with_sort_spill_reservation_bytes((pool / partitions / 16).min(10 << 20));

    let runtime = RuntimeEnvBuilder::new()
        .with_memory_pool(shared_pool(pool))
        .with_max_temp_directory_size(u64::MAX)
        .with_max_spill_merge_fan_in(32)
        .build_arc()?;

    let own_analysis: [Arc<dyn AnalyzerRule + Send + Sync>; 2] =
        [Arc::new(dialect::Tables), Arc::new(dialect::Dialect)];
    let state = SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime)
        .with_default_features()
        .with_analyzer_rules(own_analysis.into_iter().chain(Analyzer::new().rules).collect())
        .with_optimizer_rule(Arc::new(rules::Fuse))
        .with_physical_optimizer_rules(rules::budget::with_default_rules(pool))
        .with_query_planner(Arc::new(rules::Resolving));

    let context = SessionContext::new_with_state(state.build());
    udfs::register_for_tables(&context);
    udfs::register_for_sessions(&context);
    Ok(context)
}

/// A `SessionContext` whose default catalog, `lake`, is one lake.
pub struct Session {
    context: SessionContext,
    catalog: LakeCatalog,
}

impl Session {
    fn of(catalog: LakeCatalog) -> LakeResult<Self> {
        let context = context_within(catalog.snapshot().lake().options()).map_err(lake_error)?;
        catalog.register(&context, CATALOG).map_err(lake_error)?;
        Ok(Session { context, catalog })
    }

    /// A session on the head of `main`.
    pub fn new(lake: &Lake) -> LakeResult<Self> {
        Session::at(lake, At::Head)
    }

    /// A session on a version, tag or branch. Only a branch can be changed.
    pub fn at(lake: &Lake, at: impl Into<At>) -> LakeResult<Self> {
        Session::of(LakeCatalog::new(lake, at)?)
    }

    /// A session whose queries see the changes of a transaction, and whose statements add to them.
    pub fn in_transaction(transaction: &SharedTransaction) -> LakeResult<Self> {
        let snapshot = transaction.with(|tx| tx.base().cloned().map_or_else(|| tx.preview(), Ok))?;
        Session::of(LakeCatalog::showing(snapshot, At::Head, Some(transaction.clone())))
    }

    /// A session without tensors, for `files(...)` and tables of your own.
    pub fn without_lake(options: &Options) -> LakeResult<Self> {
        let lake = Lake::temporary(options.clone())?;
        Session::at(&lake, lake.begin()?.commit("")?.number)
    }

    /// [`Session::at`], unless the lake does not exist and `sql` calls `files(...)`.
    pub fn for_query(lake: &Lake, at: impl Into<At>, sql: &str) -> LakeResult<Self> {
        let at = at.into();
        let is_head = at == At::Head || at == At::parse("main");
        if !lake.exists() && is_head && calls_files(sql) {
            Session::without_lake(lake.options())
        } else {
            Session::at(lake, at)
        }
    }

    /// The lake that the session queries.
    pub fn lake(&self) -> Lake {
        self.catalog.snapshot().lake().clone()
    }

    /// The context, to add functions or other catalogs to.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// Replaces the session's temporary views with a set that other sessions can share.
    pub fn with_views(self, views: Views) -> Self {
        *self.catalog.views.lock() = views;
        self
    }

    /// Makes some rows a table, which hides any tensor of that name.
    pub fn add_table(&self, name: &str, schema: SchemaRef, batches: Vec<RecordBatch>) -> LakeResult<()> {
        let table = MemTable::try_new(schema, vec![batches]).map_err(lake_error)?;
        self.catalog.tables.lock().insert(name.to_owned(), Arc::new(table));
        Ok(())
    }

    /// Makes a Parquet, Arrow or CSV file or a Delta table a table, which hides any tensor of that name. The file is
    /// opened with the lake's options.
    pub fn add_file(&self, name: &str, location: &str) -> LakeResult<()> {
        let file = TableFile::open(location, self.lake().options())?;
        let schema = file.schema();
        let table =
            LakeTable::new(Content::Ready(RowSource::File(name.to_owned(), Arc::new(file))), schema, Vec::new());
        self.catalog.tables.lock().insert(name.to_owned(), Arc::new(table));
        Ok(())
    }

    /// Plans a statement against the newest version that the lake's handle knows. A statement that changes the lake
    /// does so when the frame is executed, for example by `collect`.
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        self.sql_with(sql, &Parameters::new()).await
    }

    /// [`Session::sql`] with values for `$name`, `$1` or `?`.
    pub async fn sql_with(&self, sql: &str, parameters: &Parameters) -> Result<DataFrame> {
        let tokens = Tokens::new(sql, parameters)?;
        self.catalog.refresh().map_err(external)?;
        let state = self.context.state();
        match Dispatch::new(&self.catalog, &state, &tokens).plan().await.map_err(external)? {
            // DataFusion's own statements, such as `SET`, change the context and not the lake.
            plan @ (LogicalPlan::Ddl(_) | LogicalPlan::Statement(_)) => self.context.execute_logical_plan(plan).await,
            plan => Ok(DataFrame::new(state, plan)),
        }
    }
}
