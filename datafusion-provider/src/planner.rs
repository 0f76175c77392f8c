//! Plans what follows `FROM` where DataFusion would ignore or reject it: time travel and table functions.
//!
//! The tokenizer has turned `t VERSION AS OF 3` into `t(version => 3)`, so both arrive as a name with arguments.

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{DFSchema, TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::DFParser;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableAlias, TableFactor, TableVersion};
use ndlake_core::{Snapshot, fail};
use parking_lot::Mutex;

use crate::error::{LakeResult, external, lake_error};
use crate::functions::{self, Argument, Arguments, Caller};
use crate::planning::Planning;
use crate::reads::Reads;
use crate::table::LakeTable;

pub(crate) const TENSOR_SCHEMA: &str = "public";
pub(crate) const SYSTEM_SCHEMA: &str = "ndlake";

/// What the planner needs of a catalog.
pub(crate) trait TableLookup: Debug + Send + Sync {
    /// What is known of the statement that is being planned.
    fn planning(&self) -> Arc<Planning>;

    /// The state of the context in which the catalog is registered.
    fn state(&self) -> LakeResult<SessionState>;

    /// The table that a name stands for in the statement.
    fn table(&self, name: &str) -> LakeResult<Option<Arc<dyn TableProvider>>>;

    /// A tensor, a view or a group at some version.
    fn table_at(&self, snapshot: &Snapshot, name: &str) -> LakeResult<Arc<dyn TableProvider>>;
}

#[derive(Debug)]
pub(crate) struct Planner {
    pub tables: Arc<dyn TableLookup>,
    /// The name under which the catalog is registered.
    pub name: String,
    /// Whether a table name without a catalog refers to this one.
    pub is_default: bool,
}

fn derived(query: &ast::Query) -> TableFactor {
    TableFactor::Derived { lateral: false, subquery: Box::new(query.clone()), alias: None, sample: None }
}

fn named_table(name: ast::ObjectName, args: Option<ast::TableFunctionArgs>) -> TableFactor {
    TableFactor::Table {
        name,
        alias: None,
        args,
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    }
}

/// An argument as a relation, if it is a query or a call of a table function.
fn as_table(expr: &ast::Expr) -> Option<TableFactor> {
    match expr {
        ast::Expr::Subquery(query) => Some(derived(query)),
        ast::Expr::Function(ast::Function { name, args: ast::FunctionArguments::List(list), .. })
            if functions::NAMES.contains(&&*name.to_string().to_lowercase()) =>
        {
            Some(named_table(name.clone(), Some(ast::TableFunctionArgs { args: list.args.clone(), settings: None })))
        }
        _ => None,
    }
}

/// Reads one argument of a table function: a constant, an array of constants, or a table.
fn argument_of(expr: &ast::Expr, context: &mut dyn RelationPlannerContext) -> Result<Argument> {
    let text = |text: String| Ok(Argument { texts: vec![text], ..Argument::default() });
    match expr {
        ast::Expr::Nested(inner) => argument_of(inner, context),
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) if digits.contains('.') => {
            text(digits.clone())
        }
        ast::Expr::Array(array) => {
            let items = array.elem.iter().map(|item| argument_of(item, context)).collect::<Result<Vec<_>>>()?;
            let are_alike =
                |first: &&Argument| items.iter().all(|item| item.table.is_none() && item.shape == first.shape);
            let Some(first) = items.first().filter(are_alike) else {
                return plan_err!(
                    "the array {expr} must have items, which are all constants or all arrays of one shape"
                );
            };
            let shape = [&[items.len() as u64], &first.shape[..]].concat();
            Ok(Argument { shape, texts: items.into_iter().flat_map(|item| item.texts).collect(), table: None })
        }
        _ if let Some(table) = as_table(expr) => {
            Ok(Argument { table: Some(context.plan(table)?), ..Argument::default() })
        }
        _ => match context.sql_to_expr(expr.clone(), &DFSchema::empty())? {
            Expr::Literal(value, _) if !value.is_null() => text(value.to_string()),
            Expr::Cast(ref cast) if let Some(value) = cast.expr.as_literal() => text(value.to_string()),
            _ => plan_err!("the argument {expr} must be a constant"),
        },
    }
}

/// One call of a table function.
struct Call<'a> {
    tables: &'a dyn TableLookup,
    context: &'a mut dyn RelationPlannerContext,
    /// The argument `filter`, which is kept apart because it is no constant. `None` once the function has taken it.
    filter: Option<ast::Expr>,
}

