//! The `shuffle` codec, which takes any dense chunk of numbers. It stores the first byte of every word, then every
//! second byte and so on, and compresses each such *plane* on its own. A *word* is a cell, or half of a complex cell.

use ndlake_array::{DType, Result, kernels};

use super::contract::{ChunkCodec, ChunkOf, CopyCells, decode_dense, encode_dense, word_width};
use crate::chunk::content::Content;
use crate::chunk::page::Payload;
use crate::chunk::planes;
use crate::chunk::wire::Reader;

pub(super) struct Shuffle;

impl ChunkCodec for Shuffle {
    fn name(&self) -> &'static str {
        "shuffle"
    }

    fn encode(&self, chunk: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let Content::Dense { cells, .. } = content else { return Ok(None) };
        encode_dense(|out| planes::encode(cells, word_width(chunk.spec.dtype), out))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        decode_dense(chunk, extent, payload, base, |input, cells| {
            planes::decode_into(input, word_width(chunk.spec.dtype), cells)
        })
    }

    fn decode_parts(
        &self,
        dtype: DType,
        count: usize,
        payload: &Payload,
        take: &mut dyn FnMut(CopyCells<'_>),
    ) -> Result<bool> {
        let width = word_width(dtype);
        let words_per_cell = dtype.size() / width;
        planes::decode(&mut Reader(payload.bytes()?), width, count * words_per_cell, |planes| {
            take(&|first, cells| kernels::unshuffle(planes, first * words_per_cell, cells));
            true
        })
    }
}
