//! The `predict` codec: each word minus its neighbours, for images and smooth fields.
//!
//! One pass with stride `s` replaces word `i` by its difference to word `i - s`. A pass along the
//! row and one down the column together predict a cell as left + above - above-left.

use ndlake_array::kernels::{self, Word};
use ndlake_array::{Result, by_width, fail};

use super::contract::{ChunkCodec, ChunkOf, decode_dense, encode_dense, words_of};
use crate::chunk::content::Content;
use crate::chunk::page::Payload;
use crate::chunk::planes;
use crate::chunk::wire::{Reader, put_varint};

pub(super) const MAX_PASSES: usize = 3;
const SAMPLE_RUNS: usize = 16;
const SAMPLE_RUN_WORDS: usize = 64;

pub(super) struct Predict;

impl ChunkCodec for Predict {
    fn name(&self) -> &'static str {
        "predict"
    }

    fn encode(&self, chunk: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let Content::Dense { extent, cells } = content else { return Ok(None) };
        let (width, float) = words_of(chunk.spec.dtype);
        let extent = [extent, &[(chunk.spec.dtype.size() / width) as u64][..]].concat();
        let Some(strides) = by_width!(width, choose(cells, float, &extent))? else { return Ok(None) };
        encode_dense(|out| by_width!(width, encode(cells, float, &strides, out)))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let (width, float) = words_of(chunk.spec.dtype);
        decode_dense(chunk, extent, payload, base, |input, cells| by_width!(width, decode(input, float, cells)))
    }
}

/// The strides worth trying on C-order words of this extent, cheapest to decode first.
fn candidates(extent: &[u64]) -> Vec<Vec<usize>> {
    let axes: Vec<usize> = extent.iter().rev().map(|&len| len as usize).filter(|&len| len > 1).collect();
    match axes[..] {
        // A short last axis holds channels, which resemble each other too.
        [channels @ ..=4, width, _, ..] => {
            let row = channels * width;
            vec![vec![row], vec![row, channels], vec![row, 1], vec![row, channels, 1]]
        }
        [channels @ ..=4, _] => vec![vec![channels]],
        [row, _, ..] => vec![vec![row], vec![1], vec![row, 1]],
        _ => vec![vec![1]],
    }
}

/// The order-0 entropy of the residuals' byte planes on a sample, as a share of the raw size.
fn estimate<W: Word>(words: &[u8], float: bool, strides: &[usize]) -> f64 {
    let reach: usize = strides.iter().sum();
    let Some(room) = (words.len() / W::BYTES).checked_sub(reach + SAMPLE_RUN_WORDS) else { return 1.0 };
    let mut counts = [[0u16; 256]; 8];
    for run in 0..SAMPLE_RUNS {
        let first = reach + room * (2 * run + 1) / (2 * SAMPLE_RUNS);
        let mut residuals = [W::default(); SAMPLE_RUN_WORDS];
        for subset in 0..1usize << strides.len() {
            let back: usize = strides.iter().enumerate().map(|(bit, stride)| (subset >> bit & 1) * stride).sum();
            for (residual, word) in residuals.iter_mut().zip(words[(first - back) * W::BYTES..].chunks_exact(W::BYTES))
            {
                let word = W::load(word).ordered(float);
                *residual = if subset.count_ones() % 2 == 0 { residual.plus(word) } else { residual.minus(word) };
            }
        }
        for residual in residuals {
            let bytes = residual.zigzag().widen().to_le_bytes();
            let bytes = if strides.is_empty() { residual.widen().to_le_bytes() } else { bytes };
            (0..W::BYTES).for_each(|plane| counts[plane][usize::from(bytes[plane])] += 1);
        }
    }
    let total = (SAMPLE_RUNS * SAMPLE_RUN_WORDS) as f32;
    let bits = |plane: &[u16; 256]| {
        let entropy: f32 = plane
            .iter()
            .filter(|&&count| count > 0)
            .map(|&count| f32::from(count) * (total / f32::from(count)).log2())
            .sum();
        entropy / total
    };
    f64::from(counts[..W::BYTES].iter().map(bits).sum::<f32>()) / (8 * W::BYTES) as f64
}

