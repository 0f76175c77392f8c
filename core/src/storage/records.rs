//! Looking up commits, versions and pages by key.

use std::collections::HashMap;
use std::sync::Arc;

use super::cache::Key;
use super::file::{FileKind, KeyBounds};
use super::log::LogState;
use super::meta_file::{self, BYTES_PER_WEIGHT};
use super::table::Table;
use crate::history::tree::Pages;
use crate::history::{Commit, PageRef, Record, Version};
use crate::{Result, fail};

/// The Delta `txn` ids that say which commit row is the newest, so that losing it is noticed.
pub(super) const SEQUENCE_TXN: &str = "ndlake.sequence";
pub(super) const LATEST_TXN: &str = "ndlake.latest";

/// Commits and versions are found without their write id; this stands in for it.
const ANY_WRITE: i64 = -1;

fn lookup_key(record: &Record) -> PageRef {
    PageRef { write_id: if record.ordinal > 0 { record.write_id } else { ANY_WRITE }, ..record.key() }
}

fn admits(bounds: &KeyBounds, key: &PageRef) -> bool {
    bounds.admits([None, Some(key.slot as i64), Some(key.write_id).filter(|&id| id != ANY_WRITE), Some(key.ordinal)])
}

impl Table {
    /// Caches a committed record.
    pub fn remember(&self, record: &Arc<Record>) {
        self.cache.put(Key::Record(lookup_key(record)), record.clone(), record.weight() * BYTES_PER_WEIGHT);
    }

    fn find_in(&self, state: &LogState, keys: &[PageRef]) -> Result<Vec<Option<Arc<Record>>>> {
        let mut found: Vec<Option<Arc<Record>>> = keys.iter().map(|key| self.cache.get(&Key::Record(*key))).collect();
        let mut missing: HashMap<PageRef, Option<Arc<Record>>> =
            keys.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(key, _)| (*key, None)).collect();
        if missing.is_empty() {
            return Ok(found);
        }
        let wanted = |bounds: &KeyBounds| missing.keys().any(|key| admits(bounds, key));
        let files: Vec<_> = state.files_within(FileKind::Meta, wanted).collect();
        for record in meta_file::read(self, &files, false, wanted)?.iter().flat_map(|group| group.iter()) {
            if let Some(slot) = missing.get_mut(&lookup_key(record)) {
                self.remember(slot.insert(record.clone()));
            }
        }
        found
            .iter_mut()
            .zip(keys)
            .filter(|(found, _)| found.is_none())
            .for_each(|(found, key)| *found = missing[key].clone());
        Ok(found)
    }

    /// The commit row with this sequence number, made when `latest` was the highest version.
    pub fn find_commit(&self, sequence: u64, latest: u64) -> Result<Option<Arc<Record>>> {
        let key = PageRef { slot: latest, write_id: ANY_WRITE, ordinal: -(sequence as i64) };
        Ok(self.retrying(|state| self.find_in(state, &[key]))?.pop().flatten())
    }

    /// The current log state with its commit row.
    pub fn head(&self) -> Result<(Arc<LogState>, Arc<Commit>)> {
        self.retrying(|state| {
            let key = match [SEQUENCE_TXN, LATEST_TXN].map(|id| state.txns.get(id).map(|txn| txn.version)) {
                [Some(sequence), Some(latest)] => {
                    PageRef { slot: latest as u64, write_id: ANY_WRITE, ordinal: sequence.wrapping_neg() }
                }
                _ if state.version < 0 => return Ok((state.clone(), Arc::default())),
                _ => fail!(Damaged, "the Delta log has lost the transaction ids that name the newest commit"),
            };
            match self.find_in(state, &[key])?.pop().flatten().and_then(|record| record.commit.clone()) {
                Some(commit) => Ok((state.clone(), commit)),
                None => {
                    fail!(Damaged, "the row of the newest commit (sequence {}) is missing", key.ordinal.unsigned_abs())
                }
            }
        })
    }

    pub fn version(&self, head: &Commit, number: u64) -> Result<Version> {
        let key = PageRef { slot: number, write_id: ANY_WRITE, ordinal: 0 };
        match self
            .retrying(|state| self.find_in(state, &[key]))?
            .pop()
            .flatten()
            .and_then(|record| record.version.clone())
        {
            Some(version) => Ok(Version { expired: head.is_expired(number), ..version }),
            None => fail!(Damaged, "the row of version {number} is missing"),
        }
    }

    /// Versions 1 to `head.latest`, stubs included. Only those not seen before are read.
    pub fn versions(&self, head: &Commit) -> Result<Vec<Version>> {
        let mut all: Vec<Version> = self.cache.get(&Key::Versions).map(Arc::unwrap_or_clone).unwrap_or_default();
        let known = all.len() as u64;
        if known < head.latest {
            let wanted =
                |bounds: &KeyBounds| bounds.0[1].1 > known as i64 && bounds.admits([None, None, None, Some(0)]);
            let groups = self.retrying(|state| {
                meta_file::read(self, &state.files_within(FileKind::Meta, wanted).collect::<Vec<_>>(), true, wanted)
            })?;
            let records = groups.iter().flat_map(|group| group.iter());
            all.extend(records.filter_map(|record| record.version.clone()).filter(|version| version.number > known));
            all.sort_by_key(|version| version.number);
            all.dedup_by_key(|version| version.number);
            if let Some(number) = (1..=head.latest)
                .find(|&number| all.get(number as usize - 1).is_none_or(|version| version.number != number))
            {
                fail!(Damaged, "the row of version {number} is missing");
            }
            all.truncate(head.latest as usize);
            self.cache.put(Key::Versions, Arc::new(all.clone()), all.len() * BYTES_PER_WEIGHT);
        }
        all.truncate(head.latest as usize);
        all.iter_mut().for_each(|version| version.expired = head.is_expired(version.number));
        Ok(all)
    }
}

impl Pages for Table {
    fn records(&self, pages: &[PageRef]) -> Result<Vec<Arc<Record>>> {
        let present = |(record, page): (Option<Arc<Record>>, &PageRef)| match record {
            Some(record) => Ok(record),
            None => fail!(Damaged, "a metadata page written with version {} is missing", page.slot),
        };
        self.retrying(|state| self.find_in(state, pages))?.into_iter().zip(pages).map(present).collect()
    }
}
