//! From the text of a statement to a plan. That of a change does nothing until it is executed.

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
use ndlake_dataset::view_in;

use crate::catalog::LakeCatalog;
use crate::error::{LakeResult, lake_error};
use crate::exec::{Statement, Work};
use crate::planner::TENSOR_SCHEMA;
use crate::planning::Planning;
use crate::statements::{Create, Delete, Destination, DropTable, Insert, SetView, Target, Update, ViewHome, is_taken};
use crate::table::{Content, LakeTable};
use crate::text::Tokens;

/// The name of a session's own catalog.
pub(crate) const CATALOG: &str = "lake";

fn is_ours(name: &TableReference) -> bool {
    name.catalog().is_none_or(|catalog| catalog == CATALOG)
        && name.schema().is_none_or(|schema| schema == TENSOR_SCHEMA)
}

/// The table and the column names of a plain `INSERT` into one of ours, and its query.
fn plain_insert(statement: &Parsed) -> Option<(TableReference, Vec<String>, Parsed)> {
    let Parsed::Statement(statement) = statement else { return None };
    let ast::Statement::Insert(insert) = &**statement else { return None };
    let ast::TableObject::TableName(name) = &insert.table else { return None };
    let name = object_name_to_table_reference(name.clone(), false).ok().filter(is_ours)?;
    // DataFusion refuses every further clause by its name.
    let has_clause =
        insert.or.is_some() || insert.on.is_some() || insert.returning.is_some() || insert.partitioned.is_some();
    let is_plain = !(has_clause || insert.overwrite || insert.replace_into || insert.ignore);
    let query = Parsed::Statement(Box::new(ast::Statement::Query(insert.source.clone().filter(|_| is_plain)?)));
    let columns = insert.columns.iter().map(|column| Some(column.0.last()?.as_ident()?.value.clone()));
    Some((name, columns.collect::<Option<_>>()?, query))
}

/// The plan that carries a statement out. One that `counts` gives its number of rows.
fn plan_of(statement: impl Statement + 'static, counts: bool) -> LakeResult<LogicalPlan> {
    let fields = Vec::from_iter(counts.then(|| Field::new("count", DataType::UInt64, false)));
    let work = Content::Work(Work::Statement(Arc::new(statement)));
    LakeTable::new(work, Arc::new(Schema::new(fields)), Vec::new()).into_plan("statement")
}

fn unwritable(name: &str) -> Error {
    Error::Invalid(format!("{name:?} is a view or a table of yours, and only tensors and groups can be written"))
}

fn nothing() -> LakeResult<LogicalPlan> {
    LogicalPlanBuilder::empty(false).build().map_err(lake_error)
}

pub(crate) struct Dispatch<'a> {
    catalog: &'a LakeCatalog,
    state: &'a SessionState,
    tokens: &'a Tokens,
    planning: Planning,
}

impl<'a> Dispatch<'a> {
    pub fn new(catalog: &'a LakeCatalog, state: &'a SessionState, tokens: &'a Tokens) -> Self {
        Dispatch { catalog, state, tokens, planning: Planning::outside(catalog.snapshot()).of(tokens) }
    }

    fn rows(&self, plan: &LogicalPlan) -> DataFrame {
        DataFrame::new(self.state.clone(), plan.clone())
    }

    fn destination(&self) -> LakeResult<Destination> {
        match self.catalog.destination(&self.planning.snapshot)? {
            Some(destination) => Ok(destination),
            None => fail!(
                Invalid,
                "this version is read-only; a change needs the head of a branch, and only a TEMP view needs none"
            ),
        }
    }

    fn is_stored_view(&self, name: &str) -> LakeResult<bool> {
        let snapshot = &self.planning.snapshot;
        Ok(view_in(&snapshot.group_attributes(name)?).is_some() && !is_taken(snapshot, name)?)
    }

    fn check_is_no_view(&self, name: &str) -> LakeResult<()> {
        if self.catalog.is_hidden(name) || self.is_stored_view(name)? {
            return Err(unwritable(name));
        }
        Ok(())
    }

    fn target(&self, name: &str, table: &dyn TableProvider) -> LakeResult<Target> {
        self.check_is_no_view(name)?;
        let table = table.downcast_ref::<LakeTable>().ok_or_else(|| unwritable(name))?;
        Target::of(table, self.destination()?)
    }

    fn insert(&self, name: &str, columns: &[String], rows: &LogicalPlan) -> LakeResult<LogicalPlan> {
        let table = self.catalog.find(&self.planning, name)?;
        let table = table.ok_or_else(|| Error::unknown_tensor(name, self.planning.snapshot.version().number))?;
        plan_of(Insert::new(self.target(name, &*table)?, columns, self.rows(rows))?, true)
    }

