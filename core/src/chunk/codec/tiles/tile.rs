//! Encoding and decoding one tile of the `tiles` codec.
//!
//! A *word* is a cell, or half of a complex cell. A *hole* is a run of words that have the recipe's special value, such
//! as the mark for missing cells. Holes are stored only as their positions, and all other words are *listed*. A *pass*
//! with stride `s` subtracts from each listed word the nearest listed word that lies a multiple of `s` before it.
//!
//! A tile is stored as its strides, the lengths of the listed runs and the holes, the special word if there are holes,
//! the first listed word if there are strides, and the byte planes of the listed words after all passes.

use std::ops::Range;

use ndlake_array::Result;
use ndlake_array::kernels::{self, Word, vectorised};

use crate::chunk::codec::predict::{accumulate, put_strides, read_strides};
use crate::chunk::planes;
use crate::chunk::wire::{Reader, put_varint};

/// How the tiles of a chunk are encoded.
#[derive(Clone, Default)]
pub(super) struct Recipe<W> {
    /// A bit for each axis along which differences are taken. Bit 0 is the last axis that is longer than 1.
    pub axes: u8,
    /// The word whose runs become holes.
    pub special: Option<W>,
}

/// The strides of the `axes` in words, largest first. `extent` counts words, and `axes` is a mask as in [`Recipe`].
pub(super) fn strides(extent: &[u64], axes: u8) -> Vec<usize> {
    let long_axes = extent.iter().rev().filter(|&&len| len > 1);
    let mut strides = Vec::new();
    let mut stride = 1;
    for (bit, &len) in (0..u8::BITS).zip(long_axes) {
        if axes >> bit & 1 == 1 {
            strides.push(stride);
        }
        stride *= len as usize;
    }
    strides.reverse();
    strides
}

/// The byte ranges of the runs of words that are `special`.
fn holes_in<W: Word>(words: &[u8], special: W) -> Vec<Range<usize>> {
    // The byte offsets at which holes begin and end, alternately.
    let mut edges = Vec::new();
    // 1 if the previous block ended in a hole.
    let mut before = 0;
    vectorised(
        #[inline(always)]
        || {
            for (index, block) in words.chunks(64 * W::BYTES).enumerate() {
                let matches = block.chunks_exact(W::BYTES).enumerate();
                let bits = matches.fold(0u64, |bits, (bit, word)| bits | u64::from(W::load(word) == special) << bit);
                let mut changes = bits ^ (bits << 1 | before);
                before = bits >> 63;
                while changes != 0 {
                    edges.push((64 * index + changes.trailing_zeros() as usize) * W::BYTES);
                    changes &= changes - 1;
                }
            }
        },
    );
    edges.chunks(2).map(|pair| pair[0]..pair.get(1).copied().unwrap_or(words.len())).collect()
}

/// The byte ranges before, between and after the holes of a tile of `len` bytes. The first and the last may be empty.
fn listed_ranges(holes: &[Range<usize>], len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..=holes.len()).map(move |index| {
        let start = index.checked_sub(1).map_or(0, |previous| holes[previous].end);
        let end = holes.get(index).map_or(len, |hole| hole.start);
        start..end
    })
}

/// The two stages in which a tile's differences are taken.
struct Passes<'a> {
    /// The strides of the passes over the tile with its holes in place.
    outer: &'a [usize],
    /// Afterwards the holes are closed up, and in this many leading bytes each word has the one before it subtracted.
    serial_bytes: usize,
}

impl<'a> Passes<'a> {
    /// If the last stride is 1, its pass is the second stage, and covers all listed words. Otherwise the second stage
    /// covers only the listed words whose position is below the last stride, since the outer passes find no neighbour
    /// for them. `len` is the tile's size in bytes.
    fn of<W: Word>(strides: &'a [usize], holes: &[Range<usize>], len: usize) -> Self {
        let (outer, end) = match strides {
            [outer @ .., 1] => (outer, len),
            _ => (strides, strides.last().map_or(0, |stride| stride * W::BYTES)),
        };
        let serial_bytes =
            listed_ranges(holes, len).map(|listed| listed.end.min(end).saturating_sub(listed.start)).sum();
        Passes { outer, serial_bytes }
    }
}

/// Runs one pass with a stride of `step` bytes. `spare` is scratch space of at least that size.
fn subtract_along<W: Word>(words: &mut [u8], step: usize, holes: &[Range<usize>], spare: &mut [u8]) {
    // For each position within a stride, the last listed word that was there.
    let last = &mut spare[..step];
    last.fill(0);
    vectorised(
        #[inline(always)]
        || {
            for Range { mut start, end } in listed_ranges(holes, words.len()) {
                while start < end {
                    let piece = &mut words[start..end];
                    let last = &mut last[start % step..];
                    for (word, last) in piece.chunks_exact_mut(W::BYTES).zip(last.chunks_exact_mut(W::BYTES)) {
                        let own = W::load(word);
                        own.minus(W::load(last)).store(word);
                        own.store(last);
                    }
                    start += last.len();
                }
            }
        },
    );
}

/// Moves the listed words together at the front, and returns their size in bytes.
fn close_holes(words: &mut [u8], holes: &[Range<usize>]) -> usize {
    let mut len = 0;
    for listed in listed_ranges(holes, words.len()) {
        if listed.start > len {
            words.copy_within(listed.clone(), len);
        }
        len += listed.len();
    }
    len
}

