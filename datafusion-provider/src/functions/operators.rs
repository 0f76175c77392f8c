//! The table functions that turn one array into another: `moving`, `regrid`, `stencil`, `shift` and `scan`.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, WindowFrame, WindowFrameBound, WindowFrameUnits, cast,
};
use ndlake_compute::{Aggregate, Boxes, Edge, Stored};
use ndlake_core::{Snapshot, fail};
use ndlake_dataset::internal::Direction;

use super::arguments::Arguments;
use super::operand::{Caller, Operand};
use crate::error::{LakeResult, lake_error};
use crate::origin::{Origin, direction_on_globe};
use crate::table::LakeTable;
use crate::udfs::{Reduce, aggregate_named};

/// The argument `edge`, which says what lies beyond the array.
fn edge(args: &mut Arguments, default: Edge) -> LakeResult<Edge> {
    Ok(match args.option::<String>("edge")?.map(|name| name.to_lowercase()).as_deref() {
        None => default,
        Some("null") => Edge::Null,
        Some("zero") => Edge::Zero,
        Some("nearest") => Edge::Nearest,
        Some("wrap") => Edge::Wrap,
        Some(other) => fail!(Query, "unknown edge {other:?}; use null, zero, nearest or wrap"),
    })
}

/// Notes that the table's values may be NULL if the edge is.
fn with_edge(mut table: LakeTable, edge: Edge) -> LakeTable {
    if let Some(value) = table.origins.last_mut() {
        value.is_masked |= matches!(edge, Edge::Null);
    }
    table
}

/// The aggregate that has this name, with its usual name, which must be one of `names`.
fn operation(name: &str, names: &[&'static str]) -> LakeResult<(&'static str, Aggregate)> {
    let lower = name.to_lowercase();
    let known = names.iter().find(|known| **known == lower || **known == "avg" && lower == "mean");
    match known.and_then(|&known| Some((known, aggregate_named(known)?))) {
        Some(found) => Ok(found),
        None => fail!(
            Query,
            "unknown operation {name:?}; use {} or {}",
            names[..names.len() - 1].join(", "),
            names[names.len() - 1]
        ),
    }
}

/// `moving`, `regrid`, `stencil` or `shift`.
pub(super) fn operator(
    snapshot: &Snapshot,
    function: &str,
    args: &mut Arguments,
    caller: &dyn Caller,
) -> LakeResult<LakeTable> {
    let operand = Operand::of(snapshot, args.any("tensor")?, caller)?;
    let input = &operand.dense;
    if function == "stencil" {
        let (shape, weights) = args.numbers("weights")?;
        let edge = edge(args, Edge::Zero)?;
        return Ok(with_edge(operand.table(&input.stencil(&shape, weights, edge)?, false), edge));
    }
    if function == "shift" {
        let (_, offsets) = args.numbers("offsets")?;
        let edge = edge(args, Edge::Null)?;
        return Ok(with_edge(operand.table(&input.shift(&offsets, edge)?, true), edge));
    }

    let (_, aggregate) = operation(&args.required("op")?, &["sum", "avg", "min", "max", "count"])?;
    let skips_nan = args.option("skip_nan")?.unwrap_or(false);
    let result = if function == "moving" {
        let (_, widths) = args.numbers("widths")?;
        input.moving(aggregate, &widths, skips_nan)?
    } else {
        let (_, factors) = args.numbers("factors")?;
        let coarse = input.regrid(aggregate, &factors, skips_nan)?;
        match args.option::<String>("labels")?.map(|name| name.to_lowercase()).as_deref() {
            None | Some("first") => coarse,
            Some("mean") => {
                let direction = |origin: Origin| direction_on_globe(&origin.source?);
                let are_longitudes = operand.dim_origins().map(|origin| direction(origin) == Some(Direction::East));
                coarse.with_mean_labels(input, &factors, &Vec::from_iter(are_longitudes))?
            }
            Some(other) => fail!(Query, "unknown labels {other:?}; use first or mean"),
        }
    };
    Ok(operand.table(&result, aggregate != Aggregate::Count))
}

/// A running total over a sparse tensor's set cells, as a window function, whose sort can spill to disk.
fn over_set_cells(
    stored: &Stored,
    name: &str,
    axis: usize,
    to: arrow::datatypes::DataType,
) -> datafusion::error::Result<LogicalPlan> {
    let cells = LakeTable::of_tensor(stored.clone(), Boxes::all(stored.tensor().shape()));
    let cells = cells.into_plan("scan").map_err(crate::error::external)?;
    let mut dims = Vec::from_iter(cells.schema().columns().into_iter().map(Expr::Column));
    let (Some(value), Some(function)) = (dims.pop(), Reduce::named(name)) else { return Ok(cells) };

    let mut others = dims.clone();
    let order = others.remove(axis).sort(true, false);
    let frame = WindowFrame::new_bounds(
        WindowFrameUnits::Rows,
        WindowFrameBound::Preceding(ScalarValue::UInt64(None)),
        WindowFrameBound::CurrentRow,
    );
    let total = Expr::from(WindowFunction::new(std::sync::Arc::new(function), vec![cast(value, to)]));
    let total = total.partition_by(others).order_by(vec![order]).window_frame(frame).build()?.alias("ndlake_total");
    dims.push(datafusion::logical_expr::ident("ndlake_total").alias_qualified(Some("scan"), "value"));
    LogicalPlanBuilder::from(cells).window([total])?.project(dims)?.build()
}

/// `scan(tensor, axis, op)`: a running sum, product, minimum or maximum.
pub(super) fn running(snapshot: &Snapshot, args: &mut Arguments, caller: &dyn Caller) -> LakeResult<LogicalPlan> {
    let operand = Operand::of(snapshot, args.any("tensor")?, caller)?;
    let given = args.required("axis")?;
    let (name, aggregate) = operation(&args.next("op").unwrap_or("sum".to_owned()), &["sum", "product", "min", "max"])?;
    let dims = Vec::from_iter(operand.dense.dims.iter().map(|dim| &dim.name));
    let Some(axis) =
        dims.iter().position(|dim| **dim == given).or(given.parse().ok().filter(|&axis| axis < dims.len()))
    else {
        fail!(OutOfRange, "{} has no axis {given:?}; it has {dims:?}", operand.dense.name())
    };

    let totals = operand.dense.running(aggregate, axis)?;
    match operand.dense.as_stored().filter(|stored| !stored.tensor().spec().is_dense()) {
        Some(sparse) => over_set_cells(sparse, name, axis, totals.data_type()).map_err(lake_error),
        None => operand.table(&totals, aggregate != Aggregate::Product).into_plan("scan"),
    }
}
