//! Distributed writes: *workers* upload chunks, and one coordinator commits them all as one version.
//!
//! A worker's *receipt* lists its data files and its *drafts*, which are its changes to each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ndlake_array::{Conflict, Error, Fault, Region, Result, fail};
use serde::{Deserialize, Serialize};

use super::transaction::{Prepared, PreparedDraft, Transaction};
use crate::chunk::codec::table::FeatureSet;
use crate::delta::actions::Add;
use crate::delta::features::FORMAT_VERSION;
use crate::delta::live_file::LiveFile;
use crate::delta::mark::Mark;
use crate::history::conflicts::MAX_CONFLICTS;
use crate::history::draft::{Change, Draft};
use crate::history::entry::TensorEntry;
use crate::history::ids::VersionNumber;
use crate::rows::data_file::DataFile;

/// A record of what one worker of a distributed write has uploaded, at a few hundred bytes for each chunk.
///
/// Each worker ends its transaction with [`Transaction::stage`], and sends the receipt to a coordinator. The
/// coordinator gives every receipt to [`Transaction::absorb`], and commits once. Only the same release of ndlake is
/// sure to read a receipt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Receipt {
    format: u32,
    /// Identifies the lake and the history that the worker saw.
    mark: Mark,
    /// The maintenance epoch against which the worker made its deltas. It rises when rows are re-encoded or dropped.
    epoch: u64,
    /// The version from which the worker began.
    base: VersionNumber,
    files: Vec<Arc<Add>>,
    drafts: BTreeMap<String, StagedDraft>,
    /// The version and the name of each tensor whose rows the drafts reuse, and which must not expire before the commit.
    reused: BTreeSet<(VersionNumber, String)>,
    #[serde(default)]
    features: FeatureSet,
}

/// A [`Draft`] with all its changes in memory.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct StagedDraft {
    /// The catalog entry when the draft began; `None` if there was no such tensor.
    before: Option<TensorEntry>,
    /// The new catalog entry; `None` if the tensor is removed.
    after: Option<TensorEntry>,
    /// The touched chunks, by origin.
    changes: Vec<(Vec<u64>, Change)>,
    /// Whether any other writer's change to the tensor conflicts.
    exclusive: bool,
    /// Boxes in which every cell was set, even in chunks that stayed all fill and so are not in `changes`.
    cleared: Vec<Region>,
}

impl StagedDraft {
    fn of(Draft { before, after, changes, exclusive, cleared, .. }: Draft) -> Result<Self> {
        Ok(StagedDraft { before, after, changes: changes.iter().collect::<Result<_>>()?, exclusive, cleared })
    }

    /// Whether the draft is well formed, which one from a corrupt receipt may not be.
    fn is_sound(&self, name: &str) -> bool {
        let is_valid_entry = |entry: &TensorEntry| {
            if entry.name != name {
                return false;
            }
            if entry.is_group() { entry.parsed_attributes().is_ok() } else { entry.spec().is_ok() }
        };
        let rank = self.after.as_ref().map_or(0, |entry| entry.shape.len());
        let is_valid_change = |(origin, change): &(Vec<u64>, Change)| {
            let mut entries = change.before.iter().chain(&change.after);
            origin.len() == rank && entries.all(|entry| entry.origin == *origin && entry.is_sound(rank))
        };
        self.before.iter().chain(&self.after).all(is_valid_entry)
            && self.changes.iter().all(is_valid_change)
            && self.cleared.iter().all(|region| region.origin.len() == rank && region.extent.len() == rank)
    }
}

impl Receipt {
    /// The receipt as JSON.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// Makes the receipt agree with a tensor that has grown to `shape`, as if the worker had resized it so. This lets
    /// each worker grow a tensor only as far as its own cells need.
    pub fn grow(&mut self, name: &str, shape: &[u64]) {
        if let Some(entry) = self.drafts.get_mut(name).and_then(|draft| draft.after.as_mut()) {
            for (own, &len) in entry.shape.iter_mut().zip(shape) {
                *own = len.max(*own);
            }
        }
    }

