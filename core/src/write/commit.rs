//! The commit stage: drafts become a version on top of whatever the branch's head is by now.

use std::collections::BTreeMap;

use chrono::{SubsecRound, TimeDelta, Utc};
use ndlake_array::{Error, Fault, Result, fail};

use super::encode::Encoder;
use super::transaction::Transaction;
use crate::chunk::content::Content;
use crate::delta::features;
use crate::delta::live_file::FileKind;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::draft::{Change, Draft};
use crate::history::entry::{ChunkEntry, TensorEntry};
use crate::history::head::Name;
use crate::history::record::Record;
use crate::history::tree::{self, Node};
use crate::history::update::{PageSink, updated};
use crate::history::version::Version;
use crate::metadata::attempt::{self, Attempt, Step};
use crate::metadata::{names, records};
use crate::parallel::{self, wait_for_all};
use crate::read::snapshot::Snapshot;
use crate::rows::fetch::Fetch;
use crate::rows::locate::{Chain, Locator};
use crate::rows::packer::Staged;
use crate::rows::row::Row;
use crate::stream::{batched, filtered};

const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// A version in the making.
pub(super) struct NewVersion<'a> {
    pub branch: &'a str,
    pub parents: Vec<Version>,
    pub message: &'a str,
    pub bytes_added: u64,
}

impl Attempt {
    /// Sets or removes a `tag/NAME` or `key/KEY`.
    pub(super) fn set_name(&mut self, table: &DeltaTable, name: String, version: Option<u64>) -> Result<()> {
        let entry = version.map(|version| Name { name: name.clone(), version });
        let root = updated(
            &*tree::load_one::<Name>(table, self.head.names)?,
            table,
            [Ok((name, entry))].into_iter(),
            &mut self.pages,
        )?;
        self.head.names = Some(self.pages.put(root)?);
        Ok(())
    }

    /// Adds the version that `drafts` make of the first parent's catalog.
    pub(super) fn add_version(
        &mut self,
        table: &DeltaTable,
        new: NewVersion<'_>,
        drafts: &BTreeMap<String, Draft>,
    ) -> Result<Version> {
        if new.message.len() > MAX_MESSAGE_BYTES {
            fail!(Limit, "the message has {} bytes; the limit is {MAX_MESSAGE_BYTES}", new.message.len());
        }
        self.head.latest += 1;
        self.pages.slot = self.head.latest;
        let catalog: std::sync::Arc<Node<TensorEntry>> =
            tree::load_one(table, new.parents.first().map(|parent| parent.catalog))?;
        let mut changed = Vec::new();
        let mut conflicts = Vec::new();
        for ((name, draft), head) in drafts.iter().zip(catalog.get_many(table, &drafts.keys().collect::<Vec<_>>())?) {
            match draft.apply(name, head.as_ref(), table, &mut self.pages) {
                Ok(entry) => changed.extend((entry != head).then_some((name, entry))),
                Err(Error::Conflict(found)) => conflicts.extend(found),
                Err(error) => return Err(error),
            }
        }
        if !conflicts.is_empty() {
            return Err(Error::Conflict(conflicts));
        }
        let tensors_changed = changed.iter().filter(|(name, _)| !name.ends_with('/')).count() as u64;
        let root = updated(
            &catalog,
            table,
            changed.into_iter().map(|(name, entry)| Ok((name.clone(), entry))),
            &mut self.pages,
        )?;
        let after_parents = new.parents.iter().map(|parent| parent.time + TimeDelta::microseconds(1));
        let version = Version {
            number: self.head.latest,
            parents: new.parents.iter().map(|parent| parent.number).collect(),
            time: after_parents.fold(Utc::now().trunc_subsecs(6), Ord::max),
            author: table.options.author.clone(),
            message: new.message.to_owned(),
            tensors_changed,
            bytes_added: new.bytes_added,
            expired: false,
            catalog: self.pages.put_catalog_root(root),
        };
        self.pages.push(Record { version: Some(version.clone()), ..Record::new(self.pages.key(0)) });
        self.head.set_branch(new.branch, Some(version.number));
        Ok(version)
    }
}

