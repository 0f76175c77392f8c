//! Executes and explains `CREATE`, `REFRESH` and `DROP MATERIALIZED VIEW`.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use async_trait::async_trait;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use ndlake_core::{Snapshot, fail};
use ndlake_dataset::materialized_views;

use super::commits::{refresh_branch, take_back, unless_failed};
use super::plan::Planned;
use super::refresh::{Refresher, about, earlier, find};
use crate::error::{LakeResult, lake_error, wrong_query};
use crate::exec::Statement;
use crate::runtime::write_apart;
use crate::statements::view::ViewOptions;
use crate::statements::{Destination, SharedTransaction};
use crate::text::Definition;

pub(crate) enum Change {
    /// It replaces a view of that name.
    Create {
        name: String,
        definition: Definition,
    },
    Refresh {
        name: String,
    },
    Drop {
        name: String,
        cascades: bool,
    },
}

pub(crate) struct ViewStatement {
    pub destination: Destination,
    pub change: Change,
}

impl Change {
    async fn make(&self, tx: &SharedTransaction) -> LakeResult<()> {
        let mut refresher = Refresher::new(tx)?;
        match self {
            Change::Create { name, definition } => refresher.create(name, definition).await,
            Change::Refresh { name } => {
                refresher.refresh(Some(name), &BTreeSet::new()).await.map_err(|failure| failure.error)
            }
            Change::Drop { name, cascades } => refresher.drop_view(name, *cascades).await,
        }
    }
}

impl fmt::Display for ViewStatement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, name) = match &self.change {
            Change::Create { name, .. } => ("CREATE", name),
            Change::Refresh { name } => ("REFRESH", name),
            Change::Drop { name, .. } => ("DROP", name),
        };
        write!(f, "{verb} MATERIALIZED VIEW {name}")
    }
}

#[async_trait]
impl Statement for ViewStatement {
    async fn run(&self) -> LakeResult<Option<u64>> {
        match (&self.destination, &self.change) {
            (Destination::Open(tx), change) => change.make(tx).await?,
            (Destination::Branch { base, branch }, Change::Refresh { name }) => {
                unless_failed(refresh_branch(base.lake(), branch, Some(name)).await?)?;
            }
            (Destination::Branch { base, branch }, change) => {
                let shared = SharedTransaction::new(base.lake().begin_from(branch, base.version().number)?);
                change.make(&shared).await?;
                let tx = take_back(&shared)?;
                let message = self.to_string();
                write_apart(true, move || tx.commit(&message)).await?;
            }
        }
        Ok(None)
    }
}

fn method(obstacle: Option<&str>) -> String {
    match obstacle {
        Some(reason) => format!("whole: {reason}"),
        None => "incremental: only the cells that a change can reach are computed".to_owned(),
    }
}

/// The rows of `EXPLAIN`, which say how a view is refreshed and what it reads.
pub(crate) async fn explain(snapshot: &Snapshot, change: &Change) -> LakeResult<LogicalPlan> {
    let mut rows = Vec::new();
    let planned = match change {
        Change::Drop { .. } => fail!(Query, "EXPLAIN takes CREATE or REFRESH of a materialized view, and not DROP"),
        Change::Create { definition, .. } => {
            ViewOptions::of(&definition.options)?;
            let planned = Planned::of(snapshot, &definition.query).await?;
            rows.push(("refresh", method(planned.obstacle())));
            planned
        }
        Change::Refresh { name } => {
            let views = materialized_views(snapshot)?;
            let view = find(&views, name)?;
            let definition = Definition::parse(&view.derivation.definition).map_err(lake_error)?;
            let planned = Planned::of(snapshot, &definition.query).await.map_err(about(name))?;
            let is_lost = earlier(snapshot, view, &definition, &planned).await?.is_none();
            let lost = is_lost.then_some("what the last refresh saw has expired, or had other columns");
            rows.push(("refresh", method(planned.obstacle().or(lost))));
            let state = if view.is_stale { "stale" } else { "up to date" };
            rows.push(("state", format!("{state}; it reflects version {}", view.source_version())));
            planned
        }
    };

    let mut sources = Vec::new();
    for name in &planned.sources {
        if name.ends_with('/') || snapshot.find_tensor(name)?.is_some() {
            sources.push(name.trim_end_matches('/'));
        }
    }
    rows.push(("sources", sources.join(", ")));

    let (kinds, texts): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    let columns: [(_, ArrayRef); 2] =
        [("plan_type", Arc::new(StringArray::from(kinds))), ("plan", Arc::new(StringArray::from(texts)))];
    let batch = RecordBatch::try_from_iter(columns).map_err(wrong_query)?;
    let table = MemTable::try_new(batch.schema(), vec![vec![batch]]).map_err(lake_error)?;
    let scan = LogicalPlanBuilder::scan("explain", provider_as_source(Arc::new(table)), None);
    scan.and_then(LogicalPlanBuilder::build).map_err(lake_error)
}