impl Call<'_> {
    fn arguments(&mut self, given: &[FunctionArg], version: Option<&TableVersion>) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        for arg in given {
            match arg {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => {
                    arguments.positional.push_back(argument_of(expr, self.context)?)
                }
                FunctionArg::Named { name, arg: FunctionArgExpr::Expr(expr), .. }
                | FunctionArg::ExprNamed {
                    name: ast::Expr::Identifier(name), arg: FunctionArgExpr::Expr(expr), ..
                } => match name.value.to_lowercase() {
                    name if name == "filter" && self.filter.is_none() => self.filter = Some(expr.clone()),
                    name => arguments.named.push((name, argument_of(expr, self.context)?)),
                },
                _ => return plan_err!("cannot read the argument {arg}"),
            }
        }
        match version {
            Some(TableVersion::VersionAsOf(expr)) => {
                arguments.named.push(("version".into(), argument_of(expr, self.context)?))
            }
            Some(TableVersion::TimestampAsOf(expr) | TableVersion::ForSystemTimeAsOf(expr)) => {
                arguments.named.push(("as_of".into(), argument_of(expr, self.context)?))
            }
            Some(other) => return plan_err!("{other} is not supported; use VERSION AS OF or TIMESTAMP AS OF"),
            None => {}
        }
        Ok(arguments)
    }

    /// Filters `plan` by a condition, by the text of one, or by a query whose rows are the wanted values of the plan's
    /// first columns.
    fn apply_filter(&mut self, plan: LogicalPlan, filter: ast::Expr) -> Result<LogicalPlan> {
        self.tables.planning().note_columns(plan.schema().as_arrow());
        let condition = match filter {
            ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(text), .. }) => {
                crate::text::parse(&format!("SELECT ({text}\n)"))?;
                DFParser::parse_sql_into_expr(&text)?.expr
            }
            ast::Expr::Subquery(query) => {
                let wanted =
                    LogicalPlanBuilder::from(self.context.plan(derived(&query))?).alias("ndlake_filter")?.build()?;
                if wanted.schema().fields().len() >= plan.schema().fields().len() {
                    return plan_err!("the query of filter has more columns than there are dimensions before the last");
                }
                let pairs = plan.schema().columns().into_iter().zip(wanted.schema().columns());
                let equal = pairs.map(|(own, other)| Expr::Column(own).eq(Expr::Column(other)));
                return LogicalPlanBuilder::from(plan).join_on(wanted, JoinType::LeftSemi, equal)?.build();
            }
            condition => condition,
        };
        let condition = self.context.sql_to_expr(condition, plan.schema())?;
        LogicalPlanBuilder::from(plan).filter(condition)?.build()
    }
}

impl Caller for Call<'_> {
    fn is_confined(&self) -> bool {
        self.tables.planning().is_confined
    }

    fn group(&self, snapshot: &Snapshot, path: &str, chosen: Option<Vec<String>>) -> LakeResult<LakeTable> {
        self.tables.planning().group(snapshot, path, chosen)
    }

    fn reads(&self) -> Arc<Mutex<Reads>> {
        self.tables.planning().reads.clone()
    }

    fn table(&mut self, name: &str) -> LakeResult<Option<LogicalPlan>> {
        // DataFusion knows the tables of `WITH`, and those that the statement also names after `FROM`.
        let quoted = ast::ObjectName::from(ast::Ident::with_quote('"', name));
        if let Ok(plan) = self.context.plan(named_table(quoted, None)) {
            return Ok(Some(plan));
        }
        let Some(table) = self.tables.table(name)? else { return Ok(None) };
        let scan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table), None);
        scan.and_then(LogicalPlanBuilder::build).map(Some).map_err(lake_error)
    }

    fn optimised(&self, plan: &LogicalPlan) -> LakeResult<LogicalPlan> {
        self.reads().lock().note_functions(plan);
        self.tables.state()?.optimize(plan).map_err(lake_error)
    }

    fn filtered(&mut self, plan: LogicalPlan) -> LakeResult<Option<LogicalPlan>> {
        self.filter.take().map(|filter| self.apply_filter(plan, filter).map_err(lake_error)).transpose()
    }
}

fn alias_named(name: impl Into<String>) -> TableAlias {
    TableAlias { explicit: false, name: ast::Ident::new(name), columns: Vec::new(), at: None }
}

