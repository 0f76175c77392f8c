//! Finds the conflicts that comparing chunks cannot: those where one side's change depends on something that the other
//! side has changed, as a variable depends on its coordinates.
//!
//! A *race* is two lines of work that began from one version. This file lists the edits of each side, and the lake's
//! conventions judge them. An *edit* says how one tensor's description has changed, and whether its cells were written.
//! A *draft* is a transaction's changes to one tensor or, if its name ends in a slash, to a group.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_array::{Error, Region, Result};

use super::transaction::Transaction;
use crate::chunk::spec::TensorSpec;
use crate::conventions::{Catalog, Edit, Race, Side};
use crate::history::draft::Draft;
use crate::history::entry::TensorEntry;
use crate::history::ids::VersionNumber;
use crate::history::name::is_within;
use crate::history::scan;
use crate::history::version::At;
use crate::read::snapshot::Snapshot;

/// A lake before its first version.
struct EmptyLake;

impl Catalog for EmptyLake {
    fn find(&self, _: &str) -> Result<Option<TensorSpec>> {
        Ok(None)
    }

    fn tensors_within(&self, _: &str) -> Result<Vec<(String, TensorSpec)>> {
        Ok(Vec::new())
    }

    fn cells(&mut self, name: &str, _: &Region) -> Result<Vec<u8>> {
        Err(Error::unknown_tensor(name, 0))
    }
}

impl Catalog for Transaction {
    fn find(&self, name: &str) -> Result<Option<TensorSpec>> {
        Transaction::find(self, name)
    }

    fn tensors_within(&self, group: &str) -> Result<Vec<(String, TensorSpec)>> {
        self.check_owner()?;
        let committed = self.base.as_ref().map_or(Ok(Vec::new()), |base| base.tensors_within(group))?;
        let mut tensors = BTreeMap::from_iter(committed);
        for (name, draft) in self.drafts.iter().filter(|(name, _)| is_within(name, group) && *name != group) {
            match spec_of(draft.after.as_ref())? {
                Some(spec) => tensors.insert(name.clone(), spec),
                None => tensors.remove(name),
            };
        }
        Ok(tensors.into_iter().collect())
    }

    fn cells(&mut self, name: &str, region: &Region) -> Result<Vec<u8>> {
        self.read(name, region)
    }
}

fn spec_of(entry: Option<&TensorEntry>) -> Result<Option<TensorSpec>> {
    entry.filter(|entry| !entry.is_group()).map(TensorEntry::spec).transpose()
}

fn edit_of_draft(name: &str, draft: &Draft) -> Result<Edit> {
    Ok(Edit {
        name: name.to_owned(),
        before: spec_of(draft.before.as_ref())?,
        after: spec_of(draft.after.as_ref())?,
        wrote_cells: draft.exclusive || !draft.changes.is_empty() || !draft.cleared.is_empty(),
    })
}

/// The edit that leads from one catalog entry to another; `None` if they are equal, or are those of a group.
fn edit_of_entries(before: Option<TensorEntry>, after: Option<TensorEntry>) -> Result<Option<Edit>> {
    let Some(entry) = before.as_ref().or(after.as_ref()).filter(|entry| !entry.is_group() && before != after) else {
        return Ok(None);
    };
    let has_same_cells = matches!((&before, &after), (Some(old), Some(new))
        if old.tensor_id == new.tensor_id && old.map == new.map && old.shape == new.shape && old.offset() == new.offset());
    Ok(Some(Edit {
        name: entry.name.clone(),
        before: spec_of(before.as_ref())?,
        after: spec_of(after.as_ref())?,
        wrote_cells: !has_same_cells,
    }))
}

/// The edits that lead from one version, or from the empty lake, to another.
fn edits_between(from: Option<&Snapshot>, to: &Snapshot) -> Result<Vec<Edit>> {
    let old_catalog = from.map(|from| from.catalog.clone()).unwrap_or_default();
    let mut edits = Vec::new();
    for pair in scan::diff(&old_catalog, &to.catalog, &*to.lake().table) {
        let (before, after) = pair?;
        edits.extend(edit_of_entries(before, after)?);
    }
    Ok(edits)
}

fn undone(edit: Edit) -> Edit {
    Edit { before: edit.after, after: edit.before, ..edit }
}

/// Asks the conventions about our edits and those that led to `head`. Reports at most one conflict for each tensor.
fn check_race(base: &mut dyn Catalog, ours: Side<'_>, head: &Snapshot, their_edits: Vec<Edit>) -> Result<()> {
    if ours.edits.is_empty() || their_edits.is_empty() {
        return Ok(());
    }
    let theirs = Side { catalog: &mut head.clone(), edits: their_edits };
    let ours = Side { catalog: ours.catalog, edits: ours.edits };
    let mut conflicts = head.lake().options().conventions.conflicts(Race { base, sides: [ours, theirs] })?;
    conflicts.sort_by(|a, b| a.tensor.cmp(&b.tensor));
    conflicts.dedup_by(|a, b| a.tensor == b.tensor);
    if conflicts.is_empty() { Ok(()) } else { Err(Error::Conflict(conflicts)) }
}

