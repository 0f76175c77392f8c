//! A chunk's distinct words in the order of their values, and each word's rank among them.

use ndlake_array::kernels::{self, Word, vectorised};
use ndlake_array::{Result, fail};

use super::tile::{self, Recipe};
use crate::chunk::wire::{Reader, put_varint};

/// Unsigned numbers that sort as the words do, if those are floats or signed.
#[inline(always)]
pub(super) fn sort_key<W: Word>(word: W, float: bool) -> u64 {
    word.ordered(float).widen() ^ 1 << (8 * W::BYTES - 1)
}

/// Gives each distinct word a number as it first appears.
struct Numbering<W> {
    /// Open addressing; a number plus one, or 0.
    slots: Vec<(W, u32)>,
    distinct: Vec<W>,
}

impl<W: Word> Numbering<W> {
    #[inline(always)]
    fn slot(&self, word: W) -> usize {
        let mut at = (word.widen().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.slots.len().ilog2())) as usize;
        while self.slots[at].1 != 0 && self.slots[at].0 != word {
            at = (at + 1) & (self.slots.len() - 1);
        }
        at
    }

    #[inline(always)]
    fn number(&mut self, word: W) -> u32 {
        let at = self.slot(word);
        if self.slots[at].1 != 0 {
            return self.slots[at].1 - 1;
        }
        self.distinct.push(word);
        self.slots[at] = (word, self.distinct.len() as u32);
        if 3 * self.distinct.len() > self.slots.len() {
            self.grow();
        }
        self.distinct.len() as u32 - 1
    }

    #[cold]
    fn grow(&mut self) {
        self.slots = vec![Default::default(); 4 * self.slots.len()];
        for (number, &word) in (1..).zip(&self.distinct) {
            let at = self.slot(word);
            self.slots[at] = (word, number);
        }
    }
}

/// The dictionary's words, and the ranks as words of the same width.
pub(super) fn ranked<W: Word>(words: &[u8], float: bool) -> (Vec<u8>, Vec<u8>) {
    let mut numbering = Numbering::<W> { slots: vec![Default::default(); 1 << 14], distinct: Vec::new() };
    let mut ranks = words.to_vec();
    ranks.chunks_exact_mut(W::BYTES).for_each(|word| W::narrow(numbering.number(W::load(word)).into()).store(word));
    let mut sorted = Vec::from_iter(numbering.distinct.iter().map(|&word| sort_key(word, float)).zip(0u32..));
    sorted.sort_unstable_by_key(|pair| pair.0);
    let mut dictionary = vec![0; sorted.len() * W::BYTES];
    let mut rank_of = vec![W::default(); sorted.len()];
    for ((rank, (_, number)), entry) in (0..).zip(sorted).zip(dictionary.chunks_exact_mut(W::BYTES)) {
        rank_of[number as usize] = W::narrow(rank);
        numbering.distinct[number as usize].store(entry);
    }
    kernels::update(&mut ranks, |number: W| rank_of[number.widen() as usize]);
    (dictionary, ranks)
}

/// Its length, and its words as one tile.
pub(super) fn encode<W: Word>(mut dictionary: Vec<u8>, float: bool) -> Result<Vec<u8>> {
    let count = (dictionary.len() / W::BYTES) as u64;
    let mut out = Vec::new();
    put_varint(&mut out, count);
    tile::encode(&mut dictionary, &[count], float, &Recipe::<W> { axes: 1, special: None }, &mut out).map(|()| out)
}

/// Empty if the chunk has none.
pub(super) fn decode<W: Word>(part: &[u8], float: bool, most: usize) -> Result<Vec<W>> {
    if part.is_empty() {
        return Ok(Vec::new());
    }
    let mut input = Reader(part);
    let mut words = vec![0; input.count(most)? * W::BYTES];
    if words.is_empty() {
        fail!(Damaged, "a dictionary is empty");
    }
    tile::decode::<W>(input, float, &mut words)?;
    Ok(words.chunks_exact(W::BYTES).map(W::load).collect())
}

/// Replaces ranks by their words.
pub(super) fn look_up<W: Word>(dictionary: &[W], ranks: &mut [u8]) -> Result<()> {
    let Some(last) = dictionary.len().checked_sub(1) else { return Ok(()) };
    let highest = vectorised(
        #[inline(always)]
        || ranks.chunks_exact(W::BYTES).map(W::load).max(),
    );
    if highest.is_some_and(|rank| rank.widen() > last as u64) {
        fail!(Damaged, "a rank lies beyond its dictionary");
    }
    kernels::update(ranks, |rank: W| dictionary[(rank.widen() as usize).min(last)]);
    Ok(())
}