impl Transaction {
    pub(super) fn check_intact(&self) -> Result<()> {
        self.check_owner()?;
        match &self.broken {
            Some(error) => fail!(Invalid, "the transaction cannot go on, because one of its writes failed: {error}"),
            None => self.check_like_was_used(),
        }
    }

    /// Makes the changes one durable version.
    ///
    /// If others have committed meanwhile, it goes on top of their work without uploading any
    /// cells again, or fails with [`Error::Conflict`] if they changed the same chunks.
    pub fn commit(mut self, message: &str) -> Result<Version> {
        self.check_intact()?;
        let lake = self.lake.clone();
        let table = &*lake.table;
        let has_receipts = !self.marks.is_empty();
        if has_receipts {
            // The workers may have begun from a later version than this transaction.
            table.refresh()?;
        }
        let earlier = self.packer.files.len();
        let mut uploads = self.packer.seal()?;
        // On a disk, a file that is sealed now may have been opened long ago.
        let mut just_uploaded = if table.store.is_remote() { self.packer.files.len() - earlier } else { 0 };
        let result = attempt::commit(table, "WRITE", |attempt| {
            if let Some(number) = self.key.clone().map_or(Ok(None), |key| names::named(table, &attempt.head, key))? {
                return Ok(Step::Skip((records::version(table, &attempt.head, number)?, false)));
            }
            if let Some(version) = self.reused.iter().find(|&&version| attempt.head.is_expired(version)) {
                fail!(Stale, "version {version}, from which chunks were copied or moved, has expired meanwhile");
            }
            if has_receipts && attempt.state.knows_any(&self.packer.files)? {
                fail!(Invalid, "a receipt has been committed before");
            }
            if attempt.head.epoch != self.epoch || attempt.state.gaps != self.state.gaps {
                just_uploaded = 0;
                wait_for_all(std::mem::take(&mut uploads))?;
                self.redo_stale_deltas(attempt)?;
            }
            (attempt.files.add, attempt.files.features) = (self.packer.files.clone(), self.packer.features.clone());
            for tensor in
                self.drafts.values().filter_map(|draft| draft.after.as_ref()).filter(|entry| !entry.is_group())
            {
                attempt.files.features.extend(features::of_tensor(&tensor.spec()?).map(str::to_owned));
            }
            let tip = if attempt.head.latest == 0 { None } else { Some(attempt.head.tip(&self.branch)?) };
            let parent = tip.map(|tip| records::version(table, &attempt.head, tip)).transpose()?;
            let new = NewVersion {
                branch: &self.branch,
                parents: Vec::from_iter(parent.clone()),
                message,
                bytes_added: attempt.files.add.iter().map(|file| file.size()).sum(),
            };
            let version = attempt.add_version(table, new, &self.drafts).and_then(|version| {
                if let Some(parent) = parent.filter(|parent| self.is_overtaken_by(parent.number)) {
                    // The check may read labels that this transaction has written.
                    wait_for_all(std::mem::take(&mut uploads))?;
                    self.check_dependencies(&Snapshot::of(&lake, parent)?)?;
                }
                Ok(version)
            });
            let base = self.absorbed_bases.values().copied().fold(self.base_number(), u64::min);
            let version = match version {
                Err(Error::Damaged(_) | Error::Expired(_)) if attempt.head.is_expired(base) => {
                    fail!(Stale, "version {base}, from which the write began, has expired meanwhile")
                }
                version => version?,
            };
            self.key.iter().try_for_each(|key| attempt.set_name(table, key.clone(), Some(version.number)))?;
            attempt.uploads = std::mem::take(&mut uploads);
            attempt.just_uploaded = just_uploaded;
            Ok(Step::Commit((version, true)))
        });
        // Any that are left are of files that no commit names.
        drop(wait_for_all(uploads));
        if matches!(result, Ok((_, true)) | Err(Error::OutcomeUnknown(_))) {
            self.packer.release();
        }
        lake.housekeeper.after_commit(&lake.table);
        result.map(|(version, _)| version)
    }

