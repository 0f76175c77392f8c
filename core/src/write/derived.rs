//! How a transaction marks the tensors of materialized views, and how a commit takes their stamps.
//!
//! A refresh cannot know how the catalog will list what the transaction has written, so it leaves *pending* stamps. The
//! commit fills those in.

use ndlake_array::{Conflict, Error, Result};

use super::transaction::Transaction;
use crate::chunk::derived::{CatalogStamp, Derived};
use crate::delta::features::{self, DERIVED_TENSORS};
use crate::delta::table::DeltaTable;
use crate::history::entry::TensorEntry;
use crate::history::tree::Node;
use crate::read::snapshot::Snapshot;
use crate::read::stamps::digest;

/// Fills in the pending stamps of `changed`, the sorted entries in which the new `version` differs from `catalog`.
pub(super) fn take_stamps(
    table: &DeltaTable,
    catalog: &Node<TensorEntry>,
    changed: &mut [(String, Option<TensorEntry>)],
    version: u64,
) -> Result<()> {
    for index in 0..changed.len() {
        let Some(entry) = &changed[index].1 else { continue };
        let Some(Derived::Variable(mut derivation)) = entry.derived()? else { continue };

        let entry_of = |name: &String| match changed.binary_search_by(|(other, _)| other.cmp(name)) {
            Ok(found) => Ok(changed[found].1.clone()),
            Err(_) => catalog.get(table, name),
        };
        for stamp in [&mut derivation.sources, &mut derivation.result] {
            if stamp.is_pending() && !stamp.digest.is_empty() {
                stamp.digest = digest(stamp.names.iter().map(entry_of).collect::<Result<Vec<_>>>()?)?;
            }
            if stamp.is_pending() {
                stamp.version = version;
            }
        }
        changed[index].1 = Some(entry.clone().with_derived(Some(&Derived::Variable(derivation)))?);
    }
    Ok(())
}

impl Transaction {
    /// Whether the lake has ever had a materialized view, or this transaction has made one.
    pub fn may_have_views(&self) -> bool {
        let is_derived = |entry: &TensorEntry| !matches!(entry.derived(), Ok(None));
        features::used(&self.state).contains(DERIVED_TENSORS)
            || self.drafts.values().any(|draft| draft.after.as_ref().is_some_and(is_derived))
    }

    /// A stamp of these tensors and groups with the changes so far.
    pub fn stamp(&self, names: Vec<String>) -> Result<CatalogStamp> {
        match &self.base {
            Some(base) if names.iter().all(|name| !self.drafts.contains_key(name)) => {
                Ok(CatalogStamp { version: base.version().number, digest: base.digest_of(&names)?, names })
            }
            _ => Ok(CatalogStamp::at_commit(names)),
        }
    }

    /// Makes a tensor part of a materialized view, or with `None` an ordinary tensor.
    pub fn set_derived(&mut self, name: &str, derived: Option<Derived>) -> Result<()> {
        if self.spec(name)?.derived == derived {
            return Ok(());
        }
        for views in self.watchers.values_mut() {
            views.remove(name);
        }
        let sources = derived.as_ref().and_then(Derived::derivation).map(|derivation| &derivation.sources);
        for source in sources.filter(|stamp| stamp.is_pending()).into_iter().flat_map(|stamp| &stamp.names) {
            self.watchers.entry(source.clone()).or_default().insert(name.to_owned());
        }

        // The record is no part of any stamp, so it leaves those of other views valid.
        self.unguarded(|tx| tx.change_spec(name, |spec| spec.derived = derived))
    }

    /// Runs `work`, which opens drafts and changes no value.
    pub(super) fn unguarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let watchers = std::mem::take(&mut self.watchers);
        let result = self.deriving(work);
        self.watchers = watchers;
        result
    }

    /// Fails if a commit that this transaction has not seen changed what one of its refreshes has read, along with the
    /// transaction's own changes. The new version would not have the data and its products together.
    pub(super) fn check_watched(&self, head: &Snapshot) -> Result<()> {
        for (source, views) in &self.watchers {
            let before = self.base.as_ref().map_or(Ok(None), |base| base.entry(source))?;
            if let Some(view) = views.first()
                && digest([before])? != digest([head.entry(source)?])?
            {
                let reason = format!("one side refreshed it, and the other changed its source {source:?}");
                return Err(Error::Conflict(vec![Conflict::new(view, None, &reason)]));
            }
        }
        Ok(())
    }
}
