//! One tile: its words without those of one special value, each minus its neighbours, as byte planes.

use std::ops::Range;

use ndlake_array::kernels::{self, Word, vectorised};
use ndlake_array::{Result, fail};

use crate::chunk::codec::predict::{MAX_PASSES, accumulate};
use crate::chunk::planes;
use crate::chunk::wire::{Reader, put_varint};

/// How the tiles of a chunk are encoded.
#[derive(Clone, Default)]
pub(super) struct Recipe<W> {
    /// The axes along which differences are taken, counted from the last that is longer than 1.
    pub axes: u8,
    /// The word that is set apart.
    pub special: Option<W>,
}

/// Descending. `extent` counts words.
pub(super) fn strides(extent: &[u64], axes: u8) -> Vec<usize> {
    let long = extent.iter().rev().filter(|&&len| len > 1);
    let all = long.scan(1, |stride, &len| Some(std::mem::replace(stride, *stride * len as usize)));
    let mut strides = Vec::from_iter((0..8).zip(all).filter(|(bit, _)| axes >> bit & 1 == 1).map(|(_, stride)| stride));
    strides.reverse();
    strides
}

/// The byte ranges of the words that are `special`.
fn holes_in<W: Word>(words: &[u8], special: W) -> Vec<Range<usize>> {
    let mut edges = Vec::new();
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

/// The ranges between the holes.
fn solids(holes: &[Range<usize>], len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..=holes.len())
        .map(move |at| at.checked_sub(1).map_or(0, |at| holes[at].end)..holes.get(at).map_or(len, |hole| hole.start))
}

/// The strides of the passes over the whole tile, and how many bytes of the words outside the holes then have the
/// one before them subtracted. Those of the first row always do, since they have no other neighbour.
fn passes<'a, W: Word>(strides: &'a [usize], holes: &[Range<usize>], len: usize) -> (&'a [usize], usize) {
    let (outer, end) = match strides {
        [outer @ .., 1] => (outer, len),
        _ => (strides, strides.last().map_or(0, |stride| stride * W::BYTES)),
    };
    (outer, solids(holes, len).map(|solid| solid.end.min(end).saturating_sub(solid.start)).sum())
}

/// Replaces the words outside the holes by their difference to the last such word at a multiple of `step` bytes before.
fn subtract_along<W: Word>(words: &mut [u8], step: usize, holes: &[Range<usize>], spare: &mut [u8]) {
    let last = &mut spare[..step];
    last.fill(0);
    vectorised(
        #[inline(always)]
        || {
            for Range { mut start, end } in solids(holes, words.len()) {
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

/// Appends a tile, and spoils its words. Floats are ordered before they are subtracted.
pub(super) fn encode<W: Word>(
    words: &mut [u8],
    extent: &[u64],
    float: bool,
    recipe: &Recipe<W>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let strides = strides(extent, recipe.axes);
    let holes = recipe.special.map_or(Vec::new(), |word| holes_in(words, word));
    put_varint(out, strides.len() as u64);
    strides.iter().for_each(|&stride| put_varint(out, stride as u64));
    let mut runs = Vec::new();
    for (solid, hole) in solids(&holes, words.len()).zip(&holes) {
        [solid.len(), hole.len()].into_iter().for_each(|len| put_varint(&mut runs, (len / W::BYTES) as u64));
    }
    put_varint(out, runs.len() as u64);
    planes::encode(&runs, 1, out)?;
    out.extend_from_slice(holes.first().map_or(&[], |hole| &words[hole.start..][..W::BYTES]));
    if float && !strides.is_empty() {
        kernels::update(words, |word: W| word.ordered(true));
    }
    let (outer, serial) = passes::<W>(&strides, &holes, words.len());
    planes::with_scratch(words.len(), |spare| {
        outer.iter().for_each(|stride| subtract_along::<W>(words, stride * W::BYTES, &holes, spare));
        let mut len = 0;
        for solid in solids(&holes, words.len()) {
            if solid.start > len {
                words.copy_within(solid.clone(), len);
            }
            len += solid.len();
        }
        let words = &mut words[..len];
        if !strides.is_empty() && len > 0 {
            spare[..serial].copy_from_slice(&words[..serial]);
            kernels::combine(&mut words[W::BYTES..], &spare[..serial.saturating_sub(W::BYTES)], W::minus);
            // The first word stands apart, so that the high planes can be constant.
            out.extend_from_slice(&words[..W::BYTES]);
            words[..W::BYTES].fill(0);
            kernels::update(words, W::zigzag);
        }
        planes::encode(words, W::BYTES, out)
    })
}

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

pub(super) fn decode<W: Word>(mut input: Reader<'_>, float: bool, words: &mut [u8]) -> Result<()> {
    let count = input.count(MAX_PASSES)?;
    let strides = (0..count).map(|_| input.count(words.len() / W::BYTES)).collect::<Result<Vec<_>>>()?;
    if strides.contains(&0) {
        fail!(Damaged, "a predictor has stride 0");
    }
    let holes = read_holes::<W>(&mut input, words.len())?;
    let special = if holes.is_empty() { W::default() } else { W::load(input.take(W::BYTES)?) };
    // The words outside the holes begin at the far end, from where they spread out without overtaking each other.
    let mut from: usize = holes.iter().map(Range::len).sum();
    let (outer, serial) = passes::<W>(&strides, &holes, words.len());
    let len = words.len();
    let first = input.take(if strides.is_empty() || from == len { 0 } else { W::BYTES })?;
    planes::decode_into(&mut input, W::BYTES, &mut words[from..])?;
    if !first.is_empty() {
        kernels::update(&mut words[from..], W::unzigzag);
        words[from..][..W::BYTES].copy_from_slice(first);
        accumulate::<W>(&mut words[from..][..serial], 1);
    }
    for solid in solids(&holes, len) {
        if solid.start < from {
            words.copy_within(from..from + solid.len(), solid.start);
        }
        from += solid.len();
    }
    for &stride in outer.iter().rev() {
        holes.iter().for_each(|hole| words[hole.clone()].fill(0));
        accumulate::<W>(words, stride);
    }
    if float && !strides.is_empty() {
        kernels::update(words, |word: W| word.ordered(true));
    }
    holes.into_iter().for_each(|hole| words[hole].chunks_exact_mut(W::BYTES).for_each(|word| special.store(word)));
    input.finish()
}
