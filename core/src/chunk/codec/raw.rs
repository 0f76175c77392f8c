//! The `raw` codec: bare cells in C order, which other engines can read. It stores every whole row of text, and the
//! dense numbers of tensors that ask for it.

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
        let Content::Dense { cells, .. } = content else { return Ok(None) };
        if chunk.spec.dtype.is_text() {
            return text::encode(chunk, cells).map(Some);
        }
        if chunk.spec.codec != Codec::Raw {
            return Ok(None);
        }
        Ok(Some(Payload::Bytes(cells.clone().into())))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        if chunk.spec.dtype.is_text() {
            return text::decode(chunk, extent, payload);
        }
        decode_dense(chunk, extent, payload, base, |input, cells| {
            let raw = input.take(cells.len())?;
            cells.copy_from_slice(raw);
            Ok(())
        })
    }
}
