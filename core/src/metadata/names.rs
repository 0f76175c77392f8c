//! Finding versions by number, tag, branch or time.
//!
//! `head` is the newest commit row. It lists the branches, and points to the *tree of names*, which holds each tag as
//! `tag/NAME` and each idempotency key as `key/KEY`.

use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::records;
use crate::delta::table::DeltaTable;
use crate::history::head::{Commit, Name};
use crate::history::version::{At, MAIN, Version, first_parents};
use crate::history::{scan, tree};

/// The version that the tree of names has under `key`.
pub(crate) fn named(table: &DeltaTable, head: &Commit, key: String) -> Result<Option<u64>> {
    Ok(tree::load_one::<Name>(table, head.names)?.get(table, &key)?.map(|name| name.version))
}

/// The number of the version that `at` means. That version may have expired.
pub(crate) fn resolve(table: &DeltaTable, head: &Commit, at: &At) -> Result<u64> {
    match at {
        At::Head => resolve(table, head, &At::Name(MAIN.to_owned())),
        At::Version(number) if (1..=head.latest).contains(number) => Ok(*number),
        At::Version(number) => {
            fail!(UnknownVersion, "there is no version {number}; the lake has versions 1 to {}", head.latest)
        }
        At::Name(name) => resolve_name(table, head, name),
        At::Time(time, line) => {
            let tip = resolve(table, head, line)?;
            let all = records::versions(table, head)?;
            let line = first_parents(&all, tip);
            if let Some(version) = line.clone().find(|version| version.time <= *time) {
                return Ok(version.number);
            }
            let first_time = line.last().map_or(*time, |first| first.time);
            fail!(UnknownVersion, "{time} is before the first version, made at {first_time}")
        }
    }
}

/// The version that a branch or a tag points to.
fn resolve_name(table: &DeltaTable, head: &Commit, name: &str) -> Result<u64> {
    if let Some(number) = head.branch(name) {
        return Ok(number);
    }
    match named(table, head, format!("tag/{name}"))? {
        Some(number) => Ok(number),
        None => fail!(UnknownVersion, "there is no version, tag or branch {name:?}"),
    }
}

/// A name for a version.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Ref {
    pub name: String,
    pub kind: RefKind,
    pub version: u64,
}

/// A branch moves with each commit to it; a tag stays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum RefKind {
    Branch,
    Tag,
}

/// All branches, and then all tags.
pub(crate) fn refs(table: &DeltaTable, head: &Commit) -> Result<Vec<Ref>> {
    let branches = head.branches.iter().map(|branch| Ref {
        name: branch.name.clone(),
        kind: RefKind::Branch,
        version: branch.version,
    });
    let tag = |entry: Name| {
        Some(Ref { name: entry.name.strip_prefix("tag/")?.to_owned(), kind: RefKind::Tag, version: entry.version })
    };
    let root = tree::load_one::<Name>(table, head.names)?;
    let tags = scan::all(&*root, table)?.into_iter().filter_map(tag);
    Ok(branches.chain(tags).collect())
}

/// The version that `at` means. It is an error if that version has expired.
pub(crate) fn kept_version(table: &DeltaTable, head: &Commit, at: &At) -> Result<Version> {
    let number = resolve(table, head, at)?;
    head.check_kept(number)?;
    records::version(table, head, number)
}

/// Calls `look` with the newest known commit row. Refreshes and calls it again if this handle does not know a name or
/// number yet, or if compaction has dropped the page of names that the handle knows.
pub(crate) fn with_names<T>(table: &DeltaTable, look: impl Fn(Arc<Commit>) -> Result<T>) -> Result<T> {
    match look(records::last_commit(table)?) {
        Err(Error::UnknownVersion(_) | Error::Damaged(_)) => look(records::current_commit(table)?),
        result => result,
    }
}

/// Resolves `at`, after a refresh if that is needed. Returns the commit row that was used, and the version's number.
pub(crate) fn find(table: &DeltaTable, at: &At) -> Result<(Arc<Commit>, u64)> {
    with_names(table, |head| resolve(table, &head, at).map(|number| (head, number)))
}
