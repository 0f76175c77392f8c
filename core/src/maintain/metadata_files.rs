//! Chooses and rewrites metadata files: it drops the pages that are garbage, and merges small files.
//!
//! A *record* is one metadata row: a commit, a version or a page of a tree. Its *weight* is roughly the number of
//! entries in it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ndlake_array::Result;

use super::census::Census;
use super::ledger::{MetaNote, Role, digest, is_foreign};
use super::merging::{TINY_FILE_BYTES, worth_merging};
use crate::delta::live_file::{FileKind, KeyBounds, LiveFile};
use crate::delta::properties::is_append_only;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::head::{Commit, Name, Span};
use crate::history::ids::VersionNumber;
use crate::history::record::Record;
use crate::history::tree::{self, Child, Node};
use crate::metadata::attempt::{FileChanges, KEPT_COMMITS};
use crate::metadata::contention::Patience;
use crate::metadata::meta_file::{self, GROUP_WEIGHT, RowKinds};
use crate::metadata::rewrite::{Selector, rewrite};
use crate::stream::batches;

/// Up to this many small files are left alone, since every commit adds one.
const TOLERATED_SMALL_FILES: usize = 3;
/// A file of this size or more is not merged.
const LARGE_FILE_BYTES: u64 = 2 << 20;
/// One commit replaces files of about this size.
const STEP_BYTES: u64 = 64 << 20;

/// Files that are rewritten together.
pub(super) struct Batch {
    pub files: Vec<Arc<LiveFile>>,
    /// Whether it is one large file that has lost a few of its oldest pages. The next will then follow, so it is cut into
    /// files that grow with the age of their records, and a night's expiry rewrites little.
    is_queued: bool,
}

pub(super) struct MetadataPlan {
    pub batches: Vec<Batch>,
    /// Whether there is garbage that the table does not let us drop.
    pub leaves_garbage: bool,
}

/// For each record, whether it is a page of a catalog or a chunk map that no kept version uses.
fn are_garbage(census: &Census, records: &[Arc<Record>]) -> Result<Vec<bool>> {
    let keys = Vec::from_iter(records.iter().map(|record| record.key()));
    let is_garbage = |(record, is_used): (&Arc<Record>, Option<bool>)| {
        let is_page = record.catalog.is_some() || record.chunk_map.is_some();
        is_page && !is_used.unwrap_or(!Span::any_has(&census.uncounted, record.slot))
    };
    Ok(records.iter().zip(census.pages.get_many(&Vec::from_iter(&keys))?).map(is_garbage).collect())
}

/// The number of records of garbage in each file that has some, by its digest.
fn find_garbage(table: &DeltaTable, state: &LogState, census: &Census) -> Result<HashMap<u64, u64>> {
    let mut unused = BTreeSet::new();
    for page in census.pages.iter() {
        let (page, is_used) = page?;
        unused.extend(Some((page.slot.to_slot(), page.ordinal)).filter(|_| !is_used));
    }
    let has_unused = |bounds: &KeyBounds| {
        let ((first, last), (least, most)) = (bounds.slots(), bounds.ordinals());
        let mut pages = unused.range((first, least)..).take_while(|&&key| key <= (last, most));
        pages.any(|(_, ordinal)| (least..=most).contains(ordinal))
    };
    let has_uncounted = |bounds: &KeyBounds| {
        let (first, last) = bounds.slots();
        let spans = &census.uncounted;
        let next = spans.get(spans.partition_point(|span| span.last < VersionNumber(first.max(0) as u64)));
        next.is_some_and(|span| span.first.to_slot() <= last) && bounds.ordinals().1 > 0
    };
    let wanted = |bounds: &KeyBounds| has_unused(bounds) || has_uncounted(bounds);

    let mut found = HashMap::new();
    let files = Vec::from_iter(state.files_within(FileKind::Meta, wanted));
    meta_file::read(table, &files, RowKinds::All, wanted, |file, records| {
        let count = are_garbage(census, records)?.into_iter().filter(|&is_garbage| is_garbage).count() as u64;
        if count > 0 {
            *found.entry(digest(file)).or_default() += count;
        }
        Ok(())
    })?;
    Ok(found)
}

