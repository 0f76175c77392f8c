//! Which cells of a grid are rows.

use serde::{Deserialize, Serialize};

use super::changes::{Diff, History};
use super::chunk_rows::ChunkRows;
use crate::field::{Operator, Stored};
use crate::operators::Nearest;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Listing {
    Every,
    /// The set cells of a sparse tensor, each of which comes with its value.
    Set(Stored),
    History(History),
    Diff(Box<Diff>),
    Chunks(ChunkRows),
    /// Each comes with its score.
    Nearest(Nearest),
}

impl Listing {
    pub fn is_every(&self) -> bool {
        matches!(self, Listing::Every)
    }

    pub fn name(&self) -> Option<String> {
        Some(match self {
            Listing::Every => return None,
            Listing::Set(stored) => stored.name(),
            Listing::History(History(states)) => {
                format!("history of {:?} over {} versions", states[0].tensor().name(), states.len())
            }
            Listing::Diff(diff) => format!("diff of {} and {}", diff.old.name(), diff.new.name()),
            Listing::Chunks(rows) => format!("chunks of {:?} at version {}", rows.tensor.name(), rows.tensor.version()),
            Listing::Nearest(search) => format!("nearest in {}", search.field.name()),
        })
    }

    /// About the most rows that it has among so many cells.
    pub fn rows_among(&self, cells: u64) -> u64 {
        const CELLS_OF_A_SPARSE_ROW: u64 = 1 << 16;
        let listed = |stored: &Stored| match stored.tensor().spec().layout.is_sparse() {
            true => cells.min(stored.tensor().chunk_count().saturating_mul(CELLS_OF_A_SPARSE_ROW)),
            false => cells,
        };
        match self {
            Listing::Every => cells,
            Listing::Set(stored) => listed(stored),
            Listing::Diff(diff) => listed(&diff.new),
            Listing::History(History(states)) => states.iter().map(listed).fold(0, u64::saturating_add),
            Listing::Chunks(rows) => rows.tensor.grid_size(),
            Listing::Nearest(search) => {
                let given = search.vectors.shape().iter().rev().skip(1).product::<u64>();
                cells.min(given.saturating_mul(search.count as u64))
            }
        }
    }
}