    fn change(&self, change: &DmlStatement) -> LakeResult<LogicalPlan> {
        let table = source_as_provider(&change.target).map_err(lake_error)?;
        let target = self.target(change.table_name.table(), &*table)?;
        match change.op {
            WriteOp::Update => plan_of(Update::new(target, self.rows(&change.input))?, true),
            _ => plan_of(Delete::new(target, self.rows(&change.input))?, true),
        }
    }

    fn create_table(&self, create: &CreateMemoryTable) -> LakeResult<LogicalPlan> {
        let name = create.name.table().trim_matches('/');
        self.check_is_no_view(name)?;
        let destination = self.destination()?;
        match is_taken(&self.planning.snapshot, name)? {
            _ if matches!(&*create.input, LogicalPlan::EmptyRelation(_)) => {
                fail!(Invalid, "a tensor is made from a query: CREATE TABLE name AS SELECT ...")
            }
            _ if name.is_empty() => fail!(Invalid, "a table needs a name"),
            true if create.if_not_exists => nothing(),
            true if !create.or_replace => fail!(Invalid, "the table {name:?} exists; use CREATE OR REPLACE TABLE"),
            exists => {
                let replaces_group = exists && self.planning.snapshot.find(name)?.is_none();
                plan_of(Create::new(destination, name, replaces_group, self.rows(&create.input))?, false)
            }
        }
    }

    fn drop_table(&self, name: &str, if_exists: bool, statement: &Parsed) -> LakeResult<LogicalPlan> {
        let meant = self.catalog.meant(&self.planning, name)?;
        let name = meant.as_deref().unwrap_or(name);
        if self.catalog.temporary_view(name).is_some() || self.is_stored_view(name)? {
            fail!(Invalid, "{name:?} is a view; use DROP VIEW");
        }
        self.check_is_no_view(name)?;
        let cascades = matches!(statement, Parsed::Statement(inner) if matches!(**inner, ast::Statement::Drop { cascade: true, .. }));
        match !name.trim_matches('/').is_empty() && is_taken(&self.planning.snapshot, name)? {
            true => plan_of(DropTable { destination: self.destination()?, name: name.to_owned(), cascades }, false),
            false if if_exists => nothing(),
            false => Err(Error::unknown_tensor(name, self.planning.snapshot.version().number)),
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
        if !replaces && (is_stored || self.catalog.is_hidden(name) || is_taken(&self.planning.snapshot, name)?) {
            fail!(Invalid, "there is a tensor, a table or a view called {name:?}");
        }
        let home = if view.temporary { self.temporary_home() } else { ViewHome::Lake(self.destination()?) };
        // Once more as it will be read, in case it reads itself or what its readers will not have.
        let mut planning = self.planning.again();
        planning.views.push(name.to_owned());
        planning.is_confined = !view.temporary;
        match self.catalog.plan(self.state, &planning, self.tokens, |statement| statement).await.map_err(lake_error) {
            Err(error) if !view.temporary && !error.to_string().contains("view") => {
                fail!(
                    Invalid,
                    "a view that is stored in a lake can read only that lake; use CREATE TEMP VIEW ({error})"
                )
            }
            Err(error) => Err(error),
            Ok(_) => plan_of(SetView { home, name: name.to_owned(), statement: Some(self.tokens.text()) }, false),
        }
    }

    fn drop_view(&self, view: &DropView) -> LakeResult<LogicalPlan> {
        let name =
            self.catalog.meant(&self.planning, view.name.table())?.unwrap_or_else(|| view.name.table().to_owned());
        let home = if self.catalog.temporary_view(&name).is_some() {
            self.temporary_home()
        } else if self.is_stored_view(&name)? {
            ViewHome::Lake(self.destination()?)
        } else if view.if_exists {
            return nothing();
        } else {
            fail!(Invalid, "there is no view {name:?}")
        };
        plan_of(SetView { home, name, statement: None }, false)
    }

    /// Plans the statement. What is no query and none of ours stays as DataFusion has planned it.
    pub async fn plan(&self) -> LakeResult<LogicalPlan> {
        // The query of an `INSERT` is planned alone, since DataFusion would cast its labels to indices.
        let part = |statement: Parsed| plain_insert(&statement).map_or(statement, |(_, _, query)| query);
        let (statement, plan) =
            self.catalog.plan(self.state, &self.planning, self.tokens, part).await.map_err(lake_error)?;
        if let Some((name, columns, _)) = plain_insert(&statement) {
            return self.insert(name.table(), &columns, &plan);
        }
        match &plan {
            LogicalPlan::Dml(change @ DmlStatement { op: WriteOp::Update | WriteOp::Delete, .. })
                if is_ours(&change.table_name) =>
            {
                self.change(change)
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
