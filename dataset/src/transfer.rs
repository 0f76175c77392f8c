//! Copying, renaming and removing variables and whole groups.

use std::collections::BTreeMap;

use ndlake_core::{
    Attributes, Catalog, Glob, Result, Setting, Snapshot, Tensor, Transaction, fail, is_within, overlaid,
};

use crate::cf;
use crate::dimension::Dimension;
use crate::group::Group;
use crate::labels::{Labels, ValueBudget};
use crate::path;
use crate::variable::{Role, Variable};

/// What to copy or rename.
#[derive(Debug, Clone, Copy)]
pub struct Transfer<'a> {
    /// A tensor or a group.
    pub from: &'a str,
    /// The new name.
    pub to: &'a str,
    /// Whether the old names are removed, which makes the copy a rename.
    pub removes: bool,
    /// Whether tensors that exist, and the attributes of groups that exist, may be replaced.
    pub replaces: bool,
}

/// A variable in one state of the lake.
struct VariableIn<'a> {
    catalog: &'a mut dyn Catalog,
    group: &'a Group,
    variable: &'a Variable,
}

/// Refuses a variable that has other labels on an axis than it had before.
fn check_labels(before: VariableIn<'_>, after: VariableIn<'_>, budget: ValueBudget) -> Result<()> {
    for axis in 0..before.variable.dimensions().len() {
        let old = before.group.coordinate_of(before.variable, axis);
        let (Some(old), Some(new)) = (old, after.group.coordinate_of(after.variable, axis)) else { continue };
        if cf::labels_differ(old.spec(), new.spec()).is_some()
            || Labels::held_by(before.catalog, old, budget)?.values
                != Labels::held_by(after.catalog, new, budget)?.values
        {
            fail!(
                Mismatch,
                "{:?} would get other labels from the coordinate {:?} than its cells have; copy it with its own to another group",
                after.variable.name(),
                new.name()
            );
        }
    }
    Ok(())
}

/// Refuses copies that land under other labels, or that change the labels of the variables beside them.
/// `copies` maps the name of each copy to its original.
fn check_copies(tx: &mut Transaction, source: &Snapshot, copies: &BTreeMap<&str, &Tensor>) -> Result<()> {
    let labelled = copies.iter().filter(|(_, tensor)| !tensor.spec().dims.is_empty());
    let now = Group::around(tx, labelled.map(|(name, tensor)| (*name, &tensor.spec().dims[..])))?;
    let budget = ValueBudget::of(tx.lake());
    for variable in now.variables() {
        let is_copied = |axis: &Dimension| axis.coordinate().map(|name| copies.contains_key(name));
        let original = copies.get(variable.name());
        // The labels are unchanged if the variable and its coordinates were all copied, or if none of them was.
        if variable.dimensions().iter().filter_map(is_copied).all(|is_copied| is_copied == original.is_some()) {
            continue;
        }

        let earlier = if original.is_some() { Some(source) } else { tx.base() };
        let Some(mut snapshot) = earlier.cloned() else { continue };
        let name = original.map_or(variable.name(), |tensor| tensor.name());
        let then = Group::named(&snapshot, [name])?;
        let Some(old) = then.get(name).filter(|old| old.spec().dims == variable.spec().dims) else { continue };
        let before = VariableIn { catalog: &mut snapshot, group: &then, variable: old };
        check_labels(before, VariableIn { catalog: tx, group: &now, variable }, budget)?;
    }
    Ok(())
}

/// Gives the copy of a group the coordinates that the group had from further up, where the copy would have none.
fn bring_inherited(tx: &mut Transaction, source: &Snapshot, from: &str, to: &str) -> Result<()> {
    let group = Group::open(source, from)?;
    let outside = group.variables().filter(|variable| !is_within(variable.name(), from));
    for coordinate in outside.filter(|variable| variable.role() == Role::Coordinate) {
        let dim = coordinate.dimensions()[0].name();
        if Dimension::find(tx, to, dim)?.coordinate().is_some() {
            continue;
        }
        let bounds = group.describing([coordinate]).into_iter().map(|other| (other, other.short_name()));
        for (variable, own) in bounds.chain([(coordinate, dim)]) {
            let name = path::join(to, own);
            if tx.find(&name)?.is_none() {
                tx.copy_from(&source.tensor(variable.name())?, &name)?;
            }
        }
    }
    Ok(())
}

/// A group that is copied or renamed.
struct MovedGroup {
    from: String,
    to: String,
    attributes: Attributes,
}

/// Gives a group's attributes to its copy. Unless `replaces`, they are added to the stored ones, and must agree.
fn copy_attributes(tx: &mut Transaction, moved: MovedGroup, replaces: bool) -> Result<()> {
    let MovedGroup { to: group, attributes, .. } = moved;
    let stored = if replaces { Attributes::new() } else { tx.group_attributes(&group)? };
    let differs = |key: &&String| stored.get(*key).is_some_and(|value| *value != attributes[*key]);
    if let Some(key) = attributes.keys().find(differs) {
        fail!(needs Setting::Replace, "the group {group:?} has another {key:?}; ask to replace its attributes");
    }
    tx.set_group_attributes_and_notes(&group, &overlaid(stored, attributes))
}

