//! Looking up metadata rows, or *records*, by key: commits, versions and the pages of trees.
//!
//! | record | `slot` | `ordinal` |
//! |---|---|---|
//! | commit | the highest version number at that commit | minus its sequence number |
//! | version | its number | 0 |
//! | page | the highest version number when it was written | positive |
//!
//! The *head* is the newest commit record, which the `txn` ids of the Delta log name.

use std::collections::HashMap;
use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::given;
use super::meta_file::{self, BYTES_PER_WEIGHT, GROUP_WEIGHT, RowKinds};
use crate::delta::actions::{LATEST_TXN, SEQUENCE_TXN};
use crate::delta::cache::Key;
use crate::delta::column_mapping::FieldIds;
use crate::delta::engine::Through;
use crate::delta::live_file::{FileKind, KeyBounds, KeyValues};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
use crate::history::record::{Paged, Record};
use crate::history::tree::{Node, PageRef, Pages};
use crate::history::version::Version;
use crate::rows::schema::delta_schema;
use ndlake_runtime::interrupt::check_interrupt;

/// Stands for the write id in the key of a commit or a version, which are looked up without knowing it.
const ANY_WRITE: i64 = -1;

/// Up to this many versions are looked up by their keys. For more, the column of versions is read.
const FEW_VERSIONS: usize = 64;

/// The key under which a record is looked up and cached.
fn lookup_key(record: &Record) -> PageRef {
    PageRef { write_id: if record.ordinal > 0 { record.write_id } else { ANY_WRITE }, ..record.key() }
}

/// Whether a file or row group with these bounds may hold the record with this lookup key.
fn admits(bounds: &KeyBounds, key: &PageRef) -> bool {
    let write_id = Some(key.write_id).filter(|&id| id != ANY_WRITE);
    bounds.admits(KeyValues { tensor_id: None, slot: Some(key.slot.to_slot()), write_id, ordinal: Some(key.ordinal) })
}

/// Refuses a malformed record. Only records that are used are checked, since others may be of a kind that a newer
/// release writes.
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

/// The record for each of `keys`, if it exists. Looks in the cache, then in the hint file of copied pages, and then in
/// the metadata files of `state`.
fn find_in(table: &DeltaTable, state: &LogState, keys: &[PageRef]) -> Result<Vec<Option<Arc<Record>>>> {
    let mut found: Vec<Option<Arc<Record>>> = keys.iter().map(|key| table.cache.get(&Key::Record(*key))).collect();
    let mut missing: HashMap<PageRef, Option<Arc<Record>>> =
        keys.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(key, _)| (*key, None)).collect();
    if missing.is_empty() {
        return Ok(found);
    }

    if let Some(through) = &table.through {
        let sought = Vec::from_iter(missing.into_keys());
        let given = match sought[..] {
            [PageRef { slot, ordinal: 0, .. }] => given::version(&*through.engine, slot)?,
            _ => given::pages(&*through.engine, &sought)?,
        };
        return with_given(table, keys, found, &given);
    }

    let may_hold_page = |bounds: &KeyBounds| missing.keys().any(|key| key.ordinal > 0 && admits(bounds, key));
    let copied = meta_file::copied_pages(table, may_hold_page);
    for record in copied {
        if let Some(place) = missing.get_mut(&record.key())
            && record.is_sound()
        {
            remember(table, &record);
            *place = Some(record);
        }
    }

    let sought: Vec<PageRef> = missing.iter().filter(|(_, found)| found.is_none()).map(|(key, _)| *key).collect();
    let wanted = |bounds: &KeyBounds| sought.iter().any(|key| admits(bounds, key));
    let files: Vec<_> = state.files_within(FileKind::Meta, wanted).collect();
    // For a few pages, whole row groups are read: the lookup of a commit or a version has likely cached those already.
    let kinds =
        if keys.len() >= 16 && keys.iter().all(|key| key.ordinal > 0) { RowKinds::Pages } else { RowKinds::All };
    meta_file::read(table, &files, kinds, wanted, |_, records| {
        for record in records {
            if let Some(place) = missing.get_mut(&lookup_key(record)) {
                remember(table, checked(record)?);
                *place = Some(record.clone());
            }
        }
        Ok(())
    })?;

    for (record, key) in found.iter_mut().zip(keys) {
        if record.is_none() {
            *record = missing[key].clone();
        }
    }
    Ok(found)
}

/// Completes `found`, the cached record for each of `keys`, from the records that an engine has given.
fn with_given(
    table: &DeltaTable,
    keys: &[PageRef],
    found: Vec<Option<Arc<Record>>>,
    given: &[Arc<Record>],
) -> Result<Vec<Option<Arc<Record>>>> {
    let mut by_key = HashMap::new();
    for record in given {
        remember(table, checked(record)?);
        by_key.insert(lookup_key(record), record);
    }
    Ok(found.into_iter().zip(keys).map(|(cached, key)| cached.or_else(|| by_key.get(key).copied().cloned())).collect())
}