/// Strides that should save at least a fifth over plain planes, which decode faster.
fn choose<W: Word>(words: &[u8], float: bool, extent: &[u64]) -> Result<Option<Vec<usize>>> {
    const WORTH_IT: f64 = 0.8;
    const TRIAL_WORDS: usize = 4096;
    if words.len() < TRIAL_WORDS * W::BYTES {
        return Ok(None);
    }
    let mut best = (estimate::<W>(words, float, &[]) * (WORTH_IT + 0.05), None);
    for strides in candidates(extent) {
        let share = estimate::<W>(words, float, &strides);
        if share < best.0 * 0.95 {
            best = (share, Some(strides));
        }
    }
    if best.1.is_none() || W::BYTES == 1 && best.0 > 0.25 {
        return Ok(best.1);
    }
    // Entropy does not see the runs and repeats that zstd finds in plain planes, so try those.
    let middle = (words.len() / W::BYTES - TRIAL_WORDS) / 2 * W::BYTES;
    let mut trial = Vec::new();
    planes::encode(&words[middle..][..TRIAL_WORDS * W::BYTES], W::BYTES, &mut trial)?;
    Ok(best.1.filter(|_| best.0 < WORTH_IT * trial.len() as f64 / (TRIAL_WORDS * W::BYTES) as f64))
}

fn encode<W: Word>(words: &[u8], float: bool, strides: &[usize], out: &mut Vec<u8>) -> Result<()> {
    put_varint(out, strides.len() as u64);
    strides.iter().for_each(|&stride| put_varint(out, stride as u64));
    planes::with_scratch(2 * words.len(), |scratch| {
        let (mut current, mut next) = scratch.split_at_mut(words.len());
        current.copy_from_slice(words);
        kernels::update(current, |word: W| word.ordered(float));
        for stride in strides {
            next.copy_from_slice(current);
            kernels::combine(&mut next[stride * W::BYTES..], current, W::minus);
            std::mem::swap(&mut current, &mut next);
        }
        kernels::update(current, W::zigzag);
        planes::encode(current, W::BYTES, out)
    })
}

/// A running sum over `N` interleaved sequences, kept in registers.
fn accumulate_near<W: Word, const N: usize>(words: &mut [u8]) {
    let mut sums = [W::default(); N];
    let mut add = |group: &mut [u8]| {
        for (sum, word) in sums.iter_mut().zip(group.chunks_exact_mut(W::BYTES)) {
            *sum = sum.plus(W::load(word));
            sum.store(word);
        }
    };
    let mut groups = words.chunks_exact_mut(N * W::BYTES);
    groups.by_ref().for_each(&mut add);
    add(groups.into_remainder());
}

pub(super) fn accumulate<W: Word>(words: &mut [u8], stride: usize) {
    match stride {
        1 => accumulate_near::<W, 1>(words),
        2 => accumulate_near::<W, 2>(words),
        3 => accumulate_near::<W, 3>(words),
        4 => accumulate_near::<W, 4>(words),
        _ => {
            let mut rows = words.chunks_mut(stride * W::BYTES);
            let mut above = rows.next().unwrap_or_default();
            for row in rows {
                kernels::combine(row, above, W::plus);
                above = row;
            }
        }
    }
}

fn decode<W: Word>(input: &mut Reader<'_>, float: bool, words: &mut [u8]) -> Result<()> {
    let passes = input.count(MAX_PASSES)?;
    let strides = (0..passes).map(|_| input.count(words.len() / W::BYTES)).collect::<Result<Vec<_>>>()?;
    if strides.contains(&0) {
        fail!(Damaged, "a predictor has stride 0");
    }
    planes::decode_into(input, W::BYTES, words)?;
    kernels::update(words, W::unzigzag);
    strides.iter().for_each(|&stride| accumulate::<W>(words, stride));
    if float {
        kernels::update(words, |word: W| word.ordered(true));
    }
    Ok(())
}
