//! A ready session on one lake, within its memory budget.

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use ndlake_core::{At, Lake, Options};
use std::sync::Arc;

use crate::catalog::LakeCatalog;
use crate::exec::{LakeResult, external, lake_error};
use crate::rules::budget;

use crate::exec::{Produced, Sink};
use crate::parameters::Parameters;
use crate::parse::{calls_files, parse_with};
use crate::results::change::Changed;
use crate::results::store;
use crate::runtime::{note_commit, write_apart};
use crate::views::Views;
use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, TableReference, plan_err};
use datafusion::datasource::MemTable;
use datafusion::logical_expr::{DdlStatement, DmlStatement, EmptyRelation, LogicalPlan, WriteOp};
use ndlake_core::WriteOptions;

/// With less memory than this, a partition cannot merge what it has spilled.
const PARTITION_BYTES: usize = 16 << 20;

/// A `SessionContext` whose default catalog, `lake`, is one lake.
pub struct Session {
    context: SessionContext,
    catalog: LakeCatalog,
    /// Keeps the catalog at one version while a query is planned.
    planning: tokio::sync::Mutex<()>,
    views: Views,
}

impl Session {
    /// A session on the head of `main`.
    pub fn new(lake: &Lake) -> LakeResult<Self> {
        Session::at(lake, At::Head)
    }

