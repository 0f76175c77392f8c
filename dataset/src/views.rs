//! Stored SQL views. A view is an otherwise empty group with its statement in an attribute, so views are versioned,
//! merged, renamed and restored as any group is.

use ndlake_core::{Attributes, Result, Snapshot, Transaction};

const VIEW_NOTE: &str = "_ndlake:view";

/// The `CREATE VIEW` statement, if these are the attributes of a view.
pub fn view_in(attributes: &Attributes) -> Option<&str> {
    attributes.get(VIEW_NOTE)?.as_str()
}

/// The name and the statement of each view, sorted by name.
pub fn views(snapshot: &Snapshot) -> Result<Vec<(String, String)>> {
    let groups = snapshot.groups()?.into_iter();
    Ok(groups.filter_map(|(name, attributes)| Some((name, view_in(&attributes)?.to_owned()))).collect())
}

/// [`Snapshot::groups_within`] without the views.
pub fn plain_groups(snapshot: &Snapshot, group: &str) -> Result<Vec<(String, Attributes)>> {
    Ok(snapshot.groups_within(group)?.into_iter().filter(|(_, attributes)| view_in(attributes).is_none()).collect())
}

/// Stores a view, or with `None` removes it.
pub fn set_view(tx: &mut Transaction, name: &str, statement: Option<&str>) -> Result<()> {
    let mut attributes = tx.group_attributes(name)?;
    match statement {
        Some(statement) => attributes.insert(VIEW_NOTE.to_owned(), statement.into()),
        None => attributes.remove(VIEW_NOTE),
    };
    tx.set_group_attributes_and_notes(name, &attributes)
}