/// Copies or renames a tensor, or a group with all that is below it, as `source` has it.
pub fn transfer(tx: &mut Transaction, source: &Snapshot, request: Transfer<'_>) -> Result<()> {
    let from = request.from.trim_end_matches('/');
    let to = request.to.trim_end_matches('/');
    let moved = |name: &str| {
        name.strip_prefix(from)
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
            .map(|rest| format!("{to}{rest}"))
    };
    let tensors: Vec<_> = source
        .find_tensor(from)?
        .into_iter()
        .chain(source.tensors_of(from)?)
        .filter_map(|tensor| Some((moved(tensor.name())?, tensor)))
        .collect();
    let groups: Vec<_> = source
        .groups_within(from)?
        .into_iter()
        .filter_map(|(group, attributes)| Some(MovedGroup { to: moved(&group)?, from: group, attributes }))
        .collect();
    if tensors.is_empty() {
        // Fails with the usual error for an unknown name.
        source.tensor(from)?;
    }

    tx.as_one(|tx| {
        if request.removes {
            for (_, tensor) in &tensors {
                tx.remove(tensor.name())?;
            }
            for group in &groups {
                tx.set_group_attributes_and_notes(&group.from, &Attributes::new())?;
            }
        }
        for (name, tensor) in &tensors {
            if !request.replaces && tx.find(name)?.is_some() {
                fail!(needs Setting::Replace, "{name:?} exists; remove it, or ask to replace it");
            }
            tx.copy_from(tensor, name)?;
            if request.removes {
                tx.set_derived(name, tensor.spec().derived.clone())?;
            }
        }
        if source.find(from)?.is_none() {
            bring_inherited(tx, source, from, to)?;
        }
        check_copies(tx, source, &tensors.iter().map(|(name, tensor)| (&name[..], tensor)).collect())?;
        for group in groups {
            copy_attributes(tx, group, request.replaces)?;
        }
        Ok(())
    })
}

/// Removes a tensor, and those of its coordinates in the same group that label no other variable.
pub fn remove_with_coordinates(tx: &mut Transaction, name: &str) -> Result<()> {
    let dims = tx.spec(name)?.dims;
    let home = ndlake_core::split_name(name).0;
    let mut dimensions = dims.iter().map(|dim| Dimension::find(tx, home, dim)).collect::<Result<Vec<_>>>()?;
    dimensions.retain(|dimension| {
        dimension.coordinate().is_some_and(|coordinate| coordinate != name) && dimension.home() == Some(home)
    });
    tx.remove(name)?;
    if dimensions.is_empty() {
        return Ok(());
    }

    let group = Group::open(tx, home)?;
    for dimension in &dimensions {
        let mut members = group.members(dimension);
        if let (Some(coordinate), None) = (members.next(), members.next())
            && tx.find(coordinate.name())?.is_some()
        {
            tx.remove(coordinate.name())?;
        }
    }
    Ok(())
}

/// Removes a tensor as [`remove_with_coordinates`] does, or else a group. A group that has groups inside it is refused,
/// with this `advice`.
pub fn remove_table(tx: &mut Transaction, name: &str, advice: &str) -> Result<()> {
    if tx.find(name)?.is_some() {
        return remove_with_coordinates(tx, name);
    }
    let inside = tx.tensors_within(name)?;
    if let Some(deeper) = inside.iter().map(|(inner, _)| ndlake_core::split_name(inner).0).find(|&group| group != name)
    {
        fail!(Query, "the group {name:?} also has the group {deeper:?}; {advice}");
    }
    if inside.is_empty() { Ok(()) } else { remove_matching(tx, &format!("{name}/")) }
}

/// Removes a tensor, a group with all that is below it, or the tensors that match a pattern.
pub fn remove_matching(tx: &mut Transaction, name: &str) -> Result<()> {
    // The name of a tensor or of a group is never read as a pattern.
    if tx.find(name)?.is_some() {
        return tx.remove(name);
    }
    let inside = format!("{}/", name.trim_end_matches('/'));
    let mut found = tx.names_within(name)?;
    found.retain(|other| other.starts_with(&inside));
    if found.is_empty() && !name.ends_with('/') {
        let glob = Glob::new(name)?;
        found.extend(tx.names_within(glob.group())?.into_iter().filter(|other| glob.matches(other)));
    }
    if found.is_empty() {
        // Fails with the usual error for an unknown name.
        tx.spec(name)?;
    }

    tx.as_one(|tx| {
        for name in &found {
            tx.remove(name)?;
        }
        for group in tx.group_names_within(name)?.iter().filter(|group| format!("{group}/").starts_with(&inside)) {
            tx.set_group_attributes_and_notes(group, &Attributes::new())?;
        }
        Ok(())
    })
}
