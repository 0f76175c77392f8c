//! Versions made of other versions: merges, restores, reverts and cherry-picks.
//!
//! Each turns the difference between two versions into *drafts*, one for each tensor or group, and applies those to the
//! head of a branch as a commit does. The only cells that they write are those of chunks that both sides have changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndlake_array::{Conflict, Error, Result, fail};

use super::commit::NewVersion;
use super::join_cells::{Clashes, join_cells};
use super::merge_views::settle_views;
use super::races;
use super::refs::check_whole;
use super::transaction::about;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::draft::Draft;
use crate::history::entry::TensorEntry;
use crate::history::head::Commit;
use crate::history::scan::{self, EntryPair};
use crate::history::tree::{self, Node};
use crate::history::version::{At, Version};
use crate::metadata::attempt::{Attempt, Step};
use crate::metadata::{ancestry, names, records};
use crate::read::snapshot::{Snapshot, differences_in};
use crate::rows::packer::{FileLimits, Packer};

const UNCLEAR: &str =
    "the branches differ in it, and so do their common ancestors; copy it from one branch to the other first";

/// What [`Lake::merge`] did. Each variant holds the branch's head afterwards.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Merged {
    /// The branch already had every change of the source.
    UpToDate(Version),
    /// The branch had no changes of its own, so it now points to the source's version.
    FastForward(Version),
    /// Both had changes, and a new version with two parents joins them.
    Joined(Version),
}

impl Merged {
    /// The branch's head after the merge.
    pub fn version(&self) -> &Version {
        let (Merged::UpToDate(version) | Merged::FastForward(version) | Merged::Joined(version)) = self;
        version
    }
}

/// The catalog of a version, or of the empty lake.
fn catalog_of(table: &DeltaTable, version: Option<&Version>) -> Result<Arc<Node<TensorEntry>>> {
    tree::load_one(table, version.map(|version| version.catalog))
}

fn name_of((old, new): &EntryPair<TensorEntry>) -> String {
    old.as_ref().or(new.as_ref()).map(|entry| entry.name.clone()).unwrap_or_default()
}

/// Drafts with the chunks and descriptions that differ between two versions. `None` is the empty lake.
fn changes(
    table: &DeltaTable,
    head: &Commit,
    from: Option<&Version>,
    to: Option<&Version>,
) -> Result<BTreeMap<String, Draft>> {
    let space = table.spill_space();
    let expiries = names::expiries(table, head)?;
    // All drafts together hold at most `space.room` changes in memory, and the others go to disk.
    let mut in_memory = 0;
    let mut drafts = BTreeMap::new();
    for pair in scan::diff(&*catalog_of(table, from)?, &*catalog_of(table, to)?, table) {
        let pair = pair?;
        let name = name_of(&pair);
        let (before, after) = pair;
        for (version, entry) in [(from, &before), (to, &after)] {
            if let (Some(version), Some(entry)) = (version, entry)
                && !entry.is_group()
            {
                expiries.check(&name, version.id())?;
            }
        }

        let mut draft = Draft::between(before, after, table, &space)?;
        if in_memory + draft.changes.len_in_memory() > space.room {
            draft.changes.spill()?;
        }
        in_memory += draft.changes.len_in_memory();
        if draft.changes_anything() {
            drafts.insert(name, draft);
        }
    }
    Ok(drafts)
}

/// Refuses a merge of versions with several common ancestors if those differ in a tensor in which the two sides differ
/// too. Nothing then tells which side made the change.
fn check_ancestors_agree(
    table: &DeltaTable,
    head: &Commit,
    base: &Version,
    other_bases: &[Version],
    ours: &Version,
    theirs: &Version,
) -> Result<()> {
    for other in other_bases {
        let between_bases = changes(table, head, Some(base), Some(other))?;
        let between_sides = changes(table, head, Some(ours), Some(theirs))?;
        let unclear = between_bases.keys().filter(|name| between_sides.contains_key(*name));
        let conflicts: Vec<_> = unclear.map(|name| Conflict::new(name, None, UNCLEAR)).collect();
        if !conflicts.is_empty() {
            return Err(Error::Conflict(conflicts));
        }
    }
    Ok(())
}

