//! Follows the columns of a plan back to the tables that they come from.
//!
//! The result for each column is an [`Origin`]: whether it holds indices, labels or values, and of which tensor.

use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::{ScalarFunction, WindowFunctionDefinition};
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, LogicalPlan, Operator, TableScan, Union, Values};

use crate::origin::{Origin, Role};
use crate::table::LakeTable;
use crate::udfs::{Computed, INDEX};

/// The columns that the expressions of a plan's node can read.
#[derive(Default)]
pub(crate) struct Inputs {
    /// The schema of each input, with the origin of each of its columns.
    pub schemas: Vec<(std::sync::Arc<DFSchema>, Vec<Origin>)>,
}

impl Inputs {
    pub fn of(node: &LogicalPlan) -> Inputs {
        Inputs { schemas: node.inputs().into_iter().map(|input| (input.schema().clone(), origins(input))).collect() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Origin> {
        self.schemas.iter().flat_map(|(_, origins)| origins)
    }

    pub fn column(&self, column: &datafusion::common::Column) -> Origin {
        let found =
            self.schemas.iter().find_map(|(schema, origins)| origins.get(schema.maybe_index_of_column(column)?));
        found.cloned().unwrap_or_default()
    }

    /// The origin of an expression that has no rule of its own, judged only by the columns that it reads.
    fn generic(&self, expr: &Expr) -> Origin {
        let used = Vec::from_iter(expr.column_refs().into_iter().map(|column| self.column(column)));
        let role = used.iter().map(|origin| origin.role).max();
        let role = role.unwrap_or(if crate::translate::is_pure(expr) { Role::Constant } else { Role::Unknown });
        let is_zero_if_absent = used.iter().any(|origin| origin.role == Role::Value && origin.is_zero_if_absent);
        Origin {
            index_of: if let [only] = &used[..] { only.index_of.clone() } else { None },
            is_key: !used.is_empty() && used.iter().all(|origin| origin.is_key),
            is_total: used.iter().any(|origin| origin.is_total),
            is_zero_if_absent,
            is_masked: used.iter().any(|origin| origin.is_masked),
            ..Origin::of(role)
        }
    }

    /// The origin of a function that has the units of one of its arguments.
    fn with_units_of(&self, expr: &Expr, argument: &Expr) -> Origin {
        let Origin { source, calendar, .. } = self.expr(argument);
        Origin { source, calendar, ..self.generic(expr) }
    }

    fn function(&self, expr: &Expr, ScalarFunction { func, args }: &ScalarFunction) -> Origin {
        match (func.name(), &args[..]) {
            // The wrapper that makes floats sortable changes nothing of their origin.
            _ if !std::ptr::eq(Computed::unordered(expr), expr) => self.expr(Computed::unordered(expr)),
            (INDEX, [inner]) => {
                let inner = self.expr(inner);
                Origin { is_bare: true, is_key: inner.is_key, length: inner.length, ..Origin::of(Role::Index) }
            }
            ("date_trunc" | "date_bin", [_, inner, ..]) | ("calendar_trunc", [inner]) => {
                self.with_units_of(expr, inner)
            }
            (
                "abs" | "round" | "floor" | "ceil" | "coalesce" | "nullif" | "greatest" | "least" | "arrow_cast",
                [inner, ..],
            ) => self.with_units_of(expr, inner),
            _ => self.generic(expr),
        }
    }

    fn aggregate(&self, name: &str, arguments: &[Expr]) -> Origin {
        let first = arguments.first().map(|argument| self.expr(argument)).unwrap_or_default();
        let own = match name {
            "count" | "count_if" | "regr_count" => Origin { is_zero_if_absent: true, ..Origin::default() },
            "sum" => Origin { is_zero_if_absent: first.is_zero_if_absent, ..first.with_same_units() },
            "min" | "max" | "avg" | "median" | "quantile" | "quantile_disc" | "percentile_cont" | "mode" | "stddev"
            | "stddev_pop" | "first_value" | "last_value" | "any_value" | "arg_min" | "arg_max" => {
                first.with_same_units()
            }
            _ => Origin { is_masked: first.is_masked, ..Origin::default() },
        };
        Origin { role: Role::Value, is_total: true, ..own }
    }

    /// The origin of an expression over these columns.
    pub fn expr(&self, expr: &Expr) -> Origin {
        match expr {
            Expr::Alias(alias) => self.expr(&alias.expr),
            Expr::Column(column) => self.column(column),
            Expr::Cast(cast) if !cast.field.data_type().is_string() => {
                Origin { column: None, is_bare: false, is_never_nan: false, ..self.expr(&cast.expr) }
            }
            Expr::ScalarFunction(call) => self.function(expr, call),
            Expr::AggregateFunction(call) => self.aggregate(call.func.name(), &call.params.args),
            Expr::WindowFunction(window) => match (&window.fun, window.params.args.first()) {
                (WindowFunctionDefinition::AggregateUDF(function), _) => {
                    self.aggregate(function.name(), &window.params.args)
                }
                (function, Some(first)) if function.name() != "ntile" => {
                    Origin { is_masked: true, ..self.expr(first).with_same_units() }
                }
                _ => Origin::of(Role::Index),
            },
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right })
                if left.try_as_col().is_some() =>
            {
                // A sum or a difference keeps its units only if both sides have the same. Adding a constant may change
                // them, as from kelvins to degrees Celsius.
                let units =
                    |side: &Expr| Some(self.expr(side).source?.tensor().spec().attributes.get("units")?.clone());
                let has_same_units = units(left).is_some_and(|own| Some(own) == units(right));
                if has_same_units {
                    Origin { calendar: None, ..self.with_units_of(expr, left) }
                } else {
                    self.generic(expr)
                }
            }
            _ => self.generic(expr),
        }
    }
}

