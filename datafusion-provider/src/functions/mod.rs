//! The table functions, and their arguments.

mod batch;
mod changes;
mod chunks;
mod dataset;
mod scan;

use std::collections::VecDeque;
use std::str::FromStr;
use std::sync::Arc;

pub(crate) use batch::{attribute, attributes_of};
pub(crate) use dataset::Decoding;
use ndlake_core::{At, Snapshot, fail};

use crate::LakeCatalog;
use crate::boxes::Boxes;
use crate::cells::CellTable;
use crate::exec::LakeResult;
use crate::planner::Table;

pub(crate) const NAMES: [&str; 7] = ["slice", "chunks", "history", "diff", "cells", "dataset", "scan"];

/// Each argument as text, or as several texts if it is an array.
#[derive(Default)]
pub(crate) struct Arguments {
    pub positional: VecDeque<Vec<String>>,
    pub named: Vec<(String, Vec<String>)>,
}

impl Arguments {
    fn list(&mut self, name: &str) -> Option<Vec<String>> {
        self.named.iter().position(|(given, _)| given == name).map(|index| self.named.remove(index).1)
    }

    fn option<T: FromStr>(&mut self, name: &str) -> LakeResult<Option<T>> {
        self.list(name)
            .map(|items| items.join("|").parse().or_else(|_| fail!(Invalid, "cannot read {items:?} as {name}")))
            .transpose()
    }

    /// The argument of this name, or else the next one without a name. An array is a union.
    fn next(&mut self, name: &str) -> Option<String> {
        self.list(name).or_else(|| self.positional.pop_front()).map(|items| items.join("|"))
    }

    fn required(&mut self, name: &str) -> LakeResult<String> {
        self.next(name).map_or_else(|| fail!(Invalid, "the argument {name} is missing"), Ok)
    }

    /// What `version` and `as_of` say. Without the first, the line of versions ends at `default`.
    fn at(&mut self, default: At) -> LakeResult<At> {
        let line = self.option::<String>("version")?.map_or(default, |text| At::parse(&text));
        self.option::<String>("as_of")?.map_or(Ok(line.clone()), |time| line.as_of(&time))
    }

    fn snapshot(&mut self, catalog: &LakeCatalog) -> LakeResult<Snapshot> {
        let own = catalog.snapshot();
        let at = self.at(At::Version(own.version().number))?;
        if at == At::Version(own.version().number) { Ok(own) } else { own.lake().at(at) }
    }

    fn finish<T>(self, result: T) -> LakeResult<T> {
        match (self.named.first(), self.positional.front()) {
            (Some((name, _)), _) => fail!(Invalid, "unknown or repeated argument {name:?}"),
            (_, Some(value)) => fail!(Invalid, "one argument too many: {:?}", value.join(", ")),
            _ => Ok(result),
        }
    }
}

/// `name VERSION AS OF ...`
pub(crate) fn tensor(catalog: &LakeCatalog, name: &str, mut arguments: Arguments) -> LakeResult<Table> {
    let tensor = arguments.snapshot(catalog)?.tensor(name)?;
    arguments.finish(crate::table(tensor))
}

/// `ndlake.tensors VERSION AS OF ...`
pub(crate) fn system_table(catalog: &LakeCatalog, name: &str, mut arguments: Arguments) -> LakeResult<Table> {
    match name {
        "tensors" => crate::system::table(&arguments.snapshot(catalog)?, name)?
            .map_or_else(|| fail!(Invalid, "there is no table {name}"), |table| arguments.finish(table)),
        _ => fail!(Invalid, "of the system tables only ndlake.tensors has versions"),
    }
}

pub(crate) fn call(catalog: &LakeCatalog, function: &str, mut arguments: Arguments) -> LakeResult<Table> {
    let args = &mut arguments;
    let table = (|| match function {
        "cells" => batch::cells(catalog, args),
        "dataset" => dataset::dataset(&args.snapshot(catalog)?, args),
        "diff" => changes::diff(catalog, args),
        "history" => changes::history(&args.snapshot(catalog)?, args),
        _ => {
            let tensor = args.snapshot(catalog)?.tensor(&args.required("tensor")?)?;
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