/// Makes a new version on `branch` in which a tensor or a group, which may be the root, is as it was at `at`.
pub(crate) fn restore(lake: &Lake, name: &str, at: At, branch: &str, message: &str) -> Result<Version> {
    let table = &*lake.table;
    change(lake, "RESTORE", |attempt| {
        let old = names::kept_version(table, &attempt.head, &at)?;
        let tip = records::version(table, &attempt.head, attempt.head.tip(branch)?)?;
        let expiries = names::expiries(table, &attempt.head)?;
        let mut drafts = BTreeMap::new();
        for pair in differences_in(table, &*catalog_of(table, Some(&tip))?, &*catalog_of(table, Some(&old))?, name) {
            let pair = pair?;
            let key = name_of(&pair);
            let (before, after) = pair;
            if after.as_ref().is_some_and(|entry| !entry.is_group()) {
                expiries.check(&key, old.id())?;
            }
            // An exclusive draft without changed chunks replaces the whole entry, with its chunk map.
            drafts.insert(key, Draft { after, exclusive: true, ..Draft::new(before, &table.spill_space()) });
        }

        if !name.is_empty() {
            if !Snapshot::of(lake, old.clone())?.has(name)? {
                return Err(Error::unknown_tensor(name, old.number));
            }
            races::check_restore(name.trim_matches('/'), &Snapshot::of(lake, old)?, &Snapshot::of(lake, tip.clone())?)?;
        }

        let new = NewVersion { branch, parents: vec![tip], message, bytes_added: 0 };
        attempt.add_version(table, new, &drafts).map(Step::Commit)
    })
}

/// Commits the version that `build` makes, with the rows of joined chunks that it gives the packer.
fn change_with_rows<T>(
    lake: &Lake,
    operation: &str,
    mut build: impl FnMut(&mut Attempt, &mut Packer) -> Result<Step<T>>,
) -> Result<T> {
    let mut packer = None;
    let result = change(lake, operation, |attempt| {
        // This drops the packer of an attempt that has lost a race, and so deletes its files.
        let packer = packer.insert(Packer::new(&lake.table, FileLimits::WRITE, attempt.head.vacuum_cutoff));
        build(attempt, packer)
    });
    if let (Ok(_) | Err(Error::OutcomeUnknown(_)), Some(packer)) = (&result, &mut packer) {
        packer.release();
    }
    result
}

/// Adds a version in which `drafts` are applied to its first parent, with the cells of chunks that both changed joined.
fn add_joined(
    table: &DeltaTable,
    attempt: &mut Attempt,
    packer: &mut Packer,
    new: NewVersion<'_>,
    mut drafts: BTreeMap<String, Draft>,
) -> Result<Version> {
    let ours = catalog_of(table, new.parents.first())?.get_many(table, &Vec::from_iter(drafts.keys()))?;
    let mut clashes = Clashes::default();
    for ((name, draft), ours) in drafts.iter_mut().zip(ours) {
        if let Some(ours) = ours.filter(|entry| !entry.is_group()) {
            join_cells(table, draft, &ours, packer, &mut clashes).map_err(about(name))?;
        }
    }
    packer.seal_and_wait()?;
    attempt.files.add = packer.files.clone();
    attempt.files.features = packer.features.clone();
    let bytes_added = packer.files.iter().map(|file| file.size()).sum();
    let added = attempt.add_version(table, NewVersion { bytes_added, ..new }, &drafts);
    with_conflicts(added, |conflict| clashes.narrow(conflict))
}

/// Passes each conflict of a failure through `change`.
fn with_conflicts<T>(result: Result<T>, change: impl Fn(Conflict) -> Conflict) -> Result<T> {
    match result {
        Err(Error::Conflict(conflicts)) => Err(Error::Conflict(conflicts.into_iter().map(change).collect())),
        result => result,
    }
}