/// Looks up one record in the newest known state.
fn find_one(table: &DeltaTable, key: PageRef) -> Result<Option<Arc<Record>>> {
    let mut found = table.retrying(|state| find_in(table, state, &[key]))?;
    Ok(found.pop().flatten())
}

/// The records of the pages with these keys. Pages that do not exist are left out.
pub(crate) fn pages(table: &DeltaTable, keys: &[PageRef]) -> Result<impl Iterator<Item = Arc<Record>> + use<>> {
    Ok(table.retrying(|state| find_in(table, state, keys))?.into_iter().flatten())
}

/// The commit row with this sequence number, made when `latest` was the highest version.
pub(crate) fn find_commit(table: &DeltaTable, sequence: u64, latest: VersionNumber) -> Result<Option<Arc<Record>>> {
    let key = PageRef { slot: latest, write_id: ANY_WRITE, ordinal: -(sequence as i64) };
    find_one(table, key)
}

/// The newest known state of the log, with its commit row.
pub(crate) fn head(table: &DeltaTable) -> Result<(Arc<LogState>, Arc<Commit>)> {
    table.retrying(|state| {
        FieldIds::of(state)?.check(delta_schema)?;
        let key = match [SEQUENCE_TXN, LATEST_TXN].map(|id| state.txns.get(id).map(|txn| txn.version)) {
            [Some(sequence), Some(latest)] => {
                PageRef { slot: VersionNumber(latest as u64), write_id: ANY_WRITE, ordinal: sequence.wrapping_neg() }
            }
            _ if state.version < 0 => return Ok((state.clone(), Arc::default())),
            _ => fail!(Damaged, "the Delta log has lost the transaction ids that name the newest commit"),
        };
        let record = find_in(table, state, &[key])?.pop().flatten();
        match record.and_then(|record| record.commit.clone()) {
            Some(commit) => Ok((state.clone(), commit)),
            None => {
                fail!(Damaged, "the row of the newest commit (sequence {}) is missing", key.ordinal.unsigned_abs())
            }
        }
    })
}

pub(crate) fn version(table: &DeltaTable, head: &Commit, number: VersionNumber) -> Result<Version> {
    let key = PageRef { slot: number, write_id: ANY_WRITE, ordinal: 0 };
    match find_one(table, key)?.and_then(|record| record.version.clone()) {
        Some(version) => Ok(Version { expired: head.is_expired(number), ..version }),
        None => fail!(Damaged, "the row of version {number} is missing"),
    }
}

/// Whether the files of `state` hold the version with this catalog. This bypasses the cache of records, which may have
/// the version from an earlier state. A version has the slot and the write id of its catalog's root.
pub(crate) fn has_version(table: &DeltaTable, state: &LogState, catalog: PageRef) -> Result<bool> {
    let wanted = |bounds: &KeyBounds| admits(bounds, &PageRef { ordinal: 0, ..catalog });
    let files = Vec::from_iter(state.files_within(FileKind::Meta, wanted));
    let mut is_found = false;
    meta_file::read(table, &files, RowKinds::Versions, wanted, |_, records| {
        is_found |=
            records.iter().filter_map(|record| record.version.as_ref()).any(|version| version.catalog == catalog);
        Ok(())
    })?;
    Ok(is_found)
}

/// Whether the version of this history in the slot of `catalog` has that catalog. No other history's has.
pub(crate) fn is_landmark(table: &DeltaTable, head: &Commit, catalog: PageRef) -> Result<bool> {
    let exists = (VersionNumber::FIRST..=head.latest).contains(&catalog.slot);
    Ok(exists && version(table, head, catalog.slot)?.catalog == catalog)
}

/// How many decoded row groups take a quarter of the cache.
pub(crate) fn groups_at_once(table: &DeltaTable) -> usize {
    (table.cache.capacity() / (4 * GROUP_WEIGHT * BYTES_PER_WEIGHT)).clamp(1, FEW_VERSIONS)
}

/// The versions with these numbers.
pub(crate) fn some_versions(table: &DeltaTable, head: &Commit, numbers: &[VersionNumber]) -> Result<Vec<Version>> {
    let missing = |number: VersionNumber| Error::Damaged(format!("the row of version {number} is missing"));
    if numbers.len() > FEW_VERSIONS || table.through.is_some() {
        let before = VersionNumber(numbers.iter().min().map_or(0, |oldest| oldest.0.saturating_sub(1)));
        let newer = versions_after(table, head, before)?;
        let get = |&number: &VersionNumber| {
            newer.get(number.index().wrapping_sub(before.0 as usize)).cloned().ok_or_else(|| missing(number))
        };
        return numbers.iter().map(get).collect();
    }

    let keys = Vec::from_iter(numbers.iter().map(|&slot| PageRef { slot, write_id: ANY_WRITE, ordinal: 0 }));
    let found = table.retrying(|state| find_in(table, state, &keys))?;
    let version = |(record, &number): (Option<Arc<Record>>, &VersionNumber)| {
        let version = record.and_then(|record| record.version.clone()).ok_or_else(|| missing(number))?;
        Ok(Version { expired: head.is_expired(number), ..version })
    };
    found.into_iter().zip(numbers).map(version).collect()
}

