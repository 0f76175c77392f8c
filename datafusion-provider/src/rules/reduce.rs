//! Aggregates of any expressions over a grid, grouped or partitioned by functions of single axes.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunctionDefinition};
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, Window, lit};

use super::flat::{for_aggregates, grid_replacement, leaf_column, resolve};
use crate::grid::accumulators::Total;
use crate::grid::fetch::{Map, Variable};
use crate::grid::field::coordinates;
use crate::grid::kernels::unwidened;
use crate::grid::keys::rows_of;
use crate::grid::program::Program;
use crate::grid::reduction::{Key, Output, Reduced, Reduction, Term};
use crate::grid::table::{Column, GridTable};

struct Builder<'a> {
    table: &'a GridTable,
    schema: DFSchema,
    exprs: Vec<Expr>,
    terms: Vec<Term>,
}

fn place<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl Builder<'_> {
    fn term(&mut self, total: Total, arguments: &[&Expr], filter: Option<&Expr>) -> usize {
        let arguments = arguments
            .iter()
            .map(|argument| place(&mut self.exprs, unwidened(argument, &self.schema).clone()))
            .collect();
        let filter = filter.map(|filter| place(&mut self.exprs, filter.clone()));
        place(&mut self.terms, Term { total, arguments, filter })
    }

    fn output(&mut self, call: &AggregateFunction) -> Option<Output> {
        let (filter, params) = (call.params.filter.as_deref(), &call.params);
        let types =
            params.args.iter().map(|argument| argument.get_type(&self.schema).ok()).collect::<Option<Vec<_>>>()?;
        let has_rank = |own: &DataType| {
            own.is_integer() || matches!(own, DataType::Float32 | DataType::Float64 | DataType::Timestamp(..))
        };
        let name = Some(call.func.name()).filter(|_| !params.distinct && params.null_treatment.is_none())?;
        let less = f64::from(!name.ends_with("_pop"));
        Some(match (name, &params.args[..], &types[..], &params.order_by[..]) {
            ("count", [Expr::Literal(value, _)], _, []) if !value.is_null() => {
                Output::Count(self.term(Total::Count, &[], filter))
            }
            ("count", [x], _, []) => Output::Count(self.term(Total::Count, &[x], filter)),
            ("sum", [x], [DataType::Int64 | DataType::UInt64], []) => {
                Output::Sum(self.term(Total::WholeSum, &[x], filter), self.term(Total::Count, &[x], filter))
            }
            ("sum", [x], [DataType::Float64], []) => {
                Output::Sum(self.term(Total::Sum, &[x], filter), self.term(Total::Count, &[x], filter))
            }
            ("avg", [x], [DataType::Float64], []) => {
                Output::Mean(self.term(Total::Sum, &[x], filter), self.term(Total::Count, &[x], filter))
            }
            ("min" | "max", [x], [own], []) if has_rank(own) => {
                Output::Extreme(self.term(Total::Extreme { is_least: name == "min", nulls_first: None }, &[x], filter))
            }
            ("var" | "var_pop" | "stddev" | "stddev_pop", [x], [DataType::Float64], []) => {
                Output::Covariance(self.term(Total::Moments(1), &[x], filter), less, name.starts_with("stddev"))
            }
            ("covar_samp" | "covar_pop", [x, y], [DataType::Float64, DataType::Float64], []) => {
                Output::Covariance(self.term(Total::Moments(2), &[x, y], filter), less, false)
            }
            ("first_value" | "last_value", [x], _, [order])
                if has_rank(&order.expr.get_type(&self.schema).ok()?)
                    && ndlake_array::volume(&self.table.shape) < 1 << 62 =>
            {
                let is_first = name == "first_value";
                let total = Total::Extreme {
                    is_least: order.asc == is_first,
                    nulls_first: Some(order.nulls_first == is_first),
                };
                Output::Place(
                    self.term(total, &[&order.expr], filter),
                    self.table.axis_of(x)?,
                    self.table.labels_of(x)?,
                )
            }
            _ => return None,
        })
    }
}

/// The groups along one axis, and each key's value in them. A bare coordinate keeps its order, and others are sorted.
fn key(table: &GridTable, axis: usize, exprs: &[&Expr]) -> Option<(Key, Vec<ArrayRef>)> {
    let labels = exprs.iter().map(|expr| table.labels_of(expr)).collect::<Option<Vec<_>>>()?;
    let (rows, mut steps) = (
        rows_of(&labels)?,
        Vec::from_iter(table.boxes.0.iter().flat_map(|selection| coordinates(&selection.axes()[axis]))),
    );
    steps.sort_unstable();
    steps.dedup();
    let mut members = BTreeMap::<_, Vec<u64>>::new();
    steps.into_iter().for_each(|step| members.entry(rows.row(step as usize)).or_default().push(step));
    let mut members = Vec::from_iter(members.into_values());
    if exprs.iter().any(|expr| expr.try_as_col().is_some()) {
        members.sort_unstable();
    }
    let mut groups = vec![None; table.shape[axis] as usize];
    (0..).zip(&members).for_each(|(group, steps)| steps.iter().for_each(|&step| groups[step as usize] = Some(group)));
    let firsts = UInt64Array::from_iter_values(members.iter().map(|steps| steps[0]));
    let values = labels.iter().map(|labels| {
        arrow::compute::take(&datafusion::common::utils::normalize_float_zero(labels), &firsts, None).ok()
    });
    Some((Key { axis, groups: groups.into(), count: members.len() as u64 }, values.collect::<Option<_>>()?))
}

