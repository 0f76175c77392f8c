//! Rows from several versions of one tensor: its history, and the difference between two versions.
//!
//! A state is the tensor as it was at one version. The rows come in blocks, whose `listed` arrays have a value for each
//! row: the cell's value and the version for a history, and the old and the new value for a difference.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::Int64Array;
use ndlake_core::{ChunkInfo, Region, Result};
use serde::{Deserialize, Serialize};

use super::block::{Block, plan};
use crate::boxes::Boxes;
use crate::context::budget;
use crate::field::{Points, Stored};

/// The cells of some states of a tensor. Each row comes with its value and its version.
///
/// There is at least one state. The first one reads and decodes the chunks of all, so they must share their stored
/// chunks and their coding. A chunk that several states have is fetched and decoded once.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct History(pub Vec<Stored>);

/// A copy of a block of values, in which each row also comes with `version`.
fn with_version(block: &Block, version: u64) -> Block {
    let place = block.place.clone();
    let listed = vec![block.listed[0].clone(), Arc::new(Int64Array::from_value(version as i64, place.len()))];
    Block { place, listed, mask: block.mask.clone() }
}

impl History {
    /// Each distinct chunk in the boxes, with the versions that have it.
    fn chunks(&self, boxes: &Boxes) -> Result<(Vec<ChunkInfo>, Vec<Vec<u64>>)> {
        let mut distinct = BTreeMap::<_, (ChunkInfo, Vec<u64>)>::new();
        for state in self.0.iter().map(Stored::tensor) {
            plan(state, &boxes.within(&Region::whole(state.shape())), |chunks| {
                for chunk in chunks {
                    let key = (chunk.region().origin.clone(), chunk.region().extent.clone(), chunk.hash().copied());
                    let (_, versions) = distinct.entry(key).or_insert((chunk, Vec::new()));
                    versions.push(state.version());
                }
                Ok(())
            })?;
        }
        Ok(distinct.into_values().unzip())
    }

    pub fn each_block(&self, boxes: &Boxes, visit: &mut dyn FnMut(Block) -> Result<()>) -> Result<()> {
        let first = &self.0[0];
        let tensor = first.tensor();
        let (chunks, versions) = self.chunks(boxes)?;
        let held_bytes = |chunk: &ChunkInfo| {
            let cell_bytes = tensor.spec().cell_bytes();
            if tensor.spec().is_dense() {
                boxes.within(chunk.region()).volume().min(chunk.cell_count()) * cell_bytes.max(8)
            } else {
                chunk.cell_count() * (8 * tensor.shape().len() as u64 + cell_bytes)
            }
        };

        // The chunks are decoded in batches of about an eighth of the memory budget.
        let mut start = 0;
        let mut bytes = 0;
        for end in 1..=chunks.len() {
            bytes += held_bytes(&chunks[end - 1]);
            if bytes < budget(tensor.lake()) / 8 && end < chunks.len() {
                continue;
            }
            let batch = &chunks[start..end];
            let (all, _) = tensor.map_chunks(batch, |index, chunk| {
                Block::of_chunk(first, chunk, batch[index].region(), boxes, tensor.spec().is_dense())
            })?;
            for (blocks, versions) in all.iter().zip(&versions[start..]) {
                for &version in versions {
                    for block in blocks {
                        visit(with_version(block, version))?;
                    }
                }
            }
            start = end;
            bytes = 0;
        }
        Ok(())
    }
}

/// The cells whose bits differ between two states of a tensor. Each row comes with its old and its new value.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Diff {
    pub old: Stored,
    pub new: Stored,
}

impl Diff {
    pub fn each_block(&self, boxes: &Boxes, visit: &mut dyn FnMut(Block) -> Result<()>) -> Result<()> {
        self.old.tensor().diff(self.new.tensor(), &mut |difference| {
            let len = difference.old.len();
            let (coordinates, old) = difference.old.into_parts();
            let points = Points { rank: self.new.tensor().shape().len(), len, coordinates };
            let values = vec![self.old.decode(old)?, self.new.decode(difference.new)?];
            visit(Block::of_points(points, boxes, values)?)
        })
    }
}
