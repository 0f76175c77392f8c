//! Filters that are decided before any chunk is read: on labels, and on `value` by the chunks' statistics.

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use std::sync::Arc;

use std::cmp::Ordering;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use ndlake_core::{DType, Kind, Scalar, Stats};

pub(crate) fn physical(expr: &Expr, schema: &SchemaRef) -> Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(
        &unnormalize_col(expr.clone()),
        &DFSchema::try_from(schema.clone())?,
        &ExecutionProps::new(),
        &Default::default(),
    )
}

pub(crate) fn values_of(expr: &Expr, batch: &RecordBatch) -> Result<ArrayRef> {
    physical(expr, batch.schema_ref())?.evaluate(batch)?.into_array(batch.num_rows())
}

/// Which rows of `batch` pass `filter`.
pub(crate) fn evaluate(filter: &Expr, batch: &RecordBatch) -> Result<BooleanArray> {
    Ok(values_of(filter, batch)?.as_boolean_opt().map_or_else(
        || vec![false; batch.num_rows()].into(),
        |passes| passes.iter().map(|passes| passes.or(Some(false))).collect(),
    ))
}

/// Whether `filter` gives the same answer whenever these columns are the same.
pub(crate) fn depends_only_on(filter: &Expr, is_known: impl Fn(&str) -> bool) -> bool {
    let has_subquery = filter.exists(|expr| {
        Ok(matches!(
            expr,
            Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
                | Expr::OuterReferenceColumn(..)
                | Expr::Placeholder(_)
        ))
    });
    !filter.is_volatile()
        && !has_subquery.unwrap_or(true)
        && !filter.column_refs().is_empty()
        && filter.column_refs().iter().all(|column| is_known(&column.name))
}

pub(crate) fn as_scalar(bound: Scalar, dtype: DType) -> Option<ScalarValue> {
    match bound {
        Scalar::Int(value) if dtype.kind() == Kind::Unsigned => ScalarValue::from(value as u64),
        Scalar::Int(value) => ScalarValue::from(value as i64),
        _ => ScalarValue::from(bound.to_f64()),
    }
    .cast_to(&dtype.arrow_type())
    .ok()
}

/// `bound` as `expr` would see it, if `expr` is `value` under casts that keep the order.
fn seen_by(expr: &Expr, dtype: DType, bound: Scalar) -> Option<ScalarValue> {
    match expr {
        Expr::Column(column) if column.name == "value" => as_scalar(bound, dtype),
        Expr::Cast(cast) => {
            let keeps_order = |to: &&DataType| to.is_floating() || dtype.kind() != Kind::Float && to.is_numeric();
            seen_by(&cast.expr, dtype, bound)?.cast_to(Some(cast.field.data_type()).filter(keeps_order)?).ok()
        }
        _ => None,
    }
}

fn as_float(value: &ScalarValue) -> Option<f64> {
    match value {
        ScalarValue::Float32(value) => value.map(f64::from),
        ScalarValue::Float64(value) => *value,
        _ => None,
    }
}

/// `None` if it cannot tell.
fn may_compare(expr: &Expr, op: Operator, literal: &Expr, dtype: DType, stats: &Stats) -> Option<bool> {
    let Expr::Literal(literal, _) = literal else { return None };
    seen_by(expr, dtype, Scalar::Int(0))?;
    if literal.is_null() || as_float(literal).is_some_and(f64::is_nan) {
        return None;
    }
    // DataFusion puts NaN above every number, or below if its sign bit is set.
    let (mut below, mut equal, mut above) = (stats.negative_nans > 0, false, stats.nans > 0);
    if let Some((low, high)) = stats.range {
        let (low, high) = (seen_by(expr, dtype, low)?, seen_by(expr, dtype, high)?);
        // Whether -0.0 equals 0.0 has changed between DataFusion's releases, so both may hold.
        let is_zero_tie = |bound: &ScalarValue| as_float(bound) == Some(0.0) && as_float(literal) == Some(0.0);
        let (from_low, from_high) = (low.partial_cmp(literal)?, high.partial_cmp(literal)?);
        below |= from_low == Ordering::Less;
        above |= from_high == Ordering::Greater;
        equal = from_low.is_le() && from_high.is_ge() || is_zero_tie(&low) || is_zero_tie(&high);
    }
    match op {
        Operator::Lt => Some(below),
        Operator::LtEq => Some(below || equal),
        Operator::Eq => Some(equal),
        Operator::NotEq => Some(below || above),
        Operator::GtEq => Some(above || equal),
        Operator::Gt => Some(above),
        _ => None,
    }
}

/// False only if no cell with these statistics passes `filter`.
pub(crate) fn may_match(filter: &Expr, dtype: DType, stats: &Stats) -> bool {
    let compare = |expr: &Expr, op, literal: &Expr| may_compare(expr, op, literal, dtype, stats);
    match filter {
        _ if !matches!(dtype.kind(), Kind::Float | Kind::Signed | Kind::Unsigned) => true,
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            may_match(left, dtype, stats) && may_match(right, dtype, stats)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            may_match(left, dtype, stats) || may_match(right, dtype, stats)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            compare(left, *op, right).or_else(|| compare(right, op.swap()?, left)).unwrap_or(true)
        }
        Expr::Between(between) if !between.negated => [(Operator::GtEq, &between.low), (Operator::LtEq, &between.high)]
            .iter()
            .all(|(op, bound)| compare(&between.expr, *op, bound).unwrap_or(true)),
        Expr::InList(list) if !list.negated => {
            list.list.iter().any(|value| compare(&list.expr, Operator::Eq, value).unwrap_or(true))
        }
        Expr::ScalarFunction(call)
            if call.name() == "isnan" && call.args.iter().all(|arg| seen_by(arg, dtype, Scalar::Int(0)).is_some()) =>
        {
            stats.nans + stats.negative_nans > 0
        }
        _ => true,
    }
}
