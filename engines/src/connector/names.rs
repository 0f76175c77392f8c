//! The names of tables. Each tensor is one, and so is each group that directly holds a variable.

use std::collections::BTreeSet;

use ndlake_core::{Catalog, Result, Snapshot, split_name};
use ndlake_dataset::internal::plain_groups;
use serde::Serialize;

/// Whether a table has exactly this name.
pub(super) fn is_table(snapshot: &Snapshot, name: &str) -> Result<bool> {
    let holds_tensor = || Ok(snapshot.tensors_within(name)?.iter().any(|(inner, _)| split_name(inner).0 == name));
    if snapshot.find(name)?.is_some() { Ok(true) } else { holds_tensor() }
}

/// The only one of `names` that differs from `name` at most in letter case.
fn only_alike<'a>(names: impl Iterator<Item = &'a str>, name: &str) -> Option<String> {
    let lower = name.to_lowercase();
    let alike = BTreeSet::from_iter(names.filter(|known| known.to_lowercase() == lower));
    alike.first().filter(|_| alike.len() == 1).map(|&only| only.to_owned())
}

/// The table that has this name, or else the only one that has it in another letter case.
pub(super) fn resolve(snapshot: &Snapshot, name: &str) -> Result<Option<String>> {
    let name = name.trim_matches('/');
    if is_table(snapshot, name)? {
        return Ok(Some(name.to_owned()));
    }
    let tensors = snapshot.names()?;
    Ok(only_alike(tensors.iter().flat_map(|tensor| [tensor, split_name(tensor).0]), name))
}

/// What lies directly in a group.
#[derive(Default, Serialize)]
pub(super) struct Contents {
    tables: BTreeSet<String>,
    groups: BTreeSet<String>,
}

/// The names of the tensors within a group. A group with attributes counts as if it held a tensor that has no name.
fn names_within(snapshot: &Snapshot, group: &str) -> Result<Vec<String>> {
    let mut names = snapshot.names_within(group)?;
    let noted = plain_groups(snapshot, group)?.into_iter().filter(|(name, _)| !name.is_empty());
    names.extend(noted.map(|(name, _)| name + "/"));
    Ok(names)
}

/// The contents of a group, whose name may have another letter case; `None` if there is no such group.
pub(super) fn contents(snapshot: &Snapshot, group: &str) -> Result<Option<Contents>> {
    let group = group.trim_matches('/');
    let mut names = names_within(snapshot, group)?;
    if names.is_empty() {
        names = names_within(snapshot, "")?;
    }
    let groups = || names.iter().flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end]));
    let prefix = match only_alike(groups(), group) {
        _ if group.is_empty() => String::new(),
        _ if groups().any(|known| known == group) => format!("{group}/"),
        Some(alike) => alike + "/",
        None => return Ok(None),
    };

    let mut contents = Contents::default();
    for inside in names.iter().filter_map(|name| name.strip_prefix(&prefix)) {
        let parts = Vec::from_iter(inside.split('/'));
        if parts.len() <= 2 && parts.last() != Some(&"") {
            contents.tables.insert(parts[0].to_owned());
        }
        if parts.len() > 1 {
            contents.groups.insert(parts[0].to_owned());
        }
    }
    Ok(Some(contents))
}
