//! A lake as a DataFusion catalog.

use crate::cells::Writable;
use crate::exec::Provider;
use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use ndlake_core::{At, Error, Lake, RefKind, Snapshot};
use parking_lot::Mutex;

use crate::boxes::Boxes;
use crate::cells::CellTable;
use crate::exec::{LakeResult, external};
use crate::planner::{Planner, SYSTEM_SCHEMA, TENSOR_SCHEMA};
use crate::{functions, rules, system};

/// The tensors of one version in the schema `public`, and the system tables in `ndlake`.
///
/// It stays at that version until [`LakeCatalog::refresh`], so a query never sees two.
#[derive(Debug, Clone)]
pub struct LakeCatalog {
    pub(crate) at: At,
    snapshot: Arc<Mutex<Snapshot>>,
    /// The user's tables and views, or why a view no longer works. They hide tensors of their names.
    pub(crate) extras: Arc<Mutex<BTreeMap<String, LakeResult<Provider>>>>,
}

impl LakeCatalog {
    /// A catalog of `lake` at a version, tag or branch.
    pub fn new(lake: &Lake, at: impl Into<At>) -> LakeResult<Self> {
        let at = at.into();
        Ok(LakeCatalog { snapshot: Arc::new(Mutex::new(lake.at(at.clone())?)), at, extras: Arc::default() })
    }

    /// The version that queries see.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot.lock().clone()
    }

    /// Moves to the newest version of the branch that the lake's handle knows.
    pub fn refresh(&self) -> LakeResult<()> {
        let newest = self.snapshot().lake().at(self.at.clone())?;
        *self.snapshot.lock() = newest;
        Ok(())
    }

    /// Adds the catalog to `context` under `name`, with the table functions and optimizer rules.
    /// For `VERSION AS OF`, read queries with [`parse`](crate::parse()).
    pub fn register(&self, context: &SessionContext, name: &str) -> Result<()> {
        let state = context.state();
        let is_default = state.config().options().catalog.default_catalog == name;
        context.register_catalog(name, Arc::new(self.clone()));
        if !state.optimizers().iter().any(|rule| rule.name() == rules::NAME) {
            context.add_optimizer_rule(Arc::new(rules::Fuse));
            context.register_udf(functions::attribute());
            functions::arg_extremes().into_iter().for_each(|function| context.register_udaf(function));
        }
        context.register_relation_planner(Arc::new(Planner {
            snapshot: self.snapshot.clone(),
            name: name.to_owned(),
            is_default,
        }))
    }

    pub(crate) fn branch(&self) -> LakeResult<Option<String>> {
        let is_branch = |name: &str| {
            Ok(self.snapshot().lake().refs()?.iter().any(|found| found.kind == RefKind::Branch && found.name == name))
        };
        Ok(match &self.at {
            At::Head => Some(self.at.to_string()),
            At::Name(name) if is_branch(name)? => Some(name.clone()),
            _ => None,
        })
    }
}

impl CatalogProvider for LakeCatalog {
    fn schema_names(&self) -> Vec<String> {
        vec![TENSOR_SCHEMA.to_owned(), SYSTEM_SCHEMA.to_owned()]
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        [TENSOR_SCHEMA, SYSTEM_SCHEMA].contains(&name).then(|| {
            Arc::new(LakeSchema { catalog: self.clone(), is_system: name == SYSTEM_SCHEMA, failure: Mutex::default() })
                as _
        })
    }
}

/// DataFusion's listing of tables cannot fail, but its look at each can. So a listing that has failed
/// gives this name, which no tensor can have.
const UNLISTED: &str = "\0";

#[derive(Debug)]
struct LakeSchema {
    catalog: LakeCatalog,
    is_system: bool,
    /// Why the names could not be listed.
    failure: Mutex<Option<Error>>,
}

#[async_trait]
impl SchemaProvider for LakeSchema {
    fn table_names(&self) -> Vec<String> {
        match self.is_system {
            true => system::NAMES.map(str::to_owned).to_vec(),
            false => self
                .catalog
                .snapshot()
                .names()
                .map(|names| names.into_iter().chain(self.catalog.extras.lock().keys().cloned()).collect())
                .unwrap_or_else(|error| {
                    *self.failure.lock() = Some(error);
                    vec![UNLISTED.to_owned()]
                }),
        }
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if let (UNLISTED, Some(error)) = (name, &*self.failure.lock()) {
            return Err(external(error.clone()));
        }
        if self.is_system {
            return system::table(&self.catalog.snapshot(), name).map_err(external);
        }
        if let Some(extra) = self.catalog.extras.lock().get(name) {
            return extra.clone().map(Some).map_err(external);
        }
        match self.catalog.snapshot().tensor(name) {
            Err(Error::UnknownTensor { .. }) => Ok(None),
            Err(error) => Err(external(error)),
            Ok(tensor) => Ok(Some(Arc::new(CellTable {
                branch: self
                    .catalog
                    .branch()
                    .map_err(external)?
                    .map(|branch| Writable { branch, plan: crate::results::change::insert }),
                ..CellTable::of(Boxes::all(tensor.shape()), tensor)
            }))),
        }
    }

    fn table_exist(&self, name: &str) -> bool {
        if self.is_system {
            system::NAMES.contains(&name)
        } else {
            // Any other failure is reported when the table is used.
            self.catalog.extras.lock().contains_key(name)
                || !matches!(self.catalog.snapshot().tensor(name), Err(Error::UnknownTensor { .. }))
        }
    }
}
