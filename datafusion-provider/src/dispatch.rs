//! Turns the text of a statement into a plan. Statements that change the lake are checked here and get ndlake's own
//! plans, which change nothing until they are executed.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::dataframe::DataFrame;
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    CreateMemoryTable, CreateView, DdlStatement, DmlStatement, DropView, LogicalPlan, LogicalPlanBuilder, WriteOp,
};
use datafusion::sql::parser::Statement as Parsed;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast;
use ndlake_core::{Catalog, Error, fail};
use ndlake_dataset::internal::{view_in, view_named};

use crate::catalog::LakeCatalog;
use crate::context::CATALOG;
use crate::error::{LakeResult, lake_error};
use crate::exec::{RowSource, Statement};
use crate::materialized::{self, Change};
use crate::planner::TENSOR_SCHEMA;
use crate::planning::Planning;
use crate::statements::{Create, Delete, Destination, DropTable, Insert, SetView, Target, Update, ViewHome, is_taken};
use crate::table::{Content, LakeTable};
use crate::text::{OnView, Tokens};

/// Whether a name lies in the tensor schema of the session's own catalog.
fn is_ours(name: &TableReference) -> bool {
    name.catalog().is_none_or(|catalog| catalog == CATALOG)
        && name.schema().is_none_or(|schema| schema == TENSOR_SCHEMA)
}

/// An `INSERT INTO table (columns) query` that has no further clause.
struct PlainInsert<'a> {
    table: TableReference,
    /// Empty if the statement lists no columns.
    columns: Vec<String>,
    query: &'a ast::Query,
}

/// The parts of a statement, if it is a plain `INSERT` into a table of the session's lake.
fn plain_insert(statement: &Parsed) -> Option<PlainInsert<'_>> {
    let Parsed::Statement(statement) = statement else { return None };
    let ast::Statement::Insert(insert) = &**statement else { return None };
    let ast::TableObject::TableName(name) = &insert.table else { return None };
    let table = object_name_to_table_reference(name.clone(), false).ok().filter(is_ours)?;

    // A statement with any further clause is left to DataFusion, whose error names the clause.
    let has_clause =
        insert.or.is_some() || insert.on.is_some() || insert.returning.is_some() || insert.partitioned.is_some();
    if has_clause || insert.overwrite || insert.replace_into || insert.ignore {
        return None;
    }

    let query = insert.source.as_deref()?;
    let columns = insert.columns.iter().map(|column| Some(column.0.last()?.as_ident()?.value.clone()));
    Some(PlainInsert { table, columns: columns.collect::<Option<_>>()?, query })
}

/// Copies the part of a statement that DataFusion is to plan. Of a plain `INSERT` that is only the query, since
/// DataFusion would cast its labels to indices.
fn part_to_plan(statement: &Parsed) -> Parsed {
    match plain_insert(statement) {
        Some(insert) => Parsed::Statement(Box::new(ast::Statement::Query(Box::new(insert.query.clone())))),
        None => statement.clone(),
    }
}

/// The plan that executes a statement. With `returns_count`, its result is the number of rows affected.
fn plan_of(statement: impl Statement + 'static, returns_count: bool) -> LakeResult<LogicalPlan> {
    let fields = if returns_count { vec![Field::new("count", DataType::UInt64, false)] } else { Vec::new() };
    let content = Content::Ready(RowSource::Statement(Arc::new(statement)));
    LakeTable::new(content, Arc::new(Schema::new(fields)), Vec::new()).into_plan("statement")
}

fn unwritable(name: &str) -> Error {
    Error::Query(format!("{name:?} is a view or a table of yours, and only tensors and groups can be written"))
}

fn empty_plan() -> LakeResult<LogicalPlan> {
    LogicalPlanBuilder::empty(false).build().map_err(lake_error)
}

/// One statement of a session, while it is planned.
pub(crate) struct Dispatch<'a> {
    catalog: &'a LakeCatalog,
    state: &'a SessionState,
    tokens: &'a Tokens,
    planning: Planning,
}

impl<'a> Dispatch<'a> {
    pub fn new(catalog: &'a LakeCatalog, state: &'a SessionState, tokens: &'a Tokens) -> Self {
        Dispatch { catalog, state, tokens, planning: Planning::outside(catalog.snapshot()).for_statement(tokens) }
    }

    fn rows(&self, plan: &LogicalPlan) -> DataFrame {
        DataFrame::new(self.state.clone(), plan.clone())
    }

    fn destination(&self) -> LakeResult<Destination> {
        match self.catalog.destination(&self.planning.snapshot)? {
            Some(destination) => Ok(destination),
            None => fail!(
                Query,
                "this version is read-only; a change needs the head of a branch, and only a TEMP view needs none"
            ),
        }
    }

