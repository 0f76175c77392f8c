//! The arguments of a table function. A function removes each one as it reads it, so those that remain are unknown.

use std::collections::VecDeque;
use std::str::FromStr;

use datafusion::logical_expr::LogicalPlan;
use ndlake_compute::Stored;
use ndlake_core::{At, Snapshot, Tensor, fail};

use crate::error::LakeResult;

#[derive(Default)]
pub(crate) struct Argument {
    /// A constant as text, or the items of an array in C order.
    pub texts: Vec<String>,
    /// The shape of an array; empty for a single constant.
    pub shape: Vec<u64>,
    /// The plan of an argument that is a query or a call of a table function. Such an argument has no texts.
    pub table: Option<LogicalPlan>,
}

#[derive(Default)]
pub(crate) struct Arguments {
    pub positional: VecDeque<Argument>,
    pub named: Vec<(String, Argument)>,
}

pub(super) fn parsed<T: FromStr>(texts: &[String], name: &str) -> LakeResult<Vec<T>> {
    texts.iter().map(|text| text.parse().or_else(|_| fail!(Query, "{text:?} cannot stand in {name}"))).collect()
}

impl Arguments {
    fn named(&mut self, name: &str) -> Option<Argument> {
        let index = self.named.iter().position(|(given, _)| given == name)?;
        let (_, argument) = self.named.remove(index);
        Some(argument)
    }

    /// The items of the argument that has this name.
    pub(super) fn list(&mut self, name: &str) -> Option<Vec<String>> {
        self.named(name).map(|argument| argument.texts)
    }

    /// The argument that has this name, or else the next positional one, be it a constant or a table.
    pub(super) fn any(&mut self, name: &str) -> LakeResult<Argument> {
        self.named(name)
            .or_else(|| self.positional.pop_front())
            .map_or_else(|| fail!(Query, "the argument {name} is missing"), Ok)
    }

    /// The shape and the items of an array of numbers.
    pub(super) fn numbers<T: FromStr>(&mut self, name: &str) -> LakeResult<(Vec<u64>, Vec<T>)> {
        let Some(Argument { texts, shape, table: None }) = self.named(name).or_else(|| self.positional.pop_front())
        else {
            fail!(Query, "the argument {name} is missing; give it as an array such as [1, 5, 5]")
        };
        Ok((shape, parsed(&texts, name)?))
    }

    /// An optional argument that can only be given by name.
    pub(super) fn option<T: FromStr>(&mut self, name: &str) -> LakeResult<Option<T>> {
        self.list(name)
            .map(|items| items.join("|").parse().or_else(|_| fail!(Query, "cannot read {items:?} as {name}")))
            .transpose()
    }

    /// The argument that has this name, or else the next positional constant. The items of an array are joined with
    /// `|`, which means their union.
    pub(super) fn next(&mut self, name: &str) -> Option<String> {
        self.next_list(name).map(|items| items.join("|"))
    }

    /// Like [`Arguments::next`], but with the items of an array kept apart.
    pub(super) fn next_list(&mut self, name: &str) -> Option<Vec<String>> {
        self.list(name).or_else(|| self.positional.pop_front_if(|next| next.table.is_none()).map(|next| next.texts))
    }

    pub(super) fn required(&mut self, name: &str) -> LakeResult<String> {
        self.next(name).map_or_else(|| fail!(Query, "the argument {name} is missing"), Ok)
    }

    /// How cells are read: as decoded values, unless the argument `stored` is true.
    pub(super) fn reader(&mut self) -> LakeResult<fn(Tensor) -> Stored> {
        Ok(if self.option("stored")?.unwrap_or(false) { Stored::raw } else { Stored::values })
    }

    /// The version that the arguments `version` and `as_of` select. `default` stands in for a missing `version`.
    pub(super) fn at(&mut self, default: At) -> LakeResult<At> {
        let line = self.option::<String>("version")?.map_or(default, |text| At::parse(&text));
        self.option::<String>("as_of")?.map_or(Ok(line.clone()), |time| line.as_of(&time))
    }

    /// The snapshot that the arguments `version` and `as_of` select, or else `current`.
    pub fn snapshot(&mut self, current: &Snapshot) -> LakeResult<Snapshot> {
        let at = self.at(At::Version(current.version().number))?;
        if at == At::Version(current.version().number) { Ok(current.clone()) } else { current.lake().at(at) }
    }

    /// Whether the arguments select a version in a way that may give another one later, as a tag or a time does.
    pub fn may_move(&self) -> bool {
        let is_number = |argument: &Argument| argument.texts.iter().all(|text| text.parse::<u64>().is_ok());
        self.named.iter().any(|(name, argument)| name == "as_of" || name == "version" && !is_number(argument))
    }

    /// Returns `result` if all arguments have been read, and else an error.
    pub fn finish<T>(self, result: T) -> LakeResult<T> {
        match (self.named.first(), self.positional.front()) {
            (Some((name, _)), _) => fail!(Query, "unknown or repeated argument {name:?}"),
            (_, Some(value)) => fail!(Query, "one argument too many: {:?}", value.texts.join(", ")),
            _ => Ok(result),
        }
    }
}
