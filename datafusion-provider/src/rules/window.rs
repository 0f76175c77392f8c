//! Moves window functions into the scan below them: an aggregate of a whole partition, or any frame along one
//! dimension. A *scan* is the compute engine's description of some rows.
//!
//! A [`Line`] is that dimension in the window's order, and a *position* is a place in the line. For each position, the
//! line has the range of its partition and the range of its *peers*, which sort the same.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, Int64Array};
use arrow::compute::SortOptions;
use arrow::compute::kernels::numeric;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::{WindowFunction, WindowFunctionDefinition, WindowFunctionParams};
use datafusion::logical_expr::{Expr, LogicalPlan, Window, WindowFrame, WindowFrameBound, WindowFrameUnits};
use ndlake_compute::{self as compute, Function, Line};

use super::reduce::{call, sort_keys};
use super::scans::{plan_with_columns, translator, unaliased};
use crate::translate::Translator;
use crate::udfs::Computed;

fn integer(value: &ScalarValue) -> Option<i64> {
    if let ScalarValue::Int64(number) = value.cast_to(&arrow::datatypes::DataType::Int64).ok()? { number } else { None }
}

/// The bounds of a `RANGE` frame. A position's limit is its key, moved `distance` back (`is_before`) or ahead. Its
/// bound is the first position of its partition that reaches the limit, or with `is_end` that passes it.
fn by_distance(
    line: &Line,
    distance: &ScalarValue,
    is_before: bool,
    is_end: bool,
    order: SortOptions,
) -> Option<Vec<usize>> {
    let [keys] = &line.keys[..] else { return None };
    if keys.null_count() > 0 {
        return None;
    }

    let shift = if is_before != order.descending { numeric::sub } else { numeric::add };
    let moved = shift(keys, &distance.to_scalar().ok()?).ok()?;
    let compare = arrow::array::make_comparator(&compute::canonical(keys), &compute::canonical(&moved), order).ok()?;
    let positions = Vec::from_iter(0..keys.len());
    let bound = |(own, partition): (usize, &Range<usize>)| {
        let is_earlier =
            |&other: &usize| if is_end { compare(other, own).is_le() } else { compare(other, own).is_lt() };
        partition.start + positions[partition.clone()].partition_point(is_earlier)
    };
    Some(line.partitions.iter().enumerate().map(bound).collect())
}

/// For each position, where its frame starts, or with `is_end` where it ends.
fn bounds(
    line: &Line,
    units: WindowFrameUnits,
    bound: &WindowFrameBound,
    is_end: bool,
    order: SortOptions,
) -> Option<Vec<usize>> {
    let side = |runs: &[Range<usize>], is_end: bool| {
        Some(runs.iter().map(|run| if is_end { run.end } else { run.start }).collect())
    };
    let by_rows = |rows: i64| {
        let bound = |(own, partition): (usize, &Range<usize>)| {
            (own + usize::from(is_end)).saturating_add_signed(rows as isize).clamp(partition.start, partition.end)
        };
        Some(line.partitions.iter().enumerate().map(bound).collect())
    };
    let is_before = matches!(bound, WindowFrameBound::Preceding(_));
    match (bound, units) {
        _ if bound.is_unbounded() => side(&line.partitions, !is_before),
        (WindowFrameBound::CurrentRow, WindowFrameUnits::Rows) => by_rows(0),
        (WindowFrameBound::CurrentRow, _) => side(&line.peers, is_end),
        (WindowFrameBound::Preceding(rows), WindowFrameUnits::Rows) => by_rows(-integer(rows)?),
        (WindowFrameBound::Following(rows), WindowFrameUnits::Rows) => by_rows(integer(rows)?),
        (WindowFrameBound::Preceding(distance) | WindowFrameBound::Following(distance), WindowFrameUnits::Range) => {
            by_distance(line, distance, is_before, is_end, order)
        }
        (_, WindowFrameUnits::Groups) => None,
    }
}

fn frames(line: &Line, frame: &WindowFrame, order: SortOptions) -> Option<Vec<Range<usize>>> {
    let starts = bounds(line, frame.units, &frame.start_bound, false, order)?;
    let ends = bounds(line, frame.units, &frame.end_bound, true, order)?;
    Some(starts.into_iter().zip(ends).map(|(start, end)| start..end.max(start)).collect())
}