    fn is_stored_view(&self, name: &str) -> LakeResult<bool> {
        let snapshot = &self.planning.snapshot;
        Ok(view_in(&snapshot.group_attributes(name)?).is_some() && !is_taken(snapshot, name)?)
    }

    /// Refuses the name of a view, or of a table that the user has added.
    fn check_writable(&self, name: &str) -> LakeResult<()> {
        if self.catalog.is_session_table(name) || self.is_stored_view(name)? {
            return Err(unwritable(name));
        }
        if view_named(&self.planning.snapshot, name)?.is_some() {
            fail!(
                Invalid,
                "{name:?} is a materialized view, which only a refresh writes; DROP MATERIALIZED VIEW removes it"
            );
        }
        Ok(())
    }

    fn target(&self, name: &str, table: &dyn TableProvider) -> LakeResult<Target> {
        self.check_writable(name)?;
        let table = table.downcast_ref::<LakeTable>().ok_or_else(|| unwritable(name))?;
        Target::of(table, self.destination()?)
    }

    fn insert(&self, name: &str, columns: &[String], rows: &LogicalPlan) -> LakeResult<LogicalPlan> {
        let table = self.catalog.find(&self.planning, name)?;
        let table = table.ok_or_else(|| self.planning.snapshot.unknown_tensor(name))?;
        plan_of(Insert::new(self.target(name, &*table)?, columns, self.rows(rows))?, true)
    }

    fn update_or_delete(&self, change: &DmlStatement) -> LakeResult<LogicalPlan> {
        let table = source_as_provider(&change.target).map_err(lake_error)?;
        let target = self.target(change.table_name.table(), &*table)?;
        match change.op {
            WriteOp::Update => plan_of(Update::new(target, self.rows(&change.input))?, true),
            _ => plan_of(Delete::new(target, self.rows(&change.input))?, true),
        }
    }

    fn create_table(&self, create: &CreateMemoryTable) -> LakeResult<LogicalPlan> {
        let name = create.name.table().trim_matches('/');
        self.check_writable(name)?;
        let destination = self.destination()?;
        let exists = is_taken(&self.planning.snapshot, name)?;

        if matches!(&*create.input, LogicalPlan::EmptyRelation(_)) {
            fail!(Query, "a tensor is made from a query: CREATE TABLE name AS SELECT ...");
        }
        if name.is_empty() {
            fail!(Query, "a table needs a name");
        }
        if exists && create.if_not_exists {
            return empty_plan();
        }
        if exists && !create.or_replace {
            fail!(Exists, "the table {name:?} exists; use CREATE OR REPLACE TABLE");
        }

        let replaces_group = exists && self.planning.snapshot.find(name)?.is_none();
        plan_of(Create::new(destination, name, replaces_group, self.rows(&create.input))?, false)
    }

    fn drop_table(&self, name: &str, if_exists: bool, statement: &Parsed) -> LakeResult<LogicalPlan> {
        let resolved = self.catalog.resolve_name(&self.planning, name)?;
        let name = resolved.as_deref().unwrap_or(name);
        if self.catalog.temporary_view(name).is_some() || self.is_stored_view(name)? {
            fail!(Query, "{name:?} is a view; use DROP VIEW");
        }
        self.check_writable(name)?;

        let cascades = match statement {
            Parsed::Statement(inner) => matches!(**inner, ast::Statement::Drop { cascade: true, .. }),
            _ => false,
        };
        let exists = !name.trim_matches('/').is_empty() && is_taken(&self.planning.snapshot, name)?;
        if exists {
            plan_of(DropTable { destination: self.destination()?, name: name.to_owned(), cascades }, false)
        } else if if_exists {
            empty_plan()
        } else {
            Err(self.planning.snapshot.unknown_tensor(name))
        }
    }

    fn temporary_home(&self) -> ViewHome {
        ViewHome::Temporary(self.catalog.views.lock().clone())
    }

    async fn create_view(&self, view: &CreateView) -> LakeResult<LogicalPlan> {
        let name = view.name.table();
        let is_temporary = self.catalog.temporary_view(name).is_some();
        let is_stored = self.is_stored_view(name)?;
        let replaces = view.or_replace && if view.temporary { is_temporary } else { is_stored && !is_temporary };
        if !replaces && (is_stored || self.catalog.is_session_table(name) || is_taken(&self.planning.snapshot, name)?) {
            fail!(Exists, "there is a tensor, a table or a view called {name:?}");
        }
        let home = if view.temporary { self.temporary_home() } else { ViewHome::Lake(self.destination()?) };

        // Plan the view again as its readers will, to refuse one that reads itself or a table that they will not have.
        let mut planning = self.planning.without_findings();
        planning.views.push(name.to_owned());
        self.catalog.plan(self.state, &planning, self.tokens, Parsed::clone).await.map_err(lake_error)?;
        if !view.temporary {
            // A confined plan sees only the lake, and none of the session's tables or temporary views.
            planning.is_confined = true;
            let confined = self.catalog.plan(self.state, &planning, self.tokens, Parsed::clone).await;
            if let Err(error) = confined.map_err(lake_error) {
                fail!(Query, "a view that is stored in a lake can read only that lake; use CREATE TEMP VIEW ({error})");
            }
        }
        plan_of(SetView { home, name: name.to_owned(), statement: Some(self.tokens.text()) }, false)
    }

