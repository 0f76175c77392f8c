//! Lists the rows that a run of maintenance must look at, and finds out which of them the head of `main` and the
//! *linked* versions use. Those are the versions that get skip links, by default the tagged ones.
//!
//! A wrong answer about the head or a linked version only makes reads slower. What is garbage comes from the census.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_array::Result;

use super::census::Census;
use super::inventory::{ChunkRows, Inventory, Need, Needs, Unopened, no_needs};
use super::ledger::{Kept, data_files, digest};
use super::parts::{Comparison, Part, row_key};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::TensorEntry;
use crate::history::ids::{TensorId, VersionNumber};
use crate::history::version::MAIN;
use crate::history::{scan, tree};
use crate::metadata::records;
use crate::rows::row::time_of_write;
use crate::stream::{counted, filtered};

/// An inventory that has opened no file, with needs for the rows that have become garbage or are used again.
pub(super) fn begin(table: &DeltaTable, state: &LogState, census: &Census) -> Result<Inventory> {
    let mut needs = no_needs(table);
    for (rows, is_garbage) in [(&census.garbage, true), (&census.reused, false)] {
        for item in rows.iter() {
            let (key, slot) = item?;
            needs.insert(key, Need { slot, is_garbage, ..Need::default() })?;
        }
    }
    let unopened = data_files(state).filter_map(|live| {
        Some(Unopened { live: live.clone(), outside_bases: census.ledger.data.get(&digest(live))?.outside_bases })
    });
    Ok(Inventory::new(table, unopened.collect(), needs))
}

/// Fails if a row that the versions have gained since the ledger's time is missing, or one of its bases. `known` has
/// the files that the ledger knew, which were complete.
pub(super) fn check_complete(
    table: &DeltaTable,
    state: &LogState,
    census: &Census,
    known: &BTreeSet<u64>,
) -> Result<()> {
    let mut inventory = begin(table, state, census)?;
    // Only a file with bases elsewhere can lack one.
    let stands_on_others =
        |digest: u64| census.ledger.data.get(&digest).is_some_and(|note| note.outside_bases.is_some());
    inventory.open(
        table,
        |file| (census.is_full || !known.contains(&digest(file))) && stands_on_others(digest(file)),
        true,
    )?;
    inventory.complete(table)?;
    inventory.chunks().try_for_each(|chunk| chunk?.check_complete())
}

/// Adds needs from the versions of a lake.
pub(super) struct Marker<'a> {
    pub table: &'a DeltaTable,
    pub kept: &'a Kept,
    pub census: &'a mut Census,
    /// The linked versions, each with its time in microseconds.
    pub linked: &'a BTreeMap<VersionNumber, i64>,
}

