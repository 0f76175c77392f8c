//! Decides what becomes of each row of one chunk: it is dropped, re-encoded ("recoded"), or left as it is.
//!
//! A row's `chain` lists the rows that must be decoded before it. It can be recoded only together with all rows that
//! stand on it, so a row that stays *pins* its chain. A row is *settled* if compaction chose its encoding, or if it is a
//! link to cells in outside files. It is at the head if the newest version of `main` uses it.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::inventory::{ChunkRows, StoredRow};
use super::links::LinkAction;
use super::parts::{ChunkKey, Specs};
use crate::chunk::spec::Codec;
use crate::history::entry::RowId;
use crate::rows::row::RowHeader;

/// What a row takes in a file beside its payload.
pub(super) const ROW_OVERHEAD: u64 = 128;

/// What a round of compaction may do.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    /// Whether to merge small files and improve chains of deltas. Garbage is dropped either way.
    pub tidy: bool,
    /// Whether to do all that would help, however much must be rewritten for it.
    pub full: bool,
    /// Chunks that must not be recoded, because writers keep building on them. `None` forbids it for every chunk.
    pub busy: Option<&'a HashSet<ChunkKey>>,
    pub links: LinkAction<'a>,
}

impl Scope<'_> {
    pub fn may_recode(&self, chunk: &ChunkKey) -> bool {
        self.busy.is_some_and(|busy| !busy.contains(chunk))
    }
}

/// What becomes of the rows of one chunk. Those that are not named stay as they are.
#[derive(Default)]
pub(super) struct Fate {
    pub dropped: BTreeSet<RowId>,
    pub recoded: BTreeSet<RowId>,
    /// The recoded rows that must be, whatever it costs: those that stand on a dropped row, and links to materialize.
    pub urgent: BTreeSet<RowId>,
}

impl Fate {
    /// `is_movable` says whether a row's file may be rewritten. The files of dropped and urgent rows always may.
    /// `is_apart` says whether that file is full, or in line to expire.
    pub fn of(
        chunk: &ChunkRows,
        scope: Scope<'_>,
        specs: &Specs,
        is_movable: impl Fn(&StoredRow) -> bool,
        is_apart: impl Fn(&StoredRow) -> bool,
    ) -> Fate {
        let mut fate = Fate::default();
        if !chunk.is_dirty() || !scope.may_recode(&chunk.key) {
            return fate;
        }
        fate.dropped =
            chunk.stored.iter().map(|row| row.header().id()).filter(|&id| chunk.need(id).is_garbage).collect();
        let is_urgent = |row: &&RowHeader| {
            let is_materialized = matches!(scope.links, LinkAction::Materialize) && row.codec.is_link();
            is_materialized || row.chain.iter().any(|base| fate.dropped.contains(base))
        };
        fate.urgent = chunk.used().map(StoredRow::header).filter(is_urgent).map(RowHeader::id).collect();
        fate.recoded = fate.urgent.clone();

        let has_deltas = specs.by_id.get(&chunk.key.0).is_some_and(|spec| spec.codec != Codec::Raw);
        if scope.tidy && has_deltas && chunk.used().any(|row| is_improvable(chunk, row.header())) {
            let closed = if scope.full { HashSet::new() } else { closed_rows(chunk, is_apart) };
            let stays = |row: &StoredRow| {
                let id = row.header().id();
                !fate.urgent.contains(&id) && (closed.contains(&id) || !is_movable(row))
            };
            let pinned = pinned_rows(chunk, stays);
            let rows = chunk.used().map(StoredRow::header).filter(|row| !row.codec.is_link());
            fate.recoded.extend(rows.map(RowHeader::id).filter(|id| !pinned.contains(id)));
        }
        fate
    }
}

/// Whether one row is reason enough to recode its chunk.
fn is_improvable(chunk: &ChunkRows, row: &RowHeader) -> bool {
    let has_new_history = !row.settled && chunk.used().nth(1).is_some();
    is_slow_at_head(chunk, row) || lacks_skip_link(chunk, row) || has_new_history
}

/// A row at the head should be whole, or one delta on another tensor's row at the head.
fn is_slow_at_head(chunk: &ChunkRows, row: &RowHeader) -> bool {
    let stands_on_head = matches!(row.chain[..], [base] if chunk.need(base).at_head);
    chunk.need(row.id()).at_head && !row.chain.is_empty() && !stands_on_head
}

