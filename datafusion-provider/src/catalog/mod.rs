//! A lake as a DataFusion catalog. This file has the catalog's state and its registration in a context.

mod lookup;
mod plan;
mod schema;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use datafusion::catalog::TableProvider;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use ndlake_core::{At, Lake, RefKind, Snapshot, fail};
use parking_lot::{Mutex, RwLock};

use crate::error::LakeResult;
use crate::planner::{Planner, TableLookup};
use crate::planning::Planning;
use crate::statements::{Destination, SharedTransaction};
use crate::views::Views;
use crate::{dialect, rules, udfs};

type Provider = Arc<dyn TableProvider>;

/// The tensors, groups and views of one version in the schema `public`, and the system tables in `ndlake`.
///
/// The catalog stays at that version until [`LakeCatalog::refresh`], so a query never sees two versions.
#[derive(Clone)]
pub struct LakeCatalog {
    at: At,
    /// The open transaction whose changes the catalog shows, if any.
    transaction: Option<SharedTransaction>,
    snapshot: Arc<Mutex<Snapshot>>,
    /// The tables that the user has added. These and the temporary views hide anything stored under the same name.
    pub(crate) tables: Arc<Mutex<BTreeMap<String, Provider>>>,
    pub(crate) views: Arc<Mutex<Views>>,
    /// The state of the context in which the catalog is registered. Views are planned in that state.
    state: Arc<Mutex<Weak<RwLock<SessionState>>>>,
}

impl std::fmt::Debug for LakeCatalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("LakeCatalog").field(self.snapshot().lake()).field(&self.at).finish()
    }
}

impl LakeCatalog {
    /// A catalog of `lake` at a version, tag or branch.
    pub fn new(lake: &Lake, at: impl Into<At>) -> LakeResult<Self> {
        let at = at.into();
        Ok(LakeCatalog::showing(lake.at(at.clone())?, at, None))
    }

    pub(crate) fn showing(snapshot: Snapshot, at: At, transaction: Option<SharedTransaction>) -> Self {
        let snapshot = Arc::new(Mutex::new(snapshot));
        LakeCatalog { at, transaction, snapshot, tables: Arc::default(), views: Arc::default(), state: Arc::default() }
    }

    /// The version that queries see.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot.lock().clone()
    }

    /// Moves to the newest version of the branch that the lake's handle knows.
    pub fn refresh(&self) -> LakeResult<()> {
        let newest = match &self.transaction {
            Some(transaction) => transaction.with(|tx| tx.preview())?,
            None => self.snapshot().lake().at(self.at.clone())?,
        };
        *self.snapshot.lock() = newest;
        Ok(())
    }

    /// Adds the catalog to `context` under `name`, with the table functions and the rules that its tables need.
    /// The context keeps its own dialect. For `VERSION AS OF`, read queries with [`parse`](crate::parse()).
    pub fn register(&self, context: &SessionContext, name: &str) -> Result<()> {
        let state = context.state_ref();
        let is_default = state.read().config().options().catalog.default_catalog == name;
        let has_rules = state.read().analyzer().rules.iter().any(|rule| rule.name() == dialect::Tables::NAME);

        context.register_catalog(name, Arc::new(self.clone()));
        if !has_rules {
            context.add_analyzer_rule(Arc::new(dialect::Tables));
            context.add_optimizer_rule(Arc::new(rules::Fuse::default()));
            udfs::register_for_tables(context);
        }

        *self.state.lock() = context.state_weak_ref();
        context.register_relation_planner(Arc::new(Planner {
            tables: Arc::new(self.clone()),
            name: name.to_owned(),
            is_default,
        }))
    }

    /// Where to write the changes that a statement computes from `snapshot`; `None` if the catalog is read-only.
    pub(crate) fn destination(&self, snapshot: &Snapshot) -> LakeResult<Option<Destination>> {
        let is_branch = |name: &str| -> LakeResult<bool> {
            let refs = snapshot.lake().refs()?;
            Ok(refs.iter().any(|found| found.kind == RefKind::Branch && found.name == name))
        };
        let branch = match (&self.transaction, &self.at) {
            (Some(transaction), _) => return Ok(Some(Destination::Open(transaction.clone()))),
            (None, At::Head) => self.at.to_string(),
            (None, At::Name(name)) if is_branch(name)? => name.clone(),
            _ => return Ok(None),
        };
        Ok(Some(Destination::Branch { base: snapshot.clone(), branch }))
    }
}

impl TableLookup for LakeCatalog {
    fn planning(&self) -> Arc<Planning> {
        self.current_planning().unwrap_or_else(|| Arc::new(Planning::outside(self.snapshot())))
    }

    fn state(&self) -> LakeResult<SessionState> {
        match self.state.lock().upgrade() {
            Some(state) => Ok(state.read().clone()),
            None => fail!(Query, "the catalog is registered in no context"),
        }
    }

    fn table(&self, name: &str) -> LakeResult<Option<Provider>> {
        self.find(&self.planning(), name)
    }

    fn table_at(&self, snapshot: &Snapshot, name: &str) -> LakeResult<Provider> {
        let mut planning = self.planning().without_findings();
        planning.snapshot = snapshot.clone();
        if self.tables.lock().contains_key(name) && !planning.is_confined {
            fail!(Query, "{name:?} is a table of yours, which has no versions");
        }
        self.find(&planning, name)?.ok_or_else(|| snapshot.unknown_tensor(name))
    }
}
