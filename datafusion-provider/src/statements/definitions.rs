//! `DROP TABLE`, `CREATE VIEW` and `DROP VIEW`.

use std::fmt;

use async_trait::async_trait;
use ndlake_core::{Catalog, Snapshot, Transaction};
use ndlake_dataset::internal::set_view;
use ndlake_dataset::remove_matching;

use super::destination::Destination;
use crate::error::LakeResult;
use crate::exec::Statement;
use crate::views::Views;

/// Whether a tensor or a group of tensors has this name.
pub(crate) fn is_taken(snapshot: &Snapshot, name: &str) -> LakeResult<bool> {
    Ok(snapshot.find(name)?.is_some() || !snapshot.tensors_within(name)?.is_empty())
}

/// Removes a tensor with the coordinates that no other tensor uses, or else a group. A group that has groups inside it
/// is refused, unless `cascades` is set.
pub(super) fn remove_table(tx: &mut Transaction, name: &str, cascades: bool) -> LakeResult<()> {
    if cascades && tx.find(name)?.is_none() && !tx.tensors_within(name)?.is_empty() {
        return remove_matching(tx, &format!("{name}/"));
    }
    ndlake_dataset::internal::remove_table(tx, name, "DROP TABLE ... CASCADE removes both")
}

pub(crate) struct DropTable {
    pub destination: Destination,
    pub name: String,
    pub cascades: bool,
}

impl fmt::Display for DropTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DROP TABLE {}", self.name)
    }
}

#[async_trait]
impl Statement for DropTable {
    async fn run(&self) -> LakeResult<Option<u64>> {
        let name = self.name.clone();
        let cascades = self.cascades;
        self.destination.change(self.to_string(), move |tx| remove_table(tx, &name, cascades)).await.map(|()| None)
    }
}

/// Where a view's statement is kept.
pub(crate) enum ViewHome {
    Lake(Destination),
    Temporary(Views),
}

/// `CREATE VIEW` or `DROP VIEW`.
pub(crate) struct SetView {
    pub home: ViewHome,
    pub name: String,
    /// The whole text of `CREATE VIEW`; `None` drops the view.
    pub statement: Option<String>,
}

impl fmt::Display for SetView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} VIEW {}", if self.statement.is_some() { "CREATE" } else { "DROP" }, self.name)
    }
}

#[async_trait]
impl Statement for SetView {
    async fn run(&self) -> LakeResult<Option<u64>> {
        let name = self.name.clone();
        match (&self.home, self.statement.clone()) {
            (ViewHome::Temporary(views), Some(statement)) => {
                views.0.lock().insert(name, statement);
            }
            (ViewHome::Temporary(views), None) => {
                views.0.lock().remove(&name);
            }
            (ViewHome::Lake(destination), statement) => {
                destination.change(self.to_string(), move |tx| set_view(tx, &name, statement.as_deref())).await?
            }
        }
        Ok(None)
    }
}
