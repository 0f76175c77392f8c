//! Creating, moving and deleting *refs*, which are tags and branches. Each change is a commit that makes no version.

use ndlake_array::{Result, fail};

use crate::handle::{Lake, change};
use crate::history::ids::VersionNumber;
use crate::history::name::check_ref;
use crate::history::version::{At, MAIN};
use crate::metadata::attempt::Step;
use crate::metadata::names::{self, RefKind};

/// Every commit lists all branches, which makes finding a head cheap but limits their number.
const MAX_BRANCHES: usize = 1000;

pub(crate) fn create_ref(lake: &Lake, kind: RefKind, name: &str, at: At) -> Result<VersionNumber> {
    let table = &*lake.table;
    check_ref(name)?;
    change(lake, "SET REF", |attempt| {
        let number = names::kept_version(table, &attempt.head, &at)?.id();
        if let Some(taken) = attempt.head.branch(name).or(names::named(table, &attempt.head, format!("tag/{name}"))?) {
            let can_move = kind == RefKind::Tag && attempt.head.branch(name).is_none();
            let advice = if can_move { "force the tag to move, or delete it first" } else { "delete it first" };
            fail!(Exists, "{name:?} already names version {taken}; {advice}");
        }
        match kind {
            RefKind::Tag => attempt.set_name(table, format!("tag/{name}"), Some(number))?,
            RefKind::Branch if attempt.head.branches.len() >= MAX_BRANCHES => {
                fail!(Limit, "a lake can have {MAX_BRANCHES} branches; delete one, or use a tag")
            }
            RefKind::Branch => attempt.head.set_branch(name, Some(number)),
        }
        Ok(Step::Commit(number))
    })
}

pub(crate) fn move_tag(lake: &Lake, name: &str, at: At) -> Result<VersionNumber> {
    let table = &*lake.table;
    check_ref(name)?;
    change(lake, "SET REF", |attempt| {
        if attempt.head.branch(name).is_some() {
            fail!(Invalid, "{name:?} is a branch, and only a tag can be moved");
        }
        let number = names::kept_version(table, &attempt.head, &at)?.id();
        attempt.set_name(table, format!("tag/{name}"), Some(number))?;
        Ok(Step::Commit(number))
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
            RefKind::Tag => attempt.set_name(table, format!("tag/{name}"), None)?,
        }
        Ok(Step::Commit(()))
    })
}
