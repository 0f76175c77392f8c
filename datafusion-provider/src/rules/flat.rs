//! Plans that only filter and project one of our tables, in terms of that table.

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use std::sync::Arc;

use crate::cells::CellTable;
use crate::files::FileTable;
use crate::zip::ZipTable;

use crate::grid::fetch::Variable;
use crate::grid::field::Stored;
use crate::grid::table::{Column as GridColumn, GridTable};

pub(super) enum Leaf {
    Cells(CellTable),
    Zip(ZipTable),
    Grid(GridTable),
}

/// A plan that only filters and projects one of our tables, whose columns it calls `c0`, `c1`, ...
pub(super) struct Flat {
    pub leaf: Leaf,
    pub columns: Vec<Expr>,
    pub predicates: Vec<Expr>,
}

pub(super) fn leaf_column(index: usize) -> Expr {
    Expr::Column(Column::new_unqualified(format!("c{index}")))
}

pub(super) fn leaf_index(expr: &Expr) -> Option<usize> {
    expr.try_as_col()?.name.strip_prefix('c')?.parse().ok()
}

/// `expr` with each column replaced; `None` if one is unknown, or if moving it could change it.
pub(super) fn substitute(expr: &Expr, replacement: impl Fn(&Column) -> Option<Expr>) -> Option<Expr> {
    let mut is_sound = !expr.is_volatile();
    let replace = |expr| {
        is_sound &= !matches!(
            expr,
            Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::OuterReferenceColumn(..)
        );
        Ok(match expr {
            Expr::Alias(alias) => Transformed::yes(*alias.expr),
            Expr::Column(column) => replacement(&column)
                .map_or_else(|| (is_sound = false, Transformed::no(Expr::Column(column))).1, Transformed::yes),
            other => Transformed::no(other),
        })
    };
    expr.clone().transform_up(replace).ok().filter(|_| is_sound).map(|rewritten| rewritten.data)
}

/// An expression over `schema`, in terms of the leaf.
pub(super) fn resolve(expr: &Expr, schema: &DFSchema, columns: &[Expr]) -> Option<Expr> {
    substitute(expr, |column| columns.get(schema.maybe_index_of_column(column)?).cloned())
}

pub(super) fn flatten(plan: &LogicalPlan) -> Option<Flat> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => flatten(&alias.input),
        LogicalPlan::Projection(projection) => {
            let flat = flatten(&projection.input)?;
            let columns = projection
                .expr
                .iter()
                .map(|expr| resolve(expr, projection.input.schema(), &flat.columns))
                .collect::<Option<_>>()?;
            Some(Flat { columns, ..flat })
        }
        LogicalPlan::Filter(filter) => {
            let mut flat = flatten(&filter.input)?;
            flat.predicates.push(resolve(&filter.predicate, filter.input.schema(), &flat.columns)?);
            Some(flat)
        }
        LogicalPlan::TableScan(scan) if scan.fetch.is_none() => {
            let provider = source_as_provider(&scan.source).ok()?;
            // What a table cannot apply exactly stays in a filter above its scan.
            let leaf = match provider.downcast_ref::<CellTable>() {
                Some(table) => Leaf::Cells(table.narrowed(&scan.filters).ok()?.0),
                None if let Some(table) = provider.downcast_ref::<FileTable>() => {
                    Leaf::Cells(table.opened(&scan.filters).ok()?.narrowed(&scan.filters).ok()?.0)
                }
                None if let Some(table) = provider.downcast_ref::<ZipTable>() => {
                    Leaf::Zip(table.narrowed(&scan.filters))
                }
                None => Leaf::Grid(provider.downcast_ref::<GridTable>()?.narrowed(&scan.filters).ok()?),
            };
            let columns = scan.projection.clone().unwrap_or_else(|| (0..provider.schema().fields().len()).collect());
            Some(Flat { leaf, columns: columns.into_iter().map(leaf_column).collect(), predicates: Vec::new() })
        }
        _ => None,
    }
}

/// A plan over `table` that gives `columns` under the names of `schema`.
pub(super) fn replacement(
    table: Arc<dyn TableProvider>,
    predicates: Vec<Expr>,
    columns: Vec<Expr>,
    schema: &DFSchema,
) -> Option<LogicalPlan> {
    let scan = LogicalPlanBuilder::scan("ndlake_fused", provider_as_source(table), None).ok()?;
    named(predicates.into_iter().try_fold(scan, LogicalPlanBuilder::filter).ok()?, columns, schema)
}

pub(super) fn named(plan: LogicalPlanBuilder, columns: Vec<Expr>, schema: &DFSchema) -> Option<LogicalPlan> {
    let named = columns
        .into_iter()
        .zip(schema.iter())
        .map(|(expr, (table, field))| expr.alias_qualified(table.cloned(), field.name()));
    plan.project(named).ok()?.build().ok()
}

pub(super) fn grid_replacement(
    table: GridTable,
    predicates: Vec<Expr>,
    columns: Vec<Expr>,
    schema: &DFSchema,
) -> Option<LogicalPlan> {
    replacement(Arc::new(table), predicates, columns, schema)
}

/// [`on_grid`], but not for several boxes of a tensor: its own scan reads a chunk that they share only once.
pub(super) fn for_aggregates(plan: &LogicalPlan) -> Option<(GridTable, Flat)> {
    on_grid(plan).filter(|(table, flat)| table.boxes.0.len() <= 1 || !matches!(flat.leaf, Leaf::Cells(_)))
}

/// [`flatten`] for a plan over a grid or one dense tensor, with the grid.
pub(super) fn on_grid(plan: &LogicalPlan) -> Option<(GridTable, Flat)> {
    let flat = flatten(plan)?;
    let table = match &flat.leaf {
        Leaf::Grid(table) => table.with_columns(table.columns.clone()),
        Leaf::Cells(table) => {
            let only =
                table.members.first().filter(|only| table.first_dim == 0 && !only.tensor.spec().layout.is_sparse())?;
            let value = GridColumn::Cells(Variable::on(Stored::raw(only.tensor.clone()), 0..table.rank));
            let columns = (0..table.rank).map(|axis| GridColumn::Index(axis, 0)).chain([value]).collect();
            GridTable {
                boxes: only.boxes.clone(),
                ..GridTable::unnamed(only.tensor.lake(), only.tensor.shape(), columns)
            }
        }
        Leaf::Zip(_) => return None,
    };
    Some((table, flat))
}
