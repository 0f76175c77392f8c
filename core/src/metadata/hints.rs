//! Writing the two hints that make opening a lake on an object store faster. Readers work without either.
//!
//! - The *copy of the pages* is one file with the tree pages of the newest version of `main`.
//! - The *head hint* names the newest Delta version, and the *tails* that a reader will want. A tail is the byte range
//!   of a file that a reader fetches first.

use std::sync::Arc;

use ndlake_array::Result;

use super::{meta_file, records};
use crate::delta::column_mapping::FieldIds;
use crate::delta::head_hint::{HeadHint, MAX_TAIL_BYTES, MAX_TAILS, PAGES};
use crate::delta::live_file::{FileKind, KeyValues, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::ids::VersionNumber;
use crate::history::record::Record;
use crate::history::tree::PageRef;
use crate::history::version::MAIN;
use crate::store::object::Put;

/// The copy takes no more pages once it has about this many entries, since every open fetches it.
const CATALOG_WEIGHT: usize = 1 << 15;
/// The copy takes no more pages of chunk maps once it has this many entries. Those pages are copied after the ones of
/// the catalog and the names.
const MAP_WEIGHT: usize = 1 << 13;

/// The metadata files of single commits that may be newer than the copy of the pages, newest first. The copy is written
/// with each checkpoint, so this takes one file for each log entry since the last one.
fn recent(state: &LogState) -> impl Iterator<Item = &Arc<LiveFile>> {
    let files = Vec::from_iter(state.files_of(FileKind::Meta).filter(|file| file.bounds.only_write().is_some()));
    files.into_iter().rev().take((state.version - state.checkpoint) as usize)
}

/// Whether a new copy of the pages would help: a recent commit's file is too large to be fetched whole as its tail.
pub(super) fn needs_pages(table: &DeltaTable, state: &LogState) -> bool {
    table.store.is_remote() && recent(state).any(|file| file.tail().is_some_and(|tail| tail.range.start > 0))
}

/// Writes the copy of the pages, from the roots down. A page never changes, so an old copy is never wrong.
pub(super) fn write_pages(table: &DeltaTable) -> Result<()> {
    let (_, head) = records::head(table)?;
    let root = records::version(table, &head, head.tip(MAIN)?)?.catalog;

    let mut copied = Vec::<Arc<Record>>::new();
    let mut weight = 0;
    let mut catalogs: Vec<PageRef> = head.names.into_iter().chain([root]).collect();
    let mut maps: Vec<PageRef> = Vec::new();
    while !catalogs.is_empty() && weight < CATALOG_WEIGHT || !maps.is_empty() && weight < MAP_WEIGHT {
        let level = if catalogs.is_empty() { &mut maps } else { &mut catalogs };
        let batch = Vec::from_iter(level.drain(..level.len().min(32)));
        for record in records::pages(table, &batch)? {
            catalogs.extend(record.catalog.iter().flat_map(|node| &node.pages).map(|child| child.page));
            let roots = record.catalog.iter().flat_map(|node| &node.entries).map(|tensor| &tensor.map);
            let map_nodes = roots.chain(record.chunk_map.as_deref());
            maps.extend(map_nodes.flat_map(|node| &node.pages).map(|child| child.page));
            weight += record.weight();
            copied.push(record);
        }
    }

    copied.sort_by_key(|record| record.key());
    copied.dedup_by_key(|record| record.key());
    let (_, bytes) = meta_file::encode(&copied, 0, &FieldIds::default())?;
    table.store.put(PAGES, bytes, Put::Hint).wait()
}

/// Writes the head hint, with as many tails as fit, the most useful first.
pub(super) fn write_head(table: &DeltaTable) -> Result<()> {
    let (state, head) = records::head(table)?;
    // The slot and ordinal of a commit row are the highest version number and minus its sequence number. Those of a
    // version are its number and 0.
    let holding = |slot: VersionNumber, ordinal: i64| {
        state.files_within(FileKind::Meta, move |bounds| {
            bounds.admits(KeyValues { slot: Some(slot.to_slot()), ordinal: Some(ordinal), ..KeyValues::ANY })
        })
    };
    let commit_files = holding(head.latest, -(head.sequence as i64));
    let version_files = holding(head.tip(MAIN)?, 0);
    let recent_files = recent(&state).take(MAX_TAILS / 2);
    let data_files = Vec::from_iter(state.files().filter(|file| file.kind.is_some_and(|kind| kind != FileKind::Meta)));
    let newest_data_files = data_files.into_iter().rev().take(MAX_TAILS / 4);

    let mut tails = Vec::new();
    let mut room = 2 * MAX_TAIL_BYTES;
    for file in commit_files.chain(version_files).chain(recent_files).chain(newest_data_files) {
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
