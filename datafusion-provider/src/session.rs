//! A ready session on one lake, within its memory budget.

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use ndlake_core::{At, Lake};
use std::sync::Arc;

use crate::catalog::LakeCatalog;
use crate::exec::{LakeResult, external, lake_error};
use crate::parse::parse;
use crate::rules::budget;

/// With less memory than this, a partition cannot merge what it has spilled.
const PARTITION_BYTES: usize = 16 << 20;

/// A `SessionContext` whose default catalog, `lake`, is one lake.
pub struct Session {
    context: SessionContext,
    catalog: LakeCatalog,
    /// Keeps the catalog at one version while a query is planned.
    planning: tokio::sync::Mutex<()>,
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
        Ok(Session { context, catalog, planning: Default::default() })
    }

    /// The context, to add functions or other catalogs to.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// Plans a query against the newest version that the lake's handle knows.
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        let (statement, _planning) = (parse(sql)?, self.planning.lock().await);
        self.catalog.refresh().map_err(external)?;
        self.context.execute_logical_plan(self.context.state().statement_to_plan(statement).await?).await
    }
}