    fn drop_view(&self, view: &DropView) -> LakeResult<LogicalPlan> {
        let resolved = self.catalog.resolve_name(&self.planning, view.name.table())?;
        let name = resolved.unwrap_or_else(|| view.name.table().to_owned());
        if self.catalog.temporary_view(&name).is_none() && view_named(&self.planning.snapshot, &name)?.is_some() {
            return self.change_view(Change::Drop { name, cascades: false });
        }

        let home = if self.catalog.temporary_view(&name).is_some() {
            self.temporary_home()
        } else if self.is_stored_view(&name)? {
            ViewHome::Lake(self.destination()?)
        } else if view.if_exists {
            return empty_plan();
        } else {
            fail!(Query, "there is no view {name:?}")
        };
        plan_of(SetView { home, name, statement: None }, false)
    }

    fn change_view(&self, change: Change) -> LakeResult<LogicalPlan> {
        plan_of(materialized::ViewStatement { destination: self.destination()?, change }, false)
    }

    /// What a statement about a materialized view changes; `None` for nothing.
    fn change_of(&self, statement: OnView) -> LakeResult<Option<Change>> {
        let snapshot = &self.planning.snapshot;
        let existing = |name: &str| -> LakeResult<String> {
            Ok(self.catalog.resolve_name(&self.planning, name)?.unwrap_or_else(|| name.to_owned()))
        };
        Ok(match statement {
            OnView::Refresh { name } => Some(Change::Refresh { name: existing(&name)? }),
            OnView::Drop { name, if_exists, cascades } => {
                let name = existing(&name)?;
                (!if_exists || is_taken(snapshot, &name)?).then_some(Change::Drop { name, cascades })
            }
            OnView::Create { name, definition, or_replace, if_not_exists } => {
                let replaces = or_replace && view_named(snapshot, &name)?.is_some();
                let exists =
                    self.catalog.is_session_table(&name) || self.is_stored_view(&name)? || is_taken(snapshot, &name)?;
                if exists && !replaces && !if_not_exists {
                    fail!(Exists, "there is a tensor, a table or a view called {name:?}");
                }
                (!exists || replaces).then_some(Change::Create { name, definition })
            }
        })
    }

    /// Plans the statement. Anything that does not change a tensor, a group or a view keeps DataFusion's plan.
    pub async fn plan(&self) -> LakeResult<LogicalPlan> {
        if let Some((statement, is_explained)) = self.tokens.on_view().map_err(lake_error)? {
            return match self.change_of(statement)? {
                Some(change) if is_explained => materialized::explain(&self.planning.snapshot, &change).await,
                Some(change) => self.change_view(change),
                None => empty_plan(),
            };
        }

        let (statement, plan) =
            self.catalog.plan(self.state, &self.planning, self.tokens, part_to_plan).await.map_err(lake_error)?;
        if let Some(insert) = plain_insert(&statement) {
            return self.insert(insert.table.table(), &insert.columns, &plan);
        }

        match &plan {
            LogicalPlan::Dml(change @ DmlStatement { op: WriteOp::Update | WriteOp::Delete, .. })
                if is_ours(&change.table_name) =>
            {
                self.update_or_delete(change)
            }
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) if is_ours(&create.name) => {
                self.create_table(create)
            }
            LogicalPlan::Ddl(DdlStatement::DropTable(drop)) if is_ours(&drop.name) => {
                self.drop_table(drop.name.table(), drop.if_exists, &statement)
            }
            LogicalPlan::Ddl(DdlStatement::CreateView(view)) if is_ours(&view.name) => self.create_view(view).await,
            LogicalPlan::Ddl(DdlStatement::DropView(view)) if is_ours(&view.name) => self.drop_view(view),
            // A change is explained by the query that finds its rows.
            LogicalPlan::Explain(explain)
                if let (LogicalPlan::Dml(_) | LogicalPlan::Ddl(_), [rows]) =
                    (&*explain.plan, &explain.plan.inputs()[..]) =>
            {
                let mut explain = explain.clone();
                explain.plan = Arc::new((*rows).clone());
                Ok(LogicalPlan::Explain(explain))
            }
            _ => Ok(plan),
        }
    }
}
