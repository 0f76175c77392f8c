//! Plans time travel and table functions, which DataFusion would ignore or reject.

use std::sync::Arc;

use datafusion::common::{DFSchema, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor, TableVersion};

use crate::exec::external;
use crate::functions::{self, arguments::Arguments};

use crate::functions::arguments::Argument;

pub(crate) const TENSOR_SCHEMA: &str = "public";
pub(crate) const SYSTEM_SCHEMA: &str = "ndlake";

#[derive(Debug)]
pub(crate) struct Planner {
    /// The catalog's version.
    pub snapshot: Arc<parking_lot::Mutex<ndlake_core::Snapshot>>,
    pub name: String,
    /// Whether names without a catalog are ours.
    pub is_default: bool,
}

/// A call of a table function, or a query, where an argument stands.
fn as_table(expr: &ast::Expr) -> Option<TableFactor> {
    match expr {
        ast::Expr::Subquery(query) => {
            Some(TableFactor::Derived { lateral: false, subquery: query.clone(), alias: None, sample: None })
        }
        ast::Expr::Function(ast::Function { name, args: ast::FunctionArguments::List(list), .. })
            if functions::NAMES.contains(&&*name.to_string().to_lowercase()) =>
        {
            Some(TableFactor::Table {
                name: name.clone(),
                alias: None,
                args: Some(ast::TableFunctionArgs { args: list.args.clone(), settings: None }),
                with_hints: Vec::new(),
                version: None,
                with_ordinality: false,
                partitions: Vec::new(),
                json_path: None,
                sample: None,
                index_hints: Vec::new(),
            })
        }
        _ => None,
    }
}

fn constant(expr: &ast::Expr, context: &mut dyn RelationPlannerContext) -> Result<Argument> {
    let text = |text: String| Ok(Argument { texts: vec![text], ..Argument::default() });
    match expr {
        ast::Expr::Nested(inner) => constant(inner, context),
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) if digits.contains('.') => {
            text(digits.clone())
        }
        ast::Expr::Array(array) => {
            let items = array.elem.iter().map(|item| constant(item, context)).collect::<Result<Vec<_>>>()?;
            let Some(first) = items
                .first()
                .filter(|first| items.iter().all(|item| item.table.is_none() && item.shape == first.shape))
            else {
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

impl RelationPlanner for Planner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let TableFactor::Table { name, alias, args, version, .. } = &relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let reference = context.object_name_to_table_reference(name.clone())?;
        // `other.slice(...)` names the catalog where a table would name its schema.
        let is_ours = reference
            .catalog()
            .or(reference.schema().filter(|&schema| schema == self.name))
            .map_or(self.is_default, |catalog| catalog == self.name);
        let given = args.as_ref().map_or(&[][..], |args| &args.args);
        let is_call = args.is_some() && functions::NAMES.contains(&reference.table());
        let is_travel = !given.is_empty() && given.iter().all(|arg| !matches!(arg, FunctionArg::Unnamed(_)))
            || version.is_some() && args.is_none();
        if !is_ours || !(is_call || is_travel) {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        }
        let mut arguments = Arguments::default();
        for arg in given {
            match arg {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => {
                    arguments.positional.push_back(constant(expr, context)?)
                }
                FunctionArg::Named { name, arg: FunctionArgExpr::Expr(expr), .. }
                | FunctionArg::ExprNamed {
                    name: ast::Expr::Identifier(name), arg: FunctionArgExpr::Expr(expr), ..
                } => {
                    arguments.named.push((name.value.to_lowercase(), constant(expr, context)?));
                }
                _ => return plan_err!("cannot read the argument {arg}"),
            }
        }
        match version {
            Some(TableVersion::VersionAsOf(expr)) => arguments.named.push(("version".into(), constant(expr, context)?)),
            Some(TableVersion::TimestampAsOf(expr) | TableVersion::ForSystemTimeAsOf(expr)) => {
                arguments.named.push(("as_of".into(), constant(expr, context)?))
            }
            Some(other) => return plan_err!("{other} is not supported; use VERSION AS OF or TIMESTAMP AS OF"),
            None => {}
        }
        let own = self.snapshot.lock().clone();
        let scan = |table: crate::exec::LakeResult<_>| crate::exec::scan_of(reference.table(), table?);
        let plan = match reference.schema().filter(|&schema| schema != TENSOR_SCHEMA && schema != self.name) {
            Some(SYSTEM_SCHEMA) => scan(functions::system_table(&own, reference.table(), arguments)),
            Some(other) => return plan_err!("there is no schema {other:?}"),
            None if is_call => functions::call(&own, reference.table(), arguments),
            None => scan(functions::tensor(&own, reference.table(), arguments)),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan.map_err(external)?, alias.clone()))))
    }
}
