//! Converts between a logical plan and a *scan*, the compute engine's description of the same rows.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use ndlake_compute::{self as compute, Scan};

use crate::table::LakeTable;
use crate::translate::Translator;

/// An expression without the names that `AS` gave it.
pub(super) fn unaliased(expr: &Expr) -> &Expr {
    if let Expr::Alias(alias) = expr { unaliased(&alias.expr) } else { expr }
}

/// The scan whose rows and columns are just those of a plan, if there is one.
pub(crate) fn as_scan(plan: &LogicalPlan) -> Option<Scan> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => as_scan(&alias.input),
        LogicalPlan::Projection(projection) => {
            let column = |expr: &Expr| projection.input.schema().maybe_index_of_column(unaliased(expr).try_as_col()?);
            let columns = projection.expr.iter().map(column).collect::<Option<Vec<_>>>()?;
            as_scan(&projection.input)?.project(&columns).ok()
        }
        LogicalPlan::TableScan(node) if node.fetch.is_none() => {
            // A scan is open to more operations unless it has a limit or partial aggregates.
            let scan = LakeTable::read_by(node)?.scan_for(&node.filters).ok()?.filter(Scan::is_open)?;
            match &node.projection {
                Some(columns) => scan.project(columns).ok(),
                None => Some(scan),
            }
        }
        _ => None,
    }
}

/// A translator for expressions over a plan's rows, if the plan is a scan.
pub(super) fn translator(plan: &LogicalPlan) -> Option<Translator<'_>> {
    Some(Translator::new(as_scan(plan)?, plan.schema()))
}

/// The plan that reads a scan.
pub(super) fn plan_reading(scan: Scan) -> Option<LogicalPlanBuilder> {
    LakeTable::of_scan(scan, Vec::new()).into_plan("ndlake_fused").ok().map(LogicalPlanBuilder::from)
}

/// Projects a plan to `columns`, under the names of `schema`.
pub(super) fn renamed(
    plan: LogicalPlanBuilder,
    columns: impl IntoIterator<Item = Expr>,
    schema: &DFSchema,
) -> Option<LogicalPlan> {
    let named = columns
        .into_iter()
        .zip(schema.iter())
        .map(|(expr, (table, field))| expr.alias_qualified(table.cloned(), field.name()));
    plan.project(named).ok()?.build().ok()
}

/// A plan that computes `columns` from a scan, under the names of `schema`.
pub(super) fn plan_with_columns(
    scan: Scan,
    columns: impl IntoIterator<Item = compute::Expr>,
    schema: &DFSchema,
) -> Option<LogicalPlan> {
    let name = |number: usize| format!("c{number}");
    let fields =
        schema.fields().iter().enumerate().map(|(number, field)| field.as_ref().clone().with_name(name(number)));
    let scan = scan.select(fields.zip(columns).collect()).ok()?;
    renamed(plan_reading(scan)?, (0..).map(|number| ident(name(number))), schema)
}

/// A plan that has a scan's first columns, under the names of `schema`.
pub(super) fn plan_with_first_columns(scan: Scan, schema: &DFSchema) -> Option<LogicalPlan> {
    plan_with_columns(scan, (0..).map(compute::Expr::Column), schema)
}

/// The plan with some filters above it.
pub(super) fn with_filters(plan: LogicalPlan, filters: Vec<Expr>) -> Option<LogicalPlan> {
    match filters.into_iter().reduce(Expr::and) {
        Some(filter) => LogicalPlanBuilder::from(plan).filter(filter).ok()?.build().ok(),
        None => Some(plan),
    }
}
