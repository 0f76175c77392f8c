//! The state of a lake that each commit records: the branches, the tags and which versions have expired.

use ndlake_array::{Error, Result};
use serde::{Deserialize, Serialize};

use super::ids::VersionNumber;
use super::tree::{Item, PageRef};

/// A branch, a `tag/NAME` or an idempotency `key/KEY`, with its version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Name {
    pub name: String,
    pub version: VersionNumber,
}

/// The versions `first..=last`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(Serialize, Deserialize))]
pub(crate) struct Span {
    pub first: VersionNumber,
    pub last: VersionNumber,
}

/// The state of the lake after a commit. The commit with the highest sequence number is the current one.
#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(test, derive(Serialize, Deserialize))]
pub(crate) struct Commit {
    /// Numbers the commits from 1, including those that make no version.
    pub sequence: u64,
    /// The highest version number.
    pub latest: VersionNumber,
    /// Raised whenever rows are re-encoded or dropped.
    pub epoch: u64,
    /// A time in microseconds since 1970. Vacuum may have deleted any uncommitted file that was begun earlier.
    pub vacuum_cutoff: i64,
    /// Each branch with its newest version, sorted by name.
    pub branches: Vec<Name>,
    /// The root of the tree of tags and idempotency keys.
    pub names: Option<PageRef>,
    /// The expired versions, as sorted and disjoint spans.
    pub expired: Vec<Span>,
}

impl Commit {
    /// The newest version of a branch; `None` if there is no such branch.
    pub fn branch(&self, name: &str) -> Option<VersionNumber> {
        self.branches.iter().find(|branch| branch.name == name).map(|branch| branch.version)
    }

    /// The newest version of a branch that must exist.
    pub fn tip(&self, branch: &str) -> Result<VersionNumber> {
        self.branch(branch).ok_or_else(|| Error::UnknownVersion(format!("there is no branch {branch:?}")))
    }

    /// Creates or moves a branch. `None` deletes it.
    pub fn set_branch(&mut self, name: &str, version: Option<VersionNumber>) {
        self.branches.retain(|branch| branch.name != name);
        if let Some(version) = version {
            self.branches.push(Name { name: name.to_owned(), version });
        }
        self.branches.sort_by(|a, b| a.name.cmp(&b.name));
    }

    pub fn is_expired(&self, version: VersionNumber) -> bool {
        Span::any_has(&self.expired, version)
    }

    /// Fails if `version` has expired.
    pub fn check_kept(&self, version: VersionNumber) -> Result<()> {
        if self.is_expired(version) { Err(Error::Expired(version.into())) } else { Ok(()) }
    }

    /// The versions that have not expired, oldest first.
    pub fn kept(&self) -> impl Iterator<Item = VersionNumber> + '_ {
        self.kept_from(1)
    }

    /// Those of [`Commit::kept`] from the number `first` on.
    pub fn kept_from(&self, first: u64) -> impl Iterator<Item = VersionNumber> + '_ {
        let starts = std::iter::once(1).chain(self.expired.iter().map(|span| span.last.0 + 1));
        let ends = self.expired.iter().map(|span| span.first.0).chain([self.latest.0 + 1]);
        starts.zip(ends).flat_map(move |(start, end)| start.max(first)..end).map(VersionNumber)
    }
}

impl Span {
    /// Whether one of the sorted and disjoint `spans` has `version`.
    pub fn any_has(spans: &[Span], version: VersionNumber) -> bool {
        let index = spans.partition_point(|span| span.last < version);
        spans.get(index).is_some_and(|span| span.first <= version)
    }

    /// Adds `versions` to sorted and disjoint `spans`, and joins those that then touch.
    pub fn add_to(spans: &mut Vec<Span>, versions: &[VersionNumber]) {
        spans.extend(versions.iter().map(|&version| Span { first: version, last: version }));
        spans.sort_by_key(|span| span.first);
        spans.dedup_by(|next, span| {
            let joins = next.first <= span.last.next();
            if joins {
                span.last = span.last.max(next.last);
            }
            joins
        });
    }
}

impl Item for Name {
    type Key = String;
    const PAGE_WIDTH: usize = 128;

    fn key(&self) -> &String {
        &self.name
    }
}
