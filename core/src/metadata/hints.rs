//! Writing the hints that shorten a cold open on an object store.

use std::sync::Arc;

use ndlake_array::Result;

use crate::delta::column_mapping::FieldIds;
use crate::delta::head_hint::{HeadHint, MAX_TAIL_BYTES, MAX_TAILS, PAGES};
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::record::Record;
use crate::history::tree::PageRef;
use crate::history::version::MAIN;
use crate::metadata::{meta_file, records};
use crate::store::object::Put;

/// Beyond these many entries, catalog pages and then all pages are left out of the copy, which every open fetches.
const CATALOG_WEIGHT: usize = 1 << 15;
const MAP_WEIGHT: usize = 1 << 13;

/// The metadata files of single commits that may be newer than the copy of the pages, newest first.
fn recent(state: &LogState) -> impl Iterator<Item = &Arc<LiveFile>> {
    let files = Vec::from_iter(state.files_of(FileKind::Meta).filter(|file| file.bounds.0[2].0 == file.bounds.0[2].1));
    files.into_iter().rev().take((state.version - state.checkpoint) as usize)
}

/// Whether the pages of recent commits cannot be had in one request each.
pub(super) fn needs_pages(table: &DeltaTable, state: &LogState) -> bool {
    table.store.is_remote() && recent(state).any(|file| file.tail().is_some_and(|tail| tail.range.start > 0))
}

/// Copies the pages of the head of `main`, level by level. A page never changes, so an old copy is never wrong.
pub(super) fn write_pages(table: &DeltaTable) -> Result<()> {
    let head = records::head(table)?.1;
    let root = records::version(table, &head, head.tip(MAIN)?)?.catalog;
    let mut copied = Vec::<Arc<Record>>::new();
    let mut weight = 0;
    let mut catalogs: Vec<PageRef> = head.names.into_iter().chain([root]).collect();
    let mut maps: Vec<PageRef> = Vec::new();
    while !catalogs.is_empty() && weight < CATALOG_WEIGHT || !maps.is_empty() && weight < MAP_WEIGHT {
        let level = if catalogs.is_empty() { &mut maps } else { &mut catalogs };
        for record in records::pages(table, &Vec::from_iter(level.drain(..level.len().min(32))))? {
            catalogs.extend(record.catalog.iter().flat_map(|node| &node.pages).map(|child| child.page));
            let roots = record.catalog.iter().flat_map(|node| &node.entries).map(|tensor| &tensor.map);
            maps.extend(roots.chain(record.chunk_map.as_deref()).flat_map(|node| &node.pages).map(|child| child.page));
            weight += record.weight();
            copied.push(record);
        }
    }
    copied.sort_by_key(|record| record.key());
    copied.dedup_by_key(|record| record.key());
    table.store.put(PAGES, meta_file::encode(&copied, 0, &FieldIds::default())?.1, Put::Hint).wait()
}

pub(super) fn write_head(table: &DeltaTable) -> Result<()> {
    let (state, head) = records::head(table)?;
    let holding = |slot: u64, ordinal: i64| {
        state.files_within(FileKind::Meta, move |bounds| bounds.admits([None, Some(slot as i64), None, Some(ordinal)]))
    };
    let rows = holding(head.latest, -(head.sequence as i64)).chain(holding(head.tip(MAIN)?, 0));
    let data = Vec::from_iter(state.files().filter(|file| file.kind.is_some_and(|kind| kind != FileKind::Meta)));
    let mut tails = Vec::new();
    let mut room = 2 * MAX_TAIL_BYTES;
    for file in rows.chain(recent(&state).take(MAX_TAILS / 2)).chain(data.into_iter().rev().take(MAX_TAILS / 4)) {
        let Some(range) = file.tail().map(|tail| tail.range) else { continue };
        let len = range.end - range.start;
        let tail = (file.path.to_string(), range);
        if len <= room.min(MAX_TAIL_BYTES) && !tails.contains(&tail) {
            room -= len;
            tails.push(tail);
        }
    }
    HeadHint { version: state.version, has_pages: state.checkpoint >= 0, tails }.write(&table.store)
}
