//! The two analyzer rules: [`Tables`] for a lake's tables in any context, and [`Dialect`] for ndlake's own sessions.
//!
//! A [`Scope`] knows the types and the origins of the columns that one node reads. To *align* operands is to rewrite
//! them so that they compare rightly, and an *ordered* float is one whose NaNs sort last.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{
    BinaryExpr, Distinct, Expr, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, WriteOp,
};
use datafusion::optimizer::AnalyzerRule;

use super::comparisons::{self, compared, ordered};
use super::scope::{Scope, with_exprs};
use super::{aggregates, dates, groups, indices, numbers};

/// Rewrites each expression of each node, from the leaves up.
fn rewrite_nodes(
    plan: LogicalPlan,
    rewrite_expr: impl Fn(Expr, &Scope) -> Result<Expr>,
    rewrite_node: impl Fn(LogicalPlan, &Scope) -> Result<LogicalPlan>,
) -> Result<LogicalPlan> {
    let node = |node: LogicalPlan| {
        if matches!(node, LogicalPlan::TableScan(_)) {
            return Ok(Transformed::no(node));
        }
        let scope = Scope::of(&node);
        let node =
            with_exprs(node, |expr| expr.transform_up(|expr| rewrite_expr(expr, &scope).map(Transformed::yes)).data())?;
        rewrite_node(node, &scope).map(Transformed::yes)
    };
    plan.transform_up_with_subqueries(node).data()
}

/// Gives groups their rows, and refuses indices that look like labels.
#[derive(Debug)]
pub(crate) struct Tables;

impl Tables {
    pub const NAME: &str = "ndlake_tables";

    fn expr(mut expr: Expr, scope: &Scope) -> Result<Expr> {
        let operands = Vec::from_iter(compared(&mut expr).into_iter().map(|operand| &*operand));
        indices::check_compared(&operands, scope)?;
        if let Expr::ScalarFunction(call) = expr { indices::rewrite(call, scope) } else { Ok(expr) }
    }

    fn node(node: LogicalPlan, scope: &Scope) -> Result<LogicalPlan> {
        match &node {
            LogicalPlan::Join(join) => {
                for (left, right) in &join.on {
                    indices::check_compared(&[left, right], scope)?;
                }
            }
            LogicalPlan::Dml(change) if matches!(change.op, WriteOp::Insert(_)) => indices::check_insert(change)?,
            _ => {}
        }
        Ok(node)
    }
}

impl AnalyzerRule for Tables {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_nodes(groups::shape_groups(plan)?, Tables::expr, Tables::node)
    }

    fn name(&self) -> &str {
        Tables::NAME
    }
}

/// Follows DuckDB and NumPy where DataFusion's own answer would mislead. This rule must run before types are coerced.
#[derive(Debug)]
pub(crate) struct Dialect;

impl Dialect {
    fn expr(mut expr: Expr, scope: &Scope) -> Result<Expr> {
        comparisons::align(compared(&mut expr), scope);
        if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) = &mut expr
            && scope.type_of(right).is_temporal()
        {
            let types = [scope.type_of(left), scope.type_of(right)];
            let mut sides = [std::mem::take(&mut **left), std::mem::take(&mut **right)];
            dates::align(&mut sides, &types, scope);
            [**left, **right] = sides;
        }
        Ok(match expr {
            Expr::AggregateFunction(call) => aggregates::aggregate(call, scope),
            Expr::WindowFunction(call) => aggregates::window(*call, scope),
            Expr::ScalarFunction(ref call) if let Some(rewritten) = dates::rewrite(call, scope) => rewritten,
            Expr::ScalarFunction(mut call) if matches!(call.name(), "greatest" | "least") => {
                call.args = call.args.into_iter().map(|argument| ordered(argument, scope)).collect();
                Expr::ScalarFunction(call)
            }
            Expr::InList(list) => comparisons::without_null_items(list),
            Expr::InSubquery(mut among) => {
                Dialect::align_with_subquery(&mut among.expr, &mut among.subquery, scope)?;
                Expr::InSubquery(among)
            }
            Expr::SetComparison(mut comparison) => {
                Dialect::align_with_subquery(&mut comparison.expr, &mut comparison.subquery, scope)?;
                Expr::SetComparison(comparison)
            }
            other => numbers::rewrite(other, scope),
        })
    }

    /// Makes `x IN (SELECT y ...)` and `x > ALL (SELECT y ...)` compare as `x = y` does. The subquery gets an alias,
    /// without which DataFusion takes its column for that of the same table outside.
    fn align_with_subquery(own: &mut Expr, subquery: &mut Subquery, scope: &Scope) -> Result<()> {
        let inner = LogicalPlanBuilder::from(subquery.subquery.clone()).alias("ndlake_among")?.build()?;
        let Some(mut other) = inner.schema().columns().pop().map(Expr::Column) else { return Ok(()) };
        comparisons::align(vec![own, &mut other], &scope.beside(&inner));
        subquery.subquery = match other {
            Expr::Column(_) => inner.into(),
            aligned => {
                LogicalPlanBuilder::from(inner).project([aligned.alias("item")])?.alias("ndlake_among")?.build()?.into()
            }
        };
        Ok(())
    }

    /// Rewrites the keys by which a node sorts, groups or joins.
    fn node(mut node: LogicalPlan, scope: &Scope) -> Result<LogicalPlan> {
        let ordered_key = |key: &Expr| {
            let (table, name) = key.qualified_name();
            match ordered(key.clone().unalias(), scope) {
                same if same == key.clone().unalias() => key.clone(),
                other => other.alias_qualified(table, name),
            }
        };
        match &mut node {
            LogicalPlan::Sort(sort) => {
                for key in &mut sort.expr {
                    key.expr = ordered(std::mem::take(&mut key.expr), scope);
                }
            }
            LogicalPlan::Join(join) => {
                for (left, right) in &mut join.on {
                    comparisons::align(vec![left, right], scope);
                }
            }
            LogicalPlan::Aggregate(aggregate) => {
                for key in &mut aggregate.group_expr {
                    *key = ordered_key(key);
                }
            }
            LogicalPlan::Distinct(Distinct::All(input))
                if input.schema().fields().iter().any(|field| field.data_type().is_floating()) =>
            {
                let keys = input.schema().columns().into_iter().map(|column| ordered_key(&Expr::Column(column)));
                *input = LogicalPlanBuilder::from(input.clone()).project(keys)?.build()?.into();
            }
            _ => {}
        }
        Ok(node)
    }
}

impl AnalyzerRule for Dialect {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_nodes(plan, Dialect::expr, Dialect::node)
    }

    fn name(&self) -> &str {
        "ndlake_dialect"
    }
}
