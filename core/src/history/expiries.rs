//! The versions in which single tensors or groups have expired, while the rest of those versions is kept.
//!
//! The tree of names has an entry for each span of such versions. Its key is `expired/NAME`, a line feed and the first
//! version, and its version is the last one.

use std::collections::BTreeMap;

use ndlake_array::{Error, Result, fail};

use super::head::{Name, Span};
use super::ids::VersionNumber;
use super::name::split_name;

pub(crate) const PREFIX: &str = "expired/";

/// By the name of a tensor or a group, the sorted and disjoint spans of versions in which it has expired.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Expiries(pub BTreeMap<String, Vec<Span>>);

/// A name, and the names of the groups around it from the innermost on, without the root.
pub(crate) fn outwards(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(split_name(name).0)).take_while(|name| !name.is_empty())
}

impl Expiries {
    /// Reads the entries of the tree of names that begin with [`PREFIX`], in key order.
    pub fn of(entries: impl Iterator<Item = Result<Name>>) -> Result<Self> {
        let mut expiries = Expiries::default();
        for entry in entries {
            let Name { name: key, version: last } = entry?;
            let parts = key.strip_prefix(PREFIX).and_then(|rest| rest.split_once('\n'));
            let Some((name, Ok(first))) = parts.map(|(name, first)| (name, first.parse())) else {
                fail!(Damaged, "the name {key:?} is malformed")
            };
            expiries.0.entry(name.to_owned()).or_default().push(Span { first: VersionNumber(first), last });
        }
        Ok(expiries)
    }

    /// The entries of the tree of names, by their keys.
    pub fn entries(&self) -> BTreeMap<String, VersionNumber> {
        let entry = |name: &str, span: &Span| (format!("{PREFIX}{name}\n{:020}", span.first.0), span.last);
        self.0.iter().flat_map(|(name, spans)| spans.iter().map(move |span| entry(name, span))).collect()
    }

    /// The tensor `name`, or a group around it, if that has expired in `version`.
    fn covering<'a>(&self, name: &'a str, version: VersionNumber) -> Option<&'a str> {
        outwards(name).find(|name| self.0.get(*name).is_some_and(|spans| Span::any_has(spans, version)))
    }

    pub fn has(&self, name: &str, version: VersionNumber) -> bool {
        self.covering(name, version).is_some()
    }

    /// Fails if the tensor `name` has expired in `version`.
    pub fn check(&self, name: &str, version: VersionNumber) -> Result<()> {
        match self.covering(name, version) {
            Some(expired) => Err(Error::expired_tensor(name, version.into(), expired)),
            None => Ok(()),
        }
    }

    /// The tensors and groups that have expired in `version`.
    pub fn names_in(&self, version: VersionNumber) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(_, spans)| Span::any_has(spans, version)).map(|(name, _)| &name[..])
    }
}