/// Refuses to merge two versions if the changes of one depend on what the other has changed since `base`. `None` is
/// the empty lake. The tensors that are `settled` are left out.
pub(super) fn check_merge(
    base: Option<&Snapshot>,
    source: Option<&Snapshot>,
    head: &Snapshot,
    settled: &BTreeSet<String>,
) -> Result<()> {
    let catalog_of = |version: Option<&Snapshot>| -> Box<dyn Catalog> {
        version.map_or(Box::new(EmptyLake), |snapshot| Box::new(snapshot.clone()))
    };
    let edits = match source {
        Some(source) => edits_between(base, source)?,
        None => base.map_or(Ok(Vec::new()), |base| edits_between(None, base))?.into_iter().map(undone).collect(),
    };
    let unsettled = |edits: Vec<Edit>| edits.into_iter().filter(|edit| !settled.contains(&edit.name)).collect();
    let merged = Side { catalog: &mut *catalog_of(source), edits: unsettled(edits) };
    check_race(&mut *catalog_of(base), merged, head, unsettled(edits_between(base, head)?))
}

/// Refuses to bring back the tensor or group `name` from `old` if it depends on something outside it that has changed
/// since, or if such a change depends on what the restore would undo.
pub(super) fn check_restore(name: &str, old: &Snapshot, head: &Snapshot) -> Result<()> {
    let (inside, outside): (Vec<_>, Vec<_>) =
        edits_between(Some(old), head)?.into_iter().partition(|edit| is_within(&edit.name, name));
    if outside.is_empty() {
        return Ok(());
    }

    // What comes back must not depend on something outside that has changed since.
    let mut restored = Vec::from_iter(old.find(name)?.map(|spec| (name.to_owned(), spec)));
    restored.extend(old.tensors_within(name)?);
    let created = |(name, spec)| Edit { name, before: None, after: Some(spec), wrote_cells: true };
    let ours = Side { catalog: &mut old.clone(), edits: restored.into_iter().map(created).collect() };
    check_race(&mut old.clone(), ours, head, outside.clone())?;

    // What has been written outside since then must not lose the labels that it has at the head.
    let ours = Side { catalog: &mut old.clone(), edits: inside.into_iter().map(undone).collect() };
    check_race(&mut head.clone(), ours, head, outside)
}

impl Transaction {
    /// The number of the version from which a draft was begun. A draft that came from a worker of a distributed write
    /// may have begun from another version than the transaction.
    pub(super) fn began_from(&self, name: &str) -> VersionNumber {
        self.absorbed_bases.get(name).copied().unwrap_or(self.base_number())
    }

    /// Whether any draft began from another version than `head`.
    pub(super) fn is_overtaken_by(&self, head: VersionNumber) -> bool {
        self.drafts.keys().any(|name| self.began_from(name) != head)
    }

    /// Refuses to commit on top of `head` if the commits that led to it changed something on which this transaction's
    /// changes depend, or the reverse.
    pub(super) fn check_dependencies(&mut self, head: &Snapshot) -> Result<()> {
        let mut by_base = BTreeMap::<VersionNumber, Vec<Edit>>::new();
        for (name, draft) in self.drafts.iter().filter(|(name, _)| !name.ends_with('/')) {
            by_base.entry(self.began_from(name)).or_default().push(edit_of_draft(name, draft)?);
        }
        by_base.remove(&head.version().id());

        for (number, edits) in by_base {
            let conventions = self.lake.options().conventions;
            let stands_alone = |edit: &Edit| {
                edit.before.iter().chain(&edit.after).all(|spec| conventions.stands_alone(&edit.name, spec))
            };
            if edits.iter().all(stands_alone) {
                // These tensors are tied to no others, so only the other side's edits to the same tensors matter. The
                // commit reads those entries anyway.
                let mut their_edits = Vec::new();
                for Edit { name, .. } in &edits {
                    their_edits.extend(edit_of_entries(self.drafts[name].before.clone(), head.entry(name)?)?);
                }
                check_race(&mut EmptyLake, Side { catalog: self, edits }, head, their_edits)?;
                continue;
            }

            let mut base = match number {
                VersionNumber::NONE => None,
                _ if number == self.base_number() => self.base.clone(),
                _ => Some(Snapshot::at(&self.lake, &At::Version(number.into()))?),
            };
            let their_edits = edits_between(base.as_ref(), head)?;
            let ours = Side { catalog: self, edits };
            match &mut base {
                Some(base) => check_race(base, ours, head, their_edits)?,
                None => check_race(&mut EmptyLake, ours, head, their_edits)?,
            }
        }
        Ok(())
    }
}
