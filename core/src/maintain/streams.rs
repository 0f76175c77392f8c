//! Sorts the rows that compaction writes into *streams*, which get files of their own, by how soon each row is likely to
//! be rewritten again.
//!
//! Rows that were just re-encoded may be so tomorrow, and must not drag settled ones along. And where a few rows have
//! expired from a large file, those behind them will be next, as in a rolling window. They go to files that grow
//! fourfold with the distance, so that a night's expiry rewrites little. So do the rows of small files that follow an
//! expired chunk without a gap, which would otherwise be merged today and split tomorrow. Where chunks lose their oldest
//! states and live on, the distance is one of age.

use std::collections::{BTreeMap, HashMap};

use ndlake_array::Result;

use super::ages::{AgeQueue, queue_level, superseded_by};
use super::chunk_rewrite::ChunkRewrite;
use super::fate::{ROW_OVERHEAD, family_of};
use super::ledger::Role;
use super::merging::TINY_FILE_BYTES;
use super::plan::Plan;
use crate::history::entry::RowId;
use crate::history::ids::TensorId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stream {
    Warm,
    Cold,
    /// Rows that are in line to expire; the higher the level, the later.
    Queued(u32),
}

impl Stream {
    pub fn role(self) -> Role {
        match self {
            Stream::Warm => Role::Warm,
            Stream::Cold => Role::Cold,
            Stream::Queued(_) => Role::Apart,
        }
    }
}

/// Follows the chunks of a plan in key order.
pub(super) struct Sorter {
    /// Whether there is so little to write that one file is best.
    is_tiny: bool,
    /// For each file of the plan, whether it is rewritten although little of it is dropped, or was queued already.
    is_queued: Vec<bool>,
    /// The bytes of all files that are rewritten; 0 if nothing may be queued.
    queueable: u64,
    by_age: HashMap<TensorId, AgeQueue>,
    tensor_id: TensorId,
    /// If all steps since an expired chunk of this tensor have come by, where they end on the first axis.
    unbroken_until: Option<u64>,
    /// The bytes that this tensor has lost so far.
    dropped: u64,
    /// The bytes that it has had in queued files since.
    passed: u64,
}

impl Sorter {
    pub fn new(plan: &Plan<'_>) -> Result<Self> {
        let is_queued = |index: usize| {
            let size = plan.inventory.live_file(index).size();
            let dropped = plan.files[index].dropped_bytes;
            !plan.scope.full && dropped > 0 && (plan.files[index].is_apart || size > TINY_FILE_BYTES.max(4 * dropped))
        };
        let is_queued = Vec::from_iter((0..plan.files.len()).map(is_queued));
        let bytes: u64 = plan.chosen_files().map(|file| file.size()).sum();
        let has_queue = is_queued.contains(&true);
        Ok(Sorter {
            is_tiny: bytes <= TINY_FILE_BYTES && !has_queue,
            by_age: if has_queue { AgeQueue::of_all(&plan.inventory)? } else { HashMap::new() },
            is_queued,
            queueable: if plan.scope.full { 0 } else { bytes },
            tensor_id: TensorId::default(),
            unbroken_until: None,
            dropped: 0,
            passed: 0,
        })
    }

    /// Notes the next chunk, and returns whether it follows an expired one without a gap on the first axis.
    fn follow(&mut self, rewrite: &ChunkRewrite) -> bool {
        let headers = || rewrite.chunk.stored.iter().map(|row| row.header());
        let start = rewrite.chunk.key.1.first().copied().unwrap_or(0);
        let len = headers().filter_map(|header| header.extent.first().copied()).max().unwrap_or(0);
        let has_expired = headers().all(|header| rewrite.dropped.contains(&header.id()));
        let is_next = self.unbroken_until.is_some_and(|end| start <= end);
        self.unbroken_until = (has_expired || is_next).then_some(start.saturating_add(len));
        is_next
    }

    /// The stream of each row of the next chunk that is written. Unless they go by age, the rows of one family stay together.
    pub fn sort(&mut self, rewrite: &ChunkRewrite) -> BTreeMap<RowId, Stream> {
        let chunk = &rewrite.chunk;
        if chunk.key.0 != self.tensor_id {
            (self.tensor_id, self.dropped, self.passed, self.unbroken_until) = (chunk.key.0, 0, 0, None);
        }
        let is_in_line = self.follow(rewrite) && self.queueable > TINY_FILE_BYTES.max(4 * self.dropped);
        let has_history = chunk.stored.iter().any(|row| superseded_by(chunk, row.header()).is_some());
        let by_age = self.by_age.get(&self.tensor_id).filter(|_| has_history && !is_in_line);

        let mut families = BTreeMap::new();
        let mut streams = BTreeMap::new();
        for row in &chunk.stored {
            let header = row.header();
            let bytes = header.size + ROW_OVERHEAD;
            if rewrite.dropped.contains(&header.id()) {
                self.dropped += bytes;
                self.passed = 0;
                continue;
            }
            let is_in_queued_file = self.is_queued[row.file_index];
            let stream = if self.is_tiny {
                Stream::Cold
            } else if rewrite.recoded.contains(&header.id()) {
                Stream::Warm
            } else if let Some(queue) = by_age.filter(|_| is_in_queued_file) {
                let level = superseded_by(chunk, header).and_then(|write| queue.level(write));
                level.map_or(Stream::Cold, Stream::Queued)
            } else if self.dropped > 0 && (is_in_line || is_in_queued_file) {
                let level = queue_level(self.passed, self.dropped);
                self.passed += bytes;
                *families.entry(family_of(header)).or_insert(Stream::Queued(level))
            } else {
                Stream::Cold
            };
            streams.insert(header.id(), stream);
        }
        streams
    }
}
