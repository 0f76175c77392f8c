//! The `predict` codec: each word minus its neighbours, for images and smooth fields.
//!
//! A *word* is a cell, or half of a complex cell. One *pass* with stride `s` replaces word `i` by its difference from
//! word `i - s`. A pass along the row and one down the column together predict a cell as left + above - above-left.
//! What is left after all passes, the *residuals*, is compressed as byte planes, after a list of the strides.

use ndlake_array::kernels::{self, Word};
use ndlake_array::{Result, by_width, fail};

use super::contract::{ChunkCodec, ChunkOf, decode_dense, encode_dense, has_float_words, word_width};
use crate::chunk::content::Content;
use crate::chunk::page::Payload;
use crate::chunk::planes;
use crate::chunk::wire::{Reader, put_varint};

pub(super) const MAX_PASSES: usize = 3;
/// The sample by which strides are judged is this many runs of consecutive words.
const SAMPLE_RUNS: usize = 16;
const SAMPLE_RUN_WORDS: usize = 64;

pub(super) struct Predict;

impl ChunkCodec for Predict {
    fn name(&self) -> &'static str {
        "predict"
    }

    fn encode(&self, chunk: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let Content::Dense { extent, cells } = content else { return Ok(None) };
        let width = word_width(chunk.spec.dtype);
        let is_float = has_float_words(chunk.spec.dtype);
        // The words of a cell count as one more axis.
        let words_per_cell = (chunk.spec.dtype.size() / width) as u64;
        let extent = [extent, &[words_per_cell][..]].concat();

        let Some(strides) = by_width!(width, choose(cells, is_float, &extent))? else { return Ok(None) };
        encode_dense(|out| by_width!(width, encode(cells, is_float, &strides, out)))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let width = word_width(chunk.spec.dtype);
        let is_float = has_float_words(chunk.spec.dtype);
        decode_dense(chunk, extent, payload, base, |input, cells| by_width!(width, decode(input, is_float, cells)))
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

/// Estimates the compressed size with these strides, as a share of the raw size. The estimate is the order-0 entropy of
/// the residuals' byte planes on a sample.
fn estimate<W: Word>(words: &[u8], is_float: bool, strides: &[usize]) -> f64 {
    // A run must start far enough in for all its neighbours to exist.
    let reach: usize = strides.iter().sum();
    let Some(room) = (words.len() / W::BYTES).checked_sub(reach + SAMPLE_RUN_WORDS) else { return 1.0 };

    let mut counts = [[0u16; 256]; 8];
    for run in 0..SAMPLE_RUNS {
        let first = reach + room * (2 * run + 1) / (2 * SAMPLE_RUNS);
        for residual in residuals_from::<W>(words, first, is_float, strides) {
            let stored = if strides.is_empty() { residual } else { residual.zigzag() };
            let bytes = stored.widen().to_le_bytes();
            (0..W::BYTES).for_each(|plane| counts[plane][usize::from(bytes[plane])] += 1);
        }
    }

    let bits: f32 = counts[..W::BYTES].iter().map(entropy).sum();
    f64::from(bits) / (8 * W::BYTES) as f64
}

/// The residuals of the run of words that begins at index `first`. All passes together amount to a sum with one
/// neighbour for each subset of the strides, which is subtracted if the subset's size is odd.
fn residuals_from<W: Word>(words: &[u8], first: usize, is_float: bool, strides: &[usize]) -> [W; SAMPLE_RUN_WORDS] {
    let mut residuals = [W::default(); SAMPLE_RUN_WORDS];
    for subset in 0..1usize << strides.len() {
        let back: usize = strides.iter().enumerate().map(|(bit, stride)| (subset >> bit & 1) * stride).sum();
        let neighbours = words[(first - back) * W::BYTES..].chunks_exact(W::BYTES);
        for (residual, word) in residuals.iter_mut().zip(neighbours) {
            let word = W::load(word).ordered(is_float);
            *residual = if subset.count_ones() % 2 == 0 { residual.plus(word) } else { residual.minus(word) };
        }
    }
    residuals
}

/// The entropy of one plane of the sample in bits per byte, given how often each byte occurs.
fn entropy(counts: &[u16; 256]) -> f32 {
    let total = (SAMPLE_RUNS * SAMPLE_RUN_WORDS) as f32;
    let occurring = counts.iter().filter(|&&count| count > 0);
    let bits: f32 = occurring.map(|&count| f32::from(count) * (total / f32::from(count)).log2()).sum();
    bits / total
}

/// The best strides; `None` unless they should save about a fifth over unpredicted planes, which decode faster.
fn choose<W: Word>(words: &[u8], is_float: bool, extent: &[u64]) -> Result<Option<Vec<usize>>> {
    const WORTH_IT: f64 = 0.8;
    const TRIAL_WORDS: usize = 4096;
    if words.len() < TRIAL_WORDS * W::BYTES {
        return Ok(None);
    }

    // A candidate must beat the best one so far by a twentieth, since later ones are slower to decode.
    let mut best_share = estimate::<W>(words, is_float, &[]) * (WORTH_IT + 0.05);
    let mut best_strides = None;
    for strides in candidates(extent) {
        let share = estimate::<W>(words, is_float, &strides);
        if share < best_share * 0.95 {
            best_share = share;
            best_strides = Some(strides);
        }
    }
    if best_strides.is_none() || W::BYTES == 1 && best_share > 0.25 {
        return Ok(best_strides);
    }

    // Entropy does not see the runs and repeats that zstd finds in unpredicted planes, so compress some of those.
    let middle = (words.len() / W::BYTES - TRIAL_WORDS) / 2 * W::BYTES;
    let mut trial = Vec::new();
    planes::encode(&words[middle..][..TRIAL_WORDS * W::BYTES], W::BYTES, &mut trial)?;
    let max_share = WORTH_IT * trial.len() as f64 / (TRIAL_WORDS * W::BYTES) as f64;
    Ok(if best_share < max_share { best_strides } else { None })
}

/// Appends the number of strides, and then each stride.
pub(super) fn put_strides(strides: &[usize], out: &mut Vec<u8>) {
    put_varint(out, strides.len() as u64);
    for &stride in strides {
        put_varint(out, stride as u64);
    }
}

/// Reads what [`put_strides`] wrote. Each stride must be from 1 to `word_count`.
pub(super) fn read_strides(input: &mut Reader<'_>, word_count: usize) -> Result<Vec<usize>> {
    let passes = input.count(MAX_PASSES)?;
    let strides = (0..passes).map(|_| input.count(word_count)).collect::<Result<Vec<_>>>()?;
    if strides.contains(&0) {
        fail!(Damaged, "a predictor has stride 0");
    }
    Ok(strides)
}

fn encode<W: Word>(words: &[u8], is_float: bool, strides: &[usize], out: &mut Vec<u8>) -> Result<()> {
    put_strides(strides, out);
    planes::with_scratch(2 * words.len(), |scratch| {
        let (mut current, mut next) = scratch.split_at_mut(words.len());
        current.copy_from_slice(words);
        kernels::update(current, |word: W| word.ordered(is_float));
        for stride in strides {
            next.copy_from_slice(current);
            kernels::combine(&mut next[stride * W::BYTES..], current, W::minus);
            std::mem::swap(&mut current, &mut next);
        }
        kernels::update(current, W::zigzag);
        planes::encode(current, W::BYTES, out)
    })
}

/// [`accumulate`] for a small stride `N`, with the `N` running sums kept in registers.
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

/// Undoes one pass: adds word `i - stride` to word `i`, in ascending order.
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

fn decode<W: Word>(input: &mut Reader<'_>, is_float: bool, words: &mut [u8]) -> Result<()> {
    let strides = read_strides(input, words.len() / W::BYTES)?;
    planes::decode_into(input, W::BYTES, words)?;

    kernels::update(words, W::unzigzag);
    for stride in strides {
        accumulate::<W>(words, stride);
    }
    if is_float {
        kernels::update(words, |word: W| word.ordered(true));
    }
    Ok(())
}
