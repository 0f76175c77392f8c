//! Versions made of other versions: merges and restores. Neither reads or writes a cell.

use std::collections::BTreeMap;

use super::commit::NewVersion;
use crate::history::conflicts::conflict;
use crate::history::draft::Draft;
use crate::history::tree::{self, Difference};
use crate::history::{TensorEntry, first_parents, merge_bases};
use crate::storage::commit::Step;
use crate::storage::table::Table;
use crate::{At, Error, Lake, Result, Version, fail};

const UNCLEAR: &str =
    "the branches differ in it, and so do their common ancestors; copy it from one branch to the other first";

/// What a merge did, with the branch's head afterwards.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Merged {
    /// The branch had everything already.
    UpToDate(Version),
    /// The branch had no changes of its own, and moved.
    FastForward(Version),
    /// A new version joins the two.
    Joined(Version),
}

impl Merged {
    /// The branch's head after the merge.
    pub fn version(&self) -> &Version {
        let (Merged::UpToDate(version) | Merged::FastForward(version) | Merged::Joined(version)) = self;
        version
    }
}

impl Table {
    /// The chunks and descriptions that differ between two versions.
    fn changes(&self, from: &Version, to: &Version) -> Result<BTreeMap<String, Draft>> {
        let mut drafts = self.drafts(from, to, |(before, after)| Draft::between(before, after, self))?;
        drafts.retain(|_, draft| draft.is_real());
        Ok(drafts)
    }

    /// A draft for each catalog entry that differs between two versions.
    fn drafts(
        &self,
        from: &Version,
        to: &Version,
        draft: impl Fn(Difference<TensorEntry>) -> Result<Draft>,
    ) -> Result<BTreeMap<String, Draft>> {
        let roots = tree::load::<TensorEntry>(self, &[from.catalog, to.catalog])?;
        let name = |(old, new): &Difference<TensorEntry>| {
            old.as_ref().or(new.as_ref()).map(|entry| entry.name.clone()).unwrap_or_default()
        };
        roots[0].diff(&roots[1], self)?.into_iter().map(|pair| Ok((name(&pair), draft(pair)?))).collect()
    }
}

impl Lake {
    /// Makes a new version on `branch` in which everything is as it was at `at`.
    pub fn restore(&self, at: impl Into<At>, branch: &str, message: &str) -> Result<Version> {
        let (table, at) = (&*self.table, at.into());
        self.change("RESTORE", |attempt| {
            let (old, tip) =
                (table.kept_version(&attempt.head, &at)?, table.version(&attempt.head, attempt.head.tip(branch)?)?);
            let drafts = table
                .drafts(&tip, &old, |(before, after)| Ok(Draft { after, exclusive: true, ..Draft::new(before) }))?;
            attempt
                .add_version(table, NewVersion { branch, parents: vec![tip], message, bytes_added: 0 }, &drafts)
                .map(Step::Commit)
        })
    }

    /// Brings the changes of `source` into `branch`. It fails with [`Error::Conflict`]
    /// if both changed a chunk differently since their common ancestor.
    pub fn merge(&self, source: impl Into<At>, branch: &str, message: &str) -> Result<Merged> {
        let (table, source) = (&*self.table, source.into());
        self.change("MERGE", |attempt| {
            let (theirs, ours) =
                (table.kept_version(&attempt.head, &source)?, table.version(&attempt.head, attempt.head.tip(branch)?)?);
            let all = table.versions(&attempt.head)?;
            let bases = merge_bases(&all, &ours.ancestry(&all), &theirs.ancestry(&all));
            if bases == [theirs.number] {
                return Ok(Step::Skip(Merged::UpToDate(ours)));
            }
            // Moving to a version that has this branch as a second parent would change the branch's past.
            if first_parents(&all, theirs.number).any(|version| version.number == ours.number) {
                attempt.head.set_branch(branch, Some(theirs.number));
                return Ok(Step::Commit(Merged::FastForward(theirs)));
            }
            if let Some(base) = bases.iter().find(|&&base| attempt.head.is_expired(base)) {
                fail!(
                    Invalid,
                    "{source} and {branch} cannot be merged, because their common ancestor, version {base}, has expired"
                );
            }
            let bases: Vec<&Version> = bases.iter().map(|&base| &all[base as usize - 1]).collect();
            let Some((base, others)) = bases.split_first() else {
                fail!(Damaged, "two versions have no common ancestor")
            };
            // Where common ancestors disagree, nothing tells which side made the change.
            for other in others {
                let (unsettled, differing) = (table.changes(base, other)?, table.changes(&ours, &theirs)?);
                let unclear = unsettled.keys().filter(|name| differing.contains_key(*name));

                let conflicts: Vec<_> = unclear.map(|name| conflict(name, None, UNCLEAR)).collect();
                if !conflicts.is_empty() {
                    return Err(Error::Conflict(conflicts));
                }
            }
            let drafts = table.changes(base, &theirs)?;
            let new = NewVersion { branch, parents: vec![ours, theirs], message, bytes_added: 0 };
            attempt.add_version(table, new, &drafts).map(|version| Step::Commit(Merged::Joined(version)))
        })
    }
}