    /// A session on a version, tag or branch. `INSERT` needs a branch.
    pub fn at(lake: &Lake, at: impl Into<At>) -> LakeResult<Self> {
        // The other half is for the lake's cache and for the chunks that are being read.
        let pool = (lake.options().memory_budget / 2).max(PARTITION_BYTES / 4);
        let config = SessionConfig::new()
            .with_default_catalog_and_schema("lake", crate::planner::TENSOR_SCHEMA)
            .with_information_schema(true);
        let partitions = config.target_partitions().min(pool.div_ceil(PARTITION_BYTES));
        let config = config
            .with_target_partitions(partitions)
            .with_sort_spill_reservation_bytes((pool / partitions / 16).min(10 << 20));
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(pool)))
            .with_max_temp_directory_size(u64::MAX)
            .with_max_spill_merge_fan_in(32)
            .build_arc()
            .map_err(lake_error)?;
        let state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime)
            .with_default_features()
            .with_physical_optimizer_rules(budget::with_default_rules(pool));
        let (context, catalog) = (SessionContext::new_with_state(state.build()), LakeCatalog::new(lake, at)?);
        catalog.register(&context, "lake").map_err(lake_error)?;
        Ok(Session { context, catalog, planning: Default::default(), views: Views::default() })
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

    /// The lake that it queries.
    pub fn lake(&self) -> Lake {
        self.catalog.snapshot().lake().clone()
    }

    /// The context, to add functions or other catalogs to.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// The session with views that it shares with others, in place of its own.
    pub fn with_views(self, views: Views) -> Self {
        Session { views, ..self }
    }

    /// Makes some rows a table, which hides any tensor of that name.
    pub fn add_table(&self, name: &str, schema: SchemaRef, batches: Vec<RecordBatch>) -> LakeResult<()> {
        let table = MemTable::try_new(schema, vec![batches]).map_err(lake_error)?;
        self.catalog.extras.lock().insert(name.to_owned(), Ok(Arc::new(table)));
        Ok(())
    }

    /// The same for a Parquet, Arrow or CSV file or a Delta table, which is reached as the lake is.
    pub fn add_file(&self, name: &str, location: &str) -> LakeResult<()> {
        let file = ndlake_formats::TableFile::open(location, self.catalog.snapshot().lake().options())?;
        let (schema, rows) = (file.schema(), file.rows());
        let produce = move |sink: &mut Sink| {
            file.read(&mut |batch| sink.send(batch.num_rows(), |column| Ok(batch.column(column).clone())))
        };
        let table = Produced::new(format!("table {name:?}"), schema, false, produce).with_rows(rows).of_a_file();
        self.catalog.extras.lock().insert(name.to_owned(), Ok(Arc::new(table)));
        Ok(())
    }

    /// Plans a query against the newest version that the lake's handle knows. `CREATE`, `UPDATE` and `DELETE`
    /// are carried out at once.
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        self.sql_with(sql, &Parameters::new()).await
    }

    /// [`Session::sql`] with values for `$name`, `$1` or `?`.
    pub async fn sql_with(&self, sql: &str, parameters: &Parameters) -> Result<DataFrame> {
        let (statement, planning) = (parse_with(sql, parameters)?, self.planning.lock().await);
        self.catalog.refresh().map_err(external)?;
        let (state, snapshot) = (self.context.state(), self.catalog.snapshot());
        self.views.plan(&state, &self.catalog).await;
        let plan = state.statement_to_plan(statement.clone()).await?;
        drop(planning);
        let rows = |plan: &Arc<LogicalPlan>| DataFrame::new(state.clone(), (**plan).clone());
        match &plan {
            LogicalPlan::Dml(change @ DmlStatement { op: WriteOp::Update | WriteOp::Delete, .. })
                if self.is_ours(&change.table_name) =>
            {
                let name = change.table_name.table();
                let target =
                    Changed { branch: self.branch_for(name)?, tensor: snapshot.tensor(name).map_err(external)? };
                let count = if change.op == WriteOp::Update {
                    target.update(rows(&change.input)).await
                } else {
                    target.delete(rows(&change.input)).await
                };
                let count: ArrayRef = Arc::new(UInt64Array::from(vec![count.map_err(external)?]));
                return self.context.read_batch(RecordBatch::try_from_iter([("count", count)])?);
            }
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) if self.is_ours(&create.name) => {
                let (name, options) = (create.name.table(), WriteOptions::default());
                let mut tx =
                    snapshot.lake().begin_from(&self.branch_for(name)?, snapshot.version().number).map_err(external)?;
                match tx.find(name).map_err(external)? {
                    _ if matches!(&*create.input, LogicalPlan::EmptyRelation(_)) => {
                        return plan_err!("a tensor is made from a query: CREATE TABLE name AS SELECT ...");
                    }
                    Some(_) if create.if_not_exists => return self.context.execute_logical_plan(nothing()).await,
                    Some(_) if create.or_replace => tx.remove(name).map_err(external)?,
                    Some(_) => return plan_err!("the tensor {name:?} exists; use CREATE OR REPLACE TABLE"),
                    None => {}
                }
                let (tx, message) = (
                    store::write(rows(&create.input), tx, name.to_owned(), options, true).await.map_err(external)?,
                    format!("CREATE TABLE {name}"),
                );
                write_apart(move || tx.commit(&message).map(|_| note_commit())).await.map_err(external)?;
            }
            LogicalPlan::Ddl(DdlStatement::CreateView(view)) if self.is_ours(&view.name) => {
                let name = view.name.table();
                let may_replace = view.or_replace && self.views.0.lock().contains_key(name);
                if !may_replace && self.context.table_exist(view.name.clone())? {
                    return plan_err!("there is a tensor, a table or a view called {name:?}");
                }
                self.views.0.lock().insert(name.to_owned(), statement);
            }
            LogicalPlan::Ddl(DdlStatement::DropView(view)) if self.is_ours(&view.name) => {
                match self.views.0.lock().remove(view.name.table()) {
                    Some(_) => drop(self.catalog.extras.lock().remove(view.name.table())),
                    None if view.if_exists => {}
                    None => return plan_err!("there is no view {:?}", view.name.table()),
                }
            }
            _ => return self.context.execute_logical_plan(plan).await,
        }
        self.context.execute_logical_plan(nothing()).await
    }

    fn is_ours(&self, name: &TableReference) -> bool {
        name.catalog().is_none_or(|catalog| catalog == "lake")
            && name.schema().is_none_or(|schema| schema == crate::planner::TENSOR_SCHEMA)
    }

    /// The branch on which the tensor `name` can be written.
    fn branch_for(&self, name: &str) -> Result<String> {
        if self.catalog.extras.lock().contains_key(name) {
            return plan_err!("{name:?} is a view or a table of yours, and only tensors can be written");
        }
        self.catalog
            .branch()
            .map_err(external)?
            .map_or_else(|| plan_err!("this version is read-only; a change needs the head of a branch"), Ok)
    }
}

/// What a statement without a result gives.
fn nothing() -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: Arc::new(DFSchema::empty()) })
}
