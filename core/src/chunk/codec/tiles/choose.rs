//! Choosing how the `tiles` codec encodes a chunk, from samples of its words. A *word* is a cell, or half of a complex
//! cell.
//!
//! There are three choices: whether to set one common word apart, whether to try a dictionary, and along which axes to
//! take differences. A set of axes is a bit mask, in which bit 0 is the last axis that is longer than 1.
//!
//! A word that is set apart is *special*: a tile stores only where it occurs. A *dictionary* lists the distinct words,
//! so that tiles can hold indices into it. *Residuals* are what is left of words after their differences are taken.

use std::sync::LazyLock;

use ndlake_array::kernels::Word;

use super::dictionary::sort_key;
use super::tile::strides;
use crate::chunk::codec::predict::MAX_PASSES;

/// The sample by which axes are judged is this many runs of consecutive words.
const RUNS: usize = 32;
const RUN_WORDS: usize = 32;
/// How many of the last axes are tried.
const AXES: usize = 4;

/// How the values of a chunk are distributed, whatever their positions.
pub(super) struct Distribution<W> {
    /// A word that a good share of the cells has, such as the mark for missing cells.
    pub common: Option<W>,
    /// Whether values repeat more often than chance explains, as unpacked integers and short decimals do.
    pub has_few_values: bool,
}

impl<W: Word> Distribution<W> {
    pub fn of(words: &[u8], is_float: bool) -> Self {
        let common = common_word(scattered_sample::<W>(words));
        let has_few_values = W::BYTES > 1 && repeats_often(scattered_sample::<W>(words), common, is_float);
        Distribution { common, has_few_values }
    }
}

