//! Following the columns of a plan back to the tables that they come from.

use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::{ScalarFunction, WindowFunctionDefinition};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

use crate::origin::{Origin, Role};
use crate::table::LakeTable;
use crate::udfs::{Computed, INDEX};

/// The columns that the expressions of a plan's node can read.
#[derive(Default)]
pub(crate) struct Inputs {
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

    /// That of a function about which nothing more is known.
    fn mixed(&self, expr: &Expr) -> Origin {
        let used = Vec::from_iter(expr.column_refs().into_iter().map(|column| self.column(column)));
        let role = used.iter().map(|origin| origin.role).max();
        let values = || used.iter().filter(|origin| origin.role == Role::Value);
        Origin {
            index_of: if let [only] = &used[..] { only.index_of.clone() } else { None },
            is_key: !used.is_empty() && used.iter().all(|origin| origin.is_key),
            is_total: used.iter().any(|origin| origin.is_total),
            is_zero_if_absent: values().next().is_some() && values().any(|origin| origin.is_zero_if_absent),
            is_masked: used.iter().any(|origin| origin.is_masked),
            ..Origin::of(role.unwrap_or(if crate::translate::is_pure(expr) { Role::Constant } else { Role::Unknown }))
        }
    }

    /// That of a function which has the units of one of its arguments.
    fn like(&self, expr: &Expr, argument: &Expr) -> Origin {
        let Origin { source, calendar, .. } = self.expr(argument);
        Origin { source, calendar, ..self.mixed(expr) }
    }

    fn function(&self, expr: &Expr, ScalarFunction { func, args }: &ScalarFunction) -> Origin {
        match (func.name(), &args[..]) {
            _ if !std::ptr::eq(Computed::unordered(expr), expr) => self.expr(Computed::unordered(expr)),
            (INDEX, [inner]) => {
                let inner = self.expr(inner);
                Origin { is_bare: true, is_key: inner.is_key, length: inner.length, ..Origin::of(Role::Index) }
            }
            ("date_trunc" | "date_bin", [_, inner, ..]) | ("calendar_trunc", [inner]) => self.like(expr, inner),
            ("abs" | "round" | "floor" | "ceil" | "coalesce" | "nullif" | "greatest" | "least", [inner, ..]) => {
                self.like(expr, inner)
            }
            _ => self.mixed(expr),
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
                // A constant may be a change of units, as from kelvins to degrees Celsius.
                let units =
                    |side: &Expr| Some(self.expr(side).source?.tensor().spec().attributes.get("units")?.clone());
                let has_same_units = units(left).is_some_and(|own| Some(own) == units(right));
                if has_same_units { Origin { calendar: None, ..self.like(expr, left) } } else { self.mixed(expr) }
            }
            _ => self.mixed(expr),
        }
    }
}

/// One for each column of a plan.
pub(crate) fn origins(plan: &LogicalPlan) -> Vec<Origin> {
    let mut found = match plan {
        LogicalPlan::TableScan(node) => LakeTable::read_by(node).map_or(Vec::new(), |table| {
            let columns = node.projection.clone().unwrap_or_else(|| (0..table.origins.len()).collect());
            let origin = |column: usize| Origin {
                column: Some((table.address(), column)),
                ..table.origins.get(column).cloned().unwrap_or_default()
            };
            columns.into_iter().map(origin).collect()
        }),
        LogicalPlan::Projection(projection) => {
            let inputs = Inputs::of(plan);
            projection.expr.iter().map(|expr| inputs.expr(expr)).collect()
        }
        LogicalPlan::Filter(filter) => {
            let mut all = origins(&filter.input);
            for column in filter
                .predicate
                .column_refs()
                .into_iter()
                .filter_map(|column| filter.input.schema().maybe_index_of_column(column))
            {
                all[column].length = None;
            }
            all
        }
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
        LogicalPlan::SubqueryAlias(alias) if alias.alias.table() == PRODUCT => {
            let mut all = origins(&alias.input);
            all.last_mut()
                .into_iter()
                .for_each(|value| *value = Origin { is_zero_if_absent: true, ..Origin::of(Role::Value) });
            all
        }
        LogicalPlan::Values(values) => {
            let is_index = |column: usize| {
                values.values.iter().all(|row| Inputs::default().expr(&row[column]).role == Role::Index)
            };
            (0..values.schema.fields().len())
                .map(|column| Origin::of(if is_index(column) { Role::Index } else { Role::Unknown }))
                .collect()
        }
        LogicalPlan::SubqueryAlias(alias) => origins(&alias.input),
        LogicalPlan::Union(union) => {
            let each = Vec::from_iter(union.inputs.iter().map(|input| origins(input)));
            let common = |column: usize| {
                let role = each.iter().map(|origins| origins[column].role).max().unwrap_or_default();
                Origin {
                    role,
                    is_total: each.iter().all(|origins| origins[column].is_total),
                    ..each[0][column].with_same_units()
                }
            };
            (0..each[0].len()).map(common).collect()
        }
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

/// The name of the plan that `einsum` gives, whose last column is the result and whose others are its indices.
pub(crate) const PRODUCT: &str = "einsum";
