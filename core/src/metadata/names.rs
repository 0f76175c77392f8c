//! Finding versions by number, tag, branch or time.
//!
//! `head` is the newest commit row. It lists the branches, and points to the *tree of names*, which holds each tag as
//! `tag/NAME`, its message under `message/NAME`, each idempotency key as `key/KEY`, and the expired tensors.

use std::collections::HashMap;
use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::{ancestry, records};
use crate::delta::cache::Key;
use crate::delta::features::{self, EXPIRED_TENSORS};
use crate::delta::table::DeltaTable;
use crate::history::expiries::{self, Expiries};
use crate::history::head::{Commit, Name};
use crate::history::ids::VersionNumber;
use crate::history::name::MAX_NAME_BYTES;
use crate::history::version::{At, MAIN, Version};
use crate::history::{scan, tree};

/// What the key of a tag's message begins with. The message follows.
pub(crate) fn message_prefix(tag: &str) -> String {
    format!("message/{tag}\n")
}

/// The entries of the tree of names whose keys begin with `prefix`.
pub(crate) fn with_prefix(table: &DeltaTable, head: &Commit, prefix: &str) -> Result<Vec<Name>> {
    scan::with_prefix(&*tree::load_one::<Name>(table, head.names)?, table, prefix).collect()
}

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
        At::Time(time, line) => ancestry::at_time(table, head, resolve(table, head, line)?, *time),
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
            match ancestry::ancestor(table, head, start, steps)? {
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
fn split_steps_back(name: &str) -> Option<(&str, usize)> {
    let (start, steps) = name.rsplit_once('~').filter(|_| name.len() <= MAX_NAME_BYTES)?;
    Some((start, if steps.is_empty() { 1 } else { steps.parse().ok()? }))
}

/// A name for a version.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Ref {
    pub name: String,
    pub kind: RefKind,
    pub version: u64,
    /// What a tag was given to say about its version.
    pub message: Option<String>,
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
    // A release that knows no messages leaves one behind when it moves a tag, so a message must have the tag's version.
    let messages = with_prefix(table, head, "message/")?;
    let messages: HashMap<(&str, VersionNumber), &str> = HashMap::from_iter(messages.iter().filter_map(|entry| {
        let (tag, message) = entry.name.strip_prefix("message/")?.split_once('\n')?;
        Some(((tag, entry.version), message))
    }));

    let named = |kind: RefKind, name: &str, version: VersionNumber| {
        let message = messages.get(&(name, version)).filter(|_| kind == RefKind::Tag);
        Ref { name: name.to_owned(), kind, version: version.into(), message: message.map(|&text| text.to_owned()) }
    };
    let tags = with_prefix(table, head, "tag/")?;
    let tags = tags.iter().map(|tag| named(RefKind::Tag, &tag.name["tag/".len()..], tag.version));
    Ok(head.branches.iter().map(|branch| named(RefKind::Branch, &branch.name, branch.version)).chain(tags).collect())
}

/// The tensors and groups that have expired in versions which are otherwise kept.
pub(crate) fn expiries(table: &DeltaTable, head: &Commit) -> Result<Arc<Expiries>> {
    let may_have_some = table.through.is_some() || features::used(&table.state()).contains(EXPIRED_TENSORS);
    let Some(root) = head.names.filter(|_| may_have_some) else { return Ok(Arc::default()) };
    if let Some(cached) = table.cache.get(&Key::Expiries(root)) {
        return Ok(cached);
    }
    let entries = with_prefix(table, head, expiries::PREFIX)?;
    let bytes = entries.iter().map(|entry| entry.name.len()).sum();
    let expiries = Arc::new(Expiries::of(entries.into_iter().map(Ok))?);
    table.cache.put(Key::Expiries(root), expiries.clone(), bytes);
    Ok(expiries)
}

/// Fails if the tensor `name` has expired in `version`, as far as this handle knows.
pub(crate) fn check_tensor_kept(table: &DeltaTable, name: &str, version: VersionNumber) -> Result<()> {
    let may_have_expired = match &table.through {
        Some(through) => through.head.get().is_some(),
        None => features::used(&table.state()).contains(EXPIRED_TENSORS),
    };
    if !may_have_expired {
        return Ok(());
    }
    with_names(table, |head| {
        let is_tip = head.branches.iter().any(|branch| branch.version == version);
        if is_tip { Ok(()) } else { expiries(table, &head)?.check(name, version) }
    })
}

/// Passes `result` on, but reports damage as expiry if `version` or its tensor `name` has expired.
pub(crate) fn unless_tensor_expired<T>(
    table: &DeltaTable,
    name: &str,
    version: VersionNumber,
    result: Result<T>,
) -> Result<T> {
    let result = records::unless_expired(table, version, result);
    if matches!(result, Err(Error::Damaged(_))) {
        check_tensor_kept(table, name, version)?;
    }
    result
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
