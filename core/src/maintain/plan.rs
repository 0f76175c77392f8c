//! Decides which chunks compaction re-encodes ("recodes"), and which files it rewrites. The other rows of those files
//! are copied as they are.
//!
//! The weight of a row is a rough cost of rewriting it, in bytes. A row is unused if no kept (unexpired) version refers
//! to it, and at the head if the newest version of `main` does. A row's `chain` lists the rows that must be decoded
//! before it. A link is a row that refers to cells in files outside the lake.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::census::{Census, ChunkKey};
use super::inventory::{ChunkRows, Inventory, ReadableFile};
use super::links::LinkAction;
use crate::chunk::spec::Codec;
use crate::delta::live_file::LiveFile;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::rows::data_file::RowFile;
use crate::rows::packer::FileLimits;
use crate::rows::row::RowHeader;

/// Data files below this size are merged.
pub(super) const SMALL_FILE_BYTES: u64 = 32 << 20;

/// What a round of compaction may do.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    /// Whether to merge small files and improve chains of deltas. Unused rows are dropped either way.
    pub tidy: bool,
    /// Chunks that must not be re-encoded, because writers keep building on them. `None` forbids it for every chunk.
    pub busy: Option<&'a HashSet<ChunkKey>>,
    pub links: LinkAction<'a>,
}

/// What one round of compaction rewrites.
pub(super) struct Plan<'a> {
    /// The rows that the kept versions need.
    pub census: &'a Census,
    /// The rows that the files hold.
    pub inventory: Inventory,
    pub scope: Scope<'a>,
    /// For each file of the inventory, the weight of its rows if it is to be rewritten.
    pub chosen: Vec<Option<u64>>,
    pub chunks_recoded: u64,
    pub rows_dropped: u64,
}

/// For each file, whether it is worth rewriting whatever its rows are: another engine wrote it, it has a deletion
/// vector, or it is small and can be merged with another small file.
fn untidy_files(files: &[ReadableFile]) -> Vec<bool> {
    let is_small = |readable: &ReadableFile| {
        readable.file.live.size() < SMALL_FILE_BYTES && readable.row_count < FileLimits::COMPACT.rows / 2
    };
    // Only files of one partition and with the same columns can be merged.
    let merge_group = |file: &RowFile| (file.live.kind, file.has_lists);
    let mut small_files: HashMap<_, usize> = HashMap::new();
    for readable in files {
        if is_small(readable) {
            *small_files.entry(merge_group(&readable.file)).or_default() += 1;
        }
    }

    let is_untidy = |readable: &ReadableFile| {
        let file = &*readable.file;
        let can_merge = is_small(readable) && small_files[&merge_group(file)] > 1;
        file.foreign.is_some() || file.live.add.deletion_vector.is_some() || can_merge
    };
    files.iter().map(is_untidy).collect()
}

impl<'a> Plan<'a> {
    pub fn new(table: &DeltaTable, state: &LogState, census: &'a Census, scope: Scope<'a>) -> Result<Self> {
        let inventory = Inventory::take(table, state)?;
        let file_count = inventory.files.len();
        let mut is_chosen = if scope.tidy { untidy_files(&inventory.files) } else { vec![false; file_count] };
        let mut weights = vec![0u64; file_count];
        let mut plan = Plan { census, inventory, scope, chosen: Vec::new(), chunks_recoded: 0, rows_dropped: 0 };

        for chunk in plan.inventory.chunks(census) {
            let chunk = chunk?;
            let recodes = plan.recodes(&chunk);
            for row in &chunk.stored {
                let relocates = matches!(scope.links, LinkAction::Relocate(_)) && row.header().codec.is_link();
                is_chosen[row.file_index] |= recodes || relocates;
                weights[row.file_index] += scope.links.weight(row.header());
            }
            if recodes {
                plan.chunks_recoded += u64::from(!chunk.uses.is_empty());
                plan.rows_dropped += (chunk.stored.len() - chunk.uses.len()) as u64;
            }
        }

        plan.chosen =
            is_chosen.into_iter().zip(weights).map(|(is_chosen, weight)| is_chosen.then_some(weight)).collect();
        Ok(plan)
    }

    /// Whether the chunk's rows are encoded anew, without those that no version needs.
    pub fn recodes(&self, chunk: &ChunkRows) -> bool {
        let is_raw = self.census.specs.by_id.get(&chunk.tensor_id()).is_some_and(|spec| spec.codec == Codec::Raw);
        let may_recode = self.scope.busy.is_some_and(|busy| !busy.contains(&chunk.key));
        may_recode && chunk.stored.iter().any(|row| self.calls_for_recoding(chunk, row.header(), is_raw))
    }

    /// Whether one row is reason enough to re-encode its chunk. A tensor that `is_raw` has no deltas to improve.
    fn calls_for_recoding(&self, chunk: &ChunkRows, row: &RowHeader, is_raw: bool) -> bool {
        let Some(row_use) = chunk.uses.get(&row.id()) else { return true };
        if matches!(self.scope.links, LinkAction::Materialize) && row.codec.is_link() {
            return true;
        }
        if !self.scope.tidy || is_raw {
            return false;
        }

        // A row at the head should be whole, or one delta on another tensor's row at the head.
        let stands_on_head = matches!(row.chain[..], [base] if chunk.uses.get(&base).is_some_and(|base| base.at_head));
        let is_slow_at_head = row_use.at_head && !row.chain.is_empty() && !stands_on_head;
        // A row that wants a skip link, as those of tagged versions do by default, should take at most one delta.
        let lacks_skip_link = row_use.wants_skip_link && row.chain.len() > 1;
        // A row is settled if compaction chose its encoding, or if it is a link.
        let has_new_history = !row.settled && chunk.stored.len() > 1;
        is_slow_at_head || lacks_skip_link || has_new_history
    }

    /// The files to rewrite, each with the weight of its rows.
    pub fn chosen_with_weights(&self) -> impl Iterator<Item = (&Arc<LiveFile>, u64)> {
        let files = self.inventory.files.iter().zip(&self.chosen);
        files.filter_map(|(readable, weight)| Some((&readable.file.live, (*weight)?)))
    }

    /// The files to rewrite.
    pub fn chosen_files(&self) -> impl Iterator<Item = &Arc<LiveFile>> {
        self.chosen_with_weights().map(|(file, _)| file)
    }
}
