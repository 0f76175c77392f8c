//! A chunk as a plan describes it before it is read, and its cells afterwards.

use std::sync::Arc;

use ndlake_array::{Cells, Region, Stats};

use crate::chunk::spec::TensorSpec;
use crate::history::entry::ChunkEntry;

/// One chunk of a dense tensor, or one row of a sparse one, before it is read.
#[derive(Debug, Clone)]
pub struct ChunkInfo {
    pub(super) region: Region,
    pub(super) spec: Arc<TensorSpec>,
    /// `None` for a dense chunk that is all fill, and so has no row.
    pub(crate) entry: Option<ChunkEntry>,
}

impl ChunkInfo {
    /// For a dense tensor, the chunk's box cut off at the tensor's shape. For a sparse one, the box around the row's
    /// cells.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Identifies the stored cells; `None` for a dense chunk that is all fill and has no row.
    pub fn hash(&self) -> Option<&[u8; 32]> {
        self.entry.as_ref().map(|entry| &entry.hash)
    }

    /// The number of cells that reading the chunk would give.
    pub fn cell_count(&self) -> u64 {
        let sparse = self.entry.as_ref().filter(|_| self.spec.layout.is_sparse());
        sparse.map_or(self.region.volume(), ChunkEntry::cell_count)
    }

    /// A summary of the chunk's cells; `None` if they were linked, and so never seen.
    pub fn stats(&self) -> Option<Stats> {
        let TensorSpec { dtype, fill, layout, .. } = &*self.spec;
        let stored = match &self.entry {
            Some(entry) => Stats::from_list(*dtype, &entry.stats)?,
            None => Stats::of(*dtype, &[]),
        };
        // The cells of a dense chunk that its row does not cover are fill.
        let filled = if layout.is_sparse() { 0 } else { self.region.volume().checked_sub(stored.count)? };
        Some(if filled == 0 { stored } else { stored.merged(Stats::repeated(*dtype, fill, filled)) })
    }

    /// Roughly the memory that the chunk takes when decoded.
    pub fn byte_size(&self) -> u64 {
        let size = self.spec.dtype.size() as u64;
        match &self.entry {
            Some(entry) if self.spec.layout.is_sparse() => {
                entry.cell_count().saturating_mul(size + 8 * self.region.origin.len() as u64)
            }
            Some(entry) if self.spec.dtype.is_text() => entry.text_bytes(),
            _ => self.region.volume() * size,
        }
    }
}

/// The cells of one [`ChunkInfo`].
#[derive(Debug, Clone)]
pub enum Chunk {
    /// All cells of the chunk's region, in C order.
    Dense(Vec<u8>),
    /// The cells that differ from the fill value, with the tensor's coordinates.
    Sparse(Cells),
}