impl Marker<'_> {
    /// Gives each row of the version `own` that `near` lacks the need `mark`.
    fn mark_unshared(
        &mut self,
        own: VersionNumber,
        near: Option<VersionNumber>,
        mark: Need,
        needs: &mut Needs,
    ) -> Result<()> {
        let Marker { table, kept, .. } = *self;
        let catalog = |version| records::version(table, &kept.head, version).map(|version| version.catalog);
        let includes = |name: &str| near.into_iter().chain([own]).all(|version| kept.has(name, version));
        let comparison = Comparison { table, near: near.map(catalog).transpose()?, far: &[], includes: &includes };
        comparison.walk(catalog(own)?, &mut |part, _| {
            let Part::Row(tensor, entry) = part else { return Ok(()) };
            let slot = self.census.specs.add(tensor)?.slot(entry.row_origin());
            needs.insert(row_key(tensor, entry), Need { slot, ..mark })
        })
    }

    /// Marks the rows that have come to the head or left it since the last compaction, and those of newly linked versions.
    pub fn mark_changes(&mut self, inventory: &mut Inventory) -> Result<()> {
        let tip = self.kept.head.tip(MAIN)?;
        let tidied = self.census.ledger.tidied;
        self.mark_unshared(tip, tidied, Need { at_head: true, ..Need::default() }, &mut inventory.needs)?;
        if let Some(tidied) = tidied {
            self.mark_unshared(tidied, Some(tip), Need::default(), &mut inventory.needs)?;
        }

        let mut near = tip;
        for &version in self.linked.keys().rev() {
            if !self.census.ledger.linked.contains_key(&version) {
                self.mark_unshared(
                    version,
                    Some(near),
                    Need { wants_skip_link: true, ..Need::default() },
                    &mut inventory.needs,
                )?;
                near = version;
            }
        }
        Ok(())
    }

    /// Looks up each dirty chunk that has several rows at the head and in linked versions, and marks the rows found.
    pub fn mark_older_rows(&self, inventory: &mut Inventory) -> Result<()> {
        let names = self.names_by_id()?;
        let mut needs = inventory.needs.clone();
        for batch in counted(filtered(inventory.chunks(), |chunk| chunk.is_dirty() && chunk.stored.len() > 1), 1024) {
            let batch = batch?;
            let mut by_version = BTreeMap::from([(self.kept.head.tip(MAIN)?, Vec::from_iter(&batch))]);
            for chunk in &batch {
                for version in self.linked_for(chunk) {
                    by_version.entry(version).or_default().push(chunk);
                }
            }
            for (version, chunks) in by_version {
                self.look_up(version, &chunks, &names, &mut needs)?;
            }
        }
        inventory.needs = needs;
        Ok(())
    }

    /// The linked versions that likely use a row of the chunk: for each row, the first one since it was written.
    fn linked_for(&self, chunk: &ChunkRows) -> BTreeSet<VersionNumber> {
        let first_since = |time: i64| self.linked.iter().rev().take_while(|(_, made)| **made >= time).last();
        chunk
            .used()
            .filter_map(|row| first_since(time_of_write(row.header().write_id)))
            .map(|(&version, _)| version)
            .collect()
    }

    /// For each touched tensor's id, the names that may have it.
    fn names_by_id(&self) -> Result<BTreeMap<TensorId, BTreeSet<String>>> {
        let ledger = &self.census.ledger;
        let mut names = BTreeMap::<TensorId, BTreeSet<String>>::new();
        for (id, name) in ledger.touched.keys() {
            names.entry(*id).or_default().insert(name.clone());
        }
        if names.keys().any(|id| ledger.shared_ids.contains(id)) {
            let tip = records::version(self.table, &self.kept.head, self.kept.head.tip(MAIN)?)?;
            let catalog = tree::load_one::<TensorEntry>(self.table, Some(tip.catalog))?;
            for tensor in
                scan::walk(&catalog, self.table, |_, _| true, |tensor| ledger.shared_ids.contains(&tensor.tensor_id))
            {
                let tensor = tensor?;
                names.entry(tensor.tensor_id).or_default().insert(tensor.name);
            }
        }
        Ok(names)
    }

    /// Marks the rows that `version` has for the sorted `chunks`.
    fn look_up(
        &self,
        version: VersionNumber,
        chunks: &[&ChunkRows],
        names: &BTreeMap<TensorId, BTreeSet<String>>,
        needs: &mut Needs,
    ) -> Result<()> {
        let table = self.table;
        let catalog =
            tree::load_one::<TensorEntry>(table, Some(records::version(table, &self.kept.head, version)?.catalog))?;
        let mark = Need {
            at_head: self.kept.head.branch(MAIN) == Some(version),
            wants_skip_link: self.linked.contains_key(&version),
            ..Need::default()
        };
        for chunks in chunks.chunk_by(|a, b| a.key.0 == b.key.0) {
            let (id, _) = chunks[0].key;
            let kept_names = names.get(&id).into_iter().flatten().filter(|name| self.kept.has(name, version));
            let origins = Vec::from_iter(chunks.iter().map(|chunk| &chunk.key.1));
            for tensor in catalog
                .get_many(table, &Vec::from_iter(kept_names))?
                .iter()
                .flatten()
                .filter(|tensor| tensor.tensor_id == id)
            {
                for (chunk, entry) in chunks.iter().zip(tensor.map.get_many(table, &origins)?) {
                    if let Some(row) = entry.and_then(|entry| chunk.find(entry.row)).map(|row| row.header()) {
                        needs.insert((chunk.key.clone(), row.id()), Need { slot: row.slot, ..mark })?;
                    }
                }
            }
        }
        Ok(())
    }
}
