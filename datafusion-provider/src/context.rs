//! The DataFusion context in which ndlake plans its own statements.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::optimizer::{Analyzer, AnalyzerRule};
use datafusion::prelude::{SessionConfig, SessionContext};
use ndlake_core::Options;

use crate::memory::shared_pool;
use crate::planner::TENSOR_SCHEMA;
use crate::{dialect, rules, udfs};

/// The name of a session's own catalog.
pub(crate) const CATALOG: &str = "lake";

/// With less memory than this, a partition cannot merge what it has spilled.
const PARTITION_BYTES: usize = 16 << 20;

/// A context with ndlake's dialect, rules and functions, but no catalog yet.
pub(crate) fn context_within(options: &Options, fuse: rules::Fuse) -> Result<SessionContext> {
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
        .with_optimizer_rule(Arc::new(fuse))
        .with_physical_optimizer_rules(rules::budget::with_default_rules(pool))
        .with_query_planner(Arc::new(rules::Resolving));

    let context = SessionContext::new_with_state(state.build());
    udfs::register_for_tables(&context);
    udfs::register_for_sessions(&context);
    Ok(context)
}
