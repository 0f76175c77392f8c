//! Plans time travel and table functions, which DataFusion would ignore or reject.

use std::sync::Arc;

use datafusion::common::{DFSchema, TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor, TableVersion};

use crate::exec::external;
use crate::functions::{self, arguments::Arguments};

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

/// A constant as text; the items of an array each on their own.
fn constant(expr: &ast::Expr, context: &mut dyn RelationPlannerContext) -> Result<Vec<String>> {
    match expr {
        ast::Expr::Array(array)
            if array.elem.is_empty() || array.elem.iter().any(|item| matches!(item, ast::Expr::Array(_))) =>
        {
            plan_err!("the array {expr} must have items, and none may be an array")
        }
        ast::Expr::Array(array) => {
            Ok(array.elem.iter().map(|item| constant(item, context)).collect::<Result<Vec<_>>>()?.concat())
        }
        _ => match context.sql_to_expr(expr.clone(), &DFSchema::empty())? {
            Expr::Literal(value, _) if !value.is_null() => Ok(vec![value.to_string()]),
            Expr::Cast(cast) if matches!(*cast.expr, Expr::Literal(..)) => {
                Ok(cast.expr.as_literal().iter().map(ToString::to_string).collect())
            }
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
        let provider = match reference.schema().filter(|&schema| schema != TENSOR_SCHEMA && schema != self.name) {
            Some(SYSTEM_SCHEMA) => functions::system_table(&own, reference.table(), arguments),
            Some(other) => return plan_err!("there is no schema {other:?}"),
            None if is_call => functions::call(&own, reference.table(), arguments),
            None => functions::tensor(&own, reference.table(), arguments),
        };
        let scan = LogicalPlanBuilder::scan(
            TableReference::bare(reference.table()),
            provider_as_source(provider.map_err(external)?),
            None,
        )?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(scan.build()?, alias.clone()))))
    }
}