    /// Maintenance has re-encoded or dropped rows since our deltas were made. Those whose chain
    /// is no longer what it was are stored again, whole.
    fn redo_stale_deltas(&mut self, attempt: &Attempt) -> Result<()> {
        let table = &*self.lake.table;
        let staged = Staged { files: self.packer.files.clone(), ..Staged::default() };
        for draft in self.drafts.values_mut() {
            let Some(tensor) = draft.after.as_ref().filter(|entry| !entry.is_group()) else { continue };
            let spec = tensor.spec()?;
            let tensor_id = tensor.tensor_id;
            let held = draft.changes.held();
            let deltas = filtered(draft.changes.iter(), |(_, change)| {
                change.staged().is_some_and(|entry| !entry.chain_writes.is_empty())
            });
            let encoder = Encoder {
                table,
                ids: &self.ids,
                unlinked: &self.unlinked,
                features: &self.features,
                spec: &spec,
                tensor_id,
            };
            for batch in batched(deltas, table.batch_bytes(), |(_, change)| {
                change.staged().map_or(0, ChunkEntry::cell_count) * spec.cell_bytes().max(16)
            }) {
                let changes = BTreeMap::from_iter(batch?);
                let batch: Vec<&ChunkEntry> = changes.values().filter_map(Change::staged).collect();
                let chains = |state: &LogState, entries: &[&ChunkEntry]| {
                    Locator::chains(table, state, &staged, tensor_id, &spec, entries)
                };
                let is_sound = |entry: &ChunkEntry, chain: &Chain| {
                    let Some((own, bases)) = chain.split_last() else { return false };
                    let bytes: u64 = bases.iter().map(|base| base.header().size).sum();
                    bases.iter().map(|base| base.header().id()).eq(own.header().chain.iter().copied())
                        && bytes <= changes[&entry.origin].base_bytes
                };
                let current = batch.iter().copied().zip(chains(&attempt.state, &batch)?);
                let (stale, now): (Vec<&ChunkEntry>, Vec<_>) =
                    current.filter(|(entry, chain)| !chain.as_ref().is_ok_and(|chain| is_sound(entry, chain))).unzip();
                // A base that has been dropped may still be in the files that we began with.
                let readable = match now.iter().all(Result::is_ok) {
                    true => now,
                    false => {
                        now.into_iter().zip(chains(&self.state, &stale)?).map(|(now, then)| now.or(then)).collect()
                    }
                };
                let fetch = Fetch::new(table, readable);
                let redone = parallel::map(stale.len(), |index| {
                    let origin = &stale[index].origin;
                    let lost = |error: Error| match matches!(error, Error::Damaged(_)) || error.is(Fault::NotFound) {
                        true => Error::Stale(format!("maintenance removed a row that this write builds on ({error})")),
                        false => error,
                    };
                    let content: Content =
                        Row::decode_chain(encoder.coder(origin), None, &fetch.take(index).map_err(lost)?)?;
                    encoder.whole(origin, &changes[origin], &content)
                })?;
                for (entry, (change, row)) in stale.iter().zip(redone) {
                    draft.changes.insert(entry.origin.clone(), change)?;
                    row.into_iter().try_for_each(|row| self.packer.push(FileKind::of(&spec.layout), row))?;
                }
            }
            if draft.changes.held() > held {
                draft.changes.spill()?;
            }
        }

        (self.epoch, self.state) = (attempt.head.epoch, attempt.state.clone());
        self.packer.seal_and_wait()
    }
}
