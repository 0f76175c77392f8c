//! Finds the versions that changed a tensor or a group.
//!
//! The line to a version is that version and its ancestors by first parents. A kept version is one that has not
//! expired. Each is compared with the kept one before it on the line.

use ndlake_array::Result;

use super::snapshot::Snapshot;
use super::tensor::Tensor;
use crate::handle::Lake;
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
use crate::history::version::{At, Version};
use crate::metadata::{ancestry, names};

/// Gives `visit` each of the versions `line`, which are newest first, and whether it changed the tensor or the group
/// `name`. It stops when `visit` returns false.
pub(crate) fn walk_changes(
    lake: &Lake,
    head: &Commit,
    line: impl Iterator<Item = VersionNumber>,
    name: &str,
    mut visit: impl FnMut(&Snapshot, bool) -> Result<bool>,
) -> Result<()> {
    let mut snapshots = ancestry::in_turn(&lake.table, head, line).map(|version| Snapshot::of(lake, version?));
    let mut next = snapshots.next().transpose()?;
    while let Some(newer) = next {
        next = snapshots.next().transpose()?;
        let has_changed = match &next {
            Some(older) => older.differs_in(&newer, name)?,
            None => newer.has(name)?,
        };
        if !visit(&newer, has_changed)? {
            break;
        }
    }
    Ok(())
}

/// [`walk_changes`] along the line to `at`, for the versions in which `name` is kept. Returns the number of `at`.
fn walk_kept(
    lake: &Lake,
    name: &str,
    at: &At,
    visit: impl FnMut(&Snapshot, bool) -> Result<bool>,
) -> Result<VersionNumber> {
    let table = &*lake.table;
    let (head, tip, expiries) = names::with_names(table, |head| {
        Ok((head.clone(), names::resolve(table, &head, at)?, names::expiries(table, &head)?))
    })?;
    let graph = ancestry::graph(table, &head)?;
    let kept =
        graph.line(tip).filter(|&number| !head.is_expired(number) && !expiries.has(name.trim_matches('/'), number));
    walk_changes(lake, &head, kept, name, visit)?;
    Ok(tip)
}

/// The error for a name that no kept version up to `tip` has.
fn unknown<T>(lake: &Lake, name: &str, tip: VersionNumber) -> Result<T> {
    names::check_tensor_kept(&lake.table, name, tip)?;
    Err(Snapshot::at(lake, &At::Version(tip.into()))?.unknown_tensor(name))
}

/// The kept versions on the line to `at` that created, changed or removed a tensor, oldest first. Each comes with the
/// tensor, or with `None` if it removed it.
pub(crate) fn history(lake: &Lake, name: &str, at: &At) -> Result<Vec<(Version, Option<Tensor>)>> {
    let mut history: Vec<(Version, Option<Tensor>)> = Vec::new();
    let tip = walk_kept(lake, name, at, |snapshot, has_changed| {
        if has_changed {
            history.push((snapshot.version().clone(), snapshot.find_tensor(name)?));
        }
        Ok(true)
    })?;

    // A group may have the tensor's name, and its changes do not count.
    let mut previous = None;
    history.reverse();
    history.retain(|(_, tensor)| {
        let entry = tensor.as_ref().map(|tensor| tensor.entry.clone());
        std::mem::replace(&mut previous, entry.clone()) != entry
    });
    if history.is_empty() { unknown(lake, name, tip) } else { Ok(history) }
}

/// The newest `count` of the kept versions on the line to `at` that changed a tensor, or anything in a group.
pub(crate) fn log_of(lake: &Lake, name: &str, at: &At, count: usize) -> Result<Vec<Version>> {
    let mut found = Vec::new();
    let tip = walk_kept(lake, name, at, |snapshot, has_changed| {
        if has_changed {
            found.push(snapshot.version().clone());
        }
        Ok(found.len() < count.max(1))
    })?;
    if found.is_empty() {
        return unknown(lake, name, tip);
    }
    found.truncate(count);
    Ok(found)
}
