//! What a row codec is, and what the dense ones share.

use crate::chunk::page::Parts;
use bytes::Bytes;
use ndlake_array::Region;
use ndlake_array::kernels::count_changed;
use ndlake_array::limits::byte_size;
use ndlake_array::{DType, Kind, Result, by_width};

use crate::chunk::content::Content;
use crate::chunk::page::{Form, Payload};
use crate::chunk::spec::TensorSpec;
use crate::chunk::wire::Reader;

/// Which chunk of which tensor.
#[derive(Clone, Copy)]
pub(crate) struct ChunkOf<'a> {
    pub spec: &'a TensorSpec,
    pub origin: &'a [u64],
}

/// Two states of a chunk. Dense ones have the same extent.
pub(crate) struct Change<'a> {
    pub base: &'a Content,
    pub content: &'a Content,
    /// The extent of a dense base before it was cropped or padded.
    pub base_extent: &'a [u64],
    /// Of dense cells: the percentage of words that differ, by which a codec can tell that it will lose.
    pub percent: usize,
}

/// Copies cells of a chunk, from the one with this index in C order on, until the buffer is full.
pub(crate) type CopyCells<'a> = &'a dyn Fn(usize, &mut [u8]);

/// Receives some of a chunk's cells. Coordinates count from the chunk's corner.
pub(crate) trait Boxes {
    fn wants(&self, region: &Region) -> bool;
    fn take(&mut self, region: &Region, cells: &[u8]);
}

/// Turns a row's cells into a payload and back. Decoding must refuse any payload without a panic.
pub(crate) trait ChunkCodec: Sync {
    /// The `codec` column.
    fn name(&self) -> &'static str;

    fn form(&self) -> Form {
        Form::Bytes
    }

    /// Whether its rows stand on a base. If so it is asked to `encode_delta`, and else to `encode`.
    fn is_delta(&self) -> bool {
        false
    }

    /// Whether it has a payload for `string` and `bytes`.
    fn takes_text(&self) -> bool {
        false
    }

    /// Whether it is for the dense numbers of tensors with the codec `open`, which take no other.
    fn is_open(&self) -> bool {
        false
    }

    /// `None` if it does not suit these cells.
    fn encode(&self, _chunk: ChunkOf<'_>, _content: &Content) -> Result<Option<Payload>> {
        Ok(None)
    }

    /// `None` if it does not suit this change.
    fn encode_delta(&self, _chunk: ChunkOf<'_>, _change: &Change<'_>) -> Result<Option<Payload>> {
        Ok(None)
    }

    /// `base` is given if and only if it is a delta. A dense `extent` is within the tensor's chunk shape.
    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content>;

    /// The parts that can be fetched alone, with which a payload ends.
    fn parts(&self, _extent: &[u64], _payload: &Bytes) -> Option<Parts> {
        None
    }

    /// Decodes the wanted boxes of a whole dense row. False if it has none.
    fn decode_boxes(&self, _dtype: DType, _extent: &[u64], _payload: &Payload, _boxes: &mut dyn Boxes) -> Result<bool> {
        Ok(false)
    }

    /// Lets `take` copy just the cells that it wants of the `count` in a whole dense row. False if
    /// that would save nothing over [`ChunkCodec::decode`].
    fn decode_parts(
        &self,
        _dtype: DType,
        _count: usize,
        _payload: &Payload,
        _take: &mut dyn FnMut(CopyCells<'_>),
    ) -> Result<bool> {
        Ok(false)
    }
}

/// The width of a dtype's words, and whether they are floats.
pub(super) fn words_of(dtype: DType) -> (usize, bool) {
    (dtype.component().size(), dtype.component().kind() == Kind::Float)
}

impl<'a> Change<'a> {
    pub fn between((base, base_extent): (&'a Content, &'a [u64]), content: &'a Content, dtype: DType) -> Self {
        let mut change = Change { base, content, base_extent, percent: 0 };
        let width = words_of(dtype).0;
        if let Some((old, new)) = change.dense().filter(|_| !dtype.is_text()) {
            change.percent = 100 * by_width!(width, count_changed(old, new)) / (new.len() / width).max(1);
        }
        change
    }

    /// The old and the new cells, if they are dense.
    pub(super) fn dense(&self) -> Option<(&'a [u8], &'a [u8])> {
        match (self.base, self.content) {
            (Content::Dense { cells: old, .. }, Content::Dense { cells: new, .. }) => Some((old, new)),
            _ => None,
        }
    }
}

/// The payload that `write` makes.
pub(super) fn encode_dense(write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Option<Payload>> {
    let mut out = Vec::new();
    write(&mut out).map(|()| Some(Payload::Bytes(out.into())))
}

/// Has `read` turn the base's cells, or zeros, into the row's. It must use up the payload.
pub(super) fn decode_dense(
    chunk: ChunkOf<'_>,
    extent: &[u64],
    payload: &Payload,
    base: Option<Content>,
    read: impl FnOnce(&mut Reader<'_>, &mut [u8]) -> Result<()>,
) -> Result<Content> {
    let mut cells = match base {
        Some(base) => base.into_dense(extent, chunk.spec)?,
        None => vec![0; byte_size(extent, chunk.spec.dtype.size())?],
    };
    let mut input = Reader(payload.bytes()?);
    read(&mut input, &mut cells).and_then(|()| input.finish())?;
    Ok(Content::Dense { extent: extent.to_vec(), cells })
}
