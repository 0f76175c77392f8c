//! Finding versions by number, tag, branch or time.
//!
//! `head` is the newest commit row. It lists the branches, and points to the *tree of names*, which holds each tag as
//! `tag/NAME` and each idempotency key as `key/KEY`.

use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::records;
use crate::delta::table::DeltaTable;
use crate::history::head::{Commit, Name};
use crate::history::ids::VersionNumber;
use crate::history::name::MAX_NAME_BYTES;
use crate::history::version::{At, MAIN, Version, first_parents};
use crate::history::{scan, tree};

/// Up to this many steps back in history are taken one by one.
const SINGLE_STEPS: u64 = 8;

/// The version that the tree of names has under `key`.
pub(crate) fn named(table: &DeltaTable, head: &Commit, key: String) -> Result<Option<VersionNumber>> {
    Ok(tree::load_one::<Name>(table, head.names)?.get(table, &key)?.map(|name| name.version))
}

/// The number of the version that `at` means. That version may have expired.
pub(crate) fn resolve(table: &DeltaTable, head: &Commit, at: &At) -> Result<VersionNumber> {
    match at {
        At::Head => resolve(table, head, &At::Name(MAIN.to_owned())),
        At::Version(number) if (1..=head.latest.0).contains(number) => Ok(VersionNumber(*number)),
        At::Version(number) => {
            fail!(UnknownVersion, "there is no version {number}; the lake has versions 1 to {}", head.latest)
        }
        At::Name(name) => resolve_name(table, head, name),
        At::Time(time, line) => {
            let tip = resolve(table, head, line)?;
            let all = records::versions(table, head)?;
            let line = first_parents(&all, tip);
            if let Some(version) = line.clone().find(|version| version.time <= *time) {
                return Ok(version.id());
            }
            let first_time = line.last().map_or(*time, |first| first.time);
            fail!(UnknownVersion, "{time} is before the first version, made at {first_time}")
        }
    }
}

/// The version that a branch or a tag points to, or one before it, as in `main~1`.
fn resolve_name(table: &DeltaTable, head: &Commit, name: &str) -> Result<VersionNumber> {
    if let Some(number) = head.branch(name) {
        return Ok(number);
    }
    if let Some(number) = named(table, head, format!("tag/{name}"))? {
        return Ok(number);
    }
    // This comes last, since a tag or a branch may have a `~` in its own name.
    match split_steps_back(name) {
        Some((start, steps)) => {
            let start = resolve(table, head, &At::parse(start))?;
            match ancestor(table, head, start, steps)? {
                Some(number) => Ok(number),
                None => fail!(UnknownVersion, "there is no version {name:?}, since the history is not that long"),
            }
        }
        None => fail!(UnknownVersion, "there is no version, tag or branch {name:?}{}", advice(table, head, name)?),
    }
}

/// What may have been meant by a name that no tag or branch has. It is empty, or begins with a semicolon.
fn advice(table: &DeltaTable, head: &Commit, name: &str) -> Result<String> {
    let wanted = if name.eq_ignore_ascii_case("head") { MAIN.to_owned() } else { name.to_lowercase() };
    let root = tree::load_one::<Name>(table, head.names)?;
    // Only the first page of tags is searched, so that a miss reads nothing more.
    let tags = root.entries.iter().filter_map(|entry| entry.name.strip_prefix("tag/"));
    let mut known = head.branches.iter().map(|branch| &branch.name[..]).chain(tags);
    let alike = known.find(|known| known.to_lowercase() == wanted);
    Ok(alike.map(|alike| format!("; did you mean {alike:?}?")).unwrap_or_default())
}

/// Reads `main~2` as `main` and 2. As in git, a bare `~` is one step.
fn split_steps_back(name: &str) -> Option<(&str, u64)> {
    let (start, steps) = name.rsplit_once('~').filter(|_| name.len() <= MAX_NAME_BYTES)?;
    Some((start, if steps.is_empty() { 1 } else { steps.parse().ok()? }))
}

/// The version that lies `steps` first parents before `start`, if the history is that long.
fn ancestor(table: &DeltaTable, head: &Commit, start: VersionNumber, steps: u64) -> Result<Option<VersionNumber>> {
    // Each step may cost a round trip, whereas all versions come in a few.
    if steps > SINGLE_STEPS {
        let all = records::versions(table, head)?;
        return Ok(first_parents(&all, start).nth(steps as usize).map(Version::id));
    }
    let mut number = start;
    for _ in 0..steps {
        let Some(parent) = records::version(table, head, number)?.first_parent() else { return Ok(None) };
        number = parent;
    }
    Ok(Some(number))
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
        version: branch.version.into(),
    });
    let tag = |entry: Name| {
        Some(Ref {
            name: entry.name.strip_prefix("tag/")?.to_owned(),
            kind: RefKind::Tag,
            version: entry.version.into(),
        })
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
pub(crate) fn find(table: &DeltaTable, at: &At) -> Result<(Arc<Commit>, VersionNumber)> {
    with_names(table, |head| resolve(table, &head, at).map(|number| (head, number)))
}
