//! Staged writes: workers upload chunks, and one coordinator commits them all as one version.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Transaction;
use crate::history::ChunkEntry;
use crate::history::conflicts::conflict;
use crate::history::draft::Draft;
use crate::storage::data_file::DataFile;
use crate::storage::file::LiveFile;
use crate::storage::log::FORMAT_VERSION;
use crate::storage::log::actions::Add;
use crate::{Error, Fault, Result, fail};

/// What a worker has uploaded: a few hundred bytes for each chunk. Only the same release of
/// ndlake is sure to read it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Receipt {
    format: u32,
    /// The Delta table's id; `None` if the lake did not exist yet.
    table: Option<String>,
    epoch: u64,
    files: Vec<Arc<Add>>,
    drafts: BTreeMap<String, Draft>,
    reused: BTreeSet<u64>,
}

impl Receipt {
    /// The receipt as JSON.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// Reads what [`Receipt::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Receipt> {
        match serde_json::from_slice::<Receipt>(bytes) {
            Ok(receipt) if receipt.format == FORMAT_VERSION => Ok(receipt),
            Ok(receipt) => fail!(Unsupported, "the receipt is for format version {}", receipt.format),
            Err(error) => fail!(Invalid, "this is not a receipt: {error}"),
        }
    }
}

impl Transaction {
    fn table_id(&self) -> Option<String> {
        self.state.metadata.as_ref().map(|metadata| metadata.id.clone())
    }

    /// Uploads everything and commits nothing. If the receipt is never committed, vacuum deletes
    /// its files after the grace period.
    pub fn stage(mut self) -> Result<Receipt> {
        self.check_intact()?;
        self.packer.seal_and_wait()?;
        self.packer.release();
        let files = self.packer.files.iter().map(|file| file.add.clone()).collect();
        Ok(Receipt {
            format: FORMAT_VERSION,
            table: self.table_id(),
            epoch: self.epoch,
            files,
            drafts: self.drafts,
            reused: self.reused,
        })
    }

    /// Adds a worker's changes to this transaction.
    ///
    /// Receipts may share a tensor if they change different chunks of it and agree on its
    /// description, as they do when each worker makes the same `create` or `resize` call first.
    pub fn absorb(&mut self, receipt: Receipt) -> Result<()> {
        if receipt.table.is_some() && receipt.table != self.table_id() {
            fail!(Invalid, "the receipt belongs to another lake");
        }
        let files: Vec<Arc<LiveFile>> = receipt.files.into_iter().map(LiveFile::from_add).collect::<Result<_>>()?;
        if files.iter().any(|file| self.packer.files.iter().any(|known| known.path == file.path)) {
            fail!(Invalid, "the same receipt was given twice");
        }
        // Before its first commit a lake has no id, and only the files tell whose the receipt is.
        if receipt.table.is_none() {
            for file in DataFile::open_all(&self.lake.table, &files.iter().collect::<Vec<_>>())? {
                match file {
                    Err(error) if error.is(Fault::NotFound) => {
                        fail!(Invalid, "the receipt belongs to another lake, or has been vacuumed: {error}")
                    }
                    file => drop(file?),
                }
            }
        }
        let mut conflicts = Vec::new();
        for (name, theirs) in receipt.drafts {
            let mine = match self.drafts.entry(name.clone()) {
                Entry::Vacant(vacant) => {
                    vacant.insert(theirs);
                    continue;
                }
                Entry::Occupied(mine) => mine.into_mut(),
            };
            if (&mine.before, &mine.after) != (&theirs.before, &theirs.after) {
                conflicts.push(conflict(
                    &name,
                    None,
                    "workers began from different states of it, or describe it differently",
                ));
                continue;
            }
            mine.exclusive |= theirs.exclusive;
            let shared = theirs.cleared.iter().find(|region| mine.cleared.iter().any(|own| own.overlaps(region)));
            conflicts
                .extend(shared.map(|region| conflict(&name, Some(region.clone()), "two workers wrote this region")));
            mine.cleared.extend(theirs.cleared);
            for (origin, change) in theirs.changes {
                if let Some(other) = mine.changes.insert(origin, change.clone()) {
                    conflicts.push(conflict(
                        &name,
                        change.after.or(other.after).or(other.before).as_deref().map(ChunkEntry::region),
                        "two workers wrote this chunk",
                    ));
                }
            }
            conflicts
                .extend(mine.overlaps(&name, &*self.lake.table).map_err(|error| self.broken.insert(error).clone())?);
        }
        self.has_receipts = true;
        self.packer.files.extend(files);
        self.reused.extend(receipt.reused);
        self.epoch = self.epoch.min(receipt.epoch);
        if conflicts.is_empty() { Ok(()) } else { Err(self.broken.insert(Error::Conflict(conflicts)).clone()) }
    }
}
