//! A ready session on one lake, within its memory budget.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use ndlake_compute::BlockFunction;
use ndlake_core::{At, Lake, Options};
use ndlake_formats::TableFile;

use crate::catalog::LakeCatalog;
use crate::context::{CATALOG, context_within};
use crate::dispatch::Dispatch;
use crate::error::{LakeResult, external, lake_error};
use crate::exec::RowSource;
use crate::rules::Fuse;
use crate::statements::SharedTransaction;
use crate::table::{Content, LakeTable};
use crate::text::{Parameters, Tokens, calls_files};
use crate::udfs::UserFunction;
use crate::views::Views;

/// A `SessionContext` whose default catalog, `lake`, is one lake.
pub struct Session {
    context: SessionContext,
    catalog: LakeCatalog,
}

impl Session {
    fn of(catalog: LakeCatalog) -> LakeResult<Self> {
        let context = context_within(catalog.snapshot().lake().options(), Fuse::default()).map_err(lake_error)?;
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

    /// Makes a Parquet, Arrow, CSV or GeoJSON file or a Delta table a table, which hides any tensor of that name. The file is
    /// opened with the lake's options.
    pub fn add_file(&self, name: &str, location: &str) -> LakeResult<()> {
        let file = TableFile::open(location, self.lake().options())?;
        let schema = file.schema();
        let table =
            LakeTable::new(Content::Ready(RowSource::File(name.to_owned(), Arc::new(file))), schema, Vec::new());
        self.catalog.tables.lock().insert(name.to_owned(), Arc::new(table));
        Ok(())
    }

    /// Adds a function that works on whole blocks of rows, inside a scan where it can. Stored views cannot call it.
    pub fn add_function(&self, name: &str, function: Arc<dyn BlockFunction>) -> LakeResult<()> {
        UserFunction::register(&self.context, name, function)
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
