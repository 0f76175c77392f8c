//! Looking up commits, versions and pages by key.

use crate::delta::column_mapping::FieldIds;
use crate::rows::schema::delta_schema;
use std::collections::HashMap;
use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::meta_file::{self, BYTES_PER_WEIGHT, RowKinds};
use crate::delta::actions::{LATEST_TXN, SEQUENCE_TXN};
use crate::delta::cache::Key;
use crate::delta::live_file::{FileKind, KeyBounds};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::head::Commit;
use crate::history::record::{Paged, Record};
use crate::history::tree::{Node, PageRef, Pages};
use crate::history::version::Version;
use crate::interrupt::check_interrupt;

/// Commits and versions are found without their write id; this stands in for it.
const ANY_WRITE: i64 = -1;

fn lookup_key(record: &Record) -> PageRef {
    PageRef { write_id: if record.ordinal > 0 { record.write_id } else { ANY_WRITE }, ..record.key() }
}

fn admits(bounds: &KeyBounds, key: &PageRef) -> bool {
    bounds.admits([None, Some(key.slot as i64), Some(key.write_id).filter(|&id| id != ANY_WRITE), Some(key.ordinal)])
}

/// Only the rows that are used, since others may be of a kind that a newer release writes.
fn checked(record: &Arc<Record>) -> Result<&Arc<Record>> {
    if !record.is_sound() {
        fail!(Damaged, "a metadata row of version {} is malformed", record.slot);
    }
    Ok(record)
}

/// Caches a committed record.
pub(crate) fn remember(table: &DeltaTable, record: &Arc<Record>) {
    if let Some(version) = &record.version {
        table.note_seen(version.catalog);
    }
    table.cache.put(Key::Record(lookup_key(record)), record.clone(), record.weight() * BYTES_PER_WEIGHT);
}

fn find_in(table: &DeltaTable, state: &LogState, keys: &[PageRef]) -> Result<Vec<Option<Arc<Record>>>> {
    let mut found: Vec<Option<Arc<Record>>> = keys.iter().map(|key| table.cache.get(&Key::Record(*key))).collect();
    let mut missing: HashMap<PageRef, Option<Arc<Record>>> =
        keys.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(key, _)| (*key, None)).collect();
    if missing.is_empty() {
        return Ok(found);
    }
    for record in
        meta_file::copied_pages(table, |bounds| missing.keys().any(|key| key.ordinal > 0 && admits(bounds, key)))
    {
        if let Some(slot) = missing.get_mut(&record.key()).filter(|_| record.is_sound()) {
            remember(table, slot.insert(record));
        }
    }
    let sought: Vec<PageRef> = missing.iter().filter(|(_, found)| found.is_none()).map(|(key, _)| *key).collect();
    let wanted = |bounds: &KeyBounds| sought.iter().any(|key| admits(bounds, key));
    let files: Vec<_> = state.files_within(FileKind::Meta, wanted).collect();
    // A few pages likely share their row groups with a commit or a version that is cached.
    let kinds =
        if keys.len() >= 16 && keys.iter().all(|key| key.ordinal > 0) { RowKinds::Pages } else { RowKinds::All };
    meta_file::read(table, &files, kinds, wanted, |_, records| {
        for record in records {
            if let Some(slot) = missing.get_mut(&lookup_key(record)) {
                remember(table, slot.insert(checked(record)?.clone()));
            }
        }
        Ok(())
    })?;
    found
        .iter_mut()
        .zip(keys)
        .filter(|(found, _)| found.is_none())
        .for_each(|(found, key)| *found = missing[key].clone());
    Ok(found)
}

/// The rows of those pages that exist.
pub(crate) fn pages(table: &DeltaTable, keys: &[PageRef]) -> Result<impl Iterator<Item = Arc<Record>> + use<>> {
    Ok(table.retrying(|state| find_in(table, state, keys))?.into_iter().flatten())
}

/// The commit row with this sequence number, made when `latest` was the highest version.
pub(crate) fn find_commit(table: &DeltaTable, sequence: u64, latest: u64) -> Result<Option<Arc<Record>>> {
    let key = PageRef { slot: latest, write_id: ANY_WRITE, ordinal: -(sequence as i64) };
    Ok(table.retrying(|state| find_in(table, state, &[key]))?.pop().flatten())
}

/// The current log state with its commit row.
pub(crate) fn head(table: &DeltaTable) -> Result<(Arc<LogState>, Arc<Commit>)> {
    table.retrying(|state| {
        FieldIds::of(state)?.check(delta_schema)?;
        let key = match [SEQUENCE_TXN, LATEST_TXN].map(|id| state.txns.get(id).map(|txn| txn.version)) {
            [Some(sequence), Some(latest)] => {
                PageRef { slot: latest as u64, write_id: ANY_WRITE, ordinal: sequence.wrapping_neg() }
            }
            _ if state.version < 0 => return Ok((state.clone(), Arc::default())),
            _ => fail!(Damaged, "the Delta log has lost the transaction ids that name the newest commit"),
        };
        match find_in(table, state, &[key])?.pop().flatten().and_then(|record| record.commit.clone()) {
            Some(commit) => Ok((state.clone(), commit)),
            None => {
                fail!(Damaged, "the row of the newest commit (sequence {}) is missing", key.ordinal.unsigned_abs())
            }
        }
    })
}

