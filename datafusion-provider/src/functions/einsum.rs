//! `einsum(formula, a, b, ...)`.
//!
//! The compute engine does most products. A sparse product that is too large for it is planned as a join of the set
//! cells and a sum, which can spill to disk. An operand is a `Dense`, the engine's lazy array, even if its tensor is
//! sparse.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder, cast, ident, lit};
use ndlake_compute::{Boxes, Dense, Formula, Scan, Steps};
use ndlake_core::Snapshot;

use super::arguments::Arguments;
use super::operand::{Caller, Operand};
use crate::error::{LakeResult, external, lake_error};
use crate::lineage::PRODUCT;
use crate::origin::{Origin, Role};
use crate::table::LakeTable;

fn is_sparse(operand: &Dense) -> bool {
    operand.as_stored().is_some_and(|stored| stored.is_sparse_around_zero())
}

/// The origins of the index columns of an array that has this shape.
fn indices(shape: &[u64]) -> Vec<Origin> {
    shape.iter().map(|&len| Origin { length: Some(len), is_bare: true, ..Origin::of(Role::Index) }).collect()
}

/// The rows of an operand, in columns that are named `{table}_0`, `{table}_1` and so on.
fn rows_of(operand: &Dense, table: &str) -> Result<LogicalPlanBuilder> {
    let mut indexed = operand.clone();
    for dim in &mut indexed.dims {
        dim.steps = Steps::From(0);
    }
    let scan = match operand.as_stored().filter(|_| is_sparse(operand)) {
        Some(stored) => Scan::of_tensor(stored.clone(), Boxes::all(operand.shape())),
        None => indexed.scan(),
    };
    let plan = LakeTable::of_scan(scan, indices(operand.shape())).into_plan(table).map_err(external)?;
    let columns = plan
        .schema()
        .columns()
        .into_iter()
        .enumerate()
        .map(|(number, column)| Expr::Column(column).alias(format!("{table}_{number}")));
    LogicalPlanBuilder::from(plan).project(columns)
}

/// The product as a join of the operands on their shared letters, the sparse ones first, and then a sum.
fn by_joins(formula: &Formula, operands: &[Dense]) -> Result<LogicalPlan> {
    let to = Formula::result_type(&Vec::from_iter(operands.iter().map(Dense::data_type)));
    let (wide, missing) = if to.is_floating() { (DataType::Float64, lit(f64::NAN)) } else { (to.clone(), lit(0i64)) };
    let coalesce = |value: Expr, otherwise: Expr| datafusion::functions::core::coalesce().call(vec![value, otherwise]);
    let mut numbers = Vec::from_iter(0..operands.len());
    numbers.sort_by_key(|&number| !is_sparse(&operands[number]));

    let mut joined = None::<LogicalPlanBuilder>;
    // For each letter, the first column that has its index.
    let mut first = BTreeMap::<char, Expr>::new();
    let mut factors = Vec::new();
    for number in numbers {
        let column = |index: usize| ident(format!("t{number}_{index}"));
        let rows = rows_of(&operands[number], &format!("t{number}"))?;
        let mut equal = Vec::new();
        for (axis, letter) in formula.inputs[number].iter().enumerate() {
            if let Some(earlier) = first.get(letter) {
                equal.push(earlier.clone().eq(column(axis)));
            }
            first.entry(*letter).or_insert(column(axis));
        }
        joined = Some(match joined {
            Some(left) => left.join_on(rows.build()?, JoinType::Inner, equal)?,
            None => equal.into_iter().try_fold(rows, LogicalPlanBuilder::filter)?,
        });
        factors.push(coalesce(cast(column(formula.inputs[number].len()), wide.clone()), missing.clone()));
    }

    let product = factors.into_iter().reduce(std::ops::Mul::mul).unwrap_or(lit(1));
    let keys = Vec::from_iter(formula.output.iter().map(|letter| first[letter].clone()));
    let total = datafusion::functions_aggregate::sum::sum(product).alias("total");
    let sums = joined.unwrap_or(LogicalPlanBuilder::empty(false)).aggregate(keys.clone(), [total])?;
    let sums = if keys.is_empty() { sums } else { sums.filter(ident("total").not_eq(lit(0)))? };
    let value = coalesce(cast(ident("total"), to.clone()), cast(lit(0), to)).alias("value");
    let indices = keys.into_iter().zip(&formula.output).map(|(key, letter)| key.alias(letter.to_string()));
    sums.project(indices.chain([value]))?.build()
}

/// The length of the first axis that has this letter.
fn length_of(letter: char, formula: &Formula, operands: &[Dense]) -> Option<u64> {
    formula.inputs.iter().zip(operands).find_map(|(letters, operand)| {
        let axis = letters.iter().position(|&own| own == letter)?;
        Some(operand.shape()[axis])
    })
}

pub(super) fn einsum(snapshot: &Snapshot, args: &mut Arguments, caller: &dyn Caller) -> LakeResult<LogicalPlan> {
    let formula = Formula::parse(&args.required("formula")?)?;
    let operands = formula.inputs.iter().map(|_| Ok(Operand::of(snapshot, args.any("tensor")?, caller)?.dense));
    let operands = operands.collect::<LakeResult<Vec<_>>>()?;
    let plan = match Dense::einsum(&formula, &operands)? {
        Some(scan) => {
            let shape =
                Vec::from_iter(formula.output.iter().filter_map(|&letter| length_of(letter, &formula, &operands)));
            LakeTable::of_scan(scan, indices(&shape)).into_plan(PRODUCT)?
        }
        None => by_joins(&formula, &operands).map_err(lake_error)?,
    };
    LogicalPlanBuilder::from(plan).alias(PRODUCT).and_then(LogicalPlanBuilder::build).map_err(lake_error)
}