/// The versions after `known` up to `head.latest`, expired ones included.
pub(crate) fn versions_after(table: &DeltaTable, head: &Commit, known: VersionNumber) -> Result<Vec<Version>> {
    let cached: Arc<Vec<Version>> = table.cache.get(&Key::Versions).unwrap_or_default();
    // An engine gives all versions in one query, so they are all worth caching.
    let continues_cached = known.0 <= cached.len() as u64 || table.through.is_some();
    let mut newer = if continues_cached {
        let mut all = Arc::unwrap_or_clone(cached);
        if (all.len() as u64) < head.latest.0 {
            all.extend(read_versions(table, VersionNumber(all.len() as u64), head.latest)?);
            table.cache.put(Key::Versions, Arc::new(all.clone()), all.len() * BYTES_PER_WEIGHT);
        }
        all.retain(|version| version.id() > known && version.id() <= head.latest);
        all
    } else {
        read_versions(table, known, head.latest)?
    };
    for version in &mut newer {
        version.expired = head.is_expired(version.id());
    }
    Ok(newer)
}

/// Reads the versions after `known` up to `latest`.
fn read_versions(table: &DeltaTable, known: VersionNumber, latest: VersionNumber) -> Result<Vec<Version>> {
    let wanted = |bounds: &KeyBounds| {
        let (_, last_slot) = bounds.slots();
        last_slot > known.to_slot() && bounds.admits(KeyValues { ordinal: Some(0), ..KeyValues::ANY })
    };
    let mut found = Vec::new();
    let mut add = |records: &[Arc<Record>]| {
        for record in records.iter().filter(|record| record.slot > known && record.slot <= latest) {
            if record.version.is_some() {
                found.extend(checked(record)?.version.clone());
            }
        }
        Ok(())
    };
    match &table.through {
        Some(through) => add(&given::all_versions(&*through.engine)?)?,
        None => table.retrying(|state| {
            let files: Vec<_> = state.files_within(FileKind::Meta, wanted).collect();
            meta_file::read(table, &files, RowKinds::Versions, wanted, |_, records| add(records))
        })?,
    }

    found.sort_by_key(|version| version.number);
    found.dedup_by_key(|version| version.number);
    let mut numbers = found.iter().map(|version| version.number);
    if let Some(number) = (known.0 + 1..=latest.0).find(|&number| numbers.next() != Some(number)) {
        fail!(Damaged, "the row of version {number} is missing");
    }
    if let Some(newest) = found.last() {
        table.note_seen(newest.catalog);
    }
    Ok(found)
}

/// The newest known commit of a lake that must exist.
pub(crate) fn last_commit(table: &DeltaTable) -> Result<Arc<Commit>> {
    if let Some(through) = &table.through {
        return given_commit(table, through);
    }
    if table.state().version < 0 && table.refresh()?.version < 0 {
        return Err(table.store.not_a_lake("there is no Delta log; the first write creates one"));
    }
    let (_, commit) = head(table)?;
    Ok(commit)
}

/// The newest commit of a lake that an engine reads.
fn given_commit(table: &DeltaTable, through: &Through) -> Result<Arc<Commit>> {
    if let Some(commit) = through.head.get() {
        return Ok(commit.clone());
    }
    let record = given::newest_commit(&*through.engine)?;
    match record.as_ref().map(checked).transpose()?.and_then(|record| record.commit.clone()) {
        Some(commit) => Ok(through.head.get_or_init(|| commit).clone()),
        None => {
            Err(table.store.not_a_lake("it has no commit row; a copy of a lake needs the rows of the kind meta too"))
        }
    }
}

/// [`last_commit`] after a refresh, if the table can have one.
pub(crate) fn current_commit(table: &DeltaTable) -> Result<Arc<Commit>> {
    if table.through.is_none() {
        table.refresh()?;
    }
    last_commit(table)
}

/// Passes `result` on, but reports damage as expiry if `version` has expired, since its rows may then be gone.
pub(crate) fn unless_expired<T>(table: &DeltaTable, version: VersionNumber, result: Result<T>) -> Result<T> {
    if matches!(result, Err(Error::Damaged(_))) && table.through.is_none() {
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
        /// Each load costs an engine a query, which takes far longer than a round trip.
        const THROUGH_AN_ENGINE: usize = 4096;
        if self.through.is_some() {
            return THROUGH_AN_ENGINE;
        }
        (self.batch_bytes() as usize / (T::PAGE_WIDTH * BYTES_PER_WEIGHT)).clamp(16, 512)
    }
}
