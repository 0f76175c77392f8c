//! The `shuffle` codec: the byte planes of the words. It takes any dense chunk.

use ndlake_array::{DType, Result, kernels};

use super::contract::{ChunkCodec, ChunkOf, CopyCells, decode_dense, encode_dense, words_of};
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
        encode_dense(|out| planes::encode(cells, words_of(chunk.spec.dtype).0, out))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        decode_dense(chunk, extent, payload, base, |input, cells| {
            planes::decode_into(input, words_of(chunk.spec.dtype).0, cells)
        })
    }

    fn decode_parts(
        &self,
        dtype: DType,
        count: usize,
        payload: &Payload,
        take: &mut dyn FnMut(CopyCells<'_>),
    ) -> Result<bool> {
        let width = words_of(dtype).0;
        let words = dtype.size() / width;
        planes::decode(&mut Reader(payload.bytes()?), width, count * words, |planes| {
            take(&|first, cells| kernels::unshuffle(planes, first * words, cells));
            true
        })
    }
}
