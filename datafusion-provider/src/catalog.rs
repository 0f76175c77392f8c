//! A lake as a DataFusion catalog: what the name of a table means.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};
use datafusion::common::TableReference;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use ndlake_compute::{Boxes, Stored};
use ndlake_core::{At, Catalog, Error, Lake, RefKind, Snapshot, fail, split_name};
use ndlake_dataset::view_in;
use parking_lot::{Mutex, RwLock};

use crate::error::{LakeResult, external, lake_error};
use crate::planner::{Planner, SYSTEM_SCHEMA, TENSOR_SCHEMA, Tables};
use crate::planning::{OpenGroups, Planning};
use crate::statements::{Destination, SharedTransaction};
use crate::table::LakeTable;
use crate::text::{Parameters, Spellings, Tokens, words_of};
use crate::views::Views;
use crate::{dialect, functions, rules, system, udfs};

/// Views may stand inside each other this deeply.
const MAX_VIEW_DEPTH: usize = 64;

type Provider = Arc<dyn TableProvider>;

tokio::task_local! {
    /// The statement that is being planned, and the address of the catalog that it is for.
    static PLANNING: (usize, Arc<Planning>);
}

/// The tensors, groups and views of one version in the schema `public`, and the system tables in `ndlake`.
///
/// It stays at that version until [`LakeCatalog::refresh`], so a query never sees two.
#[derive(Clone)]
pub struct LakeCatalog {
    at: At,
    /// If it shows the changes of a transaction, that transaction.
    transaction: Option<SharedTransaction>,
    snapshot: Arc<Mutex<Snapshot>>,
    /// The user's tables. They hide anything else of their names, and so do temporary views.
    pub(crate) tables: Arc<Mutex<BTreeMap<String, Provider>>>,
    pub(crate) views: Arc<Mutex<Views>>,
    /// That of the context in which it is registered, in which views are planned.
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
            context.add_optimizer_rule(Arc::new(rules::Fuse));
            let (scalars, aggregates) = udfs::for_tables();
            scalars.into_iter().for_each(|function| context.register_udf(function));
            aggregates.into_iter().for_each(|function| context.register_udaf(function));
        }
        *self.state.lock() = context.state_weak_ref();
        context.register_relation_planner(Arc::new(Planner {
            tables: Arc::new(self.clone()),
            name: name.to_owned(),
            is_default,
        }))
    }

    /// Where the changes go that are computed from a version; `None` if that is read-only.
    pub(crate) fn destination(&self, snapshot: &Snapshot) -> LakeResult<Option<Destination>> {
        let is_branch = |name: &str| {
            Ok::<_, Error>(
                snapshot.lake().refs()?.iter().any(|found| found.kind == RefKind::Branch && found.name == name),
            )
        };
        let branch = match (&self.transaction, &self.at) {
            (Some(transaction), _) => return Ok(Some(Destination::Open(transaction.clone()))),
            (None, At::Head) => self.at.to_string(),
            (None, At::Name(name)) if is_branch(name)? => name.clone(),
            _ => return Ok(None),
        };
        Ok(Some(Destination::Branch { base: snapshot.clone(), branch }))
    }

    pub(crate) fn temporary_view(&self, name: &str) -> Option<String> {
        self.views.lock().0.lock().get(name).cloned()
    }

    /// Whether a name is that of one of the user's tables or temporary views.
    pub(crate) fn is_hidden(&self, name: &str) -> bool {
        self.tables.lock().contains_key(name) || self.temporary_view(name).is_some()
    }

    /// The names of the tensors, of the groups that have some, and of the stored views.
    fn stored_names(snapshot: &Snapshot) -> LakeResult<BTreeSet<String>> {
        let tensors = snapshot.names()?;
        let groups = tensors.iter().map(|name| split_name(name).0).filter(|group| !group.is_empty()).map(str::to_owned);
        let views = ndlake_dataset::views(snapshot)?.into_iter().map(|(name, _)| name);
        Ok(groups.chain(views).chain(tensors.iter().cloned()).collect())
    }

    fn names(&self, planning: &Planning) -> LakeResult<BTreeSet<String>> {
        let mut names = LakeCatalog::stored_names(&planning.snapshot)?;
        if !planning.is_confined {
            names.extend(self.tables.lock().keys().cloned());
            names.extend(self.views.lock().0.lock().keys().cloned());
        }
        Ok(names)
    }

    /// The name of the table that is meant: this one if there is such a table, or else the only one that differs in case.
    pub(crate) fn meant(&self, planning: &Planning, name: &str) -> LakeResult<Option<String>> {
        let snapshot = &planning.snapshot;
        let is_group = || {
            Ok::<_, Error>(
                planning.has_opened(name)
                    || snapshot.tensors_within(name)?.iter().any(|(inner, _)| split_name(inner).0 == name),
            )
        };
        if !planning.is_confined && self.is_hidden(name)
            || snapshot.find(name)?.is_some()
            || !name.is_empty() && is_group()?
        {
            return Ok(Some(name.to_owned()));
        }
        let names = self.names(planning)?;
        let mut alike = names.iter().filter(|known| known.to_lowercase() == name.to_lowercase());
        Ok(names.get(name).or(alike.next().filter(|_| alike.next().is_none())).cloned())
    }

    fn view(&self, outer: &Planning, name: &str, statement: &str, is_stored: bool) -> LakeResult<Provider> {
        if outer.views.iter().any(|outer| outer == name) || outer.views.len() >= MAX_VIEW_DEPTH {
            fail!(Invalid, "the view {name:?} reads itself, or stands inside more than {MAX_VIEW_DEPTH} views");
        }
        let tokens = Tokens::new(statement, &Parameters::new()).map_err(lake_error)?;
        let mut planning = outer.of(&tokens);
        planning.views.push(name.to_owned());
        planning.is_confined |= is_stored;
        // Nothing waits here, since the lake's calls block.
        let state = self.state()?;
        let planned = crate::runtime::wait(self.plan(&state, &planning, &tokens, |statement| statement), || Ok(()))?;
        match planned.map_err(lake_error) {
            Ok((_, LogicalPlan::Ddl(DdlStatement::CreateView(view)))) => {
                Ok(Arc::new(ViewTable::new(Arc::unwrap_or_clone(view.input), Some(statement.to_owned()))))
            }
            Ok(_) => fail!(Invalid, "the view {name:?} is stored with a statement that makes no view"),
            Err(error) => Err(error.about(format_args!("view {name:?}"))),
        }
    }

    /// The table that has exactly this name.
    fn table(&self, planning: &Planning, name: &str) -> LakeResult<Provider> {
        let snapshot = &planning.snapshot;
        if !planning.is_confined {
            if let Some(table) = self.tables.lock().get(name) {
                return Ok(table.clone());
            }
            if let Some(statement) = self.temporary_view(name) {
                return self.view(planning, name, &statement, false);
            }
        }
        let mut table = match snapshot.tensor(name) {
            Err(Error::UnknownTensor { .. }) => match view_in(&snapshot.group_attributes(name)?) {
                Some(statement) => return self.view(planning, name, statement, true),
                None => planning.group(snapshot, name, None)?,
            },
            Err(error) => return Err(error),
            Ok(tensor) => {
                let boxes = Boxes::all(tensor.shape());
                LakeTable::of_tensor(Stored::values(tensor), boxes)
            }
        };
        table.inserter = self.destination(snapshot)?.map(|destination| Arc::new(destination) as _);
        Ok(Arc::new(table))
    }

    pub(crate) fn find(&self, planning: &Planning, name: &str) -> LakeResult<Option<Provider>> {
        let Some(name) = self.meant(planning, name)? else { return Ok(None) };
        let mut table = self.table(planning, &name)?;
        if !planning.unified.is_empty() {
            let scan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table.clone()), None);
            if let Some(respelled) = planning.respelled(&scan.and_then(LogicalPlanBuilder::build).map_err(lake_error)?)
            {
                table = Arc::new(ViewTable::new(respelled, None));
            }
        }
        planning.note_columns(&table.schema());
        Ok(Some(table))
    }

    /// Parses a statement with its names spelled as the lake has them, and plans the part of it that `part` gives.
    pub(crate) async fn plan(
        &self,
        state: &SessionState,
        outer: &Planning,
        tokens: &Tokens,
        part: fn(Statement) -> Statement,
    ) -> Result<(Statement, LogicalPlan)> {
        let mut state = state.clone();
        state.config_mut().options_mut().sql_parser.enable_ident_normalization = false;
        let mut spellings = Spellings::default();
        if words_of(tokens).any(|(word, _)| word.quote_style.is_none() && word.value != word.value.to_lowercase()) {
            let tables = state.resolve_table_references(&tokens.parse()?)?;
            let names = tables.iter().map(|table| table.table()).filter(|name| *name != name.to_lowercase());
            spellings.known.extend(
                names
                    .filter(|name| self.meant(outer, name).is_ok_and(|meant| meant.as_deref() == Some(name)))
                    .map(str::to_owned),
            );
        }
        let mut spelled = spellings.apply(tokens);
        let mut unified = Vec::new();
        let groups = OpenGroups::default();
        loop {
            let statement = spelled.parse()?;
            let mut planning = outer.of(tokens);
            planning.unified = unified.clone();
            planning.groups = groups.clone();
            let planning = Arc::new(planning);
            let plan = PLANNING
                .scope((self.address(), planning.clone()), state.statement_to_plan(part(statement.clone())))
                .await;
            let (columns, failure) = planning.take_found();
            spellings.known.extend(columns);
            let unified_before = unified.len();
            if plan.is_err() {
                spellings.be_lenient(tokens);
                let more = Vec::from_iter(spellings.unify(tokens).into_iter().filter(|name| !unified.contains(name)));
                unified.extend(more);
            }
            let better = spellings.apply(tokens);
            if better == spelled && unified.len() == unified_before {
                return plan.map(|plan| (statement, plan)).map_err(|error| failure.map_or(error, external));
            }
            spelled = better;
        }
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.snapshot) as usize
    }
}

