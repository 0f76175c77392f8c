//! The commit stage: a transaction's changes become a version on top of whatever the branch's head is by now.
//!
//! A *draft* holds the changes to one tensor. An *attempt* is one try at adding an entry to the log: if another writer
//! gets there first, a new attempt builds on that writer's state. A *receipt* carries the drafts and files of a worker
//! in another process into the transaction that commits them.

use std::collections::BTreeMap;

use chrono::{SubsecRound, TimeDelta, Utc};
use ndlake_array::{Error, Result, fail};

use super::derived::take_stamps;
use super::transaction::Transaction;
use crate::delta::features;
use crate::delta::table::DeltaTable;
use crate::history::draft::Draft;
use crate::history::entry::TensorEntry;
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
use crate::history::record::Record;
use crate::history::tree::{self, Node};
use crate::history::update::updated;
use crate::history::version::Version;
use crate::metadata::attempt::{self, Attempt, Step};
use crate::metadata::{names, records};
use crate::read::snapshot::Snapshot;
use ndlake_runtime::parallel::{Pending, wait_for_all};

const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// What the caller of [`Attempt::add_version`] says about the version.
pub(super) struct NewVersion<'a> {
    pub branch: &'a str,
    pub parents: Vec<Version>,
    pub message: &'a str,
    pub bytes_added: u64,
}

/// The data files that a commit has sealed, and that may still be on their way to the store.
struct Uploads {
    pending: Vec<Pending<()>>,
    /// How many of the transaction's last files are so new that the commit need not check that they still exist.
    just_uploaded: usize,
}

impl Uploads {
    fn wait(&mut self) -> Result<()> {
        wait_for_all(std::mem::take(&mut self.pending))
    }
}

/// The version that a commit returns.
enum Committed {
    Now(Version),
    /// An earlier commit with the same idempotency key made it.
    Earlier(Version),
}

impl Attempt {
    /// Adds a version whose catalog is that of the first parent with `drafts` applied, and moves the branch to it.
    pub(super) fn add_version(
        &mut self,
        table: &DeltaTable,
        new: NewVersion<'_>,
        drafts: &BTreeMap<String, Draft>,
    ) -> Result<Version> {
        if new.message.len() > MAX_MESSAGE_BYTES {
            fail!(Limit, "the message has {} bytes; the limit is {MAX_MESSAGE_BYTES}", new.message.len());
        }
        self.head.latest = self.head.latest.next();
        self.pages.slot = self.head.latest;

        let catalog = tree::load_one::<TensorEntry>(table, new.parents.first().map(|parent| parent.catalog))?;
        let mut changed = self.apply_drafts(table, &catalog, drafts)?;
        take_stamps(table, &catalog, &mut changed, self.head.latest.into())?;
        // A name that ends in a slash is a group's.
        let tensors_changed = changed.iter().filter(|(name, _)| !name.ends_with('/')).count() as u64;
        let root = updated(&catalog, table, changed.into_iter().map(Ok), &mut self.pages)?;

        // A version is later than its parents, even if the writers' clocks disagree.
        let after_parents = new.parents.iter().map(|parent| parent.time + TimeDelta::microseconds(1));
        let version = Version {
            number: self.head.latest.into(),
            parents: new.parents.iter().map(|parent| parent.number).collect(),
            time: after_parents.fold(Utc::now().trunc_subsecs(6), Ord::max),
            author: table.options.author.clone(),
            message: new.message.to_owned(),
            tensors_changed,
            bytes_added: new.bytes_added,
            expired: false,
            catalog: self.pages.put_catalog_root(root),
        };

        // The row of a version has the ordinal 0.
        self.pages.push(Record { version: Some(version.clone()), ..Record::new(self.pages.key(0)) });
        self.head.set_branch(new.branch, Some(version.id()));
        Ok(version)
    }

    /// Applies each draft to its entry in `catalog`. Returns the entries that change, with `None` for those that are
    /// removed, or else the conflicts of all drafts.
    fn apply_drafts(
        &mut self,
        table: &DeltaTable,
        catalog: &Node<TensorEntry>,
        drafts: &BTreeMap<String, Draft>,
    ) -> Result<Vec<(String, Option<TensorEntry>)>> {
        let current_entries = catalog.get_many(table, &drafts.keys().collect::<Vec<_>>())?;
        let mut changed = Vec::new();
        let mut conflicts = Vec::new();
        for ((name, draft), current) in drafts.iter().zip(current_entries) {
            match draft.apply(name, current.as_ref(), table, &mut self.pages) {
                Ok(entry) if entry == current => {}
                Ok(entry) => changed.push((name.clone(), entry)),
                Err(Error::Conflict(found)) => conflicts.extend(found),
                Err(error) => return Err(error),
            }
        }
        if conflicts.is_empty() { Ok(changed) } else { Err(Error::Conflict(conflicts)) }
    }
}

impl Transaction {
    /// Refuses a transaction that must not commit: it is another process's, a write has failed half-way, or
    /// [`Transaction::write_like`] has had no effect.
    pub(super) fn check_intact(&self) -> Result<()> {
        self.check_owner()?;
        match &self.broken {
            Some(error) => fail!(Invalid, "the transaction cannot go on, because one of its writes failed: {error}"),
            None => self.check_like_was_used(),
        }
    }

