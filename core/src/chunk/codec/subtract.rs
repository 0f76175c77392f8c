//! The `subtract` codec, a delta for many changes: each word's difference from the base, compressed as byte planes. A
//! *word* is a cell, or half of a complex cell.

use ndlake_array::kernels::{self, Word};
use ndlake_array::{Result, by_width};

use super::contract::{Change, ChunkCodec, ChunkOf, decode_dense, encode_dense, has_float_words, word_width};
use crate::chunk::content::Content;
use crate::chunk::page::Payload;
use crate::chunk::planes;
use crate::chunk::wire::Reader;

/// Below this percentage of changed words, the `patch` codec is smaller.
const MIN_CHANGED_PERCENT: usize = 25;

pub(super) struct Subtract;

/// Appends the planes of the differences between `new` and `old`.
fn subtract<W: Word>(old: &[u8], new: &[u8], is_float: bool, out: &mut Vec<u8>) -> Result<()> {
    planes::with_scratch(new.len(), |differences| {
        differences.copy_from_slice(new);
        kernels::combine(differences, old, |new: W, old| new.difference(old, is_float));
        planes::encode(differences, W::BYTES, out)
    })
}

/// Reads planes of differences, and adds them to the base's `cells` in place.
fn add<W: Word>(input: &mut Reader<'_>, is_float: bool, cells: &mut [u8]) -> Result<()> {
    // Small enough that the differences never leave the first-level cache.
    const BLOCK_BYTES: usize = 8192;
    planes::decode(input, W::BYTES, cells.len() / W::BYTES, |planes| {
        let mut differences = [0; BLOCK_BYTES];
        for (index, block) in cells.chunks_mut(BLOCK_BYTES).enumerate() {
            kernels::unshuffle(planes, index * BLOCK_BYTES / W::BYTES, &mut differences[..block.len()]);
            kernels::combine(block, &differences, |old: W, difference| old.with_difference(difference, is_float));
        }
    })
}

impl ChunkCodec for Subtract {
    fn name(&self) -> &'static str {
        "subtract"
    }

    fn is_delta(&self) -> bool {
        true
    }

    fn encode_delta(&self, chunk: ChunkOf<'_>, change: &Change<'_>) -> Result<Option<Payload>> {
        let Some((old, new)) = change.dense() else { return Ok(None) };
        if change.changed_percent < MIN_CHANGED_PERCENT {
            return Ok(None);
        }

        let width = word_width(chunk.spec.dtype);
        let is_float = has_float_words(chunk.spec.dtype);
        encode_dense(|out| by_width!(width, subtract(old, new, is_float, out)))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let width = word_width(chunk.spec.dtype);
        let is_float = has_float_words(chunk.spec.dtype);
        decode_dense(chunk, extent, payload, base, |input, cells| by_width!(width, add(input, is_float, cells)))
    }
}
