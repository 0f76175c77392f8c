//! Foresees the order in which the earlier states of a tensor's chunks will expire. A state is *superseded* by the next
//! write to its chunk, and expires along with the versions before that write. Write ids rise with time.

use std::collections::{BTreeMap, HashMap};

use ndlake_array::Result;

use super::fate::ROW_OVERHEAD;
use super::inventory::{ChunkRows, Inventory};
use crate::history::ids::TensorId;
use crate::rows::row::RowHeader;

/// Each has an open file, and so takes memory.
const QUEUE_LEVELS: u32 = 5;

/// The level in the queue for expiry of a row that has `ahead` bytes before it, if a run drops `dropped` bytes.
pub(super) fn queue_level(ahead: u64, dropped: u64) -> u32 {
    /// A file should have about this much at least.
    const LEAST_BYTES: u64 = 8 << 10;
    (1 + ahead / dropped.max(LEAST_BYTES)).ilog(4).min(QUEUE_LEVELS - 1)
}

/// The id of the write that has superseded `row`, as far as the inventory knows.
pub(super) fn superseded_by(chunk: &ChunkRows, row: &RowHeader) -> Option<i64> {
    let next = chunk.stored.get(chunk.stored.partition_point(|other| other.header().id() <= row.id()));
    let newer_base = || row.chain.last().copied().filter(|&base| base > row.id());
    next.map(|next| next.header().id()).or_else(newer_base).map(|id| id.write_id)
}

/// The levels of the superseded rows of one tensor. Each begins at the write that is its key.
pub(super) struct AgeQueue(BTreeMap<i64, u32>);

impl AgeQueue {
    /// A queue for each tensor that loses superseded rows now.
    pub fn of_all(inventory: &Inventory) -> Result<HashMap<TensorId, AgeQueue>> {
        let mut queues = HashMap::new();
        let mut tally = Tally::default();
        for chunk in inventory.chunks() {
            let chunk = chunk?;
            let (tensor_id, _) = chunk.key;
            if tensor_id != tally.tensor_id {
                queues.extend(std::mem::replace(&mut tally, Tally { tensor_id, ..Tally::default() }).into_queue());
            }
            tally.add(&chunk);
        }
        queues.extend(tally.into_queue());
        Ok(queues)
    }

    /// The level of a row that `write` has superseded. `None` if the row has outlived its turn, as a tagged one does.
    pub fn level(&self, write: i64) -> Option<u32> {
        self.0.range(..=write).next_back().map(|(_, &level)| level)
    }
}

/// The superseded rows of one tensor.
#[derive(Default)]
struct Tally {
    tensor_id: TensorId,
    dropped_bytes: u64,
    /// The latest write that has superseded a dropped row.
    expired_until: Option<i64>,
    /// By the write that has superseded them, the bytes of the rows that stay.
    kept_bytes: BTreeMap<i64, u64>,
}

impl Tally {
    fn add(&mut self, chunk: &ChunkRows) {
        for row in chunk.stored.iter().map(|row| row.header()) {
            let Some(write) = superseded_by(chunk, row) else { continue };
            if chunk.need(row.id()).is_garbage {
                self.dropped_bytes += row.size + ROW_OVERHEAD;
                self.expired_until = self.expired_until.max(Some(write));
            } else {
                *self.kept_bytes.entry(write).or_default() += row.size + ROW_OVERHEAD;
            }
        }
    }

    fn into_queue(self) -> Option<(TensorId, AgeQueue)> {
        let expired_until = self.expired_until?;
        let mut levels = BTreeMap::new();
        let mut ahead = 0;
        for (write, bytes) in self.kept_bytes.into_iter().filter(|&(write, _)| write > expired_until) {
            let level = queue_level(ahead, self.dropped_bytes);
            if levels.values().next_back() != Some(&level) {
                levels.insert(write, level);
            }
            ahead += bytes;
        }
        Some((self.tensor_id, AgeQueue(levels)))
    }
}
