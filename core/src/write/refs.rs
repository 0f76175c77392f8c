//! Creating, moving and deleting *refs*, which are tags and branches. Each change is a commit that makes no version.

use std::collections::BTreeMap;

use ndlake_array::{Error, Result, fail};

use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
use crate::history::name::check_ref;
use crate::history::version::{At, MAIN, Version};
use crate::metadata::attempt::{Attempt, Step};
use crate::metadata::names::{self, RefKind};
use crate::read::snapshot::Snapshot;

/// Every commit lists all branches, which makes finding a head cheap but limits their number.
const MAX_BRANCHES: usize = 1000;

const MAX_MESSAGE_BYTES: usize = 4096;

/// Points a tag at a version and gives it a message, which may be empty. `None` removes the tag.
fn set_tag(
    table: &DeltaTable,
    attempt: &mut Attempt,
    name: &str,
    version: Option<VersionNumber>,
    message: &str,
) -> Result<()> {
    if message.len() > MAX_MESSAGE_BYTES {
        fail!(Limit, "the message of a tag has {} bytes; the limit is {MAX_MESSAGE_BYTES}", message.len());
    }
    let prefix = names::message_prefix(name);
    let old_messages = names::with_prefix(table, &attempt.head, &prefix)?;
    let mut updates = BTreeMap::from_iter(old_messages.into_iter().map(|entry| (entry.name, None)));
    updates.insert(format!("tag/{name}"), version);
    if !message.is_empty() {
        updates.insert(prefix + message, version);
    }
    attempt.set_names(table, updates)
}

/// Fails if a tensor of `version` has expired in it, since the head of a branch must be whole.
pub(super) fn check_whole(lake: &Lake, head: &Commit, version: &Version) -> Result<()> {
    let expiries = names::expiries(&lake.table, head)?;
    for name in expiries.names_in(version.id()) {
        let snapshot = Snapshot::of(lake, version.clone())?;
        let tensor = snapshot.entry(name)?.map(|entry| entry.name);
        if let Some(tensor) = tensor.or(snapshot.first_names(name, 1)?.pop()) {
            expiries.check(&tensor, version.id())?;
        }
    }
    Ok(())
}

/// Warns if a tag comes too late to keep all of its version.
fn warn_unless_whole(lake: &Lake, head: &Commit, version: &Version) -> Result<()> {
    match check_whole(lake, head, version) {
        Err(error @ Error::ExpiredTensor { .. }) => {
            lake.table.store.warn(format!("the tag keeps only a part of its version: {error}"));
            Ok(())
        }
        result => result,
    }
}

/// `message` is for a tag.
pub(crate) fn create_ref(lake: &Lake, kind: RefKind, name: &str, at: At, message: &str) -> Result<VersionNumber> {
    let table = &*lake.table;
    check_ref(name)?;
    change(lake, "SET REF", |attempt| {
        let version = names::kept_version(table, &attempt.head, &at)?;
        let number = version.id();
        if let Some(taken) = attempt.head.branch(name).or(names::named(table, &attempt.head, format!("tag/{name}"))?) {
            let can_move = kind == RefKind::Tag && attempt.head.branch(name).is_none();
            let advice = if can_move { "force the tag to move, or delete it first" } else { "delete it first" };
            fail!(Exists, "{name:?} already names version {taken}; {advice}");
        }
        match kind {
            RefKind::Tag => {
                warn_unless_whole(lake, &attempt.head, &version)?;
                set_tag(table, attempt, name, Some(number), message)?;
            }
            RefKind::Branch if attempt.head.branches.len() >= MAX_BRANCHES => {
                fail!(Limit, "a lake can have {MAX_BRANCHES} branches; delete one, or use a tag")
            }
            RefKind::Branch => {
                check_whole(lake, &attempt.head, &version)?;
                attempt.head.set_branch(name, Some(number));
            }
        }
        Ok(Step::Commit(number))
    })
}

pub(crate) fn move_tag(lake: &Lake, name: &str, at: At, message: &str) -> Result<VersionNumber> {
    let table = &*lake.table;
    check_ref(name)?;
    change(lake, "SET REF", |attempt| {
        if attempt.head.branch(name).is_some() {
            fail!(Invalid, "{name:?} is a branch, and only a tag can be moved");
        }
        let version = names::kept_version(table, &attempt.head, &at)?;
        warn_unless_whole(lake, &attempt.head, &version)?;
        set_tag(table, attempt, name, Some(version.id()), message)?;
        Ok(Step::Commit(version.id()))
    })
}

pub(crate) fn delete_ref(lake: &Lake, kind: RefKind, name: &str) -> Result<()> {
    let table = &*lake.table;
    change(lake, "DELETE REF", |attempt| {
        match kind {
            RefKind::Branch if name == MAIN => fail!(Invalid, "the branch {MAIN} cannot be deleted"),
            RefKind::Branch => {
                // `tip` fails if there is no such branch.
                attempt.head.tip(name)?;
                attempt.head.set_branch(name, None);
            }
            RefKind::Tag if names::named(table, &attempt.head, format!("tag/{name}"))?.is_none() => {
                fail!(UnknownVersion, "there is no tag {name:?}")
            }
            RefKind::Tag => set_tag(table, attempt, name, None, "")?,
        }
        Ok(Step::Commit(()))
    })
}
