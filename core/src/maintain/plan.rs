//! Decides which data files a round of compaction rewrites. Settled rows are not rewritten for the sake of a small
//! neighbour: a large file stays unless it has garbage, or a good share of it would be re-encoded.
//!
//! The weight of a row is a rough cost of rewriting it, in bytes. A link is a row that refers to cells in files outside
//! the lake.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::census::Census;
use super::fate::{Fate, ROW_OVERHEAD, Scope};
use super::inventory::{ChunkRows, Inventory, StoredRow};
use super::ledger::{Ledger, Role, data_files, digest, is_foreign};
use super::links::LinkAction;
use super::merging::{TINY_FILE_BYTES, worth_merging};
use super::needs::{self, Marker};
use super::parts::Specs;
use crate::delta::live_file::LiveFile;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::rows::packer::FileLimits;

/// Data files below this size may be merged.
pub(super) const SMALL_FILE_BYTES: u64 = 32 << 20;

/// A file is rewritten to re-encode some of its rows if it is at most this many times as large as they are.
const MOST_AMPLIFICATION: u64 = 16;

/// What a plan knows about one file of its inventory.
#[derive(Clone, Copy, Default)]
pub(super) struct FilePlan {
    pub is_chosen: bool,
    /// Whether it has the role [`Role::Apart`].
    pub is_apart: bool,
    /// The weight of all its rows.
    pub weight: u64,
    /// The bytes of the rows that would be re-encoded if the file were rewritten.
    improvable_bytes: u64,
    /// The bytes of the rows that are dropped.
    pub dropped_bytes: u64,
}

/// What one round of compaction rewrites.
pub(super) struct Plan<'a> {
    pub inventory: Inventory,
    pub scope: Scope<'a>,
    /// For each file of the inventory.
    pub files: Vec<FilePlan>,
    /// The paths of all data files that there were.
    pub known: HashSet<Arc<str>>,
}

pub(super) fn is_small(file: &LiveFile) -> bool {
    file.size() < SMALL_FILE_BYTES && file.rows < FileLimits::COMPACT.rows as u64 / 2
}

/// The small files to merge, by their digests. Nothing is merged unless there is a fresh file, so a second run does nothing.
fn files_to_merge(state: &LogState, ledger: &Ledger, scope: Scope<'_>) -> HashSet<u64> {
    // Only files of one partition and with the same columns can be merged.
    let mut groups = HashMap::<_, Vec<&Arc<LiveFile>>>::new();
    let mut has_fresh_file = false;
    for file in data_files(state) {
        let Some(note) = ledger.data.get(&digest(file)) else { continue };
        has_fresh_file |= note.role == Role::Fresh;
        if is_small(file) && matches!(note.role, Role::Fresh | Role::Cold) {
            groups.entry((file.kind, note.has_lists)).or_default().push(file);
        }
    }
    let merged = groups.into_values().map(|files| if scope.full { files } else { worth_merging(files) });
    merged.filter(|files| scope.tidy && has_fresh_file && files.len() > 1).flatten().map(|file| digest(file)).collect()
}

impl<'a> Plan<'a> {
    pub fn new(state: &LogState, mut marker: Marker<'_>, scope: Scope<'a>) -> Result<Self> {
        let table: &DeltaTable = marker.table;
        let census: &Census = marker.census;
        let merged = files_to_merge(state, &census.ledger, scope);
        // Links may be in any file. A job that changes them begins from a blank ledger, to which all files are fresh.
        let sees_all = census.is_full;
        let mut inventory = needs::begin(table, state, census)?;
        inventory.open(
            table,
            |file| (scope.tidy || sees_all) && census.ledger.role(file) == Some(Role::Fresh),
            true,
        )?;
        inventory.open(table, |file| merged.contains(&digest(file)) || scope.tidy && is_foreign(file), false)?;

        let has_marked_all = scope.tidy && census.ledger.tidied.is_none() && census.ledger.linked.is_empty();
        if scope.tidy {
            marker.mark_changes(&mut inventory)?;
        }
        inventory.complete(table)?;
        if !has_marked_all {
            marker.mark_older_rows(&mut inventory)?;
        }

        let is_untidy = |file: &LiveFile| merged.contains(&digest(file)) || scope.tidy && is_foreign(file);
        let files = inventory
            .files
            .iter()
            .map(|file| FilePlan {
                is_chosen: is_untidy(&file.live),
                is_apart: marker.census.ledger.role(&file.live) == Some(Role::Apart),
                ..FilePlan::default()
            })
            .collect();
        let known = data_files(state).map(|file| file.path.clone()).collect();
        let mut plan = Plan { inventory, scope, files, known };
        plan.choose_files(&marker.census.specs)?;
        Ok(plan)
    }

    fn choose_files(&mut self, specs: &Specs) -> Result<()> {
        let Plan { inventory, scope, files, .. } = self;
        for chunk in inventory.chunks() {
            let chunk = chunk?;
            chunk.check_complete()?;
            let fate = Fate::of(&chunk, *scope, specs, |_| true, |row| files[row.file_index].is_apart);
            for (index, row) in chunk.stored.iter().enumerate() {
                let header = row.header();
                let id = header.id();
                let bytes = header.size + ROW_OVERHEAD;
                let file = &mut files[row.file_index];
                file.weight += scope.links.weight(header);
                file.dropped_bytes += if fate.dropped.contains(&id) { bytes } else { 0 };
                file.improvable_bytes += if fate.recoded.contains(&id) { bytes } else { 0 };

                // A writer's delta lies among what has changed, and would otherwise lengthen chains for ever.
                let is_new_delta = !header.settled && !header.chain.is_empty() && fate.recoded.contains(&id);
                let relocates = matches!(scope.links, LinkAction::Relocate(_)) && header.codec.is_link();
                file.is_chosen |= fate.urgent.contains(&id) || is_new_delta || relocates || is_duplicate(&chunk, index);
            }
        }

        for (index, file) in files.iter_mut().enumerate() {
            let size = inventory.live_file(index).size();
            let is_cheap = scope.full || size <= TINY_FILE_BYTES.max(file.improvable_bytes * MOST_AMPLIFICATION);
            file.is_chosen |= file.dropped_bytes > 0 || file.improvable_bytes > 0 && is_cheap;
        }
        Ok(())
    }

    pub fn is_chosen(&self, row: &StoredRow) -> bool {
        self.files[row.file_index].is_chosen
    }

    /// The files to rewrite, each with what is known about it.
    pub fn chosen(&self) -> impl Iterator<Item = (&Arc<LiveFile>, &FilePlan)> {
        let files = self.inventory.files.iter().zip(&self.files);
        files.filter(|(_, plan)| plan.is_chosen).map(|(file, plan)| (&file.live, plan))
    }

    /// The files to rewrite.
    pub fn chosen_files(&self) -> impl Iterator<Item = &Arc<LiveFile>> {
        self.chosen().map(|(file, _)| file)
    }
}

/// Whether the row at `index` is stored more than once. No copy may outlast a change to another.
fn is_duplicate(chunk: &ChunkRows, index: usize) -> bool {
    let id_at = |index: usize| chunk.stored.get(index).map(|row| row.header().id());
    id_at(index) == id_at(index + 1) || id_at(index) == id_at(index.wrapping_sub(1))
}