/// Moves the listed words, which lie together from byte `from` to the end, to their places between the holes. Each
/// moves towards the front, so none overwrites a word that has yet to move.
fn open_holes(words: &mut [u8], holes: &[Range<usize>], mut from: usize) {
    for listed in listed_ranges(holes, words.len()) {
        if listed.start < from {
            words.copy_within(from..from + listed.len(), listed.start);
        }
        from += listed.len();
    }
}

/// Appends, for each hole, the number of listed words before it and the number of words in it. `len` is the tile's size
/// in bytes.
fn put_holes<W: Word>(holes: &[Range<usize>], len: usize, out: &mut Vec<u8>) -> Result<()> {
    let mut runs = Vec::new();
    for (listed, hole) in listed_ranges(holes, len).zip(holes) {
        put_varint(&mut runs, (listed.len() / W::BYTES) as u64);
        put_varint(&mut runs, (hole.len() / W::BYTES) as u64);
    }
    put_varint(out, runs.len() as u64);
    planes::encode(&runs, 1, out)
}

/// Appends a tile, and overwrites `words` in doing so. `extent` counts words.
pub(super) fn encode<W: Word>(
    words: &mut [u8],
    extent: &[u64],
    is_float: bool,
    recipe: &Recipe<W>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let strides = strides(extent, recipe.axes);
    let holes = recipe.special.map_or(Vec::new(), |word| holes_in(words, word));
    put_strides(&strides, out);
    put_holes::<W>(&holes, words.len(), out)?;
    if let Some(hole) = holes.first() {
        out.extend_from_slice(&words[hole.start..][..W::BYTES]);
    }

    // Floats that are near each other become integers that are near each other.
    if is_float && !strides.is_empty() {
        kernels::update(words, |word: W| word.ordered(true));
    }

    let Passes { outer, serial_bytes } = Passes::of::<W>(&strides, &holes, words.len());
    planes::with_scratch(words.len(), |spare| {
        for stride in outer {
            subtract_along::<W>(words, stride * W::BYTES, &holes, spare);
        }

        let len = close_holes(words, &holes);
        let words = &mut words[..len];
        if !strides.is_empty() && len > 0 {
            spare[..serial_bytes].copy_from_slice(&words[..serial_bytes]);
            kernels::combine(&mut words[W::BYTES..], &spare[..serial_bytes.saturating_sub(W::BYTES)], W::minus);
            // The first word is no difference. It is stored apart, so that the high planes can be constant.
            out.extend_from_slice(&words[..W::BYTES]);
            words[..W::BYTES].fill(0);
            kernels::update(words, W::zigzag);
        }
        planes::encode(words, W::BYTES, out)
    })
}

/// Reads what [`put_holes`] wrote for a tile of `len` bytes, as byte ranges.
fn read_holes<W: Word>(input: &mut Reader<'_>, len: usize) -> Result<Vec<Range<usize>>> {
    let mut runs = vec![0; input.count(2 * len + 2)?];
    planes::decode_into(input, 1, &mut runs)?;

    let mut runs = Reader(&runs);
    let mut holes = Vec::new();
    let mut end = 0;
    while !runs.0.is_empty() {
        let start = end + runs.count((len - end) / W::BYTES)? * W::BYTES;
        end = start + runs.count((len - start) / W::BYTES)? * W::BYTES;
        holes.push(start..end);
    }
    Ok(holes)
}

/// Decodes a tile into `words`, which must have the tile's size. The tile must use up the input.
pub(super) fn decode<W: Word>(mut input: Reader<'_>, is_float: bool, words: &mut [u8]) -> Result<()> {
    let len = words.len();
    let strides = read_strides(&mut input, len / W::BYTES)?;
    let holes = read_holes::<W>(&mut input, len)?;
    let special = if holes.is_empty() { W::default() } else { W::load(input.take(W::BYTES)?) };
    let Passes { outer, serial_bytes } = Passes::of::<W>(&strides, &holes, len);

    // The listed words are decoded together at the far end of the buffer, and then spread out.
    let hole_bytes: usize = holes.iter().map(Range::len).sum();
    let listed = &mut words[hole_bytes..];
    if strides.is_empty() || listed.is_empty() {
        planes::decode_into(&mut input, W::BYTES, listed)?;
    } else {
        let first = input.take(W::BYTES)?;
        planes::decode_into(&mut input, W::BYTES, listed)?;
        kernels::update(listed, W::unzigzag);
        listed[..W::BYTES].copy_from_slice(first);
        accumulate::<W>(&mut listed[..serial_bytes], 1);
    }
    open_holes(words, &holes, hole_bytes);

    // A hole of zeros carries the running sum on to the next listed word.
    for &stride in outer.iter().rev() {
        for hole in &holes {
            words[hole.clone()].fill(0);
        }
        accumulate::<W>(words, stride);
    }
    if is_float && !strides.is_empty() {
        kernels::update(words, |word: W| word.ordered(true));
    }

    for hole in holes {
        words[hole].chunks_exact_mut(W::BYTES).for_each(|word| special.store(word));
    }
    input.finish()
}