impl MetadataPlan {
    /// With `tidy` it also merges small files, and replaces those that another engine has written or changed.
    pub fn new(table: &DeltaTable, state: &LogState, census: &Census, tidy: bool, full: bool) -> Result<Self> {
        let mut garbage = find_garbage(table, state, census)?;
        let leaves_garbage = is_append_only(state) && !std::mem::take(&mut garbage).is_empty();

        let mut plan = MetadataPlan { batches: Vec::new(), leaves_garbage };
        let mut spoilt = Vec::new();
        let mut small = Vec::new();
        for file in state.files_of(FileKind::Meta) {
            let is_apart = census.ledger.meta.get(&digest(file)).is_some_and(|note| note.role == Role::Apart);
            match garbage.get(&digest(file)) {
                Some(count) if !full && file.size() > TINY_FILE_BYTES && 4 * count < file.rows => {
                    plan.batches.push(Batch { files: vec![file.clone()], is_queued: true })
                }
                Some(_) => spoilt.push(file),
                None if tidy && is_foreign(file) => spoilt.push(file),
                None if tidy && !is_apart && file.size() < LARGE_FILE_BYTES => small.push(file),
                None => {}
            }
        }

        let mut merged = if full { small } else { worth_merging(small) };
        if merged.len() > TOLERATED_SMALL_FILES || full && !spoilt.is_empty() {
            spoilt.append(&mut merged);
        }
        spoilt.sort_by_key(|file| file.bounds.slots());
        for files in batches(&spoilt, STEP_BYTES, |file| file.size()) {
            plan.batches.push(Batch { files: files.iter().copied().cloned().collect(), is_queued: false });
        }
        Ok(plan)
    }
}

/// Keeps the records that the lake needs.
struct Needed<'a> {
    table: &'a DeltaTable,
    head: &'a Commit,
    /// `None` if no record may be dropped.
    census: Option<&'a Census>,
    is_queued: bool,
}

impl Needed<'_> {
    /// Whether the tree of names has the page `record`.
    fn is_current_name_page(&self, record: &Record, page: &Node<Name>) -> Result<bool> {
        let first = page.entries.first().map(|entry| &entry.name).or(page.pages.first().map(|child| &child.first));
        let sought =
            Child { first: first.cloned().unwrap_or_default(), page: record.key(), count: 0, bounds: Vec::new() };
        let root = tree::load_one::<Name>(self.table, self.head.names)?;
        Ok(self.head.names == Some(record.key()) || root.has_pages(self.table, &[&sought])? == [true])
    }
}

impl Selector for Needed<'_> {
    /// Recent commits stay, and so does the row of every version.
    fn keeps(&self, records: &[Arc<Record>]) -> Result<Vec<bool>> {
        let Some(census) = self.census else { return Ok(vec![true; records.len()]) };
        let keeps = |(record, is_garbage): (&Arc<Record>, bool)| match (&record.commit, &record.names) {
            (Some(commit), _) => Ok(commit.sequence.saturating_add(KEPT_COMMITS) > self.head.sequence),
            (_, Some(page)) => self.is_current_name_page(record, page),
            _ => Ok(!is_garbage),
        };
        records.iter().zip(are_garbage(census, records)?).map(keeps).collect()
    }

    fn first_weight(&self) -> usize {
        if self.is_queued { GROUP_WEIGHT } else { usize::MAX }
    }
}

impl Batch {
    /// Replaces the files, which are of `state`, and notes the new ones in the ledger.
    pub fn rewrite(
        &self,
        table: &DeltaTable,
        state: &LogState,
        head: &Commit,
        census: &mut Census,
    ) -> Result<FileChanges> {
        let needed = Needed {
            table,
            head,
            census: Some(&*census).filter(|_| !is_append_only(state)),
            is_queued: self.is_queued,
        };
        let changes = rewrite(table, &Vec::from_iter(&self.files), head.vacuum_cutoff, &needed, Patience::Job)?;

        for file in &changes.remove {
            census.ledger.meta.remove(&digest(file));
        }
        for (index, file) in changes.add.iter().enumerate() {
            let is_apart = if self.is_queued { index > 0 } else { index + 1 < changes.add.len() };
            let role = if is_apart { Role::Apart } else { Role::Cold };
            census.ledger.meta.insert(digest(file), MetaNote { role, rows: file.rows });
        }
        Ok(changes)
    }
}