    /// Reads what [`Receipt::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Receipt> {
        match serde_json::from_slice::<Receipt>(bytes) {
            Ok(receipt) if receipt.format == FORMAT_VERSION => {
                match receipt.drafts.iter().find(|(name, draft)| !draft.is_sound(name)) {
                    Some((name, _)) => fail!(Invalid, "the receipt is corrupt in what it says of {name:?}"),
                    None => Ok(receipt),
                }
            }
            Ok(receipt) => fail!(Unsupported, "the receipt is for format version {}", receipt.format),
            Err(error) => fail!(Invalid, "this is not a receipt: {error}"),
        }
    }
}

impl Transaction {
    /// Ends the transaction by uploading its cells without committing them. Another transaction, usually in another
    /// process, can [`absorb`](Transaction::absorb) the receipt and commit. If none does, vacuum deletes the files
    /// after its grace period.
    pub fn stage(mut self) -> Result<Receipt> {
        self.check_intact()?;
        if self.key.is_some() {
            fail!(Invalid, "a receipt has no idempotency key; give the key to the transaction that absorbs it");
        }
        self.packer.seal_and_wait()?;

        let base = self.drafts.keys().map(|name| self.began_from(name)).min().unwrap_or(self.base_number());
        let mut drafts = BTreeMap::new();
        for (name, draft) in std::mem::take(&mut self.drafts) {
            let mut staged = StagedDraft::of(draft)?;
            if let Some(prepared) = self.prepared.drafts.get(&name) {
                staged.changes.retain(|(origin, change)| prepared.changes.get(origin) != Some(change));
                staged.cleared = staged.cleared.into_iter().skip(prepared.cleared).collect();
            }
            drafts.insert(name, staged);
        }
        self.packer.release();
        let own_files = self.packer.files.iter().filter(|file| !self.prepared.files.contains(&*file.path));
        let files = own_files.map(|file| file.add.clone()).collect();
        Ok(Receipt {
            format: FORMAT_VERSION,
            mark: Mark::of(&self.lake.table),
            epoch: self.epoch,
            base,
            files,
            drafts,
            reused: self.reused,
            features: self.packer.features.clone(),
        })
    }

    /// A receipt that holds only a tensor's description, with the changes so far. A worker that begins from the same
    /// version and absorbs it can write chunks of that tensor, even though it is not committed yet.
    ///
    /// Returns `None` if this transaction has already written chunks of the tensor, or if the cells decide where its
    /// chunks end, as they do for text and for the CSF layout.
    pub fn share(&self, name: &str) -> Result<Option<Receipt>> {
        let spec = self.spec(name)?;
        let draft = self.drafts.get(name);
        if spec.dtype.is_text()
            || spec.layout.chunks().is_none()
            || draft.is_some_and(|draft| !draft.changes.is_empty())
        {
            return Ok(None);
        }

        let mut drafts = BTreeMap::new();
        if let Some(draft) = draft {
            drafts.insert(name.to_owned(), StagedDraft::of(Draft { cleared: Vec::new(), ..draft.clone() })?);
        }
        Ok(Some(Receipt {
            format: FORMAT_VERSION,
            mark: Mark::of(&self.lake.table),
            epoch: self.epoch,
            base: self.began_from(name),
            files: Vec::new(),
            drafts,
            reused: BTreeSet::new(),
            features: FeatureSet::new(),
        }))
    }

    /// Begins from the changes in `prepared`, a receipt on which the coordinator and all workers of a write build.
    ///
    /// Unlike [`Transaction::absorb`], this lets one worker write a chunk of `prepared` again. A worker's own receipt
    /// then has only what the worker has changed.
    pub fn build_on(&mut self, prepared: Receipt) -> Result<()> {
        let of_draft = |(name, draft): (&String, &StagedDraft)| {
            let changes = draft.changes.iter().cloned().collect();
            (name.clone(), PreparedDraft { changes, cleared: draft.cleared.len() })
        };
        let drafts = prepared.drafts.iter().map(of_draft).collect();
        self.absorb(prepared)?;
        let files = self.packer.files.iter().map(|file| file.path.to_string()).collect();
        self.prepared = Prepared { files, drafts };
        Ok(())
    }