impl Tables for LakeCatalog {
    fn planning(&self) -> Arc<Planning> {
        let own = PLANNING.try_with(|(address, planning)| (*address == self.address()).then(|| planning.clone()));
        own.ok().flatten().unwrap_or_else(|| Arc::new(Planning::outside(self.snapshot())))
    }

    fn state(&self) -> LakeResult<SessionState> {
        match self.state.lock().upgrade() {
            Some(state) => Ok(state.read().clone()),
            None => fail!(Invalid, "the catalog is registered in no context"),
        }
    }

    fn table_at(&self, snapshot: &Snapshot, name: &str) -> LakeResult<Provider> {
        let mut planning = self.planning().again();
        planning.snapshot = snapshot.clone();
        if self.tables.lock().contains_key(name) && !planning.is_confined {
            fail!(Invalid, "{name:?} is a table of yours, which has no versions");
        }
        self.find(&planning, name)?.ok_or_else(|| Error::unknown_tensor(name, snapshot.version().number))
    }
}

impl CatalogProvider for LakeCatalog {
    fn schema_names(&self) -> Vec<String> {
        vec![TENSOR_SCHEMA.to_owned(), SYSTEM_SCHEMA.to_owned()]
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        let schema =
            || LakeSchema { catalog: self.clone(), is_system: name == SYSTEM_SCHEMA, failure: Mutex::default() };
        [TENSOR_SCHEMA, SYSTEM_SCHEMA].contains(&name).then(|| Arc::new(schema()) as _)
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

impl LakeSchema {
    fn check_listed(&self, name: &str) -> Result<()> {
        self.failure.lock().clone().filter(|_| name == UNLISTED).map_or(Ok(()), |error| Err(external(error)))
    }
}

#[async_trait]
impl SchemaProvider for LakeSchema {
    fn table_names(&self) -> Vec<String> {
        if self.is_system {
            return system::NAMES.map(str::to_owned).to_vec();
        }
        self.catalog.names(&self.catalog.planning()).map(Vec::from_iter).unwrap_or_else(|error| {
            *self.failure.lock() = Some(error);
            vec![UNLISTED.to_owned()]
        })
    }

    async fn table(&self, name: &str) -> Result<Option<Provider>> {
        self.check_listed(name)?;
        let planning = self.catalog.planning();
        if self.is_system {
            return system::table(&planning.snapshot, name).map_err(external);
        }
        // DataFusion asks for every name after FROM, also for those of functions and of tables that are being made.
        if planning.only_calls(name) && functions::NAMES.contains(&&*name.to_lowercase()) {
            return Ok(None);
        }
        match self.catalog.find(&planning, name) {
            Err(error) if !planning.is_outside() => {
                planning.note_failure(error);
                Ok(None)
            }
            // A group or a view that makes no table does not keep the others from being listed.
            Err(Error::Invalid(_) | Error::UnknownTensor { .. }) => Ok(None),
            found => found.map_err(external),
        }
    }

    async fn table_type(&self, name: &str) -> Result<Option<TableType>> {
        self.check_listed(name)?;
        let is_stored_view =
            || self.catalog.snapshot().group_attributes(name).is_ok_and(|attributes| view_in(&attributes).is_some());
        let is_view = !self.is_system && (self.catalog.temporary_view(name).is_some() || is_stored_view());
        Ok(Some(if is_view { TableType::View } else { TableType::Base }))
    }

    fn table_exist(&self, name: &str) -> bool {
        if self.is_system {
            return system::NAMES.contains(&name);
        }
        // Any failure is reported when the table is used.
        !matches!(self.catalog.meant(&self.catalog.planning(), name), Ok(None))
    }
}
