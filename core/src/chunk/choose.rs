//! Choosing a layout and a block shape from a sample of the cells.

use std::collections::HashMap;

use ndlake_array::{Cells, Result, volume};

use super::codec::table::FeatureSet;
use super::coder::Coder;
use super::content::{Content, SPARSE_ROW_CELLS};
use super::spec::{Layout, MAX_BLOCK_VOLUME, TensorSpec};

/// What a row costs beside its payload: map entry, index entry, key columns and page headers.
const ROW_OVERHEAD_BYTES: f64 = 200.0;

pub(crate) fn block_origin(point: &[u64], block: &[u64]) -> Vec<u64> {
    point.iter().zip(block).map(|(at, len)| at - at % len).collect()
}

/// The sampled cells of each non-empty block.
fn populations(sample: &Cells, block: &[u64]) -> HashMap<Vec<u64>, usize> {
    let mut counts = HashMap::<Vec<u64>, usize>::new();
    let mut origin = block.to_vec();
    for (point, _) in sample.iter() {
        origin.iter_mut().zip(point).zip(block).for_each(|((low, at), len)| *low = at - at % len);
        match counts.get_mut(&origin) {
            Some(count) => *count += 1,
            None => drop(counts.insert(origin.clone(), 1)),
        }
    }
    counts
}

/// Whether the fullest block of `layout` stays far below the size limit of a row.
pub(crate) fn is_roomy(layout: &Layout, sample: &Cells, total: u64) -> bool {
    let fullest = layout.chunks().and_then(|block| populations(sample, block).into_values().max()).unwrap_or(0);
    fullest as f64 * total as f64 / sample.len().max(1) as f64 <= 16.0 * SPARSE_ROW_CELLS as f64
}

/// Halves the leading axes until the block of a typical cell is of a good size, and the fullest
/// one far below the limit. Leading axes go first, because that is how most slices are cut.
pub(crate) fn block_shape(shape: &[u64], sample: &Cells, total: u64) -> Vec<u64> {
    let scale = total as f64 / sample.len().max(1) as f64;
    let fits = |block: &[u64]| {
        let counts = populations(sample, block);
        let typical =
            counts.values().map(|&count| (count * (count - 1)) as f64).sum::<f64>() / sample.len().max(1) as f64;
        let fullest = counts.values().max().map_or(0.0, |&count| (count - 1) as f64);
        volume(block) <= MAX_BLOCK_VOLUME
            && typical * scale <= 1.5 * SPARSE_ROW_CELLS as f64
            && fullest * scale <= 8.0 * SPARSE_ROW_CELLS as f64
    };
    let mut candidates = vec![shape.iter().map(|&len| len.max(1)).collect::<Vec<u64>>()];
    while let Some(mut block) = candidates.last().cloned()
        && let Some(len) = block.iter_mut().find(|len| **len > 1)
    {
        *len = len.next_power_of_two() / 2;
        candidates.push(block);
    }
    let first_fit = candidates.partition_point(|block| !fits(block)).min(candidates.len() - 1);
    candidates.swap_remove(first_fit)
}

/// Estimated stored bytes as BSGS and as CSF. `trial` holds the sorted cells of one block.
pub(crate) fn estimate(spec: &TensorSpec, block: &[u64], trial: Cells, sample: &Cells, total: u64) -> Result<[f64; 2]> {
    let counts = populations(sample, block);
    // Each block sampled only once stands for others that were missed.
    let lonely = counts.values().filter(|&&count| count == 1).count() as f64;
    let blocks = counts.len() as f64 + lonely * (total as f64 / sample.len() as f64 - 1.0);
    let origin = block_origin(trial.point(0), block);
    let share = total as f64 / trial.len() as f64;
    let trial = Content::Sparse(trial);
    let size = |layout, rows: f64| {
        let spec = TensorSpec { layout, ..spec.clone() };
        Coder { spec: &spec, origin: &origin }
            .whole(&trial, &FeatureSet::new())
            .map(|row| row.size() as f64 * share + rows * ROW_OVERHEAD_BYTES)
    };
    let ranges = total.div_ceil(SPARSE_ROW_CELLS as u64) as f64;
    Ok([size(Layout::Bsgs(block.to_vec()), blocks)?, size(Layout::Csf((0..block.len()).collect()), ranges)?])
}
