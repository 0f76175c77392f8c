//! The `subtract` codec: the byte planes of each word's difference to the base.

use ndlake_array::kernels::{self, Word};
use ndlake_array::{Result, by_width};

use super::contract::{Change, ChunkCodec, ChunkOf, decode_dense, encode_dense, words_of};
use crate::chunk::content::Content;
use crate::chunk::page::Payload;
use crate::chunk::planes;
use crate::chunk::wire::Reader;

pub(super) struct Subtract;

fn subtract<W: Word>(old: &[u8], new: &[u8], float: bool, out: &mut Vec<u8>) -> Result<()> {
    planes::with_scratch(new.len(), |differences| {
        differences.copy_from_slice(new);
        kernels::combine(differences, old, |new: W, old| new.difference(old, float));
        planes::encode(differences, W::BYTES, out)
    })
}

fn add<W: Word>(input: &mut Reader<'_>, float: bool, cells: &mut [u8]) -> Result<()> {
    // Small enough that the differences never leave the first-level cache.
    const BLOCK_BYTES: usize = 8192;
    planes::decode(input, W::BYTES, cells.len() / W::BYTES, |planes| {
        let mut differences = [0; BLOCK_BYTES];
        for (index, block) in cells.chunks_mut(BLOCK_BYTES).enumerate() {
            kernels::unshuffle(planes, index * BLOCK_BYTES / W::BYTES, &mut differences[..block.len()]);
            kernels::combine(block, &differences, |old: W, difference| old.with_difference(difference, float));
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
        // With fewer changes a patch is smaller.
        let (Some((old, new)), 25..) = (change.dense(), change.percent) else { return Ok(None) };
        let (width, float) = words_of(chunk.spec.dtype);
        encode_dense(|out| by_width!(width, subtract(old, new, float, out)))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let (width, float) = words_of(chunk.spec.dtype);
        decode_dense(chunk, extent, payload, base, |input, cells| by_width!(width, add(input, float, cells)))
    }
}