fn of_table_scan(node: &TableScan) -> Vec<Origin> {
    let Some(table) = LakeTable::read_by(node) else { return Vec::new() };
    let columns = node.projection.clone().unwrap_or_else(|| (0..table.origins.len()).collect());
    let origin = |column: usize| Origin {
        column: Some((table.address(), column)),
        ..table.origins.get(column).cloned().unwrap_or_default()
    };
    columns.into_iter().map(origin).collect()
}

/// An index that a filter reads may no longer span its whole axis.
fn of_filter(filter: &Filter) -> Vec<Origin> {
    let mut all = origins(&filter.input);
    for column in filter.predicate.column_refs() {
        if let Some(number) = filter.input.schema().maybe_index_of_column(column) {
            all[number].length = None;
        }
    }
    all
}

/// The last column of `einsum` holds values, of which the zeros may have no row.
fn of_product(input: &LogicalPlan) -> Vec<Origin> {
    let mut all = origins(input);
    if let Some(value) = all.last_mut() {
        *value = Origin { is_zero_if_absent: true, ..Origin::of(Role::Value) };
    }
    all
}

/// A column of `VALUES` holds indices only if every row says so, as with `index(3)`.
fn of_values(values: &Values) -> Vec<Origin> {
    let origin = |column: usize| {
        let is_index = values.values.iter().all(|row| Inputs::default().expr(&row[column]).role == Role::Index);
        Origin::of(if is_index { Role::Index } else { Role::Unknown })
    };
    (0..values.schema.fields().len()).map(origin).collect()
}

/// A column of a union has the units of its first input.
fn of_union(union: &Union) -> Vec<Origin> {
    let each = Vec::from_iter(union.inputs.iter().map(|input| origins(input)));
    let common = |column: usize| {
        let role = each.iter().map(|origins| origins[column].role).max().unwrap_or_default();
        let is_total = each.iter().all(|origins| origins[column].is_total);
        Origin { role, is_total, ..each[0][column].with_same_units() }
    };
    (0..each[0].len()).map(common).collect()
}

/// The origin of each column of a plan.
pub(crate) fn origins(plan: &LogicalPlan) -> Vec<Origin> {
    let mut found = match plan {
        LogicalPlan::TableScan(node) => of_table_scan(node),
        LogicalPlan::Projection(projection) => {
            let inputs = Inputs::of(plan);
            projection.expr.iter().map(|expr| inputs.expr(expr)).collect()
        }
        LogicalPlan::Filter(filter) => of_filter(filter),
        LogicalPlan::Limit(limit) => {
            origins(&limit.input).into_iter().map(|origin| Origin { length: None, ..origin }).collect()
        }
        LogicalPlan::Aggregate(node) if node.group_expr.len() + node.aggr_expr.len() == node.schema.fields().len() => {
            let inputs = Inputs::of(plan);
            let keys = node.group_expr.iter().map(|key| Origin { is_key: true, is_total: false, ..inputs.expr(key) });
            keys.chain(node.aggr_expr.iter().map(|call| inputs.expr(call))).collect()
        }
        LogicalPlan::Window(node) => {
            let inputs = Inputs::of(plan);
            inputs.all().cloned().chain(node.window_expr.iter().map(|call| inputs.expr(call))).collect()
        }
        LogicalPlan::SubqueryAlias(alias) if alias.alias.table() == PRODUCT => of_product(&alias.input),
        LogicalPlan::SubqueryAlias(alias) => origins(&alias.input),
        LogicalPlan::Values(values) => of_values(values),
        LogicalPlan::Union(union) => of_union(union),
        // These pass their inputs' columns on by name.
        LogicalPlan::Join(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Distinct(_)
        | LogicalPlan::Subquery(_)
        | LogicalPlan::Repartition(_)
        | LogicalPlan::Aggregate(_)
        | LogicalPlan::Unnest(_) => {
            let inputs = Inputs::of(plan);
            plan.schema().columns().iter().map(|column| inputs.column(column)).collect()
        }
        _ => Vec::new(),
    };
    found.resize(plan.schema().fields().len(), Origin::default());
    found
}

/// The alias of the plan that `einsum` gives. That plan's last column is the result, and its others are indices.
pub(crate) const PRODUCT: &str = "einsum";