/// Words from all over a chunk, which must have at least 8. They come four at a time from about one cache line, at
/// pseudo-random places that no row length lines up with.
fn scattered_sample<W: Word>(words: &[u8]) -> impl Iterator<Item = W> {
    const SAMPLES: usize = 4096;
    let count = words.len() / W::BYTES;
    let runs = (SAMPLES.min(count / 8) / 4).max(1);
    (0..runs).flat_map(move |run| {
        let hash = (run as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let start = ((hash * (count - 7) as u64) >> 32) as usize;
        [0, 2, 4, 6].map(|at| W::load(&words[(start + at) * W::BYTES..][..W::BYTES]))
    })
}

/// The most frequent word in a part of the sample, if it occurs more than twice and makes up over a fortieth.
fn common_word<W: Word>(sample: impl Iterator<Item = W>) -> Option<W> {
    let mut sorted = Vec::from_iter(sample.step_by(17));
    sorted.sort_unstable();
    let longest = sorted.chunk_by(W::eq).max_by_key(|same| same.len())?;
    (longest.len() > 2 && 40 * longest.len() > sorted.len()).then_some(longest[0])
}

/// Whether the sampled words repeat more often than chance explains, leaving out `common` and immediate repeats.
///
/// Where any value can occur, a word has been seen before about as often as the next value above it has. Where only a
/// few can, the word itself has been seen far more often.
fn repeats_often<W: Word>(sample: impl Iterator<Item = W>, common: Option<W>, is_float: bool) -> bool {
    const BUCKETS: usize = 1 << 18;
    let bucket = |key: u64| {
        ((key.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ key >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 46) as usize
    };

    // One bit for each bucket.
    let mut seen = vec![0u64; BUCKETS / 64];
    let mut repeats = 0i32;
    let mut neighbours = 0i32;
    let mut previous = None;
    for word in sample {
        if Some(word) == common || Some(word) == previous {
            continue;
        }
        previous = Some(word);

        let key = sort_key(word, is_float);
        let own = bucket(key);
        let next = bucket(key.wrapping_add(1));
        repeats += (seen[own / 64] >> (own % 64) & 1) as i32;
        neighbours += (seen[next / 64] >> (next % 64) & 1) as i32;
        seen[own / 64] |= 1 << (own % 64);
    }

    // The excess must be over three standard deviations, and over half of what chance gives.
    let excess = (repeats - neighbours).max(0);
    excess * excess > 9 * (repeats + neighbours) && 2 * excess > neighbours
}

/// The order-0 entropy of the byte planes of a sample, in bits per word.
fn entropy<W: Word>(words: &[W]) -> f32 {
    static N_LOG_N: LazyLock<Vec<f32>> =
        LazyLock::new(|| (0..=RUNS * RUN_WORDS).map(|count| count as f32 * (count.max(1) as f32).log2()).collect());
    let mut counts = [[0u16; 256]; 8];
    let table = &N_LOG_N[..];
    for word in words {
        let bytes = word.widen().to_le_bytes();
        (0..W::BYTES).for_each(|plane| counts[plane][usize::from(bytes[plane])] += 1);
    }

    let plane_bits = |counts: &[u16; 256]| {
        // Eight separate sums, so that the additions need not wait for each other.
        let mut sums = [0.0; 8];
        for eight in counts.as_chunks::<8>().0 {
            (0..8).for_each(|at| sums[at] += table[usize::from(eight[at])]);
        }
        table[words.len()] - sums.iter().sum::<f32>()
    };
    counts[..W::BYTES].iter().map(plane_bits).sum::<f32>() / words.len() as f32
}

/// The set of axes along which a tile's differences have the least entropy. Words that are `special`, or that have a
/// neighbour that is, do not count.
pub(super) fn best_axes<W: Word>(words: &[u8], extent: &[u64], is_float: bool, special: Option<W>) -> u8 {
    // The strides of the axes to try, ascending. Outer axes are left out until a run and its neighbours fit the tile.
    let count = words.len() / W::BYTES;
    let mut axis_strides = strides(extent, (1 << AXES) - 1);
    axis_strides.reverse();
    let words_needed = |strides: &[usize]| strides.iter().sum::<usize>() + RUN_WORDS;
    while !axis_strides.is_empty() && words_needed(&axis_strides) > count {
        axis_strides.pop();
    }
    let Some(room) = count.checked_sub(words_needed(&axis_strides)) else { return 0 };

    // One sample for each set of axes. Multiples of the golden ratio spread the runs evenly.
    let mut residuals: Vec<Vec<W>> = vec![Vec::with_capacity(RUNS * RUN_WORDS); 1 << axis_strides.len()];
    for run in 0..RUNS {
        let first = count - RUN_WORDS - (room as f64 * (run as f64 * 0.618_034).fract()) as usize;
        sample_run(words, first, &axis_strides, is_float, special, &mut residuals);
    }
    if residuals[0].len() < RUN_WORDS {
        // Too few words are left to judge by, so take the last axis.
        return 1;
    }

    // Each axis costs decoding time, so it must gain a hundredth. The last axis is slowest, and must gain two.
    let cost = |subset: usize| {
        entropy(&residuals[subset]) * (1.0 + 0.01 * subset.count_ones() as f32 + 0.01 * (subset & 1) as f32)
    };
    let subsets = (0..residuals.len()).filter(|subset| subset.count_ones() as usize <= MAX_PASSES);
    let best = subsets.map(|subset| (cost(subset), subset)).min_by(|(a, _), (b, _)| a.total_cmp(b));
    best.map_or(0, |(_, subset)| subset as u8)
}

/// For each set of axes, appends to `residuals` what it would store for the run of words that begins at index `first`.
fn sample_run<W: Word>(
    words: &[u8],
    first: usize,
    strides: &[usize],
    is_float: bool,
    special: Option<W>,
    residuals: &mut [Vec<W>],
) {
    // For each set of axes, the run's neighbours one step back along each axis of the set.
    let mut shifted = [[W::default(); RUN_WORDS]; 1 << AXES];
    let mut is_clear = [true; RUN_WORDS];
    for (subset, shifted) in shifted[..residuals.len()].iter_mut().enumerate() {
        let back: usize = strides.iter().enumerate().map(|(bit, stride)| (subset >> bit & 1) * stride).sum();
        let neighbours = &words[(first - back) * W::BYTES..][..RUN_WORDS * W::BYTES];
        for (at, word) in neighbours.chunks_exact(W::BYTES).enumerate() {
            let word = W::load(word);
            shifted[at] = word.ordered(is_float);
            is_clear[at] &= Some(word) != special;
        }
    }

    // Subtract along one axis after another, until each set has the differences along all its axes.
    for axis in 0..strides.len() {
        let bit = 1usize << axis;
        for subset in (0..residuals.len()).filter(|subset| subset & bit != 0) {
            shifted[subset] = std::array::from_fn(|at| shifted[subset ^ bit][at].minus(shifted[subset][at]));
        }
    }

    // Without any axis, a tile stores the words as they were.
    for (subset, residuals) in residuals.iter_mut().enumerate() {
        let clear = shifted[subset].iter().zip(is_clear).filter(|&(_, is_clear)| is_clear);
        residuals.extend(clear.map(|(word, _)| if subset == 0 { word.ordered(is_float) } else { word.zigzag() }));
    }
}
