//! The `raw` codec: bare cells, which other engines can read.

use ndlake_array::Result;

use super::contract::{ChunkCodec, ChunkOf, decode_dense};
use super::text;
use crate::chunk::content::Content;
use crate::chunk::page::{Form, Payload};
use crate::chunk::spec::Codec;

pub(super) struct Raw;

impl ChunkCodec for Raw {
    fn name(&self) -> &'static str {
        "raw"
    }

    fn form(&self) -> Form {
        Form::CompressedByParquet
    }

    fn takes_text(&self) -> bool {
        true
    }

    fn encode(&self, chunk: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        if let (Content::Dense { cells, .. }, true) = (content, chunk.spec.dtype.is_text()) {
            return text::encode(chunk, cells).map(Some);
        }
        let (Content::Dense { cells, .. }, Codec::Raw) = (content, chunk.spec.codec) else { return Ok(None) };
        Ok(Some(Payload::Bytes(cells.clone().into())))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        if chunk.spec.dtype.is_text() {
            return text::decode(chunk, extent, payload);
        }
        decode_dense(chunk, extent, payload, base, |input, cells| {
            input.take(cells.len()).map(|raw| cells.copy_from_slice(raw))
        })
    }
}
