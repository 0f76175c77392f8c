//! Taking a [`CatalogStamp`] of some entries of a catalog, and finding a version that has their state again.

use ndlake_array::{Error, Result};

use super::snapshot::Snapshot;
use crate::chunk::derived::{CatalogStamp, Derived};
use crate::history::entry::TensorEntry;
use crate::history::name::{Glob, group_prefix};
use crate::history::version::At;
use crate::metadata::{names, records};

/// How many of the kept versions from a stamp's own on are tried.
const CANDIDATES: usize = 16;

/// A hash of some entries, each of which may be absent. It ignores their records as derived tensors.
pub(crate) fn digest(entries: impl IntoIterator<Item = Option<TensorEntry>>) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for entry in entries {
        let plain = entry.map(|entry| entry.with_derived(None)).transpose()?;
        serde_json::to_writer(&mut hasher, &plain).map_err(Error::invalid)?;
    }
    Ok(hasher.finalize().to_hex()[..32].to_owned())
}

impl Snapshot {
    pub(crate) fn digest_of(&self, names: &[String]) -> Result<String> {
        digest(names.iter().map(|name| self.entry(name)).collect::<Result<Vec<_>>>()?)
    }

    /// The tensors that belong to materialized views, at any depth in a group and sorted by name.
    pub fn derived_within(&self, group: &str) -> Result<Vec<(String, Derived)>> {
        let entries = self.entries(&group_prefix(group))?.into_iter();
        entries.filter_map(|entry| Some(entry.derived().transpose()?.map(|derived| (entry.name, derived)))).collect()
    }

    /// A hash of the names of the tensors that match a pattern, without those of materialized views.
    pub fn digest_of_matches(&self, pattern: &str) -> Result<String> {
        let glob = Glob::new(pattern)?;
        let mut hasher = blake3::Hasher::new();
        for entry in self.entries(glob.prefix())? {
            if !entry.is_group() && glob.matches(&entry.name) && entry.derived()?.is_none() {
                hasher.update(entry.name.as_bytes()).update(b"\n");
            }
        }
        Ok(hasher.finalize().to_hex()[..32].to_owned())
    }

    /// Whether this version has the state that `stamp` identifies.
    pub fn matches(&self, stamp: &CatalogStamp) -> Result<bool> {
        Ok(self.digest_of(&stamp.names)? == stamp.digest)
    }

    /// A version in which the state of `stamp` can still be read: this one, the stamp's own, or one soon after that.
    pub fn find_stamped(&self, stamp: &CatalogStamp) -> Result<Option<Snapshot>> {
        if self.matches(stamp)? {
            return Ok(Some(self.clone()));
        }

        let table = &*self.lake().table;
        let (_, head) = records::head(table)?;
        let expiries = names::expiries(table, &head)?;
        for number in head.kept_from(stamp.version).take(CANDIDATES) {
            if stamp.names.iter().any(|name| expiries.has(name, number)) {
                continue;
            }
            let candidate = Snapshot::at(self.lake(), &At::Version(number.into()))?;
            if candidate.matches(stamp)? {
                return Ok(Some(candidate));
            }
        }
        Ok(None)
    }
}
