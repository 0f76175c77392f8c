//! A chunk's *dictionary*, which lists its distinct words in the order of their values. A word's *rank* is its index
//! there, and a *word* is a cell, or half of a complex cell.
//!
//! Where a chunk has few distinct values, their ranks differ by much less than their bits do, and so compress better.

use ndlake_array::kernels::{self, Word, vectorised};
use ndlake_array::{Result, fail};

use super::tile::{self, Recipe};
use crate::chunk::wire::{Reader, put_varint};

/// An unsigned number that sorts as the word does when taken as a float, if `is_float`, or else as a signed integer.
#[inline(always)]
pub(super) fn sort_key<W: Word>(word: W, is_float: bool) -> u64 {
    word.ordered(is_float).widen() ^ 1 << (8 * W::BYTES - 1)
}

/// Numbers the distinct words from 0, in the order in which they first appear.
struct Numbering<W> {
    /// A hash table with linear probing, whose length is a power of two.
    slots: Vec<Slot<W>>,
    /// The word that has each number.
    distinct: Vec<W>,
}

#[derive(Clone, Copy, Default)]
struct Slot<W> {
    word: W,
    /// 0 marks an empty slot.
    number_plus_one: u32,
}

impl<W: Word> Numbering<W> {
    /// The index of the slot that holds `word`, or of the empty slot where it belongs.
    #[inline(always)]
    fn slot(&self, word: W) -> usize {
        let mut at = (word.widen().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.slots.len().ilog2())) as usize;
        while self.slots[at].number_plus_one != 0 && self.slots[at].word != word {
            at = (at + 1) & (self.slots.len() - 1);
        }
        at
    }

    /// The number of `word`, which gets the next one if it is new.
    #[inline(always)]
    fn number(&mut self, word: W) -> u32 {
        let at = self.slot(word);
        if self.slots[at].number_plus_one != 0 {
            return self.slots[at].number_plus_one - 1;
        }

        self.distinct.push(word);
        self.slots[at] = Slot { word, number_plus_one: self.distinct.len() as u32 };
        if 3 * self.distinct.len() > self.slots.len() {
            self.grow();
        }
        self.distinct.len() as u32 - 1
    }

    #[cold]
    fn grow(&mut self) {
        self.slots = vec![Default::default(); 4 * self.slots.len()];
        for (number_plus_one, &word) in (1..).zip(&self.distinct) {
            let at = self.slot(word);
            self.slots[at] = Slot { word, number_plus_one };
        }
    }
}

/// Returns the dictionary of `words`, and then the rank of each word. Both are words of the same width.
pub(super) fn ranked<W: Word>(words: &[u8], is_float: bool) -> (Vec<u8>, Vec<u8>) {
    let mut numbering = Numbering::<W> { slots: vec![Default::default(); 1 << 14], distinct: Vec::new() };
    // Each word first becomes its number, and at the end its rank.
    let mut ranks = words.to_vec();
    ranks.chunks_exact_mut(W::BYTES).for_each(|word| W::narrow(numbering.number(W::load(word)).into()).store(word));

    let mut sorted = Vec::from_iter(numbering.distinct.iter().map(|&word| sort_key(word, is_float)).zip(0u32..));
    sorted.sort_unstable_by_key(|&(key, _)| key);
    let mut dictionary = vec![0; sorted.len() * W::BYTES];
    let mut rank_of = vec![W::default(); sorted.len()];
    for ((rank, (_, number)), entry) in (0..).zip(sorted).zip(dictionary.chunks_exact_mut(W::BYTES)) {
        rank_of[number as usize] = W::narrow(rank);
        numbering.distinct[number as usize].store(entry);
    }

    kernels::update(&mut ranks, |number: W| rank_of[number.widen() as usize]);
    (dictionary, ranks)
}

/// Encodes a dictionary as its length, and then its words as one tile.
pub(super) fn encode<W: Word>(mut dictionary: Vec<u8>, is_float: bool) -> Result<Vec<u8>> {
    let count = (dictionary.len() / W::BYTES) as u64;
    let mut out = Vec::new();
    put_varint(&mut out, count);
    // The words are sorted, so the tile stores the small difference of each from the one before it.
    let recipe = Recipe::<W> { axes: 1, special: None };
    tile::encode(&mut dictionary, &[count], is_float, &recipe, &mut out)?;
    Ok(out)
}

/// Decodes a dictionary of at most `max_words` words. The result is empty if the chunk has no dictionary.
pub(super) fn decode<W: Word>(part: &[u8], is_float: bool, max_words: usize) -> Result<Vec<W>> {
    if part.is_empty() {
        return Ok(Vec::new());
    }
    let mut input = Reader(part);
    let mut words = vec![0; input.count(max_words)? * W::BYTES];
    if words.is_empty() {
        fail!(Damaged, "a dictionary is empty");
    }
    tile::decode::<W>(input, is_float, &mut words)?;
    Ok(words.chunks_exact(W::BYTES).map(W::load).collect())
}

/// Replaces ranks by their words. With an empty dictionary it changes nothing.
pub(super) fn look_up<W: Word>(dictionary: &[W], ranks: &mut [u8]) -> Result<()> {
    let Some(last) = dictionary.len().checked_sub(1) else { return Ok(()) };
    let highest = vectorised(
        #[inline(always)]
        || ranks.chunks_exact(W::BYTES).map(W::load).max(),
    );
    if highest.is_some_and(|rank| rank.widen() > last as u64) {
        fail!(Damaged, "a rank lies beyond its dictionary");
    }

    // `min` changes no rank, but spares the bounds check.
    kernels::update(ranks, |rank: W| dictionary[(rank.widen() as usize).min(last)]);
    Ok(())
}
