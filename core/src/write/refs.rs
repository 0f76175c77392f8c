//! Tags and branches.

use crate::history::{Commit, MAIN, Name, tree};
use crate::storage::commit::{Attempt, Step};
use crate::storage::table::Table;
use crate::tensor::name::check_ref;
use crate::{At, Lake, Result, Version, fail};

/// Every commit lists the branches, which is what makes finding a head cheap.
const MAX_BRANCHES: usize = 1000;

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

impl Table {
    pub(crate) fn refs(&self, head: &Commit) -> Result<Vec<Ref>> {
        let branches = head.branches.iter().map(|branch| Ref {
            name: branch.name.clone(),
            kind: RefKind::Branch,
            version: branch.version,
        });
        let tag = |entry: Name| {
            Some(Ref { name: entry.name.strip_prefix("tag/")?.to_owned(), kind: RefKind::Tag, version: entry.version })
        };
        Ok(branches.chain(tree::load_one::<Name>(self, head.names)?.all(self)?.into_iter().filter_map(tag)).collect())
    }

    pub(super) fn kept_version(&self, head: &Commit, at: &At) -> Result<Version> {
        let number = self.resolve(head, at)?;
        head.check_kept(number).and_then(|()| self.version(head, number))
    }
}

impl Lake {
    /// Commits on an existing lake. `build` runs again after each lost race, so what it checks
    /// holds at the moment of the commit.
    pub(crate) fn change<T>(&self, operation: &str, build: impl FnMut(&mut Attempt) -> Result<Step<T>>) -> Result<T> {
        self.current_commit()?;
        self.table.commit(operation, build).inspect(|_| self.after_commit())
    }

    /// All branches, then all tags, each sorted by name.
    pub fn refs(&self) -> Result<Vec<Ref>> {
        self.with_names(|head| self.table.refs(&head))
    }

    /// Names a version with a new tag or branch, and returns its number.
    pub fn create_ref(&self, kind: RefKind, name: &str, at: impl Into<At>) -> Result<u64> {
        let (table, at) = (&*self.table, at.into());
        check_ref(name)?;
        self.change("SET REF", |attempt| {
            let number = table.kept_version(&attempt.head, &at)?.number;
            if let Some(taken) = attempt.head.branch(name).or(table.named(&attempt.head, format!("tag/{name}"))?) {
                fail!(Invalid, "{name:?} already names version {taken}; delete it first");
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

    /// Points a tag at a version in one commit, whether or not the tag exists, and returns its number.
    pub fn move_tag(&self, name: &str, at: impl Into<At>) -> Result<u64> {
        let (table, at) = (&*self.table, at.into());
        check_ref(name)?;
        self.change("SET REF", |attempt| {
            if attempt.head.branch(name).is_some() {
                fail!(Invalid, "{name:?} is a branch, and only a tag can be moved");
            }
            let number = table.kept_version(&attempt.head, &at)?.number;
            attempt.set_name(table, format!("tag/{name}"), Some(number)).map(|()| Step::Commit(number))
        })
    }

    /// Deletes a tag or a branch other than `main`. Its versions stay until they are expired.
    pub fn delete_ref(&self, kind: RefKind, name: &str) -> Result<()> {
        let table = &*self.table;
        self.change("DELETE REF", |attempt| {
            match kind {
                RefKind::Branch if name == MAIN => fail!(Invalid, "the branch {MAIN} cannot be deleted"),
                RefKind::Branch => attempt.head.tip(name).map(|_| attempt.head.set_branch(name, None))?,
                RefKind::Tag if table.named(&attempt.head, format!("tag/{name}"))?.is_none() => {
                    fail!(UnknownVersion, "there is no tag {name:?}")
                }
                RefKind::Tag => attempt.set_name(table, format!("tag/{name}"), None)?,
            }
            Ok(Step::Commit(()))
        })
    }
}