/// The reduction, and a column on the grid of its groups for each of `by`.
fn reduction(
    table: &GridTable,
    filters: &[Expr],
    by: &[Expr],
    calls: &[(Expr, DataType)],
) -> Option<(Arc<Reduction>, Vec<Column>)> {
    let axes = by.iter().map(|expr| table.axis_of(expr)).collect::<Option<Vec<_>>>()?;
    let (mut keys, mut columns) = (Vec::new(), vec![Column::Index(0, 0); by.len()]);
    for axis in (0..table.shape.len()).filter(|axis| axes.contains(axis)) {
        let own = Vec::from_iter((0..by.len()).filter(|&index| axes[index] == axis));
        let (key, values) = key(table, axis, &Vec::from_iter(own.iter().map(|&index| &by[index])))?;
        for (index, labels) in own.into_iter().zip(values) {
            let source = super::flat::leaf_index(&by[index]).and_then(|column| match &table.columns[column] {
                Column::Labels(.., source) => source.clone().filter(|_| key.count == table.shape[axis]),
                _ => None,
            });
            columns[index] = Column::Labels(keys.len(), labels, source);
        }
        keys.push(key);
    }
    let shape = Vec::from_iter(keys.iter().map(|key| key.count));
    if ndlake_array::volume(&shape).saturating_mul(8 * calls.len() as u64)
        > table.lake.options().memory_budget as u64 / 2
    {
        return None;
    }
    let mut builder =
        Builder { table, schema: DFSchema::try_from(table.schema.clone()).ok()?, exprs: Vec::new(), terms: Vec::new() };
    let output = |(call, data_type): &(Expr, DataType)| match call {
        Expr::AggregateFunction(call) => Some((builder.output(call)?, data_type.clone())),
        _ => None,
    };
    let outputs = calls.iter().map(output).collect::<Option<_>>()?;
    let program = Program::new(table.clone(), filters, &builder.exprs)?;
    Some((
        Arc::new(Reduction { program, keys, shape, terms: builder.terms, outputs, result: Default::default() }),
        columns,
    ))
}

pub(super) fn fuse(node: &Aggregate) -> Option<LogicalPlan> {
    let (table, flat) = for_aggregates(&node.input)?;
    let resolved = |expr: &Expr| resolve(expr, node.input.schema(), &flat.columns);
    let by = node.group_expr.iter().map(resolved).collect::<Option<Vec<_>>>()?;
    let types = node.schema.fields()[by.len()..].iter().map(|field| field.data_type().clone());
    let mut calls =
        node.aggr_expr.iter().zip(types).map(|(call, own)| Some((resolved(call)?, own))).collect::<Option<Vec<_>>>()?;
    // A group has a row only if some cell of it passes.
    let may_be_empty = !by.is_empty() && (!flat.predicates.is_empty() || table.boxes.0.len() > 1);
    calls.extend(may_be_empty.then(|| (datafusion::functions_aggregate::count::count(lit(1)), DataType::Int64)));
    let (reduction, mut columns) = reduction(&table, &flat.predicates, &by, &calls)?;
    let field =
        |output| Column::Cells(Variable::on(Arc::new(Reduced(reduction.clone(), output)), 0..reduction.shape.len()));
    columns.extend((0..calls.len()).map(field));
    let present = Vec::from_iter(may_be_empty.then(|| leaf_column(columns.len() - 1).gt(lit(0i64))));
    let groups =
        GridTable { is_dataset: table.is_dataset, ..GridTable::unnamed(&table.lake, &reduction.shape, columns) };
    grid_replacement(groups, present, (0..node.schema.fields().len()).map(leaf_column).collect(), &node.schema)
}

/// `OVER (PARTITION BY ...)` is such an aggregate, looked up again for each cell.
pub(super) fn fuse_window(node: &Window) -> Option<LogicalPlan> {
    let (table, mut flat) = for_aggregates(&node.input)?;
    let mut columns = table.columns.clone();
    for (expr, field) in node.window_expr.iter().zip(&node.schema.fields()[flat.columns.len()..]) {
        let Expr::WindowFunction(window) = resolve(expr, node.input.schema(), &flat.columns)? else { return None };
        let (WindowFunctionDefinition::AggregateUDF(function), params) = (window.fun, window.params) else {
            return None;
        };
        if !params.order_by.is_empty()
            || !params.window_frame.start_bound.is_unbounded()
            || !params.window_frame.end_bound.is_unbounded()
        {
            return None;
        }
        let call = AggregateFunction::new_udf(
            function,
            params.args,
            params.distinct,
            params.filter,
            Vec::new(),
            params.null_treatment,
        );
        let (reduction, _) = reduction(
            &table,
            &flat.predicates,
            &params.partition_by,
            &[(Expr::AggregateFunction(call), field.data_type().clone())],
        )?;
        let map = |key: &Key| {
            if (0..).zip(&*key.groups).all(|(step, group)| *group == Some(step)) {
                Map::Shift(0)
            } else {
                Map::Lookup(key.groups.clone())
            }
        };
        let axes = reduction.keys.iter().map(|key| (key.axis, map(key))).collect();
        flat.columns.push(leaf_column(columns.len()));
        columns.push(Column::Cells(Variable { field: Arc::new(Reduced(reduction, 0)), axes }));
    }
    grid_replacement(table.with_columns(columns), flat.predicates, flat.columns, &node.schema)
}