/// A row that wants a skip link, as those of tagged versions do by default, should take at most one delta.
fn lacks_skip_link(chunk: &ChunkRows, row: &RowHeader) -> bool {
    chunk.need(row.id()).wants_skip_link && row.chain.len() > 1
}

/// The rows that are not recoded: those that pass `stays`, and those on which they stand.
fn pinned_rows(chunk: &ChunkRows, stays: impl Fn(&StoredRow) -> bool) -> HashSet<RowId> {
    let mut pinned = HashSet::new();
    for row in chunk.used().filter(|row| stays(row)).map(StoredRow::header) {
        pinned.extend(row.chain.iter().copied().chain([row.id()]));
    }

    // A skip link to a row that stays is as good as it can be.
    let has_final_link = |row: &&RowHeader| {
        let need = chunk.need(row.id());
        row.settled
            && need.wants_skip_link
            && !need.at_head
            && matches!(row.chain[..], [base] if pinned.contains(&base))
    };
    let linked = Vec::from_iter(chunk.used().map(StoredRow::header).filter(has_final_link).map(RowHeader::id));
    pinned.extend(linked);
    pinned
}

/// The first row of the *family* of a settled row: the rows that one compaction encoded together, from the newest state
/// back. That first row is whole, or one delta on an older whole row that was pinned.
pub(super) fn family_of(row: &RowHeader) -> RowId {
    match row.chain[..] {
        [] => row.id(),
        [whole, ..] if whole > row.id() => whole,
        [_] => row.id(),
        [_, first, ..] => first,
    }
}

/// The settled rows that are not recoded for each new state. Rows that are recoded together share a file, and are closed
/// together once they are many. Closing only the oldest would cut off one state a night, which would then be stored whole.
/// A family is opened again for a new skip link, or if one of its older states has been restored.
fn closed_rows(chunk: &ChunkRows, is_apart: impl Fn(&StoredRow) -> bool) -> HashSet<RowId> {
    let mut by_file = HashMap::<usize, Vec<&StoredRow>>::new();
    for row in chunk.used().filter(|row| row.header().settled) {
        by_file.entry(row.file_index).or_default().push(row);
    }
    let is_restored = |row: &RowHeader| row.settled && row.chain.len() > 1 && chunk.need(row.id()).at_head;
    let too_deep = chunk.used().map(StoredRow::header).filter(|row| lacks_skip_link(chunk, row) || is_restored(row));
    let reopened = HashSet::<RowId>::from_iter(too_deep.map(family_of));

    let closed = by_file.into_values().filter(|rows| is_apart(rows[0]) || are_many(chunk, rows)).flatten();
    let closed = closed.map(StoredRow::header).filter(|row| !is_slow_at_head(chunk, row));
    closed.filter(|row| !reopened.contains(&family_of(row))).map(RowHeader::id).collect()
}

/// Whether `rows` cost too much to recode.
fn are_many(chunk: &ChunkRows, rows: &[&StoredRow]) -> bool {
    /// Each state takes a decoding and several encodings of the whole chunk.
    const MOST_STATES: u64 = 64;
    /// The most that the states may take, in whole rows. Closing them wastes up to one.
    const MOST_WHOLE_ROWS: u64 = 8;
    /// A delta that only crops its base is no larger. It takes little more than its header to rewrite.
    const CROP_BYTES: u64 = 32;

    let headers = || rows.iter().map(|row| row.header());
    let header_of = |id: RowId| chunk.find(id).map(|row| row.header());
    let whole = headers().filter_map(|row| row.chain.first().map_or(Some(row), |&whole| header_of(whole)));
    let whole_bytes = whole.map(|row| row.size).max().unwrap_or(0) + ROW_OVERHEAD;

    let is_crop = |row: &RowHeader| {
        let first = header_of(family_of(row));
        row.size <= CROP_BYTES && first.is_some_and(|first| row.crops(first))
    };
    let sizes = Vec::from_iter(headers().filter(|row| !is_crop(row)).map(|row| row.size));
    sizes.len() as u64 > MOST_STATES
        || sizes.iter().sum::<u64>() > MOST_WHOLE_ROWS * whole_bytes
        || rows.len() as u64 > MOST_STATES.max(2 * whole_bytes / ROW_OVERHEAD)
}
