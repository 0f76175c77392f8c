//! A listing says which cells of a grid are rows, before its boxes and filters narrow them down.
//!
//! A grid is a table over the cells of a shape. A cell of a tensor is set if it differs from the fill value.

use serde::{Deserialize, Serialize};

use super::changes::{Diff, History};
use super::chunk_rows::ChunkRows;
use crate::field::{Operator, Stored};
use crate::operators::Nearest;

/// The source of a grid's rows. All but `Every` also give values, which `Column::Listed` refers to.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Listing {
    /// Every cell of the shape.
    Every,
    /// The set cells of a sparse tensor, each of which comes with its value.
    Set(Stored),
    /// The cells of several versions of a tensor, each with its value and its version.
    History(History),
    /// The cells that differ between two versions, each with its old and its new value.
    Diff(Box<Diff>),
    /// A row for each chunk of a tensor.
    Chunks(ChunkRows),
    /// The vectors that a search finds, each with its score.
    Nearest(Nearest),
}

impl Listing {
    pub fn is_every(&self) -> bool {
        matches!(self, Listing::Every)
    }

    /// A description for plans and errors; `None` for `Every`.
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

    /// A rough upper bound on the number of rows among so many cells.
    pub fn rows_among(&self, cells: u64) -> u64 {
        // The number of cells assumed for each stored chunk of a sparse tensor.
        const CELLS_OF_A_SPARSE_ROW: u64 = 1 << 16;
        let listed = |stored: &Stored| {
            if stored.tensor().spec().layout.is_sparse() {
                cells.min(stored.tensor().chunk_count().saturating_mul(CELLS_OF_A_SPARSE_ROW))
            } else {
                cells
            }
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
