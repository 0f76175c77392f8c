//! The payloads of `raw` and `patch` for text. Both are plain enough for another engine's SQL to read.

use ndlake_array::{DType, MAX_CHUNK_BYTES, Result, fail, kernels, text, volume};

use super::contract::ChunkOf;
use crate::chunk::content::Content;
use crate::chunk::page::Payload;
use crate::chunk::wire::Reader;

/// As four byte planes, whose high ones compress to nothing.
fn put_numbers(numbers: &[u32], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + 4 * numbers.len(), 0);
    kernels::shuffle(bytemuck::cast_slice(numbers), 4, &mut out[start..]);
}

fn take_numbers(input: &mut Reader<'_>, count: usize) -> Result<Vec<u32>> {
    let planes = [input.take(count)?, input.take(count)?, input.take(count)?, input.take(count)?];
    Ok((0..count).map(|index| u32::from_le_bytes(planes.map(|plane| plane[index]))).collect())
}

/// Where each text ends, then all their bytes.
fn put_texts<'a>(texts: impl Iterator<Item = &'a [u8]> + Clone, out: &mut Vec<u8>) {
    let mut end = 0;
    put_numbers(&Vec::from_iter(texts.clone().map(|text| (end += text.len() as u32, end).1)), out);
    texts.for_each(|text| out.extend_from_slice(text));
}

fn take_texts<'a>(mut input: Reader<'a>, count: usize) -> Result<Vec<&'a [u8]>> {
    let ends = take_numbers(&mut input, count)?;
    let mut start = 0;
    let texts = ends.into_iter().map(|end| input.take(end.wrapping_sub(std::mem::replace(&mut start, end)) as usize));
    let texts = texts.collect::<Result<_>>()?;
    input.finish().map(|()| texts)
}

fn content(dtype: DType, extent: &[u64], texts: Vec<&[u8]>) -> Result<Content> {
    let bytes: usize = texts.iter().map(|text| text::PREFIX + text.len()).sum();
    if bytes > MAX_CHUNK_BYTES || dtype == DType::String && texts.iter().any(|text| str::from_utf8(text).is_err()) {
        fail!(Damaged, "a row of text is too large, or not UTF-8");
    }
    Ok(Content::Dense { extent: extent.to_vec(), cells: dtype.join_texts(texts)? })
}

pub(super) fn encode(chunk: ChunkOf<'_>, cells: &[u8]) -> Result<Payload> {
    if cells.len() > MAX_CHUNK_BYTES {
        fail!(
            Limit,
            "the chunk at {:?} would hold {} bytes of text, over the limit of {} MiB; choose smaller chunks, or rechunk the tensor",
            chunk.origin,
            cells.len(),
            MAX_CHUNK_BYTES >> 20
        );
    }
    let mut out = Vec::with_capacity(cells.len());
    put_texts(chunk.spec.dtype.texts(cells), &mut out);
    Ok(Payload::Bytes(out.into()))
}

pub(super) fn decode(chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload) -> Result<Content> {
    content(chunk.spec.dtype, extent, take_texts(Reader(payload.bytes()?), volume(extent) as usize)?)
}

/// The number of changed cells, their positions, and their texts.
pub(super) fn encode_patch(dtype: DType, old: &[u8], new: &[u8]) -> Payload {
    let changed = (0..).zip(dtype.texts(new)).zip(dtype.texts(old)).filter(|((_, new), old)| new != old);
    let (positions, texts): (Vec<u32>, Vec<&[u8]>) = changed.map(|(change, _)| change).unzip();
    let mut out = (positions.len() as u32).to_le_bytes().to_vec();
    put_numbers(&positions, &mut out);
    put_texts(texts.into_iter(), &mut out);
    Payload::Bytes(out.into())
}

pub(super) fn apply_patch(chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Content) -> Result<Content> {
    let mut input = Reader(payload.bytes()?);
    let base = base.into_dense(extent, chunk.spec)?;
    let count = u32::from_le_bytes(input.array()?) as usize;
    let mut texts = Vec::from_iter(chunk.spec.dtype.texts(&base));
    for (position, new) in take_numbers(&mut input, count)?.into_iter().zip(take_texts(input, count)?) {
        let Some(text) = texts.get_mut(position as usize) else { fail!(Damaged, "a patch does not fit its chunk") };
        *text = new;
    }
    content(chunk.spec.dtype, extent, texts)
}
