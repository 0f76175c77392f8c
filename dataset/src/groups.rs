//! Groups: the tensors whose names share a prefix, and its attributes.

use ndlake_core::{Attributes, Glob, Result, Snapshot, Transaction, fail, overlaid};

/// The group of a tensor, and its name in there.
pub(crate) fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

/// What to copy or rename.
#[derive(Debug, Clone, Copy)]
pub struct Transfer<'a> {
    /// A tensor or a group.
    pub from: &'a str,
    /// Its new name.
    pub to: &'a str,
    /// Whether the old names go.
    pub removes: bool,
    /// Whether tensors that exist, and the attributes of groups that exist, may be replaced.
    pub replaces: bool,
}

/// Copies or renames a tensor, or a group with all that is below it, as `source` has it.
pub fn transfer(tx: &mut Transaction, source: &Snapshot, request: Transfer<'_>) -> Result<()> {
    let (from, to) = (request.from.trim_end_matches('/'), request.to.trim_end_matches('/'));
    let moved = |name: &str| {
        name.strip_prefix(from)
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
            .map(|rest| format!("{to}{rest}"))
    };
    let tensors: Vec<_> = source
        .tensors_named(|name| moved(name).is_some())?
        .into_iter()
        .filter_map(|tensor| Some((moved(tensor.name())?, tensor)))
        .collect();
    let groups: Vec<_> = source
        .groups()?
        .into_iter()
        .filter_map(|(group, attributes)| Some((moved(&group)?, group, attributes)))
        .collect();
    if tensors.is_empty() {
        source.tensor(from)?;
    }
    tx.as_one(|tx| {
        if request.removes {
            tensors.iter().try_for_each(|(_, tensor)| tx.remove(tensor.name()))?;
            groups.iter().try_for_each(|(_, group, _)| tx.set_group_attributes(group, &Attributes::new()))?;
        }
        for (name, tensor) in &tensors {
            if !request.replaces && tx.find(name)?.is_some() {
                fail!(Invalid, "{name:?} exists; --force replaces it");
            }
            tx.copy_from(tensor, name)?;
        }
        for (group, _, attributes) in groups {
            let stored = if request.replaces { Attributes::new() } else { tx.group_attributes(&group)? };
            let differs = |key: &&String| stored.get(*key).is_some_and(|value| *value != attributes[*key]);
            if let Some(key) = attributes.keys().find(differs) {
                fail!(Invalid, "the group {group:?} has another {key:?}; --force replaces its attributes");
            }
            tx.set_group_attributes(&group, &overlaid(stored, attributes))?;
        }
        Ok(())
    })
}

/// Removes a tensor, a group with all that is below it, or the tensors that match a pattern.
pub fn remove_matching(tx: &mut Transaction, name: &str) -> Result<()> {
    // The name of a tensor or of a group is never read as a pattern.
    if tx.find(name)?.is_some() {
        return tx.remove(name);
    }
    let inside = format!("{}/", name.trim_end_matches('/'));
    let names = tx.names()?;
    let mut found = Vec::from_iter(names.iter().filter(|other| other.starts_with(&inside)));
    if found.is_empty() && !name.ends_with('/') {
        let glob = Glob::new(name)?;
        found.extend(names.iter().filter(|other| glob.matches(other)));
    }
    if found.is_empty() {
        tx.spec(name)?;
    }
    tx.as_one(|tx| {
        found.iter().try_for_each(|name| tx.remove(name))?;
        tx.group_names()?
            .iter()
            .filter(|group| format!("{group}/").starts_with(&inside))
            .try_for_each(|group| tx.set_group_attributes(group, &Attributes::new()))
    })
}