    /// Makes the changes one durable version, and returns it.
    ///
    /// If others have committed meanwhile, the version goes on top of their work, and no cell is uploaded again.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] if the others changed the same chunks, or something on which these changes depend.
    /// [`Error::Stale`] if maintenance has removed what the transaction builds on. After [`Error::OutcomeUnknown`] the
    /// commit may have landed; after any other error it has not.
    pub fn commit(mut self, message: &str) -> Result<Version> {
        self.check_intact()?;
        let lake = self.lake.clone();
        let table = &*lake.table;
        if self.has_receipts() {
            // The workers may have begun from a later version than this transaction.
            table.refresh()?;
        }

        let files_before = self.packer.files.len();
        let pending = self.packer.seal()?;
        // On a disk, a file that is sealed now may have been opened long ago.
        let just_uploaded = if table.store.is_remote() { self.packer.files.len() - files_before } else { 0 };
        let mut uploads = Uploads { pending, just_uploaded };

        let result =
            attempt::commit(table, "WRITE", |attempt| self.build_commit(table, attempt, message, &mut uploads));

        // Uploads that are still pending are of files that no commit names, so their errors do not matter.
        let _ = uploads.wait();
        if matches!(result, Ok(Committed::Now(_)) | Err(Error::OutcomeUnknown(_))) {
            self.packer.release();
        }
        lake.housekeeper.after_commit(&lake.table);
        let (Committed::Now(version) | Committed::Earlier(version)) = result?;
        Ok(version)
    }

    /// Whether a receipt has been absorbed. `marks` notes the history that each worker saw.
    fn has_receipts(&self) -> bool {
        !self.marks.is_empty()
    }

    /// Fills in one attempt. It runs again, on the newer state, whenever another writer commits first.
    fn build_commit(
        &mut self,
        table: &DeltaTable,
        attempt: &mut Attempt,
        message: &str,
        uploads: &mut Uploads,
    ) -> Result<Step<Committed>> {
        if let Some(key) = &self.key
            && let Some(number) = names::named(table, &attempt.head, key.clone())?
        {
            return Ok(Step::Skip(Committed::Earlier(records::version(table, &attempt.head, number)?)));
        }
        self.check_reused(table, &attempt.head)?;
        if self.has_receipts() && attempt.state.knows_any(&self.packer.files)? {
            fail!(Invalid, "a receipt has been committed before");
        }

        // The epoch rises when maintenance re-encodes or drops rows. `gaps` rises when the handle has lost its place in
        // the log, and so cannot tell what maintenance has run.
        let maintenance_may_have_run = attempt.head.epoch != self.epoch || attempt.state.gaps != self.state.gaps;
        if maintenance_may_have_run {
            uploads.just_uploaded = 0;
            uploads.wait()?;
            self.redo_stale_deltas(attempt)?;
        }
        self.list_files_and_features(attempt)?;

        let tip = if attempt.head.latest == VersionNumber::NONE { None } else { Some(attempt.head.tip(&self.branch)?) };
        let parent = tip.map(|tip| records::version(table, &attempt.head, tip)).transpose()?;
        let base = self.absorbed_bases.values().copied().fold(self.base_number(), Ord::min);
        let version = match self.add_checked_version(table, attempt, parent, message, uploads) {
            Err(Error::Damaged(_) | Error::Expired(_) | Error::ExpiredTensor { .. })
                if attempt.head.is_expired(base)
                    || names::expiries(table, &attempt.head)?.names_in(base).next().is_some() =>
            {
                fail!(Stale, "version {base}, from which the write began, has expired meanwhile")
            }
            version => version?,
        };

        if let Some(key) = &self.key {
            attempt.set_names(table, BTreeMap::from([(key.clone(), Some(version.id()))]))?;
        }
        attempt.uploads = std::mem::take(&mut uploads.pending);
        attempt.just_uploaded = uploads.just_uploaded;
        Ok(Step::Commit(Committed::Now(version)))
    }

    /// Fails if a tensor whose chunks were copied or moved has expired meanwhile.
    fn check_reused(&self, table: &DeltaTable, head: &Commit) -> Result<()> {
        if self.reused.is_empty() {
            return Ok(());
        }
        let expiries = names::expiries(table, head)?;
        match self.reused.iter().find(|(version, name)| head.is_expired(*version) || expiries.has(name, *version)) {
            Some((version, _)) => {
                fail!(Stale, "version {version}, from which chunks were copied or moved, has expired meanwhile")
            }
            None => Ok(()),
        }
    }

    /// Gives the attempt the new data files, and the features that their rows and the changed tensors use.
    fn list_files_and_features(&self, attempt: &mut Attempt) -> Result<()> {
        attempt.files.add = self.packer.files.clone();
        attempt.files.features = self.packer.features.clone();
        let entries = self.drafts.values().filter_map(|draft| draft.after.as_ref());
        for tensor in entries.filter(|entry| !entry.is_group()) {
            attempt.files.features.extend(features::of_tensor(&tensor.spec()?).map(str::to_owned));
        }
        Ok(())
    }

    /// Adds the new version on top of `parent`. If others have committed meanwhile, it also checks that neither their
    /// changes nor ours depend on something that the other side has changed.
    fn add_checked_version(
        &mut self,
        table: &DeltaTable,
        attempt: &mut Attempt,
        parent: Option<Version>,
        message: &str,
        uploads: &mut Uploads,
    ) -> Result<Version> {
        let new = NewVersion {
            branch: &self.branch,
            parents: Vec::from_iter(parent.clone()),
            message,
            bytes_added: attempt.files.add.iter().map(|file| file.size()).sum(),
        };
        let version = attempt.add_version(table, new, &self.drafts)?;

        if let Some(parent) = parent
            && self.is_overtaken_by(parent.id())
        {
            // The check may read labels that this transaction has written.
            uploads.wait()?;
            let head = Snapshot::of(&self.lake, parent)?;
            self.check_watched(&head)?;
            self.check_dependencies(&head)?;
        }
        Ok(version)
    }
}