impl Planner {
    /// Plans a subquery that has no alias, and gives it one. DataFusion cannot join a column that belongs to no table
    /// with another of the same name.
    fn joinable_subquery(
        &self,
        query: &ast::Query,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let name = self.tables.planning().alias_for_repeat("subquery").unwrap_or_else(|| "subquery_1".to_owned());
        let subquery = Box::new(query.clone());
        let relation = TableFactor::Derived { lateral: false, subquery, alias: Some(alias_named(name)), sample: None };
        let plan = match context.plan(relation)? {
            // The alias is not needed if every column already belongs to a table.
            LogicalPlan::SubqueryAlias(aliased) if aliased.input.schema().iter().all(|(table, _)| table.is_some()) => {
                Arc::unwrap_or_clone(aliased.input)
            }
            plan => plan,
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }

    /// Plans `name VERSION AS OF ...` or `name TIMESTAMP AS OF ...`. `own` is the version that the statement sees.
    fn time_travel(
        &self,
        own: &Snapshot,
        name: &TableReference,
        is_system: bool,
        mut arguments: Arguments,
    ) -> LakeResult<LogicalPlan> {
        let snapshot = arguments.snapshot(own)?;
        let table = match name.table() {
            name @ ("tensors" | "views") if is_system && let Some(table) = crate::system::table(&snapshot, name)? => {
                table
            }
            _ if is_system => fail!(Query, "of the system tables only ndlake.tensors and ndlake.views have versions"),
            name => self.tables.table_at(&snapshot, name)?,
        };
        let plan = LogicalPlanBuilder::scan(TableReference::bare(name.table()), provider_as_source(table), None);
        arguments.finish(plan.and_then(LogicalPlanBuilder::build).map_err(lake_error)?)
    }

    /// Plans a call of a table function, or a table at another version. Any other relation is left to DataFusion.
    fn plan_named(&self, relation: TableFactor, context: &mut dyn RelationPlannerContext) -> Result<RelationPlanning> {
        let TableFactor::Table { name, alias, args, version, .. } = &relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let reference = context.object_name_to_table_reference(name.clone())?;
        let planning = self.tables.planning();
        // In `other.slice(...)`, the catalog `other` stands where DataFusion expects a schema.
        let catalog = reference.catalog().or(reference.schema().filter(|&schema| schema == self.name));
        let is_ours = catalog.map_or(self.is_default, |catalog| catalog == self.name);
        let schema = reference.schema().filter(|&schema| schema != TENSOR_SCHEMA && schema != self.name);
        let is_elsewhere = (catalog.is_some() && !is_ours) || schema.is_some_and(|schema| schema != SYSTEM_SCHEMA);
        // A statement is confined if it is a stored view, or is read by one.
        if planning.is_confined && is_elsewhere {
            return plan_err!("{reference} is outside the lake that stores the view");
        }

        planning.reads.lock().is_unsteady |= schema.is_some();

        let given = args.as_ref().map_or(&[][..], |args| &args.args);
        let function = reference.table().to_lowercase();
        let is_call = args.is_some() && functions::NAMES.contains(&&*function);
        let are_all_named = !given.is_empty() && given.iter().all(|arg| !matches!(arg, FunctionArg::Unnamed(_)));
        let is_travel = are_all_named || (version.is_some() && args.is_none());
        if is_ours && schema.is_none() && args.is_none() && version.is_none() {
            planning.note_read(reference.table());
        }
        if !(is_ours || planning.is_confined) || !(is_call || is_travel) {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        }

        let mut call = Call { tables: &*self.tables, context, filter: None };
        let arguments = call.arguments(given, version.as_ref())?;
        planning.reads.lock().is_unsteady |=
            arguments.may_move() || is_call && ["history", "diff"].contains(&&*function);
        let plan = match schema {
            None if is_call => functions::call(&planning.snapshot, &function, arguments, &mut call),
            None | Some(SYSTEM_SCHEMA) => self.time_travel(&planning.snapshot, &reference, schema.is_some(), arguments),
            Some(other) => return plan_err!("there is no schema {other:?}"),
        };
        let plan = plan.map_err(external)?;
        if call.filter.is_some() {
            return plan_err!("{function}(...): unknown or repeated argument \"filter\"; use WHERE");
        }

        // Rename the columns of a `USING` whose tables spell them in different letter case.
        let plan = planning.respelled(&plan).unwrap_or(plan);
        planning.note_columns(plan.schema().as_arrow());
        // Two calls of one function need two names to be joined.
        let mut alias = alias.clone();
        if is_call && alias.is_none() && !planning.is_outside() {
            alias = planning.alias_for_repeat(&function).map(alias_named);
        }
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias))))
    }
}

impl RelationPlanner for Planner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Derived { lateral: false, alias: None, sample: None, subquery } = &relation
            && self.is_default
            && self.tables.planning().has_word("join")
        {
            return self.joinable_subquery(subquery, context);
        }
        self.plan_named(relation, context)
    }
}