/// Brings the changes of `source` into `branch`. It fails with [`Error::Conflict`]
/// if both changed a cell differently since their common ancestor.
pub(crate) fn merge(lake: &Lake, source: At, branch: &str, message: &str) -> Result<Merged> {
    let table = &*lake.table;
    change_with_rows(lake, "MERGE", |attempt, packer| {
        let theirs = names::kept_version(table, &attempt.head, &source)?;
        let ours = records::version(table, &attempt.head, attempt.head.tip(branch)?)?;
        let graph = ancestry::graph(table, &attempt.head)?;
        let bases = graph.merge_bases(ours.id(), theirs.id());

        if bases == [theirs.id()] {
            return Ok(Step::Skip(Merged::UpToDate(ours)));
        }
        // A fast-forward needs our head among the first parents of theirs. A branch's past follows first parents, so
        // moving to any other descendant would change it.
        if graph.line(theirs.id()).any(|version| version == ours.id()) {
            check_whole(lake, &attempt.head, &theirs)?;
            attempt.head.set_branch(branch, Some(theirs.id()));
            return Ok(Step::Commit(Merged::FastForward(theirs)));
        }

        if let Some(base) = bases.iter().find(|&&base| attempt.head.is_expired(base)) {
            fail!(
                Invalid,
                "{source} and {branch} cannot be merged, because their common ancestor, version {base}, has expired"
            );
        }
        let bases = records::some_versions(table, &attempt.head, &bases)?;
        let Some((base, others)) = bases.split_first() else { fail!(Damaged, "two versions have no common ancestor") };
        check_ancestors_agree(table, &attempt.head, base, others, &ours, &theirs)?;

        let mut drafts = changes(table, &attempt.head, Some(base), Some(&theirs))?;
        let settled =
            settle_views(table, &*catalog_of(table, Some(&ours))?, &*catalog_of(table, Some(&theirs))?, &mut drafts)?;
        let new = NewVersion { branch, parents: vec![ours.clone(), theirs.clone()], message, bytes_added: 0 };
        let version = add_joined(table, attempt, packer, new, drafts)?;

        let source = Snapshot::of(lake, theirs)?;
        let head = Snapshot::of(lake, ours)?;
        for base in bases {
            races::check_merge(Some(&Snapshot::of(lake, base)?), Some(&source), &head, &settled)?;
        }
        Ok(Step::Commit(Merged::Joined(version)))
    })
}

/// In which direction the changes of one version are applied.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Replay {
    CherryPick,
    Revert,
}

/// Applies to `branch` what the version `at` changed against its first parent, or the reverse of that.
pub(crate) fn replay(lake: &Lake, replay: Replay, at: At, branch: &str, message: &str) -> Result<Version> {
    let table = &*lake.table;
    let operation = if replay == Replay::Revert { "REVERT" } else { "CHERRY-PICK" };
    change_with_rows(lake, operation, |attempt, packer| {
        let version = names::kept_version(table, &attempt.head, &at)?;
        if let Some(parent) = version.first_parent().filter(|&parent| attempt.head.is_expired(parent)) {
            fail!(
                Invalid,
                "what version {} changed is no longer known, because the version before it, {parent}, has expired",
                version.number
            );
        }
        let parent = version.first_parent().map(|parent| records::version(table, &attempt.head, parent)).transpose()?;
        let ours = records::version(table, &attempt.head, attempt.head.tip(branch)?)?;
        let verb = if replay == Replay::Revert { "undoing" } else { "repeating" };
        let sides = format!(" (the sides are {verb} version {}, and the other changes on {branch})", version.number);
        let explain =
            |conflict: Conflict| Conflict::new(&conflict.tensor, conflict.region, &(conflict.reason + &sides));
        let (from, to) = if replay == Replay::Revert { (Some(version), parent) } else { (parent, Some(version)) };

        let mut drafts = changes(table, &attempt.head, from.as_ref(), to.as_ref())?;
        let settled =
            settle_views(table, &*catalog_of(table, Some(&ours))?, &*catalog_of(table, to.as_ref())?, &mut drafts)?;
        let new = NewVersion { branch, parents: vec![ours.clone()], message, bytes_added: 0 };
        let added = with_conflicts(add_joined(table, attempt, packer, new, drafts), explain)?;

        let [from, to] = [from, to].map(|side| side.map(|version| Snapshot::of(lake, version)).transpose());
        let head = Snapshot::of(lake, ours)?;
        with_conflicts(races::check_merge(from?.as_ref(), to?.as_ref(), &head, &settled), explain)?;
        Ok(Step::Commit(added))
    })
}
