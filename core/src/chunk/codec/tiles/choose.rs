//! What a sample says about how to encode a chunk.

use std::sync::LazyLock;

use ndlake_array::kernels::Word;

use super::dictionary::sort_key;
use super::tile::strides;
use crate::chunk::codec::predict::MAX_PASSES;

const RUN_WORDS: usize = 32;
const RUNS: usize = 32;
/// Of the last axes, how many are tried.
const AXES: usize = 4;

/// What the values are like, wherever they lie.
pub(super) struct Values<W> {
    /// One that a good share of the cells has.
    pub common: Option<W>,
    /// Whether they repeat more than chance explains, as those on a lattice do.
    pub are_few: bool,
}

impl<W: Word> Values<W> {
    pub fn of(words: &[u8], float: bool) -> Self {
        const SAMPLES: usize = 4096;
        const BUCKETS: usize = 1 << 18;
        let count = words.len() / W::BYTES;
        // Four words of a cache line, at places that no row length lines up with.
        let start = |run: usize| {
            ((((run as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) * (count - 7) as u64) >> 32) as usize
        };
        let runs = (SAMPLES.min(count / 8) / 4).max(1);
        let sample = (0..runs)
            .flat_map(|run| [0, 2, 4, 6].map(|at| W::load(&words[(start(run) + at) * W::BYTES..][..W::BYTES])));
        let mut few = Vec::from_iter(sample.clone().step_by(17));
        few.sort_unstable();
        let longest = few.chunk_by(W::eq).max_by_key(|same| same.len());
        let common = longest.filter(|same| same.len() > 2 && 40 * same.len() > few.len()).map(|same| same[0]);
        // Where any value can occur, a word has been seen as often as the next one above it.
        let mut seen = vec![0u64; BUCKETS / 64];
        let mut repeats = 0i32;
        let mut neighbours = 0i32;
        let mut before = None;
        let bucket = |key: u64| {
            ((key.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ key >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 46) as usize
        };
        for word in sample.filter(|&word| Some(word) != common && before.replace(word) != Some(word)) {
            let [own, next] = [0, 1].map(|step| bucket(sort_key(word, float).wrapping_add(step)));
            repeats += (seen[own / 64] >> (own % 64) & 1) as i32;
            neighbours += (seen[next / 64] >> (next % 64) & 1) as i32;
            seen[own / 64] |= 1 << (own % 64);
        }
        let excess = (repeats - neighbours).max(0);
        Values {
            common,
            are_few: W::BYTES > 1 && excess * excess > 9 * (repeats + neighbours) && 2 * excess > neighbours,
        }
    }
}

/// The order-0 entropy of the byte planes of some words, in bits for each.
fn entropy<W: Word>(words: &[W]) -> f32 {
    static SURPRISE: LazyLock<Vec<f32>> =
        LazyLock::new(|| (0..=RUNS * RUN_WORDS).map(|count| count as f32 * (count.max(1) as f32).log2()).collect());
    let mut counts = [[0u16; 256]; 8];
    let table = &SURPRISE[..];
    for word in words {
        let bytes = word.widen().to_le_bytes();
        (0..W::BYTES).for_each(|plane| counts[plane][usize::from(bytes[plane])] += 1);
    }
    let plane = |counts: &[u16; 256]| {
        let mut sums = [0.0; 8];
        counts
            .as_chunks::<8>()
            .0
            .iter()
            .for_each(|eight| (0..8).for_each(|at| sums[at] += table[usize::from(eight[at])]));
        table[words.len()] - sums.iter().sum::<f32>()
    };
    counts[..W::BYTES].iter().map(plane).sum::<f32>() / words.len() as f32
}

/// The axes of a tile whose differences have the least entropy, leaving out the words beside a `special` one.
pub(super) fn best_axes<W: Word>(words: &[u8], extent: &[u64], float: bool, special: Option<W>) -> u8 {
    let mut all = strides(extent, (1 << AXES) - 1);
    all.reverse();
    let count = words.len() / W::BYTES;
    let run_bytes = RUN_WORDS * W::BYTES;
    while all.iter().sum::<usize>() + RUN_WORDS > count && all.pop().is_some() {}
    let Some(room) = count.checked_sub(all.iter().sum::<usize>() + RUN_WORDS) else { return 0 };
    let mut residuals = vec![Vec::with_capacity(RUNS * RUN_WORDS); 1 << all.len()];
    for run in 0..RUNS {
        let first = count - RUN_WORDS - (room as f64 * (run as f64 * 0.618_034).fract()) as usize;
        let mut shifted = [[W::default(); RUN_WORDS]; 1 << AXES];
        let mut is_clear = [true; RUN_WORDS];
        for (subset, shifted) in shifted[..residuals.len()].iter_mut().enumerate() {
            let back: usize = all.iter().enumerate().map(|(bit, stride)| (subset >> bit & 1) * stride).sum();
            for (at, word) in words[(first - back) * W::BYTES..][..run_bytes].chunks_exact(W::BYTES).enumerate() {
                (shifted[at], is_clear[at]) =
                    (W::load(word).ordered(float), is_clear[at] & (Some(W::load(word)) != special));
            }
        }
        // Then each subset has the differences along its axes.
        for (bit, subset) in (0..all.len()).flat_map(|bit| (0..residuals.len()).map(move |subset| (1 << bit, subset))) {
            if subset & bit != 0 {
                shifted[subset] = std::array::from_fn(|at| shifted[subset ^ bit][at].minus(shifted[subset][at]));
            }
        }
        for (subset, residuals) in residuals.iter_mut().enumerate() {
            let clear = shifted[subset].iter().zip(is_clear).filter(|pair| pair.1);
            residuals.extend(clear.map(|(word, _)| if subset == 0 { word.ordered(float) } else { word.zigzag() }));
        }
    }
    if residuals[0].len() < RUN_WORDS {
        return 1;
    }
    // A pass must earn its time, and that along the rows takes longest.
    let cost = |subset: usize| {
        entropy(&residuals[subset]) * (1.0 + 0.01 * subset.count_ones() as f32 + 0.01 * (subset & 1) as f32)
    };
    let subsets = (0..residuals.len()).filter(|subset| subset.count_ones() as usize <= MAX_PASSES);
    subsets.map(|subset| (cost(subset), subset)).min_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |best| best.1 as u8)
}
