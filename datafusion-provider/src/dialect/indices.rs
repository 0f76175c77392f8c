//! A tensor's own table has indices. Where a reader would take one for a label, the query is refused.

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

/// Why a number cannot stand for a step of this axis, with both ways out.
pub(crate) fn ambiguity(axis: &TensorAxis, spelled: &str) -> String {
    let name = axis.tensor.name();
    let group = ndlake_core::split_name(name).0.replace('\'', "''");
    let (table, for_labels) = match axis.is_in_file {
        true => ("files(...)".to_owned(), "import the files with --link and query their group".to_owned()),
        false => (format!("{name:?}"), format!("use the group's table, dataset('{group}')")),
    };
    format!(
        "in the table of {table}, {} is an index, but its coordinate has other numbers; write index({spelled}) for indices, or for labels {for_labels}",
        axis.name()
    )
}

fn refuse_if_ambiguous(axis: &TensorAxis) -> Result<()> {
    if axis.is_ambiguous().map_err(external)? { plan_err!("{}", ambiguity(axis, &axis.name())) } else { Ok(()) }
}

/// Refuses an index among some operands if another is a constant, a label, or a float of the user's.
pub(super) fn check_compared(operands: &[&Expr], scope: &Scope) -> Result<()> {
    if operands.is_empty()
        || !scope
            .inputs()
            .all()
            .any(|origin| origin.index_of.as_ref().is_some_and(|own| !own.tensor.spec().dims.is_empty()))
    {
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
        origins.iter().filter_map(|origin| origin.index_of.as_ref()).try_for_each(refuse_if_ambiguous)?;
    }
    Ok(())
}

/// Makes `index` of a label find its step, and refuses an index as an angle.
pub(super) fn rewrite(call: ScalarFunction, scope: &Scope) -> Result<Expr> {
    match (call.name(), &call.args[..]) {
        ("radians", [angle]) => scope.origin(angle).index_of.iter().try_for_each(refuse_if_ambiguous)?,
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

/// For an `INSERT` that DataFusion has planned, and whose leading columns it has cast to integers.
pub(super) fn check_insert(insert: &DmlStatement) -> Result<()> {
    let table = datafusion::datasource::source_as_provider(&insert.target).ok();
    let Some(LakeTable { subject: Subject::Tensor(_), origins: own, .. }) =
        table.as_ref().and_then(|table| table.downcast_ref())
    else {
        return Ok(());
    };
    let others = own.iter().zip(origins(&insert.input)).filter(|(_, given)| given.role != Role::Index);
    others.filter_map(|(own, _)| own.index_of.as_ref()).try_for_each(refuse_if_ambiguous)
}
