//! Dispatches the call of a table function by its name.

use datafusion::logical_expr::LogicalPlan;
use ndlake_compute::{Boxes, Scan, Stored};
use ndlake_core::{Snapshot, fail};

use super::arguments::Arguments;
use super::operand::Caller;
use super::{cells, changes, einsum, files, nearest, operators, regions, sample};
use crate::error::LakeResult;
use crate::table::LakeTable;

pub(crate) const NAMES: [&str; 17] = [
    "slice", "stored", "chunks", "history", "diff", "cells", "files", "dataset", "scan", "moving", "regrid", "stencil",
    "shift", "einsum", "nearest", "sample", "regions",
];

/// `slice`, `stored` and `chunks`, which each take a tensor and a selection.
fn of_one_tensor(snapshot: &Snapshot, function: &str, args: &mut Arguments) -> LakeResult<LakeTable> {
    let tensor = snapshot.tensor(&args.required("tensor")?)?;
    let boxes = Boxes::parse(&args.next("selection").unwrap_or_default(), tensor.shape())?;
    Ok(match function {
        "chunks" => LakeTable::of_scan(Scan::of_chunks(tensor, boxes), Vec::new()),
        "stored" => LakeTable::of_tensor(Stored::raw(tensor), boxes),
        _ => LakeTable::of_tensor(Stored::values(tensor), boxes),
    })
}

fn plan(current: &Snapshot, function: &str, args: &mut Arguments, caller: &mut dyn Caller) -> LakeResult<LogicalPlan> {
    let has_nested_array =
        args.positional.iter().chain(args.named.iter().map(|named| &named.1)).any(|argument| argument.shape.len() > 1);
    if has_nested_array && !matches!(function, "stencil" | "nearest") {
        fail!(Query, "an array must have items that are constants, and not arrays");
    }
    if caller.is_confined() && (function == "files" || args.named.iter().any(|(name, _)| name == "lakes")) {
        fail!(Query, "{function}() would read outside the lake that stores the view");
    }

    let table = match function {
        "cells" => cells::cells(current, args, caller)?,
        "sample" => sample::sample(&args.snapshot(current)?, args, caller)?,
        "regions" => regions::regions(&args.snapshot(current)?, args, caller)?,
        "diff" => changes::diff(current, args)?,
        "files" => files::files(current.lake(), args)?,
        "dataset" => {
            let snapshot = args.snapshot(current)?;
            let path = args.next("group").unwrap_or_default();
            caller.group(&snapshot, &path, args.list("variables"))?
        }
        "history" => changes::history(&args.snapshot(current)?, args)?,
        "einsum" => return einsum::einsum(&args.snapshot(current)?, args, caller),
        "nearest" => nearest::nearest(&args.snapshot(current)?, args, caller)?,
        "scan" => return operators::running(&args.snapshot(current)?, args, caller),
        "moving" | "regrid" | "shift" | "stencil" => {
            operators::operator(&args.snapshot(current)?, function, args, caller)?
        }
        _ => of_one_tensor(&args.snapshot(current)?, function, args)?,
    };
    table.into_plan(function)
}

/// Plans a call, and refuses arguments that the function has not used. `current` is the version that the statement
/// sees.
pub(crate) fn call(
    current: &Snapshot,
    function: &str,
    mut args: Arguments,
    caller: &mut dyn Caller,
) -> LakeResult<LogicalPlan> {
    let plan = plan(current, function, &mut args, caller).and_then(|plan| args.finish(plan));
    plan.map_err(|error| error.about(format_args!("{function}(...)")))
}
