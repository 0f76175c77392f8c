//! Finds the table that a name in a query stands for.
//!
//! The session's tables come first: those that the user has added, and temporary views. Then come the lake's tensors,
//! stored views and groups. A stored view is planned *confined*, and does not see the session's tables.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{DdlStatement, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::Statement;
use ndlake_compute::{Boxes, Stored};
use ndlake_core::{Catalog, Snapshot, fail, split_name};
use ndlake_dataset::internal::view_in;

use super::{LakeCatalog, Provider};
use crate::error::{LakeResult, lake_error};
use crate::planner::TableLookup;
use crate::planning::Planning;
use crate::table::LakeTable;
use crate::text::{Parameters, Tokens};

/// How deeply views may be nested.
const MAX_VIEW_DEPTH: usize = 64;

impl LakeCatalog {
    /// The `CREATE VIEW` statement of the temporary view that has this name.
    pub(crate) fn temporary_view(&self, name: &str) -> Option<String> {
        self.views.lock().0.lock().get(name).cloned()
    }

    /// Whether a name is that of one of the user's tables or temporary views.
    pub(crate) fn is_session_table(&self, name: &str) -> bool {
        self.tables.lock().contains_key(name) || self.temporary_view(name).is_some()
    }

    /// The names of the tensors, of the groups that directly hold a tensor, and of the stored views.
    fn stored_names(snapshot: &Snapshot) -> LakeResult<BTreeSet<String>> {
        let tensors = snapshot.names()?;
        let groups = tensors.iter().map(|name| split_name(name).0).filter(|group| !group.is_empty()).map(str::to_owned);
        let views = ndlake_dataset::internal::views(snapshot)?.into_iter().map(|(name, _)| name);
        Ok(groups.chain(views).chain(tensors.iter().cloned()).collect())
    }

    /// The names of all tables that the statement can read.
    pub(super) fn names(&self, planning: &Planning) -> LakeResult<BTreeSet<String>> {
        let mut names = LakeCatalog::stored_names(&planning.snapshot)?;
        if !planning.is_confined {
            names.extend(self.tables.lock().keys().cloned());
            names.extend(self.views.lock().0.lock().keys().cloned());
        }
        Ok(names)
    }

    /// Returns `name` if a table has exactly that name, or else the only name that differs from it just in case.
    pub(crate) fn resolve_name(&self, planning: &Planning, name: &str) -> LakeResult<Option<String>> {
        let snapshot = &planning.snapshot;
        let is_group = || -> LakeResult<bool> {
            Ok(planning.has_opened(name)
                || snapshot.tensors_within(name)?.iter().any(|(inner, _)| split_name(inner).0 == name))
        };
        let exists = (!planning.is_confined && self.is_session_table(name))
            || snapshot.find(name)?.is_some()
            || (!name.is_empty() && is_group()?);
        if exists {
            return Ok(Some(name.to_owned()));
        }

        let names = self.names(planning)?;
        let mut alike = names.iter().filter(|known| known.to_lowercase() == name.to_lowercase());
        let only_alike = match (alike.next(), alike.next()) {
            (Some(only), None) => Some(only),
            _ => None,
        };
        Ok(names.get(name).or(only_alike).cloned())
    }

    /// Plans a view from its `CREATE VIEW` statement. `outer` is the statement that reads the view.
    fn view(&self, outer: &Planning, name: &str, statement: &str, is_stored: bool) -> LakeResult<Provider> {
        if outer.views.iter().any(|outer| outer == name) || outer.views.len() >= MAX_VIEW_DEPTH {
            fail!(Query, "the view {name:?} reads itself, or stands inside more than {MAX_VIEW_DEPTH} views");
        }
        let tokens = Tokens::new(statement, &Parameters::new()).map_err(lake_error)?;
        let mut planning = outer.for_statement(&tokens);
        planning.views.push(name.to_owned());
        planning.is_confined |= is_stored;

        let state = self.state()?;
        // Planning never has to wait here: the lake's calls block, so the future is ready at its first poll.
        let planned = crate::runtime::wait(self.plan(&state, &planning, &tokens, Statement::clone), || Ok(()))?;
        match planned.map_err(lake_error) {
            Ok((_, LogicalPlan::Ddl(DdlStatement::CreateView(view)))) => {
                Ok(Arc::new(ViewTable::new(Arc::unwrap_or_clone(view.input), Some(statement.to_owned()))))
            }
            Ok(_) => fail!(Query, "the view {name:?} is stored with a statement that makes no view"),
            Err(error) => Err(error.about(format_args!("view {name:?}"))),
        }
    }

    /// The table that has exactly this name.
    fn table_named(&self, planning: &Planning, name: &str) -> LakeResult<Provider> {
        let snapshot = &planning.snapshot;
        if !planning.is_confined {
            if let Some(table) = self.tables.lock().get(name) {
                return Ok(table.clone());
            }
            if let Some(statement) = self.temporary_view(name) {
                return self.view(planning, name, &statement, false);
            }
        }

        let mut table = match snapshot.find_tensor(name)? {
            None => match view_in(&snapshot.group_attributes(name)?) {
                Some(statement) => {
                    planning.reads.lock().names.extend([name.to_owned(), format!("{name}/")]);
                    return self.view(planning, name, statement, true);
                }
                None => planning.group(snapshot, name, None)?,
            },
            Some(tensor) => {
                let boxes = Boxes::all(tensor.shape());
                LakeTable::of_tensor(Stored::values(tensor), boxes)
            }
        };
        table.inserter = self.destination(snapshot)?.map(|destination| Arc::new(destination) as _);
        Ok(Arc::new(table))
    }

    /// The table that a name stands for, in any case. It notes the table's column names in `planning`.
    pub(crate) fn find(&self, planning: &Planning, name: &str) -> LakeResult<Option<Provider>> {
        let Some(name) = self.resolve_name(planning, name)? else { return Ok(None) };
        let mut table = self.table_named(planning, &name)?;
        // Rename the columns of a `USING` whose tables spell them in different letter case.
        if !planning.unified.is_empty() {
            let scan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table.clone()), None);
            let scan = scan.and_then(LogicalPlanBuilder::build).map_err(lake_error)?;
            if let Some(respelled) = planning.respelled(&scan) {
                table = Arc::new(ViewTable::new(respelled, None));
            }
        }
        planning.note_columns(&table.schema());
        Ok(Some(table))
    }
}
