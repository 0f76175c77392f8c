//! Versions made of other versions: merges and restores. Neither writes a cell.
//!
//! Both turn the difference between two versions into *drafts*, one for each tensor or group, and apply those to the
//! head of a branch as a commit does.

use std::collections::BTreeMap;

use ndlake_array::{Conflict, Error, Result, fail};

use super::commit::NewVersion;
use super::races;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::draft::Draft;
use crate::history::entry::TensorEntry;
use crate::history::name::is_within;
use crate::history::scan;
use crate::history::tree;
use crate::history::version::{At, Version, first_parents, merge_bases};
use crate::metadata::attempt::Step;
use crate::metadata::{names, records};
use crate::read::snapshot::Snapshot;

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

/// Drafts with the chunks and descriptions that differ between two versions.
fn changes(table: &DeltaTable, from: &Version, to: &Version) -> Result<BTreeMap<String, Draft>> {
    let space = table.spill_space();
    // All drafts together hold at most `space.room` changes in memory, and the others go to disk.
    let mut in_memory = 0;
    let mut drafts = drafts_between(table, from, to, |before, after| {
        let mut draft = Draft::between(before, after, table, &space)?;
        if in_memory + draft.changes.len_in_memory() > space.room {
            draft.changes.spill()?;
        }
        in_memory += draft.changes.len_in_memory();
        Ok(draft)
    })?;
    drafts.retain(|_, draft| draft.changes_anything());
    Ok(drafts)
}

/// A draft for each catalog entry that differs between two versions. `make_draft` gets the old and the new entry.
fn drafts_between(
    table: &DeltaTable,
    from: &Version,
    to: &Version,
    mut make_draft: impl FnMut(Option<TensorEntry>, Option<TensorEntry>) -> Result<Draft>,
) -> Result<BTreeMap<String, Draft>> {
    let roots = tree::load::<TensorEntry>(table, &[from.catalog, to.catalog])?;
    let mut drafts = BTreeMap::new();
    for pair in scan::diff(&roots[0], &roots[1], table) {
        let (old, new) = pair?;
        let name = old.as_ref().or(new.as_ref()).map(|entry| entry.name.clone()).unwrap_or_default();
        drafts.insert(name, make_draft(old, new)?);
    }
    Ok(drafts)
}

/// Refuses a merge of versions with several common ancestors if those differ in a tensor in which the two sides differ
/// too. Nothing then tells which side made the change.
fn check_ancestors_agree(
    table: &DeltaTable,
    base: &Version,
    other_bases: &[&Version],
    ours: &Version,
    theirs: &Version,
) -> Result<()> {
    for other in other_bases {
        let between_bases = changes(table, base, other)?;
        let between_sides = changes(table, ours, theirs)?;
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
        let mut drafts = drafts_between(table, &tip, &old, |before, after| {
            // An exclusive draft without changed chunks replaces the whole entry, with its chunk map.
            Ok(Draft { after, exclusive: true, ..Draft::new(before, &table.spill_space()) })
        })?;
        drafts.retain(|key, _| is_within(key, name));

        if !name.is_empty() {
            let old_entries = scan::all(&*tree::load_one::<TensorEntry>(table, Some(old.catalog))?, table)?;
            if !old_entries.iter().any(|entry| is_within(&entry.name, name)) {
                return Err(Error::unknown_tensor(name, old.number));
            }
            races::check_restore(name.trim_matches('/'), &Snapshot::of(lake, old)?, &Snapshot::of(lake, tip.clone())?)?;
        }

        let new = NewVersion { branch, parents: vec![tip], message, bytes_added: 0 };
        attempt.add_version(table, new, &drafts).map(Step::Commit)
    })
}

/// Brings the changes of `source` into `branch`. It fails with [`Error::Conflict`]
/// if both changed a chunk differently since their common ancestor.
pub(crate) fn merge(lake: &Lake, source: At, branch: &str, message: &str) -> Result<Merged> {
    let table = &*lake.table;
    change(lake, "MERGE", |attempt| {
        let theirs = names::kept_version(table, &attempt.head, &source)?;
        let ours = records::version(table, &attempt.head, attempt.head.tip(branch)?)?;
        let all = records::versions(table, &attempt.head)?;
        let bases = merge_bases(&all, &ours.ancestry(&all), &theirs.ancestry(&all));

        if bases == [theirs.id()] {
            return Ok(Step::Skip(Merged::UpToDate(ours)));
        }
        // A fast-forward needs our head among the first parents of theirs. A branch's past follows first parents, so
        // moving to any other descendant would change it.
        if first_parents(&all, theirs.id()).any(|version| version.id() == ours.id()) {
            attempt.head.set_branch(branch, Some(theirs.id()));
            return Ok(Step::Commit(Merged::FastForward(theirs)));
        }

        if let Some(base) = bases.iter().find(|&&base| attempt.head.is_expired(base)) {
            fail!(
                Invalid,
                "{source} and {branch} cannot be merged, because their common ancestor, version {base}, has expired"
            );
        }
        let bases: Vec<&Version> = bases.iter().map(|&base| &all[base.index()]).collect();
        let Some((base, others)) = bases.split_first() else { fail!(Damaged, "two versions have no common ancestor") };
        check_ancestors_agree(table, base, others, &ours, &theirs)?;

        let drafts = changes(table, base, &theirs)?;
        let new = NewVersion { branch, parents: vec![ours.clone(), theirs.clone()], message, bytes_added: 0 };
        let version = attempt.add_version(table, new, &drafts)?;

        let source = Snapshot::of(lake, theirs)?;
        let head = Snapshot::of(lake, ours)?;
        for &base in &bases {
            races::check_merge(&Snapshot::of(lake, base.clone())?, &source, &head)?;
        }
        Ok(Step::Commit(Merged::Joined(version)))
    })
}