/// `lag` (`sign` is -1) and `lead` (1), with their default for the rows that have no such neighbour.
fn neighbour(input: &mut Translator<'_>, line: &Line, arguments: &[Expr], sign: i64) -> Option<compute::Expr> {
    let distance = arguments.get(1).map_or(Some(1), |distance| integer(distance.as_literal()?))?.checked_mul(sign)?;
    let source = |(own, partition): (usize, &Range<usize>)| {
        own.checked_add_signed(distance as isize).filter(|source| partition.contains(source))
    };
    let sources = Vec::from_iter(line.partitions.iter().enumerate().map(source));
    let value = input.expr(arguments.first()?)?;
    let moved = input.scan.add_moved(line, &value, &sources)?;

    let Some(default) = arguments.get(2) else { return Some(moved) };
    let default = default.as_literal()?.cast_to(&input.scan.type_of(&moved).ok()?).ok()?.to_array().ok()?;
    let has_source: ArrayRef = Arc::new(BooleanArray::from_iter(sources.iter().map(|source| Some(source.is_some()))));
    Some(Function::If.of([input.scan.add_along(line, &has_source)?, moved, compute::Expr::Literal(default)]))
}

/// The window functions that are no aggregates, such as `row_number` and `lag`.
fn positional(
    input: &mut Translator<'_>,
    line: &Line,
    name: &str,
    params: &WindowFunctionParams,
    order: SortOptions,
) -> Option<compute::Expr> {
    let mut numbered = |number: &dyn Fn(usize) -> usize| {
        let numbers =
            line.partitions.iter().enumerate().map(|(own, partition)| (number(own) - partition.start + 1) as i64);
        input.scan.add_along(line, &(Arc::new(Int64Array::from_iter_values(numbers)) as ArrayRef))
    };
    // The row of the frame whose value is wanted, counted from 1; -1 for the last.
    let place = match (name, &params.args[..]) {
        ("row_number", []) => return numbered(&|own| own),
        ("rank", []) => return numbered(&|own| line.peers[own].start),
        ("lag", arguments) => return neighbour(input, line, arguments, -1),
        ("lead", arguments) => return neighbour(input, line, arguments, 1),
        ("first_value", [_]) => 1,
        ("last_value", [_]) => -1,
        ("nth_value", [_, place]) => integer(place.as_literal()?).filter(|&place| place > 0)?,
        _ => return None,
    };
    let source = |mut frame: Range<usize>| if place < 0 { frame.next_back() } else { frame.nth(place as usize - 1) };
    let sources = Vec::from_iter(frames(line, &params.window_frame, order)?.into_iter().map(source));
    let value = input.expr(&params.args[0])?;
    input.scan.add_moved(line, &value, &sources)
}

/// Adds one window function to the scan, and returns the expression for its result.
fn column(input: &mut Translator<'_>, WindowFunction { fun, params }: &WindowFunction) -> Option<compute::Expr> {
    if params.distinct || params.null_treatment.is_some() {
        return None;
    }

    let partition = input.all(params.partition_by.iter().map(Computed::unordered))?;
    let aggregate = match fun {
        WindowFunctionDefinition::AggregateUDF(function) => {
            Some(call(input, function.name(), &params.args, params.filter.as_deref())?)
        }
        WindowFunctionDefinition::WindowUDF(_) => None,
    };
    let frame = &params.window_frame;
    let is_whole_partition = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    if is_whole_partition && let Some(call) = &aggregate {
        return input.scan.add_partition_total(&partition, call);
    }

    let order = sort_keys(input, &params.order_by)?;
    let line = input.scan.line(&partition, &order)?;
    let (_, options) = order[0];
    match aggregate {
        Some(call) => input.scan.add_framed(&line, &call, &frames(&line, frame, options)?),
        None => positional(input, &line, fun.name(), params, options),
    }
}

pub(super) fn fuse(node: &Window, allows_large_results: bool) -> Option<LogicalPlan> {
    let mut input = translator(&node.input)?;
    input.scan.allow_large_results(allows_large_results);
    let mut columns = Vec::from_iter((0..node.input.schema().fields().len()).map(compute::Expr::Column));
    for expr in &node.window_expr {
        let Expr::WindowFunction(function) = unaliased(expr) else { return None };
        columns.push(column(&mut input, function)?);
    }
    plan_with_columns(input.scan, columns, &node.schema)
}