    /// Adds the changes in a worker's receipt to this transaction.
    ///
    /// Several receipts may change one tensor if they change different chunks of it and agree on its description, as
    /// they do when each worker makes the same `create` or `resize` call first. Otherwise this fails with
    /// [`Error::Conflict`], and the transaction can no longer commit.
    pub fn absorb(&mut self, receipt: Receipt) -> Result<()> {
        self.check_owner()?;
        if !self.marks.contains(&receipt.mark) {
            if !receipt.mark.is_in(&self.lake.table)? {
                fail!(Invalid, "the receipt belongs to another lake, or to versions that a backup has replaced");
            }
            self.marks.push(receipt.mark.clone());
        }

        let files: Vec<Arc<LiveFile>> = receipt.files.into_iter().map(LiveFile::from_add).collect::<Result<_>>()?;
        if files.iter().any(|file| self.packer.files.iter().any(|known| known.path == file.path)) {
            fail!(Invalid, "the same receipt was given twice");
        }
        // Before its first commit a lake has no id, so the receipt is taken to be this lake's if its files are here.
        if receipt.mark.table.is_none() {
            DataFile::open_each(&self.lake.table, &files.iter().collect::<Vec<_>>(), |_, file| match file {
                Err(error) if error.is(Fault::NotFound) => {
                    fail!(Invalid, "the receipt belongs to another lake, or has been vacuumed: {error}")
                }
                file => file.map(drop),
            })?;
        }

        let mut conflicts = Vec::new();
        for (name, theirs) in receipt.drafts {
            let is_shared = self.drafts.contains_key(&name);
            let base = if is_shared { receipt.base.min(self.began_from(&name)) } else { receipt.base };
            self.absorbed_bases.insert(name.clone(), base);
            self.absorb_draft(&name, theirs, &mut conflicts).map_err(|error| self.broken.insert(error).clone())?;
        }

        self.packer.files.extend(files);
        self.packer.features.extend(receipt.features);
        self.reused.extend(receipt.reused);
        self.epoch = self.epoch.min(receipt.epoch);
        if conflicts.is_empty() { Ok(()) } else { Err(self.broken.insert(Error::Conflict(conflicts)).clone()) }
    }

    /// Merges a worker's draft into ours, and adds to `conflicts` where the two disagree.
    fn absorb_draft(&mut self, name: &str, theirs: StagedDraft, conflicts: &mut Vec<Conflict>) -> Result<()> {
        let is_shared = self.drafts.contains_key(name);
        let ours = self
            .drafts
            .entry(name.to_owned())
            .or_insert_with(|| Draft { after: theirs.after.clone(), ..Draft::new(theirs.before.clone(), &self.space) });
        if (&ours.before, &ours.after) != (&theirs.before, &theirs.after) {
            let reason = "workers began from different states of it, or describe it differently";
            conflicts.push(Conflict::new(name, None, reason));
            return Ok(());
        }

        ours.exclusive |= theirs.exclusive;
        let prepared = self.prepared.drafts.entry(name.to_owned()).or_default();
        let of_workers = || ours.cleared.iter().skip(prepared.cleared);
        let shared = theirs.cleared.iter().find(|region| of_workers().any(|own| own.overlaps(region)));
        if let Some(region) = shared {
            conflicts.push(Conflict::new(name, Some(region.clone()), "two workers wrote this region"));
        }
        ours.cleared.extend(theirs.cleared);

        self.changes_in_memory += theirs.changes.len();
        let others = ours.changes.get_many(&theirs.changes.iter().map(|(origin, _)| origin).collect::<Vec<_>>())?;
        for ((origin, change), other) in theirs.changes.into_iter().zip(others) {
            if let Some(other) = other
                && prepared.changes.remove(&origin).is_none()
                && conflicts.len() < MAX_CONFLICTS
            {
                let entry = change.after.as_ref().or(other.after.as_ref()).or(other.before.as_ref());
                conflicts.push(Conflict::new(name, entry.map(|entry| entry.region()), "two workers wrote this chunk"));
            }
            ours.changes.insert(origin, change)?;
        }
        if is_shared {
            conflicts.extend(ours.overlaps(name, &*self.lake.table)?);
        }
        self.keep_to_budget()
    }
}
