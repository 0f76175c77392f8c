//! Refuses queries in which an index could be mistaken for a label.
//!
//! A tensor's own table has *indices*, the positions along each axis. Its group's table has *labels*, the values of the
//! coordinates. An axis is *ambiguous* if its labels are numbers other than its indices.
//!
//! A column's *origin* says whether it holds indices, labels or values, and of which tensor. It is *bare* if the column
//! holds them unchanged.

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{DmlStatement, Expr, ScalarUDF};

use super::scope::Scope;
use crate::error::external;
use crate::lineage::origins;
use crate::origin::{Role, TensorAxis};
use crate::table::{LakeTable, Subject};
use crate::udfs::{INDEX, StepOf};

/// The message for a number that could be an index or a label of this axis. It suggests `index({spelled})`.
pub(crate) fn ambiguity(axis: &TensorAxis, spelled: &str) -> String {
    let name = axis.tensor.name();
    let group = ndlake_core::split_name(name).0.replace('\'', "''");
    let table = if axis.is_in_file { "files(...)".to_owned() } else { format!("{name:?}") };
    let for_labels = if axis.is_in_file {
        "import the files as links and query their group".to_owned()
    } else {
        format!("use the group's table, dataset('{group}')")
    };
    format!(
        "in the table of {table}, {} is an index, but its coordinate has other numbers; write index({spelled}) for indices, or for labels {for_labels}",
        axis.name()
    )
}

fn refuse_if_ambiguous(axis: &TensorAxis) -> Result<()> {
    if axis.is_ambiguous().map_err(external)? { plan_err!("{}", ambiguity(axis, &axis.name())) } else { Ok(()) }
}

/// Refuses an ambiguous index that is compared with a constant, a label, or a float from a table of the user's.
pub(super) fn check_compared(operands: &[&Expr], scope: &Scope) -> Result<()> {
    let has_named_dims = |axis: &TensorAxis| !axis.tensor.spec().dims.is_empty();
    if operands.is_empty() || !scope.inputs().all().any(|origin| origin.index_of.as_ref().is_some_and(has_named_dims)) {
        return Ok(());
    }

    let origins = Vec::from_iter(operands.iter().map(|operand| scope.origin(operand)));
    let means_label = |index: usize| match origins[index].role {
        Role::Constant => scope.type_of(operands[index]).is_numeric() || scope.type_of(operands[index]).is_string(),
        Role::Label => true,
        Role::Unknown => scope.type_of(operands[index]).is_floating(),
        Role::Index | Role::Value => false,
    };
    if (0..operands.len()).any(means_label) {
        for axis in origins.iter().filter_map(|origin| origin.index_of.as_ref()) {
            refuse_if_ambiguous(axis)?;
        }
    }
    Ok(())
}

/// Makes `index(label)` look up the label's position, and refuses an ambiguous index as the argument of `radians`.
pub(super) fn rewrite(call: ScalarFunction, scope: &Scope) -> Result<Expr> {
    match (call.name(), &call.args[..]) {
        ("radians", [angle]) => {
            if let Some(axis) = scope.origin(angle).index_of {
                refuse_if_ambiguous(&axis)?;
            }
        }
        (INDEX, [dimension]) if !call.func.inner().is::<StepOf>() => {
            let origin = scope.origin(dimension);
            if let Some(coordinate) = origin.source.filter(|_| origin.role == Role::Label && origin.is_bare) {
                return Ok(ScalarUDF::from(StepOf::of(&coordinate).map_err(external)?).call(call.args));
            }
        }
        _ => {}
    }
    Ok(Expr::ScalarFunction(call))
}

/// Refuses numbers for an ambiguous axis in an `INSERT` that DataFusion has planned, unless they are known to be
/// indices. DataFusion has cast those columns to integers.
pub(super) fn check_insert(insert: &DmlStatement) -> Result<()> {
    let table = datafusion::datasource::source_as_provider(&insert.target).ok();
    let Some(LakeTable { subject: Subject::Tensor(_), origins: own, .. }) =
        table.as_ref().and_then(|table| table.downcast_ref())
    else {
        return Ok(());
    };
    for (own, given) in own.iter().zip(origins(&insert.input)) {
        if given.role != Role::Index
            && let Some(axis) = &own.index_of
        {
            refuse_if_ambiguous(axis)?;
        }
    }
    Ok(())
}
