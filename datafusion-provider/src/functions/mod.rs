//! The table functions.

mod arg_extremes;
pub(crate) mod arguments;
mod batch;
mod changes;
mod chunks;
mod dataset;
mod einsum;
mod nearest;
mod operand;
mod scan;
mod stencil;
mod windows;

use crate::exec::scan_of;
use datafusion::logical_expr::LogicalPlan;

use std::sync::Arc;

pub(crate) use arg_extremes::arg_extremes;
use arguments::Arguments;
pub(crate) use batch::attribute;
use ndlake_core::{Snapshot, fail};

use crate::boxes::Boxes;
use crate::cells::CellTable;
use crate::exec::LakeResult;
use crate::exec::Provider;

pub(crate) const NAMES: [&str; 14] = [
    "slice", "chunks", "history", "diff", "cells", "dataset", "scan", "moving", "regrid", "stencil", "shift", "einsum",
    "nearest", "files",
];

/// `name VERSION AS OF ...`
pub(crate) fn tensor(own: &Snapshot, name: &str, mut arguments: Arguments) -> LakeResult<Provider> {
    let tensor = arguments.snapshot(own)?.tensor(name)?;
    arguments.finish(crate::cells::table(tensor))
}

/// `ndlake.tensors VERSION AS OF ...`
pub(crate) fn system_table(own: &Snapshot, name: &str, mut arguments: Arguments) -> LakeResult<Provider> {
    match name {
        "tensors" => crate::system::table(&arguments.snapshot(own)?, name)?
            .map_or_else(|| fail!(Invalid, "there is no table {name}"), |table| arguments.finish(table)),
        _ => fail!(Invalid, "of the system tables only ndlake.tensors has versions"),
    }
}

fn provider(own: &Snapshot, function: &str, args: &mut Arguments) -> LakeResult<Provider> {
    match function {
        "cells" => batch::cells(own, args),
        "dataset" => dataset::dataset(&args.snapshot(own)?, args),
        "diff" => changes::diff(own, args),
        "files" => batch::files(own.lake(), args),
        "history" => changes::history(&args.snapshot(own)?, args),
        "moving" | "regrid" => windows::windows(&args.snapshot(own)?, args, function == "moving"),
        "nearest" => nearest::nearest(&args.snapshot(own)?, args),
        "shift" => stencil::shift(&args.snapshot(own)?, args),
        "stencil" => stencil::stencil(&args.snapshot(own)?, args),
        _ => {
            let tensor = args.snapshot(own)?.tensor(&args.required("tensor")?)?;
            if function == "scan" {
                return scan::scan(tensor, args);
            }
            let boxes = Boxes::parse(&args.next("selection").unwrap_or_default(), tensor.shape())?;
            Ok(if function == "chunks" {
                chunks::chunks(tensor, boxes)
            } else {
                Arc::new(CellTable::of(boxes, tensor))
            })
        }
    }
}

pub(crate) fn call(own: &Snapshot, function: &str, mut arguments: Arguments) -> LakeResult<LogicalPlan> {
    let mut all = arguments.positional.iter().chain(arguments.named.iter().map(|named| &named.1));
    let plan = match function {
        _ if function != "stencil" && all.any(|argument| argument.shape.len() > 1) => {
            Err(crate::exec::invalid("an array must have items that are constants, and not arrays"))
        }
        "einsum" => arguments.snapshot(own).and_then(|snapshot| einsum::einsum(&snapshot, &mut arguments)),
        _ => provider(own, function, &mut arguments).and_then(|table| scan_of(function, table)),
    };
    plan.and_then(|plan| arguments.finish(plan)).map_err(|error| error.about(format_args!("{function}(...)")))
}