pub(crate) fn version(table: &DeltaTable, head: &Commit, number: u64) -> Result<Version> {
    let key = PageRef { slot: number, write_id: ANY_WRITE, ordinal: 0 };
    match table
        .retrying(|state| find_in(table, state, &[key]))?
        .pop()
        .flatten()
        .and_then(|record| record.version.clone())
    {
        Some(version) => Ok(Version { expired: head.is_expired(number), ..version }),
        None => fail!(Damaged, "the row of version {number} is missing"),
    }
}

/// Whether the files of `state` have the version with this catalog. The cache of rows is not asked, since it has
/// that version in any case.
pub(crate) fn has_version(table: &DeltaTable, state: &LogState, catalog: PageRef) -> Result<bool> {
    let wanted = |bounds: &KeyBounds| admits(bounds, &PageRef { ordinal: 0, ..catalog });
    let files = Vec::from_iter(state.files_within(FileKind::Meta, wanted));
    let mut is_found = false;
    meta_file::read(table, &files, RowKinds::Versions, wanted, |_, records| {
        is_found |= records.iter().filter_map(|record| record.version.as_ref()).any(|own| own.catalog == catalog);
        Ok(())
    })?;
    Ok(is_found)
}

/// Versions 1 to `head.latest`, stubs included. Only those not seen before are read.
pub(crate) fn versions(table: &DeltaTable, head: &Commit) -> Result<Vec<Version>> {
    let mut all: Vec<Version> = table.cache.get(&Key::Versions).map(Arc::unwrap_or_clone).unwrap_or_default();
    let known = all.len() as u64;
    if known < head.latest {
        let wanted = |bounds: &KeyBounds| bounds.0[1].1 > known as i64 && bounds.admits([None, None, None, Some(0)]);
        table.retrying(|state| {
            let files: Vec<_> = state.files_within(FileKind::Meta, wanted).collect();
            meta_file::read(table, &files, RowKinds::Versions, wanted, |_, records| {
                for record in records {
                    all.extend(checked(record)?.version.clone().filter(|version| version.number > known));
                }
                Ok(())
            })
        })?;
        all.sort_by_key(|version| version.number);
        all.dedup_by_key(|version| version.number);
        if let Some(number) = (1..=head.latest)
            .find(|&number| all.get(number as usize - 1).is_none_or(|version| version.number != number))
        {
            fail!(Damaged, "the row of version {number} is missing");
        }
        all.truncate(head.latest as usize);
        if let Some(newest) = all.last() {
            table.note_seen(newest.catalog);
        }
        table.cache.put(Key::Versions, Arc::new(all.clone()), all.len() * BYTES_PER_WEIGHT);
    }
    all.truncate(head.latest as usize);
    all.iter_mut().for_each(|version| version.expired = head.is_expired(version.number));
    Ok(all)
}

/// The newest known commit of a lake that must exist.
pub(crate) fn last_commit(table: &DeltaTable) -> Result<Arc<Commit>> {
    if table.state().version < 0 && table.refresh()?.version < 0 {
        return Err(table.store.not_a_lake("there is no Delta log; the first write creates one"));
    }
    Ok(head(table)?.1)
}

/// [`last_commit`] after a refresh.
pub(crate) fn current_commit(table: &DeltaTable) -> Result<Arc<Commit>> {
    table.refresh().and_then(|_| last_commit(table))
}

/// Reports rows that vanished because `version` expired as that, and not as damage.
pub(crate) fn unless_expired<T>(table: &DeltaTable, version: u64, result: Result<T>) -> Result<T> {
    if matches!(result, Err(Error::Damaged(_))) {
        current_commit(table)?.check_kept(version)?;
    }
    result
}

impl<T: Paged> Pages<T> for DeltaTable {
    fn load(&self, pages: &[PageRef]) -> Result<Vec<Arc<Node<T>>>> {
        check_interrupt()?;
        let node = |(record, page): (Option<Arc<Record>>, &PageRef)| match record.as_deref().map(T::page) {
            Some(Some(node)) => Ok(node.clone()),
            Some(None) => fail!(Damaged, "the metadata row {page:?} is not the page that its parent expects"),
            None => fail!(Damaged, "a metadata page written with version {} is missing", page.slot),
        };
        self.retrying(|state| find_in(self, state, pages))?.into_iter().zip(pages).map(node).collect()
    }

    fn at_once(&self) -> usize {
        (self.batch_bytes() as usize / (T::PAGE_WIDTH * BYTES_PER_WEIGHT)).clamp(16, 512)
    }
}
