//! The arguments of a table function.

use crate::exec::LakeResult;
use ndlake_core::{At, Snapshot, fail};
use std::collections::VecDeque;
use std::str::FromStr;

/// Each argument as text, or as several texts if it is an array.
#[derive(Default)]
pub(crate) struct Arguments {
    pub positional: VecDeque<Vec<String>>,
    pub named: Vec<(String, Vec<String>)>,
}

impl Arguments {
    pub(super) fn list(&mut self, name: &str) -> Option<Vec<String>> {
        self.named.iter().position(|(given, _)| given == name).map(|index| self.named.remove(index).1)
    }

    pub(super) fn option<T: FromStr>(&mut self, name: &str) -> LakeResult<Option<T>> {
        self.list(name)
            .map(|items| items.join("|").parse().or_else(|_| fail!(Invalid, "cannot read {items:?} as {name}")))
            .transpose()
    }

    /// The argument of this name, or else the next one without a name. An array is a union.
    pub(super) fn next(&mut self, name: &str) -> Option<String> {
        self.list(name).or_else(|| self.positional.pop_front()).map(|items| items.join("|"))
    }

    pub(super) fn required(&mut self, name: &str) -> LakeResult<String> {
        self.next(name).map_or_else(|| fail!(Invalid, "the argument {name} is missing"), Ok)
    }

    /// What `version` and `as_of` say. Without the first, the line of versions ends at `default`.
    pub(super) fn at(&mut self, default: At) -> LakeResult<At> {
        let line = self.option::<String>("version")?.map_or(default, |text| At::parse(&text));
        self.option::<String>("as_of")?.map_or(Ok(line.clone()), |time| line.as_of(&time))
    }

    pub(super) fn snapshot(&mut self, own: &Snapshot) -> LakeResult<Snapshot> {
        let at = self.at(At::Version(own.version().number))?;
        if at == At::Version(own.version().number) { Ok(own.clone()) } else { own.lake().at(at) }
    }

    pub(super) fn finish<T>(self, result: T) -> LakeResult<T> {
        match (self.named.first(), self.positional.front()) {
            (Some((name, _)), _) => fail!(Invalid, "unknown or repeated argument {name:?}"),
            (_, Some(value)) => fail!(Invalid, "one argument too many: {:?}", value.join(", ")),
            _ => Ok(result),
        }
    }
}
