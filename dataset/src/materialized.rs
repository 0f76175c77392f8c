//! Materialized views as a lake lists them: which tensors make one view, and whether it is stale.
//!
//! A view is one tensor, or the variables of one group. Each of them has the whole record of the view's last refresh.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Derivation, Derived, Result, Snapshot, Transaction, split_name};

use crate::group::Group;

/// A stored result of a query, which a refresh brings up to date.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MaterializedView {
    /// The name of its tensor, or of its group.
    pub name: String,
    /// The tensors that hold its values.
    pub variables: Vec<String>,
    /// Its query, and what its last refresh read.
    pub derivation: Derivation,
    /// Whether something that it reads has changed since the last refresh, or is itself stale.
    pub is_stale: bool,
}

impl MaterializedView {
    /// The statement that creates the view.
    pub fn statement(&self) -> String {
        format!("CREATE MATERIALIZED VIEW \"{}\" {}", self.name.replace('"', "\"\""), self.derivation.definition)
    }

    /// The version whose data the view reflects.
    pub fn source_version(&self) -> u64 {
        self.derivation.sources.version
    }

    /// Whether the last refresh read a variable of `other`.
    pub fn reads(&self, other: &MaterializedView) -> bool {
        other.variables.iter().any(|name| self.derivation.sources.names.binary_search(name).is_ok())
    }

    fn has_changed_sources(&self, snapshot: &Snapshot) -> Result<bool> {
        let Derivation { sources, patterns, result, is_steady, .. } = &self.derivation;
        if !snapshot.matches(sources)? || !is_steady && result.version != snapshot.version().number {
            return Ok(true);
        }
        for (pattern, digest) in patterns {
            if snapshot.digest_of_matches(pattern)? != *digest {
                return Ok(true);
            }
        }
        // A part of the view may have been removed.
        for name in &result.names {
            if snapshot.find_tensor(name)?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The views that these tensors make, none of them marked as stale.
fn gathered(tensors: impl IntoIterator<Item = (String, Derived)>) -> Vec<MaterializedView> {
    let mut views = BTreeMap::<String, MaterializedView>::new();
    for (tensor, derived) in tensors {
        let Derived::Variable(derivation) = derived else { continue };
        let name = if derivation.is_group { split_name(&tensor).0 } else { &tensor }.to_owned();
        let view =
            MaterializedView { name: name.clone(), variables: Vec::new(), derivation: *derivation, is_stale: false };
        views.entry(name).or_insert(view).variables.push(tensor);
    }
    views.into_values().collect()
}

/// The materialized views of a version, sorted by name. It reads the catalog, and no cell.
pub fn materialized_views(snapshot: &Snapshot) -> Result<Vec<MaterializedView>> {
    let mut views = gathered(snapshot.derived_within("")?);
    let mut newly_stale = Vec::new();
    for (index, view) in views.iter().enumerate() {
        if view.has_changed_sources(snapshot)? {
            newly_stale.push(index);
        }
    }

    while let Some(index) = newly_stale.pop() {
        views[index].is_stale = true;
        newly_stale
            .extend((0..views.len()).filter(|&other| !views[other].is_stale && views[other].reads(&views[index])));
    }
    Ok(views)
}

/// The materialized view of this name, without saying whether it is stale.
pub fn view_named(snapshot: &Snapshot, name: &str) -> Result<Option<MaterializedView>> {
    let tensors = match snapshot.find_tensor(name)? {
        Some(tensor) => Vec::from_iter(tensor.spec().derived.clone().map(|derived| (name.to_owned(), derived))),
        None => snapshot.derived_within(name)?,
    };
    Ok(gathered(tensors).into_iter().find(|view| view.name == name))
}

/// Removes the variables of a view, and the coordinates that refreshes have made for them alone.
pub fn remove_view(tx: &mut Transaction, variables: &[String]) -> Result<()> {
    for name in variables {
        tx.remove(name)?;
    }

    for home in BTreeSet::from_iter(variables.iter().map(|name| split_name(name).0)) {
        let group = Group::open(tx, home)?;
        let (coordinates, others): (Vec<_>, Vec<_>) =
            group.variables().partition(|variable| variable.spec.derived == Some(Derived::Coordinate));
        let needed = BTreeSet::from_iter(group.describing(others).into_iter().map(|variable| &variable.name));
        for unused in coordinates.iter().filter(|own| own.group() == home && !needed.contains(&own.name)) {
            tx.remove(&unused.name)?;
        }
    }
    Ok(())
}
