//! The table functions.

pub(crate) mod arguments;
mod batch;
mod changes;
mod chunks;
mod dataset;
mod scan;

use std::sync::Arc;

use arguments::Arguments;
pub(crate) use batch::attribute;
use ndlake_core::{Snapshot, fail};

use crate::boxes::Boxes;
use crate::cells::CellTable;
use crate::exec::LakeResult;
use crate::exec::Provider;

pub(crate) const NAMES: [&str; 7] = ["slice", "chunks", "history", "diff", "cells", "dataset", "scan"];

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

pub(crate) fn call(own: &Snapshot, function: &str, mut arguments: Arguments) -> LakeResult<Provider> {
    let args = &mut arguments;
    let table = (|| match function {
        "cells" => batch::cells(own, args),
        "dataset" => dataset::dataset(&args.snapshot(own)?, args),
        "diff" => changes::diff(own, args),
        "history" => changes::history(&args.snapshot(own)?, args),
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
    })();
    table.and_then(|table| arguments.finish(table)).map_err(|error| error.about(format_args!("{function}(...)")))
}
